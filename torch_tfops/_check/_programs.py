"""Calls of the public functions that reach every kernel, on awkward shapes.

Inputs are small multiples of 1/4. They tie often, and their products do not round, so the same
element wins a max in every precision.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_tfops as tfops
from torch_tfops import scatter
from torch_tfops._core import dtypes

# A function, and the tensors in which it is differentiated.
Calls = Iterator[tuple[Any, ...]]

_GRADIENTS = (
    *("elu", "leaky_relu", "reciprocal", "relu", "relu6", "rsqrt"),
    *("selu", "sigmoid", "softplus", "softsign", "sqrt", "tanh"),
)


class Inputs(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    is_large: bool  # enough for threads, and for a GPU's other ways to sort and to sum

    def numbers(self, *shape: int, low: int = -8) -> Tensor:
        """They start one element into their memory if that is odd, and so are not aligned."""
        shift, count = shape[-1] % 2, torch.Size(shape).numel()
        values = torch.randint(low, 9, (count + shift,))
        if self.dtype.is_complex:
            values = torch.complex(values / 4, values.flip(0) / 4)
        elif self.dtype.is_floating_point:
            values = values / 4
        return values.to(self.dtype).to(self.device)[shift:].view(shape)

    def ids(self, count: int, *shape: int, low: int = 0) -> Tensor:
        """The first segments are long, and the last is empty."""
        return (torch.rand(shape) ** 4 * (count - 1 - low)).long().add(low).to(self.device)

    def sizes(self) -> list[tuple[int, int, int]]:
        """Rows, their width, and segments."""
        return (
            [(66_001, 1, 301), (66_001, 9, 5003)] if self.is_large else [(301, 3, 7), (70, 24, 90)]
        )


def _unsorted(make: Inputs) -> Calls:
    is_float = make.dtype.is_floating_point
    names = ["sum", "mean"] + ["max", "argmin"] * (not make.dtype.is_complex)
    names += ["softmax", "logsumexp"] * is_float
    for rows, width, count in make.sizes():
        data, ids = make.numbers(rows, width), make.ids(count, rows, low=-1)
        for name in names:
            function = getattr(tfops, f"unsorted_segment_{name}")
            yield partial(function, segment_ids=ids, num_segments=count), data
    yield (
        partial(tfops.unsorted_segment_prod, segment_ids=make.ids(9, 9), num_segments=9),
        make.numbers(9, 5),
    )


def _gathers(make: Inputs) -> Calls:
    for rows, width, count in make.sizes()[make.is_large :]:
        table, weights = make.numbers(count + 2, 2, width), make.numbers(rows, 2)
        indices, ids = make.ids(count + 2, rows).flip(0), make.ids(count, rows, low=-1)
        yield from _on_edges(table, dtypes.widened(weights), indices, ids, count)


def _on_edges(table: Tensor, weights: Tensor, indices: Tensor, ids: Tensor, count: int) -> Calls:
    def reduce(name: str, x: Tensor, w: Tensor) -> Tensor:
        return tfops.segment_reduce(x, tfops.Segments(ids, count), name, indices=indices, weights=w)

    def scores(x: Tensor) -> Tensor:
        grouping = torch.ops.tfops.segments_from_ids(ids, count)[1:]
        terms = x, x[:count], None, x[:1], 0.25
        return torch.ops.tfops.graph_additive_scores(*terms, indices, ids, *grouping, None, None)

    for name in "sum", "max", "argmax", "logsumexp":
        yield partial(reduce, name), table, weights
    yield scores, table
    rising = ids.clamp(min=0).sort().values
    offsets = torch.searchsorted(rising, torch.arange(count, device=ids.device))
    yield partial(tfops.segment_max, segment_ids=rising), weights
    yield partial(tfops.sparse_segment_mean, indices=indices, segment_ids=rising), table
    for options in {"mode": "max"}, {"mode": "sum", "sparse": True, "padding_idx": 1}:
        yield partial(tfops.embedding_bag, indices, offsets=offsets, **options), table.flatten(1)


def _scatters(make: Inputs) -> Calls:
    for rows, width, count in make.sizes():
        src, index = make.numbers(rows, width), make.ids(count, rows)
        indptr = make.ids(rows, count).sort().values + 1
        layouts = [(src, index, 0)]
        if width > 1 and not make.is_large:
            layouts += [(src, make.ids(count, rows, width), 0), (src.t(), index, 1)]
        for x, ids, dim in layouts:
            yield partial(scatter.scatter_mean, index=ids, dim=dim), x
            if not make.dtype.is_complex:
                yield partial(scatter.scatter_max, index=ids, dim=dim, dim_size=count), x
        for name in ["sum"] + ["min"] * (not make.dtype.is_complex):
            yield partial(scatter.segment_csr, indptr=indptr, reduce=name), src
        if make.dtype.is_floating_point:
            yield partial(scatter.scatter_softmax, index=index, dim=0), src


def _pooling(make: Inputs) -> Calls:
    for shape in [(2, 61, 59, 19)] if make.is_large else [(2, 7, 9, 3), (1, 6, 5, 16)]:
        x = make.numbers(*shape)
        window: Any = {"ksize": [3, 2], "strides": [2, 1], "padding": "SAME"}
        for function in tfops.max_pool, tfops.avg_pool:
            yield partial(function, **window), x
            yield partial(function, **window, data_format="NCHW"), x
        yield partial(tfops.max_pool_with_argmax, **window), x
        point = x, tfops.max_pool(x, **window)
        yield partial(tfops.max_pool_grad_grad, *point, **window), make.numbers(*shape)


def _training_under_vmap(scale: Tensor, offset: Tensor, batch: Tensor) -> Any:
    """A call that is not plain has a kernel of its own."""
    return torch.vmap(lambda x: tfops.fused_batch_norm(x, scale, offset, data_format="NCHW"))(batch)


def _batch_norm(make: Inputs) -> Calls:
    for shape in [(5, 41, 37, 19)] if make.is_large else [(3, 7, 9, 5), (2, 16, 3, 16)]:
        x = make.numbers(*shape)
        for data_format, channels in ("NHWC", shape[3]), ("NCHW", shape[1]):
            scale, offset, mean, variance = dtypes.widened(make.numbers(4, channels, low=1))
            for is_training in True, False:
                options: Any = {"data_format": data_format, "is_training": is_training}
                options |= {"mean": mean, "variance": variance, "exponential_avg_factor": 0.5}
                yield partial(tfops.fused_batch_norm, **options), x, scale, offset
            yield partial(tfops.bias_add_grad, data_format=data_format), x
        yield partial(tfops.moments, axes=[0, 2]), x
        yield partial(_training_under_vmap, scale, offset), x[None]


def _elementwise(make: Inputs) -> Calls:
    shape = (1003, 131) if make.is_large else (13, 37)
    for name in _GRADIENTS:
        low = 1 if name == "sqrt" else -8
        yield (
            getattr(tfops, f"{name}_grad"),
            make.numbers(*shape, low=low),
            make.numbers(shape[1])[None].expand(shape),
        )


def _resizes(make: Inputs) -> Calls:
    for shape in [(2, 161, 159, 3)] if make.is_large else [(2, 7, 9, 1), (1, 6, 5, 19)]:
        for size in (3, 14), (16, 4):
            yield partial(tfops.image.resize, size=size, method="bicubic"), make.numbers(*shape)


class Program(NamedTuple):
    family: str
    calls: Callable[[Inputs], Calls]
    needs_floats: bool = True


PROGRAMS = [
    Program("segment", _unsorted, needs_floats=False),
    Program("segment", _gathers),
    Program("segment", _scatters, needs_floats=False),
    Program("pooling", _pooling),
    Program("batch_norm", _batch_norm),
    Program("elementwise", _elementwise),
    Program("image", _resizes),
]


def run(make: Inputs, function: Callable[..., Any], *tensors: Tensor) -> None:
    """Forward alone, then with backward, and on small inputs with the derivative of that too."""
    if not make.is_large:
        function(*tensors)
    is_inexact = make.dtype.is_floating_point or make.dtype.is_complex
    leaves = [x.detach().requires_grad_(is_inexact) for x in tensors]
    found = function(*leaves)
    outs = [x for x in (found if isinstance(found, tuple) else [found]) if x.requires_grad]
    for order in range(1 if make.is_large else 2):
        if not outs:
            return
        grads = [make._replace(dtype=x.dtype).numbers(*x.shape).requires_grad_() for x in outs]
        goes_on = order == 0 and not make.is_large
        found = torch.autograd.grad(outs, leaves, grads, create_graph=goes_on, allow_unused=True)
        outs = [x for x in found if x is not None and x.requires_grad and not x.is_sparse]
        leaves += grads
