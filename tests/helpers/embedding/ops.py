import functools

import torch

from tests.helpers.op_info import FLOATS, OpInfo, random_tensor


def _other_offsets(offsets):
    return (offsets - torch.randint_like(offsets, 2)).clamp(min=0).sort().values


def _samples(mode, dtype, device, size=0):
    def sample(shape, table_shape, offsets, padding):
        input = torch.randint(table_shape[0], shape).to(device)
        weights = random_tensor(shape, dtype, device) if mode == "sum" else None
        offsets = None if offsets is None else torch.tensor(offsets, device=device)
        # Rows lie far apart, so that no max has a tie even in a half type.
        ranks = torch.rand(table_shape).argsort(0).to(device)
        table = (ranks - 1 + torch.rand(table_shape).to(device) / 2).to(dtype)
        return input, table, offsets, mode, weights, padding

    yield sample((7 + size,), (4 + size, 2 + size), [0, 3, 3, *range(5, 6 + size)], 1)
    yield sample((2, 3), (3, 2), None, None)


def _in_tensorflow(input, table, offsets, mode, weights, padding):
    import tensorflow as tf

    if offsets is None:
        offsets = tf.range(input.shape[0], dtype=tf.int64) * input.shape[1]
    input = tf.reshape(input, [-1])
    bags = tf.RaggedTensor.from_row_starts(input, offsets).value_rowids()
    rows = tf.gather(table, input)
    if weights is not None:
        rows *= tf.reshape(weights, [-1, 1])
    if padding is not None:
        bags = tf.where(input == padding, tf.constant(-1, tf.int64), bags)
    out = getattr(tf.math, f"unsorted_segment_{mode}")(rows, bags, len(offsets))
    return tf.where(out == table.dtype.min, tf.zeros_like(out), out)


OPS = [
    OpInfo(
        "embedding_bag",
        FLOATS,
        functools.partial(_samples, mode),
        _in_tensorflow,
        case=mode,
        keywords=("mode", "per_sample_weights", "padding_idx"),
        vary={2: _other_offsets},
    )
    for mode in ("sum", "max")
]
NOT_OPS = ["embedding_lookup_sparse", "safe_embedding_lookup_sparse"]
