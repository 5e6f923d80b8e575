"""The internal ops check their own arguments, since anyone can call them."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from tests.helpers.kernel_errors import KernelValueError
from torch_tfops.pooling import _portable

pytestmark = pytest.mark.kernel

OPS = torch.ops.tfops
INPUT, OUTPUT = torch.ones(2, 5, 3), torch.ones(2, 3, 3)
TAPS, AXES = torch.ones(2, 3, 3, dtype=torch.uint8), [5, 3, 3, 2, 1, 1]
CALLS = [
    ("_pool_max", (INPUT, AXES, 1, False)),
    ("_pool_max_with_taps", (INPUT, AXES, 1, False)),
    ("_pool_find", (INPUT, OUTPUT, AXES, 1, False, False)),
    ("_pool_locate", (TAPS, AXES, 1)),
    ("_pool_gather", (INPUT, TAPS, AXES, 1)),
    ("_pool_scatter", (OUTPUT, TAPS, AXES, 1)),
    ("_pool_average", (INPUT, AXES, 1)),
    ("_pool_spread", (OUTPUT, AXES, 1)),
]


def spoiled(arg):
    if isinstance(arg, torch.Tensor):
        yield from (arg[:, :2], arg.repeat(1, 2, 1), arg[0, 0], arg.bool(), arg.cfloat())
        yield arg.to_sparse()
    elif arg is AXES:
        yield from ([], AXES[:5], AXES * 2, AXES * 4, [5, 4, 3, 2, 1, 1], [5, 0, 3, 2, 1, 1])
        yield from ([5, 3, 3, 2, 1, 3], [5, 3, 3, 2, 2, 0], [5, 3, 3, 1, 2, 0], [5, 3, 2, 1, 2, 1])
        for field in range(6):
            yield from ([*AXES[:field], bad, *AXES[field + 1 :]] for bad in (-1, 2**63 - 1))
    elif type(arg) is int:
        yield from (-1, 2, 3, 2**63 - 1)


@pytest.mark.parametrize(("name", "args"), CALLS, ids=[name for name, _ in CALLS])
def test_each_bad_argument_raises(name, args):
    op = getattr(OPS, name)
    op(*args)
    for position, arg in enumerate(args):
        for bad in spoiled(arg):
            is_sparse = isinstance(bad, torch.Tensor) and bad.is_sparse
            error, text = (RuntimeError, "[Ss]parse") if is_sparse else (KernelValueError, "_pool")
            with pytest.raises(error, match=text):
                op(*args[:position], bad, *args[position + 1 :])


def test_what_has_no_kernel_raises():
    with pytest.raises(KernelValueError, match="avg_pool: dtype int64 is not supported"):
        OPS._pool_average(INPUT.long(), AXES, 1)
    with pytest.raises(KernelValueError, match="at most 255 elements"):
        OPS._pool_max_with_taps(INPUT, [5, 3, 256, 2, 1, 1], 1, False)
    with pytest.raises(ValueError, match="one device"):
        OPS._pool_gather(INPUT, TAPS.to("meta"), AXES, 1)


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_wild_choices_touch_nothing_outside(channels):
    axes = [5, 3, 3, 2, 1, 1] * 2
    input, output = torch.ones(2, 5, 5, channels), torch.ones(2, 3, 3, channels)
    taps = torch.randint(256, output.shape) // torch.randint(1, 30, output.shape)
    for choices in taps.byte(), torch.randint(-(2**63), 2**63 - 1, output.shape) >> taps % 64:
        assert OPS._pool_gather(input, choices, axes, 1).le(1).all()
        assert OPS._pool_scatter(output, choices, axes, 1).sum() <= choices.numel()


def test_any_accepted_axes_give_the_portable_result():
    """Including those that no public op makes, such as fewer outputs than would fit."""
    source, accepted = random.Random(0), 0
    while accepted < 150:
        limits = (1, 9), (1, 5), (1, 5), (1, 4), (1, 2), (0, 2)
        axes = [source.randint(*limit) for limit in limits * source.randint(1, 2)]
        input = torch.randn(source.choice([2, 17]), *axes[::6], source.choice([1, 16, 64]))
        try:
            out = OPS._pool_average(input, axes, 1)
        except KernelValueError:
            continue
        accepted += 1
        assert_close(out, _portable.average(input, axes, 1))
        assert_close(OPS._pool_spread(out, axes, 1), _portable.spread(out, axes, 1))
        _, taps = chosen = OPS._pool_max_with_taps(input, axes, 1, False)
        assert_close(chosen, _portable.largest_with_taps(input, axes, 1, False))
        assert_close(OPS._pool_locate(taps, axes, 1), _portable.locate(taps, axes, 1))
        assert_close(OPS._pool_scatter(out, taps, axes, 1), _portable.scatter(out, taps, axes, 1))


@pytest.mark.parametrize("sizes", [(3, 2, 5), (1, 15, 17), (255, 1, 1), (1, 1, 255), (2, 127, 1)])
def test_every_tap_is_located(sizes):
    axes = [field for size in sizes for field in (size + 1, 2, size, 1, 1, 0)]
    count = math.prod(sizes)
    taps = torch.tensor([*range(count), *[255] * 16]).byte().expand(1, 2, 2, 2, -1)
    assert_close(OPS._pool_locate(taps, axes, 1), _portable.locate(taps, axes, 1))


def test_huge_windows_and_strides_do_not_overflow():
    source = random.Random(0)
    numbers = [1, 2, 3, 2**31, 2**32 + 1, 2**58, 2**59 + 1, 2**60]
    for _ in range(300):
        axes, covers = [], torch.ones(1, 1)  # for each output, the inputs in its window
        for size in source.choices([1, 3, 20], k=source.randint(1, 3)):
            window, stride = source.choices(numbers, k=2)
            before = source.choice([0, window // 2, window - 1])
            starts = range(-before, size, stride)[: source.choice([1, 4])]
            axes += size, len(starts), window, stride, 1, before
            rows = [[float(start <= at < start + window) for at in range(size)] for start in starts]
            covers = torch.kron(covers, torch.tensor(rows))
        planes, inner = source.choice([(1, 1), (2, 3), (16, 1), (1, 16)])
        input = torch.rand(planes, *axes[::6], inner)
        flat, shares = input.view(planes, -1, inner), covers / covers.sum(1, keepdim=True)
        out = OPS._pool_average(input, axes, 1)
        assert_close(out.flatten(1, -2), shares @ flat)
        assert_close(OPS._pool_spread(out, axes, 1).view_as(flat), shares.T @ out.flatten(1, -2))
        out = OPS._pool_max(input, axes, 1, False)
        assert_close(out.flatten(1, -2), (covers[:, :, None] * flat[:, None]).amax(2))
        found = OPS._pool_find(input, out, axes, 1, False, False)
        assert_close(OPS._pool_gather(input, found, axes, 1), out)
        assert_close(OPS._pool_scatter(out, found, axes, 1).sum(), out.sum())


def test_huge_shapes_give_a_result_or_an_error():
    one, tap = torch.ones(1, 1, 1), torch.zeros(1, 1, 1, dtype=torch.uint8)
    assert OPS._pool_locate(tap + 2, [2**52, 1, 3, 1, 1, 0], 1).item() == 2
    assert OPS._pool_spread(one[:0], [2**58, 1, 3, 1, 1, 0], 1).shape == (0, 2**58, 1)
    with pytest.raises(RuntimeError, match="out of memory for shape"):
        OPS._pool_locate(tap, [2**58, 1, 3, 1, 1, 0], 1)
    with pytest.raises(RuntimeError, match="out of memory for shape"):
        OPS._pool_spread(one, [2**32, 1, 1, 1, 1, 0] * 2, 0)
    for input, axes in [
        (one, [1, 2**58, 2**58, 1, 1, 2**58 - 1]),
        (one, [1, 2**32, 2**32, 1, 1, 2**32 - 1] * 3),
        (one.expand(2**50, 1, 1), [1, 1, 1, 1, 1, 0]),
    ]:
        with pytest.raises(RuntimeError, match="avg_pool: out of memory"):
            OPS._pool_average(input, axes, 0)
