"""Where a traced or batched loop could part from the plain one: writes, last steps and limits."""

import warnings

import pytest
import torch
from torch.func import grad, vmap
from torch.nn.functional import batch_norm, dropout
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.loops.checks import check, compiled, each, fresh_compiler, slow, traced  # noqa: F401
from torch_tfops import TensorArray

T = torch.tensor


def repeat(step, state, n, **options):
    """`step` takes the counter first."""

    def body(i, state):
        return i + 1, step(i, state)

    return tfops.while_loop(lambda i, _: i < n, body, (0, state), **options)[1]


@torch.library.custom_op("tfops_edges::add_one", mutates_args=["x"])
def add_one(x: torch.Tensor) -> None:
    x.add_(1)


WRITES = {
    "foreach": lambda h, i: torch._foreach_add_([h[i]], 1.0),
    "custom op": lambda h, i: add_one(h[i]),
    "out": lambda h, i: torch.aminmax(h[i][None] + 1, dim=0, out=(h[i], torch.empty(2))),
    "statistics": lambda h, i: batch_norm(h[i].expand(2, 2) + 10, h[i], h[i] * 1, training=True),
    "item": lambda h, i: h[i][:].add_(1),
}


def adding_one_to_rows(write):
    def step(i, state):
        h, total = state
        row = h[i]
        write(h, i)
        return h, total + row

    return lambda h, n: repeat(step, (h, torch.zeros(2)), n)


