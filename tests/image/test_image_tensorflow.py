"""The image functions beside TensorFlow's."""

import inspect
import random

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops

tf = pytest.importorskip("tensorflow")

from tests.helpers.tensorflow_parity import assert_matches_tensorflow, to_tensorflow, to_torch  # noqa: E402

METHODS = [value for name, value in vars(tf.image.ResizeMethod).items() if name.isupper()]
RAW_OPS = {
    "bilinear": tf.raw_ops.ResizeBilinear,
    "nearest": tf.raw_ops.ResizeNearestNeighbor,
    "bicubic": tf.raw_ops.ResizeBicubic,
    "area": tf.raw_ops.ResizeArea,
}


def resizes(seed, count=12):
    draw = random.Random(seed)
    # In float32, 1 / 41 * 41 is less than 1.
    yield torch.randn(1, 2, 6, 1), [82, 1]
    for _ in range(count):
        shape = draw.choice([1, 2]), draw.randint(2, 20), draw.randint(2, 20), draw.choice([1, 3])
        yield torch.randn(shape) / 4, draw.choices(range(1, 30), k=2)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_resize(method, antialias):
    for images, size in resizes(method):
        assert_matches_tensorflow(
            lambda x, size=size: tfops.image.resize(x, size, method, antialias=antialias),
            lambda x, size=size: tf.image.resize(x, size, method, antialias=antialias),
            [images],
            gradients=method != "area",
        )


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("method", RAW_OPS)
def test_resize_with_the_corners_of_tensorflow_1(method, aligned):
    corners = {"align_corners": aligned, "half_pixel_centers": False}
    for images, size in resizes(method):
        assert_matches_tensorflow(
            lambda x, size=size: tfops.image.resize(x, size, method, **corners),
            lambda x, size=size: RAW_OPS[method](images=x, size=size, align_corners=aligned),
            [images],
            gradients=method != "area",
        )


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[14, 123], [7, 41], [9, 30]], ids=str)
def test_resize_of_feature_maps(size, method, aligned):
    corners = {"align_corners": aligned, "half_pixel_centers": not aligned}
    assert_matches_tensorflow(
        lambda x: tfops.image.resize(x, size, method, **corners),
        lambda x: RAW_OPS[method](images=x, size=size, **corners),
        [torch.randn(2, 7, 41 if method == "nearest" else 5, 32) / 4],
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("method", RAW_OPS)
def test_resize_takes_one_image_of_any_dtype(method, dtype):
    image = torch.randint(4, (5, 7, 3)).to(dtype)
    expected = tf.image.resize(to_tensorflow(image), [8, 3], method)
    assert_close(tfops.image.resize(image, [8, 3], method), to_torch(expected))


def test_resize_keeps_the_aspect_ratio():
    for images, size in resizes(0, 60):
        size = [n + 10 for n in size]
        expected = tf.image.resize(images.numpy(), size, preserve_aspect_ratio=True)
        assert_close(tfops.image.resize(images, size, "bilinear", True), to_torch(expected))


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_spreads_no_further_in_a_resize(method):
    images = torch.randn(1, 23, 9, 1)
    images[0, 11, 4] = torch.nan
    expected = tf.image.resize(images.numpy(), [7, 14], method, antialias=True)
    found = tfops.image.resize(images, [7, 14], method, antialias=True)
    is_number = ~to_torch(expected).isnan()
    assert_close(found[is_number], to_torch(expected)[is_number])
    assert found[0, 3, 6:8].isnan().all()


def test_a_nan_spoils_only_the_outputs_that_read_it():
    images = torch.ones(1, 5, 5, 16)
    images[0, 2, 2] = torch.nan
    expected = to_torch(tf.image.resize(images.numpy(), [15, 15]))
    assert_close(tfops.image.resize(images, [15, 15]), expected, equal_nan=True)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.uint16], ids=str)
def test_extract_patches(dtype, padding):
    draw = random.Random(0)
    for _ in range(8):
        images = torch.rand(2, draw.randint(7, 10), draw.randint(7, 10), 2).mul(3).to(dtype)
        steps = [[1, *draw.choices([1, 2, 3], k=2), 1] for _ in range(3)]
        assert_matches_tensorflow(
            lambda x, steps=steps: tfops.image.extract_patches(x, *steps, padding),
            lambda x, steps=steps: tf.image.extract_patches(x, *steps, padding),
            [images],
        )


@pytest.mark.parametrize("name", ["depth_to_space", "space_to_depth"])
def test_blocks(name):
    ours, theirs = getattr(tfops, name), getattr(tf.nn, name)
    x = torch.randn(2, 6, 9, 18)
    assert_matches_tensorflow(lambda x: ours(x, 3), lambda x: theirs(x, 3), [x])
    # TensorFlow has channels first only on a GPU.
    assert_matches_tensorflow(
        lambda x: ours(x.movedim(3, 1), 3, "NCHW").movedim(1, 3), lambda x: theirs(x, 3), [x]
    )


@pytest.mark.parametrize("options", [(), (2, 2.0, 1e-1, 0.75), (0, 1.0, 1.0, 1.0), (40,)], ids=str)
def test_local_response_normalization(options):
    assert_matches_tensorflow(
        lambda x: tfops.local_response_normalization(x, *options),
        lambda x: tf.nn.local_response_normalization(x, *options),
        [torch.randn(2, 3, 4, 13)],
    )


@pytest.mark.parametrize("name", tfops.image.__all__[1:])
def test_signatures(name):
    ours, theirs = (
        [
            (key, value.default)
            for key, value in inspect.signature(function).parameters.items()
            if value.kind != value.KEYWORD_ONLY
        ]
        for function in (
            getattr(tfops.image, name),
            getattr(tf.image, name, None) or getattr(tf.nn, name),
        )
    )
    assert [*ours, ("name", None)] == theirs


def test_the_names_of_the_methods():
    for name in filter(str.isupper, vars(tf.image.ResizeMethod)):
        assert getattr(tfops.image.ResizeMethod, name) == getattr(tf.image.ResizeMethod, name)
