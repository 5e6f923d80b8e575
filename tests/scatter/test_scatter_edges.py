"""The differences that docs/scatter.md lists, forms of input, and errors."""

import doctest
from math import inf, log, nan

import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.scatter.cases import COMPOSITE, COO, CSR, DISTINCT, NAMES, SCATTER, typical
from torch_tfops import scatter

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture(params=["eager", "scripted"])
def call(request):
    def call(name, *args, **options):
        function = getattr(scatter, name)
        args = [tensor(arg) if isinstance(arg, list) else arg for arg in args]
        with torch.jit.optimized_execution(False):
            return (function if request.param == "eager" else torch.jit.script(function))(
                *args, **options
            )

    call.error = Exception if request.param == "scripted" else (ValueError, IndexError)
    return call


def assert_is(found, expected):
    for ours, wanted in (
        zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]
    ):
        assert_close(ours, tensor(wanted, dtype=ours.dtype), equal_nan=True)


def gradient(function, values):
    src = tensor(values, requires_grad=True)
    return torch.autograd.grad(function(src).sum(), src)[0]


@pytest.mark.parametrize("name", [*NAMES, "utils.broadcast"])
def test_docstring(name):
    function = scatter.utils.broadcast if "." in name else getattr(scatter, name)
    names = {"torch": torch, "tfops": tfops}
    test = doctest.DocTestParser().get_doctest(function.__doc__, names, name, name, 0)
    assert doctest.DocTestRunner().run(test)[:2] == (0, 1)


def test_the_lowest_value_is_a_value(call):
    assert_is(call("scatter_max", [nan, -inf, -inf, nan], [0, 0, 0, 1]), ([-inf, 0], [1, 4]))
    assert_is(call("segment_min_csr", [inf, nan], [0, 1, 2]), ([inf, 0], [0, 2]))
    for dtype in torch.int8, torch.uint8, torch.int64:
        limits = torch.iinfo(dtype)
        src = tensor([limits.min, limits.max], dtype=dtype)
        for name in "scatter_max", "scatter_min":
            assert_is(call(name, src, [1, 0]), ([limits.max, limits.min], [1, 0]))


def test_products(call):
    assert_is(gradient(lambda x: call("scatter_mul", x, [0, 0, 0]), [0.0, 3, 2]), [6, 0, 0])
    assert_is(call("scatter_mul", torch.ones(0), torch.ones(0).long(), dim_size=2), [1, 1])


def test_means(call):
    assert_is(call("scatter_mean", [1.0, 2, 6], [1]), [0, 3])
    src = torch.full((300,), 100, dtype=torch.int8)
    assert_is(call("scatter_mean", src, torch.zeros(300).long()), [100])
    assert_is(call("segment_mean_csr", src, [0, 300]), [100])
    assert_is(call("scatter_mean", tensor([6e4, 6e4]).half(), [0, 0]), [6e4])
    assert_is(call("scatter_mean", [1j, 3 + 2j], [0, 0]), [1.5 + 1.5j])


def test_bools_add_as_or(call):
    src, index = [True, True, False], [0, 0, 1]
    assert_is(call("scatter_sum", src, index), [True, False])
    assert_is(
        call("scatter_sum", src, index, out=tensor([False, True, False])), [True, True, False]
    )


def test_std_has_no_nan_gradient(call):
    found = gradient(
        lambda x: call("scatter_std", x, [0, 1, 1, 2, 2], unbiased=False), [1.0, 2, 2, 0, 4]
    )
    assert_is(found, [0, 0, 0, -0.5, 0.5])


def test_logsumexp_of_what_is_not_finite(call):
    src, index = [-inf, -inf, inf, 1, nan, 1, -inf, 2], [0, 0, 1, 1, 2, 2, 4, 4]
    assert_is(call("scatter_logsumexp", src, index), [-inf, inf, nan, 0, 2])
    found = call("scatter_logsumexp", src, index, out=tensor([5.0, 5, 5, 5, 2]))
    assert_is(found, [5, inf, nan, 5, 2 + log(2)])
    for eps in 0.0, 1e-12:
        found = gradient(
            lambda x, eps=eps: call("scatter_logsumexp", x, [0, 2, 2], eps=eps), [-inf, -inf, 2]
        )
        assert_is(found, [0, 0, 1])


