"""Compiled graphs with our ops keep their gradients when they change their inputs in place."""

import pytest
import torch
from torch.nn.functional import relu6
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers import rewrite_programs
from tests.helpers.inductor_graphs import Compiled
from torch_tfops._backend import compile_graph

T = torch.tensor
slow = pytest.mark.exhaustive
WAYS = {
    "graphs": Compiled,
    "aot_eager": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
    "inductor": lambda function: torch.compile(function, fullgraph=True),
    "dynamic": lambda function: Compiled(function, dynamic=True),
    "our backend": lambda function: Compiled(function, asked=True),
    "our backend, dynamic": lambda function: Compiled(function, asked=True, dynamic=True),
    "our backend's code": lambda function: torch.compile(function, backend=compile_graph),
}
each_way = pytest.mark.parametrize(
    "way", ["graphs", "aot_eager", pytest.param("inductor", marks=slow)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def identity(x):
    return tfops.unsorted_segment_sum(x, torch.arange(x.shape[0]), x.shape[0])


@each_way
@pytest.mark.parametrize("ours", [identity, tfops.relu, lambda x: tfops.map_fn(torch.abs, x)])
def test_a_mask_is_that_of_the_old_value(ours, way):
    def program(x, timer):
        out = torch.where(timer > 0, ours(x), 0.0) + x * timer.clone()
        timer.copy_(timer.clamp(min=0) - 1)
        return out

    x, timer = torch.ones(3, requires_grad=True), T([0.5, -1, 2])
    assert torch.autograd.grad(WAYS[way](program)(x, timer).sum(), x)[0].tolist() == [1.5, -1, 3]
    assert timer.tolist() == [-0.5, -1, 1]


@each_way
def test_an_activation_may_overwrite_an_input(way):
    x = T([-1.0, 3.0, 7.0], requires_grad=True)
    out = WAYS[way](lambda x: identity(relu6(x, inplace=True)))(x * 1)
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [0, 1, 0]


def lookup_then_update(table, weights, ids):
    out = tfops.unsorted_segment_sum(table[ids] * weights, ids * 0, 1)
    with torch.no_grad():
        table.add_(10)
    return out


@each_way
@pytest.mark.parametrize("kind", [torch.clone, torch.nn.Parameter])
def test_a_table_may_be_updated_after_its_lookup(kind, way):
    table, weights = kind(T([[1.0], [2.0]])), torch.ones(2, 1, requires_grad=True)
    WAYS[way](lookup_then_update)(table, weights, T([0, 1])).sum().backward()
    assert (weights.grad.tolist(), table.tolist()) == ([[1], [2]], [[11], [12]])


def test_backward_then_keeps_the_rows_and_not_the_table():
    compiled = Compiled(lookup_then_update)
    table, weights = torch.nn.Parameter(torch.ones(99, 4)), torch.ones(2, 1, requires_grad=True)
    compiled(table, weights, T([0, 1]))
    outputs = compiled.graphs[0].output_node().args[0]
    assert max(node.meta["val"].numel() for node in outputs) == 2 * 4


def test_torch_still_reads_the_new_value():
    """When this fails, `changed_inputs.install` can go from that torch on."""

    def program(x, scale):
        out = x * scale.clone()
        scale.add_(10)
        return out

    x = torch.ones(1, requires_grad=True)
    Compiled(identity)(x)
    try:
        assert torch.autograd.grad(Compiled(program)(x, torch.ones(1)), x)[0] == 11
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)


SEEDS = {"graphs": 160, "aot_eager": 40, "dynamic": 24, "inductor": 16}
SEEDS |= {"our backend": 160, "our backend, dynamic": 24, "our backend's code": 16}
QUICK = {"graphs": 12, "our backend": 6}


@pytest.mark.parametrize(
    ("way", "seed"),
    [
        pytest.param(way, seed, marks=[] if seed < QUICK.get(way, 0) else slow)
        for way, count in SEEDS.items()
        for seed in range(count)
    ],
)
def test_a_generated_program(way, seed):
    print(text := rewrite_programs.source(seed, in_torchs_ops="our" in way))
    names = {"torch": torch, "tfops": tfops, "__name__": __name__}
    exec(text, names)

    def outcome(function):
        torch.manual_seed(seed)
        learned, others = rewrite_programs.inputs()
        args = {name: x.requires_grad_() * 1 for name, x in learned.items()} | others
        out = function(*(args[name] for name in names["program"].__code__.co_varnames[:8]))
        return out, args, torch.autograd.grad(out, [*learned.values()], materialize_grads=True)

    assert_close(outcome(WAYS[way](names["program"])), outcome(names["program"]))
