"""All that needs TensorFlow. Only the loaders import this, when they are called."""

try:
    import tensorflow as tf
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "convert: reading a model needs TensorFlow: pip install 'torch_tfops[convert]'"
    ) from error

# The caller may be inside a Graph, or may have turned eager execution off, as TF1 programs do.
eager_mode = tf.__internal__.eager_context.eager_mode
