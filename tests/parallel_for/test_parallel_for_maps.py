"""vectorized_map and pfor."""

import collections
import warnings

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops

Pair = collections.namedtuple("Pair", "left right")
each_chunk_size = pytest.mark.parametrize("chunk", [None, 1, 2, 5, 9])


@pytest.fixture(autouse=True)
def _a_loop_is_an_error():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* used a loop")
        yield


@each_chunk_size
def test_nests(chunk):
    a, b, shared = torch.randn(5, 3), np.random.rand(5).astype("f4"), torch.randn(1, 3)

    def fn(elems):
        (a, b), shared = elems["pair"], elems["rest"][0]
        assert elems["rest"][1] is None
        return {"sum": a + shared, "more": Pair(a * b, [None, 7, shared])}

    elems = {"pair": Pair(a, b), "rest": [shared, None]}
    found = tfops.vectorized_map(fn, elems, parallel_iterations=chunk)
    more = Pair(a * torch.tensor(b)[:, None], [None, torch.full((5,), 7), shared.expand(5, 3)])
    assert_close(found, {"sum": a + shared, "more": more})
    assert type(found["more"]) is Pair


@each_chunk_size
def test_pfor_indexes_and_differentiates(chunk):
    x = torch.randn(5, 5, requires_grad=True)
    found = tfops.pfor(lambda i: x[i].dot(x[:, i]) * i, 5, parallel_iterations=chunk)
    expected = (x @ x).diagonal() * torch.arange(5)
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize(("chunk", "sizes"), [(None, [7]), (3, [3, 3, 1]), (7, [7])])
def test_parallel_iterations_bounds_the_batch(chunk, sizes):
    seen = []
    tfops.pfor(lambda i: seen.append(len(torch.func.debug_unwrap(i))), 7, True, chunk)
    assert seen == sizes


def test_maps_nest():
    found = tfops.pfor(lambda i: tfops.pfor(lambda j: 10 * i + j, 3, parallel_iterations=2), 2)
    assert found.tolist() == [[0, 1, 2], [10, 11, 12]]


@each_chunk_size
def test_no_iterations(chunk):
    assert tfops.pfor(lambda i: torch.ones(3) * i, 0, parallel_iterations=chunk).shape == (0, 3)
    assert tfops.pfor(lambda i: torch.ones(0, 4)[i], 0).shape == (0, 4)
    assert tfops.vectorized_map(REFUSED["a branch"], torch.ones(0, 4)).shape == (0, 4)
    elems = torch.ones(0, 2), torch.ones(1, 2)
    assert tfops.vectorized_map(sum, elems, parallel_iterations=chunk).shape == (0, 2)


@each_chunk_size
def test_each_iteration_draws_its_own_numbers(chunk):
    assert len(tfops.pfor(lambda i: torch.rand(()), 5, parallel_iterations=chunk).unique()) == 5


@pytest.mark.parametrize("iters", [np.int32(3), torch.tensor(3)])
def test_iters_in_any_form(iters):
    assert tfops.pfor(lambda i: i, iters).tolist() == [0, 1, 2]


def test_the_index_is_on_the_device_asked_for():
    assert tfops.pfor(lambda i: i, 3, device="meta").is_meta


WEIGHTS = torch.tensor([1.0, 2.0, 3.0, 4.0], requires_grad=True)
REFUSED = {
    "a branch": lambda row: row if row.sum() > 0 else -row,
    "item": lambda row: row * row[0].item(),
    "numpy": lambda row: np.sort(row.numpy()),
    "a mask": lambda row: row[row > 0].sum(),
    "in place": lambda row: torch.zeros(4).add_(row),
    "autograd": lambda row: torch.autograd.grad((row * WEIGHTS).square().sum(), WEIGHTS)[0],
    "a batched size": lambda row: tfops.unsorted_segment_sum(row, [0, 1, 1, 0], (row < 9).sum()),
}


@pytest.mark.parametrize("fn", REFUSED.values(), ids=REFUSED)
def test_what_vmap_refuses_runs_in_a_loop(fn):
    rows = torch.randn(3, 4)
    expected = torch.stack([torch.as_tensor(fn(row)) for row in rows])
    with pytest.warns(UserWarning, match="vectorized_map used a loop") as caught:
        assert_close(tfops.vectorized_map(fn, rows), expected)
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(tfops.vectorized_map(fn, rows, warn=False), expected)
    with pytest.raises(ValueError, match=r"vmap cannot take .* fallback_to_while_loop is False"):
        tfops.vectorized_map(fn, rows, fallback_to_while_loop=False)


def test_pfor_warns_only_on_request():
    assert tfops.pfor(lambda i: [5, 6][i], 2).tolist() == [5, 6]
    with pytest.warns(UserWarning, match=r"pfor used a loop.*\.item\(\)"):
        tfops.pfor(lambda i: [5, 6][i], 2, warn=True)


def test_the_loop_matches_dicts_by_key():
    found = tfops.pfor(lambda i: {"a": 1, "b": 2} if i else {"b": 4, "a": 3}, 2)
    assert_close(found, {"a": torch.tensor([3, 1]), "b": torch.tensor([4, 2])})


@pytest.mark.parametrize("may_loop", [True, False])
@pytest.mark.parametrize("kind", [RuntimeError, ValueError, KeyError, torch.OutOfMemoryError])
def test_an_error_that_the_function_raises_is_never_retried(kind, may_loop):
    errors = [kind("not vmap's")]

    def fails_once(row):
        if errors:
            raise errors.pop()
        return row

    with pytest.raises(kind, match="not vmap's"):
        tfops.vectorized_map(fails_once, torch.ones(3), may_loop)


