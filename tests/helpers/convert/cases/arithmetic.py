"""Elementwise arithmetic, reductions and linear algebra."""

import math

import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, each, gradient_of, ids, normal, raw, ties, unit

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
case(
    "accumulated sums",
    lambda x, y: raw.AccumulateNV2(inputs=[x, y], shape=[3]),
    normal(3),
    normal(3),
    gradients=False,
)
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
    "fake quantisation with bounds in the wrong order",
    lambda x, low, high: tf.quantization.fake_quant_with_min_max_vars(x, low, high, 4),
    torch.linspace(-2, 2, 9),
    torch.tensor(0.9),
    torch.tensor(-0.4),
)
case(
    "other fake quantisation",
    lambda x, high: [
        tf.quantization.fake_quant_with_min_max_args(x, -1, 0.5, 3, True),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(x, -high / 2, high),
    ],
    normal(9, 3),
    unit(3),
)
case(
    "gradients of arithmetic",
    gradient_of(lambda x, y: [tf.sqrt(x) * y, tf.math.rsqrt(x), 1 / tf.math.reciprocal(x)]),
    unit(2, 3),
    unit(3),
)
case("old gradient", lambda y, dy: raw.InvGrad(y=y, dy=dy), unit(3), normal(3), gradients=False)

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
case("of no floats", each("Max Min", "input", axis=0), normal(0, 2), gradients=False)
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
for _is_free in False, True:

    def _dense_layers(x, kernel, bias):
        x = tf.ensure_shape(x, [None, None, 4, 4])
        kernel, bias = tf.ensure_shape(kernel, [4, 4, 4]), tf.ensure_shape(bias, [4, 4])
        return [
            tf.tensordot(x, kernel[0], 1) + bias[0],
            tf.tensordot(x, kernel[0], [[2], [0]]) + bias[0],
            tf.tensordot(x, kernel[0], 1) + bias,
            tf.einsum("abcd,def->abcef", x, kernel) + bias,
            tf.einsum("abcd,cde->abe", x, kernel) + bias[0],
            tf.einsum("abcd,dce->abe", x, kernel) + bias[0],
            tf.einsum("abcd,cde->bae", x, kernel),
            x[0, 0] @ kernel[0] + x[1, 0] @ kernel[1] + bias[0],
            x[0, 0] @ kernel[0] + x[1, 0, :1] @ kernel[1] + bias[0],
        ]

    _INPUTS = normal(2, 3, 4, 4), normal(4, 4, 4), normal(4, 4)
    case(f"dense layers, free={_is_free}", _dense_layers, *_INPUTS, is_free=_is_free)
case(
    "tensor diagonals",
    lambda x: [tf.linalg.tensor_diag(x), tf.linalg.tensor_diag_part(x[..., None, None] * x)],
    normal(2, 3),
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
case("norm of zeros", lambda x: tf.math.reduce_euclidean_norm(x, 1), normal(2, 3).tril(-1))
