"""Exports calls with every size dynamic, and runs them in ONNX Runtime."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def _dynamic(arg):
    if isinstance(arg, torch.Tensor):
        return [Dim.AUTO] * arg.ndim
    return Dim.AUTO if isinstance(arg, int) else [_dynamic(leaf) for leaf in tree_leaves(arg)]


def export(function, args):
    shapes = tuple(map(_dynamic, args))
    return torch.export.export(Call(function), tuple(args), dynamic_shapes=(shapes,))


def targets(program):
    graphs = [module.graph for module in program.graph_module.modules()]
    return {str(x.target) for graph in graphs for x in graph.nodes if x.op == "call_function"}


class Onnx:
    def __init__(self, *args, **options):
        runtime = pytest.importorskip("onnxruntime")
        self.model = torch.onnx.export(*args, verbose=False, **options).model_proto
        settings = runtime.SessionOptions()
        settings.log_severity_level = 4
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = runtime.InferenceSession(self.model.SerializeToString(), settings)
        self.operators = [node.op_type for node in self.model.graph.node]
        assert {node.domain for node in self.model.graph.node} == {""}

    def __call__(self, *args):
        values = [torch.as_tensor(arg).numpy(force=True) for arg in tree_leaves(args)]
        names = [input.name for input in self.model.graph.input]
        found = self.session.run(None, dict(zip(names, values, strict=True)))
        return [torch.from_numpy(out) for out in found]
