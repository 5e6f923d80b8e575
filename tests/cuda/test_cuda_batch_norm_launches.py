"""The launches of each batch norm call, as docs/cuda_kernels.md lists them, on the emulator."""

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.cuda.harness import clean_state, counting, emulator_only  # noqa: F401
from torch_tfops._core.primitive import PRIMITIVES
from torch_tfops.batch_norm import _ops, _running_primitives
from torch_tfops.nn import _batch_norm

pytestmark = emulator_only

# The last two leave many partial sums in each channel.
each_input = pytest.mark.parametrize(
    ("shape", "data_format"),
    [
        ((2, 4, 4, 32), "NHWC"),
        ((2, 5, 8, 8), "NCHW"),
        ((8, 24, 24, 2), "NHWC"),
        ((32, 2, 13, 13), "NCHW"),
    ],
    ids=str,
)


@pytest.fixture
def plain(monkeypatch):
    """Counting takes a dispatch mode, under which no call would pass for a plain one."""
    for module in _ops, _running_primitives, _batch_norm:
        monkeypatch.setattr(module, "is_ordinary", lambda value: True)
    for primitive in PRIMITIVES.values():
        monkeypatch.setattr(primitive, "attempt", primitive.op)


def launches(call):
    """Ours, and torch's."""
    with counting() as work:
        call()
    return work.launches, len(work.torch_ops)


def both_ways(call, x):
    """The launches forward and backward."""
    results, grad = [], torch.ones_like(x)
    forward = launches(lambda: results.append(call(x)))
    return forward, launches(lambda: torch.autograd.grad(results[0], x, grad))


def function(shape, data_format, *options):
    scale, offset, *old = (torch.ones(shape[data_format.index("C")]) for _ in range(4))
    scale.requires_grad_()
    return lambda x: tfops.fused_batch_norm(x, scale, offset, *old, 0.1, data_format, *options)[0]


def layer(shape, data_format, **options):
    axis = data_format.index("C")
    return tfops.nn.BatchNormalization(axis, num_features=shape[axis], **options)


@each_input
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_takes_three_each_way(shape, data_format, dtype, plain):
    x = torch.ones(shape, dtype=dtype, requires_grad=True)
    assert both_ways(layer(shape, data_format), x) == ((3, 0), (3, 0))
    assert both_ways(function(shape, data_format, True, 0.1), x) == ((3, 0), (3, 0))


SMALL = (2, 4, 4, 8), "NHWC"


def test_so_do_its_other_forms(plain):
    x, ones = torch.ones(SMALL[0]), torch.ones(8)
    calls = [function(*SMALL), function(*SMALL, True, 1), layer(*SMALL, unbiased_variance=True)]
    calls += [
        layer(*SMALL, center=False, scale=False),
        lambda x: tfops.fused_batch_norm(x, ones, ones),
    ]
    assert [launches(lambda call=call: call(x)) for call in calls] == [(3, 0)] * 5


def test_a_traced_call_of_the_function_takes_four():
    x, call = torch.ones(SMALL[0]), function(*SMALL, True, 0.1)
    assert launches(lambda: call(x)) == (4, 0)


def test_inference(plain):
    x, module = torch.ones(SMALL[0], requires_grad=True), layer(*SMALL).eval()
    for call in module, function(*SMALL, False):
        assert both_ways(call, x) == ((2, 0), (2, 4))
    with torch.no_grad():
        assert launches(lambda: module(x)) == (1, 0)


def test_sums_take_two():
    x = torch.ones(SMALL[0])
    assert launches(lambda: tfops.moments(x, [0, 1, 2])) == (2, 0)
    assert launches(lambda: tfops.bias_add_grad(x)) == (2, 0)
