"""The batch normalisation layer."""

__all__: list[str] = []
