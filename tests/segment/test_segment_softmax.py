"""Softmax, logsumexp, argmax and argmin, against torch's dense ops and at their edges."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.instruction_sets import using_isa
from tests.helpers.op_info import FLOATS, INTEGERS, random_tensor
from tests.helpers.segment.messages import with_gradients
from torch_tfops._core import native
from torch_tfops.segment._rows import _portable

pytestmark = pytest.mark.kernel
INF, NAN = torch.inf, torch.nan
# Narrow and wide, scattered and grouped, with short segments and long ones.
SHAPES = [(1, 6, 1), (3, 5, 3), (40, 2, 8), (9, 3, 37), (3, 9000, 4), (2, 3000, 70)]


def shuffled(dense):
    """Segments by members by columns as rows in random order, their ids, and each row's place."""
    count, members = dense.shape[:2]
    places = torch.randperm(count * members, device=dense.device)
    return dense.flatten(0, 1)[places], places // members, places


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_against_dense_softmax_and_logsumexp(kernel_device, dtype, shape):
    data, ids, places = shuffled((torch.randn(shape) * 3 + 100).to(kernel_device, dtype))

    def dense(rows):
        return rows[places.argsort()].view(shape)

    for ours, theirs in [
        (tfops.unsorted_segment_softmax, lambda x: dense(x).softmax(1).flatten(0, 1)[places]),
        (tfops.unsorted_segment_logsumexp, lambda x: dense(x).logsumexp(1)),
    ]:
        found = with_gradients(lambda x, ours=ours: ours(x, ids, shape[0]), data)
        assert_close(found, [x.to(dtype) for x in with_gradients(theirs, data.double())])


@pytest.mark.parametrize(
    ("dtype", "lowest"), [(torch.float32, -110), (torch.float64, -750)], ids=str
)
def test_the_exponential_over_its_whole_range(dtype, lowest):
    x = torch.linspace(lowest, 0, 100_003, dtype=dtype)
    pairs, results = torch.stack([x, torch.zeros_like(x)]), []
    for isa in native.ISAS:
        with using_isa(isa):
            results.append(tfops.unsorted_segment_softmax(pairs, [0, 0], 1)[0])
    limits = torch.finfo(dtype)
    expected = x.double().exp() / (1 + x.double().exp())
    assert_close(results[0], expected.to(dtype), rtol=3 * limits.eps, atol=limits.tiny * limits.eps)
    assert all(torch.equal(result, results[0]) for result in results)


def test_masked_infinite_empty_and_dropped(kernel_device):
    data = torch.tensor([-INF, -INF, 0, -INF, INF, 5, INF, NAN, 1, NAN], device=kernel_device)
    ids = torch.tensor([0, 0, 1, 1, 2, 2, 2, 3, 3, -1], device=kernel_device)
    softmax = data.new_tensor([0, 0, 1, 0, 0.5, 0, 0.5, NAN, NAN, 0])
    logsumexp = data.new_tensor([-INF, 0, INF, NAN, -INF])
    for found in tfops.unsorted_segment_softmax(data, ids, 5), _portable.softmax(data, ids, 5):
        assert_close(found, softmax, equal_nan=True)
    for found in tfops.unsorted_segment_logsumexp(data, ids, 5), _portable.logsumexp(data, ids, 5):
        assert_close(found, logsumexp, equal_nan=True)


def test_masked_and_dropped_rows_get_no_gradient(kernel_device):
    data = torch.tensor([-INF, -INF, NAN], device=kernel_device, requires_grad=True)
    softmax = tfops.unsorted_segment_softmax(data, [0, 0, -1], 1)
    logsumexp = tfops.unsorted_segment_logsumexp(data, [0, 0, -1], 1)
    for out, upstream in (softmax, [1, 2, NAN]), (logsumexp, [1]), (logsumexp, [-INF]):
        (first,) = torch.autograd.grad(out, data, out.new_tensor(upstream), create_graph=True)
        assert first.tolist() == [0, 0, 0]
        assert torch.autograd.grad(first.sum(), data, retain_graph=True)[0].tolist() == [0, 0, 0]


def test_no_segments_drop_every_row(kernel_device):
    data = torch.ones(2, 3, device=kernel_device)
    found = with_gradients(lambda x: tfops.unsorted_segment_softmax(x, [-1, -1], 0), data)
    assert_close(found, [0 * data] * 2)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_against_dense_argmax_and_argmin(kernel_device, dtype):
    for count, members, width in SHAPES:
        ids = torch.randperm(count * members, device=kernel_device) % count
        data = random_tensor((len(ids), width), dtype, kernel_device)
        rows = ids.argsort(stable=True).view(count, members)
        for name in "argmax", "argmin":
            expected = rows.gather(1, getattr(data.double()[rows], name)(1))
            assert_close(getattr(tfops, f"unsorted_segment_{name}")(data, ids, count), expected)


@pytest.mark.parametrize("width", [1, 9])
def test_winners_at_the_edges(kernel_device, width):
    values = [9, -INF, -INF, 1, NAN, NAN, -0.0, 0.0]
    data = torch.tensor(values, device=kernel_device)[:, None].repeat(1, width)
    ids = torch.tensor([-1, 0, 0, 1, 1, 1, 3, 3], device=kernel_device)
    for found in (
        tfops.unsorted_segment_argmax(data, ids, 4),
        tfops.unsorted_segment_argmin(-data, ids, 4),
        _portable.winners(data, ids, 4, True),
    ):
        assert found.T.tolist() == [[1, 4, -1, 6]] * width


def test_wide_integers_are_compared_exactly():
    data = torch.tensor([2**63 - 2, 2**63 - 1, 2**63, 2**63 + 1], dtype=torch.uint64)
    assert tfops.unsorted_segment_argmax(data, [0, 0, 0, 0], 1).tolist() == [3]
    assert tfops.unsorted_segment_argmax(data.view(torch.int64), [0, 0, 0, 0], 1).tolist() == [1]


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "argmax", "argmin"])
def test_errors_name_the_op(name):
    function = getattr(tfops, f"unsorted_segment_{name}")
    with pytest.raises(
        IndexError, match=f"unsorted_segment_{name}: segment_ids has 2 at position 1"
    ):
        function(torch.ones(2), [0, 2], 2)
    with pytest.raises(ValueError, match=f"unsorted_segment_{name}: data must be floats"):
        function(torch.ones(1, dtype=torch.complex64), [0], 1)
