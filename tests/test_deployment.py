"""A model that uses every family, as a saved export and as an AOTInductor package."""

import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops._core import native

WIDTH, WORDS, STEPS = 4, 20, 8


class Model(torch.nn.Module):
    """Each image and its bag of words is a node of a graph, whose summary starts a decoder."""

    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(3, 3, WIDTH, WIDTH) / 6)
        self.norm = tfops.nn.BatchNormalization(num_features=WIDTH)
        self.norm.set_weights(torch.rand(4, WIDTH) + 0.5)
        self.pool = tfops.nn.MaxPool2d(3, 2, "same")
        self.words = torch.nn.Parameter(torch.randn(WORDS, WIDTH))
        self.recurrent = torch.nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, images, words, bags, sources, targets, steps):
        count = images.shape[0]
        images = tfops.conv2d(images, self.filters, 1, "SAME")
        pixels = tfops.avg_pool2d(self.pool(tfops.relu6(self.norm(images))), 2, 1, "SAME")
        mean, variance = tfops.moments(pixels, [1, 2])
        nodes = tfops.sigmoid_grad(mean, tfops.rsqrt(variance + 1)) + tfops.sparse_segment_mean(
            self.words, words, bags, count
        )

        if torch.__version__ >= "2.13":  # 2.11 cannot save any program that has a vmap
            nodes = tfops.vectorized_map(lambda node: tfops.realdiv(node, node.norm() + 1), nodes)
        scores = tfops.unsorted_segment_softmax(nodes[sources].sum(1), targets, count)
        edges = tfops.Segments(targets, count)
        nodes = tfops.segment_reduce(nodes, edges, "sum", indices=sources, weights=scores)
        nodes = nodes + tfops.unsorted_segment_max(nodes[sources], targets, count, empty_value=0)
        longest = tfops.segment_max(self.words[words], bags)  # whose length depends on the ids

        def step(index, state, states):
            state = torch.tanh(state @ self.recurrent)
            return index + 1, state, states.write(index, state)

        states = tfops.TensorArray(torch.float32, size=STEPS, element_shape=[WIDTH])
        start = 0, nodes.mean(0), states
        states = tfops.while_loop(lambda index, *_: index < steps, step, start)[2]
        return nodes, longest, states.stack(), tfops.scan(torch.add, pixels[:, 0].transpose(0, 1))


def inputs(count, side, words, edges, steps):
    return (
        torch.randn(count, side, side + 1, WIDTH),
        torch.randint(WORDS, (words,)),
        torch.randint(count, (words,)).sort().values,
        torch.randint(count, (edges,)),
        torch.randint(-1, count, (edges,)),
        torch.tensor(steps),
    )


def other_inputs():
    return [inputs(9, 12, 30, 41, STEPS), inputs(3, 7, 5, 2, 0)]


def export(model, strict=False):
    images = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC, 2: Dim.DYNAMIC}
    shapes = images, *[{0: Dim.DYNAMIC}] * 4, None
    return torch.export.export(model, inputs(5, 9, 11, 13, 3), dynamic_shapes=shapes, strict=strict)


def build(program, path):
    # These only shorten the C++ build.
    options = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
        "cpp.vec_isa_ok": False,
    }
    return torch._inductor.aoti_compile_and_package(
        program, package_path=str(path), inductor_configs=options
    )


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().eval()


@pytest.fixture(scope="module")
def loaded(model):
    file = io.BytesIO()
    torch.export.save(export(model), file)
    return torch.export.load(file)


@pytest.fixture(scope="module")
def package(loaded, tmp_path_factory):
    return build(loaded, tmp_path_factory.mktemp("package") / "model.pt2")


def value_and_gradients(model, args):
    outs = model(*args)
    loss = sum(out.sin().sum() for out in outs)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return outs, dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def test_the_saved_program_and_its_package(model, loaded, package):
    """One test, so that parallel test processes do not each build a package."""
    graphs = [module.graph for module in loaded.graph_module.modules()]
    targets = {str(node.target) for graph in graphs for node in graph.nodes}
    assert "tfops.tensor_array_write.default" in targets  # from inside the loop
    assert not [target for target in targets if target.startswith("tfops._")]

    packaged = torch._inductor.aoti_load_package(package)
    for program, error in (loaded.module(), IndexError), (packaged, RuntimeError):
        with torch.no_grad():
            for args in other_inputs():
                assert_close(program(*args), model(*args))
            *others, targets, steps = inputs(3, 7, 5, 4, 1)
            for *bad, message in [
                (targets + 9, steps, "ids must be less than num_segments"),
                (targets, steps + STEPS, "index 8 is out of range for an array of size 8"),
            ]:
                is_told = error is IndexError or torch.__version__ >= "2.13"
                with pytest.raises(error, match=message if is_told else "API call failed"):
                    program(*others, *bad)


@pytest.mark.exhaustive
def test_the_saved_program_trains(model, loaded):
    args = other_inputs()[0]
    assert_close(value_and_gradients(loaded.module(), args), value_and_gradients(model, args))


@pytest.mark.exhaustive
def test_a_strict_export_makes_a_package(model, tmp_path):
    program = torch._inductor.aoti_load_package(build(export(model, True), tmp_path / "model.pt2"))
    for args in other_inputs():
        assert_close(program(*args), model(*args))


@pytest.mark.exhaustive
def test_a_scan_with_a_dynamic_batch_and_a_computed_length_makes_a_package(tmp_path):
    class Recurrent(torch.nn.Module):
        def forward(self, x):
            with torch.no_grad():
                steps = tfops.avg_pool1d(x, 2, 2, "SAME").transpose(0, 1)
                return tfops.scan(lambda state, step: (state + step).tanh(), steps, x[:, 0])

    shapes = [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = torch.export.export(Recurrent(), (torch.randn(3, 10, 2),), dynamic_shapes=shapes)
    program = torch._inductor.aoti_load_package(build(program, tmp_path / "model.pt2"))
    x = torch.randn(5, 17, 2)
    assert_close(program(x), Recurrent()(x))


@pytest.mark.exhaustive
def test_the_example_in_the_docs(monkeypatch, tmp_path):
    page = (Path(__file__).parents[1] / "docs/deployment.md").read_text(encoding="utf-8")
    model, x = tfops.nn.BatchNormalization(num_features=3), torch.randn(4, 3)
    names = {"torch": torch, "tfops": tfops, "model": model, "x": x}
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    for program in names["from_program"], names["from_package"]:
        assert_close(program(x[:2]), x[:2] / 1.001**0.5)


LOADER = """
import ctypes, sys, torch
library, package, data = sys.argv[1:]
ctypes.CDLL(library)
try:
    torch._inductor.aoti_load_package(package)
except RuntimeError as error:
    print(error)
import torch_tfops
args, expected = torch.load(data)
torch.testing.assert_close(torch._inductor.aoti_load_package(package)(*args), expected)
"""


@pytest.mark.exhaustive
def test_a_new_process_needs_the_import_and_not_only_the_library(model, package, tmp_path):
    args, data = other_inputs()[0], tmp_path / "data.pt"
    torch.save((args, model(*args)), data)
    command = [sys.executable, "-c", LOADER, native._path("cpu"), package, data]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "Could not find schema for tfops::" in output
