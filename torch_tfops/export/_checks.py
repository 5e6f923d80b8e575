"""Checks on values and sizes that hold in every form of a program: compiled, exported or ONNX."""

import re
from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.traceable import zero_or_error
from torch_tfops._torch import tracing


def checked(tensor: Tensor, condition: Tensor | bool, message: str) -> Tensor:
    """Returns `tensor` if every element of `condition` is true, and otherwise raises.

    Eagerly the error is a ValueError. Compiled or exported, it is a RuntimeError as the program
    runs. ONNX has no assertions, so there the result comes by way of an operator that fails, and a
    check whose result is never used is dropped. ONNX Runtime's CUDA provider lets that operator
    pass. Under vmap, every member must pass.

    Args:
        condition: A bool tensor of any shape, or a comparison of sizes.

    Example:
        >>> x = torch.tensor([1.0, 4.0])
        >>> tfops.export.checked(x, x > 0, "x must be positive").sqrt()
        tensor([1., 2.])
    """
    if not isinstance(condition, Tensor):
        if not is_dynamic(condition):
            if not condition:
                raise ValueError(message)
            return tensor
        condition = tensor.new_full((), torch.sym_ite(condition, 1, 0), dtype=torch.int64) != 0
    if condition.dtype != torch.bool:
        raise TypeError(f"checked: condition must be bool, got {condition.dtype}")
    if not tracing.is_compiling():
        if not (condition.is_meta or torch.func.debug_unwrap(condition).all()):
            raise ValueError(message)
        return tensor
    faults = (~condition).long().sum()
    if not tracing.is_in_func_transform():  # the assertion has no vmap rule
        tracing.assert_on_device(faults == 0, _as_plain_text(message))
    zero = zero_or_error(faults)  # no runtime may skip what is used
    return tensor.unsqueeze(0).index_select(0, zero.to(tensor.device)).squeeze(0)


def is_dynamic(size: Any) -> bool:
    """Whether `size`, or a comparison of sizes, may take another value in an exported program.

    An `if` on such a value would keep only the example's side, which ONNX would then run for any
    input. Use `torch.cond` for it. Outside export this is false, since `torch.compile` traces again
    when the answer to an `if` changes.

    Example:
        >>> tfops.export.is_dynamic(torch.ones(3).shape[0] > 2)
        False
    """
    if not (tracing.is_compiling() and tracing.is_exporting()):
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(size)


@tracing.run_while_tracing
def _as_plain_text(message: str) -> str:
    """Inductor writes the message into C++ source as it is."""
    return re.sub(r"[^A-Za-z0-9 _.,:;/=<>()\[\]+-]", " ", message)
