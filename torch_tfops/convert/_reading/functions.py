"""Models from concrete functions and from Keras."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from torch_tfops.convert._reading.concrete import function
from torch_tfops.convert._reading.keras_models import keras_model

__all__ = ["function", "keras_model", "load_keras"]


def load_keras(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(f"convert: there is no file {str(path)!r}")
    try:
        return tf.keras.models.load_model(path, compile=False)
    except Exception as error:  # from zip, HDF5, JSON or any layer
        raise ValueError(
            f"convert: {str(path)!r} is damaged, or Keras cannot load it: {error}"
        ) from None
