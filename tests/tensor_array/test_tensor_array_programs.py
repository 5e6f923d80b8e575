"""Generated programs give the same values and gradients eagerly, compiled and exported."""

import loop_programs
import pytest
import torch
from loop_checks import check, fresh_compiler, slow, traced  # noqa: F401

import torch_tfops as tfops

SEEDS = {"aot_eager": 24, "export": 16, "dynamic": 6, "strict": 4, "inductor": 6, "cpp_wrapper": 2}


@pytest.mark.parametrize(
    ("way", "seed"),
    [
        pytest.param(
            way, seed, marks=[] if (way, seed) in (("aot_eager", 0), ("export", 2)) else slow
        )
        for way, count in SEEDS.items()
        for seed in range(count)
    ],
)
def test_a_generated_program(way, seed):
    print(text := loop_programs.source(seed))
    names = {"torch": torch, "tfops": tfops, "__name__": __name__}
    exec(text, names)
    xs, w = torch.randn(loop_programs.ROWS, 3).double(), torch.randn(3, 3).double() / 2
    function = traced(way, names["program"], (xs, w, torch.tensor(2)))
    for steps in loop_programs.ROWS, 0, 2:
        check(names["program"], function, xs, w, torch.tensor(steps))
