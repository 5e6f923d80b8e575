"""`loop_entry`, an op that is named by the programs which release 0.1.0 exported.

Those hold torch's own loops. The op copies a tensor on its way into one, and can make the copy
require a gradient, since torch's loops pass none through a carry that starts without.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from torch_tfops._core.composite import LIBRARY, define
from torch_tfops._torch.autograd import Derivatives
from torch_tfops.loops._compiler import for_inductor

_OP = define("loop_entry(Tensor x, bool require_grad) -> Tensor")
_RULES = SimpleNamespace(Arguments=lambda *_: None, vjp=lambda _, x: (x,), _jvp=lambda x, _: x)
_IDENTITY = Derivatives(_OP, lambda *_: {}, lambda: _RULES)


def _autograd(keys: torch.DispatchKeySet, tensor: Tensor, require_grad: bool) -> Tensor:
    copy = _IDENTITY.kernel(keys, tensor, require_grad)
    return copy.requires_grad_() if require_grad and torch.is_grad_enabled() else copy


def _fake(tensor: Tensor, require_grad: bool) -> Tensor:
    for_inductor.prepare_graph_of(tensor)
    return tensor.clone()


LIBRARY.impl(_OP, lambda tensor, _: tensor.clone(), "CompositeExplicitAutograd")
LIBRARY.impl(_OP, _autograd, "Autograd", with_keyset=True)
torch.library.register_fake(_OP, _fake, lib=LIBRARY)
