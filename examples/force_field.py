"""Packages a force field for C++, where force_field.cpp runs it with libtorch alone.

python examples/force_field.py force_field.pt2
"""

import sys

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

import torch_tfops as tfops


class ForceField(nn.Module):
    """An embedded-atom model: pairs repel, and each atom is bound by the density around it."""

    def __init__(self) -> None:
        super().__init__()
        self.repulsion = nn.Parameter(torch.tensor(0.5))
        self.binding = nn.Parameter(torch.tensor(2.0))

    def forward(self, positions: Tensor, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Takes each pair of neighbours in both directions. Returns the energy and the forces."""
        distances = (positions[sources] - positions[targets]).square().sum(1).sqrt()
        densities = tfops.unsorted_segment_sum((-distances).exp(), targets, positions.shape[0])
        # The small term keeps the force on a lone atom finite.
        embedding = tfops.sqrt(densities + 1e-12).sum()
        energy = self.repulsion * distances.pow(-6).sum() - self.binding * embedding
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=self.training)
        return energy, -gradient


def lowered() -> torch.export.ExportedProgram:
    sources, targets = (~torch.eye(5, dtype=torch.bool)).nonzero().T.contiguous()
    example = torch.randn(5, 3, requires_grad=True), sources.clone(), targets.clone()
    # Export loses what autograd saves, even for `torch.exp`, so trace the backward pass first.
    traced = make_fx(ForceField().eval(), tracing_mode="symbolic", _allow_non_fake_inputs=True)
    atoms, pairs = torch.export.Dim("atoms"), torch.export.Dim("pairs")
    shapes = {0: atoms}, {0: pairs}, {0: pairs}
    program = torch.export.export(traced(*example), example, dynamic_shapes=shapes)
    return tfops.export.lower(program, differentiable=False)


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else "force_field.pt2"
    print(torch._inductor.aoti_compile_and_package(lowered(), package_path=path))
