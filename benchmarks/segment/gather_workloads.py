"""The sparse, sorted, softmax and message-passing problems, in every spelling that we know.

What a peer needs in place of ids (offsets, lengths, a CSR matrix) is built before the clock
starts, and so is our `Segments`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import torch_tfops as tfops
from benchmarks.harness import OURS, if_installed

torch_scatter = if_installed("torch_scatter")


class Problem(NamedTuple):
    inputs: tuple[Tensor, ...]  # all differentiable
    constants: tuple[Tensor, ...]
    spellings: dict[str, Callable[..., Tensor]]  # in torch, as functions of the inputs
    # Functions of the library's module, the inputs and the constants.
    tensorflow: Callable[..., Any] | None = None
    jax: Callable[..., Any] | None = None


def random_ids(length: int, count: int, skewed: bool = False) -> Tensor:
    position = torch.rand(length, dtype=torch.float64)
    return torch.randperm(count)[(count * position ** (4 if skewed else 1)).long()]


def _offsets(sorted_ids: Tensor, count: int) -> Tensor:
    return torch.searchsorted(sorted_ids, torch.arange(count + 1))


def bags(
    reduction: str, rows: int, width: int, length: int, count: int, skewed: bool = False
) -> Problem:
    indices, ids = random_ids(length, rows, skewed), random_ids(length, count).sort().values
    starts = _offsets(ids, count)[:-1]
    ours = getattr(tfops, f"sparse_segment_{reduction}")
    spellings = {
        OURS: lambda x: ours(x, indices, ids, count),
        "embedding_bag": lambda x: embedding_bag(indices, x, starts, mode=reduction),
    }
    if torch_scatter:
        offsets = _offsets(ids, count)
        spellings["segment_csr"] = lambda x: torch_scatter.segment_csr(
            x.index_select(0, indices), offsets, reduce=reduction
        )

    def in_tensorflow(tf: Any, *args: Any) -> Any:
        return getattr(tf.sparse, f"segment_{reduction}")(*args, count)

    def in_jax(jax: Any, x: Any, indices: Any, ids: Any) -> Any:
        sums = jax.ops.segment_sum(x[indices], ids, count, indices_are_sorted=True)
        if reduction == "sum":
            return sums
        return sums / jax.numpy.bincount(ids, length=count).clip(min=1)[:, None]

    return Problem((torch.randn(rows, width),), (indices, ids), spellings, in_tensorflow, in_jax)


def runs(reduction: str, rows: int, width: int, count: int) -> Problem:
    # Peers differ on empty segments, so there are none.
    ids = torch.cat([torch.arange(count), random_ids(rows - count, count)]).sort().values
    offsets, index = _offsets(ids, count), ids[:, None].expand(-1, width)
    ours = getattr(tfops, f"segment_{reduction}")
    start, name = (0.0, "sum") if reduction == "sum" else (-torch.inf, "amax")
    spellings = {
        OURS: lambda x: ours(x, ids, count),
        "segment_reduce": lambda x: torch.segment_reduce(
            x, reduction, offsets=offsets, unsafe=True
        ),
        "scatter_reduce_": lambda x: x.new_full((count, width), start).scatter_reduce_(
            0, index, x, name
        ),
    }
    if reduction == "sum":
        spellings["index_add_"] = lambda x: x.new_zeros(count, width).index_add_(0, ids, x)
    if torch_scatter:
        spellings["segment_coo"] = lambda x: torch_scatter.segment_coo(
            x, ids, None, count, reduction
        )
        spellings["segment_csr"] = lambda x: torch_scatter.segment_csr(x, offsets, None, reduction)
    return Problem(
        (torch.randperm(rows)[:, None] / rows + torch.randn(width),),  # nor are there ties
        (ids,),
        spellings,
        lambda tf, *args: getattr(tf.math, f"segment_{reduction}")(*args),
        lambda jax, *args: getattr(jax.ops, f"segment_{reduction}")(*args, count, True),
    )


def attention(edges: int, heads: int, nodes: int, is_sorted: bool) -> Problem:
    from torch_geometric.utils import softmax

    ids = random_ids(edges, nodes).sort().values if is_sorted else random_ids(edges, nodes)
    spellings = {
        OURS: lambda x: tfops.unsorted_segment_softmax(x, ids, nodes),
        "PyG softmax": lambda x: softmax(x, ids, num_nodes=nodes),
    }
    if is_sorted:
        offsets = _offsets(ids, nodes)
        spellings["PyG softmax, ptr"] = lambda x: softmax(x, ptr=offsets)
    if torch_scatter:
        spellings["torch_scatter"] = lambda x: torch_scatter.scatter_softmax(x, ids, 0, nodes)

    def in_jax(jax: Any, x: Any, ids: Any) -> Any:
        largest = jax.lax.stop_gradient(jax.ops.segment_max(x, ids, nodes, is_sorted))
        terms = jax.numpy.exp(x - largest[ids])
        return terms / jax.ops.segment_sum(terms, ids, nodes, is_sorted)[ids]

    return Problem((torch.randn(edges, heads),), (ids,), spellings, jax=in_jax)


def messages(
    reduction: str,
    edges: int,
    width: int,
    nodes: int,
    *,
    is_sorted: bool = True,
    learns_weights: bool = False,
    skewed: bool = False,
) -> Problem:
    """A weighted sum or a plain max. Our edges may come in any order; CSR's are always sorted."""
    pairs = (random_ids(edges, nodes, skewed) * nodes + random_ids(edges, nodes)).unique()
    weights = torch.rand(len(pairs)) if reduction == "sum" else torch.ones(len(pairs))
    offsets, columns = _offsets(pairs // nodes, nodes), pairs % nodes
    matrix = torch.sparse_csr_tensor(
        offsets, columns, weights, (nodes, nodes), check_invariants=True
    )
    if not is_sorted:
        order = torch.randperm(len(pairs))
        pairs, weights = pairs[order], weights[order]
    targets, sources = pairs // nodes, pairs % nodes
    segments = tfops.Segments.from_offsets(offsets) if is_sorted else tfops.Segments(targets, nodes)
    fixed = weights if reduction == "sum" else None

    def gathered(x: Tensor, w: Tensor = weights) -> Tensor:
        return torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources) * w[:, None])

    spellings: dict[str, Callable[..., Tensor]] = {
        OURS: lambda x, w=fixed: tfops.segment_reduce(
            x, segments, reduction, indices=sources, weights=w
        )
    }
    if not learns_weights:
        name = "sum" if reduction == "sum" else "amax"
        spellings["sparse.mm, reduce"] = lambda x: torch.sparse.mm(matrix, x, name)
    if reduction == "sum":
        spellings["index_add_"] = gathered
        if not learns_weights:
            spellings["sparse.mm"] = lambda x: torch.sparse.mm(matrix, x)
        if is_sorted:
            spellings["embedding_bag"] = lambda x, w=weights: embedding_bag(
                sources, x, offsets[:-1], mode="sum", per_sample_weights=w
            )
    if torch_scatter:

        def scattered(x: Tensor, w: Tensor | None = fixed) -> Tensor:
            rows = x.index_select(0, sources)
            rows = rows if w is None else rows * w[:, None]
            if is_sorted:
                return torch_scatter.segment_csr(rows, offsets, None, reduction)
            return torch_scatter.scatter(rows, targets, 0, None, nodes, reduction)

        spellings["segment_csr" if is_sorted else "torch_scatter"] = scattered
    inputs = (torch.randn(nodes, width), *[weights] * learns_weights)
    return Problem(
        inputs, (sources,) if learns_weights or fixed is None else (sources, weights), spellings
    )


