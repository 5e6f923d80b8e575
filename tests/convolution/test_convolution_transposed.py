"""A transposed convolution is the gradient of the convolution's definition."""

import random

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.convolution.reference import convolve, same_pads


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_random_geometries_match_the_definition(dims, dtype, device):
    device = device if dtype.is_floating_point else "cpu"
    function, draw = getattr(tfops, f"conv{dims}d_transpose"), random.Random(f"{dims} {dtype}")

    def small_integers(*shape):
        return torch.randint(-1, 2, shape, dtype=torch.float64, device=device).requires_grad_()

    for _ in range(24):
        windows, strides, dilations = (
            draw.choices(values, k=dims) for values in ([1, 2, 3], [1, 2, 3, 4], [1, 1, 1, 2])
        )
        sizes, padding = draw.choices(range(5, 9), k=dims), draw.choice(["SAME", "VALID", None])
        if padding == "SAME":
            sizes = draw.choices(range(1, 9), k=dims)
            pads = same_pads(sizes, windows, strides, dilations)
        else:
            pads = [[0, 0] if padding else draw.choices(range(4), k=2) for _ in range(dims)]
        batch, groups, inputs, outputs = draw.choices([1, 1, 2, 3], k=4)
        source = small_integers(batch, *sizes, groups * outputs)
        filters = small_integers(*windows, outputs, groups * inputs)
        forward = convolve(source, filters, strides, pads, dilations)
        x = small_integers(*forward.shape)
        (expected,) = torch.autograd.grad(forward, source, x, create_graph=True)

        if draw.random() < 0.5:
            options = source.shape, strides, padding or [[0, 0], *pads, [0, 0]], None, dilations
            found = function(x.to(dtype), filters.to(dtype), *options)
        else:
            options = strides, padding or [[0, 0], [0, 0], *pads], "channels_first", dilations
            operands = x.to(dtype).movedim(-1, 1), filters.to(dtype), source.movedim(-1, 1).shape
            found = function(*operands, *options).movedim(1, -1)
        assert_close(found, expected.to(dtype), rtol=0, atol=0)
        if dtype.is_floating_point:
            assert_close(
                torch.autograd.grad(found, (x, filters), source.to(dtype)),
                torch.autograd.grad(expected, (x, filters), source),
            )


@pytest.mark.parametrize(
    ("shape", "output_shape", "padding"),
    [
        ([0, 2, 1], [0, 4, 1], "SAME"),
        ([1, 0, 1], [1, 0, 1], "SAME"),
        ([1, 0, 1], [1, 2, 1], "VALID"),
    ],
)
def test_an_empty_input_gives_zeros(shape, output_shape, padding):
    found = tfops.conv1d_transpose(torch.ones(shape), torch.ones(3, 1, 1), output_shape, 2, padding)
    assert_close(found, torch.zeros(output_shape))


@pytest.mark.parametrize(
    ("output_shape", "filter_shape", "message"),
    [
        ([2, 9, 5], [3, 5, 3], "9 gives 5, but the input has 4"),
        ([3, 8, 5], [3, 5, 3], "rank and batch"),
        ([8, 5], [3, 5, 3], "rank and batch"),
        ([2, 8, 10], [3, 5, 3], "the 5 out_channels"),
        ([2, 8, 5], [3, 3, 5], "3 channels last"),
    ],
)
def test_errors_name_the_cause(output_shape, filter_shape, message):
    with pytest.raises(ValueError, match=message):
        tfops.conv1d_transpose(torch.ones(2, 4, 3), torch.ones(filter_shape), output_shape, 2)
