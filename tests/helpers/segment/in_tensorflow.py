"""TensorFlow's spelling of the ops whose signature it lacks."""

import tensorflow as tf


def _padded(out, count, value=0):
    rest = tf.fill([count - len(out), *out.shape[1:]], tf.cast(value, out.dtype))
    return tf.concat([out, rest], 0)


def sorted_reduction(reduction, data, ids, count):
    return _padded(
        getattr(tf.math, f"segment_{reduction}")(data, ids), count, int(reduction == "prod")
    )


def sparse_reduction(reduction, data, indices, ids, count, weights):
    if weights is None:
        return getattr(tf.sparse, f"segment_{reduction}")(data, indices, ids, count)
    if weights.ndim == data.ndim > 2 and reduction == "sum":
        return tf.math.unsorted_segment_sum(tf.gather(data, indices) * weights, ids, count)
    if weights.ndim > 1:
        heads = zip(tf.unstack(data, axis=1), tf.unstack(weights, axis=1), strict=True)
        return tf.stack(
            [sparse_reduction(reduction, x, indices, ids, count, w) for x, w in heads], 1
        )
    places = tf.cast(tf.stack([ids, tf.range(len(ids), dtype=ids.dtype)], 1), tf.int64)
    bags = [tf.SparseTensor(places, values, [count, len(ids)]) for values in (indices, weights)]
    return _padded(tf.nn.embedding_lookup_sparse(data, *bags, reduction.replace("_", "")), count)


def _segments(data, ids, count):
    """The rows, and the positions of those in each segment."""
    rows = tf.reshape(data, [tf.size(ids), *data.shape[ids.ndim :]])
    return rows, [tf.where(tf.reshape(ids, [-1]) == segment)[:, 0] for segment in range(count)]


def logsumexp(data, ids, count):
    rows, segments = _segments(data, ids, count)
    results = [tf.reduce_logsumexp(tf.gather(rows, members), 0)[None] for members in segments]
    return tf.concat([rows[:0], *results], 0)


def softmax(data, ids, count, function=tf.nn.softmax):
    rows, segments = _segments(data, ids, count)
    out = 0 * rows
    for members in segments:
        if len(members) and tf.size(rows):
            out += tf.scatter_nd(
                members[:, None], function(tf.gather(rows, members), 0), rows.shape
            )
    return tf.reshape(out, data.shape)


def log_softmax(data, ids, count):
    return softmax(data, ids, count, tf.nn.log_softmax)


def winners(name, data, ids, count):
    rows, segments = _segments(tf.cast(data, tf.float64), ids, count)
    nobody = tf.fill(rows.shape[1:], tf.constant(-1, tf.int64))
    find = getattr(tf, name)
    return tf.stack(
        [
            tf.gather(members, find(tf.gather(rows, members), 0)) if len(members) else nobody
            for members in segments
        ]
    )
