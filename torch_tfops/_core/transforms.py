"""What a derivative rule may ask about the transforms around it."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def may_be_differentiated(*tensors: Tensor | None) -> bool:
    """Whether anything could ask for the derivative of a result of `tensors` in them."""
    if torch._C._are_functorch_transforms_active():
        return True
    return any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
        if tensor is not None
    )
