"""`install`, PyTorch Geometric after it, and TorchScript files that load without us."""

import importlib
import io
import subprocess
import sys
import types
import warnings

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from tests.helpers.scatter.cases import DISTINCT, NAMES, typical
from torch_tfops import scatter
from torch_tfops.scatter import scatter_max, segment_csr

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture
def modules():
    """`sys.modules`, with no torch_scatter, and put back afterwards."""

    def remove():
        return {
            x: sys.modules.pop(x) for x in list(sys.modules) if x.split(".")[0] == "torch_scatter"
        }

    before = remove()
    yield sys.modules
    remove()
    sys.modules.update(before)


def test_every_import_works_after_install(modules):
    scatter.install()
    scatter.install()
    for module, name in {
        "": "scatter",
        ".scatter": "scatter_add",
        ".segment_coo": "gather_coo",
        ".segment_csr": "segment_csr",
        ".composite": "scatter_std",
        ".composite.std": "scatter_std",
        ".composite.softmax": "scatter_log_softmax",
        ".composite.logsumexp": "scatter_logsumexp",
    }.items():
        exec(f"from torch_scatter{module} import {name} as found", names := {})
        assert names["found"] is getattr(scatter, name)
    import torch_scatter.utils

    assert torch_scatter is scatter and importlib.util.find_spec("torch_scatter")
    assert torch_scatter.utils.broadcast is scatter.utils.broadcast
    assert torch_scatter.__version__ == "2.1.2"
    assert all(callable(getattr(torch_scatter, name)) for name in NAMES)


def test_install_refuses_to_replace_the_real_one(modules):
    real = modules["torch_scatter"] = types.ModuleType("torch_scatter")
    with pytest.raises(ImportError, match="torch_scatter is already imported"):
        scatter.install()
    assert modules["torch_scatter"] is real and "torch_scatter.utils" not in modules


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize(("form", "finds_size"), [("vector", True), ("batched", False)])
def test_a_trace_holds_at_other_sizes(name, form, finds_size):
    function, *example = typical(name, form)

    def model(src, index, nodes):
        return function(src, index, None if finds_size else nodes.shape[0])

    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(model, (*example, torch.ones(4)), check_trace=False)
    assert "tfops::" not in str(traced.inlined_graph)
    for length, size, width in (3, 2, 1), (12, 6, 3):
        inputs = *typical(name, form, length, size, width)[1:], torch.ones(size)
        with torch.jit.optimized_execution(False):
            assert_close(traced(*inputs), model(*inputs))
    with pytest.raises(RuntimeError, match="out of bounds"):
        traced(example[0], example[1] - 2, torch.ones(4))


def test_a_trace_with_out():
    def model(src, index, held):
        functions = (
            scatter.scatter_sum,
            scatter.scatter_mean,
            scatter_max,
            scatter.scatter_logsumexp,
        )
        return tuple(function(src, index, 0, held.clone()) for function in functions)

    traced = torch.jit.trace(model, (*typical("scatter", "vector")[1:], torch.rand(4, 2).double()))
    for length in 0, 12:
        inputs = (
            torch.randn(length, 3).double(),
            torch.randint(6, (length,)),
            torch.rand(6, 3).double(),
        )
        assert_close(traced(*inputs), model(*inputs))


class Readout(torch.nn.Module):
    def forward(self, x: Tensor, batch: Tensor, ptr: Tensor) -> tuple[Tensor, Tensor]:
        weights = scatter.composite.scatter_softmax(x, batch, dim=0)
        pooled = scatter.scatter(x * weights, batch, dim=0, dim_size=ptr.size(0) - 1, reduce="mean")
        best, winners = scatter_max(x, batch, 0)
        return pooled + best + segment_csr(x, ptr) + scatter.scatter_std(x, batch, 0), winners


WITHOUT_US = """
import io, sys, torch
sys.modules["torch_tfops"] = sys.modules["torch_scatter"] = None
for file, inputs, expected in torch.load(sys.argv[1], weights_only=False):
    model = torch.jit.load(io.BytesIO(file))
    for _ in range(3):  # the third call is optimised
        torch.testing.assert_close(model(*inputs), expected)
"""


def test_files_load_without_this_package(tmp_path):
    small = torch.randn(3, 2), torch.tensor([0, 1, 1]), torch.tensor([0, 1, 3])
    inputs = torch.randn(5, 4), torch.tensor([0, 0, 2, 2, 2]), torch.tensor([0, 2, 2, 5])
    cases = []
    for model in torch.jit.script(Readout()), torch.jit.trace(Readout(), small):
        torch.jit.save(model, file := io.BytesIO())
        cases.append((file.getvalue(), inputs, Readout()(*inputs)))
    torch.save(cases, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path / "cases.pt"], check=True)


WITH_PYG = """
import sys, torch, torch_tfops
sys.modules["torch_scatter"] = None
is_first = sys.argv[1] == "install first"
if is_first:
    torch_tfops.scatter.install()
import torch_geometric as pyg
from torch_geometric.utils._scatter import scatter_argmax
torch_tfops.scatter.install()
assert pyg.typing.WITH_TORCH_SCATTER == is_first

x, ptr, batch = torch.randn(6, 4), torch.tensor([0, 2, 6]), torch.tensor([0, 0, 1, 1, 1, 1])
edges = torch.randint(6, (2, 20))
layers = [pyg.nn.AGNNConv(), pyg.nn.SAGEConv(4, 3, aggr="max")]

def results(layers):
    pooled = [pyg.utils.segment(x, ptr, how) for how in ("sum", "mean", "min", "max")]
    others = pyg.utils.softmax(x, ptr=ptr), scatter_argmax(x[:, 0], batch)
    return *pooled, *others, *(layer(x, edges) for layer in layers)

found = results(layers)
scripted = [torch.jit.script(layer) for layer in layers]
torch.testing.assert_close(results(scripted), found)
segment = torch.jit.script(pyg.utils.segment)
torch.testing.assert_close(segment(x, ptr, "max"), found[3])
assert not any("tfops::" in str(each.inlined_graph) for each in (*scripted, segment))
pyg.typing.WITH_TORCH_SCATTER = False
torch.testing.assert_close(found, results(layers))
"""


@pytest.mark.parametrize(
    "order", ["install first", pytest.param("PyG first", marks=pytest.mark.exhaustive)]
)
def test_pytorch_geometric(order):
    pytest.importorskip("torch_geometric")
    subprocess.run([sys.executable, "-c", WITH_PYG, order], check=True)
