"""In a body, `x += y` rebinds a loop variable, as in TensorFlow. Elsewhere it is torch's."""

import copy
import operator
import pickle

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_tfops as tfops
from tests.helpers.loops.checks import each, fresh_compiler, traced  # noqa: F401
from torch_tfops._torch.autograd import is_ordinary

T = torch.tensor


def change(x, step):
    """It is |step|, twice over."""
    old = x
    x += step
    middle = x
    x -= 3 * step
    return x, (middle - old).abs() + (x - middle).abs() / 3


def in_a_while(x, step):
    def body(i, x, _):
        i += 1
        return i, *change(x, step)

    return tfops.while_loop(lambda i, *_: i < 2, body, (0, x, x))[2]


def in_a_fold(x, step):
    return tfops.foldl(lambda state, row: change(state[0], row), step.expand(2, -1), (x, x))[1]


def in_a_map(x, step):
    return tfops.map_fn(lambda row: change(row, step)[1], x.expand(2, -1))[1]


def in_an_inner_loop(x, step):
    """The variable is the outer loop's."""
    return tfops.map_fn(lambda row: tfops.map_fn(lambda y: change(row, y)[1], step[None]), x[None])


LOOPS = [in_a_while, in_a_fold, in_a_map, in_an_inner_loop]
QUICK = {"eager": LOOPS, "export": [in_a_while]}


def check(function):
    x, step = T([1.0, 5.0], requires_grad=True), T([0.5, -3.0], requires_grad=True)
    found = function(x, step).flatten()
    assert_close(found, T([1.0, 6.0]))
    assert_close(torch.autograd.grad(found.sum(), (x, step)), (T([0.0, 0.0]), T([2.0, -2.0])))


@pytest.mark.parametrize("program", LOOPS)
def test_eagerly(program):
    check(program)


@each(LOOPS, ["eager", "inductor", "export", "strict", "lowered"], QUICK)
def test_traced(program, way):
    check(traced(way, program, (torch.ones(2), torch.ones(2))))


@pytest.mark.parametrize(
    ("program", "way"),
    [*((program, None) for program in LOOPS), (in_a_fold, "eager"), (in_a_map, "eager")],
)
def test_under_vmap_and_grad(program, way):
    """The sum is batched where the variable is not."""
    function = vmap(grad(lambda *args: program(*args).sum(), 1), (None, 0))
    args = T([1.0, 5.0]), T([[0.5, -3.0], [-1.0, 2.0]])
    function = traced(way, function, args) if way else function
    assert_close(function(*args), T([[2.0, -2.0], [-2.0, 2.0]]))


def every_operator(x):
    def body(x):
        seen = [x]
        x += 7
        seen.append(x)
        x -= 1
        seen.append(x)
        x *= 3
        seen.append(x)
        x //= 2
        seen.append(x)
        x %= 7
        seen.append(x)
        x **= 2
        seen.append(x)
        x <<= 2
        seen.append(x)
        x >>= 1
        seen.append(x)
        x |= 1
        seen.append(x)
        x &= 29
        seen.append(x)
        x ^= 3
        seen.append(x)
        x /= 4
        return torch.stack(seen), x

    return tfops.map_fn(body, x)


@pytest.mark.parametrize("way", [None, "eager", "strict"])
def test_every_operator(way):
    function = traced(way, every_operator, (T([1]),)) if way else every_operator
    seen, last = function(T([1]))
    assert (seen.tolist(), last.item()) == ([[1, 8, 7, 21, 10, 3, 9, 36, 18, 19, 17, 18]], 4.5)


def others_change_in_place(x):
    def body(x):
        made = x * 1
        aliases = made, x
        made += 1
        x.add_(10)
        x[0] += 100
        x += x.double()  # which keeps float32
        return *aliases, x

    return tfops.map_fn(body, x)


@pytest.mark.parametrize("way", [None, "aot_eager"])
def test_methods_items_and_other_tensors_still_change_in_place(way):
    function = traced(way, others_change_in_place, ()) if way else others_change_in_place
    assert_close(function(T([[1.0, 2]])), (T([[2.0, 3]]), T([[111.0, 12]]), T([[222.0, 24]])))


@pytest.mark.parametrize("way", [None, "aot_eager"])
def test_a_checkpoint_repeats_the_same_step(way):
    def step(x):
        old = x
        x *= 2
        return old * x

    def function(x):
        return tfops.map_fn(lambda x: checkpoint(step, x, use_reentrant=False), x)

    x = T([3.0], requires_grad=True)
    squares = (traced(way, function, (x,)) if way else function)(x)
    assert (squares.item(), torch.autograd.grad(squares, x)[0].item()) == (18, 12)


def test_an_eager_body_calls_a_compiled_function():
    compiled = torch.compile(change, backend="aot_eager", fullgraph=True)
    check(lambda x, step: tfops.map_fn(lambda row: compiled(row, step)[1], x.expand(2, -1))[1])
    plain = T([1.0, 5.0], requires_grad=True).clone()
    compiled(plain, T([1.0, 2.0], requires_grad=True))
    assert plain.tolist() == [-1, 1]


class Tagged(torch.Tensor):
    pass


def test_a_subclass_rebinds_and_keeps_its_class():
    found = in_a_while(T([1.0]).as_subclass(Tagged), T([2.0]))
    assert (type(found), found.tolist()) == (Tagged, [4])


def test_a_variable_passes_for_a_plain_tensor():
    kept = []

    def body(i, x):
        kept.append(x)
        y = torch.compile(torch.sin, backend="eager", fullgraph=True)(x)
        return i + 1, torch.cond(i > 0, torch.neg, torch.cos, (x,)) + y

    results = tfops.while_loop(lambda i, _: i < 1, body, (0, T([0.0])))
    [x] = kept
    assert (results[1].item(), repr(x), f"{x}", is_ordinary(x)) == (1, *["tensor([0.])"] * 2, True)
    copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x + 1, operator.neg(x)
    assert {type(tensor) for tensor in (*results, *copies)} == {torch.Tensor}
