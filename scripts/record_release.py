"""Records what a release promises, for tests/test_releases.py to hold all later code to.

`python scripts/record_release.py N` writes tests/releases/N/ from the torch_tfops that it imports.
Each saved object comes with expressions in `it`, and with what they gave in that release.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

import torch_tfops as tfops

RELEASES = Path(__file__).resolve().parents[1] / "tests/releases"

# By name, an object and the expressions that use it.
Cases = dict[str, tuple[Any, list[str]]]


def is_public(path: str) -> bool:
    return not any(part.startswith("_") for part in path.split("."))


def public_modules() -> list[str]:
    found = pkgutil.walk_packages(tfops.__path__, "torch_tfops.")
    return ["torch_tfops", *(module.name for module in found if is_public(module.name))]


def exports(module_name: str) -> dict[str, Any]:
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in getattr(module, "__all__", [])}


def parameters_of(item: Any) -> str | None:
    """As a lambda would list them, or None for what is not a function."""
    if not inspect.isroutine(item):
        return None
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    return str(inspect.Signature(bare))[1:-1]


def signatures(module_name: str) -> Iterator[tuple[str, str | None]]:
    """Leaves out what a class inherits from another library, since that is theirs to change."""
    for name, item in exports(module_name).items():
        yield name, parameters_of(item)
        bases = item.__mro__ if inspect.isclass(item) else ()
        ours = [base for base in bases if base.__module__.startswith("torch_tfops")]
        members = {member for base in ours for member in vars(base)}
        for member in sorted(x for x in members if is_public(x) or x == "__init__"):
            value = getattr(item, member)
            if getattr(value, "__module__", "torch_tfops").startswith("torch_tfops"):
                yield f"{name}.{member}", parameters_of(value)


def schemas() -> list[str]:
    found = map(str, torch._C._jit_get_all_schemas())
    return sorted(s for s in found if s.startswith("tfops::") and not s.startswith("tfops::_"))


def outcome(expression: str, it: Any) -> Any:
    """The value of `expression`, as plain data."""

    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"dtype": str(value.dtype), "values": value.tolist()}
        return [plain(part) for part in value] if isinstance(value, (list, tuple)) else value

    return plain(eval(expression, {"it": it, "torch": torch, "tfops": tfops}))


def wave(*shape: int) -> str:
    """An expression for an input that does not depend on torch's random numbers."""
    return f"torch.arange({torch.Size(shape).numel()}.0).sin().view{shape}"


def trained_batch_norm(**options: Any) -> torch.nn.Module:
    layer = tfops.nn.BatchNormalization(1, 0.8, 0.01, **options)
    layer(torch.randn(4, 2, 3))
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.uniform_(0.5, 2)
    return layer


def layers() -> Cases:
    x = wave(2, 2, 2)
    uses = [f"it({x})", "it.moving_mean, it.moving_variance", f"it.eval()({x})"]
    uses += ["it.axis, it.momentum, it.epsilon, it.center, it.scale, it.trainable"]
    uses += ["list(it.state_dict())", "[p.requires_grad for p in it.parameters()]"]
    frozen = trained_batch_norm(center=False)
    frozen.trainable = False
    cases: Cases = {
        "BatchNormalization, lazy": (tfops.nn.BatchNormalization(momentum=0.5), uses),
        "BatchNormalization, sized": (tfops.nn.BatchNormalization(num_features=2), uses),
        "BatchNormalization, trained": (trained_batch_norm(), uses),
        "BatchNormalization, frozen": (frozen, uses),
    }
    bags = tfops.nn.EmbeddingBag(4, 2, mode="sum", sparse=True, padding_idx=1)
    cases["EmbeddingBag"] = (
        bags,
        ["it(torch.tensor([[0, 1, 3]]))", "str(it), list(it.state_dict())"],
    )
    for rank, channels_first in enumerate(["NCW", "NCHW", "NCDHW"], 1):
        uses = [f"it({wave(1, 1, *[3] * rank)})", "it.pool_size, it.strides, it.padding"]
        for kind, options in ("Avg", {}), ("Max", {"propagate_nans": True}):
            name = f"{kind}Pool{rank}d"
            cases[name] = getattr(tfops.nn, name)(3, 2, "same", channels_first, **options), uses
    return cases


