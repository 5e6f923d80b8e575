"""Python source from torch.fx graphs. It names only torch and our public functions."""
