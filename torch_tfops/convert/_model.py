"""What every loader produces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
    # A graph's TensorFlow session. None where `run` is eager, and so works under a GradientTape.
    reference: Any = None
    # The keys and values of a lookup table's node, given their dtypes. None if nothing fills it.
    table_of: Callable[[Node, Any, Any], tuple[Any, Any] | None] = lambda *_: None
    is_cut: bool = False  # so `prepare` leaves out the start and end that work on strings
    # The mode of this graph, in which the module starts. None if only its ops can tell.
    training: bool | None = None
    # The graph of the other mode. Its inputs and results have the same names as ours, and its
    # `value_of` gives the very same tensor for a variable that both have.
    other_mode: "Model | None" = None
    why_one_mode: str | None = None  # if the source has another, which the module cannot follow
    loss: str | None = None  # the tensor that sums the loss terms that depend on the inputs
    # Graphs with no inputs, on the same variables, by the name of the method that each becomes.
    methods: dict[str, "Model"] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why, for each method that is not there
    true_gradients: bool = False  # so a custom gradient is replaced by that of its forward ops
    is_from_file: bool = False  # so its constants may be weights, whatever their names
    layer_types: dict[str, str] = field(default_factory=dict)  # Keras's classes, by layer name

    @property
    def modes(self) -> dict[bool, "Model"]:
        """A model of one mode for each value of `training`. Empty if there is only this one."""
        if self.other_mode is None:
            return {}
        shared = "inputs", "results", "arguments", "structure", "is_cut", "true_gradients"
        other = replace(self.other_mode, **{name: getattr(self, name) for name in shared})
        if self.run is None:
            other.run = None
        pairs = (bool(self.training), self), (not self.training, other)
        return {
            mode: replace(x, training=mode, other_mode=None, why_one_mode="only one was converted")
            for mode, x in pairs
        }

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
