"""Ports Keras's InceptionV3 (Szegedy et al., 2016), and checks the port against TensorFlow.

The weights are random, so nothing is downloaded. It needs TensorFlow: pip install tensorflow-cpu
"""

import argparse
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import Tensor, nn

import torch_tfops as tfops

OUTPUT_TOLERANCE = 1e-3  # in float32
GRADIENT_TOLERANCE = 1e-6  # in float64


class ConvBN(nn.Module):
    """Keras's Conv2D without a bias, BatchNormalization without a scale, and ReLU."""

    def __init__(
        self,
        channels: int,
        filters: int,
        window: tuple[int, int] = (1, 1),
        strides: int = 1,
        padding: str = "same",
    ) -> None:
        super().__init__()
        # Keras's shape, laid out in memory as torch wants it, which spares each call a copy.
        self.kernel = nn.Parameter(torch.empty(filters, *window, channels).movedim(0, -1))
        self.norm = tfops.nn.BatchNormalization(scale=False, num_features=filters)
        self.strides, self.padding = strides, padding

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(tfops.conv2d(x, self.kernel, self.strides, self.padding)).relu()


class Branches(nn.ModuleList):
    """Runs each branch on the same input, and joins their channels."""

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=-1)


def pooled(channels: int, filters: int) -> nn.Module:
    return nn.Sequential(tfops.nn.AvgPool2d(3, 1, "same"), ConvBN(channels, filters))


def halving(channels: int, filters: int) -> nn.Module:
    return ConvBN(channels, filters, (3, 3), 2, "valid")


def stem() -> nn.Module:
    return nn.Sequential(
        halving(3, 32),
        ConvBN(32, 32, (3, 3), padding="valid"),
        ConvBN(32, 64, (3, 3)),
        tfops.nn.MaxPool2d(3, 2),
        ConvBN(64, 80),
        ConvBN(80, 192, (3, 3), padding="valid"),
        tfops.nn.MaxPool2d(3, 2),
    )


def block_35x35(channels: int, pool_filters: int) -> nn.Module:
    return Branches(
        ConvBN(channels, 64),
        nn.Sequential(ConvBN(channels, 48), ConvBN(48, 64, (5, 5))),
        nn.Sequential(ConvBN(channels, 64), ConvBN(64, 96, (3, 3)), ConvBN(96, 96, (3, 3))),
        pooled(channels, pool_filters),
    )


def reduction_to_17x17() -> nn.Module:
    return Branches(
        halving(288, 384),
        nn.Sequential(ConvBN(288, 64), ConvBN(64, 96, (3, 3)), halving(96, 96)),
        tfops.nn.MaxPool2d(3, 2),
    )


def factored_7x7(width: int, windows: Sequence[tuple[int, int]]) -> nn.Sequential:
    inner = [ConvBN(width, width, window) for window in windows[:-1]]
    return nn.Sequential(ConvBN(768, width), *inner, ConvBN(width, 192, windows[-1]))


def block_17x17(width: int) -> nn.Module:
    return Branches(
        ConvBN(768, 192),
        factored_7x7(width, [(1, 7), (7, 1)]),
        factored_7x7(width, [(7, 1), (1, 7), (7, 1), (1, 7)]),
        pooled(768, 192),
    )


def reduction_to_8x8() -> nn.Module:
    return Branches(
        nn.Sequential(ConvBN(768, 192), halving(192, 320)),
        nn.Sequential(factored_7x7(192, [(1, 7), (7, 1)]), halving(192, 192)),
        tfops.nn.MaxPool2d(3, 2),
    )


def block_8x8(channels: int) -> nn.Module:
    def fork() -> nn.Module:
        return Branches(ConvBN(384, 384, (1, 3)), ConvBN(384, 384, (3, 1)))

    return Branches(
        ConvBN(channels, 320),
        nn.Sequential(ConvBN(channels, 384), fork()),
        nn.Sequential(ConvBN(channels, 448), ConvBN(448, 384, (3, 3)), fork()),
        pooled(channels, 192),
    )


