"""The steps that `programs.py` chains. Each takes a `Chooser` and one or two tensors.

A step's choices depend only on its seed and its operand's rank and dtype, so that it makes the same
ones eagerly and when it is traced. TensorFlow may reject a choice, and the step is then left out.
"""

import inspect
import math
import random
from typing import NamedTuple

import numpy as np
import tensorflow as tf

raw = tf.raw_ops


def limits_of(dtype):
    if dtype.is_floating:
        return [dtype.min, dtype.max, math.inf, -math.inf]
    return [dtype.min + 1, dtype.max, dtype.max // 9_000_007]  # min // -1 kills the process


class Chooser(random.Random):
    def __new__(cls, seed, rank):
        return super().__new__(cls, seed)

    def __init__(self, seed, rank):
        super().__init__(seed)
        self.rank = rank

    def of(self, *options):
        return self.choice(options)

    def flag(self):
        return self.of(False, True)

    def axis(self, extra=0):
        return self.randrange(-self.rank - extra, self.rank + extra)

    def axes(self):
        chosen = self.sample(range(self.rank), self.randint(0, self.rank))
        return [axis - self.of(0, self.rank) for axis in chosen]

    def constant(self, dtype, limits=True):
        numbers = [0, 1, 2, 3, 41] + ([] if dtype.is_unsigned else [-1, -3])
        numbers += [0.1, -0.5, 1e-3] if dtype.is_floating else []
        if limits:
            numbers += limits_of(dtype) + [math.nan] * dtype.is_floating
        return tf.constant(np.array(self.choice(numbers), dtype.as_numpy_dtype))

    def size(self, x):
        return tf.shape(x)[self.axis()]

    def with_constant(self, x, limits=True):
        """`x` and a constant or a size, in either order."""
        is_size = self.rank and self.random() < 0.2
        other = tf.cast(self.size(x), x.dtype) if is_size else self.constant(x.dtype, limits)
        return (x, other) if self.flag() else (other, x)

    def indices(self, size, count=5):
        """Valid ones, some of which repeat. There are none if `size` is 0."""
        numbers = tf.constant([self.randrange(60) for _ in range(count)])
        return (numbers % tf.maximum(size, 1))[: size * count]

    def weights(self, shape, dtype):
        numbers = tf.range(tf.reduce_prod(shape)) * self.of(3, 5) % 7 - 3
        return tf.reshape(tf.cast(numbers, dtype), shape)


class Step(NamedTuple):
    name: str
    function: object
    arity: int
    kinds: str  # "f", "i" and "b", for floats, integers and bools
    is_exact: bool  # whether exact operands give an exact result
    jumps: bool  # whether the result or its gradient jumps, so that rounding would show
    cancels: bool  # whether huge floats would leave only rounding, or overflow in some order
    modes: tuple

    def accepts(self, value):
        dtype = value.samples[0].dtype
        kind = "f" if dtype.is_floating else "b" if dtype.is_bool else "i"
        is_unstable = self.cancels and value.is_extreme and kind == "f"
        return kind in self.kinds and not is_unstable and (value.is_exact or not self.jumps)


STEPS = []


def steps(kinds, *, exact=True, jumps=False, cancels=False, until="onnx", **functions):
    """`until` is the last mode that can run them."""
    modes = ("eager", "export", "onnx")[: ("eager", "export", "onnx").index(until) + 1]
    for name, function in functions.items():
        arity = len(inspect.signature(function).parameters) - 1
        STEPS.append(Step(name, function, arity, kinds, exact, jumps, cancels, modes))


def unary(names):
    def make(op):
        return lambda c, x: op(**{next(iter(inspect.signature(op).parameters)): x})

    return {name: make(getattr(raw, name)) for name in names.split()}


def binary(names, limits=True):
    """Of two values, and of a value and a constant."""

    def make(name, op):
        def beside_a_constant(c, x):
            return op(**dict(zip("xy", c.with_constant(x, limits), strict=True)))

        return {name: lambda c, x, y: op(x=x, y=y), f"{name} with a constant": beside_a_constant}

    return {k: f for x in names.split() for k, f in make(x, getattr(raw, x)).items()}


def reductions(names):
    def make(op):
        def reduce(c, x):
            return op(input=x, axis=tf.constant(c.axes(), tf.int32), keep_dims=c.flag())

        return reduce

    return {name: make(getattr(raw, name)) for name in names.split()}


def traced(function):
    """Eagerly, TensorFlow's control flow is Python's, and knows no shapes after no steps."""

    def call(c, x):
        def body(x):
            return function(c, x)

        return tf.function(body, autograph=False)(x) if tf.executing_eagerly() else body(x)

    return call


# Arithmetic

steps("fi", **unary("Neg Square"), cancels=True)
steps("fi", **unary("Abs Sign Round"), jumps=True)
steps("f", **unary("Relu Relu6 Floor Ceil Rint IsNan IsInf IsFinite"), jumps=True)
steps(
    "f",
    **unary("Sqrt Rsqrt Reciprocal Log Log1p Elu Selu LeakyRelu"),
    exact=False,
    jumps=True,
    cancels=True,
)
steps("f", **unary("Exp Expm1 Sin Cos Tanh Sigmoid Atan Erf"), exact=False, cancels=True)
steps("f", **unary("Softplus Softsign Asinh Softmax LogSoftmax L2Loss"), exact=False, cancels=True)
steps("fi", **binary("AddV2 Sub Mul"))
steps("fi", **binary("Maximum Minimum Less GreaterEqual Equal NotEqual"), jumps=True)
steps("f", **binary("Div"), exact=False, jumps=True)  # TensorFlow flushes a tiny quotient to 0
steps(
    "f",
    **binary("RealDiv DivNoNan MulNoNan Xdivy FloorDiv", limits=False),
    jumps=True,
    cancels=True,
)
steps("f", **binary("Pow Xlogy Atan2", False), exact=False, jumps=True, cancels=True)
steps("f", modulo=lambda c, x: x % c.of(0.75, -2.0) + 1, jumps=True, cancels=True)
steps("f", **binary("SquaredDifference", limits=False), cancels=True)
steps("i", **binary("Div FloorDiv FloorMod Mod TruncateDiv BitwiseAnd BitwiseXor"))
steps("i", **binary("LeftShift RightShift"), **unary("Invert"))
steps("b", **unary("LogicalNot"), both=lambda c, x, y: x & y, either=lambda c, x, y: x | y)
steps("ib", to_float=lambda c, x: tf.cast(x, tf.float32))
steps("ib", to_integer=lambda c, x: tf.cast(x, c.of(tf.int32, tf.int64)))
steps(
    "fi",
    jumps=True,
    to_bool=lambda c, x: tf.cast(x, tf.bool),
    mask=lambda c, x: tf.where(x > 0, *c.with_constant(x)),
    choose=lambda c, x, y: tf.where(x < y, x, y),
    clip=lambda c, x: tf.clip_by_value(x, 0, c.of(1, 3)),
)
steps("f", jumps=True, cancels=True, truncate=lambda c, x: tf.cast(finite(x), tf.int32))
steps("f", jumps=True, cancels=True, floor_of_ratio=lambda c, x: tf.floor(41.0 / x))


def finite(x):
    return tf.where(tf.math.is_finite(x), x, tf.zeros_like(x))


# Reductions and searches


def running(function):
    return lambda c, x: function(x, c.axis(), c.flag(), c.flag())


def top_k(c, x):
    return tf.math.top_k(finite(x) if x.dtype.is_floating else x, c.of(0, 1, 2))[c.of(0, 1)]


def segments(c, x):
    name = c.of("sum", "max", "min")
    ids = tf.range(tf.shape(x)[0]) * 2 % 4 - 1
    return getattr(tf.math, f"unsorted_segment_{name}")(x, ids, 3)


steps("fi", **reductions("Sum Mean"), cumsum=running(tf.cumsum), exact=False, cancels=True)
steps("f", **reductions("Prod"), exact=False, cancels=True)
steps("f", cumprod=running(tf.math.cumprod), exact=False, cancels=True, until="export")
steps("fi", **reductions("Max Min"), jumps=True)
steps("b", **reductions("All Any"))
steps("fi", segments=segments, exact=False, jumps=True, cancels=True)
steps(
    "fi",
    jumps=True,
    arg=lambda c, x: c.of(tf.argmax, tf.argmin)(x, c.axis(), c.of(tf.int32, tf.int64)),
    top_k=top_k,
)
steps(
    "fi",
    jumps=True,
    until="eager",
    unique=lambda c, x: tf.unique(tf.reshape(x, [-1]))[c.of(0, 1)],
    boolean_mask=lambda c, x: tf.boolean_mask(x, x > 0),
    places=lambda c, x: tf.where(x > 0),
)

# Shapes, slices and indices


def strided_slice(c, x):
    def bound():
        return c.of(None, None, 0, 1, 2, -1, -2, 9, -9, c.size(x) - 2, c.size(x) // 2)

    def item():
        return c.of(0, -1, None, *[slice(bound(), bound(), c.of(None, None, 2, -1, -2))] * 4)

    return x[(*[...] * c.flag(), *(item() for _ in range(c.randint(1, c.rank))))]


def pad(c, x):
    pairs = [[c.of(0, 0, 1, 2), c.of(0, 1, c.size(x) % 2)] for _ in range(c.rank)]
    mode = c.of("CONSTANT", "CONSTANT", "REFLECT", "SYMMETRIC")
    value = False if x.dtype.is_bool else c.constant(x.dtype)
    return tf.pad(x, tf.reshape(pairs, [c.rank, 2]), mode, value)


def squeeze_one_of_two(c, x):
    first, second = c.randint(0, c.rank), c.randint(0, c.rank + 1)
    return tf.squeeze(tf.expand_dims(tf.expand_dims(x, first), second), second)


def gather(c, x):
    axis = c.axis()
    return tf.gather(x, c.indices(tf.shape(x)[axis]), axis=axis)


def scatter(c, x):
    indices = c.indices(tf.shape(x)[0])
    updates = tf.gather(tf.reverse(x, [0]), indices)
    if c.flag():
        return tf.scatter_nd(indices[:, None], updates, tf.shape(x))
    name = c.of("add", "sub", "max", "min")
    return getattr(tf, f"tensor_scatter_nd_{name}")(x, indices[:, None], updates)


def sizes(c, x):
    """Arithmetic that the converter does on Python's integers."""
    n, m, k = c.size(x), c.size(x), c.of(2, 3, -2)
    as_float = tf.cast(n, tf.float32)
    return c.of(
        lambda: -(-n // k),
        lambda: (n - 5) % k,
        lambda: (n - 5) // k * m,
        lambda: tf.maximum(n - 3, 0) + tf.minimum(m, 2),
        lambda: tf.where(n > 3, m, -n),
        lambda: tf.abs(n - 5),
        lambda: tf.cast(tf.math.ceil(as_float / k), tf.int32),
        lambda: tf.cast(as_float * c.of(0.5, -1.5, 0.7), tf.int32),
        lambda: tf.floor(as_float / 2 - 1),
        lambda: 1 / as_float,
        lambda: tf.logical_or(tf.equal(n, 1), tf.logical_not(m < 3)),
        lambda: tf.reduce_prod(tf.shape(x)) - tf.size(x) + tf.shape(x),
        lambda: tf.range(n - 3, m + 3, abs(k)),
        lambda: tf.broadcast_dynamic_shape(tf.shape(x)[-1:], [m]),
    )()


steps(
    "fib",
    strided_slice=strided_slice,
    other_slice=strided_slice,
    slice=lambda c, x: tf.slice(x, tf.shape(x) // 2, [c.of(-1, 0, 1) for _ in range(c.rank)]),
    pad=pad,
    expand=lambda c, x: tf.expand_dims(x, c.axis(1)),
    squeeze=lambda c, x: tf.squeeze(x, c.axis()),
    squeeze_one_of_two=squeeze_one_of_two,
    transpose=lambda c, x: tf.transpose(x, c.sample(range(c.rank), c.rank)),
    reshape=lambda c, x: tf.reshape(x, c.of([-1], [c.size(x), -1], [-1, 1], [1, tf.size(x)])),
    tile=lambda c, x: tf.tile(x, [c.of(1, 1, 2, 0) for _ in range(c.rank)]),
    reverse=lambda c, x: tf.reverse(x, c.axes()),
    roll=lambda c, x: tf.roll(x, c.of(1, -2, 9), c.axis()),
    stack=lambda c, x, y: tf.stack([x, y], c.axis(1)),
    concat=lambda c, x, y: tf.concat([x, y], c.axis()),
    split=lambda c, x: tf.split(x, c.of(2, [1, -1], [-1, 0]), c.axis())[c.of(0, 1)],
    broadcast=lambda c, x: tf.broadcast_to(x, tf.concat([[2], tf.shape(x)], 0)),
    gather=gather,
    gather_nd=lambda c, x: tf.gather_nd(x, c.indices(tf.shape(x)[0])[:, None]),
    row=lambda c, x: x[tf.reduce_sum(c.indices(tf.shape(x)[0], 1)) - 1],
    sizes=sizes,
    other_sizes=sizes,
)
steps(
    "fi",
    frame=lambda c, x: tf.signal.frame(x, c.of(2, 3), c.of(1, 2), c.flag(), axis=c.axis()),
    fill=lambda c, x: tf.fill(tf.shape(x), c.constant(x.dtype)),
    band=lambda c, x: tf.linalg.band_part(x, c.of(-1, 0, 1), c.of(-1, 0, 1)),
    reverse_sequence=lambda c, x: tf.reverse_sequence(
        x, tf.range(tf.shape(x)[0]) % (tf.shape(x)[1] + 1), 1, 0
    ),
)
steps("fi", scatter=scatter, exact=False, jumps=True, cancels=True)
steps("i", one_hot=lambda c, x: tf.one_hot(x, c.of(1, 3), axis=c.randint(-1, c.rank)))

# Layers, whose patterns the converter recognises


def dense(c, x):
    kernel = c.weights([tf.shape(x)[-1], 2], x.dtype)
    return tf.tensordot(x, kernel, 1) + c.weights(c.of([2], [1, 2], []), x.dtype)


def normalize(c, x):
    axes = c.of([c.rank - 1], list(range(c.rank - 1)), c.axes())
    mean, variance = tf.nn.moments(x, axes, keepdims=c.of(True, True, False))
    shape = c.of([], [1], tf.shape(x)[-1:], [1] * c.rank)
    scale, offset = (c.of(None, c.weights(shape, x.dtype)) for _ in range(2))
    return tf.nn.batch_normalization(x, mean, variance, offset, scale, 0.1)


def convolve(c, x):
    kernel = c.weights([*[c.of(1, 2, 3)] * (c.rank - 2), tf.shape(x)[-1], 2], x.dtype)
    # TensorFlow's kernels may crash on an empty input.
    x = tf.debugging.check_numerics(x, "x") if c.flag() else x
    tf.debugging.assert_positive(tf.size(x))
    return tf.nn.convolution(x, kernel, c.of(1, 2), "SAME")


def pool(c, x):
    tf.debugging.assert_positive(tf.size(x))
    window = [2] * (c.rank - 2)
    return tf.nn.pool(finite(x), window, c.of("MAX", "AVG"), [c.of(1, 2)] * len(window), "SAME")


def of_rank(ranks, function):
    return lambda c, x: function(c, x if c.rank in ranks else tf.ensure_shape(x, [None] * ranks[0]))


steps(
    "f",
    exact=False,
    cancels=True,
    dense=dense,
    matmul=lambda c, x, y: tf.matmul(x, y, *c.of((True, False), (False, True))),
    normalize=normalize,
    other_normalize=normalize,
    gelu=lambda c, x: tf.nn.gelu(x, c.flag()),
    silu=lambda c, x: x * tf.sigmoid(x),
    logsumexp=lambda c, x: tf.reduce_logsumexp(x, c.axis()),
    convolve=of_rank((3, 4), convolve),
)
steps("f", pool=of_rank((3, 4), pool), exact=False, jumps=True, cancels=True)

# Less common ops


def labels(c, x):
    return tf.abs(c.weights(tf.shape(x)[:-1], tf.int32)) % tf.shape(x)[-1]


def resize(c, x):
    tf.debugging.assert_positive(tf.size(x))
    method = c.of("bilinear", "nearest", "bicubic", "area")
    return tf.image.resize(finite(x), [c.of(1, 3, c.size(x) + 1), c.of(2, 5)], method)


def stitch(c, x):
    rows = tf.range(tf.shape(x)[0])
    return tf.dynamic_stitch([rows, rows // 2], [x, x + x])


def blocks(c, x):
    pads = [[1, (tf.shape(x)[1] + 1) % 2]]
    return tf.batch_to_space(tf.space_to_batch(x, [2], pads), [2], [[c.of(0, 1), 0]])


def search(c, x):
    rows = tf.reshape(finite(x) if x.dtype.is_floating else x, [1, -1])
    return tf.searchsorted(tf.sort(rows), rows, c.of("left", "right"))


def sparse_round_trip(c, x):
    sparse = tf.sparse.from_dense(x)
    return tf.sparse.to_dense(c.of(tf.sparse.transpose, tf.sparse.reorder)(sparse))


def ragged_round_trip(c, x):
    lengths = tf.range(tf.shape(x)[0]) % (tf.shape(x)[1] + 1)
    return tf.RaggedTensor.from_tensor(x, lengths).to_tensor(c.constant(x.dtype))


steps(
    "f",
    exact=False,
    cancels=True,
    einsum=lambda c, x, y: tf.einsum(c.of("...i,...i", "i...,j...->...ji", "...ij,...kj"), x, y),
    cross_entropy=lambda c, x: tf.nn.softmax_cross_entropy_with_logits(
        tf.abs(c.weights(tf.shape(x), x.dtype)), x
    ),
    sparse_cross_entropy=lambda c, x: tf.nn.sparse_softmax_cross_entropy_with_logits(
        labels(c, x), x
    ),
    l2_normalize=lambda c, x: tf.math.l2_normalize(x, c.axis(), 0.01),
    bias_add=lambda c, x: tf.nn.bias_add(x, c.weights(tf.shape(x)[-1:], x.dtype)),
    linspace=lambda c, x: tf.linspace(x, x + 1, c.of(1, 3), axis=c.of(0, -1)),
    float_range=lambda c, x: tf.range(0.5, tf.cast(c.size(x), tf.float32) + 1, c.of(1.0, 0.5)),
    resize=of_rank((3, 4), resize),
    **unary("Erfc Cosh Sinh"),
    running_logsumexp=lambda c, x: running(tf.math.cumulative_logsumexp)(c, finite(x)),
    norm=lambda c, x: tf.math.reduce_euclidean_norm(x + 0.125, c.axis()),
)
steps("f", **unary("Asin Acosh Atanh"), exact=False, jumps=True, cancels=True)
steps(
    "f",
    exact=False,
    jumps=True,
    cancels=True,
    until="export",
    lgamma=lambda c, x: tf.math.lgamma(x * x + 0.5),
    **unary("Erfinv BesselI0e"),
)
steps(
    "fi",
    jumps=True,
    select_rows=lambda c, x: raw.Select(condition=tf.range(tf.shape(x)[0]) > 0, x=x, y=x + x),
    clip_op=lambda c, x: raw.ClipByValue(t=x, clip_value_min=0, clip_value_max=c.of(1, 3)),
    diag=lambda c, x: tf.linalg.diag(x),
    diag_part=lambda c, x: tf.linalg.diag_part(x, k=c.of(0, 1, -1)),
    batch_gather=lambda c, x: tf.gather(x, labels(c, x), axis=-1, batch_dims=c.rank - 1),
    repeat=lambda c, x: tf.repeat(x, c.of(0, 2), c.axis()),
)
steps(
    "fi",
    jumps=True,
    until="eager",
    blocks=blocks,
    stitch=stitch,
    search=search,
    bucketize=lambda c, x: raw.Bucketize(input=x, boundaries=[-1, 0.1, 2]),
    in_top_k=lambda c, x: tf.math.in_top_k(labels(c, x), x, c.of(1, 2)),
    sparse_round_trip=sparse_round_trip,
    ragged_round_trip=ragged_round_trip,
    sorted_segments=lambda c, x: c.of(tf.math.segment_max, tf.math.segment_min)(
        x, tf.range(tf.shape(x)[0]) // 2 * 2
    ),
    through_a_half=lambda c, x: tf.cast(
        tf.cast(x, c.of(tf.half, tf.bfloat16)) * c.of(3, 0.1), tf.float32
    ),
)

# Branches and loops


def like(x, rows):
    """After no steps, a graph does not know the free sizes of its rows."""
    return tf.reshape(rows, tf.shape(x))


def count_up(c, x):
    """Reads all the rows but some, as a recurrent layer does."""
    rows = tf.TensorArray(x.dtype, tf.shape(x)[0], element_shape=x.shape[1:]).unstack(x)
    count = tf.shape(x)[0] - c.of(0, 1)
    step = lambda i, total: (i + 1, total * 0.5 + rows.read(i))  # noqa: E731
    return tf.while_loop(lambda i, _: i < count, step, (0, tf.zeros(tf.shape(x)[1:], x.dtype)))[1]


steps(
    "f",
    exact=False,
    cancels=True,
    branch_on_a_size=traced(lambda c, x: tf.cond(c.size(x) > 3, lambda: x * 2, lambda: x - 1)),
    map_rows=traced(lambda c, x: like(x, tf.map_fn(lambda row: row * 2 + 1, x))),
    scan=traced(lambda c, x: like(x, tf.scan(tf.add, x, tf.reduce_sum(x, 0), reverse=c.flag()))),
    count_up=traced(count_up),
)
steps(
    "fi",
    jumps=True,
    branch=traced(lambda c, x: tf.cond(tf.reduce_any(x > 2), lambda: x, lambda: x + x)),
)
