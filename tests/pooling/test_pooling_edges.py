"""Values and gradients that other libraries get wrong, worked out by hand."""

from math import inf, nan

import pytest
import torch
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops


def assert_equal(actual, expected):
    expected = torch.as_tensor(expected).to(actual)
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def row(values, device="cpu", dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device).reshape(1, -1, 1)


@pytest.mark.parametrize(
    ("function", "values", "window", "expected"),
    [
        (tfops.max_pool, [1, 2, 9, 3], 3, [9, 9]),
        (tfops.max_pool, [-5, -3, -8], 2, [-3, -8]),
        (tfops.avg_pool, [2, 4, 6, 12], 3, [4, 9]),
        (tfops.max_pool, [1, 2, 3, 4, 5, 6], 1, [1, 3, 5]),
    ],
)
def test_same_padding(function, values, window, expected, device):
    assert_equal(function(row(values, device), window, 2, "SAME").flatten(), expected)


@pytest.mark.parametrize(
    ("values", "propagate", "expected", "gradient"),
    [
        ([nan, 5], False, 5, [0, 1]),
        ([5, nan], False, 5, [1, 0]),
        ([nan, nan], False, -inf, [0, 0]),
        ([nan, -inf], False, -inf, [0, 1]),
        ([-inf, -inf], False, -inf, [1, 0]),
        ([2, 2], False, 2, [1, 0]),
        ([-0.0, 0.0], False, 0, [1, 0]),
        ([1e-45, 0], False, 1e-45, [1, 0]),
        ([nan, 5], True, nan, [1, 0]),
        ([inf, nan], True, nan, [0, 1]),
        ([nan, nan], True, nan, [1, 0]),
        ([-inf, -inf], True, -inf, [1, 0]),
    ],
)
def test_nans_infinities_and_ties(values, propagate, expected, gradient, device):
    input, options = row(values, device).unsqueeze(1), {"propagate_nans": propagate}
    for window in [1, 2], [300, 300]:  # with and without taps
        args = window, window, "SAME"
        out = tfops.max_pool(input.requires_grad_(), *args, **options)
        assert_equal(out.flatten(), [expected])
        ones = torch.ones_like(out)
        assert_equal(torch.autograd.grad(out, input, ones)[0].flatten(), gradient)
        assert_equal(tfops.max_pool_grad(input, out, ones, *args, **options).flatten(), gradient)
        ramp = row([10, 20], device).unsqueeze(1)
        taken = tfops.max_pool_grad_grad(input, out, ramp, *args, **options)
        assert taken.item() == 10 * gradient[0] + 20 * gradient[1]
        same, index = tfops.max_pool_with_argmax(input, *args, **options)
        assert_equal(same, out)
        assert index.item() == gradient[1]


@pytest.mark.parametrize("channels", [1, 32])
@pytest.mark.parametrize("function", [tfops.max_pool, tfops.avg_pool])
def test_an_infinite_gradient_stays_in_its_window(function, channels, device):
    input = row([1, 2, 9, 3, 4, 5, 6], device).repeat(1, 1, channels).requires_grad_()
    out = function(input, 3, 2, "VALID")
    (grad,) = torch.autograd.grad(out, input, row([inf, 3, 3], device).expand_as(out))
    is_max = function is tfops.max_pool
    assert_close(
        grad[..., -1:],
        row([0, 0, inf, 0, 0, 0, 3] if is_max else [inf, inf, inf, 1, 2, 1, 1], device),
    )


def test_half_types_round_once(device):
    for dtype in torch.float16, torch.bfloat16:
        threes = torch.full((1, 50, 100, 1), 3, dtype=dtype, device=device)
        assert tfops.avg_pool(threes, [50, 100], 1, "VALID").item() == 3
        peak = torch.zeros(1, 31, 31, 1, dtype=dtype, device=device)
        peak[0, 15, 15] = 1
        out = tfops.max_pool(peak.requires_grad_(), 31, 1, "SAME")
        assert_equal(torch.autograd.grad(out.sum(), peak)[0].max(), 31 * 31)


def test_an_average_of_equal_numbers_is_exact(device):
    for channels in 1, 16:
        ones = torch.ones(1, 60, channels, device=device)
        assert_equal(tfops.avg_pool(ones, 41, 1, "SAME"), ones)


@pytest.mark.parametrize("shape", [(20_000_000,), (20_000_000, 1)])
def test_a_long_average_does_not_stall(shape, device):
    ones = torch.ones(1, *shape, 1, device=device)
    assert tfops.avg_pool(ones, shape, 1, "VALID").item() == 1


@pytest.mark.parametrize("window", [10**6, 2**31, 2**63 - 1])
@pytest.mark.parametrize("stride", [1, 2**63 - 1])
@pytest.mark.parametrize("channels", [1, 16])
def test_a_huge_window_covers_the_input(window, stride, channels, device):
    input = torch.randn(2, 4, 5, 6, channels, device=device, requires_grad=True)
    for function, reduce in (tfops.max_pool, torch.amax), (tfops.avg_pool, torch.mean):
        out = function(input, window, stride, "SAME")
        assert out.shape[1:4] == ((4, 5, 6) if stride == 1 else (1, 1, 1))
        expected = reduce(input, (1, 2, 3), keepdim=True).expand_as(out)
        assert_close(out, expected)
        assert_close(*(torch.autograd.grad(y.mean(), input) for y in (out, expected)))


