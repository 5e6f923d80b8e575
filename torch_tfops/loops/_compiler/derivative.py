"""The loop's autograd rule.

The forward loop also emits the tape. The backward loop runs over the tape in the opposite order,
and carries the gradient of the forward carry and the totals for the closed-over tensors.
"""

import itertools
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_tfops._torch.tracing import current_tracer
from torch_tfops.loops._compiler import backward, graphs, tape
from torch_tfops.loops._compiler.call import Loop, are_fake, empty, new_length
from torch_tfops.loops._compiler.joint import Joint, find_activity
from torch_tfops.loops._compiler.views import with_views_outside


def differentiate(*args: Any) -> tuple[Tensor, ...]:
    loop = Loop.parse(*args)
    if are_fake(loop.operands) and current_tracer() is None:
        return _ShapesOnly.apply(loop, *loop.operands)
    loop = with_views_outside(loop)
    if are_fake(loop.operands):
        joint = Joint(loop)
    else:
        joint = graphs.cached(loop, ("joint", graphs.signature(loop)), lambda: Joint(loop))
    return TfopsLoop.apply(loop, joint, *loop.operands)


def _mark(ctx: Any, results: Any, active: list[bool]) -> None:
    ctx.mark_non_differentiable(*itertools.compress(results, [not flows for flows in active]))


def _is_live(grad: Tensor | None) -> Tensor:
    return torch.zeros((), dtype=torch.bool) if grad is None else (grad != 0).any().cpu()


class _ShapesOnly(torch.autograd.Function):
    """A cheap stand-in, for the passes in which a compiler only propagates fake tensors."""

    @staticmethod
    def forward(ctx: Any, loop: Loop, *operands: Any) -> tuple[Tensor, ...]:
        _, active, fakes = find_activity(loop)
        ctx.operands = [x.detach() if isinstance(x, Tensor) else x for x in operands]
        results = loop.empty_results(fakes[len(loop.state) :], new_length)
        _mark(ctx, results, active)
        return results

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.operands, ctx.needs_input_grad[1:], strict=True)
        return None, *(empty(x, x.shape) if is_needed else None for x, is_needed in pairs)


class _Final(torch.autograd.Function):
    """Raises if a gradient is differentiated again. `once_differentiable` would give zeros."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *_: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            "a compiled or exported loop has no second derivative in backward"
        )


class TfopsLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loop: Loop, joint: Joint, *operands: Any) -> tuple[Tensor, ...]:
        with torch._C._DisableAutocast():  # the graph holds its casts
            found = loop._replace(body=joint.forward, joined=len(joint.ragged)).run()
        results, tapes = found[: len(joint.results)], found[len(joint.results) :]
        saved = {
            **{("operand", p): x for p, x in enumerate(operands) if p in joint.used_operands},
            **{("last", place): results[place].clone() for place in joint.previous.values()},
            **{("tape", place): x for place, x in enumerate(tapes)},
        }
        ctx.names = [name for name, x in saved.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*map(saved.pop, ctx.names))
        ctx.numbers, ctx.joint, ctx.steps, ctx.reverse = saved, joint, loop.steps, loop.reverse
        ctx.kinds = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in operands]
        ctx.learned = [x for x in operands if isinstance(x, Tensor) and x.requires_grad]
        ctx.set_materialize_grads(False)
        _mark(ctx, results, joint.activity.results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            found = TfopsLoop._gradients(ctx, grads)
        if torch.is_grad_enabled():
            sources = [x for x in (*grads, *ctx.learned) if x is not None]
            found = [None if x is None else _Final.apply(x, *sources) for x in found]
        return None, None, *found

    @staticmethod
    def _gradients(ctx: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        joint, saved = ctx.joint, dict(zip(ctx.names, ctx.saved_tensors, strict=True)) | ctx.numbers
        given = tuple(p for p in joint.tangents if grads[p] is not None)
        if given not in joint.backwards:
            joint.backwards[given] = backward.build(joint, given)
        plan = joint.backwards[given]
        rows: list[Tensor] = []

        def zeros(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        def find(kind: str, which: Any) -> Any:
            match kind:
                case "gradient":
                    return grads[which]
                case "row":
                    return rows[which]
                case "size":
                    return which
                case "zeros":
                    return zeros(which.shape, which.dtype, which.device)
                case "bounds":
                    return tape.bounds_of(saved["tape", len(joint.taped) + which], ctx.reverse)
                case "ragged":
                    return saved["tape", len(joint.taped) + len(joint.ragged) + which]
            return saved[kind, which]

        state = [grads[p] if p in given else zeros(*ctx.kinds[p]) for p in plan.carried]
        state += [zeros(*ctx.kinds[place]) for place in plan.summed]
        state += [saved["last", place] for place in plan.previous]
        state += [_is_live(grads[place]) for place in plan.flagged]
        steps = saved["tape", 0].shape[0] if ctx.steps is None else ctx.steps
        sliced, closed_over = ([find(*source) for source in part] for part in plan[-2:])
        with torch._C._DisableAutocast():
            loop = Loop(plan.body, steps, state, sliced, closed_over, not ctx.reverse)
            ends = list(loop.run()) if graphs.outputs_of(plan.body.graph) else []
            found, rows = (
                dict(zip(plan.carried + plan.summed, ends, strict=False)),
                ends[len(state) :],
            )
            found.update(zip(plan.stacked, rows, strict=False))
            for place, factors in plan.products.items():
                left, right = (find(*source).flatten(0, 1) for source in factors)
                found[place] = left.T @ right
        needs = ctx.needs_input_grad[2:]
        return [found.get(place) if needed else None for place, needed in enumerate(needs)]
