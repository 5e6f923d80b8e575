"""Compares seeded convolutions and two orders of their gradients with the definition in float64.

Run as `python -m tests.helpers.convolution.sweep FIRST_SEED COUNT`, in a process of its own:
oneDNN reads its instruction set once, and its faults include crashes. Each case is printed first.
"""

import math
import random
import sys
from typing import NamedTuple

import torch
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.convolution.reference import convolve, same_pads

SIDES = {1: [50, 128, 1000], 2: [14, 28, 32, 56, 60, 64, 96], 3: [8, 12, 16]}
CHANNELS = [1, 1, 1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 40]
MOST_PRODUCTS = 10_000_000


class Case(NamedTuple):
    """The lists have an item for each spatial dimension."""

    batch: int
    sizes: list
    window: list
    inputs: int  # channels of one group
    outputs: int
    strides: list
    dilations: list
    padding: str | list = "VALID"
    groups: int = 1
    is_transposed: bool = False
    is_channels_first: bool = False

    def pads(self):
        if self.padding == "SAME":
            return same_pads(self.sizes, self.window, self.strides, self.dilations)
        return [[0, 0]] * len(self.sizes) if self.padding == "VALID" else self.padding

    def output_sizes(self):
        axes = zip(self.sizes, self.pads(), self.window, self.strides, self.dilations, strict=True)
        return [(n + sum(pad) - (k - 1) * gap - 1) // step + 1 for n, pad, k, step, gap in axes]

    def shapes(self):
        """Of the input, the filters and the result."""
        image = (self.batch, *self.sizes, self.groups * self.inputs)
        result = (self.batch, *self.output_sizes(), self.groups * self.outputs)
        filters = (*self.window, self.inputs, self.groups * self.outputs)
        return (result, filters, image) if self.is_transposed else (image, filters, result)

    def defined(self, x, filters):
        if not self.is_transposed:
            return convolve(x, filters, self.strides, self.pads(), self.dilations)
        image = x.new_zeros(self.shapes()[2], requires_grad=True)
        out = convolve(image, filters, self.strides, self.pads(), self.dilations)
        return torch.autograd.grad(out, image, x, create_graph=True)[0]

    def ours(self, x, filters, bias=None):
        padding, shape = self.padding, list(self.shapes()[2])
        place = 1 if self.is_channels_first else len(shape) - 1
        shape.insert(place, shape.pop())
        if not isinstance(padding, str):
            padding = [[0, 0], *padding]
            padding.insert(place, [0, 0])
        data_format = "channels_first" if self.is_channels_first else "channels_last"
        x, name = x.movedim(-1, place).contiguous(), f"conv{len(self.sizes)}d"
        options = self.strides, padding, data_format, self.dilations
        if name == "conv2d" and max(self.dilations) == 1 and self.batch != 4:  # the usual form
            options = self.strides, padding, "NCHW" if self.is_channels_first else "NHWC"
        if self.is_transposed:
            out = getattr(tfops, f"{name}_transpose")(x, filters, shape, *options, bias=bias)
        elif name == "conv2d" and self.inputs == 1 and max(self.dilations) == 1:
            filters = filters.view(*self.window, self.groups, self.outputs)
            out = tfops.depthwise_conv2d(x, filters, *options, bias=bias)
        else:
            out = getattr(tfops, name)(x, filters, *options, bias=bias)
        return out.movedim(place, -1)


KNOWN_FAULTS = [
    Case(4, [60, 60], [1, 1], 8, 16, [2, 2], [1, 1], "SAME"),
    Case(32, [32, 32], [1, 1], 4, 8, [2, 2], [1, 1]),
    Case(32, [32, 32], [1, 1], 4, 8, [2, 2], [1, 1], is_transposed=True),
    Case(8, [4096], [1], 3, 8, [2], [1]),
    Case(1, [6, 4], [4, 4], 1, 1, [1, 3], [1, 1]),
    Case(2, [20, 1], [3, 1], 16, 16, [1, 2], [1, 1]),
    Case(1, [67, 4], [1, 1], 32, 48, [3, 1], [1, 1], [[0, 0], [1, 1]]),
    Case(2, [1, 1], [125, 1], 64, 1, [2, 2], [1, 1], [[63, 63], [63, 63]]),
    Case(2, [5, 9, 2], [7, 3, 5], 1, 24, [2, 2, 1], [1, 1, 1], "SAME"),
    Case(1, [5, 4, 5], [7, 4, 5], 17, 24, [2, 2, 3], [1, 1, 1], [[3, 3], [1, 1], [2, 2]]),
    Case(2, [7, 8, 8], [7, 3, 3], 3, 16, [2, 2, 2], [1, 1, 1], "SAME"),
    # These fail in bfloat16 alone.
    Case(1, [32, 32], [3, 3], 17, 1, [1, 1], [12, 1], "SAME"),
    Case(4, [28, 32], [7, 1], 8, 4, [1, 1], [2, 1], groups=2, is_transposed=True),
    Case(4, [3, 12, 12], [5, 4, 1], 32, 7, [1, 1, 1], [1, 1, 1], "SAME"),
]


def drawn(seed):
    draw = random.Random(seed)
    while True:
        dims = draw.choice([1, 2, 2, 2, 2, 3])
        window, strides, dilations = (
            [draw.choice(values)] * dims if draw.random() < 0.5 else draw.choices(values, k=dims)
            for values in ([1, 1, 1, 2, 3, 3, 4, 5, 7], [1, 1, 2, 2, 3, 4], [1] * 9 + [2, 3, 12])
        )
        # A side is that of a real image, or tiny, or just about holds one window.
        sizes = [
            draw.choice(draw.choice([SIDES[dims]] * 4 + [[1, 2, 3], range(extent, extent + 3)]))
            for extent in ((k - 1) * gap + 1 for k, gap in zip(window, dilations, strict=True))
        ]
        pads = [draw.choices([0, 1, 2, 9], k=2) for _ in sizes]
        padding = draw.choice(["SAME"] * 3 + ["VALID"] * 2 + [pads, [pad[:1] * 2 for pad in pads]])
        batch, groups = draw.choice([1, 1, 2, 4, 8]), draw.choice([1] * 6 + [2, 3, 16])
        inputs, outputs = draw.choices(CHANNELS if groups < 16 else [1, 1, 1, 2], k=2)
        forms = draw.random() < 0.3, draw.random() < 0.2
        case = Case(
            batch, sizes, window, inputs, outputs, strides, dilations, padding, groups, *forms
        )
        products = math.prod([batch, *sizes, *window, groups, max(inputs, 4), max(outputs, 4)])
        if min(case.output_sizes()) > 0 and products <= MOST_PRODUCTS and math.prod(window) < 50:
            return case


def derivatives(function, x, filters, upstream, *bias):
    upstream, *args = (t.detach().requires_grad_() for t in (upstream, x, filters, *bias))
    out = function(*args)
    first = torch.autograd.grad(out, args, upstream, create_graph=True)
    return out, *first, *torch.autograd.grad(first, (*args[:2], upstream), args)


def operands(case):
    """Small integers, whose sums are exact in float32."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-1, 2, shape, generator=generator).double() for shape in case.shapes()]


def check(case, dtypes, has_bias):
    def defined(x, filters, bias=0):
        return case.defined(x, filters) + bias

    args = operands(case)
    args += [torch.arange(args[2].shape[-1]).double() % 5] * has_bias
    expected = derivatives(defined, *args)
    for dtype in dtypes:
        found = derivatives(case.ours, *(arg.to(dtype) for arg in args))
        for ours, right in zip(found, expected, strict=True):
            # Torch may round a 16-bit partial sum for each image of the batch.
            error = 0 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
            assert_close(ours.double(), right, rtol=0, atol=error * right.abs().max().item())


def dtypes_of_onednn():
    if not torch.backends.mkldnn.is_available():
        return [torch.float32]
    supported = {
        torch.float32: True,
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return [dtype for dtype in supported if supported[dtype]]


if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    cases = [*KNOWN_FAULTS, *map(drawn, range(first_seed, first_seed + count))]
    for place, case in enumerate(cases):
        print(case, flush=True)
        check(case, dtypes_of_onednn(), has_bias=place % 2 == 1)
