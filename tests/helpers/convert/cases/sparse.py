"""Segments, sparse and ragged tensors, and lists."""

import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, each, gradient_of, ids, normal, raw

# Segments, and sparse and ragged tensors

_SORTED = torch.tensor([0, 0, 1, 3, 3]).int()
case(
    "sorted segments",
    each("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", "data", "segment_ids"),
    normal(5, 2),
    _SORTED,
)
case(
    "unsorted segments",
    each(
        "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin",
        "data",
        "segment_ids",
        num_segments=3,
    ),
    normal(6, 2),
    torch.tensor([2, 0, 1, 0, 2, 2]),
)


def _sparse_segments(x, indices, segments):
    functions = tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n
    return [f(x, indices, segments, num_segments=count) for f in functions for count in (None, 6)]


case("sparse segments", _sparse_segments, normal(4, 2), ids(4, 5), _SORTED)
case(
    "gradient of sparse segments",
    gradient_of(_sparse_segments),
    normal(4, 2),
    ids(4, 5),
    _SORTED,
    gradients=False,
)


case(
    "sparse gradient of sparse segments",
    gradient_of(
        lambda x, indices, segments: [
            f(x, indices, segments, sparse_gradient=True)
            for f in (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)
        ]
    ),
    normal(6, 2),
    ids(6, 5),
    _SORTED,
    gradients=False,
)


def _sparse_parts(indices, values):
    x = tf.SparseTensor(indices, values, [4, 3])
    fixed = x.with_values(tf.stop_gradient(values))  # TensorFlow's concat has no gradient
    parts = tf.sparse.slice(x, [1, 1], [9, 2]), tf.sparse.concat(-1, [fixed, fixed * 2.0])
    return [
        [(part.indices, part.values, part.dense_shape) for part in parts],
        [tf.sparse.reduce_sum(x, axis, axis == 0) for axis in (0, -1, [0, 1])],
    ]


def _ragged_gathers(x, lengths, i):
    rows = tf.RaggedTensor.from_row_lengths(x, lengths)
    results = (
        tf.gather(rows, i),
        tf.gather(tf.RaggedTensor.from_row_lengths(rows, [1, 2]), i[0] // 2),
    )
    return [(result.flat_values, result.nested_row_splits) for result in results]


case("sparse parts", _sparse_parts, torch.tensor([[0, 2], [2, 0], [2, 1]]), normal(3))
case("ragged gathers", _ragged_gathers, normal(5, 2), torch.tensor([3, 0, 2]), ids(3, 2, 3))
case(
    "ragged rows by ids",
    lambda x, rows: tf.RaggedTensor.from_value_rowids(x, rows, 5).to_tensor(),
    normal(5, 2),
    _SORTED,
    gradients=False,
)


def _sparse(indices, values, dense):
    x = tf.sparse.reorder(tf.SparseTensor(indices, values, tf.shape(dense, tf.int64)))
    filled, is_empty = tf.sparse.fill_empty_rows(x, 7.0)
    reshaped = tf.sparse.reshape(x, [-1, 2, 3])
    products = (
        tf.sparse.sparse_dense_matmul(x, dense, adjoint_b=True),
        tf.sparse.sparse_dense_matmul(x, dense, adjoint_a=True),
    )
    return [
        tf.sparse.to_dense(x),
        filled.indices,
        filled.values,
        is_empty,
        reshaped.indices,
        products,
        tf.sparse.add(x, dense),
        (x * dense[0] / (dense * dense + 1)).values,
    ]


case("sparse tensors", _sparse, torch.tensor([[2, 1], [0, 2], [2, 0]]), normal(3), normal(4, 3))
case(
    "ragged tensors",
    lambda x, n: [
        (rows := tf.RaggedTensor.from_row_lengths(x, n)).to_tensor(),
        rows.to_tensor(1.0, shape=[4, 2, 2]),
        raw.RaggedRange(starts=1, limits=tf.cast(n, tf.int32), deltas=1),
    ],
    normal(5, 2),
    torch.tensor([3, 0, 2]),
    gradients=False,
)

# Lists


def _arrays(x, i):
    fixed = tf.TensorArray(tf.float32, 4).scatter([2, 0, 1], x).write(3, x[0] * 2)
    grown = tf.TensorArray(tf.float32, 0, dynamic_size=True).unstack(x).write(4, x[1])
    pieces = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 2])
    return [
        fixed.read(i),
        fixed.gather([3, 1]),
        fixed.stack(),
        grown.stack(),
        grown.size(),
        pieces.concat(),
    ]


def _lists(x):
    read = {"element_shape": -1, "element_dtype": tf.float32}
    pushed = raw.EmptyTensorList(max_num_elements=-1, **read)
    for row in x[0], x[1]:
        pushed = raw.TensorListPushBack(input_handle=pushed, tensor=row)
    rest, last = raw.TensorListPopBack(input_handle=pushed, **read)
    made = {"tensor": x, "indices": [1, 0, 2], "element_shape": [2]}
    lists = rest, raw.TensorListScatter(**made), raw.TensorListScatterV2(**made, num_elements=4)
    lists += (raw.TensorListResize(input_handle=lists[1], size=2),)
    joined = raw.TensorListConcat(
        input_handle=lists[1], element_dtype=tf.float32, element_shape=[2]
    )
    return [last, joined, *(raw.TensorListStack(input_handle=one, **read) for one in lists)]


case("arrays", _arrays, normal(3, 2), torch.tensor(3).int(), is_free=False)
case("lists", _lists, normal(3, 2), gradients=False)
