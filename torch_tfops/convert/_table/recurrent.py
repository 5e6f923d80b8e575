"""The standard layers that `_passes/cells.py` finds, and the fused cells of `tf.contrib.rnn`."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._control import scan
from torch_tfops.convert._recording import functional, helper, tfops, torch
from torch_tfops.convert._table.registry import Index, op


@op("_LSTM")
@helper
def lstm(x: Tensor, kernel: Tensor, bias: Tensor, recurrent: Tensor, h: Tensor, c: Tensor) -> Any:
    """`x` is `[time, batch, features]`. Returns the last `h` and `c`, and every `h`."""
    if takes_torchs_rnn(x, [h, c], [kernel, bias, recurrent]):
        weights = [kernel.T.contiguous(), recurrent.T.contiguous(), bias, torch.zeros_like(bias)]
        rows, h, c = torch.lstm(x, (h[None], c[None]), weights, True, 1, 0.0, False, False, False)
        # Its gradient reads `rows`, which the caller may change in place.
        return h[0], c[0], rows.clone() if rows.requires_grad else rows

    def step(h: Tensor, c: Tensor, from_input: Tensor) -> Any:
        i, f, g, o = (from_input + h @ recurrent).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return h, c, h

    return scan(step, x.shape[0], [h, c], [functional.linear(x, kernel.T, bias)])


@op("_GRU")
@helper
def gru(
    x: Tensor, kernel: Tensor, bias: Tensor, recurrent: Tensor, recurrent_bias: Tensor, h: Tensor
) -> Any:
    """`x` is `[time, batch, features]`. Returns the last `h`, and every `h`."""
    if takes_torchs_rnn(x, [h], weights := [kernel, recurrent, bias, recurrent_bias]):
        in_torchs_order = [
            torch.cat([r, z, n], -1).t() for z, r, n in (w.chunk(3, -1) for w in weights)
        ]
        rows, h = torch.gru(x, h[None], in_torchs_order, True, 1, 0.0, False, False, False)
        return h[0], rows

    def step(h: Tensor, from_input: Tensor) -> Any:
        xz, xr, xn = from_input.chunk(3, 1)
        hz, hr, hn = functional.linear(h, recurrent.T, recurrent_bias).chunk(3, 1)
        z = (xz + hz).sigmoid()
        h = z * h + (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh()
        return h, h

    return scan(step, x.shape[0], [h], [functional.linear(x, kernel.T, bias)])


def takes_torchs_rnn(x: Tensor, state: list[Tensor], weights: list[Tensor]) -> bool:
    """It has no vmap rule or forward mode, and a compiler would unroll it."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not x.is_cpu:
        return False
    is_plain = all(
        type(y) in (Tensor, torch.nn.Parameter)
        and torch.func.debug_unwrap(y) is y
        and torch.autograd.forward_ad.unpack_dual(y).tangent is None
        for y in (x, *state, *weights)
    )
    fits = x.numel() > 0 and all(y.shape[0] == x.shape[1] for y in state)
    return is_plain and fits and x.dtype in (torch.float32, torch.float64)


def lstm_step(
    gates: Tensor, cell: Tensor, peepholes: Any, order: str, forget_bias: float, clip: float
) -> Any:
    """Returns i, cs, f, o, ci, co and h, as TensorFlow names them."""
    i, ci, f, o = (gates.chunk(4, -1)[order.index(name)] for name in "icfo")
    if peepholes is not None:
        i, f = i + cell * peepholes[0], f + cell * peepholes[1]
    i, ci, f = i.sigmoid(), ci.tanh(), (f + forget_bias).sigmoid()
    cell = i * ci + f * cell
    if clip > 0:  # TensorFlow's gradient passes through the clip
        cell = cell.detach().clamp(-clip, clip) + (cell - cell.detach())
    o = (o if peepholes is None else o + cell * peepholes[2]).sigmoid()
    co = cell.tanh()
    return i, cell, f, o, ci, co, o * co


@helper
def lstm_cell(
    x: Tensor, cell: Tensor, h: Tensor, kernel: Tensor, bias: Tensor, **options: Any
) -> Any:
    return lstm_step(torch.cat([x, h], 1) @ kernel + bias, cell, **options)


@helper
def block_lstm(
    steps: Any, x: Tensor, cell: Tensor, h: Tensor, kernel: Tensor, bias: Tensor, **options: Any
) -> Any:
    """`x` is `[time, batch, features]`. The results after `steps` are zeros."""
    x = tfops.export.checked(x, steps <= x.shape[0], "BlockLSTM: seq_len_max exceeds the length")
    is_running = (torch.arange(x.shape[0], device=x.device) < steps)[:, None, None]
    features = x.shape[2]
    recurrent = kernel[features:]

    def step(cell: Tensor, h: Tensor, from_input: Tensor) -> Any:
        results = lstm_step(from_input + h @ recurrent, cell, **options)
        return results[1], results[6], *results

    from_inputs = x.where(is_running, 0) @ kernel[:features] + bias
    rows = scan(step, x.shape[0], [cell, h], [from_inputs])[2:]
    return tuple(y.where(is_running, 0) for y in rows)


@op("LSTMBlockCell")
def lstm_block_cell(
    *inputs: Tensor, forget_bias: float, cell_clip: float, use_peephole: bool
) -> Any:
    tensors, options = _arguments(inputs, use_peephole, forget_bias, cell_clip)
    return lstm_cell(*tensors, **options)


@op("BlockLSTM", "BlockLSTMV2")
def lstm_block(
    steps: Index,
    *inputs: Tensor,
    forget_bias: float | None = None,
    cell_clip: float,
    use_peephole: bool,
) -> Any:
    tensors, options = _arguments(inputs, use_peephole, forget_bias, cell_clip)
    return block_lstm(steps, *tensors, **options)


def _arguments(inputs: Any, use_peephole: bool, forget_bias: float | None, clip: float) -> Any:
    """V2 has no forget bias, and orders its gates as cuDNN does."""
    x, cell, h, kernel, *peepholes, bias = inputs
    return (x, cell, h, kernel, bias), {
        "peepholes": peepholes if use_peephole else None,
        "order": "ifco" if forget_bias is None else "icfo",
        "forget_bias": forget_bias or 0.0,
        "clip": clip,
    }


@op("GRUBlockCell")
@helper
def gru_cell(x: Tensor, h: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor) -> Any:
    reset, update = (torch.cat([x, h], 1) @ w_ru + b_ru).sigmoid().chunk(2, 1)
    candidate = (torch.cat([x, h * reset], 1) @ w_c + b_c).tanh()
    return reset, update, candidate, update * (h - candidate) + candidate
