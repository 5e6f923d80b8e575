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
@pytest.mark.parametrize("width", [1, 64])
def test_results_repeat(reduction, width):
    data, ids = inputs(1_000_000, width)
    first = value_and_gradient(reduction, data, ids)
    for _ in range(5):
        assert_same_bits(value_and_gradient(reduction, data, ids), first)


@each_reduction
def test_a_captured_graph_replays_on_new_inputs(reduction):
    data, ids = inputs()
    value_and_gradient(reduction, data, ids)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # fails if anything waits for the device
        captured = value_and_gradient(reduction, data, ids)
    for _ in range(2):
        for static, new in zip((data, ids), inputs(), strict=True):
            static.copy_(new)
        graph.replay()
        assert_same_bits(captured, value_and_gradient(reduction, data, ids))


@each_reduction
def test_work_is_ordered_on_the_current_stream(reduction):
    data, ids = inputs()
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


def test_scratch_memory_is_borrowed_from_torch():
    data, ids = inputs()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tfops.unsorted_segment_sum(data, ids, COUNT)
    assert torch.cuda.max_memory_allocated() - before >= 16 * len(ids)  # the sort's buffers
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(
    "call",
    [
        "tfops.unsorted_segment_sum(data, ids, 3)",
        "tfops.unsorted_segment_max(data[:, :0], ids, 3)",
        "torch.ops.tfops._segment_spread(data, ids, 'sum')",
    ],
)
def test_a_bad_id_trips_an_assertion(call):
    script = (  # in a process of its own, because the assertion ends all use of the GPU
        "import torch, torch_tfops as tfops\n"
        "data, ids = torch.ones(3, 4).cuda(), torch.tensor([0, 3, 1]).cuda()\n"
        f"{call}\n"
        "torch.cuda.synchronize()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0
    assert "device-side assert" in run.stderr
    assert "segment_ids must be less than num_segments" in run.stdout + run.stderr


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
