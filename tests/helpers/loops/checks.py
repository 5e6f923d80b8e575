"""Compares a traced function's values and gradients with those of the same code run eagerly."""

import io

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import gradients, outputs, requiring_grad
from torch_tfops.loops._compiler import dynamo

slow = pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    dynamo._warn_once.cache_clear()
    # The cache's key does not cover our rules, so it could replay those of an earlier version.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def exported(function, args, **options):
    """Saved and loaded again. No example needs a gradient, so the program cannot count on that."""
    program = torch.export.export(Model(function), tuple(args), **options)
    assert "tfops._" not in str(program)  # internal ops may change
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file).module()


def traced(way, function, args):
    match way:
        case "export" | "strict":
            return exported(function, args, strict=way == "strict")
        case "lowered":
            return tfops.export.lower(torch.export.export(Model(function), tuple(args))).module()
        case "cpp_wrapper":
            return compiled(function, "inductor", options={"cpp_wrapper": True})
        case "dynamic":
            return compiled(function, dynamic=True)
        case "default":
            return torch.compile(function)
    return compiled(function, way)


def each(functions, ways, quick):
    """Runs a test on each `program` and `way`. Those not in `quick` are exhaustive."""
    cases = [
        pytest.param(
            f, way, id=f"{f.__name__}-{way}", marks=[] if f in quick.get(way, ()) else slow
        )
        for f in functions
        for way in ways
    ]
    return pytest.mark.parametrize(("program", "way"), cases)


def value_and_gradients(function, *args):
    args = requiring_grad(args)
    result = outputs(function(*args))
    learned = [arg for arg in args if arg.requires_grad]
    return result, gradients(result, args, lambda out: out.detach().cos())[0] or tuple(
        map(torch.zeros_like, learned)
    )


def check(function, traced, *args):
    assert_close(value_and_gradients(traced, *args), value_and_gradients(function, *args))
