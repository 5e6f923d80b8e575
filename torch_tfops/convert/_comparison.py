"""Compares a converted module with TensorFlow, and finds the first node that differs."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor

from torch_tfops.convert._graph import Region, Type, walk
from torch_tfops.convert._model import Model, Sparse
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._pipeline import instantiate, translate
from torch_tfops.convert._reading.interpreter import Interpreter, Log
from torch_tfops.convert._reading.preparing import prepare
from torch_tfops.convert._reading.protos import as_tensorflow, as_torch
from torch_tfops.convert._signature import needed_arguments, nested

_FAILURES = RuntimeError, ValueError, TypeError, IndexError
_BATCH = 2
_FREE_SIZES = 32, 2, 224  # tried in turn, until TensorFlow accepts one
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2  # as shares of a tensor's largest value


class NoSampleError(Exception):
    pass


class _Observer:
    def __init__(self) -> None:
        self.log: Log = {}

    def record(self, name: str, port: int, value: Tensor) -> None:
        self.log.setdefault((name, port), []).append(value.clone())


class Comparison:
    """`given` holds sample inputs by name. The others are random."""

    def __init__(self, model: Model, given: Mapping[str, Any]) -> None:
        self.model, self.root = model, prepare(model)
        self.arguments = needed_arguments(model, self.root)
        self.is_random = any(node.op in RANDOM for node in walk(self.root))
        self.tolerance = _HALF_TOLERANCE if _uses_halves(self.root) else _TOLERANCE
        places = {
            label: place
            for key, nest in self.arguments.items()
            for label, place in _labels(key, nest)
        }
        if unknown := sorted(given.keys() - places.keys()):
            raise ValueError(
                f"convert: the sample has {unknown}, but the inputs are {list(places)}"
            )
        self.given = {places[key]: as_torch(value) for key, value in given.items()}

    def largest_error(self, module: torch.nn.Module) -> float:
        """Of any result, as a share of its largest value."""
        expected = self._choose_inputs()
        torch.manual_seed(0)
        try:
            results = dict(_leaves(self.model.structure, self._call(module)))
        except _FAILURES as error:
            self.failure = error
            return math.inf
        return max((_error(results[place], x) for place, x in enumerate(expected)), default=0.0)

    def first_difference(self) -> str:
        ours, interpreter = self._observe(), Interpreter({})
        interpreter.draws = ours
        # What ran before a failure may still differ.
        with contextlib.suppress(tf.errors.OpError, NotImplementedError, KeyError):
            interpreter.region(self.root, map(as_tensorflow, self.inputs))
        ops = {node.name: node.op for node in walk(self.root)}
        for (name, port), visits in ours.items():
            for found, wanted in zip(visits, interpreter.log.get((name, port), ()), strict=False):
                if (error := _error(found, wanted)) > self.tolerance:
                    shapes = f"shape {list(found.shape)} for {list(wanted.shape)}"
                    how = shapes if found.shape != tuple(wanted.shape) else f"off by {error:.2g}"
                    return f"The first node that differs is {name!r} ({ops[name]}): {how}."
        if hasattr(self, "failure"):
            last = f" after the node {list(ours)[-1][0]!r}" if ours else ""
            return f"The module failed{last}: {self.failure}"
        return (
            "No single node differs, so the cause is in how the graph or its variables were read."
        )

    def _call(self, module: torch.nn.Module) -> Any:
        with torch.no_grad():
            return module(*nested(self.arguments, self.inputs).values())

    def _observe(self) -> Log:
        module: Any = instantiate(*translate(self.model, observer="observe"))
        module.observe = _Observer()
        torch.manual_seed(0)
        with contextlib.suppress(*_FAILURES):  # the log shows how far it came
            self._call(module)
        return module.observe.log

    def _choose_inputs(self) -> Any:
        """Returns TensorFlow's results for them."""
        for size in _FREE_SIZES:
            self.inputs = self._sample(size)
            values = [as_tensorflow(x) for x in self.inputs]
            try:
                if self.model.run is not None and not self.is_random:
                    return self.model.run(values)
                draws = self._observe() if self.is_random else {}
                return Interpreter(draws).region(self.root, values)
            except (tf.errors.OpError, ValueError, NotImplementedError, KeyError) as error:
                lines = getattr(error, "message", str(error)).strip().splitlines()
                # The cause lies between a traceback and the node's name.
                reason = next(
                    (x.strip() for x in lines[::-1] if x.strip()[:2] not in ("", "[[")), ""
                )
        raise NoSampleError(reason)

    def _sample(self, size: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        inputs = [_random(param.types[0], size, generator) for param in self.root.params]
        for sparse in (x for x in self.arguments.values() if isinstance(x, Sparse)):
            rank = inputs[sparse.dense_shape].numel()
            inputs[sparse.indices] = torch.arange(_BATCH).unsqueeze(1).repeat(1, rank)
            inputs[sparse.dense_shape] = torch.full([rank], _BATCH)
        return [self.given.get(place, x).to(x.dtype) for place, x in enumerate(inputs)]


def _random(type: Type, size: int, generator: torch.Generator) -> Tensor:
    """Integers are 0 or 1, which any table of ids has, and bytes take any value."""
    dtype = type.dtype if isinstance(type.dtype, torch.dtype) else torch.float32
    sizes = [
        (size if dim else _BATCH) if n is None else n for dim, n in enumerate(type.shape or ())
    ]
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(sizes, dtype=dtype, generator=generator)
    return torch.randint(256 if dtype == torch.uint8 else 2, sizes, generator=generator).to(dtype)


def _uses_halves(root: Region) -> bool:
    return any(
        x.dtype in (torch.float16, torch.bfloat16) for node in walk(root) for x in node.types
    )


def _labels(label: str, nest: Any) -> Iterator[tuple[str, int]]:
    if isinstance(nest, int):
        yield label, nest
    elif nest is not None:
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _labels(f"{label}.{key}", item)


def _leaves(nest: Any, value: Any) -> Iterator[tuple[int, Tensor]]:
    if isinstance(nest, int):
        yield nest, value
    elif nest is not None:
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _leaves(item, value[key])


def _error(found: Tensor, reference: Any) -> float:
    wanted = as_torch(reference)
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return math.inf
    if not (found.is_floating_point() or found.is_complex()) or not found.numel():
        return 0.0 if torch.equal(found, wanted) else math.inf
    agrees = (found == wanted) | (found.isnan() & wanted.isnan())
    worst = torch.where(agrees, 0, (found - wanted).abs()).nan_to_num(math.inf, math.inf).max()
    return float(worst) / max(float(wanted.abs().nan_to_num(0, 0).max()), 1e-4)
