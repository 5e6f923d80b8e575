"""The gradient ops, their inputs, and torch's own ops that do the same work."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import torch_tfops as tfops
from benchmarks.harness import OURS, Case, Tensors, run_torch

ELEMENTS = 10**7
_aten = torch.ops.aten

# What torch's autograd runs, with TensorFlow's order of arguments.
IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "sqrt_grad": lambda y, dy: dy / (2 * y),
    "rsqrt_grad": lambda y, dy: -0.5 * dy * y.pow(3),
    "reciprocal_grad": lambda y, dy: -dy * (y * y),
    "tanh_grad": lambda y, dy: _aten.tanh_backward(dy, y),
    "sigmoid_grad": lambda y, dy: _aten.sigmoid_backward(dy, y),
    "softplus_grad": lambda grad, x: _aten.softplus_backward(grad, x, 1, 20),
    "softsign_grad": lambda grad, x: grad / (1 + x.abs()).square(),
    "relu_grad": lambda grad, x: _aten.threshold_backward(grad, x, 0),
    "relu6_grad": lambda grad, x: _aten.hardtanh_backward(grad, x, 0, 6),
    "elu_grad": lambda grad, y: _aten.elu_backward(grad, 1, 1, 1, True, y),
    "selu_grad": lambda grad, y: _aten.elu_backward(grad, 1.6732632, 1.050701, 1, True, y),
    "leaky_relu_grad": lambda grad, x: _aten.leaky_relu_backward(grad, x, 0.2, False),
    "bias_add_grad": lambda grad: grad.sum(0),
}


def draw(*shape: int, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Tensor:
    """Normal numbers, without the zeros at which torch's formulas are not TensorFlow's."""
    x = torch.randn(shape, dtype=dtype, device=device)
    return x.masked_fill_(x == 0, 1)


def torch_cases(
    elements: int, wanted: str, dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> Iterator[tuple[Case, Tensors]]:
    make = functools.partial(draw, elements // 250, 250, dtype=dtype, device=device)
    pair = make(), make()
    for name, in_torch in IN_TORCH.items():
        if wanted in name:
            args, arrays = (pair[:1], 1) if name == "bias_add_grad" else (pair, 3)
            contenders = {
                OURS: run_torch(getattr(tfops, name), args, None),
                "torch": run_torch(in_torch, args, None),
            }
            yield Case(name, arrays * pair[0].nbytes, contenders), args
