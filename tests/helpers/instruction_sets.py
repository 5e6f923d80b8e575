import contextlib

from torch_tfops._core import native


@contextlib.contextmanager
def using_isa(name):
    before = native.active_isa()
    native.set_isa(name)
    try:
        yield
    finally:
        native.set_isa(before)
