"""What every loader produces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torch_tfops.convert._graph import Node, Variable


class Sparse(NamedTuple):
    """The places of a SparseTensor's parts among the flat inputs."""

    indices: int
    values: int
    dense_shape: int


@dataclass
class Model:
    graph_def: Any
    inputs: list[str]  # the names of tensors
    results: list[str]
    # By name, and as the results are nested, with places in the two lists above as leaves.
    arguments: dict[str, Any]
    structure: Any
    # The value of a variable's node, or of a placeholder for something that a function captured.
    value_of: Callable[[Node], Variable | Tensor | None]
    # TensorFlow's own results for the flat inputs, where there is a way to ask for them.
    run: Callable[[list[Any]], Sequence[Any]] | None = None
    updates: list[str] = field(default_factory=list)  # ops that run besides

    def taking(self, later: Sequence[str]) -> "Model":
        """Puts later tensors before the inputs. Those that nothing needs any more are dropped."""
        if later:
            added = {name: len(self.inputs) + place for place, name in enumerate(later)}
            self.arguments, self.inputs, self.run = (
                added | self.arguments,
                [*self.inputs, *later],
                None,
            )
        return self
