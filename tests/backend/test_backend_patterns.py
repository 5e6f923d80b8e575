"""The backend fuses torch's own spellings of message passing, and keeps torch's results."""

from functools import partial

import pytest
import torch
from torch.nn.functional import embedding
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.helpers.backend.messages import (
    EDGES,
    NODES,
    SEGMENTS,
    WIDTH,
    builds_rows,
    each,
    expanded,
    reduced,
    sample,
    summed,
    with_specials,
)
from tests.helpers.inductor_graphs import Compiled, check, value_and_gradients
from torch_tfops import unsorted_segment_max
from torch_tfops._backend import compile_graph
from torch_tfops._core import native
from torch_tfops.scatter import scatter_max, scatter_sum

pytestmark = pytest.mark.native


def zeros(x):
    return x.new_zeros(SEGMENTS, x.shape[1])


def plain(x, w, s, t):
    return summed(x.index_select(0, s) * w, t)


def clamped_mean(x, w, s, t):
    count = x.new_zeros(SEGMENTS).scatter_add_(0, t, x.new_ones(t.shape[0])).clamp(min=1)
    return summed(x[s], t) / count[:, None]


def softmax(scores, t):
    terms = (scores - reduced(scores.detach(), t, "amax").index_select(0, t)).exp()
    return terms / (summed(terms, t) + 1e-16).index_select(0, t)


def attention(x, w, s, t):
    x = x.view(x.shape[0], 3, -1)
    scores = (x[s] * x[t]).sum(2) / 8 + w
    return summed(softmax(scores, t).unsqueeze(2) * x[s], t)


def batched(how):
    def function(x, w, s, t):
        rows = w * x.view(NODES, 3, 4).transpose(0, 1).index_select(-2, s)
        return how(rows, t, dim=1)

    return function


def maximum(x, w, s, t):
    return reduced(x.index_select(0, s) * w, t, "amax")


def paired(x, w, s, t):
    return summed(x[s] * embedding((s + t) % 3, x[:3].cos(), padding_idx=1) * w, t)


def from_start(how, include_self):
    return lambda x, w, s, t: x[:SEGMENTS].scatter_reduce(
        0, expanded(t, x[s]), x[s] * w, how, include_self=include_self
    )


FUSED = {
    "scatter_add_": plain,
    "index_add": lambda x, w, s, t: zeros(x).index_add(0, t, w * x[s]),
    "index_add_ to a start": lambda x, w, s, t: x[:SEGMENTS].exp().clone().index_add_(0, t, x[s]),
    "index_put_": lambda x, w, s, t: zeros(x).index_put_((t - 2,), x[s - 3], accumulate=True),
    "gather": lambda x, w, s, t: summed(x.gather(0, s[:, None].expand(-1, x.shape[1])) * w, t),
    "repeat": lambda x, w, s, t: zeros(x).scatter_add(0, t[:, None].repeat(1, WIDTH), x[s]),
    "int32": lambda x, w, s, t: zeros(x).index_add(0, t.int(), x.index_select(0, s.int())),
    "two weights": lambda x, w, s, t: summed(x[s] * w * x[t, :1], t),
    "a function of the row": lambda x, w, s, t: summed((x[s] * 2 + x[0]) * w * 0.5, t),
    "clamped mean": clamped_mean,
    "attention": attention,
    "two tables": paired,
    "batched sum": batched(summed),
    "batched max": batched(lambda *args, dim: reduced(*args, "amax", dim)),
    "last dimension": lambda x, w, s, t: summed(x.T[:, s] * w[:, 0], t, dim=1),
    "max": lambda x, w, s, t: reduced(x[s], t, "amax"),
    "weighted max": maximum,
    "min of heads": lambda x, w, s, t: reduced(
        x.view(-1, 3, 4)[s] * torch.stack([w, -w, 2 * w], 1), t, "amin"
    ),
    "mean": lambda x, w, s, t: reduced(x[s] * w, t, "mean"),
    "max with zeros": lambda x, w, s, t: zeros(x).scatter_reduce(
        0, expanded(t, x[s]), x[s], "amax"
    ),
    **{
        f"{how}, include_self={include_self}": from_start(how, include_self)
        for how in ("sum", "mean", "amin", "amax")
        for include_self in (False, True)
    },
    "checkpoint": lambda *args: checkpoint(plain, *args, use_reentrant=False).sin(),
    "forces": lambda x, w, *edges: torch.func.grad(lambda w: plain(x, w, *edges).square().sum())(w),
}
QUICK = ["scatter_add_", "index_add_ to a start", "index_put_", "clamped mean", "attention"]
QUICK += ["two tables", "batched sum", "max", "weighted max", "mean, include_self=True"]
QUICK += ["amin, include_self=False"]


