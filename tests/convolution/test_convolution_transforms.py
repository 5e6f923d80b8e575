"""The convolutions under torch's compilers and transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import requiring_grad
from torch_tfops._torch import patches

PADS = [[0, 0], [0, 0], [2, 1], [1, 1]]


def transposed(x, filters):
    batch, height, width, _ = x.shape
    return tfops.conv2d_transpose(x, filters, [batch, 2 * height, 2 * width - 1, 4], 2)


# Each takes an input and filters of these shapes. Dimension 2 of the input is spatial.
CALLS = {
    "conv1d": (lambda x, w: tfops.conv1d(x, w, 3, "SAME", "NCW", 2), (2, 4, 10), (3, 2, 2)),
    "conv2d": (lambda x, w: tfops.conv2d(x, w, 2, "SAME"), (2, 5, 10, 3), (3, 3, 3, 2)),
    "explicit": (lambda x, w: tfops.conv2d(x, w, 1, PADS, "NCHW"), (2, 3, 10, 4), (2, 3, 3, 2)),
    "conv3d": (lambda x, w: tfops.conv3d(x, w, 2, "SAME"), (2, 3, 10, 3, 2), (2, 1, 2, 2, 2)),
    "transposed": (transposed, (2, 3, 10, 3), (3, 4, 4, 3)),
    "gaps": (lambda x, w: tfops.conv2d(x, w, [2, 3], "SAME"), (2, 5, 10, 3), (1, 2, 3, 2)),
    "transposed gaps": (transposed, (2, 3, 10, 3), (1, 1, 4, 3)),
    "depthwise": (
        lambda x, w: tfops.depthwise_conv2d(x, w, 1, "SAME", dilations=2),
        (2, 4, 10, 3),
        (2, 3, 3, 2),
    ),
}


@pytest.fixture(params=CALLS)
def case(request, device):
    torch.compiler.reset()
    function, *shapes = CALLS[request.param]
    options = {"dtype": torch.float64, "device": device, "requires_grad": True}
    return function, *(torch.randn(shape, **options) for shape in shapes)


def resized(x, batch, size):
    return x.new_empty(batch, x.shape[1], size, *x.shape[3:]).normal_().requires_grad_()


def with_gradients(function, *args):
    out = function(*args)
    return out, torch.autograd.grad(out.sin().sum(), args)


def test_derivatives_of_both_orders_and_modes(case):
    function, *args = case
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 2), (-1, 0)], ids=str)
def test_vmap_of_grad(case, in_dims):
    function, *args = case
    both = grad(lambda *args: function(*args).sin().sum(), (0, 1))
    pairs = list(zip(args, in_dims, strict=True))
    members = [[arg if dim is None else torch.randn_like(arg) for arg, dim in pairs] for _ in "abc"]
    batched = [
        arg if dim is None else torch.stack([member[place] for member in members], dim)
        for place, (arg, dim) in enumerate(pairs)
    ]
    expected = zip(*(with_gradients(function, *requiring_grad(m))[1] for m in members), strict=True)
    assert_close(vmap(both, in_dims)(*batched), tuple(map(torch.stack, expected)))


each_backend = pytest.mark.parametrize(
    ("case", "backend"),
    [
        *[(name, "aot_eager" if name == "conv2d" else "eager") for name in CALLS],
        *[pytest.param(name, "inductor", marks=pytest.mark.exhaustive) for name in CALLS],
    ],
    indirect=["case"],
)


@each_backend
def test_inference_at_several_sizes(case, backend):
    function, x, filters = case
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for batch, size in (7, 10), (8, 11), (6, 12):
            args = resized(x, batch, size), filters
            assert_close(compiled(*args), function(*args))
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_one_graph_serves_a_strided_network_at_twelve_sizes(backend):
    def network(x, filters):
        x = tfops.conv2d(tfops.conv2d(x, filters, 2, "SAME").relu(), filters, 1, "SAME").relu()
        return tfops.depthwise_conv2d(tfops.max_pool2d(x, 3, 2, "SAME"), filters, 2, "SAME")

    torch.compiler.reset()
    counter, filters = CompileCounterWithBackend(backend), torch.randn(3, 3, 3, 3) / 4
    compiled = torch.compile(network, backend=counter, fullgraph=True, dynamic=True)
    for height in range(20, 32):
        x = torch.randn(2, height, 70 - height, 3)
        assert_close(compiled(x, filters), network(x, filters))
    assert counter.frame_count == 1


def test_a_static_graph_compiles_after_a_dynamic_one():
    def network(x):
        features = tfops.conv2d(x, filters, 1, "SAME").relu()
        return tfops.conv2d(features, pointwise, 1, "SAME"), features

    torch.compiler.reset()
    x, filters, pointwise = map(torch.randn, [(2, 10, 14, 3), (3, 3, 3, 16), (1, 1, 16, 16)])
    torch.compile(lambda x: network(x), backend="eager", dynamic=True)(x)
    assert_close(torch.compile(network)(x), network(x), rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.skipif(not patches.is_needed("stride products"), reason="this torch is not patched")
def test_inductor_still_fails_on_the_strides_of_torchs_own_convolutions():
    def ours(x):
        return tfops.conv2d(x, weight, 1, "VALID")

    def theirs(x):
        for stride in 2, 1:
            x = torch.conv2d(x.movedim(3, 1), weight, None, stride, 1).movedim(1, 3).relu()
        return x

    torch.compiler.reset()
    x, weight = torch.randn(2, 20, 25, 3), torch.randn(3, 3, 3, 3)
    torch.compile(ours, backend="eager", dynamic=True)(x)  # which installs the patch
    with pytest.raises(RuntimeError, match="ValueRangeError"):
        torch.compile(theirs, dynamic=True)(x)


@each_backend
def test_a_training_graph_serves_every_batch_of_one_size(case, backend):
    function, x, filters = case
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for batch, size, graphs in (7, 10, 1), (8, 10, 1), (7, 11, 2):
        args = resized(x, batch, size), filters
        assert_close(with_gradients(compiled, *args), with_gradients(function, *args))
        assert counter.frame_count == graphs


@pytest.mark.exhaustive
def test_inductor_differentiates_groups_with_a_transposed_batch_of_one():
    torch.compiler.reset()
    x, filters = torch.arange(8.0).view(2, 1, 4).transpose(0, 1), torch.ones(1, 2, 2)
    torch.compile(tfops.conv1d)(x, filters.requires_grad_(), 1, "VALID").sum().backward()
    assert filters.grad.flatten().tolist() == [4, 8, 6, 10]


def test_export_with_dynamic_sizes(case):
    function, x, filters = case

    class Model(torch.nn.Module):
        def forward(self, x, filters):
            return function(x, filters)

    sizes = {0: torch.export.Dim("batch", max=64), 2: torch.export.Dim("size", min=8, max=64)}
    program = torch.export.export(Model(), (x, filters), dynamic_shapes=(sizes, None)).module()
    for size in 11, 12, 13:
        other = resized(x, 3, size)
        assert_close(program(other, filters), function(other, filters))


def test_meta_tensors(case):
    function, x, filters = case
    assert function(x.to("meta"), filters.to("meta")).shape == function(x, filters).shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_lowers_both_operands(case, dtype, device):
    function, x, filters = case
    with torch.autocast(device, torch.bfloat16):
        found = function(x.to(dtype), filters.float())
        with pytest.raises(ValueError, match="must have the input's dtype"):
            function(x.to(dtype), filters)
    assert_close(found, function(x.bfloat16(), filters.bfloat16()))


def test_compiled_autocast_and_steps_as_arguments():
    torch.compiler.reset()
    compiled = torch.compile(tfops.conv2d, backend="eager", fullgraph=True, dynamic=True)
    x, filters = torch.randn(2, 6, 7, 3).bfloat16(), torch.randn(3, 3, 3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        for options in (2, "same"), ([1, 2], [[0, 0], [2, 2], [0, 3], [0, 0]]):
            assert_close(compiled(x, filters, *options), tfops.conv2d(x, filters, *options))
