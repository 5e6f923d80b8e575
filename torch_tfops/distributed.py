"""Importing this registers the ops with DTensor, as the first call with one does too."""

from torch_tfops._dtensor import dispatch as _dispatch  # noqa: F401
