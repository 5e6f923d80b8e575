"""The attention that `_passes/attention.py` finds: on torch's kernel, or else step by step."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import functional, helper, torch
from torch_tfops.convert._table.kernels import are_plain, run_fused
from torch_tfops.convert._table.registry import op


@op("_SizesOf")
def sizes_of(*operands: Tensor, places: list[list[int]]) -> list[int]:
    return [operands[operand].shape[axis] for operand, axis in places]


@op("_Attention")
def arranged_attention(*inputs: Tensor, orders: list[list[int]], **options: Any) -> Tensor:
    """`orders` permute the queries, keys and values, and then the result."""

    def permuted(x: Tensor, order: list[int]) -> Tensor:
        return x if order == sorted(order) else x.permute(order)

    arranged: Any = map(permuted, inputs[:3], orders)
    return permuted(attention(*arranged, *inputs[3:], **options), orders[3])


@helper
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float = 1.0,
    fill: Any = None,
    zeroes: bool = False,
) -> Tensor:
    """On `[..., positions, features]`. A `mask` of floats is added to the scores.

    Where one of booleans is false, the score is `fill`, and with `zeroes` the weight is then 0.
    """
    keeps: Any = None if fill is None else mask
    biases = [mask] if mask is not None and fill is None else []

    def unfused(query: Tensor, key: Tensor, value: Tensor, *bias: Tensor) -> Any:
        scores = query @ key.transpose(-2, -1)
        scores = scores if scale == 1 else scores * scale
        if keeps is not None:
            scores = scores.where(keeps, scores.new_full((), fill))
        weights = (scores + bias[0] if bias else scores).softmax(-1)
        return ((weights.where(keeps, 0) if zeroes else weights) @ value,)

    def fused(query: Tensor, key: Tensor, value: Tensor, *bias: Tensor) -> Any:
        added = bias[0] if bias else None
        if keeps is not None:  # a query that keeps no key weighs them all alike
            has_keys = keeps.any(-1, keepdim=True)
            query, added = query.where(has_keys, 0), keeps | ~has_keys
        q, k, v = (x[(None,) * (4 - x.ndim)] for x in (query, key, value))
        added = None if added is None else added[(None,) * (4 - added.ndim)]
        out = functional.scaled_dot_product_attention(q, k, v, added, scale=scale)
        out = out[(0,) * (4 - query.ndim)]
        return (out.where(has_keys, 0) if zeroes else out,)

    tensors = query, key, value, *biases
    if not are_plain([*tensors] if keeps is None else [*tensors, keeps]):
        return unfused(*tensors)[0]
    fits = query.shape[:-2] == key.shape[:-2] == value.shape[:-2]
    if mask is not None:
        sizes = zip(mask.shape[::-1], (key.shape[-2], *query.shape[-2::-1]), strict=False)
        fits = fits and 2 <= mask.ndim <= query.ndim and all(n in (1, m) for n, m in sizes)
    # The kernel's gradient loses digits as the scores grow, and its result may hide a NaN.
    longest = [torch.linalg.vector_norm(x.detach(), dim=-1).max().float() for x in (query, key)]
    offsets = [x.detach().amax(-1).abs().max() for x in biases]
    fits = fits and bool(sum(offsets, scale * longest[0] * longest[1]) < 256)
    return (run_fused(fused, unfused, *tensors) if fits else unfused(*tensors))[0]
