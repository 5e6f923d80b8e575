"""Programs that require torch-scatter: its wheel's name, its lesser modules, and torch.fx."""

import pickle
import site
import subprocess
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torch_tfops
from tests.helpers.processes import run_python
from tests.helpers.scatter.cases import DISTINCT, typical
from torch_tfops import scatter
from torch_tfops.scatter._shim import write_wheel

TOOL = """
import torch
from torch_scatter.composite import scatter_softmax
from torch_scatter.testing import tensor


def collate(rows):
    import torch_scatter

    return torch_scatter.scatter_add(torch.stack(rows), tensor([0, 0], torch.long, "cpu"))


if __name__ == "__main__":
    import torch_scatter

    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = torch.utils.data.DataLoader(torch.arange(4.0), 2, collate_fn=collate, **workers)
    print([batch.item() for batch in loader], scatter_softmax.__module__, torch_scatter.__version__)
"""


def write_tool(folder):
    info = "their_tool-1.dist-info"
    metadata = "Metadata-Version: 2.1\nName: their_tool\nVersion: 1\n"
    with zipfile.ZipFile(folder / "their_tool-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("their_tool.py", TOOL)
        wheel.writestr(f"{info}/METADATA", metadata + "Requires-Dist: torch-scatter==2.1.2\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def test_a_package_that_requires_it_installs_and_runs_with_spawned_workers(tmp_path):
    (wheel,) = run_python("-m", "torch_tfops", "shim", str(tmp_path / "wheels"))
    assert Path(wheel).name == "torch_scatter-2.1.2+tfops-py3-none-any.whl"
    write_tool(tmp_path / "wheels")
    # A new environment, which sees our package, torch and pip where they are installed.
    venv.create(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    folders = [
        Path(torch.__file__).parents[1],
        *site.getsitepackages(),
        Path(torch_tfops.__file__).parents[1],
    ]
    lines = [f"import site; site.addsitedir({str(folder)!r})" for folder in folders]
    (packages / "ours.pth").write_text("\n".join(lines))

    def python(*arguments):
        command = [tmp_path / "venv/bin/python", "-m", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True, env={"PATH": "/nowhere"})

    python("pip", "install", "--no-index", "--find-links", "wheels", "their_tool")
    assert python("their_tool") == "[1.0, 5.0] torch_tfops.scatter.composite.softmax 2.1.2\n"
    assert "Not the real" in next(packages.glob("torch_scatter-*/METADATA")).read_text()


def test_a_wheel_for_a_pinned_release_is_the_same_each_time(tmp_path):
    first, second = (write_wheel(tmp_path / name, "2.0.9") for name in "ab")
    assert first.name.startswith("torch_scatter-2.0.9+tfops-")
    assert first.read_bytes() == second.read_bytes()
    with pytest.raises(ValueError, match="must be a release"):
        write_wheel(tmp_path, "2\nRequires-Dist: x")


@pytest.mark.parametrize(("devices", "expected"), [(["cpu"], -1), (["cpu", "cuda"], 12080)])
def test_the_cuda_version(monkeypatch, devices, expected):
    monkeypatch.setattr("torch_tfops._core.native.DEVICES", devices)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert scatter.kernels_cuda_version() == expected


@pytest.mark.parametrize("name", DISTINCT)
def test_symbolic_tracing_keeps_each_function_whole(name):
    function, src, index = typical(name, "vector")
    traced = torch.fx.symbolic_trace(lambda src, index: function(src, index, 4))
    assert getattr(scatter, name) in [node.target for node in traced.graph.nodes]
    assert_close(pickle.loads(pickle.dumps(traced))(src, index), function(src, index, 4))


def test_to_hetero_takes_a_model_that_calls_them():
    to_hetero = pytest.importorskip("torch_geometric.nn").to_hetero

    class Readout(torch.nn.Module):
        def forward(self, x, batch):
            best, _ = scatter.scatter_max(x, batch, dim=0)
            return best + scatter.scatter(src=x, index=batch, dim=0, reduce="mean")

    model = to_hetero(Readout(), (["a", "b"], [("a", "to", "b"), ("b", "to", "a")]))
    x = {"a": torch.tensor([1.0, 3.0]), "b": torch.tensor([2.0, 4.0])}
    found = model(x, {"a": torch.tensor([0, 0]), "b": torch.tensor([1, 0])})
    assert {kind: value.tolist() for kind, value in found.items()} == {"a": [5], "b": [8, 4]}
