"""Sizes, and ops that rearrange, join, split or pad."""

import itertools
import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, tfops, torch
from torch_tfops.convert._sizes import as_sizes, choose, is_natural
from torch_tfops.convert._table.checks import not_negative
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.windows import transposed


@op("Shape")
def shape(input: Tensor, *, out_type: torch.dtype) -> Any:
    if isinstance(input.ndim, int):
        return list(input.shape)
    return torch.tensor(input.shape, dtype=out_type, device=input.device)


@op("ShapeN")
def shape_n(input: list[Tensor], *, out_type: torch.dtype) -> Any:
    return tuple(shape(x, out_type=out_type) for x in input)


@op("Size")
def size(input: Tensor, *, out_type: torch.dtype) -> Any:
    is_fixed = isinstance(input.ndim, int) and all(isinstance(n, int) for n in input.shape)
    return as_sizes(math.prod(input.shape) if is_fixed else input.numel())


@op("Rank")
def rank(input: Tensor) -> Any:
    return as_sizes(input.ndim if isinstance(input.ndim, int) else input.dim())


@op("BroadcastArgs")
def broadcast_args(first: list[int], second: list[int]) -> Any:
    pairs = itertools.zip_longest(first[::-1], second[::-1], fillvalue=1)
    return [choose(m == 1, n, m) for m, n in pairs][::-1]