def pyg_layers() -> Cases:
    from torch_tfops import pyg

    x = wave(3, 2)
    learnt = {"learn": True}
    options = {"SoftmaxAggregation": learnt, "PowerMeanAggregation": learnt}
    uses = [f"it({x}, torch.tensor([1, 0, 1]), dim_size=3)", "str(it), list(it.state_dict())"]
    cases: Cases = {
        name: (getattr(pyg, name)(**options.get(name, {})), uses)
        for name in pyg.__all__
        if name.endswith("Aggregation")
    }
    uses = [f"it({x}, torch.tensor([[0, 1, 2, 2], [1, 0, 1, 0]]))", "list(it.state_dict())"]
    with_edges = [f"{uses[0][:-1]}, {wave(4, 2)})", uses[1]]
    for name in "GATConv", "GATv2Conv", "TransformerConv":
        cases[name] = getattr(pyg, name)(2, 2, 2, edge_dim=2), with_edges
    return cases | {
        "GINEConv": (pyg.GINEConv(torch.nn.Linear(2, 2), edge_dim=2), with_edges),
        "GCNConv": (pyg.GCNConv(2, 2), uses),
        "GINConv": (pyg.GINConv(torch.nn.Linear(2, 2), 0.5, train_eps=True), uses),
        "GraphConv": (pyg.GraphConv(2, 2, "max"), uses),
        "SAGEConv": (pyg.SAGEConv(2, 2, pyg.MeanAggregation()), uses),
    }


def state_dicts() -> Cases:
    def uses(options: str) -> list[str]:
        layer = f"(layer := tfops.nn.BatchNormalization(1, {options}).eval())"
        return [f"{layer}.load_state_dict(it) and layer({wave(2, 2, 2)})"]

    return {
        "into a lazy layer": (trained_batch_norm().state_dict(), uses("epsilon=0.01")),
        "into a built layer": (trained_batch_norm().state_dict(), uses("num_features=2")),
        "without gamma": (trained_batch_norm(scale=False).state_dict(), uses("scale=False")),
    }


def segments() -> Cases:
    uses = [f"tfops.segment_reduce({wave(4, 2)}, it, {how!r})" for how in ("sum", "max")]
    uses += ["it.segment_ids, it.num_segments"]
    return {
        "from ids": (tfops.Segments([2, -1, 0, 2], 4), uses),
        "from offsets": (tfops.Segments.from_offsets([0, 1, 1, 4]), uses),
    }


def tensor_arrays() -> Cases:
    def array(*args: Any, **options: Any) -> Any:
        return tfops.TensorArray(torch.float32, *args, **options)

    def traced(function: Any, *args: Any) -> Any:
        """An array that leaves compiled code keeps its elements in one tensor."""
        return torch.compile(function, backend="eager", fullgraph=True)(*map(torch.tensor, args))

    row, rows = [1.0, 2.0], [1.0, 2.0, 3.0]
    cleared = array(2, clear_after_read=True).unstack([row, row[::-1]])
    cleared.read(0)
    closed = array(3)
    closed.close()
    options = "it.size(), str(it.dtype), it.dynamic_size, it.element_shape"
    uses = [options, "it.stack()", "it.read(1)", "it.write(1, [7.0, 8.0]).gather([1, 0])"]
    ragged = [options, "it.concat()", "it.read(1)", "it.write(0, [7.0, 8.0, 9.0]).concat()"]
    return {
        "empty": (array(2, element_shape=[2]), uses),
        "slots": (array(3).write(2, row), uses),
        "slots, growing": (array(dynamic_size=True).write(40, row), [options, "it.read(40)"]),
        "slots, ragged": (array(2, infer_shape=False).split(rows, [1, 2]), ragged),
        "slots, cleared": (cleared, [options, "it.read(1)"]),
        "slots, adding": (array(2).write(1, row).grad("source").write(1, row), uses),
        "closed": (closed, [options]),
        "buffer": (traced(lambda i, x: array(3).write(i, x), 1, row), uses),
        "buffer, growing": (traced(lambda i, x: array(0, True).write(i, x), 2, row), uses),
        "buffer, ragged": (traced(lambda x, n: array(2).split(x, n), rows, [1, 2]), ragged),
    }


