"""A seeded generator of small graphs that chain the table's ops, to compare with TensorFlow.

A program has a few inputs, and a list of steps from `steps.py`. Each step takes earlier
values, and every value is a result, so a failure names the first step that differs. A program comes
with several samples, whose free sizes differ. TensorFlow's eager kernels are the reference.
"""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import torch
from torch.export import Dim

from tests.helpers.convert.steps import STEPS, Chooser, Step, limits_of
from tests.helpers.tensorflow_parity import to_torch

_REJECTIONS = tf.errors.OpError, ValueError, TypeError, IndexError
_LARGEST = 600  # elements in a value


class Value(NamedTuple):
    samples: list  # TensorFlow's tensor for each sample
    is_exact: bool  # whether both libraries must give the same bits, so that it may be rounded
    is_extreme: bool  # whether it may be so large that the order of a sum matters


class Call(NamedTuple):
    step: Step
    operands: list  # places among the values
    seed: int
    rank: int
    stops_gradient: bool = False  # TensorFlow has none here, and we may have the true one

    def __call__(self, values):
        operands = [values[place] for place in self.operands]
        if self.step.jumps:  # TensorFlow's kernels disagree on the sign of a zero
            operands = [x + tf.cast(x != x, x.dtype) for x in operands]
        result = self.step.function(Chooser(self.seed, self.rank), *operands)
        return tf.stop_gradient(result) if self.stops_gradient else result


