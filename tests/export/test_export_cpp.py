"""The force field of examples/, from Python to a C++ program that links to libtorch alone."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

EXAMPLES, TORCH = Path(__file__).parents[2] / "examples", Path(torch.__file__).parent


def energy_of(positions):
    distances = torch.pdist(positions)
    first, second = torch.triu_indices(len(positions), len(positions), 1)[:, distances < 3]
    distances = distances[distances < 3]
    densities = positions.new_full([len(positions)], 1e-12)
    for atoms in first, second:
        densities = densities.index_add(0, atoms, (-distances).exp())
    return distances.pow(-6).sum() - 2 * densities.sqrt().sum()


def atoms():
    """A shaken cube, and one with no neighbour."""
    cube = torch.cartesian_prod(*[torch.tensor([0.0, 1.3], dtype=torch.float64)] * 3)
    return torch.cat([cube + torch.rand_like(cube) / 5, torch.full((1, 3), 50)])


def check(positions, energy, forces):
    expected = energy_of(positions.requires_grad_())
    assert_close(energy, expected.item(), rtol=1e-5, atol=1e-5)
    gradient = torch.autograd.grad(expected, positions)[0]
    assert_close(forces, -gradient.float(), rtol=1e-4, atol=1e-4)


def test_the_lowered_force_field_gives_the_energy_and_forces():
    module, positions = runpy.run_path(EXAMPLES / "force_field.py")["lowered"]().module(), atoms()
    is_near = (torch.cdist(positions, positions) < 3).fill_diagonal_(False)
    energy, forces = module(positions.float(), *is_near.nonzero().T.contiguous())
    check(positions, energy.item(), forces)


@pytest.mark.exhaustive
def test_the_cpp_example_prints_the_energy_and_forces(tmp_path):
    package, program = tmp_path / "force_field.pt2", tmp_path / "force_field"
    subprocess.run([sys.executable, EXAMPLES / "force_field.py", package], check=True)
    command = [os.environ.get("CXX", "c++"), "-std=c++20", EXAMPLES / "force_field.cpp"]
    command += [f"-I{TORCH}/include", f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib"]
    subprocess.run([*command, "-ltorch_cpu", "-lc10", "-o", program], check=True)

    positions = atoms()
    text = " ".join(map(str, positions.flatten().tolist()))
    lines = subprocess.check_output([program, package], input=text, text=True).splitlines()
    (energy,), *forces = ([float(word) for word in line.split()[1:]] for line in lines)
    check(positions, energy, torch.tensor(forces))
