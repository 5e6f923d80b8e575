"""Jacobians of a result that autograd has recorded: its backward pass runs under vmap."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.arguments import Size, as_flag
from torch_tfops._torch.retained import keeping_grads, retaining_behind
from torch_tfops._torch.tracing import is_transformed, pytree, transform_level
from torch_tfops.parallel_for._iterations import Iterations, as_chunk_size


def jacobian(
    output: Tensor, inputs: Any, use_pfor: bool = True, parallel_iterations: Size | None = None
) -> Any:
    """Returns the derivative of every element of `output` in every element of each of `inputs`.

    The result is a nest like `inputs`, of shapes `output.shape + input.shape`. An input that
    `output` does not depend on gives None. The graph is kept, and the result can be differentiated
    again, unless this runs under `torch.no_grad()`, which is faster.

    Args:
        output: A tensor computed from `inputs` while autograd was recording.
        inputs: A tensor that requires grad, or tuples, lists and dicts of them.
        use_pfor: False for a loop. If vmap cannot take the backward pass, this loops and warns.
        parallel_iterations: How many elements of `output` to take at once, to bound memory.

    Example:
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> hessian = tfops.jacobian(tfops.jacobian(x[0] * x[1] ** 2, x), x)
        >>> hessian.tolist()
        [[0.0, 4.0], [4.0, 2.0]]
    """
    leaves, structure = pytree.tree_flatten(inputs)
    _check("jacobian", "inputs", output, leaves)
    rows = _rows("jacobian", output, 0, leaves, use_pfor, parallel_iterations)
    return pytree.tree_unflatten(
        [None if row is None else row.reshape(output.shape + row.shape[1:]) for row in rows],
        structure,
    )


def batch_jacobian(
    output: Tensor, inp: Tensor, use_pfor: bool = True, parallel_iterations: Size | None = None
) -> Tensor | None:
    """Stacks the Jacobian of `output[i]` in `inp[i]`, for each `i`; otherwise as `jacobian`.

    `output[i]` must depend on no other row of `inp`. As in TensorFlow, that is not checked: such
    derivatives are added in. The result has shape `output.shape + inp.shape[1:]`.

    Example:
        >>> x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
        >>> tfops.batch_jacobian(x * x, x).tolist()
        [[[2.0, 0.0], [0.0, 4.0]], [[6.0, 0.0], [0.0, 8.0]]]
    """
    op = "batch_jacobian"
    _check(op, "inp", output, [inp])
    if output.ndim == 0 or output.shape[:1] != inp.shape[:1]:
        raise ValueError(
            f"{op}: output and inp must have the same first dimension, "
            f"got shapes {list(output.shape)} and {list(inp.shape)}"
        )
    (rows,) = _rows(op, output, 1, [inp], use_pfor, parallel_iterations)
    return None if rows is None else rows.transpose(0, 1).reshape(output.shape + inp.shape[1:])


def _rows(
    op: str,
    output: Tensor,
    batch_dims: int,
    inputs: list[Tensor],
    use_pfor: bool,
    parallel_iterations: Size | None,
) -> list[Tensor | None]:
    """The gradients of each element of `output`, which all members of its batch take together."""
    use_pfor, chunk_size = as_flag(op, "use_pfor", use_pfor), as_chunk_size(op, parallel_iterations)
    if not output.requires_grad or not inputs:
        return [None] * len(inputs)
    shape, is_recorded = output.shape[batch_dims:], torch.is_grad_enabled()
    positions = torch.arange(math.prod(shape), device=output.device)
    retaining = retaining_behind(output)

    def gradients(position: Tensor) -> list[Tensor | None]:
        upstream = (positions == position).to(output.dtype).view(shape).expand_as(output)
        with keeping_grads(retaining):
            found = torch.autograd.grad(
                output, inputs, upstream, True, create_graph=is_recorded, allow_unused=True
            )
        return [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in found]

    if len(positions) == 0:
        return [None if x is None else x.new_zeros(0, *x.shape) for x in gradients(positions)]
    # torch.func has no saved-tensor hooks, which recomputing takes.
    iterations = Iterations(op, gradients, [positions], is_recorded and not is_transformed())
    if not use_pfor:
        return iterations.looped()
    return iterations.run(chunk_size, may_loop=True, warn=True, stacklevel=4)


def _check(op: str, name: str, output: Any, inputs: list[Any]) -> None:
    for label, value in ("output", output), *((name, leaf) for leaf in inputs):
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {label} must be a tensor, got {type(value).__name__}")
    level = transform_level(output)
    for leaf in inputs:
        # Autograd would see no path between them, and None would be a wrong answer.
        is_hidden = transform_level(leaf) != level or not (
            leaf.requires_grad and output.requires_grad
        )
        if is_hidden and max(level, transform_level(leaf)) >= 0:
            raise RuntimeError(
                f"{op}: vmap or another torch.func transform hides how output depends on {name}; "
                "use torch.func.jacrev there"
            )
        if _has_sibling_behind(leaf, output):
            raise RuntimeError(
                f"{op}: {name} comes from a compiled graph that output also uses other results of, "
                "and autograd cannot see inside it; use torch.func.jacrev there"
            )
        if not leaf.requires_grad:
            raise ValueError(
                f"{op}: {name} must require grad before output is computed, but one of shape "
                f"{list(leaf.shape)} does not"
            )


def _has_sibling_behind(tensor: Tensor, output: Tensor) -> bool:
    """Whether `output` depends on another result of the compiled graph that made `tensor`."""
    source = tensor.grad_fn
    if source is None or source.name() != "CompiledFunctionBackward":
        return False
    edges, seen = [(output.grad_fn, output.output_nr)], {None, source}
    while edges:
        node, position = edges.pop()
        if node is source and position != tensor.output_nr:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            edges += node.next_functions
    return False
