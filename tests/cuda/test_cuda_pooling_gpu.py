"""What only a real GPU can show."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops._core import native

if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
    pytest.skip("needs a GPU and the CUDA library", allow_module_level=True)

each_function = pytest.mark.parametrize("function", [tfops.max_pool, tfops.avg_pool])


def both_passes(function, input):
    leaf = input.detach().requires_grad_()
    out = function(leaf, 3, 2, "SAME")
    return out.detach(), *torch.autograd.grad(out, leaf, out.detach())


@each_function
def test_a_captured_graph_replays_on_new_inputs(function):
    input = torch.randn(8, 57, 56, 64, device="cuda")
    both_passes(function, input)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # fails if anything waits for the device
        captured = both_passes(function, input)
    for _ in range(2):
        input.normal_()
        graph.replay()
        assert_close(captured, both_passes(function, input), rtol=0, atol=0)


@each_function
@pytest.mark.parametrize("batch", [1, 64])
def test_more_elements_than_32_bits_count(function, batch):
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    input = torch.zeros(batch, 2**28 // batch + 8, 8, dtype=torch.bfloat16, device="cuda")
    end = input[-1:, -32:].normal_()
    for large, small in zip(both_passes(function, input), both_passes(function, end), strict=True):
        assert_close(large[-1, -8:], small[-1, -8:])
