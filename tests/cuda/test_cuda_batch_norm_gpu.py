"""What only a real GPU can show."""

import copy

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops._core import native

if not (torch.cuda.is_available() and "cuda" in native.DEVICES):
    pytest.skip("needs a GPU and the CUDA library", allow_module_level=True)


def test_a_captured_layer_replays_on_new_inputs_and_moves_its_statistics():
    x = torch.randn(64, 14, 14, 40, device="cuda")
    layer = tfops.nn.BatchNormalization(num_features=40, device="cuda")
    with torch.no_grad():
        layer(x)  # loads the kernels
        twin, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # fails if anything waits for the device
            captured = tfops.realdiv(layer(x), 2.0)
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert_close(captured, twin(x) / 2, rtol=0, atol=0)
    assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(64, 112, 112, 3), (64, 56, 56, 64)], ids=str)
def test_moments_of_many_blocks_repeat(shape):
    x = torch.randn(shape, device="cuda") + 3
    first = tfops.moments(x, [0, 1, 2])
    variance, mean = torch.var_mean(x.double(), [0, 1, 2], False)
    assert_close(first, (mean.float(), variance.float()))
    for _ in range(20):
        assert_close(tfops.moments(x, [0, 1, 2]), first, rtol=0, atol=0)
