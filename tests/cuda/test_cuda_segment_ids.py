"""The CUDA kernels that check, group and make ids, against torch's sort and the CPU's."""

import pytest
import torch

from tests.helpers.cuda.harness import (
    EMULATOR,
    assert_same,
    clean_state,  # noqa: F401
    control,
    emulator_only,
    run_cuda,
    take_failed_assertions,
)
from tests.helpers.cuda.segment_cases import use_method

pytestmark = pytest.mark.kernel

GROUP = torch.ops.tfops._segment_group.default
ENDS = torch.ops.tfops._segment_sorted_ends.default
RUN_IDS = torch.ops.tfops._segment_run_ids.default
BAGS = torch.ops.tfops._embedding_bags.default


def ends_of(sorted_ids, count):
    segments = torch.arange(count).expand(*sorted_ids.shape[:-1], count).contiguous()
    return torch.searchsorted(sorted_ids.long().contiguous(), segments, right=True)


def check_grouping(ids, count):
    keys, order = ids.masked_fill(ids < 0, count).sort(stable=True)
    assert_same(run_cuda(GROUP, ids, count, "test"), (order, ends_of(keys, count)))


@pytest.mark.parametrize("backwards", [False, True] if EMULATOR else [False])
@pytest.mark.parametrize(
    ("rows", "count"),
    [
        *[(4097, 40), (5000, 2700), (1025, 1), (129, 511), (128, 512), (33, 1100), (1, 1)],
        *[(0, 3), (0, 0), (5, 0)],
    ],
)
def test_grouping_is_a_stable_sort(rows, count, backwards):
    if backwards:
        control("runs_backwards").value = 1
    check_grouping(((count + 1) * torch.rand(rows) ** 3).long().clamp(max=count) - 1, count)


@pytest.mark.parametrize("rows", [2**16 - 1, 2**16])
def test_the_longest_segment_of_a_counting_sort(rows):
    check_grouping(torch.zeros(rows, dtype=torch.int32), 1)


def other_forms(make):
    """Ids from make(*shape): strided, as int32, and in batches."""
    yield make(600)[::2]
    yield make(300).int()
    yield make(2, 3, 150)
    yield make(3, 1100).int().t().contiguous().t()
    yield from (make(4, 1), make(4, 0), make(0, 4))


@pytest.mark.parametrize("way", ["counting sort", "radix sort", "64 bits"])
def test_grouping_of_other_forms(way):
    use_method(way.replace("64 bits", "radix sort"))
    if EMULATOR and way == "64 bits":
        control("largest_32_bit_index").value = 0
    for ids in other_forms(lambda *shape: torch.randint(-2, 9, shape)):
        check_grouping(ids, 9)


@pytest.mark.parametrize("count", [9, 700])
def test_ends_of_sorted_ids(count):
    for ids in other_forms(lambda *shape: torch.randint(count, shape).sort().values):
        assert_same(run_cuda(ENDS, ids, count, "test"), ends_of(ids, count))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("ids", "ends"), [([], []), ([0], [1]), ([1, 1, 3], [0, 2, 2, 3])])
def test_the_last_id_sets_the_number_of_segments(ids, ends, dtype):
    assert run_cuda(ENDS, torch.tensor(ids, dtype=dtype), None, "test").tolist() == ends


@emulator_only
@pytest.mark.parametrize(
    ("ids", "count"),
    [
        *[([0, 2, 1], 3), ([0, 2, 1], None), ([-1, 0], 3), ([-2, -2], None), ([0, -5], None)],
        *[([0, 3], 3), ([0], 0), ([0, 2**63 - 1], 3), ([1] * 256 + [0], 3), ([[0, 1], [1, 0]], 3)],
    ],
)
def test_bad_sorted_ids_assert(ids, count):
    run_cuda(ENDS, torch.tensor(ids), count, "test")
    assert take_failed_assertions() > 0


@emulator_only
@pytest.mark.parametrize("way", ["counting sort", "radix sort"])
@pytest.mark.parametrize("bad", [3, 2**32, 2**63 - 1])
def test_a_bad_id_asserts_and_is_dropped(way, bad):
    use_method(way)
    order, ends = run_cuda(GROUP, torch.tensor([2, bad, 0]), 3, "test")
    assert (order.tolist(), ends.tolist()) == ([2, 0, 1], [1, 1, 2])
    assert take_failed_assertions() > 0


@pytest.mark.parametrize(
    ("op", "ids", "count", "message"),
    [
        (GROUP, [0.0], 1, "must be int32 or int64"),
        (GROUP, 0, 1, "must have rows"),
        (GROUP, [0], -1, "must not be negative"),
        (ENDS, [[0]], None, "needs num_segments"),
        (ENDS, [2**63 - 1], None, "too large"),
    ],
)
def test_bad_arguments_are_refused(op, ids, count, message):
    with pytest.raises(ValueError, match=f"test: .*{message}"):
        run_cuda(op, torch.tensor(ids), count, "test")


def check_like_the_cpu(op, *args):
    assert_same(run_cuda(op, *args, "test"), op(*args, "test"))


@pytest.mark.parametrize("length", [0, 7, 700, None])
def test_ids_of_runs(length):
    top = 40 if length is None else length
    for indptr in other_forms(lambda *shape: torch.randint(top + 1, shape).sort().values):
        check_like_the_cpu(RUN_IDS, indptr, length)


@pytest.mark.parametrize("way", ["counting sort", "radix sort"])
@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("count", [1, 5, 400])
def test_bags(way, padding, count):
    use_method(way)
    for input in other_forms(lambda *shape: torch.randint(4, shape)):
        *batch, length = input.shape
        offsets = torch.randint(length + 1, (*batch, count + 1)).sort().values
        offsets[..., 0], offsets[..., -1] = 0, length
        check_like_the_cpu(BAGS, input, offsets, True, padding)
        check_like_the_cpu(BAGS, input, offsets.int()[..., :-1], False, padding)


@pytest.mark.parametrize("padding", [None, 2])
def test_no_bags(padding):
    none = torch.zeros(0, dtype=torch.int64)
    check_like_the_cpu(BAGS, none, none, False, padding)
    check_like_the_cpu(BAGS, none, torch.tensor([0]), True, padding)


@emulator_only
@pytest.mark.parametrize("offsets", [[-1, 4], [0, 5], [0, 3, 2, 4], [0, 2**63 - 1, 4]])
def test_bad_offsets_assert(offsets):
    offsets = torch.tensor(offsets)
    for op, *args in (RUN_IDS, offsets, 4), (BAGS, torch.arange(4), offsets, False, 1):
        run_cuda(op, *args, "test")
        assert take_failed_assertions() > 0


@emulator_only
@pytest.mark.parametrize(("offsets", "has_last"), [([1, 2], False), ([0, 3], True), ([0], True)])
def test_bags_that_leave_out_an_index_assert(offsets, has_last):
    run_cuda(BAGS, torch.arange(4), torch.tensor(offsets), has_last, None, "test")
    assert take_failed_assertions() > 0


@pytest.mark.parametrize(
    ("input", "offsets", "message"),
    [
        ([0.0], [0], "input must be int32 or int64"),
        ([0], [0.0], "offsets must be int32 or int64"),
        ([0], 0, "offsets must have a dimension"),
        ([0], [[0]], "offsets must be 1-D"),
        ([0], torch.arange(0), "offsets must start at 0"),
    ],
)
def test_bad_arguments_of_bags_are_refused(input, offsets, message):
    with pytest.raises(ValueError, match=f"test: {message}"):
        run_cuda(BAGS, torch.tensor(input), torch.as_tensor(offsets), False, None, "test")
