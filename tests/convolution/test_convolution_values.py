"""Values, gradients and copies of the convolutions, for inputs in every form."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops
from tests.helpers.convolution.reference import convolve, same_pads

CONVS = {1: tfops.conv1d, 2: tfops.conv2d, 3: tfops.conv3d}
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]


def small_integers(*shape, device):
    """Their sums are exact in every dtype."""
    return torch.randint(-1, 2, shape, dtype=torch.float64, device=device).requires_grad_()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dims", CONVS)
def test_random_geometries_match_the_definition(dims, dtype, device):
    device = device if dtype.is_floating_point else "cpu"
    draw = random.Random(f"{dims} {dtype}")
    for _ in range(16):
        windows, strides, dilations = (
            draw.choices(values, k=dims) for values in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 1, 2])
        )
        sizes, padding = draw.choices(range(5, 9), k=dims), draw.choice(["SAME", "VALID", None])
        if padding == "SAME":
            sizes = draw.choices(range(1, 9), k=dims)
            pads = same_pads(sizes, windows, strides, dilations)
        else:
            pads = [[0, 0] if padding else draw.choices(range(4), k=2) for _ in range(dims)]
        groups, inputs, outputs = draw.choices([1, 1, 2, 3], k=3)
        x = small_integers(2, *sizes, groups * inputs, device=device)
        filters = small_integers(*windows, inputs, groups * outputs, device=device)
        expected = convolve(x, filters, strides, pads, dilations)

        ours, call = x.to(dtype), (filters.to(dtype), strides)
        if draw.random() < 0.5:
            padding = padding or [[0, 0], *pads, [0, 0]]
            found = CONVS[dims](ours, *call, padding, dilations=dilations)
        else:
            ours = ours.movedim(-1, 1).contiguous() if draw.random() < 0.5 else ours.movedim(-1, 1)
            padding = padding or [[0, 0], [0, 0], *pads]
            found = CONVS[dims](ours, *call, padding, "channels_first", dilations).movedim(1, -1)
        assert_close(found, expected.to(dtype), rtol=0, atol=0)
        if dtype.is_floating_point:
            upstream = small_integers(*expected.shape, device=device)
            assert_close(
                torch.autograd.grad(found, (x, filters), upstream.to(dtype)),
                torch.autograd.grad(expected, (x, filters), upstream),
            )


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_the_gradient_of_one_output_channel(data_format):
    # Given a mere view of these filters, torch raises "grad_weight must be contiguous".
    x, filters = torch.ones(1, 2, 2, 2).double(), torch.ones(2, 2, 2, 1).double().requires_grad_()
    tfops.conv2d(x, filters, 1, "VALID", data_format).sum().backward()
    assert_close(filters.grad, torch.ones_like(filters))


def test_the_filter_gradient_of_a_transposed_batch_of_one():
    x, filters = torch.arange(8.0).view(2, 1, 4).transpose(0, 1), torch.ones(1, 2, 2)
    tfops.conv1d(x, filters.requires_grad_(), 1, "VALID").sum().backward()
    assert filters.grad.flatten().tolist() == [4, 8, 6, 10]


def with_odd_strides(tensor, stride):
    """Nothing uses the stride of a dimension of size 1, except torch's guess at the layout."""
    tensor = tensor.detach().contiguous()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride if size == 1 else old for size, old in pairs]
    return tensor.as_strided(tensor.shape, strides).requires_grad_()


