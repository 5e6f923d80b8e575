"""Rolls a graph network out for 400 steps, and differentiates the whole trajectory.

Particles on a ring push their neighbours by learned messages, as in a learned simulator.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timing import report
from torch import Tensor

import torch_tfops as tfops

PARTICLES, NEIGHBOURS, WIDTH, STEPS, TICK = 64, (-2, -1, 1, 2), 16, 400, 0.01


def make_inputs() -> list[Tensor]:
    receivers = torch.arange(PARTICLES).repeat(len(NEIGHBOURS))
    senders = (receivers + torch.tensor(NEIGHBOURS).repeat_interleave(PARTICLES)) % PARTICLES
    positions, inner, outer = (torch.randn(x) for x in [(PARTICLES, 2), (2, WIDTH), (WIDTH, 2)])
    return [torch.tensor(STEPS), senders, receivers, positions, inner / 2, outer / WIDTH**2]


def roll_out(
    steps: Tensor, senders: Tensor, receivers: Tensor, start: Tensor, inner: Tensor, outer: Tensor
) -> Tensor:
    def step(i: Tensor, position: Tensor, velocity: Tensor, path: tfops.TensorArray) -> Any:
        messages = torch.relu((position[senders] - position[receivers]) @ inner) @ outer
        velocity = velocity + TICK * tfops.unsorted_segment_sum(messages, receivers, PARTICLES)
        position = position + TICK * velocity
        return i + 1, position, velocity, path.write(i, position)

    path = tfops.TensorArray(start.dtype, STEPS, element_shape=start.shape)
    first = 0, start, torch.zeros_like(start), path
    return tfops.while_loop(lambda i, *_: i < steps, step, first)[3].stack()


def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """The path, and the gradients of its mean square in the two weights."""
    weights = [weight.detach().requires_grad_() for weight in inputs[-2:]]
    path = function(*inputs[:-2], *weights)
    return [path.detach(), *torch.autograd.grad(path.square().mean(), weights)]


def roll_out_in_tensorflow(
    steps: Any, senders: Any, receivers: Any, start: Any, inner: Any, outer: Any
) -> list[Any]:
    import tensorflow as tf

    def step(i: Any, position: Any, velocity: Any, path: Any) -> Any:
        offsets = tf.gather(position, senders) - tf.gather(position, receivers)
        messages = tf.nn.relu(offsets @ inner) @ outer
        velocity = velocity + TICK * tf.math.unsorted_segment_sum(messages, receivers, PARTICLES)
        position = position + TICK * velocity
        return i + 1, position, velocity, path.write(i, position)

    with tf.GradientTape() as tape:
        tape.watch([inner, outer])
        path = tf.TensorArray(start.dtype, STEPS, element_shape=start.shape)
        first = 0, start, tf.zeros_like(start), path
        path = tf.while_loop(lambda i, *_: i < tf.cast(steps, tf.int32), step, first)[3].stack()
        loss = tf.reduce_mean(tf.square(path))
    return [path, *tape.gradient(loss, [inner, outer])]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also run the steps from C++")
    parser.add_argument("--tensorflow", action="store_true", help="compare with TensorFlow's loop")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    ways = {"eager": roll_out}
    if options.compile:
        ways["compiled"] = torch.compile(roll_out, fullgraph=True, options={"cpp_wrapper": True})
    trained = {name: functools.partial(with_gradients, way) for name, way in ways.items()}
    report(trained, roll_out_in_tensorflow if options.tensorflow else None, make_inputs())


if __name__ == "__main__":
    main()
