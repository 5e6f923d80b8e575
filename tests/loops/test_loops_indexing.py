"""Indexing by a loop's counter means in a traced body what it means eagerly."""

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.loops.checks import check, compiled, each, fresh_compiler, traced  # noqa: F401


def count(step, h, n):
    return tfops.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, step(i, h)), (0, h))[1]


def windows(xs, n):
    def step(i, h):
        rows = xs[i : i + 2] + xs.narrow(0, i - 4, 2) + torch.select(xs, -1, i)[:3]
        return (h + rows + xs[: i + 1].sum(0) + xs[2 * i - 6 :: 2].sum(0)).sin()

    return count(step, xs[:2], n)


def beside_other_indices(xs, n):
    ids = torch.tensor([2, 0, 0])

    def step(i, h):
        return (h * xs[i, ids] + xs[ids, i] + xs[[1, 3, 1], ..., i] + xs[i][i] + xs[-i - 1]).sin()

    return count(step, xs[0], n)


def changes_through_rows(xs, n):
    def step(i, h):
        row, part = h[i], h[i + 1][1:]
        row += xs[0]
        h[i][i] = 7.0
        h[i + 1].mul_(2)
        h[:, i] *= 3
        h.narrow(0, i, 2)[0] -= part.sum()
        return h + row

    return count(step, xs, n)


def counter_moves_on(xs, n):
    def step(i, h):
        row = xs[i]
        i += 1
        return i, h * row

    return tfops.while_loop(lambda i, _: i < n, step, (0, xs[0]))[1]


@each(
    [windows, beside_other_indices, changes_through_rows, counter_moves_on],
    ["aot_eager", "dynamic", "inductor", "cpp_wrapper", "export", "strict"],
    {"aot_eager": [windows, beside_other_indices, changes_through_rows, counter_moves_on]},
)
def test_a_body(program, way):
    xs = torch.randn(4, 3).double()
    function = traced(way, program, (xs, torch.tensor(2)))
    for n in 3, 0:
        check(program, function, xs, torch.tensor(n))


def add(out, i):
    out.add_(1)


def assign(out, i):
    out[i] = 1.0


def assign_to_a_row(out, i):
    out[i][0] = 1.0


@pytest.mark.parametrize("change", [add, assign, assign_to_a_row])
def test_a_change_to_an_outer_tensor_runs_eagerly_or_raises(change):
    def function(x):
        out = x.clone()
        count(lambda i, h: change(out, i) or h, x, 2)
        return out

    x = torch.zeros(3, 2)
    with pytest.raises(Exception, match="input mutation"):
        compiled(function)(x)
    torch.compiler.reset()
    # Newer torches give up sooner, where an assignment reads its index.
    stops_at_the_index = change is assign and torch.__version__ >= "2.15"
    reason = "_local_scalar_dense" if stops_at_the_index else "input mutation"
    with pytest.warns(match=f"^while_loop runs eagerly: .*{reason}"):
        assert torch.compile(function, backend="aot_eager")(x).equal(function(x))