@each(FUSED, QUICK)
def test_the_results_are_torchs_and_no_kernel_takes_a_row_for_each_edge(name):
    compiled = check(FUSED[name], *sample(), asked=True)
    assert compiled.our_ops
    assert not builds_rows(compiled)
    for seed in range(8):  # on the same graphs
        args = with_specials(sample(), seed)
        found, expected = (value_and_gradients(f, *args) for f in (compiled, FUSED[name]))
        assert_close(found, expected, equal_nan=True)


@each(FUSED, ["scatter_add_"])
def test_dynamic_sizes(name):
    compiled = check(FUSED[name], *sample(), asked=True, dynamic=True)
    args = sample(edges=40)
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(FUSED[name], *args))
    assert len(compiled.graphs) == 2
    assert any("gather" in op for op in compiled.our_ops)


@each(["scatter_add_", "clamped mean", "weighted max", "two tables", "mean"], [])
@pytest.mark.parametrize(("edges", "width"), [(0, WIDTH), (1, WIDTH), (9, 1), (9, 0)])
def test_degenerate_sizes(name, edges, width):
    check(FUSED[name], *sample(edges, width), asked=True)


@each(["scatter_add_", "index_add", "max", "weighted max", "two tables"], [])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_other_floats(name, dtype):
    """With so few edges, and a gradient of ones, only the shares of ties are rounded."""
    x, w, s, t = sample(edges=9)
    function = FUSED[name] if name != "two tables" else lambda x, w, s, t: summed(x[s] * x[t], t)
    check(lambda *args: function(*args).sum()[None], x.to(dtype), w.to(dtype), s, t, asked=True)


@pytest.mark.parametrize("reduce", [summed, partial(scatter_sum, dim=0, dim_size=SEGMENTS)])
def test_a_table_of_float8_is_widened_first(reduce):
    x, w, s, t = sample()
    table = x.to(torch.float8_e4m3fn)
    compiled = check(lambda w: reduce(table[s].double() * w, t), w, asked=reduce is summed)
    assert "_segment_gather_reduce" in compiled.our_ops


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16], ids=str)
def test_messages_that_are_quantized_stay_so(dtype):
    def function(x, w, s, t):
        return summed((x[s] * w).to(dtype).to(x.dtype), t)

    x, w, s, t = sample()
    args = x.float(), w.float() / 3, s, t
    assert_close(Compiled(function, asked=True)(*args), function(*args))


@each(["index", "embedding"], [])
def test_the_gradient_of_a_promoted_table_is_fused(name):
    def function(x, w, s, t):
        return summed((x[s] if name == "index" else embedding(s, x)) * w, t).sum()[None]

    x, w, s, t = sample()
    assert not builds_rows(check(function, x.bfloat16(), w.float(), s, t, asked=True))


def used_again(x, w, s, t):
    messages = x[s] * w
    return summed(messages, t) + messages[:SEGMENTS]


