"""Compiles as Inductor does, but keeps and runs the graphs that it would generate code for."""

import functools
from unittest import mock

import torch
from torch._inductor.compile_fx import compile_fx
from torch.testing import assert_close

from torch_tfops._backend import compile_graph


class Compiled:
    """If `asked`, it goes through our backend."""

    def __init__(self, function, asked=False, fullgraph=True, **options):
        self.function, self.asked, self.graphs = function, asked, []
        torch.compiler.reset()
        self._compiled = torch.compile(
            function, backend=self._backend, fullgraph=fullgraph, **options
        )

    def __call__(self, *args):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return self._compiled(*args)

    def _backend(self, module, inputs, **settings):
        keeping = functools.partial(compile_fx, inner_compile=self._keep)
        with mock.patch("torch._inductor.compile_fx.compile_fx", keeping):
            return (compile_graph if self.asked else keeping)(module, inputs, **settings)

    def _keep(self, module, inputs, **_):
        self.graphs.append(module.graph)

        def run(args):
            return module(*args)

        run._boxed_call = True
        return run

    @property
    def our_ops(self):
        names = (str(node.target) for graph in self.graphs for node in graph.nodes)
        return sorted(name.split(".")[1] for name in names if name.startswith("tfops."))

    @staticmethod
    def tensors_of(graph):
        """Fakes of all that it computes."""
        values = (node.meta.get("val") for node in graph.nodes if node.op == "call_function")
        return [value for value in values if isinstance(value, torch.Tensor)]


def value_and_gradients(function, *args):
    args = [
        x.detach().clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
        for x in args
    ]
    out = function(*args)
    grad = torch.linspace(-1, 2, out.numel()).reshape(out.shape).to(out)
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    return out, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)


def check(function, *args, dynamic=False, asked=False, **tolerances):
    """Compares the value and the gradients with the eager ones."""
    compiled = Compiled(function, asked, dynamic=dynamic)
    found, expected = (value_and_gradients(f, *args) for f in (compiled, function))
    assert_close(found, expected, equal_nan=True, **tolerances)
    return compiled
