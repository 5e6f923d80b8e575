"""Stands between the dispatcher and each kernel, and compares every call that passes."""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import PRIMITIVES

# By the bytes of a real number, as a share of a result's size plus that of its typical neighbour.
_TOLERANCES = {4: 1e-4, 8: 1e-11}


class Comparison:
    """`key` picks the kernels. A fault is kept for each primitive and dtype, the first found."""

    def __init__(self, key: torch.DispatchKey) -> None:
        self.keys = torch.DispatchKeySet(key)
        self.calls: dict[str, int] = {}
        self.faults: dict[tuple[str, torch.dtype], str] = {}
        self._is_in_reference = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A dispatch mode would turn plain calls away from the primitives that only they use."""
        library = torch.library.Library("tfops", "IMPL")
        for name, primitive in PRIMITIVES.items():
            if primitive.has_native_kernels:
                library.impl(name, functools.partial(self._call, name), "BackendSelect")
        try:
            yield
        finally:
            del library
            gc.collect()

    def _call(self, name: str, *args: Any) -> Any:
        primitive: Any = PRIMITIVES[name]
        if self._is_in_reference:
            return primitive.portable(*args)
        wide = [_widened(x) if isinstance(x, Tensor) else x for x in args]
        self._is_in_reference = True
        try:
            expected = primitive.portable(*wide)
        finally:
            self._is_in_reference = False

        run = functools.partial(primitive.overload.redispatch, self.keys, *args)
        found = run()
        # Some write to their arguments, and the others must not.
        pairs = zip(
            _tensors(found) + _tensors(args), _tensors(expected) + _tensors(wide), strict=True
        )
        fault = next(filter(None, (_difference(*pair) for pair in pairs)), None)
        if not fault and name != "_channel_normalize_and_move":
            pairs = zip(_tensors(found), _tensors(run()), strict=True)
            if not all(torch.equal(_bits(first), _bits(second)) for first, second in pairs):
                fault = "two runs differ"
        self.calls[name] = self.calls.get(name, 0) + 1
        if fault:
            shapes = " ".join(str(list(x.shape)) for x in _tensors(args))
            self.faults.setdefault((name, _tensors(args)[0].dtype), f"{shapes}: {fault}")
        return found


def _tensors(values: Any) -> list[Tensor]:
    return [
        x for x in ([values] if isinstance(values, Tensor) else values) if isinstance(x, Tensor)
    ]


def _widened(x: Tensor) -> Tensor:
    is_exact = not (x.is_floating_point() or x.is_complex())
    dtype = x.dtype if is_exact else torch.promote_types(x.dtype, torch.float64)
    return x.detach().cpu().to(dtype, copy=True)


def _bits(x: Tensor) -> Tensor:
    return x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _difference(result: Tensor, expected: Tensor) -> str | None:
    found = _widened(result)
    if found.shape != expected.shape:
        return f"shape {list(found.shape)}, not {list(expected.shape)}"
    is_right = found == expected
    if is_right.all():
        return None
    if result.is_floating_point() or result.is_complex():
        info, expected = torch.finfo(result.dtype), _widened(expected)
        # An empty min or max is the limit of its dtype.
        is_limit = expected.abs() == torch.finfo(torch.float64).max
        expected = torch.where(is_limit, expected.sgn() * info.max, expected)
        sizes = expected.abs().masked_fill(is_limit, 0).nan_to_num(0, 0)
        typical = sizes.sum() / sizes.count_nonzero().clamp(min=1)
        tolerance = _TOLERANCES.get(info.bits // 8, 2 * info.eps)
        slack = tolerance * (sizes + typical) + info.tiny * info.eps
        is_right = (found == expected) | ((found - expected).abs() <= slack)
        is_right |= found.isnan() & expected.isnan()
    if is_right.all():
        return None
    first = tuple((~is_right).nonzero()[0].tolist())
    return (
        f"{int((~is_right).sum())} of {found.numel()} differ; "
        f"at {list(first)}, {found[first].item()} is not {expected[first].item()}"
    )