LOOKALIKES = {
    "any rows": lambda x, w, s, t: summed((x[s] - x[t]).sin(), t),
    "the max of any rows": lambda x, w, s, t: reduced(x[s] - x[t], t, "amax"),
    "batched rows": lambda x, w, s, t: summed((x.T[:, s] - x.T[:, t]).sin(), t, dim=1),
    "used again": used_again,
    "an index of one column": lambda x, w, s, t: zeros(x).scatter_add(0, t[:, None], x[s]),
    "narrower rows": lambda x, w, s, t: zeros(x).scatter_add(0, t[:, None], x[s, :1]),
    "a shorter index": lambda x, w, s, t: zeros(x).scatter_add(0, expanded(t, x[s])[:9], x[s[:9]]),
    "an index for each element": lambda x, w, s, t: zeros(x).scatter_add(
        0, (t[:, None] + torch.arange(WIDTH)) % SEGMENTS, x[s]
    ),
    "an index for each column": lambda x, w, s, t: zeros(x).scatter_add(
        0, t[:WIDTH].expand(WIDTH, -1), x[s[:WIDTH]]
    ),
    "a repeated pair": lambda x, w, s, t: zeros(x).scatter_add(
        0, torch.stack([t, t.flip(0)], 1).repeat(1, WIDTH // 2), x[s]
    ),
    "alpha": lambda x, w, s, t: zeros(x).index_add(0, t, x[s], alpha=3),
    "a broadcast row": lambda x, w, s, t: zeros(x).index_put((t,), x[s[:1]], accumulate=True),
    "no accumulation": lambda x, w, s, t: x.index_put((torch.arange(3),), x[s[:3]]),
    "a product": lambda x, w, s, t: reduced(x[s] + 3, t, "prod"),
    "a transposed start": lambda x, w, s, t: x.T.contiguous().T.index_add(0, t, x[s]),
    "few rows": lambda x, w, s, t: x.index_add(0, t[:2], x[s[:2]]),
    "tables of two lengths": lambda x, w, s, t: summed(x[t] + x[:SEGMENTS][t].exp(), t),
    "a mask of three ends": lambda x, w, s, t: summed((x[s] == x[t]) * x[s.flip(0)], t),
    "a mask of the user's": lambda x, w, s, t: summed((x[s] == x[t]) * x[s] * w, t),
    "a mask in a dot": lambda x, w, s, t: ((x[s] == x[t]) * x[s]).sum(1),
    "a dot of inner heads": lambda x, w, s, t: (x.view(-1, 3, 4)[s] * x.view(-1, 3, 4)[t]).sum(1),
    "integers": lambda x, w, s, t: summed(x.detach().nan_to_num(0, 0, 0).long()[s], t) * w[0],
}


@each(LOOKALIKES, ["any rows", "narrower rows", "an index for each column", "a mask of three ends"])
def test_lookalikes_keep_their_values(name):
    if name == "an index of one column":  # torch has no gradient for it
        return assert_close(
            Compiled(LOOKALIKES[name], True)(*(x := sample())), LOOKALIKES[name](*x)
        )
    check(LOOKALIKES[name], *sample(), asked=True)


@each(["scatter_add_", "index_add", "max", "two tables", "batched sum"], ["scatter_add_"])
def test_a_bad_index_raises_where_torch_raises(name):
    compiled = Compiled(FUSED[name], asked=True)
    for end, bad in (2, -1), (2, -NODES - 1), (2, NODES), (3, -1), (3, SEGMENTS):
        args = sample()
        args[end][3] = bad
        try:
            expected = value_and_gradients(FUSED[name], *args)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError, match=f"{bad} at position 3"):
                value_and_gradients(compiled, *args)
        else:
            assert_close(value_and_gradients(compiled, *args), expected)


def test_an_index_that_arrives_expanded():
    def function(x, w, s, index):
        return zeros(x).scatter_add(0, index, x[s] * w)

    x, w, s, t = sample()
    assert not builds_rows(check(function, x, w, s, expanded(t, x[s]), asked=True))


def test_an_input_is_added_to_in_place():
    x, _, s, t = sample()
    compiled, out = Compiled(lambda out: out.index_add_(0, t, x[s]), asked=True), x.clone()
    assert compiled(out) is out
    assert_close(out, x.index_add(0, t, x[s]))
    assert "_segment_gather_reduce" in compiled.our_ops


