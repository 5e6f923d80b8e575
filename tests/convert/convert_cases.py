"""Seeded cases that use every op of the table. Each is a function of TensorFlow's, and its inputs."""

import math
from typing import NamedTuple

import tensorflow as tf
import torch

raw = tf.raw_ops
_generator = torch.Generator().manual_seed(0)


class Case(NamedTuple):
    function: object
    inputs: tuple
    gradients: bool  # false where TensorFlow has none
    is_free: bool  # whether it can be traced with no fixed size


CASES = {}


def case(name, function, *inputs, gradients=True, is_free=True):
    assert name not in CASES
    CASES[name] = Case(function, inputs, gradients, is_free)


def normal(*shape):
    return torch.randn(shape, generator=_generator)


def unit(*shape):
    return torch.rand(shape, generator=_generator) * 0.8 + 0.1


def ids(high, *shape, low=0):
    return torch.randint(low, high, shape, generator=_generator, dtype=torch.int32)


def ties(*shape):
    return ids(3, *shape, low=-2).float()


def each(names, *keywords, **attrs):
    """Calls several raw ops on the same inputs, which take these keywords."""

    def call(*inputs):
        arguments = dict(zip(keywords, inputs, strict=True))
        return [getattr(raw, name)(**arguments, **attrs) for name in names.split()]

    return call


def gradient_of(function):
    """So that the graph holds the gradient ops."""

    def call(*inputs):
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = [tf.sin(y) for y in tf.nest.flatten(function(*inputs))]
        return [tf.convert_to_tensor(x) for x in tape.gradient(outputs, floats)]

    return call


# Arithmetic

case(
    "unary",
    each("Abs Neg Sign Square Exp Expm1 Sin Cos Atan Sinh Cosh Asinh Erf Erfc", "x"),
    normal(3, 4),
)
case("unary at ties", each("Abs Sign Square", "x"), ties(9))
_POSITIVE = "Sqrt Rsqrt Reciprocal Inv Log Log1p Tan Asin Acos Atanh Erfinv Ndtri Lgamma Digamma"
case("unary on (0, 1)", each(f"{_POSITIVE} BesselI0e BesselI1e", "x"), unit(3, 4))
case("acosh", tf.acosh, unit(5) + 1)
case("rounding", each("Floor Ceil Round Rint", "x"), torch.arange(-6, 6) / 2)
case("classes", each("IsNan IsInf IsFinite", "x"), torch.tensor([1, math.nan, -math.inf]))
_BINARY = "Add AddV2 Sub Mul RealDiv Div Pow SquaredDifference FloorMod FloorDiv"
case("binary", each(_BINARY, "x", "y"), unit(3, 1) * 3, unit(4))
case("atan2", tf.atan2, normal(4), normal(4))
case(
    "scalars",
    lambda x: [1 - x, 2 / x, x * 0.1, x**2, x**0.3, 2**x, x > 0.5, x // 0.1],
    torch.tensor([1.0, 0.3]),
)
_INTEGER = "Div FloorDiv FloorMod Mod TruncateDiv TruncateMod BitwiseAnd BitwiseOr BitwiseXor"
case(
    "integers",
    each(f"{_INTEGER} LeftShift RightShift", "x", "y"),
    ids(9, 8, low=-9),
    torch.tensor([3, -4, 40, 2] * 2).int(),
)
case(
    "comparisons",
    each("Less LessEqual Greater GreaterEqual Equal NotEqual", "x", "y"),
    ties(9),
    ties(9),
)
case(
    "unlike shapes",
    each("Equal NotEqual", "x", "y", incompatible_shape_error=False),
    ties(2),
    ties(3),
    gradients=False,
)
case(
    "logic",
    lambda x, y, n: [x & y, x | y, ~x, raw.Invert(x=n)],
    normal(8) > 0,
    normal(8) > 0,
    ids(9, 3),
)
case("sums of several", lambda x, y: tf.add_n([x, y, x]), normal(3), normal(3))
case("extremes at ties", each("Maximum Minimum", "x", "y"), ties(4, 6), ties(6))
case(
    "extremes with scalars",
    lambda x: [tf.maximum(x, 0), tf.maximum(0.0, x), tf.minimum(x, 1)],
    ties(20),
)
case(
    "extremes of NaN",
    each("Maximum Minimum", "x", "y"),
    *torch.tensor([[math.nan, 1], [2, math.nan]]),
    gradients=False,
)
case(
    "clip",
    lambda x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=1.0),
    ties(20),
    gradients=False,
)
case("safe at zero", each("DivNoNan MulNoNan", "x", "y"), ties(20), ties(20))
case("safe logarithms", each("Xdivy Xlogy Xlog1py", "x", "y"), ties(20), unit(20))
case(
    "select",
    lambda c, x, y: [tf.where(c, x, y), tf.where(c, 1.0, 2.0), raw.Select(condition=c, x=x, y=y)],
    normal(3) > 0,
    normal(3, 3),
    normal(3, 3),
)
case(
    "casts",
    lambda x: [tf.cast(x, to) for to in ("int32", "bool", "float64", "int8")],
    normal(9) * 3,
)
case(
    "bitcasts",
    lambda x: [tf.bitcast(x, "int32"), tf.bitcast(x, "uint8"), tf.bitcast(x, "int64")],
    normal(3, 2),
    gradients=False,
)
case(
    "complex",
    lambda x, y: [
        f(tf.math.conj(tf.complex(x, y)))
        for f in (tf.abs, tf.math.real, tf.math.imag, tf.math.angle)
    ],
    normal(4),
    normal(4),
)
case(
    "fake quantisation",
    lambda x, low, high: tf.quantization.fake_quant_with_min_max_vars(x, low, high, 4),
    normal(40),
    torch.tensor(-0.7),
    torch.tensor(1.1),
)
case(
    "gradients of arithmetic",
    gradient_of(lambda x, y: [tf.sqrt(x) * y, tf.math.rsqrt(x), 1 / tf.math.reciprocal(x)]),
    unit(2, 3),
    unit(3),
)
case("old gradient", lambda y, dy: raw.InvGrad(y=y, dy=dy), unit(3), normal(3), gradients=False)

