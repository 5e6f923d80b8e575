"""A model that works on strings, as a torch module between two small SavedModels."""

import copy
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from torch import Tensor

from torch_tfops.convert._checking.errors import is_float, result_error
from torch_tfops.convert._checking.samples import labelled
from torch_tfops.convert._graph import Names, Output, Region, ancestors, walk
from torch_tfops.convert._model import Model
from torch_tfops.convert._passes import cuts
from torch_tfops.convert._passes.plumbing import UPDATES
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._reading import emitting, texts
from torch_tfops.convert._reading.interpreter import Interpreter, needs_gpu
from torch_tfops.convert._reading.preparing import prepare, uses_strings
from torch_tfops.convert._reading.protos import as_tensorflow, as_tensorflow_dtype, as_torch
from torch_tfops.convert._signature import nested
from torch_tfops.convert._state import identifier

FOLDERS = "start", "end"
_FREE_SIZES = 32, 224, 1  # tried in turn, until TensorFlow accepts one
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2  # as shares of a tensor's largest value

_Path = str | os.PathLike[str]


class NoSampleError(ValueError):
    pass


def cut(model: Model) -> "CutModel | None":
    """None if the model has no strings, or if they cannot be cut off."""
    if not uses_strings(model):
        return None
    root = prepare(model)
    parts = cuts.find(root)
    return None if parts is None else CutModel(model, root, parts)


