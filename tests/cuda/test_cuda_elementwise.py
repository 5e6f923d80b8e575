"""The CUDA kernel against the CPU kernel: on a GPU, or run by test_cuda_emulator.py."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import torch_tfops  # noqa: F401
from tests.helpers.cuda.harness import assert_same, clean_state, emulator_only, run_cuda  # noqa: F401
from tests.helpers.elementwise.operands import FORMULAS_AND_DTYPES, VIEWS, mixed_pairs
from tests.helpers.op_info import random_tensor

pytestmark = pytest.mark.kernel

GRADIENT = torch.ops.tfops._elementwise_grad.default


@pytest.mark.parametrize(("formula", "dtype"), FORMULAS_AND_DTYPES, ids=str)
def test_formulas(formula, dtype):
    args = *mixed_pairs(dtype), formula, 0.3
    if formula == "softplus":  # each device has its own exponential
        assert_close(run_cuda(GRADIENT, *args), GRADIENT(*args), equal_nan=True)
    else:
        assert_same(run_cuda(GRADIENT, *args), GRADIENT(*args))


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 5, 16), (2, 3, 4), (1, 1, 2051), (2, 0, 3)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_any_strides(shape, dtype):
    for views in itertools.product(VIEWS.values(), repeat=2):
        args = *(view(random_tensor(shape, dtype)) for view in views), "relu", 0.0
        assert_same(run_cuda(GRADIENT, *args), GRADIENT(*args))


def test_a_scalar():
    assert run_cuda(GRADIENT, torch.tensor(2.0), torch.tensor(1.0), "sqrt", 0.0) == 0.25


@emulator_only
def test_the_allocators_own_error_passes():
    huge = torch.ones(1).expand(2**58)
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator"):
        run_cuda(GRADIENT, huge, huge, "relu", 0.0)