@pytest.mark.parametrize(
    ("data_format", "dtype"),
    [
        ("channels_last", torch.float64),
        pytest.param("channels_last", torch.float32, marks=pytest.mark.exhaustive),
        pytest.param("channels_first", torch.float64, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
@pytest.mark.parametrize("in_dims", [None, (0, None), (None, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "shape",
    [(1, 3), (1, 2, 3), (2, 1, 3), (2, 3, 1), (1, 1, 1), (1, 2, 2, 3), (2, 2, 1, 3)],
    ids=str,
)
def test_odd_strides_in_dimensions_of_size_one(shape, groups, in_dims, data_format, dtype, device):
    """`shape` leaves out the channels, which lie last in memory. A vmap has one member."""
    dims = len(shape) - 1
    place = -1 if data_format == "channels_last" else 1

    def ours(x, filters):
        return CONVS[dims](x.movedim(-1, place), filters, 1, "VALID", data_format).movedim(
            place, -1
        )

    def defined(x, filters):
        return convolve(x, filters, [1] * dims, [[0, 0]] * dims, [1] * dims)

    def derivatives(function, x, filters, upstream, stride):
        x, filters, upstream = (with_odd_strides(t, stride) for t in (x, filters, upstream))
        out = function(x, filters)
        grads = torch.autograd.grad(out, (x, filters), upstream, create_graph=True)
        return out, grads, torch.autograd.grad(grads, (x, filters, upstream), (x, filters))

    shapes = [(*shape, 2 * groups), (*[min(size, 2) for size in shape[1:]], 2, groups)]
    if in_dims is not None:
        ours, defined = torch.vmap(ours, in_dims), torch.vmap(defined, in_dims)
        shapes = [s if dim is None else (1, *s) for s, dim in zip(shapes, in_dims, strict=True)]
    args = [small_integers(*s, device=device).to(dtype) for s in shapes]
    args.append(small_integers(*defined(*args).shape, device=device).to(dtype))
    expected = derivatives(defined, *args, 1)
    for stride in 0, 1, 2 * groups, 1000:
        assert_close(derivatives(ours, *args, stride), expected)


def test_depthwise_is_a_convolution_of_each_channel():
    x, filter = torch.randn(2, 3, 7, 6), torch.randn(3, 2, 3, 2)
    options = (2, 1), "SAME", "NCHW"
    each = [tfops.conv2d(x[:, [c]], filter[:, :, [c]], *options) for c in range(3)]
    assert_close(tfops.depthwise_conv2d(x, filter, *options), torch.cat(each, 1))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize("batch", [(2, 3), (2, 1, 2), (0, 2), (2, 0)])
def test_extra_batch_dimensions(batch, data_format):
    x, filters = torch.randn(*batch, 4, 4, 4), torch.randn(3, 3, 4, 5)
    expected = tfops.conv2d(x.flatten(0, -4), filters, 2, "SAME", data_format).unflatten(0, batch)
    assert_close(tfops.conv2d(x, filters, 2, "SAME", data_format), expected)


@pytest.mark.parametrize(
    ("shape", "padding", "expected"),
    [
        ((0, 4, 4, 2), "SAME", (0, 2, 2, 5)),
        ((1, 0, 4, 2), "SAME", (1, 0, 2, 5)),
        ((1, 4, 0, 2), "VALID", (1, 1, 0, 5)),
        ((1, 0, 4, 2), [[0, 0], [2, 3], [0, 0], [0, 0]], (1, 2, 1, 5)),
    ],
)
def test_empty_inputs(shape, padding, expected):
    x, filters = torch.ones(shape, requires_grad=True), torch.ones(3, 3, 2, 5, requires_grad=True)
    out = tfops.conv2d(x, filters, 2, padding)
    assert_close(out, torch.zeros(expected))
    out.sum().backward()
    assert_close((x.grad, filters.grad), (torch.zeros(shape), torch.zeros(3, 3, 2, 5)))


class OpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.first_arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.first_arguments[op.overloadpacket.__name__] = args[0]
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("sizes", "window", "stride", "padding"),
    [
        ([8], 3, 1, "SAME"),
        ([8, 8], 3, 1, "SAME"),
        ([9, 7], 3, 2, "SAME"),
        ([8, 8], 2, 2, "SAME"),
        ([8, 8], 1, 1, "SAME"),
        ([8, 8], 3, 2, [[0, 0], [1, 0], [1, 0], [0, 0]]),
        ([5, 5, 5], 3, 2, "VALID"),
    ],
)
def test_even_padding_copies_no_input(sizes, window, stride, padding):
    x, filters = torch.randn(2, *sizes, 4), torch.randn(*[window] * len(sizes), 4, 6)
    with OpCalls() as calls:
        out = CONVS[len(sizes)](x, filters, stride, padding)
    assert calls.first_arguments["convolution"].data_ptr() == x.data_ptr()
    assert out.is_contiguous()


def test_arguments_in_other_forms():
    x, filters = torch.randn(2, 6, 7, 3).double(), torch.randn(3, 2, 3, 4).double()
    expected = tfops.conv2d(x, filters, [2, 1], "SAME", "NHWC", [1, 2])
    for arguments in [
        (x.numpy(), filters.numpy(), np.array([2, 1]), "same", None, (1, 1, np.int32(2), 1)),
        (x, filters.tolist(), (1, 2, 1, 1), "Same", "channels_last", torch.tensor([1, 2])),
        (x.tolist(), filters, [2, 1], np.array([[0, 0], [0, 1], [1, 1], [0, 0]]), "nhwc", [1, 2]),
        (x.mT.contiguous().mT, filters.mT.contiguous().mT, [2, 1], "SAME", "NHWC", [1, 2]),
    ]:
        assert_close(tfops.conv2d(*arguments), expected, rtol=0, atol=1e-13)
    assert tfops.conv2d(x.float(), filters.numpy(), None, "VALID").dtype == torch.float32
    row = x[:, 0], filters[0], 2, "SAME"
    assert_close(tfops.conv1d(*row, "NHWC"), tfops.conv1d(*row))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(5, 5, 4)}, r"input must have at least 4 dim.*\[5, 5, 4\]"),
        ({"input": torch.ones(1, 5, 5, 4).bool()}, "input must be .*, got torch.bool"),
        ({"input": torch.ones(1, 5, 5, 4).to_sparse()}, "input must be dense"),
        ({"input": torch.ones(1, 5, 5, 6)}, "6 channels must be a positive multiple.*4"),
        ({"input": torch.ones(1, 5, 5, 0)}, "0 channels must be a positive multiple.*4"),
        ({"input": torch.ones(1, 5, 5, 12)}, "multiple of the 3 groups"),
        ({"input": torch.ones(1, 5, 2, 4)}, "dimension 1 it spans 3, but the input has 2"),
        ({"input": "image"}, "input must be a tensor.*'image'"),
        ({"filters": torch.ones(3, 4, 2)}, r"filters must have 4 dim.*\[3, 4, 2\]"),
        ({"filters": torch.ones(3, 3, 4, 0)}, "none of them empty"),
        ({"filters": torch.ones(3, 3, 4, 2).double()}, "torch.float32, got torch.float64"),
        ({"filters": torch.ones(3, 3, 4, 2, device="meta")}, "device, cpu, got meta"),
        ({"input": torch.ones(1, 1, 1, 1).int(), "filters": [[[[0.5]]]]}, "got torch.float32"),
        ({"strides": 0}, r"strides must be positive, got \[0\]"),
        ({"strides": 1.5}, "strides must be an integer, got 1.5"),
        ({"strides": 2**31}, r"strides must be less than 2\*\*31"),
        ({"strides": [1, 1, 1]}, "strides must have 1, 2 or 4 numbers"),
        ({"strides": [2, 1, 1, 1]}, "strides must be 1 for the batch"),
        ({"dilations": [1, 1, 1, 2]}, "dilations must be 1 for the channels"),
        ({"dilations": 3}, "spans 7, but the input has 5"),
        ({"padding": "causal"}, "padding must be.*'causal'"),
        ({"padding": 1}, "padding must be.*got 1"),
        ({"padding": [[1, 1], [1, 1]]}, "a pair for each of the 4 dimensions"),
        ({"padding": [[0, 0], [0, 0], [0, 0], [0, 1]]}, "0 for the batch and the channels"),
        ({"padding": [[0, 0], [-1, 0], [0, 0], [0, 0]]}, "padding must be at least 0"),
        ({"data_format": "NWC"}, "data_format must be 'NHWC' or 'NCHW'.*'NWC'"),
    ],
)
def test_bad_arguments(change, message):
    tensors = {"input": torch.ones(1, 5, 5, 4), "filters": torch.ones(3, 3, 4, 2)}
    with pytest.raises((TypeError, ValueError), match=f"^conv2d: .*{message}"):
        tfops.conv2d(**{**tensors, "strides": 1, "padding": "VALID", **change})


def test_bad_depthwise_arguments():
    x = torch.ones(1, 8, 8, 4)
    with pytest.raises(ValueError, match="depthwise_conv2d: filter must have the input's 4 chan"):
        tfops.depthwise_conv2d(x, torch.ones(3, 3, 2, 2), 1, "SAME")
    with pytest.raises(ValueError, match="depthwise_conv2d: dilations above 1 need strides of 1"):
        tfops.depthwise_conv2d(x, torch.ones(3, 3, 4, 1), 2, "SAME", dilations=2)
