"""The standard LSTM and GRU that `_passes/cells.py` finds: on torch's kernel, or else as a loop.

`x` is `[time, batch, features]`. `weights` are Keras's kernel, recurrent kernel and biases. A
`state` is an LSTM's `[h, c]` or a GRU's `[h]`. Each returns the last state, then every `h`.
"""

from typing import Any

from torch import Tensor

from torch_tfops.convert._control import scan
from torch_tfops.convert._recording import functional, helper, tfops, torch
from torch_tfops.convert._table.kernels import are_plain, run_fused
from torch_tfops.convert._table.registry import op


@op("_LSTM", "_GRU")
def standard_layer(x: Tensor, *others: Tensor, weights: int, state: int, **options: Any) -> Any:
    rest: Any = others[weights + state :]
    return rnn(x, list(others[:weights]), list(others[weights:][:state]), *rest, **options)


@helper
def rnn(x: Tensor, weights: Any, state: Any, mask: Any = None, repeats: bool = False) -> Any:
    """An LSTM or GRU on `[time, batch, features]`. Returns the last state, then every `h`.

    Where `mask` is false, the state stays, and the output is 0 or `repeats` the one before.
    """
    mask = None if mask is None else mask[: x.shape[0]].expand(*x.shape[:2], 1)
    tensors, count = [x, *weights, *state], len(weights)

    def fused(x: Tensor, *others: Tensor) -> Any:
        arguments = x, others[:count], others[count:]
        return torchs_rnn(*arguments) if mask is None else compacted_rnn(*arguments, mask)

    def looped(x: Tensor, *others: Tensor) -> Any:
        return looped_rnn(x, others[:count], others[count:], mask)

    is_for_onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
    if is_for_onnx and mask is None and x.dtype == torch.float32:
        return onnx_rnn(x, weights, state)
    is_fusable = (
        are_plain(tensors if mask is None else [*tensors, mask])
        and all(y.shape[0] == x.shape[1] for y in state)
        and (x.is_cuda or x.dtype == torch.float32)
        and not torch.is_autocast_enabled(x.device.type)
        # The CPU's kernel copies the weights first. A step of the loop costs as much as 2**15 do.
        and (x.is_cuda or x.shape[0] * 2**15 > weights[0].numel() + weights[1].numel())
    )
    *last, rows = run_fused(fused, looped, *tensors) if is_fusable else looped(*tensors)
    if mask is not None:
        rows = rows.where(mask.long().cumsum(0) > 0 if repeats else mask, 0)
    return *last, rows


