"""What only a real GPU can show."""

import subprocess
import sys

import pytest
import torch

import torch_tfops as tfops
from torch_tfops._core import native

if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
    pytest.skip("needs a GPU and the CUDA library", allow_module_level=True)

each_reduction = pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "max"])
each_method = pytest.mark.parametrize(
    "shape",
    [(1000, 20), (50_000, 20), (200_000, 20), (200_000, 2)],
    ids=["two launches", "counting sort", "radix sort", "atomics"],
)
COUNT = 300


def inputs(rows=50_000, width=20, device="cuda"):
    ids = (COUNT * torch.rand(rows, device=device) ** 4).long().clamp(max=COUNT - 1)
    return 1 + torch.randn(rows, width, device=device) / 256, ids


def value_and_gradient(reduction, data, ids):
    leaf = data.detach().requires_grad_()
    out = getattr(tfops, f"unsorted_segment_{reduction}")(leaf, ids, COUNT)
    return out.detach(), *torch.autograd.grad(out, leaf, out.detach())


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@each_reduction
@pytest.mark.parametrize("shape", [(1_000_000, 1), (1_000_000, 64), (65_535, 16)])
def test_results_repeat(reduction, shape):
    data, ids = inputs(*shape)
    first = value_and_gradient(reduction, data, ids)
    for _ in range(5):
        assert_same_bits(value_and_gradient(reduction, data, ids), first)


@each_reduction
@each_method
def test_each_method_agrees_with_the_cpu(reduction, shape):
    data, ids = inputs(*shape)
    expected = value_and_gradient(reduction, data.cpu(), ids.cpu())
    actual = value_and_gradient(reduction, data, ids)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0, check_device=False)


@each_reduction
@each_method
def test_a_captured_graph_replays_on_new_inputs(reduction, shape):
    data, ids = inputs(*shape)
    value_and_gradient(reduction, data, ids)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # fails if anything waits for the device
        captured = value_and_gradient(reduction, data, ids)
    for _ in range(2):
        for static, new in zip((data, ids), inputs(*shape), strict=True):
            static.copy_(new)
        graph.replay()
        assert_same_bits(captured, value_and_gradient(reduction, data, ids))


@each_reduction
@each_method
def test_work_is_ordered_on_the_current_stream(reduction, shape):
    data, ids = inputs(*shape)
    expected = value_and_gradient(reduction, data, ids)
    late_data, late_ids = torch.zeros_like(data), torch.zeros_like(ids)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # work on any other stream would see the zeros
        actual = value_and_gradient(reduction, late_data.copy_(data), late_ids.copy_(ids))
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@each_reduction
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_device_than_the_current_one(reduction):
    data, ids = inputs()
    actual = value_and_gradient(reduction, data.to("cuda:1"), ids.to("cuda:1"))
    assert actual[0].device.index == 1
    assert torch.cuda.current_device() == 0
    assert_same_bits(actual, value_and_gradient(reduction, data, ids))


@pytest.mark.parametrize("rows", [2**23 - 1, 2**23, 50_000_000])
@pytest.mark.parametrize("count", [1, 100, 100_000])
def test_atomics_lose_nothing_under_contention(rows, count):
    require_memory(4)
    ids = torch.randint(count, (rows,), device="cuda")
    integers = torch.randint(-(2**24), 2**24, (rows,), device="cuda")
    sums = integers.new_zeros(count).index_add_(0, ids, integers)
    largest = integers.new_zeros(count).scatter_reduce_(
        0, ids, integers, "amax", include_self=False
    )
    assert_same_bits(tfops.unsorted_segment_sum(integers, ids, count), sums)
    assert_same_bits(tfops.unsorted_segment_sum(integers.float(), ids, count), sums.float())
    for dtype in torch.int64, torch.float32, torch.float64:
        assert_same_bits(
            tfops.unsorted_segment_max(integers.to(dtype), ids, count), largest.to(dtype)
        )


@pytest.mark.parametrize("rows", [2**23 - 1, 2**31 - 1])
def test_the_fullest_bin_of_an_exact_sum(rows):
    term = -(2**24 - 1) * 2.0 ** (127 - 149)  # the largest integer, at the top place of its bin
    data = torch.tensor([term], device="cuda").expand(rows)
    total = tfops.unsorted_segment_sum(data, data.new_zeros(1, dtype=torch.int32).expand(rows), 1)
    assert_same_bits(total, torch.tensor([term * rows]))


@each_method
def test_softmax_and_argmax_by_each_method(shape):
    data, ids = inputs(*shape)
    for function in tfops.unsorted_segment_softmax, tfops.unsorted_segment_argmax:
        expected = function(data.cpu(), ids.cpu(), COUNT)
        torch.testing.assert_close(function(data, ids, COUNT).cpu(), expected, rtol=1e-4, atol=0)


