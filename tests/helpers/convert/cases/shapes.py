"""Shapes, slices, gathers, searches and new tensors."""

import keras
import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, each, gradient_of, ids, normal, raw, ties

# Shapes

case(
    "sizes",
    lambda x, y: [
        tf.shape(x),
        tf.size(x),
        raw.Rank(input=x),
        *tf.shape_n([x, y]),
        tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)),
    ],
    normal(2, 1),
    normal(3),
)
case(
    "arithmetic on sizes",
    lambda x: [
        tf.reshape(x, [tf.reduce_prod(tf.shape(x)[:-1]) // 2, -1]),
        tf.maximum(tf.shape(x) % 3 - 1, 0),
        tf.where(tf.shape(x) > 3, 1, -tf.shape(x)[::-1]),
        tf.cast(tf.cast(tf.shape(x), "float32") * 1.5, "int32"),
        tf.cast(tf.cast(tf.shape(x), "float32") * 0.7, "int32"),
        tf.math.ceil(tf.shape(x)[0] / 3),
    ],
    normal(4, 3, 10),
)
case(
    "rearranging",
    lambda x: [
        tf.squeeze(x[:, :1], 1),
        tf.expand_dims(x, -1),
        tf.transpose(x),
        raw.ConjugateTranspose(x=x, perm=[1, 0]),
        tf.ensure_shape(x, [None, 3]),
        tf.tile(x, [2, 1]),
        tf.reverse(x, [1]),
        tf.roll(x, 1, 1),
        tf.broadcast_to(x, [2, 2, 3]),
    ],
    normal(2, 3),
)
case(
    "block update",
    lambda x, y, at: [keras.ops.slice_update(x, starts, y) for starts in (at, -at, at * 3)],
    normal(5, 4),
    normal(2, 3),
    torch.tensor([2, 1]).int(),
    gradients=False,
    is_free=False,
)
case("permutation", tf.math.invert_permutation, torch.tensor([2, 0, 1]))
case(
    "reverse sequence",
    lambda x, n: tf.reverse_sequence(x, n, 0, 1),
    normal(4, 3, 2),
    torch.tensor([4, 0, 2]),
)
case(
    "joining",
    lambda x, y: [
        tf.stack([x, y], -1),
        tf.concat([x, y], 1),
        raw.Concat(concat_dim=0, values=[x, y]),
    ],
    normal(2, 3),
    normal(2, 3),
)
case(
    "gradient of joining",
    gradient_of(lambda x, y: tf.concat([x, y], 1)),
    normal(2, 3),
    normal(2, 1),
)
case(
    "splitting",
    lambda x: [
        tf.unstack(x, 2),
        tf.split(x, 3, 1),
        tf.split(x, [1, -1, 2], 1),
        tf.unstack(x[:1], 1),
    ],
    normal(2, 6),
)
case(
    "padding",
    lambda x: (
        [tf.pad(x, [[0, 0], [2, 1]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")]
        + [
            tf.pad(x, [[1, 2], [3, 0]], "SYMMETRIC"),
            tf.pad(x, [[1, 0], [0, 0]], constant_values=2.5),
        ]
    ),
    normal(2, 3),
)
case(
    "blocks in the batch",
    lambda x: [
        y := tf.space_to_batch(x, [2, 3], [[1, 0], [0, 2]]),
        tf.batch_to_space(y, [3, 2], [[0, 1], [1, 0]]),
    ],
    normal(2, 3, 4, 2),
)

# Slices

case(
    "slices",
    lambda x: [
        x[1],
        x[:, -1],
        x[..., 1:3],
        x[None, :, None, ::2],
        x[::-1],
        x[..., 3:0:-2, None],
        x[-9:9, -2::-1],
        x[1, ..., -1:-9:-1],
        x[:, 9::-1],
    ],
    normal(3, 4, 5),
)
case(
    "slices by tensors",
    lambda x, i: [
        x[i],
        x[:, -i],
        x[:, i : i + 2],
        x[: tf.shape(x)[0] - 1],
        tf.slice(x, [i, 0], [1, -1]),
        tf.slice(x, [0, 1], tf.shape(x) - 1),
        tf.slice(x, [1, 1], [-1, 2]),
    ],
    normal(3, 4),
    torch.tensor(1).int(),
)
case("gradient of a slice", gradient_of(lambda x: x[::-2, 1]), normal(3, 4))
case(
    "update of a slice",
    lambda x, y: raw.TensorStridedSliceUpdate(
        input=x, begin=[0, 1], end=[3, 3], strides=[2, 1], value=y
    ),
    normal(3, 4),
    normal(2, 2),
)

# Gathers and scatters

case(
    "gather",
    lambda x, i: [
        tf.gather(x, i),
        tf.gather(x, i, axis=-1),
        tf.gather(x, i[0, 0], axis=1),
        raw.Gather(params=x, indices=i),
        tf.gather(x, i, batch_dims=1),
        tf.gather(x, i, axis=2, batch_dims=1),
    ],
    normal(3, 4, 5),
    ids(3, 3, 2),
)
case(
    "gather_nd",
    lambda x, i: [tf.gather_nd(x, i), tf.gather_nd(x, i[..., :1], batch_dims=1)],
    normal(3, 4, 5),
    ids(3, 3, 2, 2),
)
case(
    "scatters",
    each(
        "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
        "tensor",
        "indices",
        "updates",
    ),
    normal(3, 3, 2),
    ids(2, 5, 2),
    normal(5, 2),
)
case(
    "scatter and update",
    lambda x, i, y: [tf.tensor_scatter_nd_update(x, i, y), tf.scatter_nd(i, y, [4, 2])],
    normal(3, 2),
    torch.tensor([[2], [0]]),
    normal(2, 2),
)
case("one hot", lambda i: [tf.one_hot(i, 3), tf.one_hot(i, 4, 5, -1, axis=0)], ids(5, 2, 3, low=-1))
case(
    "partition and stitch",
    lambda x, i: [
        parts := tf.dynamic_partition(x, i, 3),
        tf.dynamic_stitch(places := tf.dynamic_partition(tf.range(6), i, 3), parts),
        raw.ParallelDynamicStitch(indices=places, data=parts),
    ],
    normal(6, 2),
    ids(3, 6),
)

# Searching

case("top k at ties", lambda x: [tf.math.top_k(x, 20), tf.argsort(x), tf.sort(x)], ties(3, 40))
case("in top k", lambda x, i: tf.math.in_top_k(i, x, 2), ties(8, 4), ids(5, 8), gradients=False)
case(
    "unique",
    lambda i: [
        tf.unique(i),
        tf.unique_with_counts(i, tf.int64),
        raw.ListDiff(x=i, y=[1, 2]),
        tf.where(i > 3),
    ],
    ids(9, 20),
)
case(
    "searches",
    lambda x, y: [
        tf.searchsorted(x, y),
        tf.searchsorted(x, y, "right"),
        raw.Bucketize(input=y, boundaries=[-1, 0.5, 1]),
    ],
    ties(2, 6).sort().values,
    ties(2, 4),
    gradients=False,
)
case(
    "counts",
    lambda i, w: [
        raw.Bincount(arr=i, size=4, weights=w),
        raw.DenseBincount(input=i, size=4, weights=w),
        raw.DenseBincount(input=i, size=4, weights=tf.zeros([0]), binary_output=True),
    ],
    ids(5, 2, 6),
    normal(2, 6),
    gradients=False,
)

# New tensors

case(
    "fills",
    lambda x: [
        tf.zeros_like(x),
        tf.ones_like(x),
        raw.OnesLike(x=x),
        raw.ZerosLike(x=x),
        tf.fill(tf.shape(x), x[0, 0]),
        tf.fill([2], tf.shape(x)[0]),
        tf.zeros([300]),
        raw.Empty(shape=tf.shape(x), dtype=tf.int32, init=True),
    ],
    normal(2, 3),
)
case(
    "ranges",
    lambda x: [
        tf.range(tf.shape(x)[0], 0, -2),
        tf.range(x[0], 3.0),
        tf.range(0.0, x[1], 0.1),
        raw.LinSpace(start=x[0], stop=x[1], num=4),
    ],
    torch.tensor([0.5, 0.3, 1]),
    gradients=False,
)
