"""`segment_reduce` as a loop over segments in plain torch, and graphs to try it on."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

FUSED = ("sum", "mean", "sqrt_n", "prod", "min", "max")
STATISTICS = ("logsumexp", "var", "std", "argmax", "argmin")


def looped(data, ids, count, reduction, indices=None, weights=None):
    results = []
    for segment in range(count):
        edges = (ids == segment).nonzero()[:, 0]
        rows = data[edges if indices is None else indices[edges]]
        factors = torch.ones_like(edges, dtype=data.dtype) if weights is None else weights[edges]
        factors = factors.reshape(*factors.shape, *[1] * (rows.ndim - factors.ndim))
        if reduction in ("argmax", "argmin"):
            results.append(_winners(rows * factors, edges, reduction))
        else:
            results.append(_reduce(rows * factors, factors, reduction))
    return torch.stack(results)


def _winners(rows, edges, reduction):
    return edges[getattr(rows, reduction)(0)] if len(rows) else edges.new_full(rows.shape[1:], -1)


def _reduce(rows, factors, reduction):
    if reduction == "logsumexp":
        return rows.logsumexp(0)
    if reduction in ("var", "std"):
        return getattr(rows, reduction)(0, correction=0) if len(rows) > 1 else 0 * rows.sum(0)
    if reduction == "prod":
        return rows.prod(0)
    if reduction == "sum" or len(rows) == 0:
        return rows.sum(0)
    if reduction in ("min", "max"):
        return getattr(rows, f"a{reduction}")(0)
    return rows.sum(0) / (factors.sum(0) if reduction == "mean" else factors.square().sum(0).sqrt())


def graph(nodes, edges, count, device="cpu"):
    """Sources and targets. Some edges are dropped, with a bad source; the last segment is empty."""
    ids = torch.randint(-1, count - 1, (edges,), device=device)
    return torch.randint(nodes, (edges,), device=device).masked_fill(ids < 0, 10**9), ids


def with_gradients(function, *inputs):
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    upstream = (torch.arange(out.numel()) % 5 - 2).reshape(out.shape).to(out)
    return out, *torch.autograd.grad(out, [x for x in leaves if x is not None], upstream)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        sizes = [
            x.untyped_storage().nbytes() for x in tree_leaves(out) if isinstance(x, torch.Tensor)
        ]
        self.largest = max([self.largest, *sizes])
        if op.namespace == "tfops":
            self.ours.append((op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return out
