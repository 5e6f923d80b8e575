"""Arguments in every ordinary form, and the messages for the others."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.elementwise.ops import GRADIENTS, OPS


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 2), ()])
def test_unequal_shapes_are_named(name, shape):
    first, second = GRADIENTS[name][1][:2]
    for function in getattr(tfops, name), getattr(torch.ops.tfops, name):
        with pytest.raises(ValueError) as error:
            function(**{first: torch.ones(2, 3), second: torch.ones(shape)})
        expected = f"{name}: {first} and {second} must have one shape, got [2, 3] and {list(shape)}"
        assert str(error.value) == expected


@pytest.mark.parametrize("info", OPS, ids=lambda info: info.name)
def test_numpy_arrays_and_lists(info):
    args = info.sample(torch.float32)
    for convert in torch.Tensor.numpy, torch.Tensor.tolist:
        given = [convert(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        assert info.function(*given).tolist() == info.function(*args).tolist()


@pytest.mark.parametrize("info", OPS, ids=lambda info: info.name)
def test_a_result_shares_no_memory_with_an_argument(info):
    for dtype in info.dtypes:
        args = info.sample(dtype)
        assert info.function(*args).data_ptr() != args[0].data_ptr()


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(name, shape):
    function = getattr(tfops, name)
    expected = function(torch.tensor([0.5]), torch.tensor([0.5]))[0].expand(shape)
    assert_close(function(torch.full(shape, 0.5), torch.full(shape, 0.5)), expected)


def test_lazy_conjugates_and_negatives():
    y, dy = torch.randn(2, 3, 2, dtype=torch.complex128)
    assert_close(tfops.reciprocal_grad(y.conj(), dy.conj()), -dy.conj() * y * y)
    assert_close(tfops.tanh_grad(y.real, dy.conj().imag), -dy.imag * (1 - y.real**2))
    assert_close(tfops.bias_add_grad(y.conj()), y.sum(0).conj())


def test_a_value_takes_the_dtype_of_the_other_operand():
    x = torch.tensor([1.0], dtype=torch.float64)
    assert tfops.realdiv(x, 0.1).item() == tfops.realdiv(x, [0.1]).item() == 1 / 0.1
    assert tfops.realdiv(0.1, x).item() == 0.1
    assert tfops.pow(x.half(), np.array([2.0])).dtype == torch.float16
    assert tfops.pow(np.float64(2), x.float()).dtype == torch.float32
    assert tfops.right_shift(torch.tensor([200], dtype=torch.uint8), 8).tolist() == [1]
    assert tfops.realdiv(x, 10**20).item() == 1e-20
    assert tfops.right_shift(2**64 - 1, torch.tensor(63, dtype=torch.uint64)).item() == 1
    assert tfops.pow(4, 0.5).item() == 2
    assert tfops.realdiv(0.1, np.ones(1)).item() == 0.1


@pytest.mark.parametrize("alpha", [2, np.float32(2), torch.tensor(2.0)])
def test_alpha_in_any_form(alpha):
    assert tfops.leaky_relu_grad([3.0], [-1.0], alpha).tolist() == [6]


def test_the_default_alpha_of_the_torch_op():
    assert torch.ops.tfops.leaky_relu_grad(torch.tensor(5.0), torch.tensor(-1.0)) == 1


@pytest.mark.parametrize(
    ("data_format", "summed"), [(None, (0, 1)), ("nwc", (0, 1)), ("nchw", (0, 2)), ("NCW", (0, 2))]
)
def test_data_formats(data_format, summed):
    x = torch.randn(4, 3, 2).transpose(0, 2)
    assert_close(tfops.bias_add_grad(x, data_format), x.sum(summed))


ONES, BYTES = torch.ones(2), torch.ones(2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("sqrt", ([1, 2],), ValueError, "x must be floats or complex numbers, got torch.int64"),
        ("relu", (ONES.bool(),), ValueError, "features must be floats or integers, got torch.bool"),
        ("relu", (ONES.to_sparse(),), ValueError, "features must be dense"),
        ("sin", ("a",), TypeError, "x must be a tensor, array or list of numbers, got 'a'"),
        ("tanh_grad", (ONES, ONES.double()), ValueError, "one dtype, got torch.float32 and"),
        ("tanh_grad", (ONES, ONES.to("meta")), ValueError, "one device, got cpu and meta"),
        ("pow", (ONES, torch.ones(3)), ValueError, r"must broadcast, got shapes \[2\] and \[3\]"),
        ("pow", (ONES.int(), 0.5), ValueError, "one dtype, got torch.int32 and torch.float32"),
        ("right_shift", (BYTES, 300), ValueError, "y must fit in torch.uint8, got 300"),
        ("right_shift", (BYTES, -1), ValueError, "y must fit in torch.uint8, got -1"),
        ("right_shift", (BYTES, np.array([256])), ValueError, "y must fit in torch.uint8"),
        ("leaky_relu_grad", (ONES, ONES, ONES), TypeError, "alpha must be a real constant"),
        ("bias_add_grad", (ONES,), ValueError, r"2 or more dimensions, got shape \[2\]"),
        ("bias_add_grad", (ONES[None], "HWC"), ValueError, "data_format must be .* got 'HWC'"),
    ],
)
def test_messages(name, args, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(tfops, name)(*args)
