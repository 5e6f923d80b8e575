"""The parts of a sparse tensor that torch keeps private."""

from torch import Tensor


def stored_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor as they are, with no derivative. `coalesce` would add
    up the values that share their indices.
    """
    return tensor._indices(), tensor._values()


def keep_gradient_coalesced(table: Tensor) -> None:
    """Autograd drops that flag as it stores `.grad`, so optimisers would sort its rows again."""
    hooks = table._post_accumulate_grad_hooks
    if not (hooks and _flag_if_coalesced in hooks.values()) and table.is_leaf:
        table.register_post_accumulate_grad_hook(_flag_if_coalesced)


def _flag_if_coalesced(table: Tensor) -> None:
    grad = table.grad
    # The check would make another device wait.
    if grad is not None and grad.is_sparse and grad.is_cpu and grad.sparse_dim() == 1:
        rows = grad._indices().numpy()[0]
        if (rows[1:] > rows[:-1]).all():
            grad._coalesced_(True)
