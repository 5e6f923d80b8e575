"""Times converted models beside `tf.function`, and times the conversion."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from timeit import timeit
from typing import Any

import keras
import tensorflow as tf
import torch
from torch import Tensor
from torch._inductor.utils import fresh_cache

from benchmarks.convert.workloads import WORKLOADS, Workload
from benchmarks.figures import Figure
from benchmarks.harness import OURS, Case, Contender, Options, Table, compare, table_of
from torch_tfops import convert

CONVERSION_LIMIT = 30


def _step(call: Callable[[], Tensor], parameters: list[Tensor], training: bool) -> Contender:
    """A training step ends with the norm of its gradients, which is what the contenders compare."""

    def run() -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(training):
            out = call()
        if not training:
            return (out,)
        gradients = torch.autograd.grad(out.square().mean(), parameters)
        return out.detach(), torch.nn.utils.get_total_norm(gradients)

    return run


def _in_tensorflow(model: Any, x: Tensor, training: bool) -> Contender:
    @tf.function
    def run(inputs: Any) -> tuple[Any, ...]:
        if not training:
            return (model(inputs),)
        with tf.GradientTape() as tape:
            out = model(inputs, training=True)
            loss = tf.reduce_mean(tf.square(out))
        gradients = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_variables))
        return out, tf.linalg.global_norm(list(gradients))

    return partial(run, tf.constant(x.numpy()))


def _case(name: str, workload: Workload, training: bool, compiles: bool) -> Case:
    keras.utils.set_random_seed(0)
    torch.compiler.reset()
    model, x = (make() for make in workload)
    module = convert.from_keras(model, training=training, check=False)
    call = torch.compile(module, fullgraph=True) if compiles else module
    ours = _step(partial(call, x), list(module.parameters()), training)
    return Case(name, 0, {OURS: ours, "tf.function": _in_tensorflow(model, x, training)})


def cases(compiles: bool, wanted: str) -> Iterator[Case]:
    for (title, workload), training in product(WORKLOADS.items(), (False, True)):
        if wanted in (name := f"{title}, {'training' if training else 'inference'}"):
            yield _case(name, workload, training, compiles)


@cache
def _compiled(options: Options) -> tuple[list[Figure], list[Figure]]:
    """The time of a call, and that of the first one, with an empty cache."""
    calls, first_calls = [], []
    for case in cases(True, options.wanted):
        with fresh_cache():
            ours, theirs = (timeit(run, number=1) for run in case.contenders.values())
            calls += compare([case], options.rounds)
        first_calls.append(Figure(case.name, ours, "tf.function", theirs, "s"))
    return calls, first_calls


def conversions(options: Options) -> Iterator[Figure]:
    """ResNet152 has three times the nodes, and so three times the limit."""
    for name, scale in ("ResNet50", 1), ("ResNet152", 3):
        if options.wanted in name:
            model = getattr(keras.applications, name)(weights=None)
            seconds = timeit(partial(convert.from_keras, model, check=False), number=1)
            yield Figure(name, seconds, "limit", CONVERSION_LIMIT * scale, "s")


TABLES = [
    table_of("Converted models, eager", partial(cases, False), "1, and no case under 0.75"),
    Table("Converted models, compiled", lambda options: _compiled(options)[0], "1.3"),
    Table("First call of a compiled model", lambda options: _compiled(options)[1]),
    Table("Time to convert", conversions, "under the limit"),
]
