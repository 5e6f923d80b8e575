"""Batch normalisation and moments."""

__all__: list[str] = []
