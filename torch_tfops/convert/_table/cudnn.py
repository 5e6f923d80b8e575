"""cuDNN's recurrent networks, in plain torch on any device.

Their weights lie in one flat vector: first the matrices of every layer and direction, then the
biases. Each direction has a matrix `[units, inputs]` for each gate's input, then one for each
gate's state, then an LSTM's projection; its biases go in the same order. An LSTM's gates are input,
forget, cell and output, and a GRU's are reset, update and new.
"""

import math
from typing import Any, Literal

from torch import Tensor

from torch_tfops.convert._control import scan
from torch_tfops.convert._recording import DEVICE, functional, helper, torch
from torch_tfops.convert._table.registry import op

Mode = Literal["rnn_relu", "rnn_tanh", "lstm", "gru"]
Direction = Literal["unidirectional", "bidirectional"]


def cudnn_shapes(
    mode: str, layers: int, directions: int, inputs: int, units: int, projection: int, skips: bool
) -> Any:
    """The shapes of the matrices and of the biases, in their order in the flat vector.

    If it `skips`, the first layer adds its input to each gate as it is, and has no matrix for it.
    """
    gates, outputs = {"lstm": 4, "gru": 3}.get(mode, 1), projection or units
    matrices = []
    for layer in range(layers):
        width = outputs * directions if layer else 0 if skips else inputs
        own = [(units, width)] * gates + [(units, outputs)] * gates
        matrices += (own + [(projection, units)] * bool(projection)) * directions
    return matrices, [(units,)] * (2 * gates * layers * directions)


def cudnn_parts(params: Tensor, matrices: Any, biases: Any) -> list[Tensor]:
    shapes = [*matrices, *biases]
    sizes = [math.prod(shape) for shape in shapes]
    if params.shape[0] != sum(sizes):
        raise ValueError(f"CudnnRNN: expected {sum(sizes)} parameters, got {params.shape[0]}")
    return [x.view(shape) for x, shape in zip(params.split(sizes), shapes, strict=True)]


def cudnn_direction(
    x: Tensor, h: Tensor, c: Tensor, matrices: Any, biases: Any, lengths: Any, mode: str
) -> Any:
    """One layer, forwards in time. Past its length, a member keeps its state and gives zeros."""
    gates = len(biases) // 2
    kernel, recurrent = torch.cat(matrices[:gates]), torch.cat(matrices[gates : 2 * gates])
    recurrent_bias = torch.cat(biases[gates:])
    from_inputs = x @ kernel.T if kernel.shape[1] else x.repeat(1, 1, gates)
    sequences = [from_inputs + torch.cat(biases[:gates]), *([] if lengths is None else [lengths])]

    def step(h: Tensor, c: Tensor, from_input: Tensor, is_running: Any = None) -> Any:
        from_state, new_c = functional.linear(h, recurrent, recurrent_bias), c
        if mode == "lstm":
            i, f, new, o = (from_input + from_state).chunk(4, 1)
            new_c = f.sigmoid() * c + i.sigmoid() * new.tanh()
            new_h = o.sigmoid() * new_c.tanh()
            new_h = new_h @ matrices[-1].T if len(matrices) > 2 * gates else new_h
        elif mode == "gru":
            (r, z, new), (state_r, state_z, state_new) = (
                from_input.chunk(3, 1),
                from_state.chunk(3, 1),
            )
            new = (new + (r + state_r).sigmoid() * state_new).tanh()
            new_h = new + (z + state_z).sigmoid() * (h - new)
        else:
            total = from_input + from_state
            new_h = total.relu() if mode == "rnn_relu" else total.tanh()
        if is_running is None:
            return new_h, new_c, new_h
        return new_h.where(is_running, h), new_c.where(is_running, c), new_h.where(is_running, 0)

    return scan(step, x.shape[0], [h, c], sequences)


