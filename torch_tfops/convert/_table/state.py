"""Variables, and ops that change only gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, torch
from torch_tfops.convert._table.indexing import scatter_add, scatter_sub, scatter_update
from torch_tfops.convert._table.registry import op
from torch_tfops.convert._table.slicing import strided_update


@op("ReadVariableOp")
def read(variable: Tensor, *, dtype: torch.dtype) -> Tensor:
    """Of a variable that the graph changes. The others are used in place."""
    return snapshot(variable)


@helper
def snapshot(variable: Tensor) -> Tensor:
    """A copy that backward can rely on after the variable has changed.

    The compiler would drop a `clone`, and read the variable again in backward. It never recomputes
    a running sum, and one over a single row is a copy.
    """
    if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
        return variable.unsqueeze(0).cumsum(0).squeeze(0).to(variable.dtype)
    return variable.clone()


@op("AssignVariableOp")
@helper
def assign(variable: Tensor, value: Tensor) -> None:
    if value.shape != variable.shape:
        raise ValueError(f"cannot assign shape {list(value.shape)} to {list(variable.shape)}")
    (variable.detach() if variable.requires_grad else variable).copy_(value.detach())


@op("AssignAddVariableOp")
def assign_add(variable: Tensor, value: Tensor) -> None:
    return assign(variable, variable + value)


@op("AssignSubVariableOp")
def assign_sub(variable: Tensor, value: Tensor) -> None:
    return assign(variable, variable - value)


def _add_scatters(kind: str, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
    @op(f"ResourceScatterNd{kind}")
    def scatter(variable: Tensor, indices: Tensor, updates: Tensor) -> None:
        return assign(variable, function(variable, indices, updates))

    @op(f"ResourceScatter{kind}")
    def scatter_rows(variable: Tensor, indices: Tensor, updates: Tensor) -> None:
        return scatter(variable, indices.unsqueeze(-1), updates)


_add_scatters("Update", scatter_update)
_add_scatters("Add", scatter_add)
_add_scatters("Sub", scatter_sub)


@op("ResourceStridedSliceAssign", inputs_as=strided_update)
def assign_slice(variable: Tensor, *others: Any, **masks: Any) -> None:
    return assign(variable, strided_update(variable, *others, **masks))


@op("StopGradient")
def stop_gradient(input: Tensor) -> Tensor:
    return input.detach()


@op("PreventGradient")
def prevent_gradient(input: Tensor, *, message: str) -> Tensor:
    return without_gradient(input, message)


@op("_OwnGradient")
def own_gradient(input: Tensor, *, node: str) -> Tensor:
    message = (
        f"TensorFlow gave {node!r} a custom gradient, which its graph does not hold. Convert with "
        "true_gradients=True to differentiate its forward ops"
    )
    return without_gradient(input, message)


@helper
def without_gradient(x: Tensor, message: str) -> Tensor:
    return NoGradient.apply(x, message) if x.requires_grad else x


class NoGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, message: str) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.message = inputs[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise NotImplementedError(ctx.message)
