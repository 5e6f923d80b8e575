"""The public ops in `torch.ops.tfops`. They check their arguments, and call primitives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import as_sizes
from torch_tfops._core.composite import composite
from torch_tfops._core.windows import channel_dim, exact_steps, per_dimension
from torch_tfops._dtensor.detection import alike
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops.pooling._axes import has_taps
from torch_tfops.pooling._primitives import (
    Average,
    Find,
    Gather,
    Locate,
    Max,
    MaxWithTaps,
    Scatter,
    Spread,
    choose,
)
from torch_tfops.pooling._windows import Options, Windows, check_input, check_like, place_windows

Ints = Sequence[int]

_RANKS = {"": None, "1d": 3, "2d": 4, "3d": 5}
_TEXT = str, type(None)


def largest(
    input: Tensor, windows: Windows, propagate_nans: bool, is_usual: bool = False
) -> Tensor:
    """`is_usual` says that the windows are `usual_windows`, so the call may be attempted."""
    axes, inner_dims, _, move = windows
    input = windows.stored(input) if move else input
    if input.requires_grad and torch.is_grad_enabled() and has_taps(axes):
        out = MaxWithTaps.op(input, axes, inner_dims, propagate_nans)[0]
    elif not is_usual or (out := Max.attempt(input, axes, inner_dims, propagate_nans)) is None:
        out = Max.op(input, axes, inner_dims, propagate_nans)
    return windows.shown(out) if move else out


def average(input: Tensor, windows: Windows, is_usual: bool = False) -> Tensor:
    axes, inner_dims, _, move = windows
    input = windows.stored(input) if move else input
    if not is_usual or (out := Average.attempt(input, axes, inner_dims)) is None:
        out = Average.op(input, axes, inner_dims)
    return windows.shown(out) if move else out


def _max_pool(
    op: str,
    input: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = None,
    *,
    explicit_paddings: Ints = (),
    propagate_nans: bool = False,
) -> Tensor:
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    return largest(input, _windows(op, input, options), propagate_nans)


def _avg_pool(
    op: str,
    input: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = None,
    *,
    explicit_paddings: Ints = (),
) -> Tensor:
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    return average(input, _windows(op, input, options))


def _windows(op: str, input: Tensor, options: Options) -> Windows:
    is_max = op in MAX_POOLS
    check_input(op, "input", input, is_max, _RANKS[op.partition("pool")[2]])
    return place_windows(op, input.shape, options, input, across_channels=is_max)


def usual_windows(
    op: str, input: Any, ksize: Any, strides: Any, padding: Any, data_format: Any
) -> Windows | None:
    """Those of a plain call with built-in arguments. They are checked once for each shape."""
    if not is_ordinary(input) or type(padding) is not str or type(data_format) not in _TEXT:
        return None
    ksize, strides = exact_steps(ksize), exact_steps(strides)
    if not (ksize and strides):
        return None
    return _remembered(
        op, input.shape, input.stride(), input.dtype, ksize, strides, padding, data_format
    )


@functools.lru_cache(1024)
def _remembered(op: str, shape: Ints, memory: Ints, dtype: torch.dtype, *window: Any) -> Windows:
    ksize, strides, padding, data_format = window
    steps = as_sizes(op, "ksize", ksize), as_sizes(op, "strides", strides)
    like = torch.empty_strided(shape, memory, dtype=dtype, device="meta")
    return _windows(op, like, Options(*steps, padding, data_format, ()))


def _pool(
    input: Tensor,
    window_shape: Ints,
    pooling_type: str,
    strides: Ints | None = None,
    padding: str = "VALID",
    data_format: str | None = None,
    dilations: Ints | None = None,
    *,
    explicit_paddings: Ints = (),
    propagate_nans: bool = False,
) -> Tensor:
    op, kind = "pool", pooling_type.upper()
    if kind not in ("MAX", "AVG"):
        raise ValueError(f"{op}: pooling_type must be 'MAX' or 'AVG', got {pooling_type!r}")
    check_input(op, "input", input, kind == "MAX", None)
    layout = input.ndim, channel_dim(op, data_format, input.ndim)
    strides, dilations = (
        [1] if strides is None else strides,
        [1] if dilations is None else dilations,
    )
    ksize = per_dimension(op, "window_shape", window_shape, *layout)
    steps = per_dimension(op, "strides", strides, *layout)
    gaps = per_dimension(op, "dilations", dilations, *layout)
    if any(gap > 1 for gap in gaps) and (padding.upper() != "VALID" or any(s > 1 for s in steps)):
        raise ValueError(
            f"{op}: dilations above 1 need padding='VALID' and strides of 1, got dilations "
            f"{list(dilations)}, padding {padding!r} and strides {list(strides)}"
        )
    if any(step > window for step, window in zip(steps, ksize, strict=True)):
        raise ValueError(
            f"{op}: strides must not exceed window_shape, {list(window_shape)}, got {list(strides)}"
        )
    options = Options(ksize, steps, padding, data_format, explicit_paddings, gaps)
    windows = place_windows(op, input.shape, options, input, ksize_name="window_shape")
    return largest(input, windows, propagate_nans) if kind == "MAX" else average(input, windows)


def _max_pool_with_argmax(
    input: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = None,
    output_dtype: torch.dtype | None = None,
    include_batch_in_index: bool = False,
    *,
    explicit_paddings: Ints = (),
    propagate_nans: bool = False,
) -> tuple[Tensor, Tensor]:
    op = "max_pool_with_argmax"
    check_input(op, "input", input, True, 4)
    if channel_dim(op, data_format, 4) == 1:
        raise ValueError(f"{op}: data_format must be 'NHWC', got {data_format!r}")
    if output_dtype not in (None, torch.int32, torch.int64):
        raise ValueError(f"{op}: output_dtype must be torch.int32 or int64, got {output_dtype}")
    plane = math.prod(input.shape[1:])
    count = plane * input.shape[0] if include_batch_in_index else plane
    if output_dtype == torch.int32 and count > 2**31:
        raise ValueError(f"{op}: output_dtype {output_dtype} cannot number {count} elements")
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    windows = place_windows(op, input.shape, options, None)
    if input.is_floating_point() and has_taps(windows.axes):
        out, taps = MaxWithTaps.op(input, windows.axes, 1, propagate_nans)
        indices = Locate.op(taps, windows.axes, 1)
    else:
        out = Max.op(input, windows.axes, 1, propagate_nans)
        indices = Find.op(input, out, windows.axes, 1, propagate_nans, True)
    if include_batch_in_index:
        members = alike(torch.arange(input.shape[0], device=input.device), indices)
        indices += members[:, None, None, None] * plane
    return out, indices.to(output_dtype or torch.int64)


def _original_windows(op: str, input: Tensor, output: Tensor, options: Options) -> Windows:
    check_input(op, "orig_input", input, False, None)
    windows = place_windows(op, input.shape, options, input, across_channels=True)
    check_like(op, "orig_output", output, windows.output_shape, input)
    return windows


def _max_pool_grad(
    orig_input: Tensor,
    orig_output: Tensor,
    grad: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    explicit_paddings: Ints = (),
    data_format: str | None = "NHWC",
    *,
    propagate_nans: bool = False,
) -> Tensor:
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    windows = _original_windows("max_pool_grad", orig_input, orig_output, options)
    check_like("max_pool_grad", "grad", grad, windows.output_shape, orig_input)
    choices = choose(windows.stored(orig_input), windows.axes, windows.inner_dims, propagate_nans)
    out = Scatter.op(windows.stored(grad), choices, windows.axes, windows.inner_dims)
    return windows.shown(out)


def _max_pool_grad_grad(
    orig_input: Tensor,
    orig_output: Tensor,
    grad: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = "NHWC",
    *,
    explicit_paddings: Ints = (),
    propagate_nans: bool = False,
) -> Tensor:
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    windows = _original_windows("max_pool_grad_grad", orig_input, orig_output, options)
    check_like("max_pool_grad_grad", "grad", grad, orig_input.shape, orig_input)
    point = windows.stored(orig_input), windows.stored(orig_output)
    choices = Find.op(*point, windows.axes, windows.inner_dims, propagate_nans, False)
    return windows.shown(Gather.op(windows.stored(grad), choices, windows.axes, windows.inner_dims))


def _avg_pool_grad(
    orig_input_shape: Ints,
    grad: Tensor,
    ksize: Ints,
    strides: Ints,
    padding: str,
    data_format: str | None = "NHWC",
    *,
    explicit_paddings: Ints = (),
) -> Tensor:
    op, shape = "avg_pool_grad", list(orig_input_shape)
    check_input(op, "grad", grad, False, None)
    if len(shape) != grad.ndim or any(size < 0 for size in shape):
        raise ValueError(
            f"{op}: orig_input_shape must be a shape with grad's {grad.ndim} dimensions, "
            f"got {shape}"
        )
    options = Options(ksize, strides, padding, data_format, explicit_paddings)
    windows = place_windows(op, shape, options, grad)
    check_like(op, "grad", grad, windows.output_shape, grad)
    return windows.shown(Spread.op(windows.stored(grad), windows.axes, windows.inner_dims))


_WINDOW = "SymInt[] ksize, SymInt[] strides, str padding"
_PADS = "SymInt[] explicit_paddings=[]"
_NANS = "bool propagate_nans=False"
_ORIGINALS = "Tensor orig_input, Tensor orig_output, Tensor grad"


def _define_for_each_rank(
    kind: str, function: Callable[..., Tensor], keywords: str
) -> dict[str, Callable[..., Tensor]]:
    arguments = f"Tensor input, {_WINDOW}, str? data_format=None, *, {keywords}"
    return {
        name: composite(f"{name}({arguments}) -> Tensor", functools.partial(function, name))
        for name in (kind + suffix for suffix in _RANKS)
    }


MAX_POOLS = _define_for_each_rank("max_pool", _max_pool, f"{_PADS}, {_NANS}")
AVG_POOLS = _define_for_each_rank("avg_pool", _avg_pool, _PADS)
POOL = composite(
    "pool(Tensor input, SymInt[] window_shape, str pooling_type, SymInt[]? strides=None, "
    "str padding='VALID', str? data_format=None, SymInt[]? dilations=None, *, "
    f"{_PADS}, {_NANS}) -> Tensor",
    _pool,
)
MAX_POOL_WITH_ARGMAX = composite(
    f"max_pool_with_argmax(Tensor input, {_WINDOW}, str? data_format=None, "
    "ScalarType? output_dtype=None, bool include_batch_in_index=False, *, "
    f"{_PADS}, {_NANS}) -> (Tensor, Tensor)",
    _max_pool_with_argmax,
)
MAX_POOL_GRAD = composite(
    f"max_pool_grad({_ORIGINALS}, {_WINDOW}, {_PADS}, str? data_format='NHWC', *, {_NANS}) "
    "-> Tensor",
    _max_pool_grad,
)
MAX_POOL_GRAD_GRAD = composite(
    f"max_pool_grad_grad({_ORIGINALS}, {_WINDOW}, str? data_format='NHWC', *, {_PADS}, {_NANS}) "
    "-> Tensor",
    _max_pool_grad_grad,
)
AVG_POOL_GRAD = composite(
    f"avg_pool_grad(SymInt[] orig_input_shape, Tensor grad, {_WINDOW}, str? data_format='NHWC', "
    f"*, {_PADS}) -> Tensor",
    _avg_pool_grad,
)
