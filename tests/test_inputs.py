"""Every op takes its tensors as lists of tensors and as arrays, and gives the same gradients."""

import collections

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import each_op, gradients, is_differentiable, outputs, requiring_grad


def with_gradients(result, args):
    return result, gradients(result, args, lambda out: out.detach().cos())[0]


def replaced(args, position, value):
    return [*args[:position], value, *args[position + 1 :]]


def positions_with_rows(args):
    tensors = ((place, arg) for place, arg in enumerate(args) if isinstance(arg, torch.Tensor))
    return [place for place, arg in tensors if arg.ndim > 0]


@each_op(differentiable=True)
def test_a_list_of_tensors_keeps_its_gradient(info, device):
    args = requiring_grad(info.sample(device=device))
    expected = with_gradients(info.function(*args), args)
    for position in positions_with_rows(args):
        found = info.function(*replaced(args, position, list(args[position])))
        assert_close(with_gradients(found, args), expected)


@each_op(differentiable=True)
def test_an_array_may_change_before_backward(info):
    args = requiring_grad(info.sample())
    for position in positions_with_rows(args):
        constant = args[position].detach()
        leaves = replaced(args, position, None)
        expected = with_gradients(info.function(*replaced(args, position, constant)), leaves)
        array = constant.numpy().copy()
        found = info.function(*replaced(args, position, array))
        array[...] = 0
        assert_close(with_gradients(found, leaves), expected)


@each_op()
def test_bfloat16_arrays(info):
    def as_array(arg):
        is_narrow = is_differentiable(arg) and arg.dtype == torch.bfloat16
        return arg.float().numpy().astype(ml_dtypes.bfloat16) if is_narrow else arg

    args = info.sample(torch.bfloat16 if torch.bfloat16 in info.dtypes else info.dtypes[0])
    found, expected = outputs(info.function(*map(as_array, args))), outputs(info.function(*args))
    # An array of batch norm's parameters becomes float32, and so does its gradient.
    rest = [out.to(like.dtype) for out, like in zip(found[1:], expected[1:], strict=True)]
    assert_close([found[0], *rest], expected, rtol=0, atol=0)


def total(w):
    return tfops.unsorted_segment_sum([[w, 0.1], (2 * w, w * w)], [0, torch.tensor(0)], 1)[0]


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(backend="aot_eager", fullgraph=True)])
def test_a_nested_list_of_tensors_and_numbers(wrap):
    w = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    out = wrap(total)(w)
    assert out.tolist() == [9, 9.1]
    assert torch.autograd.grad(out.sum(), w)[0] == 3 + 6


@pytest.mark.parametrize("kind", [collections.deque, torch.nn.ParameterList])
def test_other_sequences_keep_their_gradients(kind):
    w = torch.nn.Parameter(torch.tensor(3.0))
    assert torch.autograd.grad(tfops.square(kind([w, w])).sum(), w)[0] == 12


def test_a_list_of_the_other_half_type_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert tfops.relu([*torch.ones(2).half()]).dtype == torch.float16


def test_a_list_of_tensors_under_transforms():
    found = torch.vmap(torch.func.jacfwd(total))(torch.tensor([1.0, 4.0]))
    assert found.tolist() == [[3, 2], [3, 8]]


def test_a_list_takes_a_dtype_that_holds_all_its_items():
    assert tfops.square([torch.tensor(2), 0.5]).tolist() == [4, 0.25]
    assert tfops.relu([np.array([1, 2], np.uint8), [300, -1]]).tolist() == [[1, 2], [300, 0]]
    assert tfops.relu([torch.ones(1).half(), 1e5]).tolist() == [1, 1e5]
    assert tfops.relu([*np.array([1, -2], ml_dtypes.bfloat16)]).tolist() == [1, 0]
    assert tfops.unsorted_segment_sum([1, 2], [*torch.tensor([[1], [0]])], 2).tolist() == [2, 1]
    with pytest.raises(ValueError, match=r"y must fit in torch\.int8"):
        tfops.right_shift(torch.ones(1, dtype=torch.int8), [torch.tensor(300)])
    with pytest.raises(TypeError, match="x must be a tensor, array or list"):
        tfops.square([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_later_change_to_an_array_does_not_alter_a_compiled_gradient(backend):
    def function(x, ids, targets):
        return tfops.unsorted_segment_sum(tfops.squared_difference(x, targets), ids, 2)

    torch.compiler.reset()
    x, ids, targets = torch.ones(3, requires_grad=True), np.array([0, 1, 1]), np.zeros(3, "f")
    out = torch.compile(function, backend=backend, fullgraph=True)(x, ids, targets)
    ids[:], targets[:] = 0, 5
    out.backward(torch.tensor([1.0, 10.0]))
    assert x.grad.tolist() == [2, 20, 20]
