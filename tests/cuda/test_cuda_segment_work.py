"""What the public segment ops cost on CUDA, by the emulator's counts, and how allocations fail."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops
from tests.helpers.cuda.harness import (
    assert_same,
    clean_state,  # noqa: F401
    control,
    counting,
    emulator_only,
    run_cuda,
)
from tests.helpers.cuda.segment_cases import REDUCE, exact_data, method, mixed_ids, use_method  # noqa: F401

pytestmark = emulator_only


def work_of(function, *args, **kwargs):
    with counting() as work:
        function(*args, **kwargs)
    return work


def counts(work):
    return work.launches, work.allocations, work.torch_ops


def inputs(rows, width, count):
    return torch.ones(rows, width), (count * torch.rand(rows) ** 4).long(), count


def test_the_counts_of_a_radix_sort_are_cubs():
    use_method("radix sort")
    work = work_of(tfops.unsorted_segment_sum, *inputs(10_000, 1, 300))
    # Pairs; two memsets, a histogram and a scan; two sweeps, each with a memset; ends; the tree.
    assert counts(work) == (1 + 4 + 4 + 1 + 3, 8, [])
    assert work.bytes_moved == pytest.approx(10_000 * (20 + 4 + 2 * 16 + 4 + 4), rel=0.1)


@pytest.mark.parametrize(
    ("reduction", "rows", "width", "count", "launches"),
    [
        *[(name, 64, 8, 16, 2) for name in ("sum", "mean", "sqrt_n", "prod", "min", "max")],
        *[(name, 5000, 2, 50, 3) for name in ("sum", "mean", "prod", "max")],
        ("mean", 1000, 64, 50, 2),
        ("sum", 10_000, 16, 2700, 3),
        ("max", 50_000, 12, 2, 3),
    ],
)
def test_small_unsorted_reductions(reduction, rows, width, count, launches):
    work = work_of(getattr(tfops, f"unsorted_segment_{reduction}"), *inputs(rows, width, count))
    assert counts(work) == (launches, 2, [])


@pytest.mark.parametrize(
    ("reduction", "width", "launches"),
    [("sum", 12, 1), ("mean", 12, 4), ("max", 12, 4), ("max", 1, 4), ("softmax", 1, 4)],
)
def test_small_gradients(reduction, width, launches):
    data, ids, count = inputs(3000, width, 5)
    out = getattr(tfops, f"unsorted_segment_{reduction}")(data.requires_grad_(), ids, count)
    work = work_of(torch.autograd.grad, out, data, torch.ones_like(out))
    assert (work.launches, work.torch_ops) == (launches, [])


@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_narrow_rows_are_read_once(reduction):
    scale = 1000  # of 50,000,000 x 1 into 100,000, where torch's atomics move 0.6 GB
    control("fewest_rows_for_narrow_bins").value = 2**23 // scale
    control("most_small_rows").value = 2**16 // scale
    data, ids = torch.randn(50_000_000 // scale), torch.randint(100, (50_000_000 // scale,))
    work = work_of(getattr(tfops, f"unsorted_segment_{reduction}"), data, ids, 100_000 // scale)
    assert counts(work) == (3, 2, [])
    assert 0.6e9 < work.bytes_moved * scale < 0.7e9


@pytest.mark.parametrize("count", [20, None])
@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "min", "max"])
def test_sorted_reductions(reduction, count):
    ids = torch.arange(200) // 10
    work = work_of(getattr(tfops, f"segment_{reduction}"), torch.ones(200, 4), ids, count)
    assert (work.launches, work.allocations) == (2, 2)  # the ends, and the result
    wait_for_last_id = ["item"] * (count is None)
    assert work.torch_ops == wait_for_last_id + ["full"] * (reduction in ("min", "max"))


@pytest.mark.parametrize("reduction", ["sum", "mean", "sqrt_n"])
def test_sparse_reductions(reduction):
    args = torch.ones(1000, 32), torch.randint(1000, (256,)), torch.arange(256) // 8, 32
    work = work_of(getattr(tfops, f"sparse_segment_{reduction}"), *args)
    assert counts(work) == (3, 3, [])


@pytest.mark.parametrize(("way", "launches"), [("counting sort", 1), ("radix sort", 9)])
def test_segments(way, launches):
    use_method(way)
    work = work_of(tfops.Segments, torch.randint(5, (5000,)), 5)
    assert (work.launches, work.torch_ops) == (launches, ["_to_copy"])  # its own copy of the ids


@pytest.mark.parametrize(("padding", "launches"), [(None, 1), (0, 2)])
def test_bags(padding, launches):
    args = torch.randint(9, (256,)), torch.arange(0, 256, 8), False, padding, "test"
    assert counts(work_of(torch.ops.tfops._embedding_bags, *args)) == (launches, 3, [])


def test_runs():
    work = work_of(torch.ops.tfops._segment_run_ids, torch.arange(0, 257, 8), 256, "test")
    assert counts(work) == (1, 1, [])


class Refusing(TorchDispatchMode):
    """Stands in for torch's allocator, when it is asked again."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.new_empty.default:
            raise self.error
        return op(*args, **kwargs or {})


@pytest.mark.usefixtures("method")
def test_each_allocation_fails_with_the_allocators_own_error():
    ids = mixed_ids()
    args = exact_data((len(ids), 2), torch.float32), ids, 7, "sum", None
    countdown = control("allocations_until_error")
    run_cuda(REDUCE, *args)
    for allocation in range(-1 - countdown.value):
        for error in torch.OutOfMemoryError("no room"), RuntimeError("an earlier kernel failed"):
            countdown.value = allocation
            with pytest.raises(RuntimeError, match=str(error)) as caught, Refusing(error):
                run_cuda(REDUCE, *args)
            assert caught.type is type(error)
        countdown.value = allocation  # and if there is room by then, the call goes on
        assert_same(run_cuda(REDUCE, *args), REDUCE(*args))


def test_an_error_from_torchs_cpp_passes_too():
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run_cuda(REDUCE, torch.ones(1, 4), torch.tensor([0]), 2**62, "sum", None)


@pytest.mark.parametrize(
    ("code", "advice"),
    [(209, "this GPU in TORCH_CUDA"), (222, "only PTX.*driver is older"), (35, "driver is older")],
)
def test_a_launch_that_the_driver_refuses_names_the_cause(code, advice):
    control("calls_until_error").value, control("error").value = 0, code
    with pytest.raises(RuntimeError, match=advice):
        run_cuda(REDUCE, torch.ones(1), torch.tensor([0]), 1, "sum", None)