class CutModel:
    """`model` is the numeric middle. A tensor has one name in all three parts."""

    def __init__(self, whole: Model, root: Region, parts: cuts.Cut) -> None:
        self.whole, self.root, self.parts = whole, root, parts
        names = Names(["self"])
        self.labels = dict(labelled(whole.arguments))
        self.names = {
            root.params[place][0]: names.fresh(identifier(label))
            for label, place in self.labels.items()
        }
        self.result_names, end_names = {}, Names()
        prefix = "" if isinstance(whole.structure, dict) else "output"
        for label, place in labelled(whole.structure, prefix):
            name = names.fresh(identifier(label))
            if place in parts.end_places:  # which may repeat an input's name, as a key does
                self.result_names[place] = end_names.fresh(identifier(label))
            else:
                self.result_names[place] = name
                self.names.setdefault(root.results[place], name)
        self.crossing = {names.fresh(self._crossing_name(x)): x for x in parts.start.results}

        kept = [place for place in range(len(root.results)) if place not in parts.end_places]
        extra = parts.middle.results[: len(parts.middle.results) - len(kept)]
        self.names |= {x: names.fresh(_name_for(x)) for x in extra}
        self.returned = [self.names[x] for x in extra] + [self.result_names[x] for x in kept]
        added = {name: len(root.params) + place for place, name in enumerate(self.crossing)}
        structure = {name: place for place, name in enumerate(self.returned)}
        self.model = dataclasses.replace(
            whole,
            arguments=added | whole.arguments,
            structure=structure if parts.end_places else whole.structure,
            is_cut=True,
            run=None,
            reference=None,
        )
        self.results = {
            "start": self.crossing,
            "end": {self.result_names[place]: root.results[place] for place in parts.end_places},
        }
        self.modules = {
            kind: emitting.as_module(self._inputs(part), part.nodes, self.results[kind])
            for kind, part in zip(FOLDERS, (parts.start, parts.end), strict=True)
            if part.results
        }

    def _crossing_name(self, output: Output) -> str:
        """Among several inputs, it starts with that of the one that it comes from."""
        upstream = ancestors([output.node])
        sources = [self.names[x[0]] for x in self.root.params if x in upstream]
        is_telling = len(sources) == 1 < len(self.root.params)
        return f"{sources[0]}_{_name_for(output)}" if is_telling else _name_for(output)

    def _inputs(self, part: cuts.Part) -> dict[str, Output]:
        return {self.names[x]: x for x in part.inputs}

    def description(self, folder: _Path | None = None) -> str:
        """Says what each part takes and returns."""
        own = {self.names[x]: x for x in self.parts.middle.inputs if x.node in self.root.params}
        returned = dict(zip(self.returned, self.parts.middle.results, strict=True))
        tables = {"the module": (self.crossing | own, returned)}
        for kind in self.modules:
            title = f"the {kind}" if folder is None else f"the SavedModel {Path(folder, kind)}"
            tables[title] = self._inputs(getattr(self.parts, kind)), self.results[kind]
        titles = list(tables)
        if "start" in self.modules:
            titles[:2] = titles[1], titles[0]
        lines = ["The model works on strings, which stay in TensorFlow. Run its parts in turn:"]
        for title in titles:
            lines.append(f"  {title}")
            for verb, tensors in zip(("takes", "returns"), tables[title], strict=True):
                lines += [f"    {verb:8}{_described(*item)}" for item in tensors.items()]
        if folder is None:
            lines.append("To have the parts in TensorFlow written as SavedModels, pass `cut_to`.")
        return "\n".join(lines)

    def save(self, folder: _Path) -> None:
        """Writes `folder/start` and `folder/end`, or the one that there is. Overwrites nothing."""
        paths = {Path(folder, kind): module for kind, module in self.modules.items()}
        if taken := [str(path) for path in paths if path.exists()]:
            raise FileExistsError(f"convert: {taken[0]!r} exists. Move it first.")
        for path, module in paths.items():
            tf.saved_model.save(module, os.fspath(path), module.__call__)

    def samples(self, given: Mapping[str, Any]) -> list[list[Tensor | None]]:
        """Flat inputs for `model`, from the start. None stands for one that it does not use."""
        return [self._feed(self.modules, inputs) for inputs, _ in self._trials(given)]

    def check(
        self, module: torch.nn.Module, given: Mapping[str, Any], folder: _Path | None = None
    ) -> float:
        """Runs the start, the module and the end in turn, and compares them with the whole model.

        `given` has samples of the model's own inputs, and the others are made up. The parts are
        those saved in `folder`, if there is one. Returns the largest error, as a share of its
        result's largest value, and raises ValueError if that is more than rounding.
        """
        parts = self.modules
        if folder is not None:
            parts = {kind: tf.saved_model.load(os.fspath(Path(folder, kind))) for kind in parts}
        halves = torch.float16, torch.bfloat16
        is_coarse = any(x.dtype in halves for node in walk(self.root) for x in node.types)
        worst = 0.0
        for inputs, wanted in self._trials(given):
            found = self._run(parts, copy.deepcopy(module), inputs)
            for place, name in self.result_names.items():
                error = _error(found[name], wanted[place], self._is_random)
                if error > (_HALF_TOLERANCE if is_coarse else _TOLERANCE):
                    raise ValueError(
                        f"convert: run in turn, the parts do not give TensorFlow's {name!r}: got "
                        f"{_shortened(found[name])} for {_shortened(wanted[place])}"
                    )
                worst = max(worst, error)
        return worst

    @property
    def _is_random(self) -> bool:
        return any(node.op in RANDOM for node in walk(self.root))

    def _call(self, parts: Mapping[str, Any], kind: str, values: Mapping[str, Any]) -> Any:
        if kind not in parts:
            return {}
        names = self._inputs(getattr(self.parts, kind))
        return parts[kind].__call__(**{name: values[name] for name in names})

    def _named(self, inputs: list[Any]) -> dict[str, Any]:
        return {self.names[x[0]]: y for x, y in zip(self.root.params, inputs, strict=True)}

    def _feed(self, parts: Mapping[str, Any], inputs: list[Any]) -> list[Tensor | None]:
        crossing = self._call(parts, "start", self._named(inputs))
        pairs = zip(self.root.params, inputs, strict=True)
        own = [as_torch(x) if param[0] in self.parts.middle.inputs else None for param, x in pairs]
        return own + [as_torch(crossing[name]) for name in self.crossing]

    def _run(self, parts: Mapping[str, Any], module: Any, inputs: list[Any]) -> dict[str, Any]:
        arguments = nested(self.model.arguments, self._feed(parts, inputs))
        used = [x for x in arguments.values() if any(y is not None for y in tf.nest.flatten(x))]
        with torch.no_grad():
            results = module(*used)
        leaves = dict(
            zip(tf.nest.flatten(self.model.structure), tf.nest.flatten(results), strict=True)
        )
        found = {name: as_tensorflow(leaves[place]) for place, name in enumerate(self.returned)}
        return found | self._call(parts, "end", self._named(inputs) | found)

    def _trials(self, given: Mapping[str, Any]) -> list[tuple[list[Any], list[Any]]]:
        """Inputs, with the whole model's results for them."""
        places = {identifier(label): place for label, place in self.labels.items()} | self.labels
        if unknown := sorted(given.keys() - places.keys()):
            raise ValueError(
                f"convert: the sample has {unknown}, but the inputs are {list(self.labels)}"
            )
        fixed = {places[label]: value for label, value in given.items()}
        is_whole = len(fixed) == len(self.labels)
        reason = "the results are empty, or do not vary with the input"
        for lowest, size in itertools.product((0, -1), _FREE_SIZES):
            trials = []
            try:
                for seed in range(1 if is_whole else 3):
                    inputs = texts.sample(self.root, self.whole.arguments, size, lowest, seed)
                    for place, value in fixed.items():
                        inputs[place] = _as_given(value, self.root.params[place][0])
                    trials.append((inputs, list(map(np.asarray, self._reference(inputs)))))
            except tf.errors.OpError as error:
                lines = [x.strip() for x in error.message.splitlines()]
                reason = next((x for x in lines[::-1] if x[:2] not in ("", "[[")), "")
                continue
            first, *others = (results for _, results in trials)
            varies = any(not all(map(np.array_equal, first, other)) for other in others)
            if any(x.size for x in first) and (varies or fixed):
                return trials
        raise NoSampleError(f"convert: found no sample to compare on: {reason}")

    def _reference(self, inputs: list[Any]) -> Any:
        whole = self.whole
        # Running a live model would change the user's own variables.
        is_changed = whole.reference is None and any(x.op in UPDATES for x in walk(self.root))
        if whole.run is None or is_changed or needs_gpu(self.root):
            return Interpreter(None).region(self.root, inputs)
        return whole.run(inputs)


