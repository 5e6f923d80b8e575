"""Searches for a sample that would show a wrong result, and compares the module on it."""

import contextlib
import copy
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_tfops.convert._checking import samples
from torch_tfops.convert._checking.errors import (
    fingerprint,
    gradient_errors,
    is_float,
    result_error,
)
from torch_tfops.convert._checking.references import FAILURES, REFUSALS, Reference
from torch_tfops.convert._checking.samples import Sample
from torch_tfops.convert._cutting import CutModel, NoSampleError
from torch_tfops.convert._graph import Output, ancestors, walk
from torch_tfops.convert._model import Model
from torch_tfops.convert._reading.preparing import prepare
from torch_tfops.convert._reading.protos import as_torch
from torch_tfops.convert._signature import needed_arguments, nested

_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2  # as shares of a result's largest value
_GRADIENT_TOLERANCE, _HALF_GRADIENT_TOLERANCE = 2e-2, 2e-1  # as shares of a gradient's norm
_LEAST_VARIATION = 3  # in tolerances
_ROUNDING_MARGIN = 10  # times what TensorFlow's own result moves by, when it is nudged
_MOST_TRIALS = 8  # of samples that TensorFlow accepts, and whose results are not empty
_BLIND_TO_VALUES = "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"
# The sizes of what these return may depend on values.
_SELECTING = re.compile("Where|Suppression|Partition|Range|Sparse|Ragged|CTC|_While|_If|_Case")


@dataclass
class Verdict:
    """Of a module that was not found to differ."""

    mode: bool | None
    doubt: str | None = None  # why no match can be reported
    error: float = 0.0
    gradient_error: float | None = None
    samples: list[Sample] = field(default_factory=list)  # on which it was compared
    arguments: list[Any] = field(default_factory=list)  # the first, as the module takes it
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        where = {None: "", False: " in inference", True: " in training"}[self.mode]
        if self.doubt is not None:
            return f"NOT compared{where}, since {self.doubt}"
        text = f"The results match{where}, to {self.error:.1g} of their largest value"
        if self.gradient_error is not None:
            text += f", and the gradients to {self.gradient_error:.1g} of their norm"
        return ". ".join([text, *self.notes])


def require_known_inputs(model: Model, cut: CutModel | None, given: Mapping[str, Any]) -> None:
    """Raises as `compare` would for a sample with a wrong name, before anything is written."""
    if given and cut is not None:
        with contextlib.suppress(NoSampleError):
            cut.samples(given)
    elif given:
        root = prepare(model)
        samples.by_place(given, needed_arguments(model, root), root.params)


