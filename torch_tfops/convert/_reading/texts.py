"""Makes up inputs for a graph that reads strings: text, images or records, as its ops expect."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from torch_tfops.convert._graph import Node, Output, Region, operands, walk
from torch_tfops.convert._model import Sparse
from torch_tfops.convert._passes.cuts import with_inner
from torch_tfops.convert._reading.protos import as_tensorflow_dtype

_BATCH = 3
_WORDS = b"the of and to a in is it good bad not very def return if for = ( ) 1 2".split()
_ENCODERS = {
    "DecodeJpeg": tf.io.encode_jpeg,
    "DecodeAndCropJpeg": tf.io.encode_jpeg,
    "DecodePng": tf.io.encode_png,
    "DecodeImage": tf.io.encode_png,
}


def sample(
    root: Region, arguments: dict[str, Any], size: int, lowest: float, seed: int
) -> list[Any]:
    """A tensor for each parameter. `arguments` has their places, nested as the model takes them.

    Floats lie between `lowest` and 1.
    """
    random, batch = np.random.default_rng(seed), min(size, _BATCH)
    maker, inputs = _Texts(root, size, random), []
    for param in root.params:
        dtype, shape = param.types[0]
        if shape is None:  # a decoder takes one file
            is_direct = any(param[0] in x.inputs and x.op.startswith("Decode") for x in root.nodes)
            shape = () if is_direct else (None,)
        sizes = [(size if dim else batch) if n is None else n for dim, n in enumerate(shape)]
        if dtype == "string":
            inputs.append(maker.make(param[0], sizes))
            continue
        keys = maker.known_keys(param[0])
        choices = np.arange(2) if keys is None or keys.dtype == object else keys
        values = (
            random.uniform(lowest, 1, sizes)
            if dtype.is_floating_point
            else random.choice(choices, sizes)
        )
        inputs.append(tf.cast(values, as_tensorflow_dtype(dtype)))
    for nest in arguments.values():
        if isinstance(nest, Sparse):
            rank = inputs[nest.dense_shape].shape[0]
            inputs[nest.indices] = tf.constant(
                [[x] + [0] * (rank - 1) for x in range(batch)], tf.int64
            )
            inputs[nest.dense_shape] = tf.constant([batch] * rank, tf.int64)
        elif isinstance(nest, tuple) and all(isinstance(place, int) for place in nest):
            for place in nest[1:]:  # most likely a ragged tensor's row splits
                if root.params[place].types[0] == (torch.int64, (None,)):
                    inputs[place] = tf.range(batch + 1, dtype=tf.int64)
    return inputs


class _Texts:
    """`size` is that of whatever the graph leaves open: an image's side, or a row of bytes."""

    def __init__(self, root: Region, size: int, random: np.random.Generator) -> None:
        self.root, self.size, self.random = root, size, random

    def make(self, source: Output, shape: list[int]) -> Any:
        readers = self._readers(source)
        texts = [self._text(readers) for _ in range(math.prod(shape))]
        return tf.constant(texts, tf.string, shape)

    def known_keys(self, source: Output) -> Any:
        """The keys of the first table that the tensor leads to. Other keys all look alike."""
        return _keys(self._readers(source))

    def _readers(self, source: Output) -> list[Node]:
        """The nodes that depend on it, in order. A loop that does counts with its whole body."""
        found: set[Node] = set()
        for node in walk(self.root):
            if any(x == source or x.node in found for x in operands(node)):
                found.update(with_inner(node))
        return [node for node in walk(self.root) if node in found]

    def _text(self, readers: list[Node]) -> bytes:
        for place, node in enumerate(readers):
            if node.op == "DecodeBase64":
                return base64.urlsafe_b64encode(self._text(readers[place + 1 :]))
            if (text := self._encoded(node)) is not None:
                return text
        keys = _keys(readers)
        words = _WORDS if keys is None or keys.dtype != object else list(keys[:1000])
        is_split = any(node.op.startswith(("StringSplit", "UnicodeDecode")) for node in readers)
        count = self.random.integers(5, 12) if is_split else 1
        return b" ".join(words[place] for place in self.random.integers(len(words), size=count))

    def _encoded(self, node: Node) -> bytes | None:
        random, size = self.random, self.size
        if node.op in _ENCODERS:
            pixels = random.integers(256, size=(size, size, 3), dtype=np.uint8)
            return bytes(_ENCODERS[node.op](pixels).numpy())
        match node.op:
            case "DecodeWav":
                samples = random.uniform(-0.5, 0.5, (16000, 1)).astype(np.float32)
                return bytes(tf.audio.encode_wav(samples, 16000).numpy())
            case "DecodeRaw":
                dtype = str(node.attrs["out_type"]).removeprefix("torch.")
                return random.uniform(0, 9, self._raw_size(node)).astype(dtype).tobytes()
            case "StringToNumber":
                return b"%d" % random.integers(10)
            case "DecodeCSV":
                fields = [b"%d" % random.integers(10) for _ in node.outputs]
                return bytes(node.attrs["field_delim"].encode().join(fields))
            case "ParseExample" | "ParseExampleV2" | "ParseSingleExample":
                features = {key: self._feature(x, count) for key, x, count in _features(node)}
                example = tf.train.Example(features=tf.train.Features(feature=features))
                return bytes(example.SerializeToString(deterministic=True))
        return None

    def _raw_size(self, node: Node) -> int:
        """Raw bytes are usually reshaped soon, and that tells how many there must be."""
        for later in self._readers(node[0]):
            if later.op == "Reshape":
                return math.prod(size for size in later.types[0].shape or () if size)
        return self.size

    def _feature(self, source: Output, count: int) -> Any:
        if source.type.dtype == "string":
            values = self.make(source, [count]).numpy()
            return tf.train.Feature(bytes_list={"value": values})
        if source.type.dtype.is_floating_point:
            return tf.train.Feature(float_list={"value": self.random.uniform(size=count)})
        return tf.train.Feature(int64_list={"value": self.random.integers(2, size=count)})


def _keys(readers: list[Node]) -> Any:
    tables = [np.asarray(x.inputs[1].node.attrs["value"]) for x in readers if x.op == "_Lookup"]
    return next((keys for keys in tables if len(keys)), None)


def _features(node: Node) -> Iterator[tuple[str, Output, int]]:
    """Each feature's key, the output that holds its values, and how many values suit it."""
    attrs, sparse = node.attrs, len(node.attrs["sparse_types"])
    shapes = attrs["dense_shapes"]
    if node.op == "ParseSingleExample":
        keys = [*attrs["sparse_keys"], *attrs["dense_keys"]]
    else:
        count = 3 if node.op == "ParseExampleV2" else sparse + len(shapes)
        constants = [x.node.attrs.get("value", ()) for x in node.inputs[2 : 2 + count]]
        keys = [key.decode() for x in constants for key in np.ravel(x)]
    # The outputs are the sparse features' indices, values and shapes, then dense, then ragged.
    outputs = node.outputs[sparse : 2 * sparse] + node.outputs[3 * sparse :]
    dense = [math.prod(size or 2 for size in shape) for shape in shapes]
    return zip(keys, outputs, [2] * sparse + dense + [2] * len(keys), strict=False)
