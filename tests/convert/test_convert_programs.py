"""Generated graphs give TensorFlow's values and gradients: eagerly, exported and in ONNX.

`CONVERT_PROGRAMS=1000:1100 pytest tests/convert/test_convert_programs.py` runs other
seeds in every mode.
"""

import os

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.convert.programs import (
    Program,
    as_torch,
    assert_same_gradients,
    assert_same_values,
    dynamic_shapes,
)
from torch_tfops import convert

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def seeds(quick, total):
    if chosen := os.environ.get("CONVERT_PROGRAMS"):
        return range(*map(int, chosen.split(":")))
    return [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= quick)) for n in range(total)]


def converted(program):
    return convert.from_function(program.concrete_function(), check=False)


def exported(program):
    example = as_torch(program.samples()[0])
    return torch.export.export(converted(program), example, dynamic_shapes=dynamic_shapes(program))


def served_samples(program, run):
    """An exported program may raise where a free size is 0, or outside what torch assumed."""
    for index, sample in enumerate(program.samples()):
        try:
            run(*as_torch(sample))
        except Exception as error:
            pairs = zip(sample[0].shape, program.specs[0].shape, strict=True)
            is_empty = any(size == 0 and fixed is None for size, fixed in pairs)
            if index == 0 or not (is_empty or "Guard failed" in str(error)):
                raise
        else:
            yield index


@pytest.mark.parametrize("seed", seeds(16, 200))
def test_eagerly(seed):
    program = Program(seed, "eager")
    module = converted(program)
    for index in range(len(program.samples())):
        assert_same_values(program, module, index)
        assert_same_gradients(program, module, index)


@pytest.mark.parametrize("seed", seeds(1, 20))
def test_exported_and_lowered(seed):
    program = Program(seed, "export")
    whole = exported(program)
    for run in whole.module(), tfops.export.lower(whole).module():
        for index in served_samples(program, run):
            assert_same_values(program, run, index)
            assert_same_gradients(program, run, index)


@pytest.mark.parametrize("seed", seeds(1, 20))
def test_in_onnx(seed):
    pytest.importorskip("onnxruntime")
    from tests.helpers.export.programs import Onnx

    program = Program(seed, "onnx")
    run = Onnx(tfops.export.lower(exported(program), differentiable=False))
    for index in served_samples(program, run):
        assert_same_values(program, run, index)
