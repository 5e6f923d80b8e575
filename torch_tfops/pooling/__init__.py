"""Max and average pooling with TensorFlow's padding."""

__all__: list[str] = []
