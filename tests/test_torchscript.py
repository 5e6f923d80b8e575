"""A trace or a script is right at new sizes, or is refused with a pointer to export."""

import inspect
import operator

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.op_table import OPS, each_op
from tests.helpers.other_calls import CALLS

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")

NAMES = [
    name
    for name in [
        *tfops.__all__,
        *(f"{part}.{name}" for part in ("image", "nn") for name in getattr(tfops, part).__all__),
    ]
    if not inspect.ismodule(operator.attrgetter(name)(tfops))
]
POINTER = "Use torch.export.export"


def is_traced_right(function, example, other):
    """False if it is refused."""
    try:
        traced = torch.jit.trace(function, example, check_trace=False)
    except NotImplementedError as error:
        assert POINTER in str(error)
        return False
    assert_close(traced(*other), function(*other))
    return True


@each_op()
def test_a_trace_of_an_op(info):
    """Each size among the arguments is taken from a shape, as `num_segments` usually is."""
    example, other = info.sample(torch.float32, size=1), info.sample(torch.float32, size=4)
    places = [i for i, arg in enumerate(example) if isinstance(arg, torch.Tensor)]

    def tensors(args):
        return *(args[i] for i in places), *(torch.empty(args[i]) for i in info.sizes)

    def call(*given):
        args = dict(enumerate(example)) | dict(zip(places, given, strict=False))
        for i, like in zip(info.sizes, given[len(places) :], strict=True):
            args[i] = like.shape[0] if isinstance(example[i], int) else like.shape
        return info.function(*args.values())

    assert is_traced_right(call, tensors(example), tensors(other)) == (not info.sizes)


def test_a_trace_with_a_constant_number_of_segments():
    def pooled(x, ids):
        segments = tfops.Segments(ids, 3)
        return tfops.unsorted_segment_sum(x, ids, 3), tfops.segment_reduce(x, segments, "max")

    example, other = ((torch.randn(n, 2), torch.randint(-1, 3, (n,))) for n in (3, 7))
    assert is_traced_right(pooled, example, other)


def test_a_trace_finds_the_number_of_sorted_segments_as_it_runs():
    example, other = ((torch.randn(n), torch.arange(n) // 2) for n in (3, 7))
    assert is_traced_right(lambda x, ids: tfops.segment_sum(x, ids), example, other)


NO_COMPUTATION = {"image.ResizeMethod", "nn.update_statistics"}


def test_every_public_name_is_traced():
    seen = {name.rpartition(".")[2] for name in {*CALLS, *NO_COMPUTATION, *(x.name for x in OPS)}}
    assert {name.rpartition(".")[2] for name in NAMES} == seen


@pytest.mark.parametrize("name", CALLS)
def test_a_trace_of_another_function(name):
    is_traced_right(lambda x: CALLS[name](x), [torch.randn(2, 4, 6, 4)], [torch.randn(5, 10, 2, 4)])


@pytest.mark.parametrize("name", NAMES)
def test_a_script_is_refused(name):
    item = operator.attrgetter(name)(tfops)
    is_layer = inspect.isclass(item) and issubclass(item, torch.nn.Module)

    def caller(x):
        return item(x)

    if is_layer:
        layer = item.__new__(item)
        torch.nn.Module.__init__(layer)
    for script in [layer, torch.nn.Sequential(layer)] if is_layer else [item, caller]:
        with pytest.raises(NotImplementedError, match=POINTER):
            torch.jit.script(script)


def test_the_layers_for_pyg():
    pytest.importorskip("torch_geometric")
    from torch_tfops import pyg

    for name in pyg.__all__:
        item = getattr(pyg, name)
        options = [torch.nn.Tanh()] if "GIN" in name else [4, 4] if "Conv" in name else []
        layer = item(*options).requires_grad_(False)
        with pytest.raises(NotImplementedError, match=POINTER):
            torch.jit.script(layer)
        args = torch.rand(3, 4), torch.randint(3, (2, 3) if "Conv" in name else (3,))
        args += (torch.rand(3, 4),) if name == "GINEConv" else ()
        assert not is_traced_right(layer, args, args)
