"""A model converted from TensorFlow. Each comment names the node that a line came from.

    model = Model()
    model.load_state_dict(torch.load("state_dict.pt"))
"""

from __future__ import annotations

from collections.abc import Callable
from torch import Tensor
import torch
from torch.nn import functional
import torch_tfops as tfops
from typing import Any


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # `.to()` moves this empty tensor, and forward takes its device and float dtype.
        self.anchor = torch.nn.Buffer(torch.zeros(0, dtype=torch.float32), persistent=False)
        self.net = torch.nn.Module()
        self.net.conv = torch.nn.Module()
        self.net.conv.kernel = torch.nn.Parameter(torch.zeros([2, 2, 3], dtype=torch.float32))
        self.net.conv.bias = torch.nn.Parameter(torch.zeros([3], dtype=torch.float32))
        self.net.norm = torch.nn.Module()
        self.net.norm.moving_mean = torch.nn.Buffer(torch.zeros([3], dtype=torch.float32))
        self.net.norm.moving_variance = torch.nn.Buffer(torch.zeros([3], dtype=torch.float32))
        self.net.norm.beta = torch.nn.Parameter(torch.zeros([3], dtype=torch.float32))
        self.net.norm.gamma = torch.nn.Parameter(torch.zeros([3], dtype=torch.float32))
        self.net.gru = torch.nn.Module()
        self.net.gru.gru_cell = torch.nn.Module()
        self.net.gru.gru_cell.bias = torch.nn.Parameter(torch.zeros([2, 6], dtype=torch.float32))
        self.net.gru.gru_cell.kernel = torch.nn.Parameter(torch.zeros([3, 6], dtype=torch.float32))
        self.net.gru.gru_cell.recurrent_kernel = torch.nn.Parameter(torch.zeros([2, 6], dtype=torch.float32))
        self.net.out = torch.nn.Module()
        self.net.out.kernel = torch.nn.Parameter(torch.zeros([2, 2], dtype=torch.float32))
        self.net.out.bias = torch.nn.Parameter(torch.zeros([2], dtype=torch.float32))

    def forward(self, x):
        device = self.anchor.device
        dtype = self.anchor.dtype
        x0 = as_input('x', x, [None, None, 2], dtype, device)
        x0 = x0.unsqueeze(-3)  # net/conv/convolution/ExpandDims
        x1 = self.net.conv.kernel.unsqueeze(0)  # net/conv/convolution/ExpandDims_1
        x0 = tfops.conv2d(x0, x1, strides=1, padding='SAME')  # net/conv/convolution
        x0 = x0.squeeze([-3])  # net/conv/convolution/Squeeze
        x0 = x0 + self.net.conv.bias  # net/conv/BiasAdd
        x0 = tfops.batch_norm_with_global_normalization(x0, self.net.norm.moving_mean, self.net.norm.moving_variance, self.net.norm.beta, self.net.norm.gamma, 0.001, True)  # net/norm/batchnorm/add_1
        x0 = x0.unsqueeze(1)  # net/pool/MaxPool1d/ExpandDims
        x0 = tfops.max_pool(x0, [1, 1, 2, 1], strides=[1, 1, 2, 1], padding='VALID')  # net/pool/MaxPool1d
        x0 = x0.squeeze([1])  # net/pool/MaxPool1d/Squeeze
        x1 = x0.size(0)  # net/gru/Shape
        x1 = torch.full([x1, 2], 0.0, dtype=dtype, device=device)  # net/gru/zeros
        x0 = x0.permute([1, 0, 2])  # net/gru/transpose
        x2 = x0.size(0)  # net/gru/Shape_1
        x3, x4 = self.net.gru.gru_cell.bias.split([1, 1], 0)  # net/gru/while/gru_cell/split
        x3 = x3.squeeze([0])  # net/gru/while/gru_cell/Squeeze
        x4 = x4.squeeze([0])  # net/gru/while/gru_cell/Squeeze_1
        x2 = max(x2, 0)  # net/gru/while/Maximum
        x0 = functional.linear(x0, self.net.gru.gru_cell.kernel.T, x3)  # net/gru/while/_Product

        def step(x3, x5):
            x5, x6, x7 = x5.split([2, 2, 2], -1)  # net/gru/while/gru_cell/split_1
            x8 = functional.linear(x3, self.net.gru.gru_cell.recurrent_kernel.T, x4)  # net/gru/while/gru_cell/add
            x9 = x8[:, :2]  # net/gru/while/gru_cell/strided_slice
            x10 = x8[:, 2:4]  # net/gru/while/gru_cell/strided_slice_1
            x8 = x8[:, 4:]  # net/gru/while/gru_cell/strided_slice_2
            x5 = x5 + x9  # net/gru/while/gru_cell/add_1
            x5 = torch.sigmoid(x5)  # net/gru/while/gru_cell/Sigmoid
            x6 = x6 + x10  # net/gru/while/gru_cell/add_2
            x6 = torch.sigmoid(x6)  # net/gru/while/gru_cell/Sigmoid_1
            x6 = x6 * x8  # net/gru/while/gru_cell/mul
            x6 = x7 + x6  # net/gru/while/gru_cell/add_3
            x6 = torch.tanh(x6)  # net/gru/while/gru_cell/Tanh
            x3 = x5 * x3  # net/gru/while/gru_cell/mul_1
            x5 = 1.0 - x5  # net/gru/while/gru_cell/sub
            x5 = x5 * x6  # net/gru/while/gru_cell/mul_2
            x3 = x3 + x5  # net/gru/while/gru_cell/add_4
            return (x3, x3)

        _, x0 = scan(step, x2, (x1,), (x0,))  # net/gru/while
        x0 = last_row(x0)  # net/gru/while/_LastRow
        x0 = x0[-1]  # net/gru/strided_slice_5
        x0 = functional.linear(x0, self.net.out.kernel.T, self.net.out.bias)  # net/out/BiasAdd
        return x0


