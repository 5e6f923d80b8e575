"""Every private torch name, version gate and patch. Nothing here is public."""
