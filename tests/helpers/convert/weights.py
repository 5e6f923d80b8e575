"""For tests that compare the names of weights with those of either Keras."""

import keras
import pytest
import tf_keras

BOTH_KERASES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras_3", "keras_2"])


def parameter_names(module):
    return {name for name, _ in module.named_parameters()}


def by_path(variables):
    return {getattr(x, "path", x.name).removesuffix(":0").replace("/", "."): x for x in variables}
