"""Our aggregations beside PyTorch Geometric's own."""

import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

stock = pytest.importorskip("torch_geometric.nn")

from torch_tfops import pyg  # noqa: E402

KINDS = [
    *[(name, {}) for name in ("Sum", "Mean", "Min", "Max", "Mul", "Var", "Std", "Softmax")],
    ("Std", {"semi_grad": True}),
    ("Softmax", {"t": 0.3, "semi_grad": True}),
    ("Softmax", {"t": 2.0, "learn": True}),
    ("PowerMean", {"p": 2.0, "learn": True}),
]
INDEX = torch.tensor([3, 0, 3, 1, 0, 3, 5])  # sets 2 and 4 are empty
PTR = torch.tensor([0, 2, 3, 3, 6, 6, 7])


def both(name, options):
    return [getattr(module, f"{name}Aggregation")(**options).double() for module in (pyg, stock)]


def with_gradients(aggregation, x, *args, **options):
    x = x.detach().requires_grad_()
    out = aggregation(x, *args, **options)
    return out, torch.autograd.grad(out.sin().sum(), [x, *aggregation.parameters()])


@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((7, 3), -2), ((7,), 0), ((2, 7, 3), -2), ((7, 2, 3), 0), ((2, 3, 7), -1)]
)
def test_values_and_gradients(name, options, shape, dim, device):
    ours, theirs = (module.to(device) for module in both(name, options))
    x, index, ptr = torch.randn(shape).double().to(device), INDEX.to(device), PTR.to(device)
    in_order = index.sort().values
    for given, plain in [
        ({"index": index}, {"index": index}),
        ({"index": index.int(), "dim_size": 9}, {"index": index, "dim_size": 9}),
        ({"ptr": ptr}, {"index": in_order}),
        ({"index": in_order, "ptr": ptr}, {"index": in_order}),
        ({}, {}),
    ]:
        found = with_gradients(ours, x, **given, dim=dim)
        assert_close(found, with_gradients(theirs, x, **plain, dim=dim))
        assert found[0].is_contiguous()


@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
@pytest.mark.parametrize("dim_size", [None, 2])
def test_no_rows(name, options, dim_size):
    call = torch.ones(0, 3).double(), INDEX[:0], None, dim_size
    assert_close(*(with_gradients(module, *call) for module in both(name, options)))


@pytest.mark.parametrize("name", ["Sum", "Mean", "Min", "Max", "Mul"])
@pytest.mark.parametrize(
    "values",
    [[1, 2, 3, 4, 7, 6, 7], [1, -torch.inf, 2, torch.inf, -torch.inf, 3, torch.nan]],
    ids=["integers", "not finite"],
)
def test_special_values(name, values):
    results = (module(torch.tensor(values), INDEX, dim=0) for module in both(name, {}))
    assert_close(*results, equal_nan=True)


def test_a_temperature_for_each_channel():
    ours, theirs = both("Softmax", {"learn": True, "channels": 3})
    torch.nn.init.normal_(theirs.t)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(7, 3).double()
    assert_close(with_gradients(ours, x, INDEX), with_gradients(theirs, x, INDEX))


@pytest.mark.parametrize(("value", "their_share"), [(2.0, 1 / 2), (0.0, 1 / 3)])
def test_ties_share_the_whole_gradient(value, their_share):
    # At 0, PyG counts the initial value of its output as one more tie.
    for module, share in zip(both("Max", {}), (1 / 2, their_share), strict=True):
        x = torch.full((2, 1), value, requires_grad=True)
        module(x).backward()
        assert_close(x.grad, torch.full((2, 1), share))


def test_an_infinite_max_by_ptr():
    ours, theirs = both("Max", {})
    x, ptr = torch.tensor([[torch.inf]]), torch.tensor([0, 1])
    assert (ours(x, ptr=ptr).item(), theirs(x, ptr=ptr).item()) == (torch.inf, 0)


