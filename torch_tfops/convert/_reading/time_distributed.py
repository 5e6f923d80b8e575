"""Works around Keras 3's `TimeDistributed`, whose graph is wrong if the length is free.

Keras 3.16 then takes as many steps as the batch has rows. With a length of 1 it is right, so each
layer is traced on that.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


@contextlib.contextmanager
def right_on_free_lengths(model: Any) -> Iterator[None]:
    """Trace `model` inside this block. Its layers are as they were afterwards."""
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else ()
    layers = [x for x in layers if _is_affected(x)]
    for layer in layers:
        vars(layer)["call"] = functools.partial(_call, layer, layer.call)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _is_affected(layer: Any) -> bool:
    is_keras_3 = hasattr(layer, "stateless_call")
    is_own_call = type(layer).call.__qualname__ == "TimeDistributed.call"
    return is_keras_3 and is_own_call and "call" not in vars(layer)


def _call(
    layer: Any, call: Callable[..., Any], inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    if inputs.shape[1] is not None:
        return call(inputs, training=training, mask=mask)
    operands = [inputs] if mask is None else [inputs, mask]

    def one_step(rows: list[Any]) -> Any:
        x, *masks = (tf.expand_dims(x, 1) for x in rows)
        return tf.squeeze(call(x, training=training, mask=masks[0] if masks else None), 1)

    # Batch norm takes each step's own statistics, and a stateful RNN goes on from the step before.
    if any(_mixes_rows_or_steps(x, training) for x in layer.layer._flatten_layers()):
        steps = [_swap_leading_axes(x) for x in operands]
        return _swap_leading_axes(
            tf.map_fn(one_step, steps, fn_output_signature=layer.compute_dtype)
        )
    batch, length = tf.shape(inputs)[0], tf.shape(inputs)[1]
    rows = one_step([tf.reshape(x, [batch * length, *_sizes(x)[2:]]) for x in operands])
    return tf.reshape(rows, [batch, length, *_sizes(rows)[1:]])


def _mixes_rows_or_steps(layer: Any, training: Any) -> bool:
    """Any layer that is not Keras's own may do so."""
    is_own = type(layer).__module__.startswith("keras.") and type(layer).__name__ != "Lambda"
    has_statistics = bool(training) and hasattr(layer, "moving_mean")
    shares_noise = bool(training) and getattr(layer, "noise_shape", None) is not None
    return not is_own or has_statistics or shares_noise or getattr(layer, "stateful", False)


def _sizes(x: Any) -> list[Any]:
    return [tf.shape(x)[dim] if size is None else size for dim, size in enumerate(x.shape)]


def _swap_leading_axes(x: Any) -> Any:
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])