@each_method
def test_negative_zero_is_the_smaller_zero(shape):
    data, ids = inputs(*shape)
    is_rare = torch.rand_like(data) < COUNT / len(ids)
    for function, zero in (tfops.unsorted_segment_max, 0.0), (tfops.unsorted_segment_min, -0.0):
        zeros = torch.where(is_rare, zero, -zero)
        expected = function(zeros.cpu(), ids.cpu(), COUNT)
        assert_same_bits(function(zeros, ids, COUNT).signbit(), expected.signbit())


@pytest.mark.parametrize(
    ("rows", "count"), [(65_535, 3), (65_535, 130_000), (10_000, 500_000), (3_000_000, 70_000)]
)
def test_ids_are_grouped_and_checked_in_a_captured_graph(rows, count):
    def compute(ids, sorted_ids):
        order, ends = torch.ops.tfops._segment_group(ids, count, "test")
        return order, ends, torch.ops.tfops._segment_sorted_ends(sorted_ids, count, "test")

    ids, sorted_ids = torch.zeros(2, rows, dtype=torch.int64, device="cuda")
    compute(ids, sorted_ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = compute(ids, sorted_ids)
    for power in 1, 4:
        ids.copy_((count * torch.rand(rows, device="cuda") ** power).long().clamp(max=count - 1))
        values, order = ids.sort(stable=True)
        sorted_ids.copy_(values)
        graph.replay()
        ends = ids.bincount(minlength=count).cumsum(0)
        assert_same_bits(captured, (order, ends, ends))


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda x, ids: tfops.unsorted_segment_sum(x[:1], ids[:1], 2**40), id="result"),
        pytest.param(lambda x, ids: tfops.unsorted_segment_sum(x, ids, 1), id="scratch"),
        pytest.param(lambda x, ids: tfops.Segments(ids[:1], 2**40), id="ends"),
        pytest.param(lambda x, ids: tfops.max_pool(x[None], 2, 1, "VALID"), id="pooling"),
        pytest.param(lambda x, ids: tfops.moments(x, [0]), id="batch norm"),
        pytest.param(lambda x, ids: tfops.tanh_grad(x, x), id="gradient op"),
    ],
)
def test_running_out_of_memory_raises_torchs_error(call):
    data, ids = inputs(1, 4)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        call(data.expand(2**38, 4), ids.zero_().expand(2**38))
    assert_same_bits(tfops.unsorted_segment_sum(data, ids, 1), data)


def test_scratch_memory_is_borrowed_from_torch():
    data, ids = inputs(200_000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tfops.unsorted_segment_sum(data, ids, COUNT)
    assert torch.cuda.max_memory_allocated() - before >= 16 * len(ids)  # the sort's buffers
    assert torch.cuda.memory_allocated() == before


TOO_LARGE = "be less than num_segments"


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ("tfops.unsorted_segment_sum(data, ids, 3)", TOO_LARGE),
        ("tfops.unsorted_segment_sum(data.repeat(999, 1), ids.repeat(999), 3)", TOO_LARGE),
        ("tfops.unsorted_segment_max(data[:, :0], ids, 3)", TOO_LARGE),
        ("torch.ops.tfops._segment_spread(data, ids, 'sum')", TOO_LARGE),
        ("tfops.segment_sum(data, ids, 4)", "not decrease"),
    ],
)
def test_a_bad_id_trips_an_assertion(call, rule):
    script = (  # in a process of its own, because the assertion ends all use of the GPU
        "import torch, torch_tfops as tfops\n"
        "data, ids = torch.ones(3, 4).cuda(), torch.tensor([0, 3, 1]).cuda()\n"
        f"{call}\n"
        "torch.cuda.synchronize()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "device-side assert" in run.stderr
    assert f"segment_ids must {rule}" in run.stdout + run.stderr


def require_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def test_more_than_2_to_the_32_elements():
    require_memory(20)
    rows, width = 2**22 + 3, 1024
    ids = torch.zeros(rows, dtype=torch.int64, device="cuda")
    ids[-2:] = 1
    values = torch.tensor([[0], [3]], dtype=torch.float16, device="cuda").repeat(1, width)
    data = torch.ops.tfops._segment_spread(values, ids, "sum")
    assert_same_bits(data[-3:-1], values)
    assert_same_bits(tfops.unsorted_segment_sum(data, ids, 2), 2 * values)


def test_more_than_2_to_the_31_segments():
    require_memory(24)
    ids = torch.tensor([2**31 + 4, 7, 2**31 + 4, -1], device="cuda")
    data = torch.tensor([1, 2, 4, 8], dtype=torch.uint8, device="cuda")
    out = tfops.unsorted_segment_sum(data, ids, 2**31 + 5)
    assert out[:8].tolist() == [0] * 7 + [2]
    assert out[-2:].tolist() == [0, 5]
    assert out[8:-1].max() == 0


def test_spread_of_a_table_larger_than_the_cache():
    require_memory(4)
    count = 3 * torch.cuda.get_device_properties(0).L2_cache_size // 256
    values = torch.randn(count, 64, device="cuda")
    ids = torch.randint(count, (4 * count,), device="cuda")
    assert torch.equal(torch.ops.tfops._segment_spread(values, ids, "sum"), values[ids])
