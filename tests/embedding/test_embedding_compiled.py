"""Lookups and their sparse gradients in one compiled or exported graph."""

import copy
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged
from torch.testing import assert_close

import torch_tfops as tfops

INDUCTOR = pytest.param("inductor", marks=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def batch(length, bags, device):
    offsets = torch.randint(length + 1, (bags + 1,)).sort().values
    offsets[0], offsets[-1] = 0, length
    weights = torch.rand(length, device=device, requires_grad=True)
    return torch.randint(20, (length,), device=device), offsets.to(device), weights


def assert_same_step(found, expected, models, *inputs):
    results = []
    for function, model in zip((found, expected), models, strict=True):
        out = function(*inputs)
        leaves = [*model.parameters(), inputs[-1]]
        grads = torch.autograd.grad(out, leaves, out.detach().cos(), materialize_grads=True)
        assert [grad.is_sparse for grad in grads[:-1]] == [model.sparse] * len(grads[:-1])
        results.append((out, leaves, [grad.to_dense() for grad in grads]))
    assert_close(*results)


class Towers(torch.nn.Module):
    """Uses one table twice, so that the graph adds two sparse gradients."""

    sparse = True

    def __init__(self):
        super().__init__()
        options = {"sparse": True, "include_last_offset": True, "padding_idx": 3}
        self.bags = tfops.nn.EmbeddingBag(20, 4, mode="sum", **options)

    def forward(self, input, offsets, weights):
        out, ids = self.bags(input, offsets, weights), torch.zeros_like(input)
        return out + tfops.sparse_segment_mean(
            self.bags.weight, input, ids, 1, sparse_gradient=True
        )


def test_sparse_gradients_under_inductor(device):
    model, backend = Towers().to(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for sizes in (11, 5), (30, 8):
        assert_same_step(compiled, model, [model] * 2, *batch(*sizes, device))
    assert backend.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize(
    "options",
    [
        {"sparse": True, "max_norm": 1.0},
        pytest.param({"scale_grad_by_freq": True}, marks=pytest.mark.exhaustive),
    ],
    ids=["max_norm", "frequency"],
)
def test_options_compile(options, backend, device):
    model = tfops.nn.EmbeddingBag(20, 4, mode="sum", include_last_offset=True, **options).to(device)
    other = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same_step(compiled, other, [model, other], *batch(11, 5, device))


class Lookups(torch.nn.Module):
    sparse = True

    def __init__(self, name, **options):
        super().__init__()
        self.shards = torch.nn.ParameterList([*torch.randn(2, 10, 3)])
        self.function, self.options = getattr(tfops, name), options

    def forward(self, input, offsets, weights):
        bags = (nested_tensor_from_jagged(values, offsets) for values in (input, weights))
        return self.function(self.shards, *bags, sparse_gradient=True, **self.options)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("embedding_lookup_sparse", {}, marks=pytest.mark.exhaustive),
        ("safe_embedding_lookup_sparse", {"default_id": 2, "max_norm": 1.0}),
    ],
)
def test_jagged_lookups_compile_whole(name, options, backend, device):
    model = Lookups(name, **options).to(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert_same_step(compiled, model, [model] * 2, *batch(11, 5, device))


def test_a_sparse_tensor_breaks_the_graph_and_is_right(device):
    table = torch.randn(3, 2, device=device)
    ids = torch.tensor([[1, 2], [0, 2]], device=device).to_sparse()

    def function(table, ids):
        return tfops.safe_embedding_lookup_sparse(table, ids, None, "sum") * 2

    found = torch.compile(function, backend="aot_eager")(table, ids)
    assert_close(found, torch.stack([table[1] + table[2], table[2]]) * 2)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_layer_exports(strict, device):
    options = {"mode": "sum", "include_last_offset": True, "sparse": True, "max_norm": 1.0}
    model = tfops.nn.EmbeddingBag(20, 4, **options).to(device)
    shapes, file = [{0: Dim.DYNAMIC}] * 3, io.BytesIO()
    program = torch.export.export(model, batch(11, 5, device), dynamic_shapes=shapes, strict=strict)
    assert not [node for node in program.graph.nodes if "tfops._" in str(node.target)]
    torch.export.save(program, file)
    loaded = torch.export.load(file).module()
    loaded.sparse = True
    assert_same_step(loaded, model, [loaded, model], *batch(30, 8, device))


@pytest.mark.parametrize(
    "retrace",
    [
        pytest.param(tfops.export.lower, marks=pytest.mark.exhaustive),
        lambda program: program.run_decompositions(),
    ],
)
def test_a_program_that_is_traced_again_keeps_its_gradients(retrace):
    class Both(torch.nn.EmbeddingBag):
        def forward(self, input, offsets, weights):
            options = {"include_last_offset": True, "padding_idx": 1}
            given = input, self.weight, offsets
            largest = tfops.embedding_bag(*given, mode="max", **options)
            options |= {"scale_grad_by_freq": True, "per_sample_weights": weights}
            return largest + tfops.embedding_bag(*given, mode="sum", **options)

    model = Both.from_pretrained(torch.randint(2, (20, 4)).float(), freeze=False)  # with ties
    program = torch.export.export(model, batch(11, 5, "cpu"), dynamic_shapes=[{0: Dim.DYNAMIC}] * 3)
    again = retrace(program).module()
    again.sparse = False
    assert_same_step(again, model, [again, model], *batch(30, 8, "cpu"))


@pytest.mark.parametrize("tracer", ["jit", "fx"])
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_the_older_tracers_take_the_layer(tracer, device):
    model = tfops.nn.EmbeddingBag(20, 4, mode="sum", sparse=True, include_last_offset=True)
    model, example = model.to(device), batch(11, 5, device)
    traced = torch.jit.trace(model, example) if tracer == "jit" else torch.fx.symbolic_trace(model)
    assert_same_step(traced, model, [model] * 2, *batch(30, 8, device))
