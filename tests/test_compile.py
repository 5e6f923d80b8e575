"""Every op under torch.compile and torch.export, against the same call made eagerly."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

from op_table import bind_constants, each_op, is_differentiable, requiring_grad


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # The cache's key does not cover our rules, so it could replay those of an earlier version.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def value_and_gradients(function, args):
    args = requiring_grad(args)
    out = function(*args)
    upstream = torch.linspace(-1, 2, out.numel()).reshape(out.shape).to(out)
    return out, torch.autograd.grad(out, list(filter(is_differentiable, args)), upstream)


@each_op
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor(info, dynamic, device):
    backend = CompileCounterWithBackend("inductor")
    compiled = torch.compile(info.function, fullgraph=True, dynamic=dynamic, backend=backend)
    for size in (1, 4, 9) if dynamic else (0,):
        args = info.sample(torch.float32, device, size)
        assert_close(value_and_gradients(compiled, args), value_and_gradients(info.function, args))
    assert backend.frame_count == 1


@each_op
def test_every_sample_traces(info, device):
    for args in info.samples(torch.float32, device):
        torch.compiler.reset()
        compiled = torch.compile(info.function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_close(value_and_gradients(compiled, args), value_and_gradients(info.function, args))


@each_op
def test_inductor_around_vmap_of_grad(info, device):
    args = info.sample(torch.float32, device)
    in_dims = tuple(0 if isinstance(arg, torch.Tensor) else None for arg in args)
    batch = [torch.stack([a, a.flip(0)]) if isinstance(a, torch.Tensor) else a for a in args]
    function = info.function
    gradients = vmap(grad(lambda *args: function(*args).clamp(-9, 9).square().sum()), in_dims)
    assert_close(torch.compile(gradients, fullgraph=True)(*batch), gradients(*batch))


@each_op
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_forward_mode_compiles(info, backend, device):
    function, (x, *rest) = bind_constants(info.function, info.sample(torch.float32, device))

    def by_transform(x, tangent):
        return jvp(lambda x: function(x, *rest), (x,), (tangent,))[1]

    def by_dual_tensor(x, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent), *rest))[1]

    tangent = torch.randn_like(x)
    for derivative in by_transform, by_dual_tensor:
        compiled = torch.compile(derivative, fullgraph=True, backend=backend)
        assert_close(compiled(x, tangent), by_transform(x, tangent))


@each_op
@pytest.mark.parametrize("strict", [False, True])
def test_export_names_the_public_op_and_survives_saving(info, strict, device):
    function = info.function

    class Model(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    args = info.sample(torch.float32, device, size=1)
    auto = torch.export.Dim.AUTO
    shapes = tuple([auto] * arg.ndim if isinstance(arg, torch.Tensor) else auto for arg in args)
    program = torch.export.export(Model(), args, dynamic_shapes=(shapes,), strict=strict)
    assert info.op in [node.target for node in program.graph.nodes]

    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(file)
    other = info.sample(torch.float32, device, size=5)
    assert_close(value_and_gradients(loaded.module(), other), value_and_gradients(function, other))
    assert_close(loaded.run_decompositions().module()(*other), function(*other))