# Activations

_ACTIVATIONS = each("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu", "features")
case("activations", _ACTIVATIONS, torch.arange(-4.0, 8))
case(
    "gradients of activations",
    gradient_of(lambda x: [_ACTIVATIONS(x), tf.tanh(x), tf.sigmoid(x)]),
    normal(9),
    gradients=False,
)
case(
    "spelled activations",
    lambda x: [tf.nn.silu(x), tf.nn.gelu(x), tf.nn.gelu(x, True), tf.tanh(x)],
    normal(9),
)
case(
    "biases",
    lambda x, b: [
        tf.nn.bias_add(x, b),
        tf.nn.bias_add(x, b, "NCHW"),
        raw.BiasAddV1(value=x, bias=b),
    ],
    normal(2, 3, 2, 3),
    normal(3),
)
case("gradient of a bias", gradient_of(tf.nn.bias_add), normal(2, 3), normal(3))
case("softmax", each("Softmax LogSoftmax", "logits"), normal(2, 3, 4))
case(
    "losses",
    lambda x, y, n: [
        tf.nn.softmax_cross_entropy_with_logits(y, x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(n, x),
        tf.nn.l2_loss(x),
    ],
    normal(3, 4),
    unit(3, 4),
    ids(4, 3),
)

# Reductions

for _axes in [], [1], [0, -1]:
    _options = {"axis": tf.constant(_axes, tf.int32), "keep_dims": len(_axes) == 1}
    case(
        f"reductions over {_axes}",
        each("Sum Mean Prod Max Min", "input", **_options),
        ties(3, 4, 2),
    )
    case(
        f"of integers over {_axes}",
        each("Sum Mean Prod Max Min", "input", **_options),
        ids(4, 3, 4, 2, low=-4),
    )
    case(f"of bools over {_axes}", each("All Any", "input", **_options), normal(3, 4, 2) > -1)
case("of no integers", each("Max Min", "input", axis=0), ids(3, 0))
case("norm", each("EuclideanNorm", "input", axis=1), normal(3, 4))
case(
    "arg",
    each("ArgMax ArgMin", "input", dimension=1, output_type=tf.int32),
    ties(5, 6),
    gradients=False,
)
for _flags in (False, False), (True, False), (True, True):
    case(
        f"running {_flags}",
        each(
            "Cumsum Cumprod CumulativeLogsumexp",
            "x",
            axis=1,
            exclusive=_flags[0],
            reverse=_flags[1],
        ),
        unit(2, 4),
        gradients=not _flags[0],
    )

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

# Linear algebra

case(
    "products",
    lambda a, b: [
        a @ b,
        tf.matmul(a, b, True, True),
        tf.nn.bias_add(a @ b, b[0]),
        tf.linalg.cross(a, b),
    ],
    normal(3, 3),
    normal(3, 3),
)
case(
    "batched products",
    lambda a, b: [
        each("BatchMatMul BatchMatMulV2", "x", "y", adj_y=True)(a, a),
        raw.BatchMatMulV3(x=a, y=b, Tout=tf.float32),
        tf.einsum("...ij,jk->k...i", a, b),
        tf.tensordot(a, b, 1),
    ],
    normal(2, 3, 4),
    normal(4, 5),
)
case(
    "diagonals",
    lambda x: [
        tf.linalg.band_part(x, 1, -1),
        tf.linalg.band_part(x, -1, 0),
        tf.linalg.diag(x, k=1, padding_value=2),
        tf.linalg.diag_part(x),
        tf.linalg.set_diag(x, x[..., 0]),
    ],
    normal(2, 3, 3),
)
case(
    "old diagonals",
    lambda x: [
        raw.MatrixDiag(diagonal=x),
        raw.MatrixDiagPart(input=x),
        raw.MatrixSetDiag(input=x, diagonal=x[0]),
        raw.MatrixDiagV2(diagonal=x, k=0, num_rows=-1, num_cols=-1, padding_value=0.0),
        raw.MatrixDiagPartV2(input=x, k=0, padding_value=0.0),
        raw.MatrixSetDiagV2(input=x, diagonal=x[0], k=0),
    ],
    normal(3, 3),
)
case(
    "solving",
    lambda a, b: [
        tf.linalg.inv(a),
        tf.linalg.solve(a, b, True),
        tf.linalg.triangular_solve(a, b),
        tf.linalg.triangular_solve(a, b, adjoint=True),
        tf.linalg.det(a),
        tf.linalg.slogdet(a)[1],
        tf.linalg.cholesky(a @ tf.transpose(a)),
    ],
    normal(3, 3) + 3 * torch.eye(3),
    normal(3, 2),
)
case(
    "Fourier",
    lambda x: [
        tf.abs(f(tf.complex(x, x * x)))
        for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d)
    ],
    normal(2, 4),
)
case(
    "real Fourier",
    lambda x: [
        tf.signal.irfft(tf.signal.rfft(x, [8]) ** 2),
        tf.signal.irfft2d(tf.signal.rfft2d(x)),
        tf.abs(tf.signal.stft(x, 4, 2)),
    ],
    normal(2, 2, 6),
    is_free=False,
)
case(
    "real Fourier in 3-D",
    lambda x: tf.signal.irfft3d(tf.signal.rfft3d(x)),
    normal(2, 2, 4),
    gradients=False,
)

