"""`loop_entry`, an op that programs name which were exported with torch's own loop operators."""

from types import SimpleNamespace

import torch
from torch import Tensor

from torch_tfops._torch import inductor
from torch_tfops._torch.autograd import Derivatives, Op

_LIBRARY = torch.library.Library("tfops", "FRAGMENT")


def define_loop_entry(name: str) -> Op:
    """Defines `name(x, require_grad)`, which copies a tensor on its way into a traced loop.

    As an op it stays in the graph, so its effects recur whenever that is traced again: the copy
    can be made to require a gradient, and Inductor gets the fixes of `inductor.py`.
    """
    schema = f"{name}(Tensor x, bool require_grad) -> Tensor"
    op: Op = getattr(torch.ops.tfops, _LIBRARY.define(schema)).default
    rules = SimpleNamespace(vjp=lambda needs, grad: (grad,), jvp=lambda tangent, _: tangent)
    identity = Derivatives(op, lambda *_: {}, lambda: rules)

    def autograd(keys: torch.DispatchKeySet, tensor: Tensor, require_grad: bool) -> Tensor:
        copy = identity.kernel(keys, tensor, require_grad)
        return copy.requires_grad_() if require_grad and torch.is_grad_enabled() else copy

    def fake(tensor: Tensor, require_grad: bool) -> Tensor:
        inductor.mend_graph_of(tensor)
        return tensor.clone()

    _LIBRARY.impl(op, lambda tensor, _: tensor.clone(), "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    return op