def _name_for(output: Output) -> str:
    """`sparse/DenseShape:1` gives `dense_shape_1`."""
    if output.node.op == "_Lookup":
        return "lookup"
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", output.node.name.rpartition("/")[2]).lower()
    return identifier(f"{name}_{output.port}" if output.port else name)


def _described(name: str, output: Output) -> str:
    dtype, shape = output.type
    sizes = "of any shape" if shape is None else list(shape)
    source = f"{output.node.name}:{output.port}"
    return f"{name}: {str(dtype).removeprefix('torch.')} {sizes}, the tensor {source!r}"


def _as_given(value: Any, output: Output) -> Any:
    dtype = as_tensorflow_dtype(output.type.dtype)
    if (np.asarray(value).dtype.kind in "OSU") != (dtype == tf.string):
        raise ValueError(f"convert: the sample for {output.node.name!r} must be {dtype.name}")
    return tf.constant(value) if dtype == tf.string else tf.cast(np.asarray(value), dtype)


def _shortened(value: Any) -> str:
    return np.array2string(np.asarray(value), threshold=6, edgeitems=2).replace("\n", "")


def _error(found: Any, wanted: Any, is_random: bool) -> float:
    """Of random results only the shapes can be compared."""
    found = np.asarray(found)
    if found.shape != wanted.shape:
        return math.inf
    if is_random or np.array_equal(found, wanted):
        return 0.0
    if wanted.dtype.kind in "OS":
        try:  # they may be floats in print, whose last digits differ
            found, wanted = found.astype(float), wanted.astype(float)
        except ValueError:
            return math.inf
    tensors = as_torch(found), as_torch(wanted)
    return result_error(*tensors) if is_float(tensors[1]) else math.inf
