"""Runs a body on fake tensors, to learn which memory each of its nodes returns and writes.

A graph from Dynamo does not say: `torch._foreach_add_` returns nothing, and `F.batch_norm` changes
its statistics without bumping their version counters. So this reads the schemas of the ATen ops
that those calls dispatch to.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tfops._torch import lazy
from torch_tfops._torch.tracing import pytree
from torch_tfops.loops._compiler.call import Loop, ignoring_new_symbols, isolated_fake_mode, like


class Effects(NamedTuple):
    memory: dict[Node, Hashable]  # equal for nodes whose values share a storage
    writes: dict[Node, set[Hashable]]
    ops: set[Any]  # the ATen and higher-order ops that ran

    @property
    def written(self) -> set[Hashable]:
        return set().union(*self.writes.values())


def effects_of(body: GraphModule, arguments: Sequence[Any]) -> Effects:
    """`arguments` give only their shapes, strides and dtypes."""
    with (
        isolated_fake_mode(arguments),
        ignoring_new_symbols(),
        torch.inference_mode(False),
        torch.no_grad(),
        lazy.enable_python_dispatcher(),  # whose batch norm declares its writes
    ):
        run, examples = _Run(body), list(map(like, arguments))
        with run.recorder:
            run.run(*examples)
    memory = {node: _memory(found) or node for node, found in run.env.items()}
    writes = {node: set(map(_memory, tensors)) for node, tensors in run.writes.items()}
    return Effects(memory, writes, run.recorder.ops)


def effects_of_loop(loop: Loop) -> Effects:
    with isolated_fake_mode(loop.operands):
        examples = loop.fake_inputs()
    return effects_of(loop.body, examples)


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Any] = set()
        self.written: list[Tensor] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.add(op)
        for place, argument in enumerate(op._schema.arguments if hasattr(op, "_schema") else ()):
            if argument.alias_info is not None and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                self.written += [x for x in pytree.tree_leaves(given) if isinstance(x, Tensor)]
        return op(*args, **(kwargs or {}))


class _Run(Interpreter):
    """Keeps every tensor alive, so that no two share an address."""

    def __init__(self, body: GraphModule) -> None:
        super().__init__(body, garbage_collect_values=False)
        self.recorder = _Recorder()
        self.writes: dict[Node, list[Tensor]] = {}

    def run_node(self, node: Node) -> Any:
        self.recorder.written = self.writes[node] = []
        return super().run_node(node)


def _memory(found: Any) -> Hashable:
    if not isinstance(found, Tensor) or found.layout != torch.strided:
        return None
    return torch.func.debug_unwrap(found).untyped_storage()._cdata