class Program:
    """`mode` is "eager", "export" or "onnx": each leaves out what its documented limits refuse."""

    def __init__(self, seed, mode, length=24):
        self.seed, self.random = seed, random.Random(f"{mode} {seed}")
        self.specs, self.values, self.calls = [], [], []
        # ONNX Runtime refuses to load some models with a tensor that is always empty.
        self.least_size = 1 if mode == "onnx" else 0
        self._add_inputs(mode)
        steps = [step for step in STEPS if mode in step.modes]
        while len(self.calls) < length:
            self._try(self.random.choice(steps))

    def __call__(self, *inputs):
        values = list(inputs)
        for call in self.calls:
            values.append(call(values))
        return values[len(inputs) :]

    def concrete_function(self):
        return tf.function(self.__call__, autograph=False).get_concrete_function(*self.specs)

    def samples(self):
        """The inputs of each. The first has no free size below 2, so it can be an example."""
        return list(zip(*(x.samples for x in self.values[: len(self.specs)]), strict=True))

    def describe(self, index):
        call = self.calls[index]
        names = ["input"] * len(self.specs) + [x.step.name for x in self.calls]
        operands = ", ".join(f"{names[place]} {place}" for place in call.operands)
        return f"program {self.seed}, value {index + len(self.specs)}: {call.step.name}({operands})"

    def _add_inputs(self, mode):
        choice = self.random.choice
        # Each dimension has a size for each sample. A fixed one has the same in all.
        free = [(n, choice([1, 2, 5, 7]), choice([0, 1, 1, 3])) for n in (4, 6)]
        dimensions = [
            *free,
            *free,
            (1,) * 3,
            (2,) * 3,
            (3,) * 3,
            (choice([self.least_size, 1, 4, 5]),) * 3,
        ]
        shape = [choice(dimensions) for _ in range(choice([1, 2, 2, 3, 3, 4]))]
        while math.prod(map(max, shape)) > _LARGEST // 4:
            shape.pop()
        # ONNX Runtime lacks many operators in the other dtypes.
        floats = ["float32"] * 4 + ["float64"] * (mode != "onnx")
        integers = ["int32", "int64"] * 2 + ["int8", "uint8"] * (mode != "onnx")
        for dtype in [choice(floats)] * 2 + [choice(integers)]:
            own = shape[choice([0, 0, 1]) :] if self.specs else shape
            kind = choice(["plain", "plain", "nan", "limits"])
            samples = [self._draw([sizes[i] for sizes in own], dtype, kind) for i in range(3)]
            self.specs.append(tf.TensorSpec([None if x in free else x[0] for x in own], dtype))
            self.values.append(Value(samples, True, kind == "limits"))

    def _draw(self, shape, dtype, kind):
        """From few numbers, so that ties and zeros are common."""
        is_float = dtype.startswith("float")
        pool = [n / 4 for n in range(-8, 13)] + [41.0] if is_float else list(range(-4, 8))
        pool = [abs(n) for n in pool] if dtype == "uint8" else pool
        if kind == "limits":
            pool += limits_of(tf.as_dtype(dtype))
        elif kind == "nan" and is_float:
            pool += [math.nan] * 2
        numbers = self.random.choices(pool, k=math.prod(shape))
        return tf.constant(np.array(numbers, dtype).reshape(shape))

    def _try(self, step):
        """Adds the step, if it has operands that TensorFlow accepts in every sample."""
        places = [place for place, value in enumerate(self.values) if step.accepts(value)]
        if not places:
            return
        first = max(self.random.choices(places, k=2))  # later values make longer chains
        example = self.values[first].samples[0]
        alike = [x for x in places if self.values[x].samples[0].dtype == example.dtype]
        operands = [first, *self.random.choices(alike, k=step.arity - 1)]
        call = Call(step, operands, self.random.getrandbits(32), example.shape.rank)
        try:
            samples = [call([x.samples[i] for x in self.values]) for i in range(3)]
        except _REJECTIONS:
            return
        if any(x.shape.num_elements() > _LARGEST or x.shape.rank > 5 for x in samples):
            return
        if len({x.shape.rank for x in samples}) > 1 or tf.size(samples[0]) < self.least_size:
            return
        self.calls.append(call._replace(stops_gradient=not self._has_gradient(call)))
        sources = [self.values[place] for place in operands]
        is_exact = step.is_exact and all(x.is_exact for x in sources)
        is_extreme = any(np.any(np.abs(x.numpy().astype(float)) > 1e4) for x in samples)
        self.values.append(Value(samples, is_exact or not samples[0].dtype.is_floating, is_extreme))

    def _has_gradient(self, call):
        values = [x.samples[0] for x in self.values]
        sources = [values[place] for place in call.operands if values[place].dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            result = call(values)
        if not (sources and result.dtype.is_floating):
            return True
        try:
            return all(x is not None for x in tape.gradient(result, sources))
        except (LookupError, *_REJECTIONS):
            return False


def dynamic_shapes(program):
    return [[Dim.AUTO if n is None else Dim.STATIC for n in spec.shape] for spec in program.specs]


def as_torch(sample):
    return tuple(map(to_torch, sample))


def assert_same_values(program, run, index):
    """`run` takes torch's tensors, and returns the program's results."""
    sample = program.samples()[index]
    values = program.values[len(sample) :]
    for place, (found, value) in enumerate(zip(run(*as_torch(sample)), values, strict=True)):
        tolerance = 0 if value.is_exact else 2e-4
        what = f"{program.describe(place)}, in sample {index}"
        _assert_close(found.detach(), to_torch(value.samples[index]), tolerance, what)


def assert_same_gradients(program, run, index):
    """Of each result apart, wherever TensorFlow's gradient is finite."""
    sample = program.samples()[index]
    inputs = [x.requires_grad_(x.is_floating_point()) for x in as_torch(sample)]
    leaves, sources = inputs[:2], list(sample[:2])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        targets = program(*sample)
    generator = torch.Generator().manual_seed(0)
    for place, (found, target) in enumerate(zip(run(*inputs), targets, strict=True)):
        value = program.values[len(sample) + place]
        if not found.is_floating_point() or (value.is_extreme and not value.is_exact):
            continue
        upstream = torch.randint(1, 5, found.shape, generator=generator).to(found.dtype)
        upstream = upstream.where(~found.isnan(), 0)  # TensorFlow's slope at NaN follows no rule
        try:
            wanted = tape.gradient(target, sources, tf.constant(upstream.numpy()), "zero")
        except _REJECTIONS:  # some of its rules fail on empty tensors
            continue
        ours = [torch.zeros_like(x) for x in leaves]
        if found.requires_grad:
            ours = torch.autograd.grad(found, leaves, upstream, True, materialize_grads=True)
        wanted = [to_torch(tf.convert_to_tensor(x)) for x in wanted]
        for number, (x, y) in enumerate(zip(ours, wanted, strict=True)):
            is_compared = y.abs() < 1e6
            what = f"{program.describe(place)}, in sample {index}: gradient of input {number}"
            _assert_close(x.where(is_compared, 0), y.where(is_compared, 0), 2e-3, what)


def _assert_close(found, wanted, tolerance, what):
    """TensorFlow flushes subnormal numbers to 0, and torch keeps them."""
    atol = 0
    if wanted.is_floating_point() and wanted.numel():
        scale = float(wanted.abs().nan_to_num(0, 0).clamp(1, 100).max())
        atol = max(tolerance * scale, torch.finfo(wanted.dtype).tiny)
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=atol, equal_nan=True)
    close(found, wanted, msg=lambda text: f"{what}: {text}")