def compare(
    model: Model,
    module: torch.nn.Module,
    given: Mapping[str, Any],
    cut: CutModel | None = None,
    folder: Any = None,
) -> list[Verdict]:
    """Checks each mode, and raises ValueError on a mismatch. The module is left as it was.

    `given` has inputs by name, and the others are made up. If the model is the middle of `cut`,
    the parts are also run in turn, and `folder` is where they were saved.
    """
    with (
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # they would be about inputs that the user never gave
        own = copy.deepcopy(module).cpu()
        state = {name: x.detach().clone() for name, x in _tensors_of(own).items()}
        ready = None
        if cut is not None:
            try:
                whole_error = cut.check(own, given, folder)
                ready = cut.samples(given)
            except NoSampleError as error:
                return [Verdict(None, str(error).replace("convert: found", "there is"))]
        modes: Any = model.modes or {None: model}
        verdicts: list[Verdict] = []
        for mode, single in modes.items():
            proven = [x.samples for x in verdicts if x.samples]
            verdicts.append(_Comparison(single, own, state, mode).judge(given, ready, proven))
        if cut is not None:
            note = f"Run in turn, the parts match the original model, to {whole_error:.1g}"
            verdicts[0].notes.append(note)
        return verdicts


class _Comparison:
    def __init__(
        self, model: Model, module: torch.nn.Module, state: dict[str, Tensor], mode: bool | None
    ) -> None:
        self.module, self.state, self.mode = module, state, mode
        if mode is not None:
            module.train(mode)
        self.structure, self.root = model.structure, prepare(model)
        self.reference = Reference(model, self.root)
        self.labels = {place: x or "0" for x, place in samples.labelled(model.structure)}
        halves = torch.float16, torch.bfloat16
        is_coarse = any(x.dtype in halves for node in walk(self.root) for x in node.types)
        self.tolerance = _HALF_TOLERANCE if is_coarse else _TOLERANCE
        self.gradient_tolerance = _HALF_GRADIENT_TOLERANCE if is_coarse else _GRADIENT_TOLERANCE

    def judge(
        self, given: Mapping[str, Any], ready: list[Sample] | None, proven: list[list[Sample]]
    ) -> Verdict:
        """`proven` has the samples that served for another mode."""
        params, arguments = self.root.params, self.reference.arguments
        fixed = {} if ready else samples.by_place(given, arguments, params)
        groups: Iterable[list[Sample]] = (
            [ready]
            if ready
            else itertools.chain(proven, samples.pairs(self.root, arguments, fixed))
        )
        refusal, doubt, trials = None, None, 0
        too_small = []
        for group in groups:
            if (shapes := [getattr(x, "shape", None) for x in group[0]]) in too_small:
                continue
            try:
                for sample in group if len(group) > 1 else ():
                    self.reference.require_an_end(sample)
                wanted = [self.reference.results(sample) for sample in group]
            except REFUSALS as error:
                refusal = refusal or f"TensorFlow refused the sample inputs: {_cause(error)}"
                continue
            if empty := [x for place, x in self.labels.items() if not wanted[0][place].numel()]:
                doubt = doubt or f"the result {empty[0]!r} is empty for every sample"
                if len(empty) < len(self.labels) and not _hold_nan(wanted):
                    self._result_error(group[0], wanted[0])  # the others may still differ
                too_small += [shapes] * (not any(_SELECTING.search(x.op) for x in walk(self.root)))
                continue
            trials += 1
            # NaN mostly means that the sample lies outside the model's domain.
            if _hold_nan(wanted) and len(group) > 1:
                doubt = "TensorFlow's results hold NaN"
            elif None in (errors := list(map(self._result_error, group, wanted))):
                doubt = "rounding alone changes TensorFlow's own results by more than the tolerance"
            elif (constant := self._constant_result(group, wanted)) is not None:
                doubt = f"the result {constant!r} does not vary with the input"
            else:
                verdict = Verdict(self.mode, error=max((x or 0.0 for x in errors), default=0.0))
                verdict.samples = group
                verdict.arguments = list(nested(arguments, group[0]).values())
                self._compare_gradients(group, verdict)
                if not self.reference.is_original:
                    verdict.notes.append("TensorFlow ran the graph as it was read, node by node")
                return verdict
            if trials == _MOST_TRIALS:
                break
        return Verdict(self.mode, doubt or refusal)

    def _constant_result(self, group: list[Sample], wanted: list[list[Tensor]]) -> str | None:
        """One that should vary with the input, and does not. A class may stay if a score varies."""
        if len(wanted) == 1:
            try:
                self.reference.require_an_end(other := samples.changed(group[0]))
                wanted = [*wanted, self.reference.results(other)]
            except REFUSALS:  # the user's sample is all that there is
                return None
        first, *others = wanted
        varies = {
            place: any(
                result_error(x[place], first[place])
                > _LEAST_VARIATION * self.tolerance * is_float(first[place])
                for x in others
            )
            for place in self.labels
            if self._depends_on_inputs(self.root.results[place])
        }
        constant = [
            self.labels[place]
            for place, does in varies.items()
            if not does and (is_float(first[place]) or not any(varies.values()))
        ]
        return constant[0] if constant else None

    def _depends_on_inputs(self, result: Output) -> bool:
        sources = ancestors([result.node], lambda node: node.op not in _BLIND_TO_VALUES)
        return not sources.isdisjoint(self.root.params)

    def _reset(self, nudge: int = 0) -> None:
        with torch.no_grad():
            for name, tensor in _tensors_of(self.module).items():
                value, is_moved = self.state[name], nudge and tensor.requires_grad
                tensor.copy_(samples.nudged(value, nudge) if is_moved else value)

    def _call(self, sample: Sample, nudge: int = 0) -> dict[int, Tensor]:
        self._reset(nudge)
        torch.default_generator.manual_seed(0)
        results = self.module(*nested(self.reference.arguments, sample).values())
        return dict(_leaves(self.structure, results))

    def _result_error(self, sample: Sample, wanted: list[Tensor]) -> float | None:
        """None if the sample is too ill-conditioned to tell."""
        try:
            with torch.no_grad():
                found = self._call(sample)
        except FAILURES as error:
            raise self._mismatch(self._first_difference(sample, error)) from error
        errors = {place: result_error(x, wanted[place]) for place, x in found.items()}
        suspects = [x for x in errors if errors[x] > self.tolerance * is_float(wanted[x])]
        noise = [0.0] * len(wanted)
        with contextlib.suppress(*REFUSALS):
            noise = self.reference.rounding_errors(sample) if suspects else noise
        for place in suspects:
            if errors[place] > _ROUNDING_MARGIN * noise[place]:
                how = _difference(found[place], wanted[place])
                cause = self._first_difference(sample)
                raise self._mismatch(f"The result {self.labels[place]!r} {how}. {cause}")
        worst = max(errors.values(), default=0.0)
        return worst if worst <= _LEAST_VARIATION * self.tolerance else None

    def _compare_gradients(self, group: list[Sample], verdict: Verdict) -> None:
        """A kink spoils one sample, but a wrong rule spoils them all."""
        for sample in group:
            try:
                ours, upstream = self._gradients(sample)
            except FAILURES as error:
                verdict.notes.append(f"Backward raises, so no gradient was compared: {error}")
                return
            if not ours:
                return
            errors = self._gradient_errors(sample, ours, upstream)
            if not errors:
                verdict.notes.append("TensorFlow has no reliable gradient to compare with")
                return
            name = max(errors, key=errors.__getitem__)
            if errors[name] <= self.gradient_tolerance:
                verdict.gradient_error = errors[name]
                return
        # The sensitivity is the same on both sides, and the module's is the easier to measure.
        (_, grad), (_, nearby) = ours[name], self._gradients(sample, nudge=1)[0][name]
        noise = float(((nearby - grad).norm() / grad.norm()).nan_to_num(0, 0))
        # Results that are off by e flip about that share of ReLUs, which moves a norm by its root.
        if errors[name] > _ROUNDING_MARGIN * max(noise, verdict.error**0.5):
            raise self._mismatch(
                f"The gradient of {name} is off by {errors[name]:.2g} of its norm."
            )
        verdict.notes.append("The gradients are too sensitive to rounding to be compared")

    def _gradients(
        self, sample: Sample, nudge: int = 0
    ) -> tuple[dict[str, Any], dict[int, Tensor]]:
        """By name, each float input and parameter with its gradient; and the results' gradients."""
        inputs = [
            samples.nudged(x, nudge).requires_grad_()
            if x is not None and x.is_floating_point()
            else x
            for x in sample
        ]
        leaves = {
            f"the input {label!r}": inputs[place]
            for label, place in samples.labelled(self.reference.arguments)
        }
        leaves |= {f"the parameter {name!r}": x for name, x in self.module.named_parameters()}
        leaves = {k: x for k, x in leaves.items() if x is not None and x.is_floating_point()}
        self._reset()
        values = [x.detach().clone() for x in leaves.values()]
        with torch.enable_grad():
            results = {k: x for k, x in self._call(inputs, nudge).items() if x.is_floating_point()}
            generator = torch.Generator().manual_seed(0)
            upstream = {
                place: torch.randn(x.shape, generator=generator).to(x.dtype)
                for place, x in results.items()
            }
            total: Any = sum((x * upstream[place]).sum() for place, x in results.items())
        if not (leaves and results):
            return {}, {}
        grads: Any = map(torch.zeros_like, values)
        if total.requires_grad:
            grads = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)
        pairs = zip(values, (x.to_dense() for x in grads), strict=True)
        return dict(zip(leaves, pairs, strict=True)), upstream

    def _gradient_errors(
        self, sample: Sample, ours: dict[str, Any], upstream: dict[int, Tensor]
    ) -> dict[str, float]:
        known = {fingerprint(value) for value, _ in ours.values()}
        errors: dict[str, float | None] = {}
        for theirs in self.reference.gradients(sample, upstream, lambda x: fingerprint(x) in known):
            errors = gradient_errors(ours, theirs, min(10 * self.tolerance, 0.1)) | errors
            if errors.keys() == ours.keys():
                break
        return {name: error for name, error in errors.items() if error is not None}

    def _first_difference(self, sample: Sample, failure: Exception | None = None) -> str:
        ours = self.reference.observe(sample)
        theirs = self.reference.log(sample, ours)
        ops = {node.name: node.op for node in walk(self.root)}
        for (name, port), visits in ours.items():
            for found, value in zip(visits, theirs.get((name, port), ()), strict=False):
                wanted = as_torch(value)
                if result_error(found, wanted) > self.tolerance:
                    how = _difference(found, wanted)
                    return (
                        f"The first node that differs is {name!r} ({ops.get(name)}), which {how}."
                    )
        if failure is not None:
            last = f" after the node {list(ours)[-1][0]!r}" if ours else ""
            return f"The module failed{last}: {failure}"
        return "No single node differs, so the cause is in how the model was read."

    def _mismatch(self, cause: str) -> ValueError:
        where = {None: "", False: " in inference", True: " in training"}[self.mode]
        return ValueError(f"convert: the results are not TensorFlow's{where}. {cause}")


