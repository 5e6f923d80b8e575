"""The fused cells of `tf.contrib.rnn`."""

from typing import Any

from torch import Tensor

from torch_tfops.convert._control import scan
from torch_tfops.convert._recording import helper, tfops, torch
from torch_tfops.convert._table.registry import Index, op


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