def converted() -> Cases:
    import tensorflow as tf

    from torch_tfops import convert

    weight = tf.Variable([2.0, 3.0], name="scale/weight")
    function = tf.function(lambda x: tf.gather(x * weight, [1, 0]), [tf.TensorSpec([None, 2])])
    uses = [f"it({wave(3, 2)})", f"it.double()(x={wave(2, 2)})", "list(it.state_dict())"]
    return {
        "ConvertedModule": (convert.from_function(function), uses),
        "from Keras": (convert.from_keras(keras_network()), NETWORK_USES),
    }


def keras_network() -> Any:
    """Its source calls our functions, and holds helpers for its loop."""
    import keras

    keras.utils.set_random_seed(0)
    parts = keras.layers
    stack = [parts.Conv1D(3, 2, padding="same", name="conv"), parts.BatchNormalization(name="norm")]
    stack += [parts.MaxPooling1D(name="pool"), parts.GRU(2, name="gru"), parts.Dense(2, name="out")]
    return keras.Sequential([keras.Input([None, 2], name="x"), *stack], name="net")


NETWORK_USES = [
    f"it({wave(2, 6, 2)})",
    f"torch.autograd.grad(it({wave(1, 4, 2)}).sum(), it.net.conv.kernel)",
    "list(it.state_dict())",
]


def write_source(folder: Path) -> None:
    """Runs the converter's command, which writes `model.py` and `state_dict.pt`."""
    with tempfile.TemporaryDirectory() as scratch:
        keras_network().save(file := f"{scratch}/net.keras")
        subprocess.run([sys.executable, "-m", "torch_tfops", "convert", file, folder], check=True)


def load_source(folder: Path) -> torch.nn.Module:
    model = runpy.run_path(str(folder / "model.py"))["Model"]()
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    return model


