"""`segment_reduce` as a loop over segments in plain torch, and graphs to try it on."""

import torch

FUSED = ("sum", "mean", "sqrt_n", "prod", "min", "max")


def looped(data, ids, count, reduction, indices=None, weights=None):
    results = []
    for segment in range(count):
        edges = (ids == segment).nonzero()[:, 0]
        rows = data[edges if indices is None else indices[edges]]
        factors = torch.ones_like(edges, dtype=data.dtype) if weights is None else weights[edges]
        factors = factors.reshape(*factors.shape, *[1] * (rows.ndim - factors.ndim))
        results.append(_reduce(rows * factors, factors, reduction))
    return torch.stack(results)


def _reduce(rows, factors, reduction):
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
