"""The sorted and sparse reductions: edge values, errors, symbolic sizes and sparse gradients."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jacrev, jvp, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.kernel_errors import KernelValueError
from tests.helpers.segment.messages import looped, with_gradients
from torch_tfops.segment._ids._primitives import SortedEnds

INF = torch.inf
SPARSE = ("sum", "mean", "sqrt_n")


def sparse(reduction):
    return getattr(tfops, f"sparse_segment_{reduction}")


@pytest.mark.kernel
@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "min", "max"])
@pytest.mark.parametrize(
    ("rows", "width", "count"), [(60, 1, 40), (400, 1, 9), (70, 37, 30), (300_000, 2, 3)]
)
def test_against_a_loop(kernel_device, reduction, rows, width, count):
    ids = torch.randint(count, (rows,), device=kernel_device).sort().values
    data = torch.randint(2, (rows, width), device=kernel_device).double() * 2 - 1
    reduce = getattr(tfops, f"segment_{reduction}")
    expected = with_gradients(lambda x: looped(x, ids, int(ids[-1]) + 1, reduction), data)
    assert_close(with_gradients(lambda x: reduce(x, ids), data), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_extrema_keep_infinities_and_fill_only_empty_segments(kernel_device, dtype):
    data = torch.tensor([-INF, -INF, -1, torch.nan, 3], dtype=dtype, device=kernel_device)
    for sign, reduce in (1, tfops.segment_max), (-1, tfops.segment_min):
        for fill, options in (0, {}), (9, {"empty_value": 9 * sign}):
            expected = sign * data.new_tensor([-INF, fill, -1, torch.nan, fill])
            assert_close(
                reduce(sign * data, [0, 0, 2, 3, 3], 5, **options), expected, equal_nan=True
            )


@pytest.mark.parametrize(
    ("dtype", "values", "mean"),
    [
        (torch.int8, [100] * 256, 100),
        (torch.int32, [-4, -7], -5),
        (torch.int64, [2**62 - 1, 2**62 - 3], 2**62 - 2),
        (torch.uint64, [2**63 + 7, 2**62, 0], (2**63 + 7 + 2**62) // 3),
        (torch.uint64, [2**64 - 1], 2**64 - 1),
    ],
)
def test_integer_means_truncate(dtype, values, mean):
    found = tfops.segment_mean(torch.tensor(values, dtype=dtype), [1] * len(values))
    assert (found.tolist(), found.dtype) == ([0, mean], dtype)


def test_hessian_of_squared_sums():
    loss = grad(lambda x: tfops.segment_sum(x, [0, 0, 1]).square().sum())
    assert jvp(loss, (torch.tensor([1.0, 2.0, 4.0]),), (torch.ones(3),))[1].tolist() == [4, 4, 2]


@pytest.mark.parametrize("reduction", SPARSE)
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("sparse_gradient", [False, True])
def test_no_indices_give_zeros_and_a_zero_gradient(reduction, count, sparse_gradient, device):
    def lookup(table, weights):
        return sparse(reduction)(
            table, [], [], count, weights=weights, sparse_gradient=sparse_gradient
        )

    for weights in None, torch.ones(0, device=device):
        out, by_table, *_ = with_gradients(lookup, torch.ones(4, 2, device=device), weights)
        assert_close(
            (out, by_table.to_dense()), (out.new_zeros(count or 0, 2), out.new_zeros(4, 2))
        )


@pytest.mark.parametrize(("reduction", "weights"), [("mean", [2.0, -2.0]), ("sqrt_n", [0.0, 0.0])])
def test_a_zero_denominator_gives_zero(reduction, weights):
    def lookup(table, weights):
        return sparse(reduction)(table, [0, 1], [0, 0], weights=weights)

    found = with_gradients(lookup, torch.tensor([10.0, 20.0]), torch.tensor(weights))
    assert [x.tolist() for x in found] == [[0], [0, 0], [0, 0]]


def test_half_types_round_once():
    table, many = torch.ones(1, dtype=torch.bfloat16), [0] * 5000
    out, by_table = with_gradients(lambda x: tfops.sparse_segment_mean(x, many, many), table)
    assert (out.item(), by_table.item()) == (1, -2)


def test_ordinary_forms_of_input():
    indices = np.array([1, 9, 0, 9, 1], dtype=np.uint8)[::2]
    ids = torch.tensor([0, 0, 2], dtype=torch.int16)
    table = torch.tensor([[1.0, 3.0], [2.0, 4.0]]).T
    found = tfops.sparse_segment_sum(table, indices, ids, np.int64(3), weights=(1, 2, 1))
    assert found.tolist() == [[5, 8], [0, 0], [3, 4]]


@pytest.mark.parametrize(
    ("ids", "count", "error", "message"),
    [
        ([0, 2, 1], None, ValueError, "has 1 at position 2, after 2, but ids must not decrease"),
        ([0, 2, 1], 3, ValueError, "has 1 at position 2, after 2"),
        ([-1, 0, 1], None, IndexError, "has -1 at position 0, but ids must not be negative"),
        ([0, 1, -7], None, IndexError, "has -7 at position 2"),
        ([3, 1, 2**60], None, ValueError, "has 1 at position 1"),
        (
            [0, 1, 2],
            2,
            IndexError,
            "has 2 at position 2, but ids must be less than num_segments = 2",
        ),
    ],
)
def test_bad_ids(ids, count, error, message):
    with pytest.raises(error, match=f"segment_max: segment_ids {message}"):
        tfops.segment_max(torch.ones(3), ids, count)
    with pytest.raises(error, match=f"sparse_segment_sum: segment_ids {message}"):
        tfops.sparse_segment_sum(torch.ones(1, 0), [0, 0, 0], ids, count)
    with pytest.raises(error, match=message):
        SortedEnds.portable(torch.tensor(ids), count, "segment_sum")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tfops.segment_sum([1, 2], [0]),
            ValueError,
            "data has length 2, but segment_ids has length 1",
        ),
        (lambda: tfops.segment_sum(1, [0]), ValueError, "data must have rows"),
        (lambda: tfops.segment_sum([[1]], [[0]]), ValueError, "segment_ids must be 1-D"),
        (lambda: tfops.segment_sum([1], [0], -2), ValueError, "must not be negative, got -2"),
        (lambda: tfops.segment_sum([1], [2**63 - 1]), ValueError, "too large"),
        (lambda: tfops.segment_sum([1], [2**50]), RuntimeError, "out of memory"),
        (
            lambda: tfops.segment_sum(torch.ones(1, device="meta"), [0]),
            ValueError,
            "num_segments must be given",
        ),
        (
            lambda: vmap(tfops.segment_sum)(torch.ones(2, 1), torch.zeros(2, 1).long()),
            ValueError,
            "needs num_segments",
        ),
        (
            lambda: vmap(lambda i: tfops.segment_sum([1, 2], i, 2))(torch.tensor([[0, 1], [1, 0]])),
            KernelValueError,
            "batch member 1: segment_ids has 0 at position 1",
        ),
        (lambda: tfops.sparse_segment_sum([1], [0, 0], [0]), ValueError, "indices has length 2"),
        (
            lambda: tfops.sparse_segment_sum([1], [0, 1], [0, 0]),
            IndexError,
            "indices has 1 at position 1, but data has 1 rows",
        ),
        (
            lambda: tfops.sparse_segment_sum([1], [2**32], [0]),
            IndexError,
            "has 4294967296 at position 0",
        ),
        (lambda: tfops.sparse_segment_sum([[]], [-1], [0]), IndexError, "indices has -1"),
        (lambda: tfops.sparse_segment_sum([], [0], [0]), IndexError, "data has 0 rows"),
        (
            lambda: tfops.sparse_segment_sum([1.0], [3], [0], weights=[1]),
            IndexError,
            "indices has 3",
        ),
        (
            lambda: tfops.sparse_segment_mean([1], [0], [0]),
            ValueError,
            "must be floats, got torch.int64",
        ),
    ],
)
def test_other_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


class Bags(torch.nn.Module):
    def forward(self, table, indices, ids):
        means = tfops.sparse_segment_mean(table, indices, ids, weights=table[indices, 0].exp())
        return means * tfops.segment_max(table[indices], ids).sum(0)


def bags(size, device):
    ids = torch.randint(size, (2 * size + 1,), device=device).sort().values
    return torch.randn(size, 2, device=device), ids.flip(0), ids


def test_the_length_of_the_result_is_symbolic_under_compile(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Bags(), fullgraph=True, dynamic=True, backend=counter)
    for size in 4, 9:
        table, *rest = bags(size, device)
        found = with_gradients(lambda x, rest=rest: compiled(x, *rest), table)
        assert_close(found, with_gradients(lambda x, rest=rest: Bags()(x, *rest), table))
    assert counter.frame_count == 1


@pytest.mark.parametrize("strict", [False, True])
def test_the_length_of_the_result_is_symbolic_under_export(strict, device):
    auto, file = {0: torch.export.Dim.AUTO}, io.BytesIO()
    program = torch.export.export(
        Bags(), bags(4, device), dynamic_shapes=(auto,) * 3, strict=strict
    )
    torch.export.save(program, file)
    loaded, other = torch.export.load(file), bags(9, device)
    for module in loaded.module(), loaded.run_decompositions().module():
        assert_close(module(*other), Bags()(*other))


@pytest.mark.parametrize("reduction", SPARSE)
@pytest.mark.parametrize("rows", [10, 1000])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_sparse_gradient_is_the_dense_one(reduction, rows, weighted, device):
    indices, ids = [7, 2, 7, 9, 2, 7], [0, 0, 0, 2, 3, 3]
    table = torch.randn(rows, 2, 3, dtype=torch.float64, device=device)
    weights = torch.rand(6, 2, dtype=torch.float64, device=device) if weighted else None
    out, by_table, *rest = with_gradients(
        lambda x, w: sparse(reduction)(x, indices, ids, weights=w, sparse_gradient=True),
        table,
        weights,
    )
    assert by_table.is_coalesced()
    assert by_table.indices().tolist() == [[2, 7, 9]]
    arguments = torch.tensor(ids, device=device), 4, reduction, torch.tensor(indices, device=device)
    assert_close(
        (out, by_table.to_dense(), *rest),
        with_gradients(lambda x, w: looped(x, *arguments, w), table, weights),
    )


def test_the_sparse_gradient_never_touches_the_whole_table():
    table = torch.ones(1, 4096).expand(2**32 - 1, -1).requires_grad_()  # 64 TB if it were dense
    out = tfops.sparse_segment_sum(table, [2**32 - 2, 5], [0, 0], sparse_gradient=True)
    assert torch.autograd.grad(out.sum(), table)[0].indices().tolist() == [[5, 2**32 - 2]]


@pytest.mark.parametrize("compiled", [False, True])
def test_sparse_adam_moves_only_the_rows_used(compiled, device):
    table = torch.nn.Parameter(torch.zeros(4, 1, device=device))
    optimizer = torch.optim.SparseAdam([table], lr=0.5)

    def loss():
        return tfops.sparse_segment_mean(table, [1, 3, 1], [0, 0, 1], sparse_gradient=True).sum()

    torch.compiler.reset()
    (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)().backward()
    optimizer.step()
    assert table[:, 0].tolist() == pytest.approx([0, -0.5, 0, -0.5])


def test_sparse_gradient_changes_nothing_in_compiled_inference(device):
    def lookup(table):
        return tfops.sparse_segment_sum(table, [0, 1], [0, 0], 1, sparse_gradient=True)

    torch.compiler.reset()
    table = torch.ones(2, device=device, requires_grad=True)
    with torch.no_grad():
        assert torch.compile(lookup, fullgraph=True, backend="aot_eager")(table).tolist() == [2]


def test_a_graph_break_does_not_compile_our_internals():
    def total(data, offsets):
        return tfops.segment_reduce(data + 1, tfops.Segments.from_offsets(offsets), "sum") * 2

    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    assert torch.compile(total, backend=counter)(
        torch.ones(3), torch.tensor([0, 1, 3])
    ).tolist() == [4, 8]
    assert counter.frame_count == 2


def test_the_sparse_gradient_refuses_all_else():
    table = torch.ones(3, 2, requires_grad=True)

    def lookup(table):
        return tfops.sparse_segment_sum(table, [0, 2], [0, 0], 1, sparse_gradient=True).square()

    def twice():
        (first,) = torch.autograd.grad(lookup(table).sum(), table, create_graph=True)
        first.values().sum().backward()

    for call in (
        twice,
        lambda: jvp(lookup, (table,), (table,)),
        lambda: vmap(lookup)(table[None]),
        lambda: jacrev(lookup)(table),
    ):
        with pytest.raises(RuntimeError, match="sparse_gradient=True"):
            call()
    assert grad(lambda x: lookup(x).sum())(table).to_dense().tolist() == [[4, 4], [0, 0], [4, 4]]


@pytest.mark.parametrize("shape", [(3,), (3, 2), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sqrt_n"])
def test_a_zero_denominator_gives_zero_for_rows_that_are_not_finite(reduction, shape):
    table = torch.tensor([torch.inf, torch.nan, 5.0]).view(3, 1, 1).repeat(1, 2, 2)
    weights = torch.tensor([0.0, 0.0, 2.0]).view(3, *[1] * (len(shape) - 1)).expand(shape)
    expected = torch.tensor([0.0, 5.0]).view(2, 1, 1).expand(2, 2, 2)

    def average(table, **options):
        function = getattr(tfops, f"sparse_segment_{reduction}")
        return function(table, [0, 1, 2], [0, 0, 1], weights=weights, **options)

    assert_close(average(table), expected)
    assert_close(torch.vmap(average)(table[None])[0], expected)
    if len(shape) < 3:
        assert_close(average(table, sparse_gradient=True), expected)
    if len(shape) == 1:
        ids, factors = (
            torch.sparse_coo_tensor([[0, 0, 1], [0, 1, 0]], values, check_invariants=True)
            for values in ([0, 1, 2], weights)
        )
        combiner = reduction.replace("_", "")
        assert_close(tfops.embedding_lookup_sparse(table, ids, factors, combiner), expected)
