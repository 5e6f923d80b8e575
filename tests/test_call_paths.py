"""A plain call skips Python's checks, and may skip its rules. Neither may change what it gives."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import torch_tfops as tfops
from tests.helpers.op_info import COMPLEX, FLOATS, INTEGERS
from tests.helpers.op_table import each_op, gradients, outputs, requiring_grad
from torch_tfops._core import native
from torch_tfops._torch import accelerator

with_accelerator = pytest.mark.skipif(
    os.environ.get("TFOPS_ACCELERATOR") == "0" or not native.DEVICES,
    reason="the accelerator is switched off, or the build is portable",
)


class Watching(TorchFunctionMode):
    """Under any mode, a call takes the long way, with all its checks."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def outcome(function, args):
    try:
        return outputs(function(*args))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def is_refused_on_the_cpu(function, args):
    return isinstance(outcome(function, tree_map_only(torch.Tensor, torch.Tensor.cpu, args)), str)


def other_forms(arg):
    """Some are wrong, and some are only unusual."""
    yield from (None, True, 2.0, -1, "valid", [2.0])
    if isinstance(arg, torch.Tensor):
        yield from (arg.to(dtype) for dtype in (torch.bool, *FLOATS, *INTEGERS[::3], COMPLEX[0]))
        yield from (arg[None], arg[..., None], arg.flatten(), arg.sum().to(arg.dtype))
        yield from (torch.nn.Parameter(arg, False), arg.tolist(), arg.to_sparse())
        if arg.ndim:
            yield from (arg[1:], arg[..., 1:], arg[:0], arg.flip(0))
    elif isinstance(arg, (list, tuple)) and all(type(item) is int for item in arg):
        yield from ([*map(float, arg)], [*arg, 1], [True] * len(arg))
    elif type(arg) is int:
        yield from (float(arg), torch.tensor(arg), 0, 2**70)


@each_op()
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_any_argument_gives_what_the_long_way_gives(info, device):
    sample = info.sample(torch.float32 if torch.float32 in info.dtypes else info.dtypes[0], device)
    info.function(*sample)  # so that whatever is remembered is there to be found wrongly
    for position, arg in enumerate(sample):
        for form in other_forms(arg):
            args = [*sample[:position], form, *sample[position + 1 :]]
            if device == "cuda" and is_refused_on_the_cpu(info.function, args):
                continue  # a bad id would trip an assertion, which ends all use of the GPU
            found = outcome(info.function, args)
            with Watching():
                expected = outcome(info.function, args)
            if isinstance(expected, str) or isinstance(found, str):
                assert found == expected
            else:
                assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@each_op(differentiable=True)
def test_gradients_have_the_bits_of_the_long_way(info, device):
    def with_gradients(args):
        result = info.function(*args)
        return result, gradients(result, args, torch.Tensor.detach)[0]

    for args in map(requiring_grad, info.samples(torch.float32, device)):
        with Watching():
            expected = with_gradients(args)
        assert_close(with_gradients(args), expected, rtol=0, atol=0, equal_nan=True)


@with_accelerator
def test_the_accelerator_runs_no_python_for_the_dispatcher_or_a_transpose():
    assert accelerator.MODULE, accelerator.WHY_NOT
    x, ids, files = torch.ones(3, requires_grad=True), torch.tensor([0, 1, 1]), []
    loss = tfops.unsorted_segment_mean(x, ids, 2).sum()
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        loss.backward()
        sums = torch.ops.tfops._segment_add(x.detach(), ids, 2, "sum")
    finally:
        sys.setprofile(None)
    assert (x.grad.tolist(), sums.tolist()) == ([1, 0.5, 0.5], [1, 2])
    assert not [file for file in files if file.startswith(str(Path(tfops.__file__).parent))]


@with_accelerator
@pytest.mark.parametrize(
    "name",
    [
        *("autograd", "call_paths", "derivatives", "memory", "threads"),
        # These mostly take the Python path with the accelerator too.
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("registration", "vmap")),
    ],
)
@pytest.mark.parametrize("ops", ["some", pytest.param("all", marks=pytest.mark.exhaustive)])
def test_the_generic_tests_without_the_accelerator(name, ops):
    path = Path(__file__).with_name(f"test_{name}.py")
    command = [sys.executable, "-m", "pytest", "-q", path, *["--brief"] * (ops == "some")]
    environment = os.environ | {"TFOPS_ACCELERATOR": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
