"""Ordinary forms of input give the clean form's result, and anything else a clear error."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_info import INTEGERS
from tests.helpers.segment.reference import REDUCTIONS, function

each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
IDS = [2, 0, 2, 1, 0, 2]


def layouts(tensor):
    """The same values with other strides and offsets."""
    yield torch.stack([tensor, tensor], dim=-1)[..., 1]
    yield torch.stack([tensor, tensor], dim=1)[:, 1]
    yield torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    yield tensor.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.kernel
@each_reduction
@pytest.mark.parametrize("shape", [(6,), (6, 37), (6, 2, 3)], ids=str)
def test_strides(reduction, shape, device):
    def run(data, ids, upstream):
        out, pull_back = torch.func.vjp(lambda x: function(reduction)(x, ids, 4), data)
        return out, pull_back(upstream)

    data, ids = torch.randn(shape, device=device), torch.tensor(IDS, device=device)
    clean = data, ids, torch.randn_like(data[:4])
    for strided in zip(*map(layouts, clean), strict=True):
        assert_close(run(*strided), run(*clean), rtol=0, atol=0)
    for pick in (lambda x: x[:1]), (lambda x: x.flatten()[0]):
        expanded = [pick(x).expand_as(x) for x in clean]
        assert_close(run(*expanded), run(*(x.contiguous() for x in expanded)), rtol=0, atol=0)


def test_lazily_conjugated_and_negated_data(device):
    data = torch.tensor([1 + 2j, 3 + 4j], device=device).conj()
    assert tfops.unsorted_segment_sum(data, [0, 0], 1).tolist() == [4 - 6j]
    assert tfops.unsorted_segment_sum(data.imag, [0, 0], 1).tolist() == [-6]


def test_forms_of_ids_and_num_segments(device):
    data = torch.arange(6.0, device=device)
    array = np.array(IDS)
    ids = [IDS, tuple(IDS), array, array[::-1].copy()[::-1], array.astype(">i4")]
    ids += [np.broadcast_to(array, 6), array.astype(np.uint64)]
    ids += [torch.tensor(IDS, device=device).to(dtype) for dtype in INTEGERS]
    counts = [3, np.int32(3), np.uint8(3), np.array(3), torch.tensor(3), torch.tensor(3).int()]
    for some_ids in ids:
        for count in counts:
            assert tfops.unsorted_segment_sum(data, some_ids, count).tolist() == [5, 3, 7]
    assert tfops.unsorted_segment_sum(data[:0], [], 2).tolist() == [0, 0]
    assert tfops.unsorted_segment_sum(data[:2], 1, 2).tolist() == [[0, 0], [0, 1]]
    assert tfops.unsorted_segment_sum(data[3], np.array(1), 2).tolist() == [0, 3]


def test_forms_of_data_and_empty_value():
    for data in [1.0, 4.0], np.array([1.0, 4.0]), [1, 4]:
        for value in 2, 2.0, np.float32(2), np.array(2), torch.tensor(2):
            found = tfops.unsorted_segment_max(
                data=data, segment_ids=[0, 0], num_segments=2, empty_value=value
            )
            assert found.tolist() == [4, 2]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, ids: tfops.unsorted_segment_sum(x, IDS, 3),
        lambda x, ids: tfops.unsorted_segment_sum(x, np.array(IDS), np.int64(3)),
        lambda x, ids: tfops.unsorted_segment_mean(x, ids.short(), ids.max() + 1),
        lambda x, ids: tfops.unsorted_segment_max(x, ids, x.shape[0], empty_value=0.5),
        lambda x, ids: tfops.unsorted_segment_min(x.long(), ids, 4, empty_value=2**62 + 1),
        lambda x, ids: tfops.unsorted_segment_max(x[ids > 0], ids[ids > 0], 3, empty_value=0),
    ],
)
def test_forms_under_compile(call, dynamic, device):
    torch.compiler.reset()
    args = torch.randn(6, 2, device=device), torch.tensor(IDS, device=device)
    compiled = torch.compile(call, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert torch.equal(compiled(*args), call(*args))


GOOD = {"data": torch.ones(3, 2), "segment_ids": torch.tensor([0, 1, 0]), "num_segments": 2}


@pytest.mark.kernel
@each_reduction
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("segment_ids", torch.tensor([0, 2, 7]), "has 2 at position 1, .* num_segments = 2"),
        ("segment_ids", torch.tensor([0, 0, 2**63], dtype=torch.uint64), "at position 2"),
        ("segment_ids", torch.tensor([0.0, 1.0, 0.0]), "torch.float32"),
        ("segment_ids", torch.tensor([True, False, True]), "torch.bool"),
        ("segment_ids", torch.tensor([0, 1]), r"\[3, 2\], got \[2\]"),
        ("segment_ids", torch.zeros(3, 2, 1, dtype=torch.int64), r"got \[3, 2, 1\]"),
        ("segment_ids", torch.tensor([0, 1, 0], device="meta"), "cpu, got meta"),
        ("data", torch.ones(3, 2, dtype=torch.bool), "torch.bool"),
        ("num_segments", -1, "negative, got -1"),
        ("num_segments", 2**62, str(2**62)),
        ("num_segments", 2**50, str(2**50)),
    ],
)
def test_errors_name_the_op_argument_and_value(reduction, name, value, message):
    op = f"unsorted_segment_{reduction}"
    for spelling in getattr(tfops, op), getattr(torch.ops.tfops, op):
        with pytest.raises((ValueError, IndexError, RuntimeError), match=f"{op}: .*{message}") as e:
            spelling(**{**GOOD, name: value})
        assert name in str(e.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("data", None, "None"),
        ("data", torch.ones(3, 2).to_sparse(), "sparse_coo"),
        ("data", torch.ones(3, 2, dtype=torch.complex64), "complex64"),
        ("segment_ids", "010", "'010'"),
        ("segment_ids", [[0], [1, 0]], r"\[\[0\], \[1, 0\]\]"),
        ("segment_ids", [0.5, 1, 0], "float32"),
        ("num_segments", None, "None"),
        ("num_segments", 2.0, "2.0"),
        ("num_segments", True, "True"),
        ("num_segments", torch.tensor([2, 2]), r"\[2, 2\]"),
        ("num_segments", torch.tensor(2, device="meta"), "meta"),
        ("num_segments", 2**64, str(2**64)),
        ("empty_value", "0", "'0'"),
        ("empty_value", 1j, "1j"),
        ("empty_value", 1e39, r"1e\+39"),
        ("empty_value", 10**400, "10000"),
        ("empty_value", torch.tensor(1.0, requires_grad=True), "tensor"),
    ],
)
def test_other_forms_are_refused(name, value, message):
    with pytest.raises((TypeError, ValueError), match=f"unsorted_segment_max: {name}.*{message}"):
        tfops.unsorted_segment_max(**{**GOOD, name: value})


@pytest.mark.parametrize("value", [0.5, 128, -129, float("inf"), float("nan")])
def test_an_empty_value_that_an_integer_cannot_hold(value):
    with pytest.raises(ValueError, match=f"empty_value must fit in torch.int8, got {value}"):
        tfops.unsorted_segment_min(torch.ones(1, dtype=torch.int8), [0], 2, empty_value=value)


def test_a_symbolic_empty_value_is_checked_too():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def smallest(data, value):
        return tfops.unsorted_segment_min(data, [0], 2, empty_value=value)

    data = torch.ones(1, dtype=torch.int8)
    assert smallest(data, 5).tolist() == [1, 5]
    for value in 300, 2.5:
        with pytest.raises(Exception, match=r"empty_value must fit in torch\.int8"):
            smallest(data, value)


@each_reduction
def test_ids_are_checked_even_when_the_output_is_empty(reduction):
    for data, count in (torch.ones(2, 0), 1), (torch.ones(2, 3), 0):
        with pytest.raises(IndexError, match="has 1 at position 1"):
            function(reduction)(data, [-1, 1], count)
    assert function(reduction)(torch.ones(2, 0), [0, 1], 2**60).shape == (2**60, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_id_does_not_leak_into_the_next_batch_member(compiled):
    reduce = torch.vmap(lambda ids: tfops.unsorted_segment_sum(torch.ones(2), ids, 2))
    if compiled:
        reduce = torch.compile(reduce, fullgraph=True, backend="aot_eager")
    with pytest.raises(IndexError, match=r"sum: .* 2 at position 1 of batch member \[0\].* = 2"):
        reduce(torch.tensor([[0, 2], [0, 1]]))


def test_num_segments_cannot_be_batched():
    with pytest.raises(ValueError, match=r"num_segments .* cannot be batched"):
        torch.vmap(lambda n: tfops.unsorted_segment_sum([1.0], [0], n))(torch.tensor([1, 2]))