@pytest.mark.parametrize("may_loop", [True, False])
def test_an_error_of_an_op_is_raised_as_it_is_without_vmap(may_loop):
    with pytest.raises(RuntimeError, match="inconsistent tensor size") as error:
        tfops.vectorized_map(lambda row: row @ torch.ones(5), torch.ones(3, 4), may_loop)
    assert error.value.__context__ is None


def test_an_error_late_in_the_loop():
    with pytest.raises(ZeroDivisionError):
        tfops.pfor(lambda i: 1 / (2 - i.item()), 4, warn=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfops.pfor(abs, -1), ValueError, "iters must not be negative, got -1"),
        (lambda: tfops.pfor(abs, 2.0), TypeError, "iters must be an integer, got 2.0"),
        (lambda: tfops.pfor(3, abs), TypeError, "loop_fn must be callable, got int"),
        (lambda: tfops.pfor(abs, 2, True, 0), ValueError, "parallel_iterations must be positive"),
        (lambda: tfops.pfor(lambda i: "a", 2), TypeError, "each result must be a tensor"),
        (lambda: tfops.pfor(lambda i: torch.ones(i), 2), ValueError, r"shapes, got .*0.* and .*1"),
        (lambda: tfops.pfor(lambda i: [i] * i.item(), 2), ValueError, "the same structure"),
        (lambda: tfops.vectorized_map(abs, [1.0, 2.0]), ValueError, "a list counts as a nest"),
        (lambda: tfops.vectorized_map(abs, ()), ValueError, "with a first dimension"),
        (
            lambda: tfops.vectorized_map(sum, (torch.ones(2), torch.ones(3, 1))),
            ValueError,
            r"same number of rows, or one, got shapes \[\[2\], \[3, 1\]\]",
        ),
    ],
)
def test_messages(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("chunk", [None, 2])
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_they_compile(chunk, backend):
    def function(x, shared):
        fn = lambda pair: {"y": tfops.sqrt_grad(*pair), "none": None}  # noqa: E731
        y = tfops.vectorized_map(fn, (x, shared), parallel_iterations=chunk)["y"]
        return tfops.pfor(lambda i: y[i] * i, len(x), parallel_iterations=chunk)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows in 5, 6:
        x, shared = torch.rand(rows, 3) + 1, torch.rand(1, 3)
        assert_close(compiled(x, shared), 0.5 * shared / x * torch.arange(rows)[:, None])


def test_after_a_graph_break_the_loop_still_serves():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: tfops.vectorized_map(REFUSED["a branch"], x + 1, warn=False), backend="aot_eager"
    )
    assert compiled(torch.tensor([[1.0], [-4.0]])).tolist() == [[2], [3]]


@each_chunk_size
def test_a_constant_result_has_rows_of_its_own(chunk):
    constant = torch.zeros(2)
    found = tfops.pfor(lambda i: constant, 3, parallel_iterations=chunk)
    found[0, 0] = 7
    assert (found[:, 0].tolist(), constant.tolist()) == ([7, 0, 0], [0, 0])


def test_a_loop_never_starts_from_changed_elements():
    def function(i):
        i += 1
        return i.item()

    assert tfops.pfor(function, 3).tolist() == [1, 2, 3]


@pytest.mark.parametrize("loops", [False, True])
def test_a_row_that_the_index_picks_is_a_copy(loops):
    def function(i):
        row = x[i, :1]
        row += 10
        return row * (i.item() if loops else i)

    x, rows = torch.ones(3, 2), torch.arange(3)
    for found in (
        tfops.pfor(function, 3),
        tfops.vectorized_map(function, rows, warn=False),
    ):
        assert found.tolist() == [[0], [11], [22]] and x.eq(1).all()


def test_a_list_of_batched_numbers_as_our_argument_loops():
    found = tfops.pfor(lambda i: tfops.unsorted_segment_sum([1, 2], [i, i], 2), 2)
    assert found.tolist() == [[3, 0], [0, 3]]


def test_a_failure_on_the_stand_in_for_no_rows_says_so():
    with pytest.raises(ValueError, match=r"with no iterations.* a call on zeros.* by zero"):
        tfops.vectorized_map(lambda row: 6 // int(row), torch.ones(0))


@pytest.mark.parametrize("mode", ["vmap", "chunks", "loop", "compiled"])
def test_the_function_may_change_its_arguments(mode):
    def function(pair):
        row, shared = pair
        shared += 1
        row += shared
        return -row if mode == "loop" and row < 0 else row * row

    def call(*elems):
        chunk = 1 if mode == "chunks" else None
        return tfops.vectorized_map(function, elems, warn=False, parallel_iterations=chunk)

    if mode == "compiled":
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    rows, shared = torch.tensor([[1.0], [2.0]], requires_grad=True), torch.tensor([[10.0]])
    out = call(rows, shared)
    assert out.tolist() == [[144], [169]]
    assert torch.autograd.grad(out.sum(), rows)[0].tolist() == [[24], [26]]
    assert (rows.tolist(), shared.tolist()) == ([[1], [2]], [[10]])


def test_a_returned_row_is_no_view_of_elems():
    elems = torch.ones(2, 3)
    tfops.vectorized_map(lambda row: row, elems).zero_()
    assert elems.sum() == 6
