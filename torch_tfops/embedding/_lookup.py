"""What both kinds of lookup share."""

from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.checks import check_beside, check_tensor
from torch_tfops._torch.lowering import is_lowering
from torch_tfops._torch.tracing import is_exporting
from torch_tfops.segment._internal import Gather, SparseLookup
from torch_tfops.segment._internal import integers as as_ids


def is_making_a_program() -> bool:
    """An exported program may be differentiated later, whatever its tensors say now."""
    return is_lowering() or is_exporting()


def look_up(
    gather: Gather, table: Tensor, weights: Tensor | None, reduction: str, sparse_gradient: bool
) -> Tensor:
    if not (sparse_gradient and (table.requires_grad or is_making_a_program())):
        return gather.reduce(table, weights, reduction)
    return SparseLookup.op(table, weights, gather.num_segments, *gather.edges, reduction, gather.op)


def integers(op: str, name: str, ids: Tensor, table_name: str, table: Tensor) -> Tensor:
    """Returns `ids` as int32 or int64."""
    check_beside(op, name, ids, table_name, table)
    return as_ids(op, name, ids, table)


def as_factors(op: str, name: str, weights: Tensor, table_name: str, table: Tensor) -> Tensor:
    """Returns weights as the primitives take them: one column, in the dtype of the arithmetic."""
    check_beside(op, name, weights, table_name, table)
    check_tensor(op, name, weights, dtypes.REALS)
    return dtypes.cast(weights, dtypes.accumulator(table.dtype)).flatten().unsqueeze(1)
