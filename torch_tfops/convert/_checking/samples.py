"""Makes up inputs: of several sizes and ranges, since a graph does not say which it accepts."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_tfops.convert._graph import Node, Region, Type, ancestors, walk
from torch_tfops.convert._model import Sparse
from torch_tfops.convert._reading.protos import as_tensorflow, as_torch
from torch_tfops.convert._state import identifier

Sample = list[Any]  # a tensor for each flat input, or None for one that is not used
_MOST_ELEMENTS = 2**21  # in a tensor whose sizes we choose


class _Sizes(NamedTuple):
    batch: int  # for a free first dimension
    other: int
    rank: int  # where the graph does not give one


_SIZES = [
    *(_Sizes(2, 32, 2), _Sizes(2, 2, 0), _Sizes(1, 224, 4), _Sizes(2, 3, 1), _Sizes(1, 1, 3)),
    *(_Sizes(1, 2**10, 2), _Sizes(1, 2**14, 3), _Sizes(2**14, 1, 1)),
]
# The range of floats, and the bound of integers. Floats often hold pixels, or ids.
_RANGES = ((-2, 2), 8), ((0, 1), 2), ((0, 8), 3), ((0, 255), 64)


def labelled(nest: Any, label: str = "") -> Iterator[tuple[str, int]]:
    """The places in a nest of arguments or results, with names such as `x.0`."""
    if isinstance(nest, int):
        yield label, nest
    elif nest is not None:
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from labelled(item, f"{label}.{key}" if label else str(key))


def by_place(
    given: Mapping[str, Any], arguments: dict[str, Any], params: list[Node]
) -> dict[int, Tensor]:
    """The user's sample, whose names are TensorFlow's or the module's."""
    places = dict(labelled(arguments))
    known = {identifier(label): place for label, place in places.items()} | places
    if unknown := sorted(given.keys() - known.keys()):
        raise ValueError(f"convert: the sample has {unknown}, but the inputs are {list(places)}")
    found = {}
    for label, value in given.items():
        tensor = value.detach().cpu() if isinstance(value, Tensor) else as_torch(value)
        if not isinstance(tensor, Tensor):
            raise ValueError(f"convert: the sample for {label!r} must hold numbers")
        found[known[label]] = tensor.to(_dtype(params[known[label]].types[0]))
    return found


def pairs(
    root: Region, arguments: dict[str, Any], given: dict[int, Tensor]
) -> Iterator[list[Sample]]:
    """Two samples at a time, of equal shapes. There is only one if `given` holds every input."""
    params, keys = root.params, _table_keys(root)
    free = [x.op == "_Input" and place not in given for place, x in enumerate(params)]
    if not any(free):
        yield [[given.get(place) for place in range(len(params))]]
        return
    generator = torch.Generator().manual_seed(0)
    seen: list[list[list[int]]] = []
    batches = [len(x) for x in given.values() if x.ndim]
    is_large = any(math.prod(_shape(x.types[0], _SIZES[0])) > _MOST_ELEMENTS for x in params)
    for sizes in _SIZES:
        if batches or (is_large and sizes.batch == 2):
            sizes = sizes._replace(batch=batches[0] if batches else 1)
        shapes = [_shape(x.types[0], sizes) if y else [] for x, y in zip(params, free, strict=True)]
        if shapes in seen or (seen and max(map(math.prod, shapes)) > _MOST_ELEMENTS):
            continue
        seen.append(shapes)
        for bounds in _RANGES:
            pair = []
            for _ in range(2):
                sample: Sample = [
                    _random(_dtype(x.types[0]), shape, bounds, generator) if is_free else None
                    for x, shape, is_free in zip(params, shapes, free, strict=True)
                ]
                for place, known in keys.items() if bounds is _RANGES[0] else ():
                    if free[place]:
                        rows = torch.randint(len(known), shapes[place], generator=generator)
                        sample[place] = known[rows].to(_dtype(params[place].types[0]))
                for nest in arguments.values():
                    _make_consistent(nest, sample)
                pair.append([given.get(place, x) for place, x in enumerate(sample)])
            yield pair


def as_inputs(sample: Sample) -> list[Any]:
    return [None if x is None else as_tensorflow(x) for x in sample]


def changed(sample: Sample) -> Sample:
    """Other values in the same ranges, to learn whether the results depend on the user's sample."""

    def change(x: Any) -> Any:
        if x is None or not x.numel():
            return x
        return x.flatten().roll(1).view_as(x) * (0.5 if x.is_floating_point() else True)

    return list(map(change, sample))


def nudged(x: Any, sign: int) -> Any:
    """Moves each float by a few units in the last place. Whole numbers may be ids, and stay."""
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return x
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    step = sign * max(torch.finfo(x.dtype).eps, 1e-6) * noise
    return torch.where(x == x.round(), x, (x * (1 + step)).to(x.dtype))


def _table_keys(root: Region) -> dict[int, Tensor]:
    """By an input's place, the keys of a table that it is looked up in. Others give the default."""
    return {
        root.params.index(source): keys
        for node in walk(root)
        if node.op == "_Lookup" and (keys := node.inputs[1].constant) is not None and len(keys)
        for source in ancestors([node.inputs[0].node]).intersection(root.params)
    }


def _dtype(type: Type) -> torch.dtype:
    return type.dtype if isinstance(type.dtype, torch.dtype) else torch.float32


def _shape(type: Type, sizes: _Sizes) -> list[int]:
    shape: list[int | None] = [None] * sizes.rank if type.shape is None else list(type.shape)
    if len(shape) == 4 and shape[3] is None and sizes.other > 32:
        shape[3] = 3  # an image's channels
    return [
        (sizes.other if dim else sizes.batch) if n is None else n for dim, n in enumerate(shape)
    ]


def _random(dtype: torch.dtype, shape: list[int], bounds: Any, generator: Any) -> Tensor:
    (low, high), bound = bounds
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(shape, dtype=dtype, generator=generator) * (high - low) + low
    bound = {torch.uint8: 256, torch.bool: 2}.get(dtype, bound)
    return torch.randint(bound, shape, generator=generator).to(dtype)


def _make_consistent(nest: Any, sample: Sample) -> None:
    """The parts of a sparse or ragged tensor must agree."""
    if not isinstance(nest, tuple) or len(nest) < 2 or not all(isinstance(x, int) for x in nest):
        return
    parts = [sample[place] for place in nest]
    if any(x is None or not x.ndim for x in parts):
        return
    if isinstance(nest, Sparse):
        count, rank = len(sample[nest.values]), sample[nest.dense_shape].numel()
        sample[nest.indices] = torch.arange(count).unsqueeze(1).repeat(1, rank)
        sample[nest.dense_shape] = torch.full([rank], count)
    elif all(x.ndim == 1 and x.dtype in (torch.int32, torch.int64) for x in parts[1:]):
        rows = len(parts[0])
        for place in reversed(nest[1:]):
            splits = sample[place]
            sample[place] = torch.linspace(0, rows, len(splits)).to(splits.dtype)
            rows = len(splits) - 1
