"""The CUDA kernels against the CPU kernels: on a GPU, or run by test_cuda_emulator.py."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close

import torch_tfops  # noqa: F401
from tests.helpers.cuda.harness import (
    EMULATOR,
    assert_same,
    clean_state,  # noqa: F401
    control,
    counting,
    emulator_only,
    run_cuda,
)

pytestmark = pytest.mark.kernel

OPS = torch.ops.tfops
MOMENTS, SUMS = OPS._channel_moments.default, OPS._channel_sums.default
SCALE_AND_SUMS, AFFINE = OPS._channel_scale_and_sums.default, OPS._channel_affine.default
NORMALIZE, NORMALIZE_BATCH = OPS._channel_normalize.default, OPS._channel_normalize_batch.default
RUNNING, NORMALIZE_AND_MOVE = OPS._channel_running.default, OPS._channel_normalize_and_move.default

# Groups, outer, channels and inner, for each way that a plan can go.
LAYOUTS = {
    "one element": (1, 1, 1, 1),
    "one row": (1, 1, 1100, 1),
    "whole packs": (1, 70, 136, 1),
    "joined rows": (1, 272, 3, 1),
    "odd rows": (1, 301, 5, 1),
    "several blocks across": (1, 9, 1048, 1),
    "small groups": (7, 6, 12, 1),
    "short runs as columns": (2, 40, 3, 7),
    "short runs as folded columns": (1, 40, 11, 3),
    "runs of packs": (2, 5, 3, 72),
    "odd runs": (1, 3, 5, 49),
    "runs shorter than a team": (1, 21, 2, 3),
    "one long run": (1, 1, 1, 2600),
}


def integers(shape, dtype):
    """Values whose sums do not round, so that any order gives the CPU's result exactly."""
    return torch.randint(-8, 9, shape).to(dtype)


def check(x, axes, grad=None):
    grad = integers(x.shape, x.dtype) if grad is None else grad
    wide = torch.promote_types(x.dtype, torch.float32)
    center, scale, offset, weight = integers((4, *[x.shape[axis] for axis in axes]), wide)
    for op, *args in [
        (OPS._channel_total.default, x),
        (SUMS, x, grad, center),
        (SCALE_AND_SUMS, x, grad, center, scale),
        (AFFINE, x, center, scale, offset, grad, weight),
        (NORMALIZE, x, center, weight.abs(), scale, None, 0.3),
        (OPS._channel_normalize_batch_grad.default, x, grad, center, weight.abs(), scale, 0.3),
    ]:
        assert_same(run_cuda(op, *args, axes), op(*args, axes))
    assert_same(run_cuda(MOMENTS, x, axes), MOMENTS(x, axes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype):
    check(integers(LAYOUTS[layout], dtype), [0, 2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("layout", ["joined rows", "runs of packs", "odd runs"])
def test_other_dtypes(layout, dtype):
    check(integers(LAYOUTS[layout], dtype), [0, 2])


@pytest.mark.parametrize("layout", ["whole packs", "odd rows", "runs of packs", "one long run"])
def test_threads_with_several_batches(layout, monkeypatch):
    groups, outer, *rest = LAYOUTS[layout]
    if EMULATOR:
        monkeypatch.setattr(control("threads_to_fill_a_gpu"), "value", 1)
    else:
        groups *= 2**24 // math.prod(LAYOUTS[layout])
    check(integers((groups, outer, *rest), torch.float32), [0, 2])


@pytest.mark.parametrize("columns", [33, 301, 601, 1401], ids="{} columns".format)
def test_merges_by_part_of_a_warp_up_to_a_block_in_two_steps(columns):
    x = integers((32, 3, columns), torch.float32)  # four rows are joined
    assert_same(run_cuda(MOMENTS, x, [1]), MOMENTS(x, [1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(6, 3), (2, 300), (0, 3), (4, 0)], ids=str)
def test_running_statistics(shape, dtype):
    x = integers(shape, dtype)
    wide = torch.promote_types(dtype, torch.float32)
    old = torch.rand(shape[1], 2, dtype=wide).unbind(1)
    expected = NORMALIZE_BATCH(x, None, None, 0.1, [1])
    moved = RUNNING(*expected[1:], *old, 0.25, shape[0])
    assert_same(run_cuda(RUNNING, *expected[1:], *old, 0.25, shape[0]), moved)
    assert_same(run_cuda(RUNNING, *old, None, None, 1.0, 1), old)

    x, *own = (t.to("cpu" if EMULATOR else "cuda", copy=True).contiguous() for t in (x, *old))
    with counting() if EMULATOR else contextlib.nullcontext():
        found = NORMALIZE_AND_MOVE(x, None, None, *own, *own, 0.25, shape[0], 0.1, [1])
    assert_same([t.cpu() for t in (*found, *own)], [*expected, *moved])


def test_strides_and_misaligned_arrays():
    x = integers((1 + 6 * 5 * 8,), torch.float32)[1:].view(6, 5, 8)
    check(x, [2])
    check(x.permute(2, 0, 1), [0], grad=x[:1].permute(2, 0, 1).expand(8, 6, 5))
    check(x[::2, :, 1:], [0, 2])


def test_empty_arrays():
    check(torch.ones(0, 3), [1])
    check(torch.ones(3, 0), [1])


@pytest.mark.parametrize("layout", ["whole packs", "runs of packs"])
def test_a_large_mean_does_not_cancel(layout):
    x = torch.randn(LAYOUTS[layout]) + 10_000
    y, mean, variance = run_cuda(NORMALIZE_BATCH, x, None, None, 0.0, [0, 2])
    assert_close(
        (variance, mean), tuple(t.float() for t in torch.var_mean(x.double(), [1, 3], False))
    )
    assert_same(y, NORMALIZE(x, mean, variance, None, None, 0.0, [0, 2]))


def test_values_that_are_not_finite_stay_in_their_channel():
    x = integers((9, 4), torch.float32)
    x[0, 0], x[8, 1], x[3, 2] = math.inf, -math.inf, math.nan
    check(x, [1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [(1, 2, 5, 1), (1, 70, 136, 1), (2, 4, 5, 72)], ids=str)
def test_moments_of_values_near_the_limit(layout, dtype):
    top = math.ldexp(0.75, math.frexp(torch.finfo(dtype).max)[1])
    x = torch.full(layout, top, dtype=dtype)
    x[:, ::2, 0] = -top
    mean, variance = run_cuda(MOMENTS, x, [0, 2])
    assert mean[0, :2].tolist() == [0, top]
    assert variance[0, :2].tolist() == [math.inf, 0]


@emulator_only
@pytest.mark.parametrize("layout", ["joined rows", "runs of packs"])
def test_the_order_of_threads_changes_no_bit(layout):
    x = torch.randn(LAYOUTS[layout])
    expected = run_cuda(NORMALIZE_BATCH, x, None, None, 0.1, [0, 2])
    control("runs_backwards").value = 1
    assert_same(run_cuda(NORMALIZE_BATCH, x, None, None, 0.1, [0, 2]), expected)


@emulator_only
@pytest.mark.parametrize("launch", range(3))
def test_a_failed_launch_raises(launch):
    control("calls_until_error").value = launch
    with pytest.raises(RuntimeError, match="_channel_normalize_batch: CUDA error"):
        run_cuda(NORMALIZE_BATCH, torch.ones(4, 4), None, None, 0.1, [1])
