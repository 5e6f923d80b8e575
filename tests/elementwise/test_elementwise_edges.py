"""Values and gradients at zeros, infinities and NaN, against TensorFlow itself."""

import operator

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.elementwise.operands import INF, NAN, SPECIAL, special_pairs
from tests.helpers.elementwise.ops import GRADIENTS, OPS, raw_op
from tests.helpers.op_info import INTEGERS, SIGNED

tf = pytest.importorskip("tensorflow")

from tests.helpers.tensorflow_parity import to_tensorflow, to_torch  # noqa: E402

IN_TENSORFLOW = {info.name: info for info in OPS if isinstance(info.tensorflow, str)}
BINARY = ["pow", "realdiv", "right_shift", "squared_difference"]
UNARY = [name for name in IN_TENSORFLOW if name not in BINARY]
each_float = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def theirs(name, *args):
    return operator.attrgetter(IN_TENSORFLOW[name].tensorflow)(tf)(*args)


def check_values_and_gradients(name, args, upstream):
    sources = [to_tensorflow(arg) for arg in args]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        out = theirs(name, *sources)
    grads = tape.gradient(out, sources, to_tensorflow(upstream), tf.UnconnectedGradients.ZERO)

    args = [arg.clone().requires_grad_() for arg in args]
    ours = getattr(tfops, name)(*args)
    assert_close(ours, to_torch(out), equal_nan=True)
    assert_close(torch.autograd.grad(ours, args, upstream), [*map(to_torch, grads)], equal_nan=True)


@each_float
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_ops(name, dtype):
    args = special_pairs(dtype)
    expected = to_torch(raw_op(name)(*map(to_tensorflow, args)))
    assert_close(getattr(tfops, name)(*args), expected, equal_nan=True)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", ["relu_grad", "relu6_grad"])
def test_gradient_ops_on_integers(name, dtype):
    args = special_pairs(dtype)
    assert_close(getattr(tfops, name)(*args), to_torch(raw_op(name)(*map(to_tensorflow, args))))


@pytest.mark.parametrize("name", ["sqrt_grad", "rsqrt_grad", "reciprocal_grad"])
def test_a_complex_zero_masks_too(name):
    y = torch.tensor([0, complex(INF, 1), complex(NAN, NAN), 1j])
    assert getattr(tfops, name)(y, torch.zeros_like(y)).tolist() == [0] * 4


@each_float
@pytest.mark.parametrize("upstream", [0.0, 1.5])
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions(name, upstream, dtype):
    x = torch.tensor([*SPECIAL, 0.5, 1.5, 2.5], dtype=dtype)
    check_values_and_gradients(name, [x], torch.full_like(x, upstream))


@each_float
@pytest.mark.parametrize("name", ["pow", "realdiv", "squared_difference"])
def test_binary_functions(name, dtype):
    # Larger powers are subnormal, which TensorFlow flushes to zero.
    x, y = (torch.where(x.isfinite(), x.clamp(-6, 6), x) for x in special_pairs(dtype))
    check_values_and_gradients(name, [x, y], torch.ones_like(x))


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 3])
def test_a_number_as_the_exponent(exponent):
    x = torch.tensor(SPECIAL)
    expected = to_torch(tf.pow(to_tensorflow(x), tf.fill(x.shape, float(exponent))))
    assert_close(tfops.pow(x, exponent), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, dtype)
        for name, info in IN_TENSORFLOW.items()
        for dtype in INTEGERS
        if dtype in info.dtypes and dtype not in info.not_in_tensorflow and name != "pow"
    ],
    ids=str,
)
def test_the_limits_of_integers(name, dtype):
    args = special_pairs(dtype)[: 1 + (name in BINARY)]
    assert_close(getattr(tfops, name)(*args), to_torch(theirs(name, *map(to_tensorflow, args))))


@pytest.mark.parametrize("dtype", SIGNED)
def test_a_negative_integer_exponent_is_an_error(dtype):
    with pytest.raises(ValueError, match="pow: y must not be negative for integers, got -3"):
        tfops.pow(torch.tensor([2, 2], dtype=dtype), [1, -3])


def test_softplus_is_exact_in_float64_above_torchs_threshold():
    x = torch.tensor([20.5, 30.0], dtype=torch.float64)
    assert_close(tfops.softplus(x), x + (-x).exp().log1p(), rtol=1e-15, atol=0)


def test_the_gradient_of_a_complex_sign():
    x = torch.tensor([3 + 4j, 0], dtype=torch.complex128)
    check_values_and_gradients("sign", [x], torch.tensor([1 + 2j, 1], dtype=x.dtype))


def test_a_cube_of_bfloat16_is_rounded_once():
    x = torch.linspace(1, 2, 128, dtype=torch.bfloat16)
    assert torch.equal(tfops.pow(x, 3), (x.double() ** 3).bfloat16())


def test_subnormals_are_kept():
    assert_close(tfops.pow(2e19, -2), torch.tensor(2.5e-39), rtol=1e-5, atol=0)
    tiny = torch.tensor([1e-40])
    assert tfops.sign(tiny).item() == 1
    assert_close(tfops.rsqrt(tiny), tiny.double().rsqrt().float())
    assert torch.equal(tfops.relu_grad(tiny, tiny), tiny)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_bias_add_grad_sums_half_types_in_float32(dtype):
    assert tfops.bias_add_grad(torch.ones(4096, 3, dtype=dtype)).tolist() == [4096] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int32])
@pytest.mark.parametrize(("shape", "channels"), [((0, 3), 3), ((2, 0, 3), 3), ((2, 0), 0)])
def test_bias_add_grad_of_nothing(shape, channels, dtype):
    assert tfops.bias_add_grad(torch.ones(shape, dtype=dtype)).tolist() == [0] * channels


def test_bias_add_grad_keeps_an_infinity_out_of_its_gradient():
    x = torch.tensor([[INF, 1.0], [2.0, NAN]], requires_grad=True)
    total = tfops.bias_add_grad(x)
    assert_close(total, torch.tensor([INF, NAN]), equal_nan=True)
    assert torch.autograd.grad(total, x, torch.tensor([3.0, 4.0]))[0].tolist() == [[3, 4], [3, 4]]
