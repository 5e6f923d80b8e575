"""What the table of ops lacks, lowered and in ONNX Runtime, at sizes other than the example's."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_tfops as tfops
from tests.helpers.export.programs import Call, Onnx, export, targets
from tests.helpers.other_calls import CALLS
from torch_tfops import scatter

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore::FutureWarning")]


def value_and_gradient(function, x, *rest):
    x = x.detach().requires_grad_()
    outs = tree_leaves(function(x, *rest))
    loss = sum(out.sin().sum() for out in outs if out.is_floating_point())
    return outs, torch.autograd.grad(loss, x)


def check(function, example, *others):
    lowered = tfops.export.lower(export(function, example))
    assert not [target for target in targets(lowered) if "tfops" in target]
    in_torch, in_onnx = lowered.module(), Onnx(lowered)
    for args in others:
        expected = value_and_gradient(function, *args)
        assert_close(value_and_gradient(in_torch, *args), expected, rtol=1e-4, atol=1e-4)
        assert_close(in_onnx(*args), expected[0], rtol=1e-4, atol=1e-4)


GROUPS = {
    "convolutions": [name for name in CALLS if "conv" in name],
    "layers": [name for name in CALLS if name.startswith("nn.")],
    "loops": ["map_fn", "scan", "foldl", "foldr", "while_loop", "TensorArray"],
}
# These need a finished autograd graph, or take sparse tensors, which export does not.
_NOT_EXPORTED = [name for name in CALLS if name.endswith(("jacobian", "lookup_sparse"))]
GROUPS["others"] = sorted(set(CALLS).difference(*GROUPS.values(), _NOT_EXPORTED))


@pytest.mark.parametrize("group", GROUPS)
def test_functions_and_layers(group):
    def call(x):
        x = x.view(*x.shape[:3], 4)
        return [CALLS[name](x) for name in GROUPS[group]]

    check(call, [torch.randn(3, 8, 6, 4)], [torch.randn(5, 10, 12, 4)])


@pytest.mark.parametrize("method", ["bilinear", "nearest", "area", "lanczos3"])
def test_a_resize_to_a_dynamic_size(method):
    def call(x, like):
        return tfops.image.resize(x, like.shape, method, antialias=method == "lanczos3")

    sizes = [(2, 8, 6, 3), (5, 9)], [(3, 11, 14, 3), (6, 4)], [(1, 3, 5, 3), (1, 7)]
    check(call, *([torch.randn(shape) for shape in shapes] for shapes in sizes))


def test_a_transposed_convolution_with_strides():
    filters = torch.randn(3, 3, 2, 4)

    def call(x):
        batch, height, width, _ = x.shape
        shapes = {
            "SAME": [batch, 2 * height, 2 * width - 1, 2],
            "VALID": [batch, 2 * height + 2, 2 * width + 1, 2],
        }
        return [tfops.conv2d_transpose(x, filters, shapes[kind], 2, kind) for kind in shapes]

    check(call, [torch.randn(2, 5, 6, 4)], [torch.randn(3, 4, 7, 4)], [torch.randn(1, 1, 2, 4)])


def test_the_functions_of_scatter():
    def call(x, index, indptr):
        count = indptr.shape[0]
        return (
            scatter.scatter_mean(x, index, 0),
            scatter.scatter_max(x, index, 0, dim_size=count),
            scatter.scatter_mul(x, index, 0, dim_size=count),
            scatter.scatter_softmax(x, index, 0, dim_size=count),
            scatter.segment_min_csr(x, indptr),
        )

    def arguments(rows, count):
        indptr = torch.randint(rows, (count,)).sort().values
        return torch.randint(-2, 3, (rows, 3)).float(), torch.randint(count, (rows,)), indptr

    check(call, arguments(9, 4), arguments(14, 7))


def test_ragged_arrays():
    def call(x, lengths, indices):
        ops = torch.ops.tfops
        array = ops.tensor_array_split(x, lengths)
        grown = ops.tensor_array_scatter(x, indices, x[indices % 2] * 2, True, True)
        rows = ops.tensor_array_concat(array, indices[0], lengths)
        return rows, grown, ops.tensor_array_gather(x, indices % 3)

    def arguments(lengths, indices):
        return torch.randn(sum(lengths), 2), torch.tensor(lengths), torch.tensor(indices)

    check(call, arguments([2, 0, 4], [2, 7, 7, 1]), arguments([1, 5, 0, 3], [4, 4, 12]))


@pytest.mark.parametrize("reduce", ["max", "std", "logsumexp"])
def test_segments_as_an_input_and_a_result(reduce):
    def call(x, segments, indices, weights):
        out = tfops.segment_reduce(x, segments, reduce, indices=indices, weights=weights)
        return out.clamp(min=-9), tfops.Segments(indices, x.shape[0])

    def arguments(rows, edges, count):
        segments = tfops.Segments(torch.randint(-1, count, (edges,)), count)
        return torch.randn(rows, 2), segments, torch.randint(rows, (edges,)), torch.rand(edges)

    check(call, arguments(4, 9, 5), arguments(7, 20, 11))


def test_the_layers_for_pyg():
    pytest.importorskip("torch_geometric")
    from torch_tfops import pyg

    layers = [pyg.SAGEConv(4, 2, "max"), pyg.GATConv(4, 2, heads=2, add_self_loops=False)]
    layers = [layer.requires_grad_(False) for layer in layers]

    def arguments(nodes, edges):
        return torch.randn(nodes, 4), torch.randint(nodes, (2, edges))

    check(lambda *args: [layer(*args) for layer in layers], arguments(5, 9), arguments(8, 20))


def test_a_scan_whose_derivative_needs_a_size():
    linear = torch.nn.Linear(4, 4)

    def call(x):
        def step(h, row):
            return linear(h + row).flatten().cumsum(0).view(h.shape) + torch.cat([h, row]).mean(0)

        return tfops.scan(step, x)

    model, other = Call(call), torch.randn(3, 7, 4)
    model.linear, sizes = linear, [({1: torch.export.Dim.DYNAMIC},)]
    program = torch.export.export(model, (torch.randn(3, 5, 4),), dynamic_shapes=sizes)
    for form in program, tfops.export.lower(program):
        assert_close(Onnx(form)(other), [call(other)])


def test_convolutions_that_pack_their_input():
    narrow, wide = torch.randn(1, 1, 3, 3), torch.randn(2, 2, 3, 3)

    def call(x):
        batch, height, width, _ = x.shape
        return (
            tfops.conv2d(x, narrow, 2, "SAME"),
            tfops.conv2d(x, wide, 3, "SAME"),
            tfops.conv2d(x, wide, [1, 2], "SAME"),
            tfops.conv2d_transpose(x, narrow, [batch, 2 * height, 2 * width, 3], 2),
        )

    check(call, [torch.randn(2, 9, 8, 3)], [torch.randn(3, 7, 13, 3)])


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_tied_infinities_of_a_softmax_get_their_gradient(backend):
    def call(x, ids):
        functions = tfops.unsorted_segment_softmax, tfops.unsorted_segment_logsumexp
        return [function(x, ids, 1) for function in functions]

    x, ids = torch.tensor([torch.inf, torch.inf, 1], requires_grad=True), torch.tensor([0, 0, 0])
    program = tfops.export.lower(export(call, [x, ids]))
    module = torch.compile(program.module()) if backend else program.module()
    shares, total = module(x, ids)
    assert (shares.tolist(), total.tolist()) == ([0.5, 0.5, 0], [torch.inf])
    (grad,) = torch.autograd.grad(
        [shares, total], x, [torch.tensor([1.0, 2, 3]), torch.tensor([8.0])]
    )
    assert grad.tolist() == [4 - 0.25, 4 + 0.25, 0]
    assert Onnx(program)(x, ids)[0].tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("is_lowered", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_onnx_keeps_the_constants_of_float64_exact(is_lowered):
    def call(x, small, ids):
        return (
            tfops.fused_batch_norm(x, small, small, small, small, is_training=False)[0],
            *tfops.fused_batch_norm(x, small, small, small, small, exponential_avg_factor=0.1),
            tfops.leaky_relu_grad(x, x, 0.3),
            tfops.selu_grad(x, x),
            tfops.unsorted_segment_max(x, ids, 2),
            tfops.unsorted_segment_min(x, ids, 2, empty_value=0.1),
            tfops.segment_log_softmax(x.relu().log(), ids, 1),
            tfops.local_response_normalization(x, 1, 0.1, 0.1, 0.3),
        )

    args = torch.randn(2, 3, 3, 4).double(), torch.rand(4).double() / 1000, torch.tensor([0, 0])
    program = torch.export.export(Call(call), args)
    model = Onnx(tfops.export.lower(program) if is_lowered else program)
    assert_close(model(*args), list(call(*args)), rtol=1e-12, atol=1e-14)


def test_onnx_keeps_a_tiny_epsilon():
    def call(x, ids):
        mean, variance = tfops.moments(x, [3], keepdims=True)
        return (
            tfops.batch_normalization(x, mean, variance, None, None, 1e-12),
            tfops.fused_batch_norm(x, x[0, 0, 0] + 1, x[0, 0, 0], epsilon=1e-9)[0],
            tfops.local_response_normalization(x, 1, 1e-9),
            scatter.scatter_logsumexp(x, ids, 0, dim_size=3),
            scatter.scatter_log_softmax(x.log(), ids, 0, dim_size=3),
            scatter.scatter_std(x, ids, 0, dim_size=3),
        )

    args = torch.zeros(2, 3, 3, 4), torch.tensor([0, 1])
    found = Onnx(torch.export.export(Call(call), args))(*args)
    assert_close(found, list(call(*args)), equal_nan=True)
    assert not any(out.any() for out in found[:3])