SPARSE = {
    f"sparse {reduction}, 1000000 of 200000x64 into 50000": partial(
        bags, reduction, 200_000, 64, 1_000_000, 50_000
    )
    for reduction in ("sum", "mean")
}

GRAPH = {
    "sorted sum 500000x64 into 50000": partial(runs, "sum", 500_000, 64, 50_000),
    "sorted max 500000x64 into 50000": partial(runs, "max", 500_000, 64, 50_000),
    "softmax 1000000x8 in 100000": partial(attention, 1_000_000, 8, 100_000, False),
    "messages, 1000000 edges, 100000x64": partial(messages, "sum", 1_000_000, 64, 100_000),
}

OTHER_SPARSE = {
    "sparse sum, 1000000 skewed of 1000000x12 into 200000": partial(
        bags, "sum", 1_000_000, 12, 1_000_000, 200_000, True
    ),
    "sparse mean, 100000 of 50000x300 into 2000": partial(
        bags, "mean", 50_000, 300, 100_000, 2_000
    ),
}

OTHER_GRAPH = {
    "sorted sum 2000000x3 into 200000": partial(runs, "sum", 2_000_000, 3, 200_000),
    "softmax 2000000x1 in 100000, sorted": partial(attention, 2_000_000, 1, 100_000, True),
    "messages, 1000000 shuffled edges, 100000x64": partial(
        messages, "sum", 1_000_000, 64, 100_000, is_sorted=False
    ),
    "messages, 500000 skewed learned edges, 50000x75": partial(
        messages, "sum", 500_000, 75, 50_000, learns_weights=True, skewed=True
    ),
    "max of messages, 1000000 edges, 100000x64": partial(messages, "max", 1_000_000, 64, 100_000),
}
