"""Every op as the dispatcher sees it, and every primitive that it reaches."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_tfops as tfops
from torch_tfops._core.registry import Primitive

from op_table import (
    OPS,
    bind_constants,
    each_op,
    each_op_and_dtype,
    is_differentiable,
    requiring_grad,
)

PRIMITIVES = {cls.schema.partition("(")[0]: cls for cls in Primitive.__subclasses__()}


class PrimitiveCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tfops":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return op(*args, **(kwargs or {}))


def primitive_calls(info, args):
    """The calls that the op makes forward, backward, and for backward's transpose."""
    args = requiring_grad(args)
    with PrimitiveCalls() as recorder:
        out = info.function(*args)
        if out.requires_grad:
            upstream = torch.randn_like(out, requires_grad=True)
            inputs = list(filter(is_differentiable, args))
            grads = torch.autograd.grad(out, inputs, upstream, create_graph=True)
            torch.autograd.grad(grads, upstream, [torch.randn_like(grad) for grad in grads])
    assert recorder.calls
    return recorder.calls


def test_the_table_has_every_public_function():
    assert sorted(info.name for info in OPS) == sorted(tfops.__all__)


def test_a_primitive_with_a_missing_rule_is_refused():
    with pytest.raises(TypeError, match="has no portable, save, vjp, jvp, vmap"):
        type("Partial", (Primitive,), {"schema": "_partial(Tensor x) -> Tensor", "fake": None})


@each_op
def test_opcheck(info, device):
    for args in info.samples(torch.float32, device):
        torch.library.opcheck(info.op, requiring_grad(args))


@each_op
def test_opcheck_of_its_primitives(info, device):
    for op, args in primitive_calls(info, info.sample(torch.float32, device)):
        torch.library.opcheck(op, (args[0].requires_grad_(), *args[1:]))


@each_op_and_dtype()
def test_portable_forms_match_the_native_kernels(info, dtype, device):
    for sample in info.samples(dtype, device):
        for op, args in primitive_calls(info, sample):
            portable, native = PRIMITIVES[op._opname].portable(*args), op(*args)
            assert_close(portable, native)
            assert portable.is_contiguous()


@each_op_and_dtype()
def test_meta_and_fake_tensors_describe_the_output(info, dtype, device):
    for args in info.samples(dtype, device):
        real = info.function(*args)
        meta = info.function(*tree_map_only(torch.Tensor, lambda arg: arg.to("meta"), args))
        with FakeTensorMode() as mode:
            fake = info.function(*tree_map_only(torch.Tensor, mode.from_tensor, args))
        assert meta.is_meta
        assert fake.device == real.device
        for out in meta, fake:
            assert (out.shape, out.dtype, out.stride()) == (real.shape, real.dtype, real.stride())


@each_op
def test_inference_mode(info, device):
    args = requiring_grad(info.sample(device=device))
    expected = info.function(*args)
    with torch.inference_mode():
        made_inside = tree_map_only(torch.Tensor, torch.clone, args)
        results = [info.function(*args), info.op(*args), info.function(*made_inside)]
    for result in [*results, info.function(*made_inside)]:
        assert not result.requires_grad
        assert torch.equal(result, expected)


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autocast_changes_nothing(info, dtype, device):
    function, (x, *rest) = bind_constants(info.function, info.sample(dtype, device))

    def derivatives():
        first = torch.func.grad(lambda x: function(x, *rest).clamp(-9, 9).sin().sum())
        return function(x, *rest), *torch.func.jvp(first, (x,), (torch.ones_like(x),))

    with torch.autocast(device, torch.bfloat16):
        found = derivatives()
    assert_close(found, derivatives(), rtol=0, atol=0)
