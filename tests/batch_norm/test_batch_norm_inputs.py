"""Inputs in the forms that people have them, and bad ones."""

import itertools

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.batch_norm.reference import leaves, normalized, parameters, trained

GLOBAL = tfops.batch_norm_with_global_normalization
GLOBAL_GRAD = tfops.batch_norm_with_global_normalization_grad

VIEWS = {
    "contiguous": lambda x: x,
    "channels first in memory": lambda x: x.movedim(-1, 1).contiguous().movedim(1, -1),
    "channels outermost": lambda x: x.movedim(-1, 0).contiguous().movedim(0, -1),
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "with gaps": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "offset": lambda x: torch.cat([x[:1], x])[1:],
    "expanded": lambda x: x[:1, :, :1].expand_as(x),
    "overlapping": lambda x: x.as_strided(x.shape, (1, 1, 2, 3)),
}


@pytest.mark.kernel
@pytest.mark.parametrize("grad_view", ["contiguous", "channels first in memory", "expanded"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, grad_view, device):
    x, grad = torch.randn(2, 2, 3, 4, 5, dtype=torch.float64, device=device)
    scale, offset = torch.randn(5, 2, dtype=torch.float64, device=device).T
    inputs, grad = leaves(VIEWS[view](x), scale, offset), VIEWS[grad_view](grad)
    y, expected = tfops.fused_batch_norm(*inputs)[0], trained(*inputs, 0.001)[0]
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, inputs, grad))
    with FakeTensorMode() as mode:
        fake = tfops.fused_batch_norm(*map(mode.from_tensor, inputs))[0]
    assert y.stride() == fake.stride() == torch.empty_like(inputs[0]).stride()


@pytest.mark.kernel
def test_moments_over_every_set_of_axes_in_every_order_of_memory(device):
    x = torch.randn(2, 3, 2, 4, 3, dtype=torch.float64, device=device)
    for order in (0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (0, 4, 1, 2, 3), (2, 0, 1, 4, 3):
        for count in range(1, 6):
            for axes in itertools.combinations(range(5), count):
                expected = torch.var_mean(x.permute(order), axes, correction=0)[::-1]
                assert_close(tfops.moments(x.permute(order), axes), expected)
    assert_close(tfops.moments(x, []), (x, torch.zeros_like(x)))
    assert_close(tfops.moments(x.flatten()[0], None), (x.flatten()[0], x.new_zeros(())))


@pytest.mark.parametrize(
    "axes", [1, -1, (1,), range(1, 2), np.int32(1), np.array([1]), torch.tensor(1)]
)
def test_spellings_of_axes(axes):
    assert_close(tfops.moments([[1.0, 5.0]], axes), (torch.tensor([3.0]), torch.tensor([4.0])))


def test_lists_and_numpy_values_keep_their_precision():
    x = torch.randn(2, 2, 3, 3, dtype=torch.float64)
    scale, offset, mean, variance = parameters(2, torch.float64)
    expected = tfops.fused_batch_norm(x, scale, offset, mean, variance, 0.5, "NCHW", True, 0.25)
    found = tfops.fused_batch_norm(
        *(x.numpy(), scale.tolist(), tuple(offset.tolist()), mean.numpy(), variance.numpy()),
        *(np.float32(0.5), "nchw", np.True_, torch.tensor(0.25)),
    )
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(tfops.batch_normalization(x, 0.1, 4, None, None, 0), (x - 0.1) / 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_half_parameters", [False, True])
def test_half_types_round_once(dtype, has_half_parameters, device):
    x = (torch.randn(4, 9, 9, 3, device=device) + 30).to(dtype)
    narrow = parameters(3, dtype if has_half_parameters else torch.float32, device)
    wide = [tensor.float() for tensor in narrow]
    for options in {}, {"is_training": False}, {"exponential_avg_factor": 0.5}:
        y, *statistics = tfops.fused_batch_norm(x.float(), *wide, **options)
        expected = y.to(dtype), *(tensor.to(narrow[0].dtype) for tensor in statistics)
        assert_close(tfops.fused_batch_norm(x, *narrow, **options), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 4), (3, 1), (3, 1), (3, 1), (3, 1)],
        [(2, 5, 3, 4), (2, 1, 3, 1), (2, 1, 3, 1), (3, 4), (3, 4)],
        [(2, 3, 4), (2, 3, 1), (2, 3, 1), (4,), (4,)],
        [(2, 3), (2, 3), (), (1,), (1, 1, 1)],
        [(), (), (), (), ()],
        [(3,), (2, 1), (4, 1, 1), (3,), ()],
        [(0, 3), (3,), (1,), (3,), (0, 1)],
    ],
    ids=["per channel", "group", "layer", "mixed", "scalars", "larger than x", "empty"],
)
def test_broadcasting(shapes, device):
    inputs = leaves(*(torch.rand(shape, dtype=torch.float64, device=device) for shape in shapes))
    x, mean, variance, offset, scale = inputs
    y = tfops.batch_normalization(*inputs, 0.1)
    expected, grad = normalized(x, mean, variance, scale, offset, 0.1), torch.randn_like(y)
    assert_close(y, expected)
    assert_close(torch.autograd.grad(y, inputs, grad), torch.autograd.grad(expected, inputs, grad))


