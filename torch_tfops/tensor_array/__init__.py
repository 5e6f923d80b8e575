"""TensorArray, and the loops that fill one."""

__all__: list[str] = []
