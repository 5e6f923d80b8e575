"""Every op as the dispatcher sees it, and every primitive that it reaches."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torch_tfops as tfops
from tests.helpers.op_table import (
    NOT_OPS,
    OPS,
    bind_constants,
    each_op,
    each_op_and_dtype,
    loss_of,
    outputs,
    primitive_calls,
    requiring_grad,
)
from tests.helpers.processes import ROOT, run_python
from torch_tfops._core import named
from torch_tfops._core.primitive import PRIMITIVES, Primitive


def describe(result):
    """The shape and dtype of each output, and the strides that matter."""
    return [
        (
            out.shape,
            out.dtype,
            [
                step
                for step, size in zip(out.stride(), out.shape, strict=True)
                if size > 1 and out.numel()
            ],
        )
        for out in outputs(result)
    ]


def test_the_table_has_every_public_function():
    assert sorted({"nn", *NOT_OPS, *(info.name for info in OPS)}) == sorted(tfops.__all__)


def test_a_primitive_with_a_missing_rule_is_refused():
    with pytest.raises(TypeError, match="has no portable, vmap, sharding, vjp, jvp"):
        type("Partial", (Primitive,), {"schema": "_partial(Tensor x) -> Tensor", "fake": None})


def test_a_field_that_the_schema_does_not_name_is_refused():
    rules = dict.fromkeys(["fake", "portable", "vmap", "sharding", "vjp", "jvp"])
    members = {"schema": "_misnamed(Tensor x) -> Tensor y", "__annotations__": {"z": torch.Tensor}}
    with pytest.raises(TypeError, match="saves z, which its schema does not name"):
        type("Misnamed", (Primitive,), rules | members)


@pytest.mark.parametrize(
    ("rule", "skipped", "message"),
    [
        (lambda x, gain: None, 0, "takes gain at the wrong position"),
        (lambda info, dims, n: None, 2, "takes n at the wrong position"),
        (lambda x, *, gian: None, 0, "asks for gian"),
    ],
)
def test_a_rule_that_misnames_an_argument_is_refused(rule, skipped, message):
    with pytest.raises(TypeError, match=message):
        named.bind(rule, named.arguments_type(["x", "n", "gain"], {}), skipped)


def test_the_primitive_on_the_architecture_page_works():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    [example] = [x.partition("```")[0] for x in page.split("```python") if "class Power" in x]
    checks = """
x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
cube = lambda x: power(x, 3)
assert torch.autograd.gradcheck(cube, x, check_forward_ad=True)
print(torch.vmap(cube)(x).tolist(), list(cube(x.to("meta")).shape))
print(torch.func.hessian(lambda x: cube(x).sum())(x).diag().tolist())
"""
    assert run_python("-c", example + checks) == ["[1.0, 8.0] [2]", "[6.0, 12.0]"]


@each_op(slow=True)
def test_opcheck(info, device):
    torch.library.opcheck(
        info.overload, *info.split(requiring_grad(info.sample(torch.float32, device)))
    )


@pytest.mark.exhaustive
@each_op()
def test_opcheck_of_the_other_samples(info, device):
    for args in list(info.samples(torch.float32, device))[1:]:
        torch.library.opcheck(info.overload, *info.split(requiring_grad(args)))


@each_op(slow=True)
def test_opcheck_of_its_primitives(info, device):
    for op, args in dict(primitive_calls(info, info.sample(torch.float32, device))).items():
        torch.library.opcheck(op, (*requiring_grad(args[:1]), *args[1:]))


@each_op_and_dtype()
def test_portable_forms_match_the_native_kernels(info, dtype, device):
    for sample in info.samples(dtype, device):
        for op, args in primitive_calls(info, sample):
            portable, native = PRIMITIVES[op._opname].portable(*args), op(*args)
            assert_close(portable, native)
            assert describe(portable) == describe(native)


@each_op_and_dtype()
def test_meta_and_fake_tensors_describe_the_output(info, dtype, device):
    for args in info.samples(dtype, device):
        real = info.function(*args)
        meta = info.function(*tree_map_only(torch.Tensor, lambda arg: arg.to("meta"), args))
        with FakeTensorMode() as mode:
            fake = info.function(*tree_map_only(torch.Tensor, mode.from_tensor, args))
        assert all(out.is_meta for out in outputs(meta))
        assert all(out.device.type == device for out in outputs(fake))
        assert describe(meta) == describe(fake) == describe(real)


@each_op()
def test_inference_mode(info, device):
    args = requiring_grad(info.sample(device=device))
    expected = info.function(*args)
    with torch.inference_mode():
        made_inside = tree_map_only(torch.Tensor, torch.clone, args)
        results = [info.function(*args), info.op(*args), info.function(*made_inside)]
    for result in [*results, info.function(*made_inside)]:
        assert not any(out.requires_grad for out in outputs(result))
        assert_close(result, expected, rtol=0, atol=0)


@each_op(differentiable=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_autocast_changes_nothing(info, dtype, device):
    function, (x, *rest) = bind_constants(info.function, info.sample(dtype, device))

    def derivatives():
        first = torch.func.grad(lambda x: loss_of(function(x, *rest)))
        return function(x, *rest), *torch.func.jvp(first, (x,), (torch.ones_like(x),))

    with torch.autocast(device, torch.bfloat16):
        found = derivatives()
    assert_close(found, derivatives(), rtol=0, atol=0)
