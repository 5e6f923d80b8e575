"""Under Inductor, the drop-in and our min and max build no row for each edge."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.backend.messages import (
    NODES,
    SEGMENTS,
    builds_rows,
    each,
    sample,
    with_specials,
)
from tests.helpers.inductor_graphs import Compiled, check, value_and_gradients
from torch_tfops import scatter
from torch_tfops.segment._fusion import _ops


def weighted(reduce):
    return lambda x, w, s, t: scatter.scatter(x[s] * w, t, 0, None, SEGMENTS, reduce)


def with_positions(x, w, s, t):
    best, positions = scatter.scatter_max(x.index_select(0, s), t, 0, None, SEGMENTS)
    return best + positions


def heads(x, w, s, t):
    return x.view(-1, 3, 4)[s] * torch.stack([w, -w, 2 * w], 1)


def batched(reduce):
    def function(x, w, s, t):
        rows = x.view(NODES, 3, 4).transpose(0, 1)[:, s] * w
        return scatter.scatter(rows, t, -2, None, SEGMENTS, reduce)

    return function


FUSED = {
    **{reduce: weighted(reduce) for reduce in ("sum", "mean", "min", "max")},
    **{f"batched {reduce}": batched(reduce) for reduce in ("mean", "max")},
    "positions": with_positions,
    "min of heads": lambda *args: scatter.scatter_min(heads(*args), args[3], 0, None, SEGMENTS)[0],
    "expanded": lambda x, w, s, t: scatter.scatter_sum(
        x[s], scatter.utils.broadcast(t, x[s], 0), 0, None, SEGMENTS
    ),
    "out": lambda x, w, s, t: scatter.scatter_sum(x[s] * w, t, 0, x[:SEGMENTS].clone()),
    "no size": lambda x, w, s, t: scatter.scatter_mean(x[s] * w, t, 0),
    "two tables": lambda x, w, s, t: scatter.scatter_mean(x[s] * x[:3].cos()[t % 3], t, 0, None, 9),
    "csr": lambda x, w, s, t: scatter.segment_csr(
        x[s] * w, torch.tensor([2, 9, 9, 20]), None, "mean"
    ),
    "coo": lambda x, w, s, t: scatter.segment_coo(
        scatter.gather_coo(x, s.sort()[0]) * w, t.sort()[0], None, SEGMENTS, "max"
    ),
    "unsorted max": lambda x, w, s, t: tfops.unsorted_segment_max(x[s] * w, t - 1, SEGMENTS),
    "unsorted min": lambda x, w, s, t: tfops.unsorted_segment_min(
        x[s - 3], t - 1, SEGMENTS, empty_value=torch.inf
    ),
    "unsorted max of heads": lambda *args: tfops.unsorted_segment_max(
        heads(*args), args[3], SEGMENTS, empty_value=0
    ),
}


@each(FUSED, ["mean", "max", "unsorted max"])
def test_no_row_is_built_for_an_edge(name):
    compiled = check(FUSED[name], *sample())
    assert not builds_rows(compiled)
    for seed in range(8):
        args = with_specials(sample(), seed)
        found, expected = (value_and_gradients(f, *args) for f in (compiled, FUSED[name]))
        assert_close(found[0], expected[0], equal_nan=True)
        # Eagerly, an edge that loses or is dropped multiplies its zero gradient by a NaN.
        for ours, eager in zip(found[1:], expected[1:], strict=True):
            assert_close(ours[~eager.isnan()], eager[~eager.isnan()])


@each(FUSED, [])
def test_dynamic_sizes(name):
    compiled, args = check(FUSED[name], *sample(), dynamic=True), sample(edges=40)
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(FUSED[name], *args))


@each(["mean", "max", "unsorted max"], [])
@pytest.mark.parametrize(("edges", "width"), [(0, 3), (1, 3), (9, 1), (9, 0)])
def test_degenerate_sizes(name, edges, width):
    check(FUSED[name], *sample(edges, width))


@each(["sum", "max"], ["sum"])
def test_a_bad_index_raises(name):
    compiled = Compiled(FUSED[name])
    for bad in -1, SEGMENTS:
        args = sample()
        args[3][4] = bad
        with pytest.raises(IndexError, match=f"scatter_{name}: index has {bad} at position 4"):
            compiled(*args)


@pytest.mark.exhaustive
def test_weights_that_are_expanded_to_heads():
    def function(x, w, s, t):
        rows = x.view(-1, 3, 4)[s] * w[:, None].expand(-1, 3, 1)
        return tfops.unsorted_segment_max(rows, t, SEGMENTS, empty_value=0)

    check(function, *sample())


def test_two_tables_are_multiplied_in_pieces(monkeypatch):
    def function(x, w, s, t):  # which drops some edges
        return tfops.unsorted_segment_mean(x[s - 3] * x[:3].cos()[t % 3] * w.detach(), t - 1, 9)

    monkeypatch.setattr(_ops, "_PIECE_BYTES", 300)
    assert check(function, *sample()).our_ops.count("_segment_gather_pairs") == 3


@each(FUSED, [])
def test_generated_code(name):
    torch.compiler.reset()
    compiled, args = torch.compile(FUSED[name], fullgraph=True), sample()
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(FUSED[name], *args))