@helper
def cudnn_rnn(
    x: Tensor,
    h: Tensor,
    c: Tensor | None,
    params: Tensor,
    lengths: Tensor | None,
    *,
    mode: str,
    input_mode: str,
    directions: int,
    dropout: float,
) -> Any:
    """`x` is `[time, batch, features]`, and a state is `[layers * directions, batch, units]`."""
    c = torch.zeros_like(h) if c is None else c
    layers, inputs, units = h.shape[0] // directions, x.shape[2], c.shape[2]
    projection = h.shape[2] if h.shape[2] != units else 0
    skips = cudnn_skips(input_mode, inputs, units)
    shapes = cudnn_shapes(mode, layers, directions, inputs, units, projection, skips)
    parts = cudnn_parts(params, *shapes)
    matrices, biases = parts[: len(shapes[0])], parts[len(shapes[0]) :]
    is_running = None
    if lengths is not None:
        is_running = (torch.arange(x.shape[0], device=x.device)[:, None] < lengths).unsqueeze(2)
        x = x.where(is_running, 0)  # NaN in the padding must not reach a gradient

    def share(items: Any, place: int) -> Any:
        count = len(items) // h.shape[0]
        return items[place * count : (place + 1) * count]

    last_h, last_c = [], []
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout) if layer and dropout else x, []
        for direction in range(directions):
            place, dims = layer * directions + direction, [0] * direction
            weights = share(matrices, place), share(biases, place)
            running = None if is_running is None else is_running.flip(dims)
            ends = cudnn_direction(x.flip(dims), h[place], c[place], *weights, running, mode)
            last_h.append(ends[0])
            last_c.append(ends[1])
            outputs.append(ends[2].flip(dims))
        x = torch.cat(outputs, 2)
    return x, torch.stack(last_h), torch.stack(last_c)


def cudnn_skips(input_mode: str, inputs: int, units: int) -> bool:
    if input_mode == "skip_input" and inputs != units:
        raise ValueError(f"CudnnRNN: skip_input needs {units} input features, got {inputs}")
    return input_mode != "linear_input" and inputs == units


@op("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def recurrent_network(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    params: Tensor,
    lengths: Tensor | None = None,
    *,
    rnn_mode: Mode,
    input_mode: str,
    direction: Direction,
    dropout: float,
    is_training: bool,
    num_proj: int = 0,  # which the shapes of the states tell too
    time_major: bool = True,
) -> Any:
    def by_time(tensor: Tensor) -> Tensor:
        return tensor if time_major else tensor.transpose(0, 1)

    has_cell = rnn_mode == "lstm"
    results = cudnn_rnn(
        *(by_time(x), by_time(h), by_time(c) if has_cell else None, params, lengths),
        mode=rnn_mode,
        input_mode=input_mode,
        directions=1 + (direction == "bidirectional"),
        dropout=dropout if is_training else 0.0,
    )
    last_c = by_time(results[2]) if has_cell else params.new_zeros(())
    # The last two are cuDNN's scratch space for its own gradient op.
    reserves = params.new_zeros(0), params.new_zeros(0, dtype=torch.int8)
    return by_time(results[0]), by_time(results[1]), last_c, *reserves


def _shapes(layers: int, units: int, inputs: int, attrs: dict[str, Any]) -> Any:
    if not all(isinstance(size, int) for size in (layers, units, inputs)):
        raise NotImplementedError("sizes that are not constants")
    return cudnn_shapes(
        *(attrs["rnn_mode"], layers, 1 + (attrs["direction"] == "bidirectional"), inputs, units),
        attrs.get("num_proj", 0),
        cudnn_skips(attrs["input_mode"], inputs, units),
    )


@op("CudnnRNNParamsSize")
def params_size(layers: int, units: int, inputs: int, **attrs: Any) -> Tensor:
    matrices, biases = _shapes(layers, units, inputs, attrs)
    count = sum(map(math.prod, matrices + biases))
    return torch.tensor([count], dtype=attrs["S"], device=DEVICE)


@op("CudnnRNNParamsToCanonical", "CudnnRNNParamsToCanonicalV2")
def to_canonical(layers: int, units: int, inputs: int, params: Tensor, **attrs: Any) -> Any:
    return canonical_parts(params, *_shapes(layers, units, inputs, attrs))


@helper
def canonical_parts(params: Tensor, matrices: Any, biases: Any) -> Any:
    return tuple(x.clone() for x in cudnn_parts(params, matrices, biases))


@op("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def to_params(
    layers: int, units: int, inputs: int, weights: list[Tensor], biases: list[Tensor], **attrs: Any
) -> Tensor:
    return torch.cat([x.flatten() for x in [*weights, *biases]])