@pytest.mark.parametrize("name", ["Sum", "Max", "Softmax"])
def test_indices_out_of_range(name):
    ours, x = both(name, {})[0], torch.randn(7, 2)
    with pytest.raises(ValueError, match=r"invalid 'dim_size' \(got '5'"):
        ours(x, INDEX, dim_size=5)
    with pytest.raises(ValueError, match=r"index must be 1-D, got shape \[7, 2\]"):
        ours(x, INDEX[:, None].expand(7, 2))
    with pytest.raises(ValueError, match="must start at 0"):
        ours(x, ptr=PTR[1:])


def test_inside_other_aggregations():
    degrees = torch.tensor([2, 2, 1, 1])
    ours, theirs = (
        stock.DegreeScalerAggregation(aggrs, ["identity", "amplification"], degrees).double()
        for aggrs in (
            [pyg.MeanAggregation(), "min", pyg.MaxAggregation(), pyg.StdAggregation()],
            ["mean", "min", "max", "std"],
        )
    )
    x = torch.randn(7, 3).double()
    assert_close(with_gradients(ours, x, INDEX), with_gradients(theirs, x, INDEX))


@pytest.mark.parametrize("name", ["Sum", "Mean", "Min", "Max", "Mul", "Var", "Std", "Softmax"])
def test_the_work_is_done_by_our_ops(name):
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda x, index: both(name, {})[0](x, index, dim_size=6)
    )(torch.randn(7, 3), INDEX)
    assert "tfops" in graph.code
    assert "scatter" not in graph.code


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("form", ["index", "ptr"])
def test_compile(form, backend):
    torch.compiler.reset()
    names = ["Mean", "Max", "Softmax"] if backend == "aot_eager" else [name for name, _ in KINDS]
    pairs = [both(name, {}) for name in dict.fromkeys(names)]
    ours, theirs = (stock.MultiAggregation(list(modules)) for modules in zip(*pairs, strict=True))
    compiled = torch.compile(ours, fullgraph=True, backend=backend)
    x, index = torch.randn(7, 3).double(), INDEX.sort().values
    given = {"index": index, "dim_size": 6} if form == "index" else {"ptr": PTR}
    assert_close(with_gradients(compiled, x, **given), with_gradients(theirs, x, index))


def test_the_examples_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/pyg.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    result = doctest.testmod(pyg, extraglobs={"pyg": pyg, "torch": torch})
    assert result.attempted > 0
    assert result.failed == 0


def test_the_package_does_not_import_it():
    program = "import sys, torch_tfops; sys.exit('torch_geometric' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_the_message_when_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric", None)
    monkeypatch.delitem(sys.modules, "torch_tfops.pyg")
    with pytest.raises(ImportError, match="needs PyTorch Geometric: pip install torch-geometric"):
        importlib.import_module("torch_tfops.pyg")


@pytest.mark.parametrize("name", ["Sum", "Mean", "Max", "Mul", "Std", "Softmax", "PowerMean"])
def test_a_negative_index_is_an_error(name):
    module = getattr(pyg, f"{name}Aggregation")()
    with pytest.raises(IndexError, match="index must not be negative, got -1 at position 1"):
        module(torch.ones(3, 2), torch.tensor([0, -1, 1]), dim_size=2)


def test_pygs_fused_aggregation_takes_ours():
    from torch_geometric.nn.aggr.fused import FusedAggregation

    names = "Sum", "Mean", "Min", "Max", "Mul", "Var", "Std"
    modules = [getattr(pyg, f"{name}Aggregation")() for name in names]
    x, index = torch.randn(9, 2), torch.tensor([0, 3, 1, 0, 1, 3, 3, 0, 1])
    assert_close(FusedAggregation(modules)(x, index), [module(x, index) for module in modules])
    assert FusedAggregation([pyg.VarAggregation(semi_grad=True)]).semi_grad
    with pytest.raises(ValueError, match="not fusable"):
        FusedAggregation([pyg.SoftmaxAggregation()])
    assert stock.MultiAggregation(modules).fused_aggr is None  # so ours still run
