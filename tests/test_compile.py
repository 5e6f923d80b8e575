"""Every op under torch.compile and torch.export, against the same call made eagerly."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.helpers.op_table import (
    bind_constants,
    differentiable_positions,
    each_op,
    gradients,
    loss_of,
    outputs,
    requiring_grad,
    variant,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would not be traced, and tracing is what these tests are about.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def value_and_gradients(function, args):
    args = requiring_grad(args)
    out = function(*args)
    return out, gradients(out, args, ramp)[0]


def ramp(like):
    return torch.linspace(-1, 2, like.numel()).reshape(like.shape).to(like)


@each_op(slow=True)
@pytest.mark.parametrize("dynamic", [pytest.param(False, marks=pytest.mark.exhaustive), True])
def test_inductor(info, dynamic, device):
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(info.function, fullgraph=True, dynamic=dynamic, backend=backend)
    compiles = set()  # Dynamo restarts the first one if the op takes a float
    for size in (1, 4, 9) if dynamic else (0,):
        args = info.sample(torch.float32, device, size)
        assert_close(value_and_gradients(compiled, args), value_and_gradients(info.function, args))
        compiles.add(backend.frame_count)
    assert compiles in ({1}, {2})


@each_op()
def test_the_typical_sample_traces(info, device):
    args = info.sample(torch.float32, device)
    compiled = torch.compile(info.function, fullgraph=True, backend="aot_eager")
    assert_close(value_and_gradients(compiled, args), value_and_gradients(info.function, args))


@pytest.mark.exhaustive
@each_op()
def test_every_sample_traces(info, device):
    for args in info.samples(torch.float32, device):
        torch.compiler.reset()
        compiled = torch.compile(info.function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close(value_and_gradients(compiled, args), value_and_gradients(info.function, args))


@each_op(slow=True, differentiable=True)
def test_inductor_around_vmap_of_grad(info, device):
    args = info.sample(torch.float32, device)
    in_dims = tuple(0 if isinstance(arg, torch.Tensor) else None for arg in args)
    others = [variant(info, position, arg) for position, arg in enumerate(args)]
    batch = [
        a if dim is None else torch.stack([a, b])
        for a, b, dim in zip(args, others, in_dims, strict=True)
    ]
    function, positions = info.function, differentiable_positions(args)
    batched = vmap(grad(lambda *args: loss_of(function(*args)), positions), in_dims)
    assert_close(torch.compile(batched, fullgraph=True)(*batch), batched(*batch))


@each_op(slow=True, differentiable=True)
@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_forward_mode_compiles(info, backend, device):
    function, (x, *rest) = bind_constants(info.function, info.sample(torch.float32, device))

    def by_transform(x, tangent):
        return jvp(lambda x: outputs(function(x, *rest))[0], (x,), (tangent,))[1]

    def by_dual_tensor(x, tangent):
        with forward_ad.dual_level():
            out = function(forward_ad.make_dual(x, tangent), *rest)
            primal, found = forward_ad.unpack_dual(outputs(out)[0])
            return torch.zeros_like(primal) if found is None else found

    tangent = torch.randn_like(x)
    for derivative in by_transform, by_dual_tensor:
        compiled = torch.compile(derivative, fullgraph=True, backend=backend)
        assert_close(compiled(x, tangent), by_transform(x, tangent))


@each_op(slow=True)
@pytest.mark.parametrize("strict", [False, True])
def test_export_names_the_public_op_and_survives_saving(info, strict, device):
    function = info.function

    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    args = info.sample(torch.float32, device, size=1)
    auto = torch.export.Dim.AUTO
    shapes = tree_map(
        lambda arg: [auto] * arg.ndim if isinstance(arg, torch.Tensor) else None, args
    )
    shapes = tuple(
        tree_map(lambda _: auto, shape) if index in info.sizes else shape
        for index, shape in enumerate(shapes)
    )
    program = torch.export.export(Model(), args, dynamic_shapes=(shapes,), strict=strict)
    assert info.overload in [node.target for node in program.graph.nodes]

    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file)
    other = info.sample(torch.float32, device, size=5)
    assert_close(value_and_gradients(loaded.module(), other), value_and_gradients(function, other))
    assert_close(loaded.run_decompositions().module()(*other), function(*other))
