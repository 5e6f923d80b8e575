"""Every op in the table, lowered and in ONNX Runtime, at sizes other than the example's."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

import torch_tfops as tfops
from tests.helpers.export.programs import Onnx, export, targets
from tests.helpers.op_table import OPS, gradients, is_differentiable, outputs, requiring_grad

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Together:
    """One call of each record, as one function of their tensors and sizes."""

    def __init__(self, records, dtype=torch.float32):
        self.records, self.dtype = records, dtype
        self.examples = [info.sample(dtype, size=2) for info in records]
        self.places = [
            [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor) or i in info.sizes]
            for info, args in zip(records, self.examples, strict=True)
        ]

    def arguments(self, size, change_first=lambda x: x):
        samples = [info.sample(self.dtype, size=size) for info in self.records]
        samples = [(change_first(first), *rest) for first, *rest in samples]
        return [x[i] for x, places in zip(samples, self.places, strict=True) for i in places]

    def __call__(self, *args):
        given, found = iter(args), {}
        for info, example, places in zip(self.records, self.examples, self.places, strict=True):
            merged = [next(given) if i in places else arg for i, arg in enumerate(example)]
            found[info.label] = outputs(info.function(*merged))
        return found


def with_edge_values(arg):
    if not is_differentiable(arg):
        return arg
    edges = torch.tensor([math.nan, -math.inf, 0, 0, 1, 1], dtype=arg.dtype)
    return torch.where(torch.rand(arg.shape) < 0.4, edges[torch.randint(6, arg.shape)], arg)


def value_and_gradients(function, args):
    args = requiring_grad(args)
    out = function(*args)
    return out, gradients(
        tree_leaves(out), args, lambda x: torch.linspace(-1, 2, x.numel()).view(x.shape).to(x)
    )[0]


def check_in_torch(function, program):
    assert not [target for target in targets(program) if "tfops" in target]
    module = program.module()
    for size in 1, 7:
        args = function.arguments(size)
        assert_close(value_and_gradients(module, args), value_and_gradients(function, args))


def check_in_onnx(function, program):
    model = Onnx(program)
    for size in 0, 7:
        for given in function.arguments(size), function.arguments(size, with_edge_values):
            expected = function(*given)
            found = tree_unflatten(model(*given), tree_structure(expected))
            assert_close(found, expected, equal_nan=True)


def check(records, dtype=torch.float32):
    function = Together(records, dtype)
    lowered = tfops.export.lower(export(function, function.arguments(2)))
    check_in_torch(function, lowered)
    check_in_onnx(function, lowered)


def named(*labels):
    return [info for info in OPS if info.label in labels]


def test_one_op_of_each_kind():
    check(named("unsorted_segment_max", "sparse_segment_mean", "relu6", "sigmoid_grad"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", range(0, len(OPS), 6), ids=lambda start: OPS[start].label)
def test_every_op(start):
    """Several at once, since each export has a fixed cost."""
    check(OPS[start : start + 6])


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.int32, torch.float64, torch.float16], ids=str)
def test_other_dtypes(dtype):
    labels = (
        "unsorted_segment_min",
        "unsorted_segment_argmax",
        "segment_mean",
        "max_pool",
        "moments",
    )
    check([info for info in named(*labels) if dtype in info.dtypes], dtype)
