"""Python's branches for CUDA, on CPU tensors in disguise, which have real values."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.cuda.calls import CALLS
from tests.helpers.cuda.fakes import disguised_as_cuda
from tests.helpers.op_table import outputs
from torch_tfops import image, scatter
from torch_tfops.embedding._entries import _check_same_places
from torch_tfops.scatter._shortcuts import AddRuns, IndexSoftmax
from torch_tfops.segment._along import _portable as along
from torch_tfops.segment._ids._primitives import CheckedIds
from torch_tfops.tensor_array._primitives import CheckedIndices

IDS, OFFSETS = torch.tensor([2, 0, 2, 0, 0]), torch.tensor([1, 3, 3, 4])


def with_gradients(function, args):
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
    outs = [out for out in outputs(function(*args)) if out.requires_grad]
    leaves, total = [x for x in args if x.requires_grad], sum(out.sin().sum() for out in outs)
    return outs, torch.autograd.grad(total, leaves)


@pytest.mark.parametrize("name", CALLS)
def test_they_give_the_cpus_results(name):
    function, *args = CALLS[name]
    args = [torch.rand(x.shape).double() + 0.5 if x.is_floating_point() else x for x in args]
    expected = with_gradients(function, args)
    with disguised_as_cuda():
        assert_close(with_gradients(function, args), expected)


def test_torchs_bilinear_resize_stands_in_for_ours():
    def resize(x):
        return image.resize(x, [3, 9])

    args = [torch.rand(2, 4, 6, 3)]
    expected = with_gradients(resize, args)
    with disguised_as_cuda():
        assert_close(with_gradients(resize, args), expected)


@pytest.mark.parametrize(
    ("primitive", "function"),
    [
        (AddRuns, lambda x: scatter.segment_csr(x, OFFSETS)),
        (AddRuns, lambda x: scatter.segment_mean_csr(x, OFFSETS.int())),
        (IndexSoftmax, lambda x: scatter.scatter_softmax(x, IDS, 0)),
        (IndexSoftmax, lambda x: scatter.scatter_softmax(x, IDS[:, None].expand(5, 2), -2, 4)),
    ],
)
def test_a_shortcut_is_taken_and_has_every_rule(primitive, function):
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    expected = function(x)
    with disguised_as_cuda(), mock.patch.object(primitive, "op", wraps=primitive.op) as op:
        assert_close(function(x), expected)
        args = op.call_args.args[1:]
        assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, x)
    batch = torch.vmap(lambda member: primitive.op(member, *args))(torch.stack([x, x]))
    assert_close(batch[1], expected)
    torch.library.opcheck(primitive.overload, (x, *args), test_utils="test_faketensor")


@pytest.mark.parametrize(
    "call",
    [
        lambda ids: CheckedIds.op(ids, 3, "test"),
        lambda ids: CheckedIndices.op(ids, None, 3, "test", False),
        lambda ids: CheckedIndices.op(ids, torch.full((5,), 3), 9, "test", False),
        lambda ids: _check_same_places("test", "a", [ids], "b", [IDS]),
        lambda ids: along.add(torch.ones(5), ids, 0, 3, False, False, "test"),
    ],
)
def test_a_check_that_cannot_wait_asserts(call):
    expected = call(IDS)
    with disguised_as_cuda():
        assert_close(call(IDS), expected)
        with pytest.raises(RuntimeError):
            call(IDS + 1)


def test_a_graph_layer():
    pytest.importorskip("torch_geometric")
    from torch_tfops import pyg

    layer, args = pyg.GATv2Conv(4, 3, heads=2), [torch.randn(5, 4), torch.randint(5, (2, 20))]
    expected = with_gradients(layer, args)
    for is_capturing in False, True:
        capturing = mock.patch("torch.cuda.is_current_stream_capturing", return_value=is_capturing)
        with disguised_as_cuda(), capturing:
            assert_close(with_gradients(layer, args), expected)
            with pytest.raises(IndexError):
                pyg.SumAggregation()(args[0], IDS - 1, dim_size=3)
