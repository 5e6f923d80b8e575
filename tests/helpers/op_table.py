"""The records of all families. The generic tests, at the top of tests/, run on every one.

FAMILY/ops.py lists a family's records as OPS, and its other public names as NOT_OPS.
"""

import importlib
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_tfops as tfops

_TABLES = [
    importlib.import_module(f"{__package__}.{path.parent.name}.ops")
    for path in sorted(Path(__file__).parent.glob("*/ops.py"))
]
OPS = [info for table in _TABLES for info in table.OPS]
NOT_OPS = [
    *(name for table in _TABLES for name in table.NOT_OPS),
    # Python functions over other ops, which their own families' tests cover.
    *("depth_to_space", "export", "image", "local_response_normalization", "space_to_depth"),
    *tfops.convolution.__all__,
    *tfops.loops.__all__,
    *tfops.parallel_for.__all__,
    *tfops.tensor_array.__all__,
]


def _marks(info, slow):
    return [pytest.mark.exhaustive] if slow and not info.representative else []


def each_op(*, slow=False, differentiable=False):
    cases = [
        pytest.param(info, id=info.label, marks=_marks(info, slow))
        for info in OPS
        if info.differentiable or not differentiable
    ]
    return pytest.mark.parametrize("info", cases)


def each_op_and_dtype(keep=lambda info, dtype: True):
    cases = [
        pytest.param(info, dtype, id=f"{info.label}-{dtype}")
        for info in OPS
        for dtype in info.dtypes
        if keep(info, dtype)
    ]
    return pytest.mark.parametrize(("info", "dtype"), cases)


def is_differentiable(arg):
    return isinstance(arg, torch.Tensor) and (arg.is_floating_point() or arg.is_complex())


def bind_constants(function, args):
    """Returns `function` of the differentiable arguments alone, and those arguments."""
    positions = differentiable_positions(args)

    def bound(*inputs):
        merged = list(args)
        for index, position in enumerate(positions):
            merged[position] = inputs[index]
        return function(*merged)

    return bound, tuple(args[position] for position in positions)


def requiring_grad(args):
    return tuple(arg.detach().requires_grad_() if is_differentiable(arg) else arg for arg in args)


def differentiable_positions(args):
    return tuple(index for index, arg in enumerate(args) if is_differentiable(arg))


def outputs(result):
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def gradients(result, args, make_upstream, **options):
    """Returns the gradients of the differentiable arguments, and the upstream ones used."""
    outs = [out for out in outputs(result) if out.requires_grad]
    if not outs:
        return (), []
    upstream = [make_upstream(out) for out in outs]
    inputs = list(filter(is_differentiable, args))
    return torch.autograd.grad(outs, inputs, upstream, materialize_grads=True, **options), upstream


def loss_of(result):
    # The clamp removes the huge values of empty segments; the sine makes every order nonzero.
    outs = [out for out in outputs(result) if out.is_floating_point()]
    return sum(out.clamp(-1e3, 1e3).sin().sum() for out in outs)


def variant(info, position, arg):
    """Another valid argument of the same shape."""
    if not isinstance(arg, torch.Tensor):
        return arg
    if position in info.vary:
        return info.vary[position](arg)
    if is_differentiable(arg):
        return torch.randn_like(arg)
    return arg.flatten()[torch.randperm(arg.numel())].reshape(arg.shape)


class PrimitiveCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tfops":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return op(*args, **(kwargs or {}))


def random_leaf(like):
    return torch.randn_like(like, requires_grad=True)


def primitive_calls(info, args):
    """The calls that the op makes forward, backward, and for backward's transpose."""
    args = requiring_grad(args)
    with PrimitiveCalls() as recorder:
        out = info.function(*args)
        grads, upstream = gradients(out, args, random_leaf, create_graph=True)
        gradients(grads, upstream, torch.randn_like)
    assert bool(recorder.calls) == (getattr(args[0], "dtype", None) not in info.torch_only)
    return recorder.calls
