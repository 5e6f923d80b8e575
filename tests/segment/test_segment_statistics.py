"""Softmax, the two-pass reductions and weights that broadcast, on a `Segments`."""

import itertools

import pytest
import torch
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_tfops as tfops
from tests.helpers.segment.messages import FUSED, STATISTICS, graph, with_gradients
from tests.helpers.segment.statistics import assert_matches_the_loop, inputs, ours

INF, NAN = torch.inf, torch.nan
SMOOTH = STATISTICS[:3]
# The shapes of a row of the data, and of a row of the weights.
BROADCASTS = [
    ((3, 10), (1, 10)),
    ((1, 10), (9, 1)),
    ((1, 10), (9,)),
    ((1, 3), (2, 3)),
    ((1,), (4,)),
    ((2, 3, 1, 2), (1, 1, 1, 2)),
    ((2, 3, 2), (2, 1, 2)),
    ((3, 1, 2), (1, 2, 1)),
    ((3, 0), (1, 0)),
]


@pytest.mark.kernel
@pytest.mark.parametrize("reduction", STATISTICS)
def test_statistics_match_a_loop(reduction, kernel_device):
    shapes = [((), None), ((), ()), ((2, 3), (2,)), ((19,), (19,)), ((3, 40), ()), ((5000,), None)]
    for row, weight_row in shapes:
        data, weights, indices, ids = inputs(row, weight_row, kernel_device)
        if reduction != "std":  # whose gradient at equal rows is rounding, in the loop too
            assert_matches_the_loop(reduction, data, weights, indices, ids)
        rows = torch.randn(len(ids), *row).to(data)
        assert_matches_the_loop(reduction, rows, weights, None, ids)
        order = torch.randperm(len(ids), device=ids.device)
        assert_matches_the_loop(reduction, rows, weights, order.int(), ids)


@pytest.mark.kernel
@pytest.mark.parametrize("reduction", [*FUSED, "logsumexp", "var", "argmax"])
def test_weights_broadcast_in_both_directions(reduction, device):
    for row, weight_row in BROADCASTS:
        data, weights, indices, ids = inputs(row, weight_row, device)
        if data.numel() == 0:
            assert ours(reduction, indices, ids)(data, weights).shape == (4, 3, 0)
            continue
        assert_matches_the_loop(reduction, data, weights, indices, ids)
        assert_matches_the_loop(reduction, torch.randn(14, *row).to(data), weights, None, ids)


def test_the_gradient_of_a_broadcast_half_is_rounded_once(device):
    """One copy of the row gets 257, which bfloat16 lacks, and another gets -256."""
    data = torch.ones(1, 1, 2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    weights = torch.tensor([[256.0, -256, 0, 0], [1, 0, 0, 0]]).view(2, 2, 1, 2).to(data)
    tfops.sparse_segment_sum(data, [0, 0], [0, 0], weights=weights).sum().backward()
    assert data.grad.flatten().tolist() == [1, 1]


def test_broadcasts_by_arithmetic():
    vectors, graph = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]), tfops.Segments([0, 0], 2)
    filters = torch.tensor([[[1.0, 10.0]], [[1.0, 100.0]]])
    out = tfops.segment_reduce(
        vectors, graph, "sum", indices=[0, 0], weights=filters, empty_value=7
    )
    assert out.tolist() == [[[2, 220], [6, 440]], [[7, 7], [7, 7]]]
    out = tfops.sparse_segment_sum(vectors[:, :1], [0, 0], [0, 0], weights=filters.mT)
    assert out.tolist() == [[[2, 4], [110, 220]]]
    with pytest.raises(ValueError, match=r"sparse_gradient=True, .* got shape \[2, 1, 2\]"):
        tfops.sparse_segment_sum(vectors, [0, 0], [0, 0], weights=filters, sparse_gradient=True)
    with pytest.raises(ValueError, match=r"of \[2, 2\]; got shape \[2, 1, 3\]"):
        tfops.sparse_segment_sum(vectors, [0, 0], [0, 0], weights=torch.ones(2, 1, 3))
    with pytest.raises(IndexError, match="indices has 1 at position 1, but data has 1 rows"):
        tfops.segment_reduce(vectors, graph, "sum", indices=[0, 1], weights=filters)


@pytest.mark.parametrize(
    ("reduction", "options", "expected"),
    [
        ("var", {}, [0, 0, 14 / 3]),
        ("var", {"correction": 1}, [0, 0, 7]),
        ("std", {"correction": 2, "empty_value": -1}, [0, -1, 14**0.5]),
        ("std", {"correction": 3}, [0, 0, 0]),
        ("var", {"weights": [1, 6, 3, 1]}, [0, 0, 0]),
    ],
)
def test_variance_by_arithmetic(reduction, options, expected):
    segments = tfops.Segments([0, 2, 2, 2], 3)
    found = tfops.segment_reduce([5.0, 1.0, 2.0, 6.0], segments, reduction, **options)
    assert found.tolist() == pytest.approx(expected)


def test_a_large_mean_does_not_cancel_and_equal_rows_have_no_gradient():
    data = torch.tensor([1e7, 1e7 + 2, 3.0, 3.0], requires_grad=True)
    out = tfops.segment_reduce(data, tfops.Segments([0, 0, 1, 1], 3), "std")
    out.sum().backward()
    assert (out.tolist(), data.grad.tolist()) == ([1, 0, 0], [-0.5, 0.5, 0, 0])