def test_elements_outside_every_run(call):
    src = [nan, 2.0, 4, nan]
    assert_is(gradient(lambda x: call("segment_mean_csr", x, [1, 3]), src), [0, 0.5, 0.5, 0])
    assert_is(call("gather_csr", [7.0, 8], [1, 2, 3]), [0, 7, 8])
    assert_is(call("gather_csr", [[7.0], [8]], [[0, 1], [0, 2]]), [[7, 0], [8, 8]])


def test_a_sorted_function_takes_any_order(call):
    assert_is(call("segment_sum_coo", [1.0, 2, 4], [2, 0, 2]), [2, 0, 5])
    assert_is(call("gather_coo", [[1.0, 2], [3, 4]], [[1, 0]]), [[2, 1], [4, 3]])


def test_sorted_functions_with_out(call):
    assert_is(call("segment_sum_coo", [1.0], [1], out=tensor([10.0, 20])), [10, 21])
    assert_is(call("segment_max_coo", [1.0, 9], [0, 1], out=tensor([5.0, 5])), ([5, 9], [2, 1]))
    assert_is(call("segment_sum_csr", torch.ones(0), [0, 0], out=tensor([5.0])), [0])


def test_a_width_of_zero_keeps_the_size(call):
    assert call("scatter_mean", torch.ones(2, 0), [0, 2], 0).shape == (3, 0)
    assert call("segment_sum_coo", torch.ones(2, 0, 1), [[[1]], [[2]]]).shape == (2, 0, 3)


@pytest.mark.parametrize("name", [name for name in DISTINCT if "softmax" not in name])
def test_out_is_the_result_whatever_its_strides(name):
    _, src, index = typical(name, "batched")
    function, options = getattr(scatter, name), {"dim": 1} if name.startswith("scatter") else {}
    first = function(src, index, **options)
    held = torch.rand_like(first[0] if type(first) is tuple else first)
    outs = held.clone(), held.mT.contiguous().mT
    for out in outs:
        found = function(src, index, out=out, **options)
        assert (found[0] if type(found) is tuple else found) is out
    assert_close(*outs)

    def into(src, held):
        found = function(src, index, out=held.clone(), **options)
        return found[0] if type(found) is tuple else found

    inputs = src.requires_grad_(), held.requires_grad_()
    assert torch.autograd.gradcheck(into, inputs, check_forward_ad=True, fast_mode=True)


def test_a_few_rows_into_a_large_out():
    src, out = tensor([[1.0, 2], [3, 4]], requires_grad=True), torch.ones(50_000, 2)
    with pytest.raises(IndexError, match="index has -1 at position 1"):
        scatter.scatter_sum(src, tensor([3, -1]), 0, out)
    scatter.scatter_sum(src, tensor([7, 7]), 0, out).sum().backward()
    assert (out[7].tolist(), out.sum().item(), src.grad.unique().tolist()) == ([5, 7], 100_010, [1])


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("form", ["vector", "batched"])
def test_other_forms_of_input(name, form):
    function, src, index = typical(name, form)
    expected, gapped = function(src, index, 4), torch.stack([index, index], -1)[..., 0]
    for other in index.int(), index.to(torch.uint8), gapped, index.tolist(), index.numpy():
        assert_close(function(src, other), expected)
    for size in np.int32(4), tensor(4), tensor([4]):
        assert_close(function(src.mT.contiguous().mT, index, size), expected)
    assert_close(function(torch.nn.Parameter(src), index), expected)
    with torch.autocast("cpu"), torch.inference_mode():
        assert_close(function(src, index), expected)


@pytest.mark.parametrize("name", ["scatter_sum", "scatter_mean", "scatter_std"])
def test_an_empty_index_may_be_floats(name):
    found = getattr(scatter, name)(torch.ones(0, 3), tensor([]), 0, dim_size=2)
    assert_close(found, torch.zeros(2, 3))


