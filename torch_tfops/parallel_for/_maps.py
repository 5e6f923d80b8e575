"""`vectorized_map` and `pfor`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Size, as_flag, as_size, as_tensor
from torch_tfops._torch.tracing import pytree
from torch_tfops.parallel_for._config import with_config
from torch_tfops.parallel_for._indexing import copying_rows
from torch_tfops.parallel_for._iterations import Iterations, as_chunk_size


def vectorized_map(
    fn: Callable[[Any], Any],
    elems: Any,
    fallback_to_while_loop: bool = True,
    warn: bool = True,
    *,
    parallel_iterations: Size | None = None,
) -> Any:
    """Calls `fn` on each row of `elems`, all at once, and stacks the results.

    `fn` gets copies, which it may change. Each row draws its own random numbers. An error
    of `fn`'s own is raised as it is.

    Args:
        fn: Takes a nest like `elems`, and returns a nest of tensors, numbers and None.
        elems: A tensor or array, or tuples, lists and dicts of them. All have the same number of
            rows, except that one with a single row serves every call.
        fallback_to_while_loop: If vmap cannot take `fn`, whether to loop or to raise ValueError.
            The part of `fn` that ran before vmap refused runs again.
        warn: Whether to warn of such a loop.
        parallel_iterations: How many rows to take at once, to bound memory. By default, all.

    Example:
        >>> rows, vector = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[10.0, 1.0]])
        >>> tfops.vectorized_map(lambda pair: pair[0].dot(pair[1]), (rows, vector))
        tensor([12., 34.])
    """
    op = "vectorized_map"
    options = _options(op, "fn", fn, parallel_iterations, fallback_to_while_loop, warn)
    given, structure = pytree.tree_flatten(elems)
    leaves = [None if leaf is None else as_tensor(op, "elems", leaf) for leaf in given]
    shapes = [leaf.shape for leaf in leaves if leaf is not None]
    if not shapes or any(len(shape) == 0 for shape in shapes):
        raise ValueError(
            f"{op}: elems must be tensors with a first dimension, got shapes {_listed(shapes)}; "
            "a list counts as a nest, so convert a list of numbers first"
        )
    counts = [shape[0] for shape in shapes if shape[0] != 1] or [1]
    if any(count != counts[0] for count in counts):
        raise ValueError(
            f"{op}: elems must have the same number of rows, or one, got shapes {_listed(shapes)}"
        )
    stacks = {i: x for i, x in enumerate(leaves) if x is not None and x.shape[0] == counts[0]}
    shared = [None if x is None or i in stacks else x[0] for i, x in enumerate(leaves)]

    def body(*row: Tensor) -> Any:
        found = dict(zip(stacks, row, strict=True))
        copies = [found.get(i) if x is None else x.clone() for i, x in enumerate(shared)]
        return fn(pytree.tree_unflatten(copies, structure))

    return Iterations(op, copying_rows(body), list(stacks.values())).run(*options)


def pfor(
    loop_fn: Callable[..., Any],
    iters: Size,
    fallback_to_while_loop: bool = True,
    parallel_iterations: Size | None = None,
    warn: bool = False,
    *,
    device: torch.device | str | None = None,
) -> Any:
    """Calls `loop_fn(i)` for each `i` below `iters`, all at once, and stacks the results.

    `i` is a 0-d int64 tensor on `device`, which can index a tensor. The other arguments are as for
    `vectorized_map`, but `warn` is off by default, as in TensorFlow.

    If `loop_fn` has a parameter `pfor_config`, that gets an object whose `reduce_sum(x)`,
    `reduce_mean(x)`, `reduce_concat(x)` and `reduce(fn, *args)` reduce across all iterations.

    Example:
        >>> x = torch.tensor([[1, 2], [3, 4]])
        >>> tfops.pfor(lambda i: {"diagonal": x[i, i], "column": x[:, i].sum()}, 2)
        {'diagonal': tensor([1, 4]), 'column': tensor([4, 6])}
        >>> tfops.pfor(lambda i, pfor_config: x[i, 0] - pfor_config.reduce_mean(x[i, 0]), 2)
        tensor([-1,  1])
    """
    options = _options(
        "pfor", "loop_fn", loop_fn, parallel_iterations, fallback_to_while_loop, warn
    )
    count: Any = as_size("pfor", "iters", iters)
    if count < 0:
        raise ValueError(f"pfor: iters must not be negative, got {count}")
    body = copying_rows(with_config(loop_fn, count))
    return Iterations("pfor", body, [torch.arange(count, device=device)]).run(*options)


def _options(
    op: str, name: str, function: Any, parallel_iterations: Size | None, may_loop: Any, warn: Any
) -> tuple[Any, bool, bool]:
    if not callable(function):
        raise TypeError(f"{op}: {name} must be callable, got {type(function).__name__}")
    return (
        as_chunk_size(op, parallel_iterations),
        as_flag(op, "fallback_to_while_loop", may_loop),
        as_flag(op, "warn", warn),
    )


def _listed(shapes: list[torch.Size]) -> list[list[int]]:
    return [list(shape) for shape in shapes]
