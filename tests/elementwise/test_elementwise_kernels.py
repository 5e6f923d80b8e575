"""The native kernel against the portable form, which the other tests compare with TensorFlow."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.elementwise.operands import FORMULAS_AND_DTYPES, VIEWS, mixed_pairs
from tests.helpers.instruction_sets import using_isa
from tests.helpers.kernel_errors import KernelValueError
from tests.helpers.op_info import random_tensor
from torch_tfops._core import native
from torch_tfops.elementwise._primitives import Gradient

pytestmark = pytest.mark.kernel

GRADIENT = torch.ops.tfops._elementwise_grad


@pytest.mark.parametrize(("formula", "dtype"), FORMULAS_AND_DTYPES, ids=str)
def test_formulas(formula, dtype, kernel_device):
    args = *(x.to(kernel_device) for x in mixed_pairs(dtype)), formula, 0.3
    assert_close(GRADIENT(*args), Gradient.portable(*args), equal_nan=True)


@pytest.mark.parametrize(("formula", "dtype"), FORMULAS_AND_DTYPES, ids=str)
def test_every_instruction_set_and_position_gives_the_same_bits(formula, dtype):
    point, grad = mixed_pairs(dtype)
    expected = GRADIENT(point, grad, formula, 0.3)
    for isa in native.ISAS:
        with using_isa(isa):
            pieces = zip(point.split(19), grad.split(19), strict=True)
            found = torch.cat([GRADIENT(*piece, formula, 0.3) for piece in pieces])
        assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 5, 7), (700, 9, 3), (2, 3, 2500), (5, 1, 1)])
@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
)
def test_any_strides(shape, dtype, device):
    formula = "tanh" if dtype.is_complex or dtype.is_floating_point else "relu"
    for views in itertools.product(VIEWS.values(), repeat=2):
        point, grad = (view(random_tensor(shape, dtype, device)) for view in views)
        found = GRADIENT(point, grad, formula, 0)
        assert torch.equal(found, GRADIENT(point.contiguous(), grad.contiguous(), formula, 0))
        assert found.stride() == torch.empty_like(point).stride()


def test_many_dimensions_that_cannot_be_joined(device):
    point, grad = torch.randn(2, *[2] * 14, device=device)
    grad = grad.permute(*reversed(range(14)))
    assert torch.equal(GRADIENT(point, grad, "relu", 0), grad * (point > 0))


@pytest.mark.parametrize("view", ["dense", "misaligned", "transposed", "repeated outside"])
@pytest.mark.parametrize("threads", [1, 3])
def test_arrays_larger_than_the_cache(view, threads, set_threads, device):
    set_threads(threads)
    point, grad = torch.randn(2, 3, 1001, 1003, device=device)
    grad = VIEWS[view](grad)
    assert torch.equal(GRADIENT(point, grad, "relu", 0), grad * (point > 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_softplus_keeps_its_relative_precision(dtype, kernel_device):
    x = torch.linspace(-85, 40, 10_001, dtype=dtype, device=kernel_device)
    expected = torch.sigmoid(x.double()).to(dtype)
    found = GRADIENT(x, torch.ones_like(x), "softplus", 0)
    assert_close(found, expected, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize(
    ("point", "grad", "formula", "message"),
    [
        (torch.ones(3), torch.ones(2), "relu", r"grad must have shape \[3\], got \[2\]"),
        (torch.ones(3), torch.ones(3).double(), "relu", "grad must have the dtype of point"),
        (torch.ones(3), torch.ones(3), "gelu", "unknown function 'gelu'"),
        (torch.ones(3).int(), torch.ones(3).int(), "tanh", "tanh is not defined for int32"),
        (torch.ones(3).cfloat(), torch.ones(3).cfloat(), "elu", "elu is not defined for complex64"),
        (torch.ones(3).bool(), torch.ones(3).bool(), "relu", "dtype Bool is not supported"),
    ],
)
def test_the_binding_checks_its_arguments(point, grad, formula, message, device):
    with pytest.raises(KernelValueError, match=message):
        GRADIENT(point.to(device), grad.to(device), formula, 0)


def test_an_impossible_output_is_refused():
    huge = torch.ones(1).expand(2**45, 3)
    with pytest.raises(RuntimeError, match=r"out of memory .* \[35184372088832, 3\]"):
        GRADIENT(huge, huge, "relu", 0)


def test_large_results_are_ordinary_tensors():
    ones = torch.ones(1).expand(2**12, 2**11 + 1).T  # just over 32 MB
    out = GRADIENT(ones, ones, "sqrt", 0)
    assert out.stride() == torch.empty_like(ones).stride()
    assert out.resize_(2**24)[: ones.numel()].unique().tolist() == [0.5]

    x = torch.ones(2**23, requires_grad=True)
    torch.ops.tfops.relu(x).sum().backward()
    storage = x.grad.untyped_storage()
    assert storage.resize_(0).nbytes() == 0  # as sharded training frees a gradient
    storage.resize_(x.nbytes)
    assert x.grad.fill_(2).sum() == 2**24
