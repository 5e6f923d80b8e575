"""The `bias` keyword, and the usual call that skips the checks. The sweep covers geometries."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.convolution.reference import convolve


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("stride", [1, 3])
def test_every_element_gets_the_bias(stride, dtype):
    x, filters = torch.ones(1, 2, 1, dtype=dtype), torch.ones(1, 2, 1, dtype=dtype)
    out = tfops.conv1d_transpose(x, filters, [1, 2 * stride, 2], stride, bias=[10, 20])
    assert out[0].tolist() == ([[11, 21]] + [[10, 20]] * (stride - 1)) * 2
    out = tfops.conv1d(x[:, :0], filters.mT, stride, [[0, 0], [1, 0], [0, 0]], bias=[10, 20])
    assert (out.tolist(), out.dtype) == ([[[10, 20]]], dtype)


@pytest.mark.parametrize("size", [1, 16, 17])
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("channels", [(1, 4), (4, 1), (3, 5)], ids=str)
def test_arranged_filters(size, window, channels):
    x = torch.randn(1, size, size, channels[0], dtype=torch.float64)
    filters = tfops.arrange_filters(x.new_empty(window, window, *channels).normal_())
    args = [t.requires_grad_() for t in (x, filters, x.new_empty(channels[1]).normal_())]
    expected = convolve(x, filters, [1, 1], [[window // 2] * 2] * 2, [1, 1]) + args[2]
    found = tfops.conv2d(x, filters, 1, "SAME", bias=args[2])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out, args, expected.detach()) for out in (found, expected)))


def test_filters_may_be_an_array():
    filters = torch.randn(2, 2, 3, 4)
    assert_close(tfops.arrange_filters(filters.numpy()), filters)


def test_the_bias_alone_may_be_transformed():
    def function(bias):
        return tfops.conv2d(torch.ones(1, 3, 3, 1), torch.ones(2, 2, 1, 2), 1, "VALID", bias=bias)

    biases = torch.randn(3, 2)
    assert_close(torch.vmap(function)(biases)[:, 0, 1, 1], biases + 4)
    assert_close(torch.func.jacfwd(function)(biases[0])[0, 1, 1], torch.eye(2))
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(function(torch.ones(2)), torch.full((1, 2, 2, 2), 5.0).bfloat16())


@pytest.mark.parametrize("bias", [torch.ones(1), torch.ones(1, 2), torch.ones(2).double()], ids=str)
def test_a_wrong_bias_is_named(bias):
    with pytest.raises(ValueError, match=r"conv2d: bias must be torch.float32 of shape \[2\]"):
        tfops.conv2d(torch.ones(1, 3, 3, 1), torch.ones(2, 2, 1, 2), 1, "VALID", bias=bias)


@pytest.mark.parametrize("strides", [True, 1.0, (1.0, 1)], ids=str)
def test_a_remembered_call_admits_no_other_type(strides):
    x = torch.ones(1, 1, 1, 1)
    tfops.conv2d(x, x, 1, "VALID"), tfops.conv2d(x, x, (1, 1), "VALID")
    with pytest.raises(TypeError, match="conv2d: strides"):
        tfops.conv2d(x, x, strides, "VALID")
