"""Under Inductor, batch norm's line joins an add or a relu, and keeps the kernel's bits."""

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.inductor_graphs import check, value_and_gradients

TRAINING = ["_channel_normalize_batch", "_channel_normalize_batch_grad"]


def sample(dtype=torch.float32, device="cpu", shape=(4, 5, 5, 35)):
    """The mean is so large that scaling it before subtracting it would show."""
    x, skip = (torch.randn(shape, device=device) for _ in range(2))
    vectors = [torch.rand(shape[-1], device=device) + 0.5 for _ in range(2)]
    return (x + 100).to(dtype), skip.to(dtype), *vectors


def training(x, skip, scale, offset):
    return (tfops.fused_batch_norm(x, scale, offset)[0] + skip).relu()


def frozen(x, skip, scale, offset):
    return tfops.batch_normalization(x, offset + 99, scale, None, None, 0.001).relu()


def with_statistics(x, skip, scale, offset):
    y, mean, variance = tfops.fused_batch_norm(
        x.permute(0, 3, 1, 2), scale, offset, None, None, 0.1, "NCHW"
    )
    return y.relu().permute(0, 2, 3, 1) + mean - variance


@pytest.mark.parametrize("block", [training, frozen, with_statistics])
@pytest.mark.parametrize(
    ("dtype", "dynamic"), [(torch.float32, True), (torch.float64, False), (torch.bfloat16, False)]
)
def test_the_line_is_open_to_fusion(block, dtype, dynamic, device):
    compiled = check(block, *sample(dtype, device), dynamic=dynamic)
    assert not {"_channel_normalize", "_channel_normalize_batch"} & {*compiled.our_ops}


def test_a_line_with_nothing_to_join_stays_in_its_kernel():
    compiled = check(lambda x, _, *vectors: tfops.fused_batch_norm(x, *vectors)[0], *sample())
    assert compiled.our_ops == TRAINING


def test_a_line_through_few_channels_stays_in_its_kernel():
    compiled = check(training, *sample(shape=(4, 5, 5, 3)))
    assert compiled.our_ops == TRAINING
    assert all(x.dtype != torch.bool for x in compiled.tensors_of(compiled.graphs[0]))


def test_an_empty_batch():
    check(training, *sample(shape=(0, 2, 2, 3)))


def test_generated_code_has_the_eager_bits():
    args = sample(shape=(8, 14, 14, 35))
    torch.compiler.reset()
    found = value_and_gradients(torch.compile(training, fullgraph=True), *args)
    assert all(map(torch.equal, found, value_and_gradients(training, *args)))
