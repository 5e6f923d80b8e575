"""Elementwise arithmetic, comparisons and casts."""

import functools
import operator
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import Value, helper, tfops, torch
from torch_tfops.convert._table.registry import Operand, binary, op, unary

unary(Abs=torch.abs, Neg=torch.neg, Sign=tfops.sign, Square=tfops.square, Sqrt=tfops.sqrt)
unary(Rsqrt=tfops.rsqrt, Reciprocal=tfops.reciprocal, Inv=tfops.reciprocal)
unary(Exp=torch.exp, Expm1=torch.expm1, Log=torch.log, Log1p=torch.log1p)
unary(Sin=tfops.sin, Cos=torch.cos, Tan=torch.tan, Asin=torch.asin, Acos=torch.acos)
unary(Atan=torch.atan, Sinh=torch.sinh, Cosh=torch.cosh)
unary(Asinh=torch.asinh, Acosh=torch.acosh, Atanh=torch.atanh)
unary(Erf=torch.erf, Erfc=torch.erfc, Erfinv=torch.erfinv, Ndtri=torch.special.ndtri)
unary(Lgamma=torch.lgamma, Digamma=torch.digamma)
unary(BesselI0e=torch.special.i0e, BesselI1e=torch.special.i1e)
unary(Floor=torch.floor, Ceil=torch.ceil, Round=tfops.round, Rint=tfops.rint)
unary(IsNan=torch.isnan, IsInf=torch.isinf, IsFinite=torch.isfinite)
unary(LogicalNot=operator.invert, Invert=operator.invert, Conj=torch.conj_physical)

binary(Operand, Less=operator.lt, LessEqual=operator.le)
binary(Operand, Greater=operator.gt, GreaterEqual=operator.ge)
binary(Tensor, LogicalAnd=operator.and_, LogicalOr=operator.or_)
binary(Tensor, BitwiseAnd=operator.and_, BitwiseOr=operator.or_, BitwiseXor=operator.xor)
binary(Tensor, RightShift=tfops.right_shift, SquaredDifference=tfops.squared_difference)
binary(Tensor, FloorMod=torch.remainder)
binary(Tensor, SqrtGrad=tfops.sqrt_grad, RsqrtGrad=tfops.rsqrt_grad)
binary(Tensor, ReciprocalGrad=tfops.reciprocal_grad, InvGrad=tfops.reciprocal_grad)


@op("Add", "AddV2")
def add(x: Operand, y: Operand) -> Any:
    if _is_at_risk(y, x, 0):
        x, y = y, x
    return exactly(x, "add", _constant(y)) if _is_at_risk(x, y, 0) else x + y


@op("Sub")
def subtract(x: Operand, y: Operand) -> Any:
    return exactly(x, "sub", _constant(y)) if _is_at_risk(x, y, 0) else x - y


@op("Mul")
def multiply(x: Operand, y: Operand) -> Any:
    if _is_at_risk(y, x, 1):
        x, y = y, x
    return exactly(x, "mul", _constant(y)) if _is_at_risk(x, y, 1) else x * y


def _constant(x: Any) -> Any:
    """The value of a scalar constant, which may have come as a tensor."""
    return x.node.meta.get("constant") if isinstance(x, Value) else x


def _is_at_risk(x: Any, y: Any, neutral: int) -> bool:
    """Whether `x` is a tensor, and `y` a constant that ONNX export would take for `neutral`."""
    is_tensor, number = isinstance(x, Value) and x.static.dtype is not None, _constant(y)
    margin = 2e-5 if neutral else 2e-8
    return is_tensor and isinstance(number, float) and 0 < abs(number - neutral) < margin


@helper
def exactly(x: Any, method: str, number: float) -> Tensor:
    """ONNX export drops a scalar term near 0, such as an epsilon, and a scalar factor near 1."""
    if not torch.compiler.is_exporting():
        return getattr(x, method)(number)
    return getattr(x.unsqueeze(0), method)(x.new_tensor([number])).squeeze(0)


@op("Equal")
def equal(x: Operand, y: Operand, *, incompatible_shape_error: bool) -> Any:
    return x == y if incompatible_shape_error else equal_if_comparable(x, y)


@op("NotEqual")
def not_equal(x: Operand, y: Operand, *, incompatible_shape_error: bool) -> Any:
    return x != y if incompatible_shape_error else ~equal_if_comparable(x, y)


@helper
def equal_if_comparable(x: Any, y: Any) -> Any:
    """A single False, if the shapes do not broadcast."""
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        sizes = zip(x.shape[::-1], y.shape[::-1], strict=False)
        if any(m != n and m != 1 and n != 1 for m, n in sizes):
            return x.new_zeros((), dtype=torch.bool)
    return x == y


@op("AddN", "AccumulateNV2")
def add_n(inputs: list[Tensor], *, shape: Any = None) -> Tensor:
    return functools.reduce(operator.add, inputs)


@op("Pow")
def power(x: Tensor, y: Operand) -> Tensor:
    return x**y if isinstance(y, float) and y in (1, 2, 3, 4) else tfops.pow(x, y)