@pytest.mark.parametrize(
    ("reduction", "options", "error", "message"),
    [
        ("var", {"correction": -1}, ValueError, "correction must not be negative, got -1"),
        ("var", {"correction": 0.5}, TypeError, "correction must be an integer, got 0.5"),
        ("mean", {"correction": 1}, ValueError, "for var and std, got reduce='mean'"),
        ("std", {"indices": [2]}, IndexError, "indices has 2 at position 0"),
    ],
)
def test_bad_input(reduction, options, error, message):
    with pytest.raises(error, match=message):
        tfops.segment_reduce([1.0], tfops.Segments([0], 1), reduction, **options)


def test_bad_input_to_softmax():
    one = tfops.Segments([0], 1)
    for function in tfops.segment_softmax, tfops.segment_log_softmax:
        for arguments, message in [
            (([1], one), "data must be floats"),
            (([1.0, 2.0], one), "data has length 2, but segments has length 1"),
            (([1.0], one, 2), "has its own num_segments"),
            (([1.0, 2.0], [1, 0]), "ids must not decrease"),
        ]:
            with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
                function(*arguments)


def test_infinities_nan_and_dropped_rows(device):
    def tensor(*values):
        return torch.tensor(values, device=device)

    data = tensor(-INF, -INF, INF, 1, INF, NAN, 1, -INF, 5, NAN)
    segments = tfops.Segments(tensor(0, 0, 1, 1, 1, 2, 2, 3, 3, -1), 5)
    shares = tensor(0, 0, 0.5, 0, 0.5, NAN, NAN, 0, 1, 0)
    assert_close(tfops.segment_softmax(data, segments), shares, equal_nan=True)
    logs = tfops.segment_log_softmax(data, segments)
    assert_close(logs.exp(), shares, equal_nan=True)
    for indices in None, torch.arange(10, device=device):

        def reduce(x, how="logsumexp", indices=indices):
            return tfops.segment_reduce(x, segments, how, indices=indices)

        assert_close(reduce(data), tensor(-INF, INF, NAN, 5, -INF), equal_nan=True)
        # What follows -inf sends back NaN, and the logarithm of a mask has an infinite tangent.
        (found,) = torch.func.vjp(reduce, data)[1](tensor(NAN, 1, 1, 1, NAN))
        assert_close(found, shares, equal_nan=True)
        assert jvp(reduce, (data,), (data.abs(),))[1][[0, 3, 4]].tolist() == [0, 5, 0]
        assert reduce(data, "argmax").tolist() == [0, 2, 5, 8, -1]
        assert reduce(data, "argmin").tolist() == [0, 3, 5, 7, -1]
    assert grad(lambda x: tfops.segment_log_softmax(x, segments)[8:].sum())(data)[9] == 0


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int64, torch.float16], ids=str)
def test_the_first_edge_wins_a_tie_in_any_dtype(dtype, device):
    data, _, indices, ids = inputs((9,), None, device, edges=40)
    for reduction in "argmax", "argmin":
        assert_matches_the_loop(reduction, (data * 2).long().to(dtype), None, indices, ids)


@pytest.mark.kernel
@pytest.mark.parametrize("width", [1, 8, 70])
def test_softmax_matches_torch(width, kernel_device):
    ids = graph(1, 30, 9, kernel_device)[1]
    data = torch.randn(width, 30, dtype=torch.float64, device=kernel_device).T * 30

    def loop(x, function):
        out = torch.zeros_like(x)
        for segment in range(9):
            out[ids == segment] = function(x[ids == segment], 0)
        return out

    for name in "softmax", "log_softmax":
        function = getattr(tfops, f"segment_{name}")
        assert_close(
            with_gradients(
                lambda x, f=function: f(x, tfops.Segments(ids, 9)).nan_to_num(NAN, INF, 0), data
            ),
            with_gradients(lambda x, name=name: loop(x, getattr(torch, name)), data),
        )
    nowhere = tfops.Segments(torch.full_like(ids, -1), 0)
    assert tfops.segment_softmax(data, nowhere).count_nonzero() == 0
    assert tfops.segment_log_softmax(data, nowhere).isneginf().all()


@pytest.mark.parametrize(
    ("reduction", "shapes"),
    [*((name, ((2, 2), (2,))) for name in SMOOTH), ("mean", ((2, 2), (1, 2)))],
)
def test_derivatives_of_every_order(reduction, shapes, device):
    data, weights, indices, ids = inputs(*shapes, device, nodes=3, edges=7, count=3)

    def function(x, w):
        return ours(reduction, indices, ids, 3)(x, w).clamp(min=-1e3)

    def slope(x, w):
        return torch.autograd.grad(function(x, w).sin().sum(), (x, w), create_graph=True)

    leaves = data.requires_grad_(), weights.requires_grad_()
    assert gradcheck(function, leaves, check_forward_ad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)
    assert gradgradcheck(slope, leaves, fast_mode=True)


@pytest.mark.parametrize("reduction", ["logsumexp", "var", "argmax"])
@pytest.mark.parametrize("weight_row", [None, (2,)])
def test_vmap_over_any_arguments(reduction, weight_row, device):
    members = [inputs((2, 2), weight_row, device) for _ in range(2)]
    members = [(x, w, indices % 5, ids) for x, w, indices, ids in members]

    def step(x, w, indices, ids):
        return ours(reduction, indices, ids)(x, w)

    function = step if reduction == "argmax" else grad(lambda *a: step(*a)[:3].sin().sum())
    choices = [None, -1], [None, 0] if weight_row else [None], [None, 1], [None, 0]
    for in_dims in list(itertools.product(*choices))[1:]:
        columns = list(zip(zip(*members, strict=True), in_dims, strict=True))
        batch = [parts[0] if dim is None else torch.stack(parts, dim) for parts, dim in columns]
        each = [function(*(x[0 if dim is None else i] for x, dim in columns)) for i in range(2)]
        expected = tree_map(lambda *parts: torch.stack(parts), *each)
        assert_close(vmap(function, in_dims)(*batch), expected)
