"""The examples' loops are TensorFlow's, and the decoder learns its task."""

import importlib
from pathlib import Path

import pytest
import torch

tf = pytest.importorskip("tensorflow")

from tests.helpers.tensorflow_parity import assert_matches_tensorflow  # noqa: E402


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("decoder")


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--compile"], marks=pytest.mark.exhaustive)], ids=str
)
def test_it_learns_to_count_down(example, options, capsys):
    example.main([*options, "--tensorflow"])
    expected = [f"{n}: {' '.join(map(str, reversed(range(n))))}" for n in range(1, 8)]
    assert capsys.readouterr().out.splitlines() == [*expected, "TensorFlow's logits agree"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_logits_and_gradients_match_tensorflow(example, is_compiled):
    model = example.Decoder()
    names, weights = zip(*model.named_parameters(), strict=True)

    def ours(prompt, *weights):
        return torch.func.functional_call(model, dict(zip(names, weights, strict=True)), prompt)

    if is_compiled:
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    theirs = tf.function(lambda prompt, *weights: example.decode_in_tensorflow(weights, prompt))
    prompts = [torch.tensor(token) for token in range(1, 8)]
    assert len({len(model(prompt)) for prompt in prompts}) > 1
    for prompt in prompts:
        assert_matches_tensorflow(ours, theirs, (prompt, *weights))


@pytest.mark.parametrize("name", ["beam_search", "rollout"])
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--compile"], marks=pytest.mark.exhaustive)], ids=str
)
def test_a_long_loop_agrees_with_tensorflow(example, name, options, capsys):
    importlib.import_module(name).main([*options, "--tensorflow"])
    assert capsys.readouterr().out.endswith(f"{2 + len(options)} ways agree\n")