X, V = torch.ones(2, 2, 2, 3), torch.ones(3)
GOOD = {
    tfops.fused_batch_norm: {"x": X, "scale": V, "offset": V, "mean": V, "variance": V},
    tfops.batch_normalization: {"x": X, "mean": V, "variance": V, "offset": V, "scale": V},
    GLOBAL: {"input": X, "mean": V, "variance": V, "beta": V, "gamma": V},
    GLOBAL_GRAD: {"t": X, "m": V, "v": V, "gamma": V, "backprop": X},
    tfops.moments: {"x": X, "axes": [0]},
}


def call(function, **changes):
    options = {}
    if function in (GLOBAL, GLOBAL_GRAD, tfops.batch_normalization):
        options["variance_epsilon"] = 0.1
    if function in (GLOBAL, GLOBAL_GRAD):
        options["scale_after_normalization"] = True
    return function(**GOOD[function] | options | changes)


@pytest.mark.parametrize("function", list(GOOD)[:4])
def test_each_bad_tensor_is_named(function):
    call(function)
    for position, (name, good) in enumerate(GOOD[function].items()):
        bad = {"torch.int64": good.long(), "sparse": good.to_sparse(), "'text'": "text"}
        if position > 0:
            bad |= {r"\[4\]": torch.ones(4), r"\[3, 3\]": torch.ones(3, 3), "meta": good.to("meta")}
        for shown, value in bad.items():
            message = f"{function.__name__}: {name} must .* got .*{shown}"
            with pytest.raises((ValueError, TypeError), match=message):
                call(function, **{name: value})


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (
            tfops.fused_batch_norm,
            {"x": X[0]},
            ValueError,
            r"x must be 4-D or 5-D, got shape \[2, 2, 3",
        ),
        (tfops.fused_batch_norm, {"scale": V[:1]}, ValueError, r"scale must have shape \[3\]"),
        (tfops.fused_batch_norm, {"scale": None}, TypeError, "scale must be a tensor"),
        (tfops.fused_batch_norm, {"data_format": "NCHW"}, ValueError, r"scale .* \[2\], .* axis 1"),
        (tfops.fused_batch_norm, {"data_format": "HWCN"}, ValueError, "data_format .* got 'HWCN'"),
        (tfops.fused_batch_norm, {"data_format": None}, TypeError, "data_format .* got None"),
        (tfops.fused_batch_norm, {"is_training": "no"}, TypeError, "is_training .* got 'no'"),
        (tfops.fused_batch_norm, {"epsilon": V}, TypeError, "epsilon must be a real constant"),
        (
            tfops.fused_batch_norm,
            {"mean": None, "is_training": False},
            ValueError,
            "mean is needed",
        ),
        (
            tfops.fused_batch_norm,
            {"variance": None, "exponential_avg_factor": 0.5},
            ValueError,
            "variance is needed",
        ),
        (GLOBAL, {"gamma": None}, ValueError, "gamma is needed"),
        (GLOBAL, {"input": V[0]}, ValueError, "input must have an axis of channels"),
        (GLOBAL_GRAD, {"backprop": X.double()}, ValueError, "backprop .* got torch.float64"),
        (tfops.moments, {"axes": [4]}, ValueError, r"axes must be distinct .* got \[4\]"),
        (tfops.moments, {"axes": [0, -4]}, ValueError, r"axes must be distinct .* got \[0, -4\]"),
        (tfops.moments, {"axes": [0.5]}, TypeError, "axes must be an integer, got 0.5"),
        (tfops.moments, {"x": X.cfloat()}, ValueError, "x must .* got torch.complex64"),
    ],
)
def test_other_bad_arguments(function, changes, error, message):
    with pytest.raises(error, match=f"{function.__name__}: {message}"):
        call(function, **changes)


def test_an_input_too_large_to_copy_is_refused():
    with pytest.raises(RuntimeError, match=r"out of memory for x of shape \[35184372088832, 3\]"):
        tfops.moments(V.expand(2**45, 3), 0)
