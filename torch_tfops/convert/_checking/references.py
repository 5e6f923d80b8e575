"""TensorFlow's results and gradients for a sample.

They come from the original model wherever that can run. It cannot start from a tensor inside a
function, or repeat torch's random numbers, so then TensorFlow's kernels run our reading of the
graph, node by node.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor

from torch_tfops.convert._checking import rounding
from torch_tfops.convert._checking.samples import Sample, as_inputs
from torch_tfops.convert._checking.shortcuts import safe_filter_gradients
from torch_tfops.convert._graph import Node, Region, ancestors, walk
from torch_tfops.convert._model import Model
from torch_tfops.convert._passes.seeds import RANDOM
from torch_tfops.convert._pipeline import instantiate, translate
from torch_tfops.convert._reading.interpreter import Interpreter, Log, needs_gpu
from torch_tfops.convert._reading.protos import as_tensorflow, as_torch
from torch_tfops.convert._signature import needed_arguments, nested

FAILURES = RuntimeError, ValueError, TypeError, IndexError  # of a module
REFUSALS = tf.errors.OpError, *FAILURES, KeyError, NotImplementedError  # of TensorFlow
_MOST_STEPS = 2000  # of a loop, on inputs that we made up
# TensorFlow's rules fail: for a block that stops early, for V2's order of gates, and below 0.
_WRONG_GRADIENTS = "BlockLSTM", "BlockLSTMV2", "RGBToHSV"

Gradients = list[tuple[Tensor, Tensor | None]]  # the value of an input or weight, and its gradient


class _Observer:
    def __init__(self, names: set[str] | None) -> None:
        self.names = names
        self.log: Log = {}

    def record(self, name: str, port: int, value: Tensor) -> None:
        if self.names is None or name in self.names:
            self.log.setdefault((name, port), []).append(value.clone())


class _Watching(Interpreter):
    """Puts each wanted weight on a tape."""

    def __init__(self, draws: Log, tape: Any, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(draws)
        self.tape, self.is_wanted = tape, is_wanted
        self.weights: dict[Node, Any] = {}

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node in self.weights:  # a constant in a loop
            return [self.weights[node]]
        results = super()._node(node, inputs)
        is_float = node.op in ("Const", "_Variable") and results[0].dtype.is_floating
        if is_float and self.is_wanted(results[0].numpy()):
            self.weights[node] = results[0]
            self.tape.watch(results[0])
        return results


class _Bounded(Interpreter):
    """Gives up on a long loop."""

    def _node(self, node: Node, inputs: list[Any]) -> list[Any]:
        if len(self.log.get((node.name, 0), ())) > _MOST_STEPS:
            raise ValueError(f"the loop around {node.name!r} takes over {_MOST_STEPS} steps")
        return super()._node(node, inputs)


class Reference:
    def __init__(self, model: Model, root: Region) -> None:
        self.model, self.root = model, root
        self.arguments = needed_arguments(model, root)
        self.random = {node.name for node in walk(root) if node.op in RANDOM}
        self.run = None if needs_gpu(root) else model.run
        self.is_original = False  # of the latest results
        self.may_not_end = any(map(_waits_for_a_value, walk(root)))
        self._observed: tuple[str, dict[str, Tensor]] | None = None

    def require_an_end(self, sample: Sample) -> None:
        """A loop such as `while x < 1: x *= 2` never ends on some inputs. Raises ValueError."""
        if self.may_not_end:
            with contextlib.suppress(NotImplementedError):  # it has no kernel
                _Bounded(None).region(self.root, as_inputs(sample))

    def results(self, sample: Sample) -> list[Tensor]:
        draws, inputs = self._draws(sample), as_inputs(sample)
        self.is_original = self.run is not None and not draws
        if self.is_original and self.run is not None:
            return list(map(as_torch, self.run(inputs)))
        return list(map(as_torch, Interpreter(draws).region(self.root, inputs)))

    def rounding_errors(self, sample: Sample) -> list[float]:
        return rounding.errors(self.root, sample, self._draws(sample))

    def gradients(
        self, sample: Sample, upstream: Mapping[int, Tensor], is_wanted: Callable[[Any], bool]
    ) -> Iterator[Gradients]:
        """Each way to ask TensorFlow that works, the best first."""
        if any(node.op in _WRONG_GRADIENTS for node in walk(self.root)):
            return
        grads = {place: as_tensorflow(x) for place, x in upstream.items()}
        # The original would apply its custom gradients, and not the true ones.
        is_original = self.is_original and not self.model.true_gradients
        for ask in [self._of_original] * is_original + [self._of_kernels]:
            try:
                with safe_filter_gradients():
                    pairs = ask(sample, grads, is_wanted)
            except Exception:  # TensorFlow's gradient functions raise errors of every type
                continue
            yield [
                (as_torch(x), None if grad is None else as_torch(tf.convert_to_tensor(grad)))
                for x, grad in pairs
            ]

    def observe(self, sample: Sample, names: set[str] | None = None) -> Log:
        """The module's values at those nodes, or at all of them, up to any failure."""
        self._observed = self._observed or translate(self.model, observer="observe")
        module: Any = instantiate(*self._observed)
        module.observe = _Observer(names)
        torch.default_generator.manual_seed(0)
        with contextlib.suppress(*FAILURES), torch.no_grad():
            module(*nested(self.arguments, sample).values())
        return module.observe.log

    def log(self, sample: Sample, draws: Log) -> Log:
        running = Interpreter(draws)
        with contextlib.suppress(*REFUSALS):  # what ran before a failure may still differ
            running.region(self.root, as_inputs(sample))
        return running.log

    def _draws(self, sample: Sample) -> Log:
        return self.observe(sample, self.random) if self.random else {}

    def _of_original(self, sample: Sample, grads: dict[int, Any], is_wanted: Any) -> Any:
        inputs, run = as_inputs(sample), self.run
        assert run is not None
        if self.model.reference is not None:
            return self.model.reference.gradients(
                inputs, {k: x.numpy() for k, x in grads.items()}, is_wanted
            )
        with tf.GradientTape() as tape:
            tape.watch(floats := _floats(inputs))
            results = run(inputs)
        weights = list(tape.watched_variables())
        return _backward(tape, results, grads, floats + weights, floats + weights)

    def _of_kernels(self, sample: Sample, grads: dict[int, Any], is_wanted: Any) -> Any:
        inputs, draws = as_inputs(sample), self._draws(sample)
        with tf.GradientTape() as tape:
            tape.watch(floats := _floats(inputs))
            running = _Watching(draws, tape, is_wanted)
            results = running.region(self.root, inputs)
        # The graph may have changed a variable since.
        first = [
            x.attrs["variable"].value if x.op != "Const" else y for x, y in running.weights.items()
        ]
        return _backward(tape, results, grads, [*floats, *running.weights.values()], floats + first)


def _backward(
    tape: Any, results: Any, grads: dict[int, Any], sources: list[Any], values: list[Any]
) -> Any:
    found = tape.gradient([results[place] for place in grads], sources, list(grads.values()))
    return list(zip(values, found, strict=True))


def _floats(inputs: list[Any]) -> list[Any]:
    return [x for x in inputs if x is not None and x.dtype.is_floating]


def _waits_for_a_value(node: Node) -> bool:
    """False of a loop whose condition is, or includes, `counter < limit` with a fixed limit."""
    if node.op != "_While":
        return False
    [body] = node.regions
    own = {*body.nodes, *body.params}
    conditions = [body.results[0]]
    for condition in conditions:
        if condition.node.op == "LogicalAnd":
            conditions += condition.node.inputs
        elif condition.node.op == "Less" and condition.node.inputs[0].node in body.params:
            counter, limit = condition.node.inputs
            step = body.results[1 + body.params.index(counter.node)].node
            is_counted = step.op in ("Add", "AddV2") and step.inputs[0] == counter
            is_fixed = ancestors([limit.node], own.__contains__).isdisjoint(body.params)
            if is_counted and step.inputs[1].equals(1) and is_fixed:
                return False
    return True
