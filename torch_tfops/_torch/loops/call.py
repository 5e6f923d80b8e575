"""The arguments of the loop operator, and the shapes of its results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._torch import lazy

NAME = "tfops_loop"  # exported programs name it, so it lasts, and so do its arguments


class Loop(NamedTuple):
    """One call. A step is `*state, *rows = body(*state, *slices, *closed_over)`.

    With `steps`, that many run, on the rows of `sliced`, from the last if `reverse`. Without, they
    run while `state[0]` is true. The results are the last state, and a stack for each of `rows`.
    The last `joined` of those may differ in length, and are concatenated instead.

    A body may return aliases, but changes no argument. State, slices and results are contiguous.
    """

    body: Any
    steps: Any
    state: Sequence[Any]
    sliced: Sequence[Any] = ()
    closed_over: Sequence[Any] = ()
    reverse: bool = False
    joined: int = 0

    @staticmethod
    def parse(*args: Any) -> "Loop":
        body, steps, reverse, joined, carried, sliced, *operands = args
        return Loop(body, steps, [0] * carried, [0] * sliced, (), reverse, joined).on(operands)

    @property
    def operands(self) -> list[Any]:
        return [*self.state, *self.sliced, *self.closed_over]

    @property
    def arguments(self) -> tuple[Any, ...]:
        counts = self.joined, len(self.state), len(self.sliced)
        return self.body, self.steps, self.reverse, *counts, *self.operands

    def on(self, operands: Sequence[Any]) -> "Loop":
        first, second = len(self.state), len(self.state) + len(self.sliced)
        return self._replace(
            state=operands[:first], sliced=operands[first:second], closed_over=operands[second:]
        )

    def run(self) -> tuple[Tensor, ...]:
        return operator()(*self.arguments)

    def examples(self) -> list[Any]:
        """Fakes of one step's arguments. Call this `apart`."""
        return [
            *(empty(x, x.shape) for x in self.state),
            *(empty(x, x.shape[1:]) for x in self.sliced),
            *map(like, self.closed_over),
        ]

    def sample_rows(self) -> Sequence[Tensor]:
        """Fakes of what a step returns after its state."""
        with apart(self.operands), forgetting_symbols(), torch.no_grad():
            return self.body(*self.examples())[len(self.state) :]

    def empty_results(self, rows: Sequence[Tensor], count: Callable[[], Any]) -> tuple[Tensor, ...]:
        """`count` gives each length that only the running loop knows."""
        plain = len(rows) - self.joined
        steps = count() if self.steps is None and plain else self.steps
        return (
            *(empty(x, x.shape) for x in self.state),
            *(empty(row, (steps, *row.shape)) for row in rows[:plain]),
            *(empty(row, (count(), *row.shape[1:])) for row in rows[plain:]),
        )


def operator() -> Any:
    return getattr(torch.ops.higher_order, NAME)


def loop_at(node: Node) -> Loop | None:
    """The loop that a node calls, with nodes as its operands."""
    if node.target is not operator():
        return None
    loop = Loop.parse(*node.args)
    return loop._replace(body=getattr(node.graph.owning_module, loop.body.target))


def empty(model: Tensor, shape: Sequence[Any]) -> Tensor:
    return torch.empty(shape, dtype=model.dtype, device=model.device)


def like(x: Any) -> Any:
    """A new tensor with the same shape and strides. Any other value stays as it is."""
    if not isinstance(x, Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def guess(size: Any) -> int:
    """Its value in the call that is being traced, for a choice that changes no result."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def are_fake(values: Sequence[Any]) -> bool:
    return any(isinstance(x, (lazy.FakeTensor, lazy.FunctionalTensor)) for x in values)


def fake_mode_of(values: Sequence[Any]) -> Any:
    tensors = [x.from_functional() if type(x) is lazy.FunctionalTensor else x for x in values]
    return next((x.fake_mode for x in tensors if isinstance(x, lazy.FakeTensor)), None)


@contextlib.contextmanager
def apart(values: Sequence[Any]) -> Iterator[None]:
    """Work on fakes that share the symbols of `values`, which no tracer or checkpoint sees."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with (
        lazy.suspend_functionalization(),
        lazy.disable_current_modes(),
        fake_mode_of(values)
        or lazy.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True),
        _without_saving_hooks(),
    ):
        yield


def forgetting_symbols() -> Any:
    """A size that depends on data means nothing outside its step."""
    return lazy.active_fake_mode().shape_env.ignore_fresh_unbacked_symbols()


def new_length() -> Any:
    return lazy.allocate_size(lazy.active_fake_mode().shape_env)


@contextlib.contextmanager
def _without_saving_hooks() -> Iterator[None]:
    """Hooks that do nothing would not serve, since `torch.func.grad` in a body refuses any."""
    stack, hooks = torch._C._autograd, []
    while top := stack._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        stack._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            stack._push_saved_tensors_default_hooks(*pair)
