"""Times converted models beside `tf.function`, and times the conversion."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import tensorflow as tf
import torch
from torch import Tensor

from benchmarks.convert.workloads import COMPILED, EAGER
from benchmarks.figures import Figure
from benchmarks.harness import OURS, Case, Contender, Options, Table, table_of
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


def cases(compiles: bool, wanted: str) -> Iterator[Case]:
    for title, (build, sample) in (COMPILED if compiles else EAGER).items():
        for training in False, True:
            if wanted not in (name := f"{title}, {'training' if training else 'inference'}"):
                continue
            keras.utils.set_random_seed(0)
            torch.compiler.reset()
            model, x = build(), sample()
            module = convert.from_keras(model, training=training, check=False)
            call = torch.compile(module, fullgraph=True) if compiles else module
            contenders = {OURS: _step(partial(call, x), list(module.parameters()), training)}
            contenders["tf.function"] = _in_tensorflow(model, x, training)
            yield Case(name, 0, contenders)


def conversions(options: Options) -> Iterator[Figure]:
    """ResNet152 has three times the nodes, and so three times the limit."""
    for name, scale in ("ResNet50", 1), ("ResNet152", 3):
        if options.wanted in name:
            model = getattr(keras.applications, name)(weights=None)
            start = time.perf_counter()
            convert.from_keras(model, check=False)
            yield Figure(name, time.perf_counter() - start, "limit", CONVERSION_LIMIT * scale, "s")


TABLES = [
    table_of("Converted models, eager", partial(cases, False), "1, and no case under 0.75"),
    table_of("Converted models, compiled", partial(cases, True), "1.3"),
    Table("Time to convert", conversions, "under the limit"),
]
