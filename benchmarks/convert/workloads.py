"""Models in Keras, each with a function that gives its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import torch
from keras import layers
from torch import Tensor

WIDTH, HEADS, BLOCKS, VOCABULARY = 128, 4, 2, 1000

Workload = tuple[Callable[[], Any], Callable[[], Tensor]]


def transformer() -> Any:
    inputs, width = keras.Input([None], dtype="int32"), 256
    x = layers.Embedding(VOCABULARY, width, name="table")(inputs)
    for block in range(BLOCKS):
        y = layers.MultiHeadAttention(HEADS, width // HEADS, name=f"attend{block}")(x, x)
        x = layers.LayerNormalization(name=f"first{block}")(x + y)
        y = layers.Dense(4 * width, "gelu", name=f"up{block}")(x)
        x = x + layers.Dense(width, name=f"down{block}")(y)
        x = layers.LayerNormalization(name=f"second{block}")(x)
    return keras.Model(inputs, layers.Dense(10, name="head")(x))


def u_net() -> Any:
    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
        return x

    x = inputs = keras.Input([96, 96, 3])
    skips = []
    for width in 16, 32, 64:
        skips.append(twice(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = twice(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x)
        x = twice(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(2, 1)(x))


def bidirectional_lstm() -> Any:
    both = layers.Bidirectional(layers.LSTM(WIDTH, return_sequences=True))
    return keras.Sequential([keras.Input([None, 64]), both, layers.Dense(10)])


def masked_gru() -> Any:
    table = layers.Embedding(VOCABULARY, 64, mask_zero=True)
    inputs = keras.Input([None], dtype="int32")
    return keras.Sequential([inputs, table, layers.GRU(WIDTH), layers.Dense(10)])


def _application(name: str, batch: int, size: int) -> Workload:
    options: dict[str, Any] = {"weights": None, "input_shape": (size, size, 3)}
    if name.startswith("Mobile"):
        options["dropout_rate"] = 0  # so that the contenders agree
    build = partial(getattr(keras.applications, name), classifier_activation=None, **options)
    return build, partial(torch.randn, batch, size, size, 3)


def _tokens(batch: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, length)).int()


def _padded_tokens() -> Tensor:
    return _tokens(16, 100) * (torch.arange(100) < torch.randint(50, 101, (16, 1)))


WORKLOADS: dict[str, Workload] = {
    "ResNet50, 2x224x224": _application("ResNet50", 2, 224),
    "MobileNetV3Small, 16x224x224": _application("MobileNetV3Small", 16, 224),
    "InceptionV3, 2x299x299": _application("InceptionV3", 2, 299),
    "U-Net, 4x96x96": (u_net, partial(torch.randn, 4, 96, 96, 3)),
    "bidirectional LSTM, 16x100x128": (bidirectional_lstm, partial(torch.randn, 16, 100, 64)),
    "masked GRU, 16x100x128": (masked_gru, _padded_tokens),
    "transformer, 8x128x256": (transformer, partial(_tokens, 8, 128)),
}
