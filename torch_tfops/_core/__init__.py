"""Loading the native libraries, and registering ops. Nothing here is public."""
