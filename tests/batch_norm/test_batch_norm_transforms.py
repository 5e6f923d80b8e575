"""What the generic tests do not see: fused batch norm's statistics, masks, and saved tensors."""

import math

import pytest
import torch
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.batch_norm.reference import leaves, parameters, trained

MODES = {
    "training": {"exponential_avg_factor": 0.25},
    "inference": {"is_training": False, "data_format": "NCHW"},
}
each_mode = pytest.mark.parametrize("options", MODES.values(), ids=MODES)


def fused_inputs(device="cpu", size=3):
    x = torch.randn(2, size, 2, size, dtype=torch.float64, device=device)
    return x, *parameters(size, torch.float64, device)


def masked(x, scale, offset, mask):
    return torch.ops.tfops._channel_normalize_masked(x, scale, offset, mask, 0.1, [1])


def masked_inputs(device="cpu"):
    mask = torch.tensor([[True], [False], [True], [True], [False]], device=device)
    x = torch.randn(5, 2, dtype=torch.float64, device=device)
    return x, *parameters(2, torch.float64, device)[:2], mask


@each_mode
def test_statistics_are_constants_that_the_caller_owns(options, device):
    inputs = leaves(*fused_inputs(device))
    before = [tensor.detach().clone() for tensor in inputs]
    y, *statistics = tfops.fused_batch_norm(*inputs, **options)
    first = torch.autograd.grad(y, inputs, y.detach(), retain_graph=True, allow_unused=True)
    assert [found is None for found in first] == [False, False, False, True, True]
    for tensor in statistics:
        assert not tensor.requires_grad
        tensor.zero_()
    assert_close(torch.autograd.grad(y, inputs[:3], y.detach()), first[:3], rtol=0, atol=0)
    assert_close(inputs, before, rtol=0, atol=0)
    tangents = jvp(lambda *args: tfops.fused_batch_norm(*args, **options), *[tuple(before)] * 2)[1]
    assert not torch.stack(tangents[1:]).any()


@each_mode
@pytest.mark.parametrize("position", range(5))
def test_statistics_under_vmap(options, position, device):
    inputs, other = fused_inputs(device), fused_inputs(device)[position]

    def function(value):
        return tfops.fused_batch_norm(*inputs[:position], value, *inputs[position + 1 :], **options)

    expected = map(torch.stack, zip(function(inputs[position]), function(other), strict=True))
    assert_close(vmap(function, -1)(torch.stack([inputs[position], other], -1)), tuple(expected))


@each_mode
def test_statistics_compile_for_any_size(options):
    torch.compiler.reset()
    compiled = torch.compile(
        tfops.fused_batch_norm, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for size, stance in (3, "default"), (5, "fail_on_recompile"):
        inputs = fused_inputs(size=size)
        with torch.compiler.set_stance(stance):
            found = compiled(*inputs, **options)
        assert_close(found, tfops.fused_batch_norm(*inputs, **options))


def test_masked_values_and_derivatives(device):
    *inputs, mask = masked_inputs(device)
    assert_close(masked(*inputs, mask), trained(*inputs, 0.1, mask))
    assert gradcheck(masked, (*leaves(*inputs), mask), check_forward_ad=True)
    assert gradgradcheck(masked, (*leaves(*inputs), mask), check_fwd_over_rev=True)


def test_a_batch_of_masks(device):
    *inputs, mask = masked_inputs(device)
    masks = torch.stack([mask, ~mask, mask | True])

    def gradients(function):
        return grad(lambda *args: function(*args)[0].sin().sum(), (0, 1, 2))

    reference = gradients(lambda x, scale, offset, mask: trained(x, scale, offset, 0.1, mask))
    found, expected = (
        vmap(function, (None, None, None, 0))(*inputs, masks)
        for function in (gradients(masked), reference)
    )
    assert_close(found, expected)


@pytest.mark.exhaustive
def test_the_masked_op_passes_opcheck():
    *inputs, mask = masked_inputs()
    op = torch.ops.tfops._channel_normalize_masked.default
    torch.library.opcheck(op, (*leaves(*inputs), mask, 0.1, [1]))


@pytest.mark.parametrize("mask", [None, torch.ones(8, 6, dtype=torch.bool)], ids=["all", "masked"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_saves_only_its_inputs_and_vectors(mask, dtype):
    x, saved = torch.randn(8, 6, 3, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tfops.nn.BatchNormalization()(x, mask=mask)
        tfops.fused_batch_norm(x[None], *leaves(*parameters(3)))
    large = {tensor.data_ptr() for tensor in saved if tensor.numel() > 3}
    assert large == {tensor.data_ptr() for tensor in (x, mask) if tensor is not None}


def test_a_gradient_that_does_not_depend_on_x_ignores_its_infinities(device):
    x = torch.tensor([[math.inf], [1.0]], device=device)

    def normalize(x):
        return tfops.batch_normalization(x, [1.0], [4.0], None, None, 0)

    halves = torch.full_like(x, 0.5)
    assert_close(grad(lambda x: normalize(x).sum())(x), halves)
    assert_close(jvp(normalize, (x,), (torch.ones_like(x),))[1], halves)
    assert_close(grad(lambda x: tfops.moments(x, 0)[0].sum())(x), halves)


def test_a_large_mean_cancels_in_neither_values_nor_gradients(device):
    x = torch.tensor([1e8 + 8], device=device)
    assert tfops.batch_normalization(x, 1e8, 9, None, None, 0).item() == pytest.approx(8 / 3)

    x, upstream = torch.randn(2, 8, 16, 16, 4, device=device)
    inputs = leaves(x + 10_000, *parameters(4, device=device)[:2])
    y, expected = tfops.fused_batch_norm(*inputs)[0], trained(*inputs, 0.001)[0].float()
    found = y, *torch.autograd.grad(y, inputs, upstream)
    exact = expected, *torch.autograd.grad(expected, inputs, upstream)
    for ours, theirs in zip(found, exact, strict=True):
        # float32 holds this mean to 5e-4 deviations.
        assert (ours - theirs).abs().max() < 1e-3 * theirs.abs().max()


@pytest.mark.parametrize("rows", [0, 4])
def test_gradients_of_the_parameters_alone(rows, device):
    x = torch.randn(rows, 1, 1, 3, device=device)
    inputs = leaves(x, *parameters(3, device=device)[:2])
    expected = torch.autograd.grad(tfops.fused_batch_norm(*inputs)[0], inputs[1:], x)
    y = tfops.fused_batch_norm(x, *inputs[1:])[0]
    assert_close(torch.autograd.grad(y, inputs[1:], x), expected)


def test_a_batch_size_that_depends_on_data_compiles():
    def loss(x, scale, offset, keep):
        y = tfops.fused_batch_norm(x[keep], scale, offset)[0].sin()
        statistics = tfops.moments(y, [1, 2], keepdims=True)
        return tfops.batch_normalization(y, *statistics, offset, scale, 0.1).sin().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    inputs = leaves(*fused_inputs()[:3])
    for keep in torch.tensor([[True, True], [False, True], [False, False]]):
        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            found = torch.autograd.grad(compiled(*inputs, keep), inputs)
        assert_close(found, torch.autograd.grad(loss(*inputs, keep), inputs))
