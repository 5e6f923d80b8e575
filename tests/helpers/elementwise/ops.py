import functools

import torch

from tests.helpers.op_info import COMPLEX, FLOATS, INTEGERS, SIGNED, OpInfo, random_tensor

HALVES = FLOATS[:2]
INEXACT, REALS, NUMBERS = (*FLOATS, *COMPLEX), (*FLOATS, *INTEGERS), (*FLOATS, *INTEGERS, *COMPLEX)

# Each gradient op's name in tf.raw_ops, its arguments there, and its dtypes.
GRADIENTS = {
    "sqrt_grad": ("SqrtGrad", ("y", "dy"), INEXACT),
    "rsqrt_grad": ("RsqrtGrad", ("y", "dy"), INEXACT),
    "reciprocal_grad": ("ReciprocalGrad", ("y", "dy"), INEXACT),
    "tanh_grad": ("TanhGrad", ("y", "dy"), INEXACT),
    "sigmoid_grad": ("SigmoidGrad", ("y", "dy"), INEXACT),
    "softplus_grad": ("SoftplusGrad", ("gradients", "features"), FLOATS),
    "softsign_grad": ("SoftsignGrad", ("gradients", "features"), FLOATS),
    "relu_grad": ("ReluGrad", ("gradients", "features"), REALS),
    "relu6_grad": ("Relu6Grad", ("gradients", "features"), REALS),
    "elu_grad": ("EluGrad", ("gradients", "outputs"), FLOATS),
    "selu_grad": ("SeluGrad", ("gradients", "outputs"), FLOATS),
    "leaky_relu_grad": ("LeakyReluGrad", ("gradients", "features", "alpha"), FLOATS),
}


def raw_op(name):
    raw_name, arguments, _ = GRADIENTS[name]

    def call(*args):
        import tensorflow as tf

        return getattr(tf.raw_ops, raw_name)(**dict(zip(arguments, args, strict=False)))

    return call


def _away_from_zero(shape, dtype, device, positive=False):
    """Half types get points where the output is exact, because the gradient comes from it."""
    if dtype in INTEGERS:
        return random_tensor(shape, dtype, device)
    size = 4.0 ** torch.randint(-1, 2, shape) if dtype in HALVES else torch.rand(shape) + 0.7
    if dtype.is_complex:
        return (size * (1j * torch.randn(shape).clamp(-2, 2)).exp()).to(dtype).to(device)
    signs = 1 if positive else torch.arange(size.numel()).view(shape) % 2 * 2 - 1
    return (size * signs).to(dtype).to(device)


_positive = functools.partial(_away_from_zero, positive=True)


def _below_a_half(shape, dtype, device):
    """Where sigmoid's rounded output loses nothing to the subtraction from 1."""
    x = _away_from_zero(shape, dtype, device)
    return -x.abs() if dtype in HALVES else x


def _around_zero(shape, dtype, device):
    """Where selu's rounded output loses little to the addition of its floor."""
    return _away_from_zero(shape, dtype, device) / (32 if dtype in HALVES else 1)


def _like(draw):
    return lambda x: draw(x.shape, x.dtype, x.device)


def _record(name, dtypes, tensorflow, *draws, shapes=None, extra=(), **options):
    def samples(dtype, device, size=0):
        for shapes_of_sample in shapes(size) if shapes else [[(2 + size, 2 + size)] * len(draws)]:
            pairs = zip(draws, shapes_of_sample, strict=True)
            yield *(draw(shape, dtype, device) for draw, shape in pairs), *extra

    vary = dict(enumerate(map(_like, draws)))
    return OpInfo(name, dtypes, samples, tensorflow, vary=vary, **options)


_of_torch = functools.partial(_record, torch_only=NUMBERS)


def _broadcasting(size):
    return [(2 + size, 1), (2 + size,)], [(), (2, 1, 2)], [(3,), ()]


def _softsign_grad(gradients, features):
    """TensorFlow's op has no gradient of its own. test_elementwise_edges.py compares with that."""
    return gradients / (1 + abs(features)) ** 2


def _gradient_record(name):
    _, arguments, dtypes = GRADIENTS[name]
    draws = (_away_from_zero, random_tensor)[:: 1 if arguments[0] == "y" else -1]
    tensorflow = _softsign_grad if name == "softsign_grad" else raw_op(name)
    extra = (0.375,) if "alpha" in arguments else ()
    return _record(
        name, dtypes, tensorflow, *draws, extra=extra, representative=name == "sqrt_grad"
    )


def _bias_samples(dtype, device, size=0):
    yield (random_tensor((3 + size, 2 + size), dtype, device),)
    yield random_tensor((2, 3, 1, 2), dtype, device), "NCHW"


def _bias_add_grad(x, data_format="NHWC"):
    import tensorflow as tf

    return tf.raw_ops.BiasAddGrad(out_backprop=x, data_format=data_format)


def _exponents(shape, dtype, device):
    return _away_from_zero(shape, dtype, device).abs().to(dtype)


def _integers(shape, dtype, device):
    """Most generic tests ask for floats."""
    return random_tensor(shape, dtype if dtype in INTEGERS else torch.int32, device)


_WHOLE = {"differentiable": False}  # test_elementwise_edges.py checks that their gradient is 0

OPS = [
    *map(_gradient_record, GRADIENTS),
    OpInfo("bias_add_grad", NUMBERS, _bias_samples, _bias_add_grad, torch_only=INTEGERS),
    _of_torch("real", NUMBERS, "math.real", random_tensor),
    _record("reciprocal", INEXACT, "math.reciprocal", _away_from_zero),
    _record("relu", REALS, "nn.relu", _away_from_zero, torch_only=INTEGERS),
    _record("relu6", REALS, "nn.relu6", _away_from_zero, torch_only=INTEGERS),
    _of_torch("rint", FLOATS, "math.rint", random_tensor, not_in_tensorflow=HALVES, **_WHOLE),
    _of_torch("round", REALS, "round", random_tensor, **_WHOLE),
    _record("rsqrt", INEXACT, "math.rsqrt", _positive),
    _record("selu", FLOATS, "nn.selu", _around_zero),
    _of_torch("sigmoid", INEXACT, "sigmoid", _below_a_half),
    _of_torch("sign", (*INEXACT, *SIGNED), "sign", _away_from_zero, **_WHOLE),
    _of_torch("sin", INEXACT, "sin", random_tensor),
    _record("softplus", FLOATS, "nn.softplus", random_tensor),
    _record("softsign", FLOATS, "nn.softsign", _away_from_zero),
    _record("sqrt", INEXACT, "sqrt", _positive),
    _of_torch("square", NUMBERS, "square", random_tensor),
    _record("pow", (*INEXACT, *SIGNED), "pow", _positive, _exponents, shapes=_broadcasting),
    _of_torch("realdiv", INEXACT, "realdiv", *[_positive] * 2, shapes=_broadcasting),
    _of_torch(
        *("right_shift", INTEGERS, "bitwise.right_shift", _integers, _integers),
        shapes=_broadcasting,
        differentiable=False,
    ),
    _of_torch(
        *("squared_difference", (*INEXACT, *SIGNED), "math.squared_difference"),
        *(random_tensor, random_tensor),
        shapes=_broadcasting,
        not_in_tensorflow=(torch.int8, torch.int16),
    ),
]

NOT_OPS = []
