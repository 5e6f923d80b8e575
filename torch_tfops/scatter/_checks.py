"""Checks of shapes and dtypes that TorchScript compiles too. A trace leaves sizes to torch."""

import torch
from torch import Tensor

from torch_tfops._core.arguments import as_indices
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.tracing import holds, is_static
from torch_tfops.segment._internal import aligned, without_repeats


def as_index(op: str, name: str, index: Tensor, src: Tensor) -> Tensor:
    if isinstance(index, Tensor) and isinstance(src, Tensor):  # as TorchScript knows they are
        return index
    if not isinstance(src, Tensor):
        raise TypeError(f"{op}: src must be a tensor, got {type(src).__name__}")
    return as_indices(op, name, index, src.device)


def last_dim(op: str, name: str, index: Tensor, src: Tensor) -> int:
    """The dimension of `src` that a sorted function works along."""
    rank = index.ndim
    if rank < 1 or rank > src.ndim or (rank > 1 and not _fits(index, src, rank - 1)):
        raise ValueError(_misfit(op, name, index, src))
    return rank - 1


def fitted(op: str, src: Tensor, index: Tensor, dim: int, takes: bool = False) -> Tensor:
    """Returns `index` with the rank of `src`, and with its length along `dim` unless it `takes`."""
    check_dim(op, src, dim)
    own = dim % src.dim()
    full = aligned(index, src.dim(), own)
    if not _fits(full, src, own) or not (takes or _broadcasts(full.size(own), src.size(own))):
        raise ValueError(f"{_misfit(op, 'index', index, src)} with dim = {dim}")
    if not takes:
        full = full.expand([src.size(own) if each == own else -1 for each in range(src.dim())])
    if torch.jit.is_scripting():
        return full
    return without_repeats(full, src, own) if is_ordinary(full) else full


def check_dim(op: str, src: Tensor, dim: int) -> None:
    if dim < -src.dim() or dim >= src.dim():
        raise IndexError(
            f"{op}: dim must be a dimension of src, which has shape {list(src.shape)}, got {dim}"
        )


def check_floats(op: str, src: Tensor) -> None:
    if not src.is_floating_point():
        raise ValueError(f"{op}: src must be floats, got {src.dtype}")


def checked_out_size(op: str, src: Tensor, dim: int, out: Tensor, size: int | None = None) -> int:
    """Checks that `out` is like `src`, but for its size along `dim`, which is `size` if given."""
    check_dim(op, src, dim)
    if out.dtype != src.dtype or out.device != src.device:
        raise ValueError(
            f"{op}: out must be {src.dtype} on {src.device}, got {out.dtype} on {out.device}"
        )
    shape = list(src.shape)
    if size is not None:
        shape[dim] = size
    elif out.dim() == src.dim():
        shape[dim] = out.size(dim)
    fits = out.dim() == src.dim()
    for each in range(src.dim()):
        fits = fits and are_equal(out.size(each), shape[each])
    if not fits:
        but = f", but for dimension {dim}" if size is None else ""
        raise ValueError(f"{op}: out must have shape {shape}{but}, got {list(out.shape)}")
    return shape[dim]


def are_equal(size: int, other: int) -> bool:
    if torch.jit.is_scripting():
        return size == other
    return torch.jit.is_tracing() or holds(size == other)


def _broadcasts(size: int, to: int) -> bool:
    if torch.jit.is_scripting():
        return size in (1, to)
    return (is_static(size) and size == 1) or are_equal(size, to)


def _fits(index: Tensor, src: Tensor, dim: int) -> bool:
    """Whether the other dimensions of `index` broadcast to the first of `src`."""
    fits = index.dim() <= src.dim()
    for each in range(index.dim()):
        fits = fits and (each == dim or _broadcasts(index.size(each), src.size(each)))
    return fits


def _misfit(op: str, name: str, index: Tensor, src: Tensor) -> str:
    return f"{op}: {name} of shape {list(index.shape)} does not fit src of shape {list(src.shape)}"