@op("BroadcastGradientArgs")
@helper
def broadcast_axes(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For each of two shapes, the axes over which its gradient is summed."""
    count = max(first.shape[0], second.shape[0])
    padded = [functional.pad(x, [count - x.shape[0], 0], value=1) for x in (first, second)]
    differs = first.shape != second.shape or (first != second).any()
    ours, theirs = (((x == 1) & differs).nonzero()[:, 0].to(first.dtype) for x in padded)
    return ours, theirs


@op("ConcatOffset")
def concat_offset(axis: int, shapes: list[list[int]]) -> Any:
    offsets, start = [], 0
    for sizes in shapes:
        offsets.append([0] * len(sizes))
        offsets[-1][axis], start = start, start + sizes[axis]
    return tuple(offsets)


@op("Reshape")
def reshape(tensor: Tensor, shape: list[int]) -> Tensor:
    if isinstance(shape, list):
        is_fixed = all(type(n) is int and n != 0 for n in shape)
        if is_fixed or all(map(is_natural, shape)):
            return tensor.reshape(shape)
    return reshape_with_rest(tensor, shape)


@helper
def reshape_with_rest(x: Tensor, shape: list[int]) -> Tensor:
    """Beside a size of 0, torch refuses one of -1. TensorFlow finds it from the other sizes."""
    if any((n == 0) is True for n in x.shape):  # and so never for a symbolic size
        rest = 0
        if any((n == 0) is True for n in shape):
            rest = math.prod([n for n in x.shape if n]) // math.prod([n for n in shape if n > 0])
        shape = [rest if n == -1 else n for n in shape]
    return x.reshape(shape)


@op("EnsureShape")
@helper
def ensure_shape(input: Tensor, *, shape: Any) -> Tensor:
    if shape is not None and (
        input.ndim != len(shape)
        or any(size is not None and input.shape[dim] != size for dim, size in enumerate(shape))
    ):
        raise ValueError(f"expected shape {list(shape)}, got {list(input.shape)}")
    return input


@op("ExpandDims")
def expand_dims(input: Tensor, dim: int) -> Tensor:
    return input.unsqueeze(dim)


@op("Squeeze")
def squeeze(input: Tensor, *, squeeze_dims: list[int]) -> Tensor:
    if not squeeze_dims:
        return squeeze_all(input)
    if isinstance(input.ndim, int) and all(type(input.shape[dim]) is int for dim in squeeze_dims):
        return input.squeeze(squeeze_dims)
    return squeeze_free(input, squeeze_dims)


@helper
def squeeze_all(x: Tensor) -> Tensor:
    """An exported program has one rank, so it refuses a free size of 1."""
    message = "cannot squeeze a free size of 1 once exported"
    for size in x.shape:
        if tfops.export.is_dynamic(size):
            x = tfops.export.checked(x, torch.full((), size, dtype=torch.int64) != 1, message)
    return x.squeeze()


@helper
def squeeze_free(x: Tensor, dims: list[int]) -> Tensor:
    """Torch would leave a dimension whose size is not 1."""
    for dim in sorted({dim % x.ndim for dim in dims}, reverse=True):
        x = tfops.export.checked(x, x.shape[dim] == 1, f"cannot squeeze dimension {dim}")
        x = x.select(dim, 0)
    return x


@op("Transpose")
def transpose(x: Tensor, perm: list[int]) -> Tensor:
    is_fixed = isinstance(perm, list) and all(isinstance(axis, int) for axis in perm)
    return x if is_fixed and perm == list(range(len(perm))) else x.permute(perm)


@op("ConjugateTranspose")
def conjugate_transpose(x: Tensor, perm: list[int]) -> Tensor:
    return transpose(x, perm).conj_physical()


@op("InvertPermutation")
def invert_permutation(x: Tensor) -> Tensor:
    return x.argsort().to(x.dtype)


@op("BroadcastTo")
def broadcast_to(input: Tensor, shape: list[int]) -> Tensor:
    return input.expand(shape)


@op("Tile")
def tile(input: Tensor, multiples: list[int]) -> Tensor:
    is_once = isinstance(multiples, list) and all(type(n) is int and n == 1 for n in multiples)
    return input if is_once else input.repeat(multiples)


@op("ReverseV2")
def reverse(tensor: Tensor, axis: list[int]) -> Tensor:
    return tensor.flip(axis)


@op("ReverseSequence")
@helper
def reverse_sequence(input: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    x, ends = input.movedim((batch_dim, seq_dim), (0, 1)), lengths.long().unsqueeze(1)
    ends = tfops.export.checked(
        ends, (ends >= 0) & (ends <= x.shape[1]), "a length is out of range"
    )
    steps = torch.arange(x.shape[1], device=x.device)
    rows = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    return x[rows, torch.where(steps < ends, ends - 1 - steps, steps)].movedim(
        (0, 1), (batch_dim, seq_dim)
    )


@op("Roll")
@helper
def roll(input: Tensor, shift: list[int], axis: list[int]) -> Tensor:
    if not torch.compiler.is_exporting():
        return input.roll(shift, axis)
    for step, dim in zip(shift, axis, strict=True):  # ONNX would divide by an empty size
        places = torch.arange(input.shape[dim], device=input.device)
        size = places.new_full((), input.shape[dim]).clamp(min=1)
        input = input.index_select(dim, (places - step) % size)
    return input


@op("Pack")
def pack(values: list[Tensor], *, axis: int) -> Tensor:
    return torch.stack(values, axis)


@op("Unpack")
def unpack(value: Tensor, *, num: int, axis: int) -> Any:
    return value.unbind(axis)


@op("ConcatV2")
def concat(values: list[Tensor], axis: int) -> Tensor:
    return torch.cat(values, axis)


@op("Concat")
def concat_v1(axis: int, values: list[Tensor]) -> Tensor:
    return torch.cat(values, axis)


@op("Split")
def split(axis: int, value: Tensor, *, num_split: int) -> Any:
    is_fixed = isinstance(axis, int) and isinstance(value.ndim, int)
    total = value.shape[axis] if is_fixed else value.size(axis)
    if isinstance(total, int):
        return value.split([total // num_split] * num_split, axis)
    return split_evenly(value, num_split, axis)


@helper
def split_evenly(x: Tensor, count: int, axis: int) -> Any:
    """`split` would ask that the sizes add up, in a form that export cannot solve."""
    if not tfops.export.is_dynamic(x.shape[axis]):
        return x.split([x.shape[axis] // count] * count, axis)
    size = x.shape[axis] // count
    x = tfops.export.checked(x, x.shape[axis] % count == 0, f"cannot split into {count} parts")
    places = torch.arange(size, device=x.device)
    return [x.index_select(axis, places + part * size) for part in range(count)]


@op("SplitV")
@helper
def split_sizes(value: Tensor, sizes: list[int], axis: int, *, num_split: int) -> Any:
    """A size of -1 takes the rest."""
    rest = value.shape[axis] - sum(sizes) - 1
    return value.split([rest if size == -1 else size for size in sizes], axis)


@op("Pad", "PadV2")
def pad(input: Tensor, paddings: list[list[int]], value: float = 0) -> Tensor:
    pairs = list(paddings)
    while pairs and all(type(n) is int and n == 0 for n in pairs[0]):
        del pairs[0]
    sides = [side for pair in reversed(pairs) for side in pair]
    is_zero = isinstance(value, (int, float)) and value == 0
    options: dict[str, Any] = {} if is_zero else {"value": value}
    for side in sides:
        input = not_negative(input, side, "a padding")
    return functional.pad(input, sides, **options) if sides else input


@op("MirrorPad")
@helper
def mirror_pad(input: Tensor, paddings: list[list[int]], *, mode: str) -> Tensor:
    """SYMMETRIC repeats the edge, and REFLECT does not."""
    skip = 1 if mode == "REFLECT" else 0
    for dim, (before, after) in enumerate(paddings):
        if any(tfops.export.is_dynamic(n) or n != 0 for n in (before, after)):
            head = input.narrow(dim, skip, before).flip(dim)
            tail = input.flip(dim).narrow(dim, skip, after)
            input = torch.cat([head, input, tail], dim)
    return input


@op("MirrorPadGrad")
@helper
def mirror_pad_grad(grad: Tensor, paddings: list[list[int]], *, mode: str) -> Tensor:
    zeros = grad.new_zeros([n - sum(pair) for n, pair in zip(grad.shape, paddings, strict=True)])
    return transposed(lambda x: mirror_pad(x, paddings, mode=mode), zeros, grad)


@op("SpaceToBatchND")
@helper
def space_to_batch(input: Tensor, blocks: list[int], paddings: list[list[int]]) -> Tensor:
    count = len(blocks)
    sides = [side for pair in paddings[::-1] for side in pair]
    x = functional.pad(input, [0, 0] * (input.ndim - 1 - count) + sides)
    for dim in range(count, 0, -1):
        x = x.unflatten(dim, (x.shape[dim] // blocks[dim - 1], blocks[dim - 1]))
    return x.movedim(list(range(2, 2 * count + 1, 2)), list(range(count))).flatten(0, count)


@op("BatchToSpaceND")
@helper
def batch_to_space(input: Tensor, blocks: list[int], crops: list[list[int]]) -> Tensor:
    count = len(blocks)
    x = input.unflatten(0, (*blocks, -1)).movedim(
        list(range(count)), list(range(2, 2 * count + 1, 2))
    )
    for dim, (before, after) in enumerate(crops, 1):
        x = x.flatten(dim, dim + 1)
        x = x.narrow(dim, before, x.shape[dim] - before - after)
    return x
