"""All that needs TensorFlow. Only the loaders import this, when they are called."""

try:
    import tensorflow  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "convert: reading a model needs TensorFlow: pip install 'torch_tfops[convert]'"
    ) from error