# Convolutions and pooling

_CONVOLUTIONS = {
    "conv2d": (
        lambda x, f: [
            tf.nn.conv2d(x, f, 2, "SAME"),
            tf.nn.conv2d(x, f, [1, 2], [[0, 0], [1, 2], [0, 1], [0, 0]]),
        ],
        normal(2, 6, 5, 3),
        normal(3, 2, 3, 4),
    ),
    "depthwise": (
        lambda x, f: tf.nn.depthwise_conv2d(x, f, [1, 2, 2, 1], "SAME"),
        normal(2, 6, 5, 3),
        normal(3, 3, 3, 2),
    ),
    "conv3d": (
        lambda x, f: tf.nn.conv3d(x, f, [1, 2, 1, 2, 1], "SAME"),
        normal(1, 4, 3, 4, 2),
        normal(2, 2, 3, 2, 3),
    ),
}
for _name, (_function, *_inputs) in _CONVOLUTIONS.items():
    case(_name, _function, *_inputs)
    case(f"gradient of {_name}", gradient_of(_function), *_inputs)
case(
    "dilated",
    lambda x, f: [
        tf.nn.atrous_conv2d(x, f, 2, "SAME"),
        tf.nn.conv2d(x, f, 1, "VALID", dilations=2),
    ],
    normal(1, 6, 7, 2),
    normal(3, 3, 2, 2),
    gradients=False,
    is_free=False,
)
case(
    "transposed",
    lambda x, f: tf.nn.conv2d_transpose(x, f, [tf.shape(x)[0], 6, 8, 2], 2),
    normal(2, 3, 4, 3),
    normal(3, 3, 2, 3),
)
for _name, _input in ("2d", normal(2, 5, 6, 3)), ("3d", normal(1, 4, 5, 4, 2)):

    def _pools(x):
        return [tf.nn.max_pool(x, 3, 2, "SAME"), tf.nn.avg_pool(x, 2, 1, "SAME")]

    case(f"pools {_name}", _pools, _input)
    case(f"gradient of pools {_name}", gradient_of(_pools), _input)
    case(
        f"second gradient of pools {_name}",
        gradient_of(gradient_of(_pools)),
        _input,
        gradients=False,
    )
case(
    "other pools",
    lambda x: [
        raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 1, 2, 1], padding="VALID"),
        tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"),
        tf.nn.max_pool2d(x, 3, 1, [[0, 0], [1, 0], [1, 1], [0, 0]]),
    ],
    normal(2, 5, 6, 3),
)

# Normalisation

