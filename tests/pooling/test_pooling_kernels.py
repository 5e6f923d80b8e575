"""Every kernel, on every instruction set, and the portable forms, against the definition."""

import functools
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers.instruction_sets import using_isa
from tests.helpers.op_info import FLOATS, INTEGERS
from tests.helpers.pooling.reference import LARGE, TYPICAL, Case, make_data, passes, random_case
from torch_tfops._core import native
from torch_tfops._core.primitive import PRIMITIVES

pytestmark = pytest.mark.kernel

KINDS = [("max", {}), ("max", {"propagate_nans": True}), ("avg", {})]
PORTABLE = {name: primitive.portable for name, primitive in PRIMITIVES.items()}

# For the CPU's walks by planes, by runs, and along the pixels of a row.
NARROW = [
    Case((37, 4, 4, 1), (2, 2), (2, 2)),
    Case((16, 5, 7, 3), (3, 3), (2, 1)),
    Case((19, 2, 3, 1), (2, 3), (1, 1), "VALID"),
    Case((3, 7, 7, 1), (7, 7), (1, 1), "VALID"),
    Case((2, 17, 19, 1), (17, 19), (17, 19)),
    Case((2, 3, 34, 1), (1, 17), (1, 17)),
    Case((2, 5, 5, 3), (5, 5), (1, 1), "VALID"),
    Case((2, 81, 3), (3,), (1,)),
    Case((2, 2, 140, 1), (2, 2), (1, 2)),
    Case((1, 200, 1), (3,), (3,)),
    Case((3, 140, 1), (2,), (4,), "VALID"),
]
LARGE_ON_CPU = [
    Case((3_001, 6, 5, 1), (3, 3), (1, 2)),
    Case((3, 2**16 + 2**15 + 5, 1), (2**16 + 2**15 + 5,), (1,), "VALID"),
    Case((2, 7, 7, 515), (7, 7), (7, 7)),
]


class PortableForms(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return (PORTABLE[op._opname] if op.namespace == "tfops" else op)(*args, **(kwargs or {}))


def builds():
    """Yields a device while each build of the kernels is active."""
    for isa in native.ISAS:
        with using_isa(isa):
            yield "cpu"
    if torch.cuda.is_available():
        yield "cuda"


def portable_forms():
    with PortableForms():
        yield "cpu"


def our_passes(case, kind, input, tangent, grad, channels_first, options):
    def call(x):
        return case.call(kind, x, channels_first, **options)

    if not input.is_floating_point():
        return [call(input)]
    with torch.autograd.forward_ad.dual_level():
        dual = call(torch.autograd.forward_ad.make_dual(input, tangent))
        out, out_tangent = torch.autograd.forward_ad.unpack_dual(dual)
    leaf = input.detach().requires_grad_()
    trained = call(leaf)
    assert_close(trained, out, rtol=0, atol=0, equal_nan=True)
    return [out, out_tangent, *torch.autograd.grad(trained, leaf, grad)]


def check(case, dtype, devices=builds):
    for kind, options in KINDS if dtype in FLOATS else KINDS[:1]:
        input = make_data(case.shape, dtype, special=kind == "max")
        tensors = input, make_data(case.shape, dtype), make_data(case.output_shape(), dtype)
        expected = passes(case, kind, *tensors, **options)
        closeness = {"rtol": 0, "atol": 0, "equal_nan": True} if kind == "max" else {}
        for device in devices():
            for channels_first in False, True:
                placed = (tensor.to(device) for tensor in tensors)
                found = our_passes(case, kind, *placed, channels_first, options)
                message = functools.partial("{}\n{}".format, (case, kind, options, channels_first))
                assert_close(found, expected, check_device=False, msg=message, **closeness)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_dtype(dtype):
    for case in TYPICAL:
        check(case, dtype)
        check(case, dtype, portable_forms)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8, torch.uint16, torch.int64], ids=str)
def test_few_channels(dtype):
    for case in NARROW:
        check(case, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_streaming_stores(dtype):
    input = torch.randn(1, 2**18 // dtype.itemsize + 3, 48).to(dtype)
    axes = [input.shape[1], input.shape[1] - 1, 2, 1, 1, 0]
    out, taps = torch.ops.tfops._pool_max_with_taps(input, axes, 1, False)
    assert torch.equal(out, torch.maximum(input[:, :-1], input[:, 1:]))
    assert torch.equal(taps.bool(), input[:, :-1] < input[:, 1:])
    indices = torch.arange(out.numel()).view_as(out) + 48 * taps
    assert torch.equal(torch.ops.tfops._pool_locate(taps, axes, 1), indices)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 9))]
)
def test_random_windows(seed):
    source = random.Random(seed)
    for index in range(80):
        case = random_case(source)
        if index % 3 == 0:  # enough planes to serve as channels
            case = case._replace(shape=(source.randint(16, 40), *case.shape[1:-1], 1 + index % 2))
        check(case, torch.float32)
        if index % 4 == 0:
            check(case, torch.float32, portable_forms)


@pytest.mark.parametrize("case", LARGE + LARGE_ON_CPU, ids=str)
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(
            pytest.param(d, marks=pytest.mark.exhaustive)
            for d in (torch.bfloat16, torch.float64, torch.uint8)
        ),
    ],
    ids=str,
)
def test_large_inputs(case, dtype):
    check(case, dtype)


@pytest.mark.parametrize(
    "case",
    [*LARGE[:2], LARGE[3], LARGE[8], *LARGE_ON_CPU[:2], Case((1, 400_000, 1), (3,), (1,))],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_bits_do_not_depend_on_threads_or_instruction_set(case, dtype, kind, set_threads):
    input = torch.randn(case.shape).to(dtype).requires_grad_()
    grad = torch.randn_like(case.call(kind, input))
    results = []
    for threads, isa in [
        (1, native.ISAS[-1]),
        (2, native.ISAS[0]),
        *((5, i) for i in native.ISAS[1:]),
    ]:
        set_threads(threads)
        with using_isa(isa):
            out = case.call(kind, input)
            results.append((out, *torch.autograd.grad(out, input, grad)))
        assert_close(results[-1], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("propagate_nans", [False, True])
@pytest.mark.parametrize("case", [*NARROW, Case((1, 9, 9, 32), (7, 7), (1, 1))], ids=str)
def test_a_max_of_zero_is_never_negative(case, propagate_nans):
    input = torch.where(torch.rand(case.shape) < 0.1, 0.0, -0.0)
    for device in builds():
        for trains in False, True:
            leaf = input.to(device, copy=True).requires_grad_(trains)
            assert not case.call("max", leaf, propagate_nans=propagate_nans).signbit().any()
