"""A recurrent decoder that stops on its own output, as one loop that trains and compiles.

It learns to count down: from the prompt 4 it should emit 3 2 1 0, where 0 is the end token.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import torch_tfops as tfops

END, VOCABULARY, WIDTH, LONGEST = 0, 8, 16, 12


class Decoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.recurrence = torch.nn.Parameter(0.1 * torch.randn(WIDTH, WIDTH))
        self.readout = torch.nn.Parameter(0.1 * torch.randn(WIDTH, VOCABULARY))

    def forward(self, prompt: Tensor) -> Tensor:
        """The logits of each step, up to and including the one that picks the end token."""

        def step(i: Tensor, token: Tensor, state: Tensor, logits: tfops.TensorArray) -> Any:
            embedded = torch.nn.functional.embedding(token, self.embedding)
            state = torch.tanh(embedded + state @ self.recurrence)
            scores = state @ self.readout
            return i + 1, scores.argmax(), state, logits.write(i, scores)

        logits = tfops.TensorArray(torch.float32, dynamic_size=True, element_shape=[VOCABULARY])
        *_, logits = tfops.while_loop(
            lambda i, token, state, logits: token != END,
            step,
            (0, prompt, self.readout.new_zeros(WIDTH), logits),
            maximum_iterations=LONGEST,
        )
        return logits.stack()


def decode_in_tensorflow(weights: Sequence[Any], prompt: Any) -> Any:
    """The same loop in TensorFlow, line for line."""
    import tensorflow as tf

    embedding, recurrence, readout = weights

    def step(i: Any, token: Any, state: Any, logits: Any) -> Any:
        embedded = tf.gather(embedding, token)
        state = tf.tanh(embedded + tf.linalg.matvec(recurrence, state, transpose_a=True))
        scores = tf.linalg.matvec(readout, state, transpose_a=True)
        return i + 1, tf.argmax(scores), state, logits.write(i, scores)

    logits = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[VOCABULARY])
    *_, logits = tf.while_loop(
        lambda i, token, state, logits: token != END,
        step,
        (0, prompt, tf.zeros(WIDTH), logits),
        maximum_iterations=LONGEST,
    )
    return logits.stack()


def loss_of(prompt: Tensor, logits: Tensor) -> Tensor:
    """Each token should be one less than the token that the decoder was fed."""
    fed = torch.cat([prompt.unsqueeze(0), logits[:-1].argmax(1)])
    return torch.nn.functional.cross_entropy(logits, fed - 1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="one graph serves every length")
    parser.add_argument("--tensorflow", action="store_true", help="compare with TensorFlow's loop")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    model = Decoder()
    decode = torch.compile(model, fullgraph=True) if options.compile else model
    prompts = [torch.tensor(token) for token in range(1, VOCABULARY)]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(20):
        optimizer.zero_grad()
        for prompt in prompts:
            loss_of(prompt, decode(prompt)).backward()
        optimizer.step()

    results = [decode(prompt).detach() for prompt in prompts]
    for prompt, logits in zip(prompts, results, strict=True):
        print(f"{prompt}:", *logits.argmax(1).tolist())

    if options.tensorflow:
        import tensorflow as tf

        weights = [tf.constant(weight.detach().numpy()) for weight in model.parameters()]
        theirs = tf.function(decode_in_tensorflow)
        for prompt, logits in zip(prompts, results, strict=True):
            expected = torch.tensor(theirs(weights, tf.constant(prompt.numpy())).numpy())
            torch.testing.assert_close(logits, expected)
        print("TensorFlow's logits agree")


if __name__ == "__main__":
    main()