def as_input(name: str, value: Any, shape: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """Takes arrays and lists too. None in `shape` is a free size."""
    is_float = dtype.is_floating_point or dtype.is_complex
    if not isinstance(value, Tensor):
        value = value.copy() if hasattr(value, "strides") else value  # which may be negative
        value = torch.as_tensor(value, dtype=dtype if is_float else None, device=device)
    if shape is not None and (
        value.ndim != len(shape)
        or any(size is not None and value.shape[dim] != size for dim, size in enumerate(shape))
    ):
        raise ValueError(f"{name} must have shape {shape}, got {list(value.shape)}")
    if (value.is_floating_point() and not is_float) or (
        value.is_complex() and not dtype.is_complex
    ):
        raise TypeError(f"{name} must have dtype {dtype}, got {value.dtype}")
    cast = value.to(dtype)
    if not is_float and cast is not value:
        check(cast.to(value.dtype) == value, f"{name} has a value that does not fit in {dtype}")
    return cast


def check(condition: Any, message: str) -> None:
    """A traced graph checks only sizes."""
    if isinstance(condition, Tensor):
        if torch.compiler.is_compiling() or condition.is_meta:
            return
        condition = torch.func.debug_unwrap(condition).all()
    if not condition:
        raise ValueError(message)


def scan(
    step: Callable[..., Any], steps: int, state: Any, sequences: Any, no_rows: Any = None
) -> Any:
    """Repeats `state, row = step(*state, *slices)`. Returns the last state, then all rows."""
    count = len(state)
    if steps == 0 and no_rows is not None:
        return *state, *no_rows
    if steps == 0:  # one step on zeros shows the shapes
        rows = step(*state, *[x.new_zeros(x.shape[1:]) for x in sequences])[count:]
        return *state, *[row.new_zeros((0, *row.shape)) for row in rows]
    sequences = [x.narrow(0, 0, steps) for x in sequences]
    if torch.compiler.is_compiling():
        return compiled_scan(step, steps, state, sequences)
    slices, emitted = [x.unbind() for x in sequences], []
    for index in range(steps):
        results = step(*state, *[x[index] for x in slices])
        state = results[:count]
        emitted.append(results[count:])
    return *state, *[torch.stack(rows) for rows in zip(*emitted, strict=True)]


def compiled_scan(step: Callable[..., Any], steps: int, state: Any, sequences: Any) -> Any:
    """`tfops.scan` stacks its state, so the rows join that. The compiler drops the trial step."""
    count = len(state)
    trial = step(*state, *[x[0] for x in sequences])
    first = (*state, *[torch.zeros_like(row) for row in trial[count:]])
    elements = (torch.arange(steps, device=trial[0].device), *sequences)
    stacked = tfops.scan(lambda old, slices: step(*old[:count], *slices[1:]), elements, first)
    return *[x[-1] for x in stacked[:count]], *stacked[count:]


def last_row(rows: Tensor) -> Tensor:
    return rows[-1:] if rows.shape[0] else rows.new_zeros((1, *rows.shape[1:]))
