"""Models from TensorFlow, lowered and in ONNX Runtime, at sizes other than the example's."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_tfops as tfops
from tests.helpers.export.programs import Onnx
from torch_tfops import convert

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.mark.parametrize("name", ["residual", "u_net", "lstm", "transformer", "recommender"])
def test_a_converted_model(name):
    keras = pytest.importorskip("keras")
    from tests.helpers.convert import models
    from tests.helpers.convert.parity import assert_near, converted
    from tests.helpers.tensorflow_parity import to_tensorflow

    if name == "recommender":
        model, example, other = models.Recommender(), models.bags(4), models.bags(6)
        module = converted(model, example)
    else:
        model, (example, other) = models.build(getattr(models, name), keras)
        module = convert.from_keras(model)
    shapes = [[Dim.AUTO] * x.ndim for x in example]
    program = torch.export.export(module, tuple(example), dynamic_shapes=shapes)
    lowered = tfops.export.lower(program, differentiable=False)
    for run in lowered.module(), Onnx(lowered):
        (found,) = tree_leaves(run(*other))
        assert_near(found, model(*map(to_tensorflow, other)), 1e-4)