class Families(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(2, 2, 2, 2))
        self.norm = trained_batch_norm().eval()

    def forward(self, images: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        images = tfops.max_pool2d(tfops.conv2d(images, self.filters, 1, "SAME"), 2, 2, "SAME")
        mean, variance = tfops.moments(tfops.avg_pool2d(images, 2, 1, "SAME"), [1, 2])
        rows = tfops.sigmoid_grad(tfops.softplus(self.norm(mean)), variance)
        return (
            tfops.unsorted_segment_sum(rows, ids, 2),
            tfops.segment_reduce(rows, tfops.Segments(ids, 2), "max"),
        )


class Loops(torch.nn.Module):
    def forward(self, x: Tensor, steps: Tensor) -> tuple[Tensor, ...]:
        def step(index: Tensor, array: Any) -> tuple[Tensor, Any]:
            return index + 1, array.write(index, x[0] * index)

        start = 0, tfops.TensorArray(x.dtype, 0, True, element_shape=[2])
        _, array = tfops.while_loop(lambda i, _: i < steps, step, start, maximum_iterations=4)
        return array.stack(), tfops.scan(torch.add, x)


class NestedLoops(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2))

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        def step(index: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            total = tfops.foldr(lambda a, row: (a * self.weight + row).tanh(), x, total)
            return index + 1, total + x[index]

        return tfops.while_loop(lambda i, _: i < steps, step, (0, x[0]))[1]


class Scatters(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bags = tfops.nn.EmbeddingBag(4, 2, mode="mean")

    def forward(self, x: Tensor, index: Tensor, offsets: Tensor) -> tuple[Tensor, ...]:
        return (
            tfops.scatter.scatter_mean(x, index, 0, dim_size=3),
            *tfops.scatter.scatter_max(x, index, 0, dim_size=3),
            tfops.scatter.scatter_softmax(x, index, 0, dim_size=3),
            tfops.scatter.segment_csr(x, offsets, reduce="min"),
            self.bags(index, offsets[:-1]),
            tfops.image.resize(x[None, :, :, None], [3, 3]),
        )


class Attention(torch.nn.Module):
    def __init__(self) -> None:
        from torch_tfops import pyg

        super().__init__()
        self.layers = torch.nn.ModuleList(
            [
                pyg.GATConv(2, 1, 2, add_self_loops=False),
                pyg.GATv2Conv(2, 1, 2, add_self_loops=False),
                pyg.TransformerConv(2, 1, 2),
            ]
        )

    def forward(self, x: Tensor, edges: Tensor) -> list[Tensor]:
        return [layer(x, edges) for layer in self.layers]


class Pytrees(torch.nn.Module):
    def forward(self, array: Any, groups: Any) -> Any:
        return array.write(1, tfops.segment_reduce(array.read(0), groups, "sum"))


def programs() -> Cases:
    def export(model: torch.nn.Module, arguments: str, shapes: Any = None) -> Any:
        program = torch.export.export(model, eval(arguments), dynamic_shapes=shapes)
        program.example_inputs = None
        for module in program.graph_module.modules():
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)  # which has this machine's paths
        return program

    images = f"{wave(3, 4, 4, 2)}, torch.tensor([1, 0, 1])"
    more = f"it.module()({wave(4, 4, 4, 2)}, torch.tensor([1, -1, 0, 1]))"
    gradient = f"torch.autograd.grad((m := it.module())({images})[0].sum(), m.filters)"
    steps = f"{wave(3, 2)}, torch.tensor({{}})"
    trees = "tfops.TensorArray(torch.float32, 2).write(0, [1.0, 2.0]), tfops.Segments([1, 1], 2)"
    scatters = f"{wave(4, 2)}, torch.tensor([2, 0, 2, 0]), torch.tensor([0, 1, 1, 4])"
    graph = f"{wave(3, 2)}, torch.tensor([[0, 1, 2, 2], [1, 0, 1, 0]])"

    def trained(arguments: str) -> list[str]:
        total = f"sum(map(torch.Tensor.sum, map(torch.sin, (m := it.module())({arguments}))))"
        gradients = f"torch.autograd.grad({total}, [*m.parameters()], materialize_grads=True)"
        return [f"it.module()({arguments})", gradients]

    return {
        "nested_loops": (export(NestedLoops(), steps.format(2)), trained(steps.format(3))),
        "scatters": (export(Scatters(), scatters), trained(scatters)),
        "attention": (export(Attention(), graph), trained(graph)),
        "families": (export(Families(), images, [{0: Dim.DYNAMIC}] * 2), [more, gradient]),
        "loops": (export(Loops(), steps.format(2)), [f"it.module()({steps.format(3)})"]),
        "pytrees": (export(Pytrees(), trees), [f"it.module()({trees}).stack()"]),
    }


PICKLES = {
    "convert": converted,
    "image": lambda: {"methods": (tfops.image.ResizeMethod(), ["it.AREA"])},
    "nn": layers,
    "pyg": pyg_layers,
    "segments": segments,
    "state_dicts": state_dicts,
    "tensor_arrays": tensor_arrays,
}


def public_classes(modules: list[str]) -> set[type]:
    return {item for name in modules for item in exports(name).values() if inspect.isclass(item)}


def record(folder: Path) -> None:
    torch.manual_seed(0)
    modules = public_modules()
    pickles, exported = {group: make() for group, make in PICKLES.items()}, programs()
    objects = [it for cases in pickles.values() for it, _ in cases.values()]
    if missing := public_classes(modules) - {cls for it in objects for cls in type(it).__mro__}:
        raise SystemExit(f"add a case to this script for each of {missing}")

    folder.mkdir(parents=True)
    for group, cases in pickles.items():
        torch.save({name: it for name, (it, _) in cases.items()}, folder / f"{group}.pt")
    for name, (program, _) in exported.items():
        torch.export.save(program, folder / f"{name}.pt2")
    write_source(folder / "converted")

    def outcomes(cases: Cases) -> dict[str, Any]:
        return {
            name: [[use, outcome(use, it)] for use in uses] for name, (it, uses) in cases.items()
        }

    manifest = {
        "version": tfops.__version__,
        "torch": torch.__version__.partition("+")[0],
        "signatures": {module: dict(signatures(module)) for module in modules},
        "schemas": schemas(),
        "pickles": {group: outcomes(cases) for group, cases in pickles.items()},
        "programs": outcomes(exported),
        "sources": outcomes({"converted": (load_source(folder / "converted"), NETWORK_USES)}),
    }
    (folder / "release.json").write_text(as_json(manifest) + "\n", encoding="utf-8")


def as_json(value: Any, indent: str = "") -> str:
    """With a line for each signature, schema and expression."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {as_json(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int, help="one more than the last in tests/releases")
    target = RELEASES / str(parser.parse_args().number)
    if target.exists():
        parser.error(f"{target} exists, and a recorded release never changes")
    manifests = (path.read_text(encoding="utf-8") for path in RELEASES.glob("*/release.json"))
    if tfops.__version__ in (json.loads(text)["version"] for text in manifests):
        parser.error(f"version {tfops.__version__} is recorded already; raise __version__ first")
    record(target)
