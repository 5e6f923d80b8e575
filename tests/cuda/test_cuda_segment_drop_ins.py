"""What the drop-ins cost on CUDA, by the emulator's counts."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops
from tests.helpers.cuda.fakes import disguised_as_cuda
from tests.helpers.cuda.harness import clean_state, control, counting, emulator_only  # noqa: F401
from torch_tfops import scatter
from torch_tfops.scatter import _shortcuts

pytestmark = emulator_only

ROWS, WIDTH, COUNT = 4000, 32, 200


class _Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def work_of(function, *inputs):
    """That of forward, and that of backward."""
    leaves = [x.requires_grad_() for x in inputs]
    with _Passing():  # the first call under a mode imports megabytes
        grad = torch.ones_like(function(*leaves))
    # No tensor is ordinary while ops are counted.
    with disguised_as_cuda(), mock.patch.object(_shortcuts, "is_ordinary", torch.is_tensor):
        with counting(counts_bytes=False) as forward:
            out = function(*leaves)
        with counting(counts_bytes=False) as backward:
            torch.autograd.grad(out, leaves, grad)
    return forward, backward


def launches(works):
    return [work.launches + len(work.torch_ops) for work in works]


@pytest.fixture(params=["small", "large"])
def inputs(request, clean_state):  # noqa: F811
    if request.param == "large":
        control("most_small_rows").value, control("threads_to_fill_a_gpu").value = 0, 1
    return torch.randn(ROWS, WIDTH), torch.randint(COUNT, (ROWS,))


def offsets_of(index):
    return torch.searchsorted(index.sort().values, torch.arange(COUNT + 1))


@pytest.mark.parametrize("is_csr", [False, True])
def test_max(inputs, is_csr):
    src, index = inputs
    if is_csr:
        indptr = offsets_of(index)
        forward, backward = work_of(lambda x: scatter.segment_csr(x, indptr, reduce="max"), src)
    else:
        forward, backward = work_of(lambda x: scatter.scatter_max(x, index, 0, None, COUNT)[0], src)
    assert launches([forward, backward]) == [3 + is_csr, 2]
    assert forward.peak_bytes < 0.3 * src.nbytes  # of which the results are 0.15
    assert backward.peak_bytes < 1.1 * src.nbytes


@pytest.mark.parametrize("name", ["sum", "mean", "softmax"])
def test_a_scatter_costs_what_the_unsorted_op_does(inputs, name):
    src, index = inputs
    ours, theirs = getattr(scatter, f"scatter_{name}"), getattr(tfops, f"unsorted_segment_{name}")
    found = work_of(lambda x: ours(x, index, 0, dim_size=COUNT), src)
    expected = work_of(lambda x: theirs(x, index, COUNT), src)
    assert launches(found) == launches(expected)
    for work, other in zip(found, expected, strict=True):
        assert work.peak_bytes < other.peak_bytes + 0.05 * src.nbytes


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_runs_need_no_sort(inputs, reduce):
    src, indptr = inputs[0], offsets_of(inputs[1])
    forward, _ = work_of(lambda x: scatter.segment_csr(x, indptr, reduce=reduce), src)
    assert launches([forward]) == [2]
    assert forward.peak_bytes < 0.1 * src.nbytes


def test_the_max_of_bags_copies_no_table():
    control("most_small_rows").value = 0
    table, offsets = torch.randn(20_000, WIDTH), torch.arange(0, 1280, 20)
    input = torch.randint(len(table), (1280,))
    forward, backward = work_of(lambda x: tfops.embedding_bag(input, x, offsets, mode="max"), table)
    assert forward.peak_bytes < 0.1 * table.nbytes
    assert backward.peak_bytes < 1.1 * table.nbytes


def test_a_step_of_gatv2_keeps_no_row_for_each_edge():
    """The ops of `pyg.GATv2Conv`, on a graph with forty edges for each node."""
    edges, nodes, heads, width = 4000, 100, 2, 32
    sources, targets = torch.randint(nodes, (2, edges))
    ops, segments = torch.ops.tfops, tfops.Segments(targets, nodes)
    graph = (
        sources,
        targets,
        *(x for ids in (targets, sources) for x in ops.segments_from_ids(ids, nodes)[1:]),
    )

    def step(left, right, coefficients):
        scores = ops.graph_additive_scores(left, right, None, coefficients, 0.2, *graph)
        return ops.graph_reduce(left, tfops.segment_softmax(scores, segments), "sum", *graph)

    inputs = [torch.randn(rows, heads, width) for rows in (nodes, nodes, 1)]
    forward, backward = work_of(step, *inputs)
    assert forward.peak_bytes + backward.peak_bytes < 0.5 * edges * heads * width * 4
