"""The unsorted reductions in JAX, which the caller imports."""

from typing import Any


def reduce_in_jax(reduction: str, count: int, is_sorted: bool, jax: Any, x: Any, ids: Any) -> Any:
    op = getattr(jax.ops, "segment_sum" if reduction == "mean" else f"segment_{reduction}")
    out = op(x, ids, count, indices_are_sorted=is_sorted)
    if reduction == "mean":
        sizes = jax.numpy.bincount(ids, length=count).clip(min=1)
        return out / sizes.reshape(-1, *[1] * (x.ndim - 1))
    # JAX leaves -inf in an empty segment.
    return out.clip(min=jax.numpy.finfo(out.dtype).min) if reduction == "max" else out