def hops(x, w, edge_index):
    for _ in range(3):
        x = torch.zeros_like(x).index_add(0, edge_index[1], x.index_select(0, edge_index[0]) * w)
    return x


def test_a_graph_is_checked_and_grouped_once_in_each_direction():
    x, w, *edges = sample()
    training = check(hops, x, w, torch.stack(edges), asked=True).our_ops
    inference = Compiled(hops, asked=True)
    assert_close(inference(x, w, torch.stack(edges)), hops(x, w, torch.stack(edges)))
    for op in "_segment_group", "_segment_checked_indices":
        assert (training.count(op), inference.our_ops.count(op)) == (2, 1)


def test_edges_that_are_drawn_twice_are_grouped_twice():
    def function(x, s):
        drawn = [torch.randint(SEGMENTS, (EDGES,)) for _ in range(2)]
        return [(t, summed(x[s], t), summed(x[s] * 2, t)) for t in drawn]

    x, _, s, _ = sample()
    for t, *found in Compiled(function, asked=True)(x, s):
        assert_close(found, [summed(x[s], t), summed(x[s] * 2, t)])


def test_a_device_without_kernels_is_left_to_inductor(monkeypatch):
    monkeypatch.setattr(native, "DEVICES", ())
    assert check(attention, *sample(), asked=True).our_ops == []


@each(FUSED, ["weighted max"])
def test_generated_code(name):
    torch.compiler.reset()
    compiled = torch.compile(FUSED[name], backend=compile_graph, fullgraph=True)
    for seed in range(8):
        args = with_specials(sample(), seed)
        found, expected = (value_and_gradients(f, *args) for f in (compiled, FUSED[name]))
        assert_close(found, expected, equal_nan=True)


HALVES = {
    "a table": lambda x, w, s, t: reduced((x * 1.1)[s], t, "amax"),
    "a start": lambda x, w, s, t: from_start("amin", True)(x * 1.1, 1, s, t),
    "weighted rows": lambda x, w, s, t: maximum(x, w * 1.1, s, t),
    "a number to start from": lambda x, w, s, t: x.new_full((SEGMENTS, WIDTH), 2.7).scatter_reduce(
        0, expanded(t, x[s]), x[s], "amax"
    ),
    "wider weights": lambda x, w, s, t: maximum(x * 1.1, w.float(), s, t),
    "ours": lambda x, w, s, t: unsorted_segment_max((x * 1.1)[s], t, SEGMENTS, empty_value=0),
}


@each(HALVES, ["a table"])
def test_the_max_of_computed_halves_has_its_winners(name):
    """Only generated code skips the rounding of a half."""
    torch.compiler.reset()
    backend = "inductor" if name == "ours" else compile_graph
    compiled = torch.compile(HALVES[name], backend=backend, fullgraph=True)
    x, w, s, t = sample()
    args = (x * 1.3).bfloat16(), w.bfloat16(), s, t
    found, expected = (value_and_gradients(f, *args) for f in (compiled, HALVES[name]))
    assert_close(found, expected, rtol=0.03, atol=0.2)


@pytest.mark.exhaustive
def test_cpp_wrapper_calls_every_op():
    def function(x, w, s, t):
        first = scatter_max(x[s], t, 0, None, SEGMENTS)[0]
        return maximum(x, w, s, t) + paired(x, w, s, t) + first

    torch.compiler.reset()
    compiled = torch.compile(function, backend=compile_graph, options={"cpp_wrapper": True})
    args = sample()
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(function, *args))


@pytest.mark.parametrize(("threads", "ops"), [(1, 0), (2, 1)])
def test_rows_that_inductor_would_not_build_are_left_to_it_on_one_thread(threads, ops, set_threads):
    set_threads(threads)
    compiled, args = Compiled(LOOKALIKES["any rows"], asked=True), sample(edges=999)
    assert_close(compiled(*args), LOOKALIKES["any rows"](*args))
    assert compiled.our_ops.count("_segment_add") == ops
