"""What torch keeps private about a module."""

from typing import Any


def has_hooks(module: Any) -> bool:
    """A replaced `forward` counts too, since that is how some libraries attach a hook."""
    forward = len(module._forward_hooks) + len(module._forward_pre_hooks)
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return forward + backward > 0 or "forward" in vars(module)