def test_reduce_in_any_case(call):
    assert_is(call("scatter", [1.0, 3], [0, 0], reduce="Mean"), [2])
    for name in "scatter", "segment_coo", "segment_csr":
        with pytest.raises(call.error, match=f"{name}: reduce must be .*, got 'median'"):
            call(name, [1.0, 3], [0, 0], reduce="median")


def assert_refuses(call, message, name, *args, **options):
    if "softmax" not in name:
        options.setdefault("out", torch.full((3,), 7.0))
    with pytest.raises(call.error, match=message):
        call(name, *args, **options)
    assert "out" not in options or (options["out"] == 7).all()


@pytest.mark.parametrize("name", [*SCATTER, *COMPOSITE, *COO, "gather_coo"])
def test_a_bad_index(name, call):
    options = {} if name == "gather_coo" else {"dim_size": 3}
    for bad in -1, 3, 2**40:
        message = f"index has {bad} at position 1 of dimension 0, .* less than 3"
        assert_refuses(call, message, name, [1.0, 2, 3], [0, bad, 2], **options)
    message = r"index of shape \[1, 3\] does not fit src of shape \[3\]"
    assert_refuses(call, message, name, [1.0, 2, 3], [[0, 1, 2]])
    if name != "gather_coo":
        assert_refuses(call, r"index of shape \[2\] does not fit", name, [1.0, 2, 3], [0, 1])
        with pytest.raises(call.error, match="index has -2 at position 0"):
            call(name, [1.0, 2], [-2, 1])


@pytest.mark.parametrize("name", [*CSR, "gather_csr"])
def test_a_bad_indptr(name, call):
    src = [1.0, 2, 3]
    assert_refuses(
        call, "indptr has 1 at position 2, after 2, but must not", name, src, [0, 2, 1, 3]
    )
    assert_refuses(
        call, "indptr has 4 at position 3, but must be from 0 to 3", name, src, [0, 1, 2, 4]
    )
    assert_refuses(call, "indptr has -1 at position 0", name, src, [-1, 1, 2, 3])
    assert_refuses(call, r"indptr of shape \[2, 2\] does not fit", name, [[1.0]], [[0, 1], [0, 1]])
    assert_refuses(
        call, r"out must have shape \[2\], got \[3\]|must have a run for each", name, src, [0, 1, 3]
    )


def test_a_bad_out_or_dim(call):
    src, index = torch.ones(2, 2), [0, 1]
    for out in torch.full((3, 3), 7.0), torch.full((3,), 7.0):
        assert_refuses(
            call, r"out must have shape \[\d, 2\], but", "scatter_sum", src, index, 0, out=out
        )
    assert_refuses(call, "out must be", "scatter_max", src, index, 0, out=torch.full((2, 2), 7))
    for dim in 2, -3:
        with pytest.raises(call.error, match=rf"dim must be .* shape \[2, 2\], got {dim}"):
            call("scatter_sum", src, index, dim)


def test_other_bad_arguments():
    src, index = torch.ones(2), tensor([0, 1])
    for message, function in {
        "dim_size must not be negative, got -1": lambda: scatter.scatter_max(
            src, index, dim_size=-1
        ),
        "dim_size must be an integer, got 2.5": lambda: scatter.scatter(src, index, dim_size=2.5),
        "index must be integers, got torch.float32": lambda: scatter.scatter(src, src),
        "indptr must be integers, got torch.bool": lambda: scatter.segment_csr(src, index > 0),
        "index must be on src's device": lambda: scatter.scatter(src, index.to("meta")),
        "src must be floats, got torch.int64": lambda: scatter.scatter_softmax(index, index),
        "src must be floats or integers, got": lambda: scatter.scatter_max(src * 1j, index),
        "src must be dense": lambda: scatter.scatter(src.to_sparse(), index),
        "dim must be a dimension of src": lambda: scatter.scatter(src[0], index[0]),
        "dim_size must be given": lambda: scatter.scatter(src.to("meta"), index.to("meta")),
        "out of memory with dim_size": lambda: scatter.scatter(src, index << 50),
    }.items():
        with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
            function()
