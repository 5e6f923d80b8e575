"""Generated programs give the same values and gradients eagerly, compiled and exported."""

import pytest
import torch
from torch.utils._pytree import tree_map

import torch_tfops as tfops
from tests.helpers.loops import programs as loop_programs
from tests.helpers.loops.checks import check, fresh_compiler, slow, traced  # noqa: F401

SEEDS = {"aot_eager": 24, "export": 16, "dynamic": 6, "strict": 4, "inductor": 6, "cpp_wrapper": 2}
QUICK = ("aot_eager", 0), ("export", 13), ("export", 15)


def generated(seed, **options):
    print(text := loop_programs.source(seed, **options))
    names = {"torch": torch, "tfops": tfops, "__name__": __name__}
    exec(text, names)
    return names["program"]


@pytest.mark.parametrize(
    ("way", "seed"),
    [
        pytest.param(way, seed, marks=[] if (way, seed) in QUICK else slow)
        for way, count in SEEDS.items()
        for seed in range(count)
    ],
)
def test_a_generated_program(way, seed):
    program = generated(seed)
    xs, w = torch.randn(loop_programs.ROWS, 3).double(), torch.randn(3, 3).double() / 2
    function = traced(way, program, (xs, w, torch.tensor(2)))
    for steps in loop_programs.ROWS, 0, 2:
        check(program, function, xs, w, torch.tensor(steps))


@pytest.mark.parametrize(
    "seed", [seed if seed in (0, 13, 18) else pytest.param(seed, marks=slow) for seed in range(64)]
)
def test_a_generated_program_under_vmap(seed):
    program = generated(seed, for_vmap=True)
    xs, w = torch.randn(3, loop_programs.ROWS, 3).double(), torch.randn(3, 3).double() / 2
    steps = torch.tensor([loop_programs.ROWS, 0, 2])
    gradients = torch.func.grad_and_value(lambda *x: sum(program(*x)).sin().sum(), (0, 1))
    found = torch.vmap(gradients, (0, None, 0))(xs, w, steps)
    for member in range(3):
        alone = gradients(xs[member], w, steps[member])
        torch.testing.assert_close(tree_map(lambda x, member=member: x[member], found), alone)