def test_huge_explicit_padding(device):
    input = row([1, 2, 6], device).requires_grad_()
    window = 2**59
    for function, expected, gradient in [
        (tfops.max_pool, [1, 6, 6], [1, 0, 2]),
        (tfops.avg_pool, [1, 3, 4], [4 / 3, 5 / 6, 5 / 6]),
    ]:
        out = function(input, window, window // 2, [[0, 0], [window - 1] * 2, [0, 0]])
        assert_equal(out.flatten(), expected)
        assert_close(torch.autograd.grad(out.sum(), input)[0], row(gradient, device))


@pytest.mark.parametrize("shape", [(0, 4, 4, 3), (2, 0, 4, 3), (2, 4, 4, 0)])
@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [1, 0], [0, 1], [0, 0]]])
@pytest.mark.parametrize("function", [tfops.max_pool, tfops.avg_pool])
def test_empty_inputs(shape, padding, function, device):
    input = torch.ones(shape, device=device, requires_grad=True)
    out = function(input, 2, 2, padding)
    assert out.shape == (shape[0], shape[1] // 2, 2, shape[3])
    assert torch.autograd.grad(out.sum(), input)[0].shape == shape


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("is_permuted", [False, True])
def test_max_across_channels(data_format, is_permuted, device):
    dim = data_format.index("C")
    input = torch.randn(6, 12, 6, 12, device=device)
    if is_permuted:
        input = input.movedim(dim, 4 - dim).contiguous().movedim(4 - dim, dim)
    window = [3 if index == dim else 1 for index in range(4)]
    out = tfops.max_pool(input.requires_grad_(), window, window, "SAME", data_format)
    expected = input.unflatten(dim, (4, 3)).amax(dim + 1)
    assert_equal(out, expected)
    assert_close(*(torch.autograd.grad(y, input, expected.detach()) for y in (out, expected)))


@pytest.mark.parametrize("channels", [3, 21])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_argmax_indexes_the_unpadded_input(channels, dtype, device):
    input = torch.randn(3, 5, 6, channels, device=device)
    out, within = tfops.max_pool_with_argmax(input, 3, 2, "SAME", output_dtype=dtype)
    _, overall = tfops.max_pool_with_argmax(input, 3, 2, "SAME", "NHWC", dtype, True)
    assert within.dtype == overall.dtype == dtype
    assert_equal(input.flatten(1).gather(1, within.flatten(1).long()), out.flatten(1))
    assert_equal(input.flatten()[overall], out)
    members = torch.vmap(lambda x: tfops.max_pool_with_argmax(x, 3, 2, "SAME", "NHWC", dtype, True))
    assert_equal(members(torch.stack([input, input]))[1][1], overall)


def test_max_pool_grad_ignores_the_values_of_orig_output(device):
    input, wrong, grad = row([1, 7, 4, 2], device), row([0, 2], device), row([10, 20], device)
    found = tfops.max_pool_grad(input, wrong, grad, 2, 2, "VALID", data_format="NWC")
    assert_equal(found.flatten(), [0, 10, 20, 0])


def test_max_pool_grad_grad_looks_for_orig_output(device):
    input, other, grad = row([1, 7, 4, 2], device), row([0, 2], device), row([5, 6, 7, 8], device)
    assert_equal(
        tfops.max_pool_grad_grad(input, other, grad, 2, 2, "VALID", "NWC").flatten(), [0, 8]
    )


def test_max_pool_grad_grad_is_differentiable_in_grad(device):
    input, grad = torch.randn(2, 2, 3, 4, 2, dtype=torch.float64, device=device)
    out = tfops.max_pool(input, 3, 2, "SAME")

    def function(grad):
        return tfops.max_pool_grad_grad(input, out, grad, 3, 2, "SAME")

    assert gradcheck(function, grad.requires_grad_(), check_forward_ad=True)
    assert gradgradcheck(function, grad, check_fwd_over_rev=True)
    assert_close(torch.func.jacfwd(function)(grad), torch.func.jacrev(function)(grad))


class TensorsMade(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tfops":
            assert all(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))
        if not op.is_view:
            self.made.append(op._opname)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last_3d])
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_memory_formats_are_kept_without_a_copy(kind, memory_format, device):
    input = torch.randn(2, 3, 5, 6, 7, device=device).contiguous(memory_format=memory_format)
    function = getattr(tfops, f"{kind}_pool")
    with TensorsMade() as mode:
        expected = function(input, 3, 2, "SAME", "NCDHW")
        out = function(input.requires_grad_(), 3, 2, "SAME", "NCDHW")
        (grad,) = torch.autograd.grad(out, input, expected)
    assert mode.made == (
        ["_pool_max", "_pool_max_with_taps", "_pool_scatter"]
        if kind == "max"
        else ["_pool_average", "_pool_average", "_pool_spread"]
    )
    assert out.is_contiguous(memory_format=memory_format)
    assert grad.is_contiguous(memory_format=memory_format)
    assert_close(out, function(input.contiguous(), 3, 2, "SAME", "NCDHW"))


def test_training_keeps_one_byte_for_each_output(device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        input = torch.randn(2, 8, 8, 3, device=device, requires_grad=True)
        out = tfops.max_pool(input, 3, 2, "SAME")
        tfops.avg_pool(input, 3, 2, "SAME")
    assert [tensor.nbytes for tensor in saved] == [out.numel()]


@pytest.mark.parametrize("window", [2, 300])
def test_the_result_may_be_changed_in_place(window, device):
    input = row([-1, -2, 3, 4], device).requires_grad_()
    tfops.max_pool(input, window, window, "SAME").relu_().sum().backward()
    assert_equal(input.grad.flatten(), [0, 0, 0, 1])


def test_integer_extremes(device):
    for dtype in torch.int8, torch.int64, torch.uint64:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        input = row([high - 1, high, low], device, dtype).unsqueeze(1)
        out, index = tfops.max_pool_with_argmax(input, 2, 2, "SAME")
        assert (out.flatten().tolist(), index.flatten().tolist()) == ([high, low], [1, 2])