def looped_rnn(x: Tensor, weights: Any, state: Any, mask: Tensor | None) -> Any:
    kernel, recurrent, bias, *recurrent_bias = weights

    def lstm(h: Tensor, c: Tensor, from_input: Tensor) -> Any:
        i, f, g, o = (from_input + h @ recurrent).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    def gru(h: Tensor, from_input: Tensor) -> Any:
        xz, xr, xn = from_input.chunk(3, 1)
        hz, hr, hn = functional.linear(h, recurrent.T, *recurrent_bias).chunk(3, 1)
        z = (xz + hz).sigmoid()
        return [z * h + (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh()]

    def step(*values: Tensor) -> Any:
        new = (lstm if len(state) == 2 else gru)(*values[: len(state) + 1])
        if mask is not None:
            new = [y.where(values[-1], old) for y, old in zip(new, values, strict=False)]
        return *new, new[0]

    masks = [] if mask is None else [mask]
    return scan(step, x.shape[0], state, [functional.linear(x, kernel.T, bias), *masks])


def torchs_rnn(x: Tensor, weights: Any, state: Any) -> Any:
    weights = with_gates(weights, [0, 1, 2, 3] if len(state) == 2 else [1, 0, 2])
    if x.is_cuda:  # cuDNN wants them side by side
        parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
        weights = [part.view_as(w) for part, w in zip(parts, weights, strict=True)]
    first = [y[None].contiguous() for y in state]
    options = True, 1, 0.0, torch.is_grad_enabled(), False, False
    if len(state) == 2:
        rows, *last = torch.lstm(x, first, [w.contiguous() for w in weights], *options)
    elif x.is_cuda:
        rows, *last = torch.gru(x, first[0], weights, *options)
    else:
        rows = GruOnCpu.apply(x, first[0], *weights)
        last = [rows[-1:]]
    return *[y[0] for y in last], rows


class GruOnCpu(torch.autograd.Function):
    """Its backward does most of its work for all steps at once, where torch's goes step by step.

    Torch's forward also overwrites the products that a selective checkpoint saves, unnoticed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor, *weights: Tensor) -> Tensor:
        kernel, recurrent, bias, recurrent_bias = weights
        h, matrix, units = first[0], recurrent.T, first.shape[2]
        rows, gates = x.new_empty(len(x), *h.shape), x.new_empty(len(h), 3 * units)
        rz, (r, z, hn) = gates[:, : 2 * units], gates.chunk(3, 1)
        from_input = functional.linear(x.contiguous(), kernel, bias).split(2 * units, 2)
        for xrz, xn, row in zip(*from_input, rows, strict=True):
            torch.addmm(recurrent_bias, h, matrix, out=gates)
            rz.add_(xrz).sigmoid_()
            h = torch.addcmul(xn, r, hn, out=row).tanh_().lerp_(h, z)
        ctx.save_for_backward(x, first, rows, *weights)
        ctx.set_materialize_grads(False)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 6
        with torch.autocast("cpu", enabled=False):
            return gru_gradients(grad, *ctx.saved_tensors)


def gru_gradients(grad: Tensor, x: Tensor, first: Tensor, rows: Tensor, *weights: Tensor) -> Any:
    kernel, recurrent, bias, recurrent_bias = weights
    h = torch.cat([first, rows[:-1]])
    xr, xz, xn = functional.linear(x, kernel, bias).chunk(3, 2)
    hr, hz, hn = functional.linear(h, recurrent, recurrent_bias).chunk(3, 2)
    r, z = xr.add_(hr).sigmoid_(), xz.add_(hz).sigmoid_()
    n = xn.addcmul_(r, hn).tanh_()
    # The slopes of a step's output by xn, and by hr, hz and hn.
    by_xn = tfops.tanh_grad(n, 1 - z)
    slopes = [tfops.sigmoid_grad(r, by_xn * hn), tfops.sigmoid_grad(z, h - n), by_xn * r]
    by_h_gates = torch.stack(slopes, 2)
    d_h, steps = torch.zeros_like(first[0]), []
    for own, slope, kept in reversed(list(zip(grad, by_h_gates, z, strict=True))):
        steps.append(d_out := own + d_h)
        d_gates = (slope * d_out[:, None]).reshape(len(own), -1)
        d_h = torch.addmm(d_out * kept, d_gates, recurrent)
    d_rows = torch.stack(steps[::-1])[:, :, None]
    d_h_gates = (by_h_gates * d_rows).reshape(-1, len(bias))
    by_h_gates[:, :, 2] = by_xn
    d_x_gates = (by_h_gates * d_rows).reshape(-1, len(bias))
    d_x = (d_x_gates @ kernel).view(x.shape) if x.requires_grad else None
    d_matrices = d_x_gates.T @ x.flatten(0, 1), d_h_gates.T @ h.flatten(0, 1)
    return d_x, d_h[None], *d_matrices, d_x_gates.sum(0), d_h_gates.sum(0)


def compacted_rnn(x: Tensor, weights: Any, state: Any, mask: Tensor) -> Any:
    """Moves the steps that each sequence keeps to its front, so that the kernel needs no mask."""
    batch, counts = x.shape[1], mask[..., 0].cumsum(0)
    members = torch.arange(batch, device=x.device)
    is_kept, times = mask[..., 0].sort(dim=0, descending=True, stable=True)
    longest = max(int(counts[-1].max()), 1)
    is_kept = is_kept[:longest, :, None]
    x = torch.embedding(x.flatten(0, 1), times[:longest] * batch + members).where(is_kept, 0)
    if len(state) == 2:
        # Past the end, one more feature shuts the input gate and opens the forget gate, so c stays.
        holding = x.new_tensor([[-1e4, 1e4, 0, 0]]).repeat_interleave(state[0].shape[1], 1)
        x, weights = torch.cat([x, ~is_kept], 2), [torch.cat([weights[0], holding]), *weights[1:]]
    _, *c, rows = torchs_rnn(x, weights, state)
    rows = torch.embedding(torch.cat([state[0], rows.flatten(0, 1)]), counts * batch + members)
    return rows[-1], *c, rows


def onnx_rnn(x: Tensor, weights: Any, state: Any) -> Any:
    is_lstm, (steps, batch, _), units = len(state) == 2, x.shape, state[0].shape[1]
    kernel, recurrent, *biases = with_gates(weights, [0, 3, 1, 2] if is_lstm else [0, 1, 2])
    # ONNX Runtime aborts on an empty input, so that gets a step or a member of zeros.
    is_zero = [torch.full((), size, dtype=torch.int64) == 0 for size in (steps, batch)]
    more: Any = [y.long().item() for y in is_zero]
    x = functional.pad(x, [0, 0, 0, more[1], 0, more[0]])
    first = [functional.pad(y.expand(1, batch, units), [0, 0, 0, more[1]]) for y in state]
    rows, *last = torch.onnx.ops.symbolic_multi_out(
        "LSTM" if is_lstm else "GRU",
        [x, kernel[None], recurrent[None], torch.cat(biases)[None], None, *first],
        {"hidden_size": units} if is_lstm else {"hidden_size": units, "linear_before_reset": 1},
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[[x.shape[0], *first[0].shape], *[y.shape for y in first]],
    )
    last = [
        torch.where(is_zero[0], *pair).narrow(1, 0, batch) for pair in zip(first, last, strict=True)
    ]
    return *[y[0] for y in last], rows[:, 0].narrow(0, 0, steps).narrow(1, 0, batch)


def with_gates(weights: Any, order: list[int]) -> list[Tensor]:
    """Two matrices and two biases, each with the gates along its first axis, in this order."""
    weights = [*weights, torch.zeros_like(weights[2])][:4]
    if order != sorted(order):
        units = weights[1].shape[0]
        weights = [torch.cat([w.narrow(-1, i * units, units) for i in order], -1) for w in weights]
    return [w.t() for w in weights]
