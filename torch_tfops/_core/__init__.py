"""What every family stands on: registering ops, and taking arguments. Nothing here is public."""