@pytest.mark.parametrize("way", ["aot_eager", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("name", WRITES)
def test_any_op_may_write_to_a_row(name, way):
    h, total = traced(way, adding_one_to_rows(WRITES[name]), ())(torch.ones(3, 2), T(2))
    assert_close((h, total), (T([[2.0, 2], [2, 2], [1, 1]]), T([4.0, 4])))


def test_a_write_to_a_list_of_rows_is_lowered():
    args = torch.ones(3, 2), T(2)
    h, total = traced("lowered", adding_one_to_rows(WRITES["foreach"]), args)(*args)
    assert_close((h, total), (T([[2.0, 2], [2, 2], [1, 1]]), T([4.0, 4])))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_row_is_written_after_some_members_have_stopped(mode):
    def step(i, state):
        h, total = state
        row = h[i]
        h[i].add_(1)
        return h, total + row

    with mode():
        function = vmap(lambda h, n: repeat(step, (h, h[0] * 0), n))
        h, total = function(torch.ones(3, 3), T([0, 1, 3]))
    assert (h.tolist(), total.tolist()) == ([[1, 1, 1], [2, 1, 1], [2, 2, 2]], [0, 2, 6])


def test_a_stopped_member_leaves_an_outer_tensor_alone():
    def count(calls, n):
        repeat(lambda i, x: x + calls.add_(1), calls * 0, n)

    vmap(count, out_dims=None)(calls := torch.zeros(3), T([0, 1, 3]))
    assert calls.tolist() == [0, 1, 3]


def roots(s, w, index, n):
    return repeat(lambda i, s: s * w.sqrt() * T([1.0, 2.0])[index[None]][0], s, n)


def test_a_member_that_takes_no_step_ignores_what_the_body_closes_over():
    args = T([1.0, 1.0]), T([-1.0, 4.0]), T([7, 0]), T([0, 2])
    assert_close(vmap(grad(roots, (0, 1)))(*args), (T([1.0, 4.0]), T([0.0, 1.0])))
    assert_close(grad(lambda *args: vmap(roots)(*args).sum(), 1)(*args), T([0.0, 1.0]))
    nested = vmap(vmap(grad(roots, 1), (0, 0, 0, 0)), (None, None, None, 0))
    assert_close(nested(*args[:3], T([[0, 2], [0, 0]])), T([[0.0, 1.0], [0.0, 0.0]]))


def advance(i, state):
    total, v = state
    return total + v, (v - 1).sqrt()


def last_value_unused(v, n):
    """It is v + sqrt(v - 1), and the root of 0 goes unused."""
    return repeat(advance, (v * 0, v), n)[0]


def both_returned(v, n):
    return repeat(advance, (v * 0, v), n)


def in_a_fold(v, n):
    return tfops.foldl(lambda state, x: advance(x, state), torch.ones(2), (v * 0, v))[0]


def in_an_inner_loop(v, n):
    return repeat(lambda _, state: repeat(advance, state, n - 1), (v * 0, v), n)[0]


def used_two_steps_later(v, n):
    def step(i, state):
        total, waiting, v = state
        return total + waiting, v, (v - 1).sqrt()

    return repeat(step, (v * 0, v * 0, v), n + 1)[0]


def through_a_product(v, n):
    weight = (v / 2 * torch.eye(3)).detach().requires_grad_(False) + 0 * v

    def step(i, state):
        total, row = state
        return total + row[0, 0], (row - 1).sqrt() @ weight

    return repeat(step, (v * 0, v.expand(1, 3)), n)[0]


def overwritten(v, n):
    """Nothing uses the first step's root, which is of 0."""
    return repeat(lambda i, _: 1.5 * v + (v * i - 2 * i + i).sqrt() - v / 2, v, n)


UNUSED = [
    *(last_value_unused, both_returned, in_a_fold, in_an_inner_loop, used_two_steps_later),
    *(through_a_product, overwritten),
]


@each(UNUSED, ["aot_eager", "inductor", "cpp_wrapper", "export"], {"aot_eager": UNUSED})
def test_an_unused_value_leaks_no_nan(program, way):
    v = T(2.0, requires_grad=True)
    for function in program, traced(way, program, (v.detach(), T(2))):
        found = function(v, T(2))
        assert torch.autograd.grad(found[0] if program is both_returned else found, v)[0] == 1.5


def test_an_unused_value_leaks_no_nan_into_a_vmap_member():
    """With three steps it is v + r + sqrt(r - 1), where r = sqrt(v - 1)."""
    v, steps, expected = T([2.0, 5.0, 1.0], requires_grad=True), T([2, 3, 1]), T([1.5, 1.375, 1.0])
    assert_close(vmap(grad(last_value_unused))(v, steps), expected)
    assert_close(torch.autograd.grad(vmap(last_value_unused)(v, steps).sum(), v)[0], expected)


def test_a_used_value_keeps_its_infinite_slope():
    used = vmap(grad(lambda v, n: sum(both_returned(v, n))))(T([2.0, 5.0]), T([2, 3]))
    assert used[0] == torch.inf
    v = T(2.0, requires_grad=True)
    assert torch.autograd.grad(sum(compiled(both_returned)(v, T(2))), v)[0] == torch.inf


def growing_history(xs, w, n):
    def step(i, history):
        return history.write(i + 1, (history.gather(torch.arange(i + 1)).sum(0) @ w).sin())

    return repeat(step, TensorArray(xs.dtype, 5, element_shape=[3]).write(0, xs[0]), n).stack()


def scans_as_rows(xs, w, n):
    def step(i, rows):
        return rows.write(i, tfops.scan(torch.add, xs[i] @ w))

    return repeat(step, TensorArray(xs.dtype, 4), n).stack()


def changed_copy(xs, w, n):
    return repeat(lambda _, h: h * w.T.flatten().mul_(2)[:3] * w[[1, 0, 2], 0].add_(1), xs, n)


def transposed_factor(xs, w, n):
    turned = w.T
    folded = tfops.foldl(lambda h, x: (h.T * w + x) * turned, xs, w)
    return repeat(lambda _, h: h * w.T + h.T.sum() * turned / 9, xs[1:], n), folded


BODIES = [growing_history, scans_as_rows, changed_copy, transposed_factor]
QUICK = {
    "aot_eager": [scans_as_rows, changed_copy],
    "inductor": [growing_history],
    "lowered": [transposed_factor],
}


@each(BODIES, ["aot_eager", "inductor", "cpp_wrapper", "export", "lowered"], QUICK)
def test_a_body(program, way):
    xs, w = torch.randn(4, 3).double(), torch.randn(3, 3).double() / 2
    function = traced(way, program, (xs, w, T(2)))
    for n in 3, 1:
        check(program, function, xs, w, T(n))


class Notes:
    pass


def test_an_attribute_may_be_set_before_and_after_a_loop():
    def program(x):
        notes = Notes()
        notes.value = x
        total = tfops.foldl(torch.add, x)
        notes.value = total
        return notes.value

    assert compiled(program, "eager")(T([1.0, 2.0])) == 3


def leading_positives(x, limit=None):
    def cond(i, _):
        return x[i] > 0

    def body(i, total):
        return i + 1, total + x[i]

    limit = x.shape[0] if limit is None else limit
    return tfops.while_loop(cond, body, (0, x.sum() * 0), maximum_iterations=limit)[1]


@pytest.mark.parametrize(
    "way",
    [
        *(None, "aot_eager", "export"),
        *(pytest.param(x, marks=slow) for x in ("dynamic", "inductor", "cpp_wrapper", "lowered")),
    ],
)
def test_cond_is_not_asked_at_the_limit(way):
    x = T([1.0, 2.0, 4.0], requires_grad=True)
    function = traced(way, leading_positives, (x.detach(),)) if way else leading_positives
    assert [function(x).item(), function(x * T([1, -1, 1])).item()] == [7, 1]
    assert torch.autograd.grad(function(x), x)[0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("way", [None, "eager"])
def test_nor_at_a_limit_of_0_or_one_that_is_a_tensor(way):
    def from_the_end(x, limit):
        return tfops.while_loop(
            lambda i: x[i] > 0, lambda i: i + 1, [3 - limit], None, 1, True, False, limit
        )[0]

    counted, summed = (traced(way, f, ()) if way else f for f in (from_the_end, leading_positives))
    assert [counted(torch.ones(3), T(limit)).item() for limit in (0, 2)] == [3, 3]
    assert summed(torch.ones(0)) == 0
    assert vmap(from_the_end, (None, 0))(torch.ones(3), T([0, 1, 3])).tolist() == [3, 3, 3]


def test_a_cond_that_cannot_fail_costs_no_branch():
    def program(x):
        def cond(i, x):
            return (i < 9) & (x.abs().max() > 0.1) & (x.norm() < 99) & ~(x[0] == 7).any()

        return tfops.while_loop(cond, lambda i, x: (i + 1, x / 2), (0, x), maximum_iterations=4)

    def count_loops(graph, _):
        assert len(list(graph.modules())) == 2
        return graph

    assert compiled(program, count_loops)(torch.ones(1))[1] == 1 / 16


def runs_eagerly(function, reason, *args):
    with pytest.warns(match=f"^while_loop runs eagerly: .*{reason}"):
        return torch.compile(function, backend="aot_eager")(*args)


def test_random_numbers_in_a_differentiated_branch_are_refused():
    def step(i, h):
        return torch.cond(i > 0, lambda h: dropout(h, 0.5), torch.clone, (h,))

    x = torch.ones(64, requires_grad=True)
    with pytest.raises(RuntimeError, match="draws its random numbers again"):
        torch.compile(lambda x: repeat(step, x, 2), backend="aot_eager")(x)


def test_a_batch_norm_on_outer_statistics_runs_eagerly():
    def program(x, mean, variance):
        return repeat(lambda _, h: batch_norm(h, mean, variance, training=True) + 10, x, 2)

    mean = torch.zeros(1)
    runs_eagerly(program, "outer tensor", T([[0.0], [2.0]]), mean, torch.ones(1))
    assert_close(mean, T([0.9 * 0.1 + 0.1 * 10]))


GROWTH = {
    "by two": (lambda i, a: a.write(a.size(), 1).write(a.size() + 1, 2), [1, 2] * 3),
    "by a product": (lambda i, a: a.write(2 * i, i), [0, 0, 1, 0, 2]),
    "from further on": (lambda i, a: a.write(i + 1, i), [0, 0, 1, 2]),
    "in an inner loop": (lambda i, a: repeat(lambda j, a: a.write(a.size(), j), a, 2), [0, 1] * 3),
}


def grown(step):
    return lambda n: repeat(step, TensorArray(torch.int64, 0, True), n, maximum_iterations=3)


@pytest.mark.parametrize("name", GROWTH)
def test_an_array_that_may_outgrow_its_room_runs_eagerly(name):
    step, expected = GROWTH[name]
    assert runs_eagerly(grown(step), "", T(3)).stack().tolist() == expected


def kept_rows(n):
    def step(i, state):
        count, array = state
        return count + (i % 2 == 0).long(), array.write(count, i)

    return repeat(step, (0, TensorArray(torch.int64, 0, True)), n, maximum_iterations=3)[1]


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (grown(lambda i, a: a.write(i, i).write(i // 2, 7)), [7, 7, 2]),
        (grown(lambda i, a: a.write(a.size(), i)), [0, 1, 2]),
        (kept_rows, [0, 2]),
    ],
)
def test_one_that_grows_by_one_is_compiled(program, expected):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*runs eagerly")
        assert torch.compile(program, backend="eager")(T(3)).stack().tolist() == expected


def recurrent(xs, w):
    def step(h, x):
        return (h @ w + x).tanh(), {"sum": h.sum()}

    last, outputs = tfops.scan(step, xs, xs.new_ones(2), reverse=True, with_outputs=True)
    return last, outputs["sum"]


def by_hand(xs, w):
    h, sums = xs.new_ones(2), [xs.sum(1)[:0]]
    for x in xs.flip(0):
        h, sums = (h @ w + x).tanh(), [h.sum()[None], *sums]
    return h, torch.cat(sums)


@pytest.mark.parametrize("way", ["eager", "export", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("steps", [0, 3])
def test_a_scan_with_outputs(way, steps):
    args = torch.randn(steps, 2), torch.randn(2, 2)
    check(by_hand, recurrent, *args)
    check(by_hand, traced(way, recurrent, args), *args)


def test_a_scan_with_outputs_needs_an_initializer_and_a_pair():
    with pytest.raises(ValueError, match="with_outputs needs an initializer"):
        tfops.scan(torch.add, torch.ones(2), with_outputs=True)
    with pytest.raises(ValueError, match=r"return \(accumulator, outputs\)"):
        tfops.scan(torch.add, torch.ones(3, 2), torch.ones(2), with_outputs=True)


@pytest.mark.parametrize("way", ["aot_eager", "export"])
@pytest.mark.parametrize("limit", [None, 5])
def test_an_augmented_assignment_in_cond_rebinds(way, limit):
    def cond(i, x):
        i += 1
        return i < 3

    def program(x):
        return tfops.while_loop(cond, lambda i, x: (i + 1, x * 2), (0, x), maximum_iterations=limit)

    assert_close(traced(way, program, (T(1.0),))(T(1.0)), (T(2), T(4.0)))


def test_a_lowered_body_changes_a_flattened_copy():
    def program(h, w):
        return repeat(lambda i, h: h + w.T.flatten().mul_(2) + w.T[0, 0], h, 3)

    args = torch.zeros(6), torch.ones(3, 2)
    assert_close(traced("lowered", program, args)(*args), torch.full((6,), 9.0))
