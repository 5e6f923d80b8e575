"""The image functions under torch's compilers and transforms, and on unusual inputs."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops.image import extract_patches, resize


def doubled(x):
    return [2 * x.shape[1], 2 * x.shape[2] + 1]


CALLS = {
    "nearest": lambda x: resize(x, doubled(x), "nearest"),
    "bilinear": lambda x: resize(x, doubled(x)),
    "bicubic": lambda x: resize(x, [5, 9], "bicubic", half_pixel_centers=False),
    "area": lambda x: resize(x, [5, 9], "area"),
    "lanczos": lambda x: resize(x, [5, 9], "lanczos3", antialias=True),
    "patches": lambda x: extract_patches(x, [3, 2], [2, 1], [1, 2], "SAME"),
    "blocks": lambda x: tfops.space_to_depth(tfops.depth_to_space(x, 2).cumsum(1), 2),
    "normalization": lambda x: tfops.local_response_normalization(x, 1, beta=0.75),
}


@pytest.fixture(params=CALLS)
def function(request):
    torch.compiler.reset()
    return CALLS[request.param]


def with_gradient(function, x):
    out = function(x.requires_grad_())
    return out, *torch.autograd.grad(out.sin().sum(), x)


def test_vmap_of_grad(function, device):
    x = torch.randn(3, 2, 6, 7, 4, device=device)
    found = vmap(grad(lambda x: function(x).sin().sum()))(x)
    assert_close(found, torch.stack([with_gradient(function, member)[1] for member in x]))


def test_forward_mode_is_the_transpose_of_backward(function):
    x, tangent = torch.randn(2, 2, 6, 7, 4)
    out, gradient = with_gradient(function, x.clone())
    forward = (jvp(function, (x,), (tangent,))[1] * out.cos()).sum()
    assert_close(forward, (gradient * tangent).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "backend", ["eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_one_graph_serves_many_sizes(function, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for shape in (3, 10, 13, 4), (2, 11, 22, 4), (5, 16, 12, 4):
        x = torch.randn(shape)
        assert_close(with_gradient(compiled, x), with_gradient(function, x))
    assert counter.frame_count == 1


def test_export_with_dynamic_sizes(function):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    sizes = dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Model(), (torch.randn(2, 6, 7, 4),), dynamic_shapes=[sizes])
    x = torch.randn(3, 21, 4, 4)
    assert_close(program.module()(x), function(x))


def test_inputs_in_other_forms(function):
    x = torch.randn(2, 6, 7, 4)
    expected = function(x)
    assert_close(function(x.movedim(3, 0).contiguous().movedim(0, 3)), expected)
    assert_close(function(x.numpy()), expected)
    assert function(x[:0]).shape == expected[:0].shape
    assert function(x.to("meta")).shape == expected.shape
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(function(x), expected)


def test_sizes_and_methods_in_other_forms():
    x = torch.arange(4.0).view(1, 2, 2, 1)
    for size in (1, 1), np.array([1, 1]), torch.tensor([1, 1]):
        assert resize(x, size, "Area").item() == 1.5


def test_a_compiled_resize_keeps_the_aspect_ratio():
    compiled = torch.compile(resize, backend="eager", fullgraph=True, dynamic=True)
    assert compiled(torch.randn(10, 20, 3), [8, 8], "area", True).shape == (4, 8, 3)


def test_area_keeps_infinities_and_a_single_row():
    x = torch.tensor([1.0, torch.inf, 2.0, 4.0]).view(1, 4, 1)
    assert resize(x, [1, 2], "area").flatten().tolist() == [torch.inf, 3]
    assert resize(x[:, :1], [2, 2], "area", align_corners=True).flatten().tolist() == [1] * 4


def test_masks_are_moved_as_numbers_are():
    mask = torch.rand(2, 6, 7, 4) < 0.5
    for function in CALLS["nearest"], CALLS["patches"]:
        assert_close(function(mask), function(mask.float()).bool())


def test_a_result_is_never_a_view_of_the_input():
    x = torch.ones(1, 1, 1, 4)
    for out in tfops.depth_to_space(x, 2), resize(x, [1, 1]), extract_patches(x, 1, 1, 1, "VALID"):
        out.zero_()
    assert x.all()


X = torch.zeros(1, 4, 6, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: resize(X, [2, 2], "cubic"), "method must be one of"),
        (lambda: resize(X, 2), "size must be a height and a width"),
        (lambda: resize(X, [0, 2]), "size must be a height and a width"),
        (lambda: resize(X[0, 0], [2, 2]), "3 or 4 dimensions"),
        (lambda: resize(X[:, :0], [2, 2]), "must have a height"),
        (lambda: resize(X[:, :1], [2, 2], "area", True), "are empty"),
        (lambda: resize(X.bool(), [2, 2]), "floats or integers"),
        (lambda: resize(X, [2, 2], align_corners=True, half_pixel_centers=True), "both"),
        (lambda: resize(X, [2, 2], "gaussian", align_corners=True), "TensorFlow 1"),
        (lambda: extract_patches(X, 5, 1, 1, "VALID"), "spans 5, but they have 4"),
        (lambda: extract_patches(X, [1, 2, 2, 3], 1, 1, "SAME"), "1 for the channels"),
        (lambda: extract_patches(X, 2, 1, 1, "FULL"), "padding must be"),
        (lambda: tfops.depth_to_space(X, 2), "divide the 3 channels"),
        (lambda: tfops.space_to_depth(X, 3), "divide the height, 4"),
        (lambda: tfops.space_to_depth(X, 1), "at least 2"),
        (lambda: tfops.local_response_normalization(X, -1), "at least 0"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("method", ["bicubic", "nearest", "lanczos3"])
def test_enlarging_takes_less_than_three_times_the_result(method):
    images = torch.rand(2, 64, 64, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        out = tfops.image.resize(images, [256, 256], method)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert out.nbytes <= allocated < 3 * out.nbytes
