"""Beam search over a recurrent language model: one loop that stops when every beam has ended.

The loop notes each step's tokens, and the beams that they extend. A scan then follows those back.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from timing import report
from torch import Tensor

import torch_tfops as tfops

END, VOCABULARY, WIDTH, BEAMS, LONGEST = 0, 64, 64, 4, 200
NEVER = -1e9


def make_weights() -> list[Tensor]:
    """A random model, in which the end token grows likelier with each step."""
    shapes = (VOCABULARY, WIDTH), (WIDTH, WIDTH), (WIDTH, VOCABULARY)
    embedding, recurrence, readout = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    is_end = (torch.arange(VOCABULARY) == END).double()
    return [embedding, recurrence / WIDTH**0.5, readout, is_end]


def search(
    prompt: Tensor, embedding: Tensor, recurrence: Tensor, readout: Tensor, is_end: Tensor
) -> list[Tensor]:
    """Each beam's tokens, as a column that `END` pads, and its log-probability."""

    def step(i: Tensor, last: Tensor, scores: Tensor, state: Tensor, *arrays: Any) -> Any:
        state = torch.tanh(embedding[last] + state @ recurrence)
        chances = torch.log_softmax(state @ readout + is_end * (i - 120), 1)
        chances = torch.where((last == END)[:, None], NEVER * (1 - is_end), chances)
        scores, best = torch.topk((scores[:, None] + chances).flatten(), BEAMS)
        parent, last = best // VOCABULARY, best % VOCABULARY
        tokens, parents = arrays[0].write(i, last), arrays[1].write(i, parent)
        return i + 1, last, scores, state[parent], tokens, parents

    beams = torch.arange(BEAMS)
    arrays = [tfops.TensorArray(torch.int64, 0, True, element_shape=[BEAMS]) for _ in range(2)]
    start = 0, prompt.expand(BEAMS), (NEVER * beams).double(), embedding.new_zeros(BEAMS, WIDTH)
    _, _, scores, _, tokens, parents = tfops.while_loop(
        lambda i, last, *_: (last != END).any(), step, (*start, *arrays), maximum_iterations=LONGEST
    )
    rows = tokens.stack(), parents.stack()
    found = tfops.scan(
        lambda kept, row: (row[0][kept[1]], row[1][kept[1]]), rows, (beams, beams), reverse=True
    )
    return [found[0], scores]


def search_in_tensorflow(
    prompt: Any, embedding: Any, recurrence: Any, readout: Any, is_end: Any
) -> list[Any]:
    import tensorflow as tf

    def step(i: Any, last: Any, scores: Any, state: Any, *arrays: Any) -> Any:
        state = tf.tanh(tf.gather(embedding, last) + state @ recurrence)
        chances = tf.nn.log_softmax(state @ readout + is_end * tf.cast(i - 120, tf.float64))
        chances = tf.where((last == END)[:, None], NEVER * (1 - is_end), chances)
        totals = tf.reshape(scores[:, None] + chances, [-1])
        scores, best = tf.math.top_k(totals, BEAMS, index_type=tf.int64)
        parent, last = best // VOCABULARY, best % VOCABULARY
        tokens, parents = arrays[0].write(i, last), arrays[1].write(i, parent)
        return i + 1, last, scores, tf.gather(state, parent), tokens, parents

    beams, state = tf.range(BEAMS, dtype=tf.int64), tf.zeros((BEAMS, WIDTH), tf.float64)
    arrays = [tf.TensorArray(tf.int64, 0, True, element_shape=[BEAMS]) for _ in range(2)]
    start = 0, tf.fill([BEAMS], prompt), NEVER * tf.cast(beams, tf.float64), state
    _, _, scores, _, tokens, parents = tf.while_loop(
        lambda i, last, *_: tf.reduce_any(last != END),
        step,
        (*start, *arrays),
        maximum_iterations=LONGEST,
    )
    found = tf.scan(
        lambda kept, row: (tf.gather(row[0], kept[1]), tf.gather(row[1], kept[1])),
        (tokens.stack(), parents.stack()),
        (beams, beams),
        reverse=True,
    )
    return [found[0], scores]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also run the steps from C++")
    parser.add_argument("--tensorflow", action="store_true", help="compare with TensorFlow's loop")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    inputs = [torch.tensor(7), *make_weights()]
    tokens, scores = search(*inputs)
    print(f"{len(tokens)} steps; the best beam has a log-probability of {scores[0]:.2f}")
    ways = {"eager": search}
    if options.compile:
        ways["compiled"] = torch.compile(search, fullgraph=True, options={"cpp_wrapper": True})
    report(ways, search_in_tensorflow if options.tensorflow else None, inputs)


if __name__ == "__main__":
    main()
