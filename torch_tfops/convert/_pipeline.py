"""The steps from a loaded model to a module."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from torch_tfops.convert._builder import Builder, full_names
from torch_tfops.convert._graph import Region, rewrite, walk
from torch_tfops.convert._model import Model
from torch_tfops.convert._module import ConvertedModule
from torch_tfops.convert._passes import (
    arrays,
    attention,
    biases,
    cells,
    checks,
    layers,
    loops,
    modes,
    patterns,
    products,
    weights,
)
from torch_tfops.convert._passes.pruning import prune
from torch_tfops.convert._reading.preparing import prepare
from torch_tfops.convert._signature import build, needed_arguments
from torch_tfops.convert._state import CONSTRAINTS_METHOD, LOSS_METHOD, State
from torch_tfops.convert._writing.module import Program, write

_Result = TypeVar("_Result")

_MODES = {False: "inference", True: "training"}
_CALLS = {False: "eval()", True: "train()"}
_OPTIONAL_PARTS = {LOSS_METHOD: "loss terms", CONSTRAINTS_METHOD: "constraints"}


class _OptionalPartError(Exception):
    """The other mode or a method cannot be converted. The rest of the model still can."""

    def __init__(self, part: str | None, cause: Exception) -> None:
        lines = [x.strip() for x in str(cause).removeprefix("convert: ").splitlines()]
        super().__init__(" ".join(lines[:2]))
        self.part = part  # the method's name, or None for the other mode


def translate(
    model: Model, report: Callable[[str], object] = len, observer: str | None = None
) -> tuple[str, dict[str, Tensor]]:
    """The source and the state_dict. `report` hears of each step, and of what the model has.

    What is optional and cannot be converted is taken out of `model`, and the module says why.
    """
    methods, left_out = model.methods, model.left_out
    while True:
        try:
            program = _Translation(model, report, observer).program
        except _OptionalPartError as error:
            if error.part is None:
                # If the loss terms were blamed first, they get another try.
                model.other_mode, model.methods, model.left_out = None, methods, left_out
                model.why_one_mode = f"its other mode could not be converted: {error}"
            else:
                model.methods = {key: x for key, x in model.methods.items() if key != error.part}
                model.left_out = model.left_out | {error.part: str(error)}
        else:
            for name, reason in model.left_out.items():
                program.missing[name] = f"the {_OPTIONAL_PARTS[name]} were left out: {reason}"
                report(f"Note: {program.missing[name]}")
            return write(program)


def instantiate(source: str, state: dict[str, Tensor]) -> ConvertedModule:
    with torch.inference_mode(False):  # or the parameters could never be trained
        module = ConvertedModule(source)
        module.load_state_dict(state)
    return module


class _Translation:
    def __init__(self, model: Model, report: Callable[[str], object], observer: str | None) -> None:
        self.model, self.observer, self.state = model, observer, State()
        self.origins: dict[Region, dict[str, str]] = {}
        self.custom_gradients: dict[str, None] = {}
        has_loss = LOSS_METHOD in model.methods and observer is None
        graphs = list(model.modes.values()) or [model]
        methods = model.methods if observer is None else {}
        optional: Any = {"methods": methods, "left_out": model.left_out}
        graphs = [replace(x, **optional, loss=x.loss if has_loss else None) for x in graphs]

        report("Reading the graph and its variables, and recognising layers and loops")
        roots = [self._guarded(graphs, x, self._region, x) for x in graphs]
        weights.thaw(roots, model.graph_def, model.is_from_file)
        report("Translating the ops")
        self.arguments = needed_arguments(model, roots[0])
        mode, warnings = _starting_mode(model, roots[0])
        forward = {
            is_training: self._guarded(graphs, x, self._built, x, root)
            for is_training, x, root in zip((mode, not mode), graphs, roots, strict=False)
        }
        self.program = Program(self.state, forward, {}, warnings, model.layer_types, bool(observer))
        self.arguments = {}
        for name, method in methods.items():
            try:
                self.program.methods[name] = self._built(method, self._region(method))
            except Exception as error:
                raise _OptionalPartError(name, error) from None
        for note in self._notes(mode, warnings):
            report(f"Note: {note}")

    def _guarded(
        self, graphs: list[Model], graph: Model, step: Callable[..., _Result], *arguments: object
    ) -> _Result:
        """Blames a failure on the loss terms if it can, and next on the second mode."""
        try:
            return step(*arguments)
        except Exception as error:  # a graph that nobody asked for may be broken in any way
            if graph.loss is not None:
                raise _OptionalPartError(LOSS_METHOD, error) from None
            if graph is not graphs[0]:
                raise _OptionalPartError(None, error) from None
            raise

    def _region(self, model: Model) -> Region:
        root = prepare(replace(model, results=[*model.results, *filter(None, [model.loss])]))
        self.origins[root] = full_names(root)
        modes.take_known_branches(root)
        self.custom_gradients |= dict.fromkeys(modes.custom_gradients(root))
        if self.model.true_gradients:
            modes.use_true_gradients(root)
        weights.demote_recurrent_state(root)
        patterns.fuse(root)
        products.fuse(root)
        rewrite(root, loops.as_scan)
        arrays.skip_round_trips(root)
        prune(root)
        cells.fuse(root)
        layers.fuse(root, keeps_draws=self.observer is not None)
        return root

    def _built(self, model: Model, root: Region) -> fx.Graph:
        if extra := needed_arguments(model, root).keys() - self.arguments.keys():
            raise NotImplementedError(f"it also needs the inputs {sorted(extra)}")
        self.state.filters.update(map(id, weights.filters(root)))
        # These come after the weights are found, since that looks for the ops that they replace.
        biases.fuse(root)
        attention.fuse(root)
        checks.tie_to_results(root)
        builder = Builder(self.state, self.origins[root], self.observer)
        graph = build(model, root, self.arguments, builder)
        self.state.start_next_graph()
        return graph

    def _notes(self, mode: bool, warnings: dict[bool, str]) -> Iterator[str]:
        if self.model.other_mode is not None:
            yield f"train() and eval() switch the module's mode. It starts in {_MODES[mode]}"
        yield from warnings.values()
        if self.custom_gradients:
            names = ", ".join(map(repr, self.custom_gradients))
            outcome = (
                "Their forward ops are differentiated instead"
                if self.model.true_gradients
                else "Backward through them raises, unless you pass --true-gradients"
            )
            yield f"these nodes have custom gradients: {names}. {outcome}"


def _starting_mode(model: Model, root: Region) -> tuple[bool, dict[bool, str]]:
    """The value of `training`, and a warning for each mode that the module cannot take."""
    if model.other_mode is not None:
        return bool(model.training), {}
    if model.why_one_mode is not None:
        lacking = [True, False] if model.training is None else [not model.training]
        text = f"does not change this model, since {model.why_one_mode}"
        return bool(model.training), {x: f"{_CALLS[x]} {text}" for x in lacking}

    mode = modes.is_for_training(root)
    is_unclear = not mode and modes.draws_noise(root)
    if model.training not in (None, mode) and not is_unclear:
        raise ValueError(
            f"convert: training={model.training} was asked for, but this graph was saved for "
            f"{_MODES[mode]} only. For both modes, convert the Keras model, a Keras 2 SavedModel, "
            "or a graph with a training switch."
        )
    warnings = {}
    if mode or is_unclear:
        warnings[False] = (
            "eval() does not change this model: its graph has one mode only, in which it draws "
            "random numbers or uses the statistics of the batch"
        )
    if not mode and any(node.op == "_Variable" for node in walk(root)):
        warnings[True] = (
            "train() does not change this model: its graph has one mode only. It can be trained, "
            "but any dropout stays off, and any batch norm keeps its stored statistics"
        )
    return mode or bool(model.training), warnings