@op("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x / y if x.dtype.is_floating_point or x.dtype.is_complex else truncate_divide(x, y)


@op("RealDiv")
def real_divide(x: Tensor, y: Operand) -> Tensor:
    """`x` is always a tensor, since torch computes `number / y` as `number * (1 / y)`."""
    return exactly(x, "div", _constant(y)) if _is_at_risk(x, y, 1) else x / y


@op("TruncateDiv")
def truncate_divide(x: Tensor, y: Tensor) -> Tensor:
    return (x / y).trunc() if x.dtype.is_floating_point else truncated_quotient(x, y)


@op("Mod", "TruncateMod")
def truncate_remainder(x: Tensor, y: Tensor) -> Tensor:
    return torch.fmod(x, y) if x.dtype.is_floating_point else x - truncated_quotient(x, y) * y


@helper
def truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    """Of integers. ONNX export would compute `div` with a rounding mode in float32."""
    floor = x // y
    return floor + ((floor < 0) & (floor * y != x)).to(floor.dtype)


@op("FloorDiv")
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    # Torch divides floats as Python does, so that 1 // 0.1 is 9. TensorFlow gives 10.
    return torch.floor(x / y) if x.dtype.is_floating_point else x // y


@op("LeftShift")
def left_shift(x: Tensor, y: Tensor) -> Tensor:
    return torch.bitwise_left_shift(x, y.clamp(0, 8 * x.dtype.itemsize - 1))


@op("Atan2")
@helper
def atan2(y: Tensor, x: Tensor) -> Tensor:
    out = torch.atan2(y, x)
    if not torch.compiler.is_exporting():
        return out
    # ONNX export's formula is wrong at zeros, infinities and NaN. A reciprocal shows a zero's sign.
    ratio = torch.where(y.abs() == x.abs(), (y != 0).to(y.dtype), y.abs() / x.abs())
    angle = torch.where((x < 0) | (1 / x < 0), x.new_tensor(torch.pi) - ratio.atan(), ratio.atan())
    return out + (torch.where((y < 0) | (1 / y < 0), -angle, angle) - out).detach()


@op("DivNoNan")
@helper
def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


@op("MulNoNan")
@helper
def multiply_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """In the gradients too, 0 times an infinity or NaN is 0."""
    is_finite = x.isfinite()
    x = torch.where(y == 0, torch.where(is_finite, x.detach(), 0), x)
    return x * torch.where(is_finite, y, y.detach())


@op("Xdivy")
@helper
def xdivy(x: Tensor, y: Tensor) -> Tensor:
    return torch.where(x == 0, 0, x / torch.where(x == 0, 1, y))


@op("Xlogy")
@helper
def xlogy(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where((x == 0) & ~y.log().isfinite(), 1, y).log()


@op("Xlog1py")
@helper
def xlog1py(x: Tensor, y: Tensor) -> Tensor:
    return x * torch.where((x == 0) & ~y.log1p().isfinite(), 0, y).log1p()


@op("Maximum")
@helper
def maximum(x: Tensor, y: Tensor | float) -> Tensor:
    """`x` gets the whole gradient at a tie, where torch's would give it half, and none at NaN."""
    return torch.where(x >= y, x, torch.where(x != x, x.detach(), y))


@op("Minimum")
@helper
def minimum(x: Tensor, y: Tensor | float) -> Tensor:
    return torch.where(x <= y, x, torch.where(x != x, x.detach(), y))


@op("ClipByValue")
def clip_by_value(t: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return maximum(minimum(t, high), low)


@op("SelectV2")
def select(condition: Tensor, t: Operand, e: Operand) -> Tensor:
    return torch.where(condition, t, e)


@op("Select")
@helper
def select_rows(condition: Tensor, t: Tensor, e: Tensor) -> Tensor:
    """A vector of conditions chooses whole rows."""
    return torch.where(condition[(..., *[None] * (t.ndim - condition.ndim))], t, e)


@op("Cast")
def cast(x: Tensor, *, DstT: torch.dtype) -> Tensor:
    drops_imaginary = x.dtype.is_complex and not DstT.is_complex and DstT != torch.bool
    return (x.real if drops_imaginary else x).to(DstT)


@op("Bitcast")
@helper
def bitcast(input: Tensor, *, type: torch.dtype) -> Tensor:
    if input.dtype.itemsize >= type.itemsize:
        parts = input.contiguous().unsqueeze(-1).view(type)
        return parts if input.dtype.itemsize > type.itemsize else parts.squeeze(-1)
    return input.contiguous().view(type).squeeze(-1)


@op("Complex")
def as_complex(real: Tensor, imag: Tensor, *, Tout: torch.dtype) -> Tensor:
    return torch.complex(real, imag)


@op("ComplexAbs")
def complex_abs(x: Tensor, *, Tout: torch.dtype) -> Tensor:
    return x.abs()


@op("Real")
def real(input: Tensor, *, Tout: torch.dtype) -> Tensor:
    return input.real


@op("Imag")
def imag(input: Tensor, *, Tout: torch.dtype) -> Tensor:
    return input.imag


@op("Angle")
def angle(input: Tensor, *, Tout: torch.dtype) -> Tensor:
    return input.angle()


@op("FakeQuantWithMinMaxArgs")
def fake_quantize_within(
    x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool
) -> Tensor:
    low, high = x.new_full((), min), x.new_full((), max)
    return fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
@helper
def fake_quantize(
    x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool
) -> Tensor:
    """Rounds to a grid that holds 0. The gradient passes straight through, or goes to a bound."""
    first, last = int(narrow_range), 2**num_bits - 1
    scale = ((high - low) / (last - first)).detach()
    zero = (first - low.detach() / scale + 0.5).floor().clamp(first, last)
    start, end = (first - zero) * scale, (last - zero) * scale
    rounded = (
        (x.detach().clamp(max=end).clamp(min=start) - start) * (1 / scale) + 0.5
    ).floor() * scale + start
    below, above = x < start, x > end  # both, if the bounds are in the wrong order
    passing = torch.where(below, low, 0) + torch.where(above, high, torch.where(below, 0, x))
    return torch.where(scale == 0, 0, rounded) + (passing - passing.detach())
