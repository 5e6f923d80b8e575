"""Every ordinary form of an argument gives the clean form's result, and a bad one is named."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import torch_tfops as tfops

X = torch.arange(360.0).sin().reshape(2, 5, 6, 6)
Y = torch.ones(2, 3, 3, 6)
PAIRS = [[0, 0], [1, 1], [0, 1], [0, 0]]  # which is SAME for a window of 3 and a stride of 2
each_kind = pytest.mark.parametrize("function", [tfops.max_pool, tfops.avg_pool])


@each_kind
def test_spellings(function):
    expected = function(X, [1, 3, 3, 1], [1, 2, 2, 1], "SAME")
    for ksize in 3, [3], (3, 3), np.int32(3), np.array([3, 3]), torch.tensor(3), torch.Size([3, 3]):
        assert_close(function(X, ksize, torch.tensor([2, 2]), "same", "nhwc"), expected)
    for padding in PAIRS, tuple(map(tuple, PAIRS)), np.array(PAIRS), torch.tensor(PAIRS):
        assert_close(function(X, 3, 2, padding, "channels_last"), expected)
    for input in X.numpy(), X.tolist(), X.mT.contiguous().mT, X.repeat(1, 2, 1, 2)[:, 5:, :, 6:]:
        assert_close(function(input, 3, 2, "SAME"), expected)
    first = function(X.permute(0, 3, 1, 2), [1, 1, 3, 3], [1, 1, 2, 2], "SAME", "NCHW")
    assert_close(first.permute(0, 2, 3, 1), expected)
    assert_close(function(X, None, None, "VALID"), X)
    assert_close(function(torch._neg_view(-X), 3, 2, "SAME"), expected)
    op = getattr(torch.ops.tfops, function.__name__)
    assert_close(op(X, [3], [2], "SAME"), expected)
    assert_close(op(X, [3], [2], "EXPLICIT", explicit_paddings=np.ravel(PAIRS).tolist()), expected)
    assert_close(tfops.pool(X, 3, function.__name__[:3], 2, PAIRS), expected)


def test_spellings_of_the_gradients():
    leaf = X.clone().requires_grad_()
    (expected,) = torch.autograd.grad(tfops.max_pool(leaf, 3, 2, "SAME"), leaf, Y)
    assert_close(tfops.max_pool_grad(X, Y.numpy(), Y.tolist(), 3, 2, PAIRS), expected)
    assert_close(tfops.max_pool_grad(X, Y, Y, 3, 2, "EXPLICIT", np.ravel(PAIRS)), expected)
    (expected,) = torch.autograd.grad(tfops.avg_pool(leaf, 3, 2, "SAME"), leaf, Y)
    for shape in X.shape, list(X.shape), np.array(X.shape), torch.tensor(X.shape):
        assert_close(tfops.avg_pool_grad(shape, Y, 3, 2, PAIRS), expected)
    first = tfops.avg_pool_grad([2, 6, 5, 6], Y.permute(0, 3, 1, 2), 3, 2, "SAME", "NCHW")
    assert_close(first.permute(0, 2, 3, 1), expected)


@each_kind
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": X[0, 0]}, ValueError, r"input must have 3, 4 or 5 dim.* \[6, 6\]"),
        ({"input": X.bool()}, ValueError, "input must be .*, got torch.bool"),
        ({"input": X.cfloat()}, ValueError, "input must be .*, got torch.complex64"),
        ({"input": X.to_sparse()}, ValueError, "input must be dense"),
        ({"input": "image"}, TypeError, "input must be a tensor"),
        ({"ksize": 0}, ValueError, r"ksize must be positive, got \[0\]"),
        ({"ksize": []}, ValueError, "ksize must have 1, 2 or 4 numbers"),
        ({"ksize": [2, 2, 2]}, ValueError, r"ksize must have 1, 2 or 4 numbers, got \[2, 2, 2\]"),
        ({"ksize": [2, 2, 2, 1]}, ValueError, "ksize must be 1 for the batch"),
        ({"ksize": [1, 2, 2, 2]}, ValueError, "ksize.* strides"),
        ({"ksize": 2.0}, TypeError, "ksize must be an integer, got 2.0"),
        ({"ksize": True}, TypeError, "ksize must be an integer"),
        ({"ksize": 2**64}, ValueError, "ksize must fit in 64 bits"),
        ({"ksize": [5, 7]}, ValueError, "ksize must fit .* spans 7, but the input has 6"),
        ({"ksize": 2**62, "padding": [[0, 0], *[[2**61] * 2] * 2, [0, 0]]}, ValueError, "ksize"),
        ({"strides": [1, -2]}, ValueError, r"strides must be positive, got \[1, -2\]"),
        ({"strides": [1, 1, 1, 2]}, ValueError, "ksize.* strides"),
        ({"padding": "FULL"}, ValueError, "padding must be .* got 'FULL'"),
        ({"padding": 1}, ValueError, "padding must be .* got 1"),
        ({"padding": None}, ValueError, "padding must be .* got None"),
        ({"padding": [1, 1]}, ValueError, r"padding must be .* got \[1, 1\]"),
        ({"padding": "EXPLICIT"}, ValueError, "explicit padding must have a pair"),
        (
            {"padding": PAIRS[1:3]},
            ValueError,
            "explicit padding must have a pair for each of the 4",
        ),
        ({"padding": [[0, 0], [2, 0], [0, 0], [0, 0]]}, ValueError, "padding .* less than ksize"),
        ({"padding": [[0, 0], [0, -1], [0, 0], [0, 0]]}, ValueError, "padding must be at least 0"),
        ({"padding": [[0, 1], [0, 0], [0, 0], [0, 0]]}, ValueError, "padding .* less than ksize"),
        ({"data_format": "NWC"}, ValueError, "data_format must be 'NHWC' or 'NCHW' .* got 'NWC'"),
        ({"data_format": 1}, TypeError, "data_format must be a string"),
    ],
)
def test_bad_arguments(function, change, error, message):
    with pytest.raises(error, match=f"{function.__name__}: .*{message}"):
        function(**{"input": X, "ksize": 2, "strides": 1, "padding": "VALID", **change})


WINDOW = 3, 2, "SAME"
HUGE = torch.empty(2, 2**15, 2**15, 2, device="meta")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("max_pool1d", (X, *WINDOW), "input must have 3 dimensions"),
        ("avg_pool3d", (X, *WINDOW), "input must have 5 dimensions"),
        ("avg_pool", (X.int(), *WINDOW), "input must be .*, got torch.int32"),
        ("avg_pool", (X, [1, 1, 1, 2], [1, 1, 1, 2], "SAME"), "ksize.* 1 for the channels"),
        ("max_pool", (X, [1, 1, 1, 4], [1, 1, 1, 4], "SAME"), "ksize must divide the 6 channels"),
        ("pool", (X, [2, 2], "MIN"), "pooling_type must be 'MAX' or 'AVG', got 'MIN'"),
        ("pool", (X, [2, 0], "MAX"), "window_shape must be positive"),
        ("pool", (X, [2, 2], "MAX", [3, 1]), "strides must not exceed window_shape"),
        ("pool", (X, [2, 2], "MAX", 1, "SAME", None, 2), "dilations above 1 need"),
        ("pool", (X, [2, 2], "MAX", 2, "VALID", None, 2), "dilations above 1 need"),
        ("pool", (X, [2, 2], "MAX", 1, "VALID", None, 0), "dilations must be positive"),
        ("pool", (X, [2, 2], "AVG", 1, "VALID", None, 5), "window_shape .* spans 6, but .* has 5"),
        ("max_pool_with_argmax", (X, *WINDOW, "NCHW"), "data_format must be 'NHWC'"),
        ("max_pool_with_argmax", (X, *WINDOW, "NHWC", torch.int16), "output_dtype must be"),
        ("max_pool_with_argmax", (HUGE, *WINDOW, "NHWC", torch.int32, True), "output_dtype"),
        ("max_pool_grad", (X, Y, X, *WINDOW), r"grad must have shape \[2, 3, 3, 6\], got \[2, 5"),
        ("max_pool_grad", (X, X, Y, *WINDOW), "orig_output must have shape"),
        ("max_pool_grad", (X, Y, Y.double(), *WINDOW), "grad must have orig_input's dtype"),
        ("max_pool_grad", (X, Y, Y.to("meta"), *WINDOW), "grad must have orig_input's device"),
        ("max_pool_grad", (X.int(), Y.int(), Y.int(), *WINDOW), "orig_input must be floats"),
        ("max_pool_grad", (X, Y, Y, *WINDOW, [0] * 8), "explicit_paddings needs"),
        ("max_pool_grad", (X, Y, Y, 3, 2, PAIRS, [0] * 8), "explicit_paddings needs"),
        ("max_pool_grad_grad", (X, Y, Y, *WINDOW), r"grad must have shape \[2, 5, 6, 6\]"),
        ("avg_pool_grad", (X.shape, X, *WINDOW), r"grad must have shape \[2, 3, 3, 6\]"),
        ("avg_pool_grad", ([5, 6], Y, *WINDOW), r"orig_input_shape must .* got \[5, 6\]"),
        ("avg_pool_grad", ([2, -5, 6, 6], Y, *WINDOW), "orig_input_shape must"),
    ],
)
def test_bad_calls(name, args, message):
    with pytest.raises(ValueError, match=f"{name}: {message}"):
        getattr(tfops, name)(*args)


def test_a_flag_must_be_a_flag():
    with pytest.raises(TypeError, match="max_pool: propagate_nans must be True or False, got 'no'"):
        tfops.max_pool(X, *WINDOW, propagate_nans="no")


def test_an_output_too_large_to_allocate():
    with pytest.raises(RuntimeError, match="avg_pool_grad: out of memory"):
        tfops.avg_pool_grad([1, 2**60, 1], torch.ones(1, 1, 1), 1, 2**60, "SAME", "NWC")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_layers(kind, rank):
    layer = getattr(tfops.nn, f"{kind}Pool{rank}d")
    function = getattr(tfops, f"{kind.lower()}_pool")
    input = torch.randn(2, *[5] * rank, 4)
    assert_close(layer()(input), function(input, 2, 2, "VALID"))
    assert_close(
        layer(3, 1, "same", "channels_first")(input),
        function(input, 3, 1, "SAME", "channels_first"),
    )
    assert repr(layer(3)).startswith(f"{kind}Pool{rank}d(pool_size=3, strides=3, padding='VALID'")
    if kind == "Max":
        assert layer(propagate_nans=True)(input * torch.nan).isnan().all()


def test_a_compiled_model_takes_any_image_size():
    model = torch.nn.Sequential(
        tfops.nn.MaxPool2d(3, 2, "SAME", "NCHW"),
        tfops.nn.AvgPool2d(2, 1, [[0, 0], [0, 0], [1, 0], [0, 1]], "NCHW"),
        tfops.nn.MaxPool2d(2, 2, "VALID", "NCHW"),
    )
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for size in (21, 16), (8, 8), (9, 30), (31, 7):
        input = torch.randn(5, 4, *size).contiguous(memory_format=torch.channels_last)
        outs = compiled(input.requires_grad_()), model(input)
        assert_close(*outs, check_stride=True)
        assert_close(*(torch.autograd.grad(out.square().sum(), input) for out in outs))
    assert backend.frame_count == 1
