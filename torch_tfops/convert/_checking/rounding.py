"""Measures TensorFlow's own rounding error, which a module is not asked to repeat."""

from typing import Any

import tensorflow as tf

from torch_tfops.convert._checking.errors import result_error
from torch_tfops.convert._checking.samples import Sample, as_inputs, nudged
from torch_tfops.convert._graph import Node, Region
from torch_tfops.convert._reading.interpreter import Interpreter, Log
from torch_tfops.convert._reading.protos import as_tensorflow, as_torch

# Long float32 sums drift in one direction, which no small change of their terms reveals.
_SUMS = "Sum", "Mean", "Cumsum", "UnsortedSegmentSum", "SegmentSum", "SegmentMean"
_NORMS = "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"


def errors(root: Region, sample: Sample, draws: Log) -> list[float]:
    """How far each result moves with the last digits of inputs and weights, or with exact sums."""
    runs = [Interpreter(draws).region(root, as_inputs(sample))]
    for sign in 1, -1:
        inputs = as_inputs([nudged(x, sign) for x in sample])
        runs.append(_Perturbed(draws, sign).region(root, inputs))
    return [
        max(result_error(as_torch(x), as_torch(plain)) for x in others)
        for plain, *others in zip(*runs, strict=True)
    ]


class _Perturbed(Interpreter):
    def __init__(self, draws: Log, sign: int) -> None:
        super().__init__(draws)
        self.sign = sign

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.op in _SUMS and inputs[0].dtype.is_floating:
            [total] = super()._node(node, [tf.cast(inputs[0], tf.float64), *inputs[1:]])
            return [tf.cast(total, inputs[0].dtype)]
        results = super()._node(node, inputs)
        if node.op == "_Variable" and results[0].dtype.is_floating:
            results[0].assign(self._nudged(results[0]))
        elif node.op == "Const" and results[0].dtype.is_floating and results[0].ndim > 1:
            return [self._nudged(results[0])]
        elif node.op in _NORMS and node.attrs["is_training"]:
            results[0] = _normalized(node, *inputs[:3])
        return results

    def _nudged(self, weight: Any) -> Any:
        return as_tensorflow(nudged(as_torch(weight), self.sign))


def _normalized(node: Node, x: Any, scale: Any, offset: Any) -> Any:
    """The fused op has no float64 kernel."""
    channel = 1 if node.attrs["data_format"].startswith("NC") else x.ndim - 1
    wide = tf.cast(x, tf.float64)
    mean, variance = tf.nn.moments(wide, [*{*range(x.ndim)} - {channel}], keepdims=True)
    scale, offset = (tf.reshape(tf.cast(y, tf.float64), mean.shape) for y in (scale, offset))
    y = tf.nn.batch_normalization(wide, mean, variance, offset, scale, node.attrs["epsilon"])
    return tf.cast(y, x.dtype)