_BATCH_NORM = normal(2, 3, 3, 4) * 2 + 5, unit(4), normal(4), normal(4) + 5, unit(4) * 4
for _is_training in True, False:

    def _fused(x, scale, offset, mean, variance, is_training=_is_training):
        call = each(
            "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
            "x",
            "scale",
            "offset",
            "mean",
            "variance",
            is_training=is_training,
            exponential_avg_factor=0.25,
        )
        return [
            outputs[:3]
            for outputs in call(
                x, scale, offset, tf.stop_gradient(mean), tf.stop_gradient(variance)
            )
        ]

    def _only_y(x, scale, offset, fused=_fused):
        return [
            outputs[0] for outputs in fused(x, scale, offset, *map(tf.constant, _BATCH_NORM[3:]))
        ]

    case(f"fused batch norm, training={_is_training}", _fused, *_BATCH_NORM, gradients=False)
    case(f"its result, training={_is_training}", _only_y, *_BATCH_NORM[:3])
    case(
        f"its gradient, training={_is_training}",
        gradient_of(_only_y),
        *_BATCH_NORM[:3],
        gradients=False,
    )
case(
    "spelled batch norm",
    lambda x, scale, offset, mean, variance: [
        tf.nn.batch_normalization(x, mean, variance, a, b, 1e-3)
        for a in (offset, None)
        for b in (scale, None)
    ],
    *_BATCH_NORM,
)
case(
    "spelled moments",
    lambda x, scale, offset: (
        [
            tf.nn.batch_normalization(
                x, *tf.nn.moments(x, axes, keepdims=keep), offset, scale, 1e-3
            )
            for axes, keep in [([0, 1, 2], False), ([3], True), ([1, 2], True)]
        ]
        + [tf.nn.moments(x, [0])]
    ),
    *_BATCH_NORM[:3],
)
case(
    "local response",
    lambda x: tf.nn.local_response_normalization(x, 1, 2, 0.5, 0.75),
    normal(1, 2, 2, 5),
)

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
        (x * dense[0] / 3.0).values,
    ]


case("sparse tensors", _sparse, torch.tensor([[2, 1], [0, 2], [2, 0]]), normal(3), normal(4, 3))
case(
    "ragged tensors",
    lambda x, n: [
        (rows := tf.RaggedTensor.from_row_lengths(x, n)).to_tensor(),
        rows.to_tensor(1.0, shape=[4, 2, 2]),
        raw.RaggedRange(starts=1, limits=n, deltas=1),
    ],
    normal(5, 2),
    torch.tensor([3, 0, 2]),
    gradients=False,
)

# Images

_CORNERS = {"align_corners": True}, {"half_pixel_centers": True}, {}
case(
    "resizes",
    lambda x: [
        each(
            "ResizeBilinear ResizeNearestNeighbor ResizeBicubic", "images", size=[7, 3], **corners
        )(x)
        for corners in _CORNERS
    ],
    normal(1, 4, 5, 2),
)
case(
    "resize by area",
    lambda x: [
        raw.ResizeArea(images=x, size=tf.shape(x)[1:3] - 2, align_corners=flag)
        for flag in (False, True)
    ],
    normal(1, 5, 7, 2),
    gradients=False,
)
case(
    "gradient of resizes",
    gradient_of(lambda x: [tf.image.resize(x, [5, 7], how) for how in ("bilinear", "nearest")]),
    normal(1, 3, 4, 2),
    gradients=False,
)
case(
    "blocks and patches",
    lambda x: [
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 1, 1], "SAME"),
    ],
    normal(1, 4, 4, 4),
)
case("contrast", lambda x: tf.image.adjust_contrast(x, 1.5), normal(2, 3, 3, 3), gradients=False)
case(
    "crops",
    lambda x, boxes, i: [
        tf.image.crop_and_resize(x, boxes, i, size, extrapolation_value=3)
        for size in ([3, 4], [1, 2])
    ],
    normal(2, 5, 6, 2),
    unit(3, 4) * 1.3,
    ids(2, 3),
)
case(
    "suppression",
    lambda boxes, scores: [
        raw.NonMaxSuppressionV2(boxes=boxes, scores=scores, max_output_size=4, iou_threshold=0.2),
        tf.image.non_max_suppression(boxes, scores, 20, 0.1, 0.3),
        tf.image.non_max_suppression_with_scores(boxes, scores, 20, 0.1),
        raw.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=20,
            iou_threshold=0.1,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        ),
    ],
    unit(12, 4),
    unit(12),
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

# Checks

case(
    "checks",
    lambda x: [
        tf.debugging.check_numerics(x, "x"),
        raw.CheckNumericsV2(tensor=x, message="x"),
        x * tf.stop_gradient(x),
    ],
    normal(3),
)
case("no gradient", lambda x: raw.PreventGradient(input=x), normal(3), gradients=False)
