"""Models in Keras, each with a port by hand that takes Keras's weights in their order."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import torch
from keras import layers
from torch import Tensor
from torch.nn import functional

import torch_tfops as tfops

STAGES = 32, 64, 128
WIDTH, HEADS, BLOCKS, VOCABULARY = 128, 4, 2, 1000


class Workload(NamedTuple):
    build: Callable[[], Any]
    port: Callable[[Any, Tensor, bool], Tensor]  # of the weights by layer, the input, and the mode
    sample: Callable[[], Tensor]


def _blocks() -> Iterator[tuple[str, int]]:
    return ((f"stage{width}", width) for width in STAGES)


def residual() -> Any:
    def unit(x: Any, name: str, width: int, stride: int = 1) -> Any:
        x = layers.Conv2D(width, 3, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(name=f"{name}_norm")(x)

    x = inputs = keras.Input([64, 64, 3])
    for name, width in _blocks():
        x = layers.ReLU()(unit(x, f"{name}_a", width, 1 if x is inputs else 2))
        y = unit(layers.ReLU()(unit(x, f"{name}_b", width)), f"{name}_c", width)
        x = layers.ReLU()(x + y)
    return keras.Model(inputs, layers.Dense(10, name="head")(layers.GlobalAveragePooling2D()(x)))


def residual_port(weights: Any, x: Tensor, training: bool) -> Tensor:
    def unit(x: Tensor, name: str, stride: int = 1) -> Tensor:
        scale, offset, mean, variance = weights[f"{name}_norm"]
        x = tfops.conv2d(x, *weights[name], stride, "SAME")
        options = 1e-3, "NHWC", training, 0.01
        x, *moved = tfops.fused_batch_norm(x, scale, offset, mean, variance, *options)
        if training:
            mean.copy_(moved[0])
            variance.copy_(moved[1])
        return x

    for name, width in _blocks():
        x = unit(x, f"{name}_a", 1 if width == STAGES[0] else 2).relu()
        x = (x + unit(unit(x, f"{name}_b").relu(), f"{name}_c")).relu()
    return _dense(x.mean([1, 2]), *weights["head"])


def lstm() -> Any:
    inputs = keras.Input([None, 64])
    x = layers.LSTM(WIDTH, return_sequences=True, name="lstm")(inputs)
    return keras.Model(inputs, layers.Dense(10, name="head")(x))


def lstm_port(weights: Any, x: Tensor, training: bool) -> Tensor:
    kernel, recurrent, bias = weights["lstm"]
    h = c = x.new_zeros(len(x), WIDTH)
    outputs = []
    for gates in _dense(x, kernel, bias).unbind(1):
        i, f, g, o = torch.addmm(gates, h, recurrent).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        outputs.append(h := o.sigmoid() * c.tanh())
    return _dense(torch.stack(outputs, 1), *weights["head"])


def transformer() -> Any:
    inputs = keras.Input([None], dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH, name="table")(inputs)
    for block in range(BLOCKS):
        y = layers.MultiHeadAttention(HEADS, WIDTH // HEADS, name=f"attend{block}")(x, x)
        x = layers.LayerNormalization(name=f"first{block}")(x + y)
        y = layers.Dense(4 * WIDTH, "gelu", name=f"up{block}")(x)
        x = x + layers.Dense(WIDTH, name=f"down{block}")(y)
        x = layers.LayerNormalization(name=f"second{block}")(x)
    return keras.Model(inputs, layers.Dense(10, name="head")(x))


def transformer_port(weights: Any, ids: Tensor, training: bool) -> Tensor:
    x = functional.embedding(ids, *weights["table"])
    for block in range(BLOCKS):
        *projections, kernel, bias = weights[f"attend{block}"]
        heads = [
            _dense(x, w.flatten(1), b.flatten()).unflatten(-1, b.shape).transpose(1, 2)
            for w, b in zip(projections[::2], projections[1::2], strict=True)
        ]
        y = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = x + _dense(y, kernel.flatten(0, 1), bias)
        x = functional.layer_norm(x, [WIDTH], *weights[f"first{block}"], 1e-3)
        y = _dense(functional.gelu(_dense(x, *weights[f"up{block}"])), *weights[f"down{block}"])
        x = functional.layer_norm(x + y, [WIDTH], *weights[f"second{block}"], 1e-3)
    return _dense(x, *weights["head"])


def _dense(x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, kernel.T, bias)


WORKLOADS = {
    "residual net, 16x64x64": Workload(residual, residual_port, lambda: torch.randn(16, 64, 64, 3)),
    "LSTM, 32x100x128": Workload(lstm, lstm_port, lambda: torch.randn(32, 100, 64)),
    "transformer, 16x128x128": Workload(
        transformer, transformer_port, lambda: torch.randint(VOCABULARY, (16, 128)).int()
    ),
}
