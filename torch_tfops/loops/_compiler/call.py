"""The arguments of the loop operator, and the shapes of its results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_tfops._torch import lazy

NAME = "tfops_loop"  # exported programs name it, so neither it nor its arguments may change


class Loop(NamedTuple):
    """One call of the operator. A step is `*state, *rows = body(*state, *slices, *closed_over)`.

    With `steps` it is a scan over the rows of `sliced`, from the last if `reverse`. Without, it
    runs while `state[0]` is true. It returns the last carry, and a stack for each emitted row.
    The last `joined` rows may differ in length between steps, and are concatenated instead.

    A body may return aliases, but changes no argument. Carry, slices and results are contiguous.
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

    def fake_inputs(self) -> list[Any]:
        """Returns fake tensors for one step's inputs. Call it inside `isolated_fake_mode`."""
        return [
            *(empty(x, x.shape) for x in self.state),
            *(empty(x, x.shape[1:]) for x in self.sliced),
            *map(like, self.closed_over),
        ]

    def fake_rows(self) -> Sequence[Tensor]:
        """Returns fake tensors for the rows that one step emits."""
        with isolated_fake_mode(self.operands), ignoring_new_symbols(), torch.no_grad():
            return self.body(*self.fake_inputs())[len(self.state) :]

    def empty_results(self, rows: Sequence[Tensor], count: Callable[[], Any]) -> tuple[Tensor, ...]:
        """Uninitialised results. `count()` supplies each length that only a running loop knows."""
        stacked = len(rows) - self.joined
        steps = count() if self.steps is None and stacked else self.steps
        return (
            *(empty(x, x.shape) for x in self.state),
            *(empty(row, (steps, *row.shape)) for row in rows[:stacked]),
            *(empty(row, (count(), *row.shape[1:])) for row in rows[stacked:]),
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


def size_hint(size: Any) -> int:
    """A symbolic size's value in the traced call. Use it only for choices that affect speed."""
    return (size.node.hint or 1) if isinstance(size, torch.SymInt) else size


def are_fake(values: Sequence[Any]) -> bool:
    return any(isinstance(x, (lazy.FakeTensor, lazy.FunctionalTensor)) for x in values)


def fake_mode_of(values: Sequence[Any]) -> Any:
    tensors = [x.from_functional() if type(x) is lazy.FunctionalTensor else x for x in values]
    return next((x.fake_mode for x in tensors if isinstance(x, lazy.FakeTensor)), None)


@contextlib.contextmanager
def isolated_fake_mode(values: Sequence[Any]) -> Iterator[None]:
    """Inside this, new tensors are fake, and no outer tracer or checkpoint records their ops.

    They share the symbolic sizes of `values`.
    """
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    with (
        lazy.suspend_functionalization(),
        lazy.disable_current_modes(),
        fake_mode_of(values)
        or lazy.FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True),
        _without_saving_hooks(),
    ):
        yield


def ignoring_new_symbols() -> Any:
    """Keeps a data-dependent size inside the step, where the outer graph need not bind it."""
    return lazy.active_fake_mode().shape_env.ignore_fresh_unbacked_symbols()


def new_length() -> Any:
    return lazy.allocate_size(lazy.active_fake_mode().shape_env)


@contextlib.contextmanager
def _without_saving_hooks() -> Iterator[None]:
    """Removes the saved-tensor hooks. Even no-op hooks would make `torch.func.grad` raise."""
    stack, hooks = torch._C._autograd, []
    while top := stack._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        stack._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            stack._push_saved_tensors_default_hooks(*pair)
