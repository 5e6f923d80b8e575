"""Gives a loop's body tensors of its own, which it may change in place or rebind with `+=`.

Otherwise it could change the caller's data, another variable, or a value that autograd has saved.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_tfops._torch.autograd import copy_of
from torch_tfops._torch.tracing import changes_in_place, is_compiling, may_be_differentiated
from torch_tfops.loops._compiler.rebinding import as_variable
from torch_tfops.loops._nest import State


def copies(leaves: Sequence[Any]) -> list[Any]:
    return [copy_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def variables(leaves: Sequence[Any]) -> list[Any]:
    """Copies to hand to a body."""
    return [as_variable(copy_of(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def take_step(step: Callable[[State], State], state: State) -> State:
    """Runs `step`, which returns a new list, on state that started as `variables`.

    Any new tensor may be shared, so it is copied. One that the step hands back is ours already,
    and copying a large one at every step would make the loop quadratic.
    """
    if is_compiling():  # a traced body must not change its inputs
        return step(variables(state))
    new = step(state)
    for place, leaf in enumerate(new):
        if isinstance(leaf, Tensor) and (
            leaf is not state[place] or (changes_in_place(leaf) > 0 and _may_be_saved(new))
        ):
            new[place] = as_variable(copy_of(leaf))
    return new


def _may_be_saved(state: State) -> bool:
    return torch.is_grad_enabled() and any(
        not isinstance(leaf, Tensor) or may_be_differentiated(leaf) for leaf in state
    )
