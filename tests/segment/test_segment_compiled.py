"""Under Inductor, the obvious way to pass messages runs on the gather kernels."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_tfops as tfops
from tests.helpers.inductor_graphs import Compiled, check, value_and_gradients
from torch_tfops import unsorted_segment_mean as average
from torch_tfops import unsorted_segment_sum as add

NODES, EDGES, SEGMENTS, WIDTH = 7, 23, 5, 12
WEIGHTED = ["_segment_gather_dot", "_segment_gather_reduce", "_segment_gather_reduce"]


def sample(weight=(1,), edges=EDGES, row=(WIDTH,), dtypes=(torch.float32,) * 2, device="cpu"):
    """Small integers, so that sums are exact. Some sources wrap, and some edges are dropped."""
    x, w = torch.randint(-2, 3, (NODES, *row)), torch.randint(-1, 3, (edges, *weight))
    sources, targets = torch.randint(-NODES, NODES, (edges,)), torch.randint(-1, SEGMENTS, (edges,))
    return [t.to(device) for t in (x.to(dtypes[0]), w.to(dtypes[1]), sources, targets)]


def plain(x, w, s, t):
    return add(x[s] * w, t, SEGMENTS)


def builds_rows(compiled):
    tensors = [x for graph in compiled.graphs for x in compiled.tensors_of(graph)]
    return any(x.numel() == EDGES * WIDTH for x in tensors)


SPELLINGS = {
    "a weight for each edge": (plain, (1,)),
    "weights first": (lambda x, w, s, t: add(w[:, None] * x[s], t, SEGMENTS), ()),
    "index_select": (lambda x, w, s, t: add(x.index_select(0, s % NODES) * w, t, 9), (1,)),
    "slices": (lambda x, w, s, t: add(x[s, :] * w.view(-1, 1), t.int(), SEGMENTS), ()),
    "int32": (lambda x, w, s, t: plain(x, w, s.int(), t.int()), (1,)),
    "no weights": (lambda x, w, s, t: add(x[s], t, SEGMENTS), ()),
    "in place": (lambda x, w, s, t: add(x[s].mul_(w), t, SEGMENTS), (1,)),
    "transposed": (lambda x, w, s, t: plain(x.t().contiguous().t(), w, s, t), (1,)),
    "heads": (lambda x, w, s, t: plain(x.view(-1, 3, 2, 2), w, s, t), (3, 1, 1)),
    "rows cut into heads": (
        lambda x, w, s, t: add(
            (x[s].view(s.shape[0], 3, -1) * w[..., None]).flatten(1), t, SEGMENTS
        ),
        (3,),
    ),
    "two terms": (lambda x, w, s, t: add(x[s] * w + x[t], t, SEGMENTS), (1,)),
    "mean": (lambda x, w, s, t: average(x[s], t, 9), ()),
    "weighted mean": (lambda x, w, s, t: average(x[s] * w, t, 9), (1,)),
    "sqrt_n": (lambda x, w, s, t: tfops.unsorted_segment_sqrt_n(x[s] * w, t, 9), (1,)),
    "checkpoint": (lambda *args: checkpoint(plain, *args, use_reentrant=False).sin(), (1,)),
    "forces": (
        lambda x, w, *edges: torch.func.grad(lambda w: plain(x, w, *edges).square().sum())(w),
        (1,),
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_no_row_is_built_for_an_edge(name, device):
    function, weight = SPELLINGS[name]
    assert not builds_rows(check(function, *sample(weight, device=device)))


def test_inference():
    compiled, args = Compiled(plain), sample()
    assert torch.equal(compiled(*args), plain(*args))
    assert compiled.our_ops == ["_segment_gather_reduce"]


@pytest.mark.parametrize("name", ["a weight for each edge", "rows cut into heads", "weighted mean"])
def test_dynamic_sizes(name):
    function, weight = SPELLINGS[name]
    compiled = check(function, *sample(weight), dynamic=True)
    args = sample(weight, edges=40)
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(function, *args))
    assert len(compiled.graphs) == 2
    assert [op for op in compiled.our_ops if op != "_segment_add"] == WEIGHTED


def test_a_number_of_edges_that_depends_on_data():
    def function(x, w, s, t):
        (kept,) = torch.where(s != t)
        return add(x[s[kept]] * w[kept], t[kept], x.shape[0])

    assert check(function, *sample(), dynamic=True).our_ops == WEIGHTED


@pytest.mark.parametrize(("edges", "row"), [(0, (3,)), (1, (3,)), (9, (1,)), (9, (0,)), (9, ())])
def test_degenerate_sizes(edges, row):
    check(plain, *sample((1,) * len(row), edges, row))


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.float64, torch.float64),
        (torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
        (torch.float32, torch.bool),
        (torch.int64, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["a weight for each edge", "index_select"])
def test_dtypes_promote_as_in_torch(name, dtypes):
    def function(*args):  # with a gradient of ones, which keeps every sum exact
        return SPELLINGS[name][0](*args).sum()[None].neg()

    assert not builds_rows(check(function, *sample(dtypes=dtypes), rtol=0, atol=0))


def test_a_half_mean_does_not_overflow():
    x, ids = torch.full((2, 2), 60000.0, dtype=torch.float16), torch.zeros(4, dtype=torch.long)
    assert Compiled(lambda x: average(x[ids], ids, 1))(x).tolist() == [[60000, 60000]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.complex64])
def test_other_dtypes_keep_their_arithmetic(dtype):
    x, w, s, t = sample(dtypes=(dtype, dtype))
    for function in plain, lambda x, w, s, t: average((x[s] * w).to(torch.cdouble).real, t, 9):
        assert_close(Compiled(function)(x * 50, w * 50, s, t), function(x * 50, w * 50, s, t))


def used_again(x, w, s, t):
    rows = x[s]
    messages = rows * w
    return add(messages, t, SEGMENTS) + rows.sin().sum() + messages[:SEGMENTS]


def changed_rows(x, w, s, t):
    rows = x[s] * w
    rows[0] = 5
    return add(rows, t, SEGMENTS)


def changed_table(x, w, s, t):
    x = x * 1
    rows = x[s]
    x.mul_(3)
    return add(rows * w, t, NODES) + x


LOOKALIKES = {
    "used again": used_again,
    "changed rows": changed_rows,
    "changed table": changed_table,
    "a weight for each column": lambda x, w, s, t: add(x[s] * x[0], t, SEGMENTS),
    "square": lambda x, w, s, t: add(x[s[:WIDTH]] * w[:WIDTH, 0], t[:WIDTH], SEGMENTS),
    "a number": lambda x, w, s, t: add(x[s] * 2, t, SEGMENTS),
    "both gathered": lambda x, w, s, t: add(x[s] * x[t], t, SEGMENTS),
    "a column gathered": lambda x, w, s, t: add(x[:, :1][s] * (w + x[0]), t, SEGMENTS),
    "one source": lambda x, w, s, t: add(x[s[:1]] * w, t, SEGMENTS),
    "inner weights": lambda x, w, s, t: add(x.view(-1, 3, 4)[s] * (w + x[0, :4])[:, None], t, 9),
    "a mask": lambda x, w, s, t: add(x[torch.arange(NODES) > -1] * w[:NODES], t[:NODES], 9),
    "columns": lambda x, w, s, t: add(x[:, s], t[:NODES], SEGMENTS),
    "2-D sources": lambda x, w, s, t: add(x[s[:20].view(4, 5)], t[:20].view(4, 5), SEGMENTS),
    "rows regrouped": lambda x, w, s, t: add(x[s[:6]].view(12, 6), t[:12], SEGMENTS),
    "rounded": lambda x, w, s, t: add((x / 3)[s].half() * w.detach(), t, 9).detach() * w[0],
    "max": lambda x, w, s, t: tfops.unsorted_segment_max(x[s] * w, t, 9, empty_value=0),
    "vmap": lambda x, w, s, t: torch.vmap(lambda x: plain(x, w, s, t))(torch.stack([x, -x])),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_keep_their_values(name):
    check(LOOKALIKES[name], *sample())


@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_table_that_the_graph_changes_is_not_saved(is_leaf):
    def function(x, w, s, t):
        out = plain(x.view(-1, WIDTH), w, s, t)
        with torch.set_grad_enabled(not is_leaf):
            x.mul_(0)
        return out

    def called(function):
        return lambda x, *args: function(x if is_leaf else x * 1, *args)

    x, *args = sample()
    args = x.repeat(100, 1).flatten(), *args  # so large that torch would rather save the rows
    compiled = called(Compiled(function))
    assert_close(value_and_gradients(compiled, *args), value_and_gradients(called(function), *args))


@pytest.mark.parametrize("source", [NODES, -NODES - 1])
@pytest.mark.parametrize("target", [0, -1])
def test_a_bad_source_raises_even_if_its_edge_is_dropped(source, target):
    x, w, s, t = sample()
    s[3], t[3] = source, target
    with pytest.raises(IndexError, match=f"unsorted_segment_sum: .* {source} at position 3"):
        Compiled(plain)(x, w, s, t)
    with pytest.raises(IndexError, match="position 3"):  # which runs no forward sum
        Compiled(torch.func.grad(lambda x: plain(x, w, s, t).sum()))(x)


def test_a_bad_id_raises_as_it_does_eagerly():
    args, errors = sample(), []
    args[3][4] = SEGMENTS
    for function in plain, Compiled(plain):
        with pytest.raises(IndexError) as error:
            function(*args)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


def test_a_dropped_edge_passes_no_nan():
    x, w = torch.tensor([[1.0, 2], [torch.nan, 4]]), torch.tensor([[3.0], [torch.nan]])
    edges = torch.tensor([[0, 1], [0, -1]])
    found = value_and_gradients(Compiled(lambda x, w, s, t: add(x[s] * w, t, 1)), x, w, *edges)
    assert [x.tolist() for x in found] == [[[3, 6]], [[-3, 6], [0, 0]], [[3], [0]]]


def test_generated_code(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: plain(*args).tanh(), fullgraph=True, dynamic=True)
    for edges in 23, 300:
        args = sample(edges=edges, device=device)
        expected = value_and_gradients(lambda *args: plain(*args).tanh(), *args)
        assert_close(value_and_gradients(compiled, *args), expected)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        value_and_gradients(compiled, *args)
    names = {event.name for event in profile.events() if event.name.startswith("tfops::")}
    assert names == {f"tfops::{op}" for op in WEIGHTED}


@pytest.mark.exhaustive
def test_a_package_built_ahead_of_time(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, w, s, t):
            return add(x[s] * w, t, x.shape[0])

    dynamic = [{0: torch.export.Dim.DYNAMIC}] * 4
    program = torch.export.export(Layer(), tuple(sample()), dynamic_shapes=dynamic)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "p.pt2"))
    package, args = torch._inductor.aoti_load_package(path), sample(edges=40)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = package(*args)
    assert torch.equal(found, Layer()(*args))
    assert "tfops::_segment_gather_reduce" in {event.name for event in profile.events()}