def _hold_nan(runs: list[list[Tensor]]) -> bool:
    return any(x.isnan().any() for results in runs for x in results)


def _tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Seeds advance in each call too, and are not in the state_dict."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _difference(found: Tensor, wanted: Tensor) -> str:
    if found.shape != wanted.shape:
        return f"has shape {list(found.shape)} for {list(wanted.shape)}"
    if found.dtype != wanted.dtype:
        return f"has dtype {found.dtype} for {wanted.dtype}"
    error = result_error(found, wanted)
    if is_float(found):
        return f"is off by {error:.2g} of its largest value"
    return f"differs in {error:.2%} of its elements"


def _cause(error: Exception) -> str:
    """It lies between a traceback and the node's name, or Keras's list of a call's arguments."""
    text = re.sub(r"\x1b\[\dm", "", str(getattr(error, "message", error)))  # Keras 3's bold type
    text = re.split(r"\n *(?:Original stack trace|(?:Call a|A)rguments received)", text)[0]
    lines = (line.strip() for line in reversed(text.splitlines()))
    return next((line for line in lines if line[:2] not in ("", "[[")), "")


def _leaves(nest: Any, value: Any) -> Iterator[tuple[int, Tensor]]:
    if isinstance(nest, int):
        yield nest, value
    elif nest is not None:
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _leaves(item, value[key])
