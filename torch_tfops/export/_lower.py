"""`lower`, which traces a program again while `_torch/lowering.py` swaps each primitive."""

from typing import Any

import torch
from torch.export import ExportedProgram

from torch_tfops._core.arguments import as_flag
from torch_tfops._dtensor.rules import COMPOSITES
from torch_tfops._torch import programs
from torch_tfops._torch.exact_numbers import EXACT_FORMS
from torch_tfops._torch.lowering import lowering
from torch_tfops.export._aten import FORMS
from torch_tfops.export._constants import with_constants_detached


def lower(program: ExportedProgram, *, differentiable: bool = True) -> ExportedProgram:
    """Returns `program` in ATen ops alone, with the same values, dynamic sizes and gradients.

    The result loads and runs where torch_tfops is not installed, and goes on to ONNX or
    AOTInductor. A bad id or index still gives an error there. It shares its weights with `program`.

    Args:
        program: From `torch.export.export` or `torch.export.load`. It is not changed.
        differentiable: If false, the results carry no gradient, and the program is spared the ops
            that only give ties, masks and zeros theirs.

    Example:
        >>> program = torch.export.export(tfops.nn.AvgPool1d(2), (torch.ones(1, 4, 1),))
        >>> lowered = tfops.export.lower(program)
        >>> "tfops" in str(lowered.graph), lowered.module()(torch.ones(1, 4, 1)).flatten()
        (False, tensor([1., 1.]))
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            "lower: program must be an ExportedProgram, such as torch.export.export returns, "
            f"got {type(program).__name__}"
        )
    differentiable = as_flag("lower", "differentiable", differentiable)
    table: dict[Any, Any] = {**COMPOSITES, **FORMS, **EXACT_FORMS}
    if not differentiable:  # an earlier release's loops need this op only for their gradients
        table[torch.ops.tfops.loop_entry.default] = lambda x, _: x.clone()
    with lowering(differentiable), programs.keeping_sizes_dynamic(program):
        lowered = with_constants_detached(program, differentiable).run_decompositions(table)
    for graph in programs.graphs(lowered):
        programs.spell_out_sums(graph)
    targets = {str(node.target) for graph in programs.graphs(lowered) for node in graph.nodes}
    if left := sorted(target for target in targets if target.startswith("tfops")):
        raise NotImplementedError(
            f"lower: cannot lower {', '.join(left)}. If an earlier release of torch_tfops exported "
            "this program, export it again, or pass differentiable=False."
        )
    return lowered