class InceptionV3(nn.Module):
    """Takes NHWC images of at least 75 x 75, and returns logits."""

    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.features = nn.Sequential(
            stem(),
            *[block_35x35(192, 32), block_35x35(256, 64), block_35x35(288, 64)],
            reduction_to_17x17(),
            *[block_17x17(width) for width in (128, 160, 160, 192)],
            reduction_to_8x8(),
            *[block_8x8(1280), block_8x8(2048)],
        )
        self.predictions = nn.Linear(2048, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.predictions(self.features(images).mean(dim=(1, 2)))

    @torch.no_grad()
    def load_keras(self, source: keras.Model) -> None:
        for ours, conv, norm in zip(
            [module for module in self.modules() if isinstance(module, ConvBN)],
            layers_of(source, keras.layers.Conv2D),
            layers_of(source, keras.layers.BatchNormalization),
            strict=True,
        ):
            ours.kernel.copy_(torch.from_numpy(conv.get_weights()[0]))
            ours.norm.set_weights(norm.get_weights())
        kernel, bias = map(torch.from_numpy, source.get_layer("predictions").get_weights())
        self.predictions.load_state_dict({"weight": kernel.T, "bias": bias})


def layers_of(model: keras.Model, kind: type) -> list[Any]:
    """In order of creation, which their names record. `model.layers` is in order of depth."""
    layers = [layer for layer in model.layers if isinstance(layer, kind)]
    return sorted(layers, key=lambda layer: (len(layer.name), layer.name))


def random_images(count: int, size: int, random: np.random.Generator) -> np.ndarray:
    """Noise on a background colour, so that the images still differ after the global average."""
    colours = random.uniform(-0.5, 0.5, (count, 1, 1, 3))
    return colours + random.uniform(-0.5, 0.5, (count, size, size, 3))


def random_keras_model(size: int, dtype: str, random: np.random.Generator) -> keras.Model:
    """With Keras's initial statistics the activations vanish, and any port would pass. So these
    are measured on a batch, as training would, and then disturbed.
    """
    keras.config.set_dtype_policy(dtype)
    keras.config.set_floatx(dtype)  # or the input layer would round the images to float32
    model = keras.applications.InceptionV3(
        weights=None, input_shape=(size, size, 3), classifier_activation=None
    )
    norms = layers_of(model, keras.layers.BatchNormalization)
    for norm in norms:
        norm.beta.assign(random.normal(0.5, 0.3, norm.beta.shape))
        norm.momentum = 0.0
    model(random_images(4, size, random), training=True)
    for norm in norms:
        norm.moving_variance.assign(norm.moving_variance * random.uniform(1, 1.5, norm.beta.shape))
    model.get_layer("predictions").bias.assign(random.normal(0, 0.1, 1000))
    return model


def port(source: keras.Model) -> InceptionV3:
    model = InceptionV3().to(getattr(torch, source.compute_dtype)).eval()
    model.load_keras(source)
    return model


def check(name: str, found: Tensor, expected: tf.Tensor, tolerance: float) -> None:
    error = np.abs(found.numpy(force=True) - expected.numpy()).max()
    print(f"{name}: largest error {error:.1e}, largest value {np.abs(expected).max():.1e}")
    if not error <= tolerance:
        raise SystemExit(f"{name}: the error is above {tolerance}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=299, help="of the images; at least 75")
    parser.add_argument("--compile", action="store_true", help="also check torch.compile")
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    images = random_images(2, options.size, random)

    source = random_keras_model(options.size, "float32", random)
    model, x = port(source), torch.from_numpy(images).float()
    logits = source(x.numpy(), training=False)
    print(f"the two images' logits differ by up to {np.abs(logits[0] - logits[1]).max():.2f}")
    with torch.no_grad():
        check("float32 logits", model(x), logits, OUTPUT_TOLERANCE)
        if options.compile:
            compiled = torch.compile(model, fullgraph=True)
            check("float32 logits, compiled", compiled(x), logits, OUTPUT_TOLERANCE)

    # In float32, rounding flips a ReLU or a max here and there, and the gradient jumps with it.
    source = random_keras_model(options.size, "float64", random)
    upstream = random.normal(size=logits.shape)
    inputs = tf.constant(images)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        logits = source(inputs, training=False)
    expected = tape.gradient(logits, inputs, tf.constant(upstream))
    x = torch.from_numpy(images).requires_grad_()
    (found,) = torch.autograd.grad(port(source)(x), x, torch.from_numpy(upstream))
    check("float64 input gradient", found, expected, GRADIENT_TOLERANCE)


if __name__ == "__main__":
    main()
