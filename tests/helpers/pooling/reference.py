"""Pooling in NumPy, straight from its definition, and cases that reach each path of the kernels."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch

import torch_tfops as tfops
from tests.helpers.op_info import INTEGERS


class Case(NamedTuple):
    shape: tuple[int, ...]  # channels last
    ksize: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...] = "SAME"  # pairs for the spatial dimensions
    dilations: tuple[int, ...] | None = None

    def __str__(self):
        return " ".join(str(field).replace(" ", "") for field in self if field)

    def call(self, kind, input, channels_first=False, **options):
        """Takes and returns channels last, whichever way the op sees them."""
        padding, data_format = self.padding, "channels_last"
        if not isinstance(padding, str):
            padding = [(0, 0), (0, 0), *padding] if channels_first else [(0, 0), *padding, (0, 0)]
        if channels_first:
            input, data_format = input.movedim(-1, 1).contiguous(), "channels_first"
        if self.dilations:
            arguments = self.ksize, kind, self.strides, padding, data_format, self.dilations
            out = tfops.pool(input, *arguments, **options)
        else:
            function = getattr(tfops, f"{kind}_pool")
            out = function(input, self.ksize, self.strides, padding, data_format, **options)
        return out.movedim(1, -1) if channels_first else out

    def windows(self):
        """For each spatial dimension, a slice of the input for each output."""
        found = []
        for dim, size in enumerate(self.shape[1:-1]):
            window, stride = self.ksize[dim], self.strides[dim]
            dilation = self.dilations[dim] if self.dilations else 1
            extent = (window - 1) * dilation + 1
            if self.padding == "SAME":
                total = max((-(-size // stride) - 1) * stride + extent - size, 0)
                before, after = total // 2, total - total // 2
            else:
                before, after = (0, 0) if self.padding == "VALID" else self.padding[dim]
            starts = range(-before, size + after - extent + 1, stride)
            found.append([slice(max(at, 0), min(at + extent, size), dilation) for at in starts])
        return found

    def output_shape(self):
        return self.shape[0], *map(len, self.windows()), self.shape[-1]


def make_data(shape, dtype, special=False):
    """Few values, so that many tie. `special` adds NaNs and infinities."""
    if dtype in INTEGERS:
        return torch.randint(-(2**63), 2**63 - 1, (7,))[torch.randint(7, shape)].to(dtype)
    data = torch.randint(-5, 4, shape).double()
    if special:
        pool = torch.tensor([math.nan, math.nan, -math.inf, -math.inf, math.inf]).double()
        share = torch.rand(shape[-1]) ** 2 * 1.3  # some channels have nothing else
        data = torch.where(torch.rand(shape) < share, pool[torch.randint(5, shape)], data)
    return data.to(dtype)


def passes(case, kind, input, tangent=None, grad=None, propagate_nans=False):
    """The result, and for floats also its tangent and the input's gradient."""
    is_float = input.is_floating_point()
    x, out = (input.double() if is_float else input).numpy(), []
    if is_float:
        t, g = tangent.double().numpy(), grad.double().numpy()
        out_tangent, in_grad = np.zeros(g.shape), np.zeros(x.shape)
    for parts in itertools.product(*map(enumerate, case.windows())):
        place, window = ((slice(None), *part) for part in zip(*parts, strict=True))
        values = x[window].reshape(len(x), -1, x.shape[-1])
        if not is_float:
            out.append(values.max(1))
            continue
        if kind == "avg":
            out.append(values.mean(1))
            weights = np.full(values.shape, 1 / values.shape[1])
        else:
            is_nan = np.isnan(values)
            out.append((values if propagate_nans else np.where(is_nan, -np.inf, values)).max(1))
            ties = (values == out[-1][:, None]) | (is_nan & propagate_nans)
            weights = ties & (ties.cumsum(1) == 1)
        out_tangent[place] = (weights * t[window].reshape(values.shape)).sum(1)
        in_grad[window] += (weights * g[place][:, None]).reshape(x[window].shape)
    results = [np.stack(out, 1).reshape(case.output_shape())]
    results += [out_tangent, in_grad] if is_float else []
    return [torch.from_numpy(result).to(input.dtype) for result in results]


def random_case(random):
    rank = random.choice([1, 2, 2, 3])
    sizes = [random.randint(1, (40, 12, 5)[rank - 1]) for _ in range(rank)]
    channels = random.choice([1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 42, 64, 70])
    shape = (random.randint(1, 3), *sizes, channels)
    ksize = tuple(random.choice([1, 2, 2, 3, 3, 4, 5, 7, 20]) for _ in sizes)
    strides = tuple(random.choice([1, 1, 2, 2, 3, 4, 9]) for _ in sizes)
    kind = random.choice(["SAME", "VALID", "explicit", "dilated"])
    if kind == "SAME":
        return Case(shape, ksize, strides)
    ksize = tuple(map(min, ksize, sizes))
    if kind == "VALID":
        return Case(shape, ksize, strides, kind)
    if kind == "explicit":
        pairs = tuple((random.randrange(k), random.randrange(k)) for k in ksize)
        return Case(shape, ksize, strides, pairs)
    limits = [(size - 1) // max(k - 1, 1) for size, k in zip(sizes, ksize, strict=True)]
    dilations = tuple(random.randint(1, max(limit, 1)) for limit in limits)
    return Case(shape, ksize, (1,) * rank, "VALID", dilations)


# Small cases of each kind, for checks that run in every dtype.
TYPICAL = [
    Case((2, 7, 9, 24), (3, 3), (2, 2)),
    Case((2, 5, 11, 3), (2, 2), (2, 2)),
    Case((1, 6, 5, 20), (5, 4), (1, 3), ((4, 1), (0, 3))),
    Case((2, 4, 5, 3, 2), (3, 4, 2), (2, 1, 1)),
    Case((3, 37, 1), (3,), (1,), "VALID", (4,)),
    Case((1, 18, 17, 8), (16, 16), (7, 9)),
    Case((3, 2, 3, 4, 2), (2, 3, 4), (1, 1, 1), "VALID"),
]

# Rows of several tiles, planes of several bands, and enough work for several threads.
LARGE = [
    Case((2, 40, 45, 200), (3, 3), (2, 2)),
    Case((1, 30, 41, 515), (3, 3), (1, 1)),
    Case((1, 5, 1501, 3), (2, 3), (1, 2)),
    Case((70, 4501, 1), (5,), (3,)),
    Case((1, 3, 700, 7), (2, 2), (1, 5), "VALID"),
    Case((1, 700, 700), (4,), (2,), ((3, 3),)),
    Case((3, 900, 128), (2,), (2,), "VALID"),
    Case((1, 3, 400, 33), (2, 3), (1, 1), "VALID", (2, 70)),
    Case((1, 26, 13, 14, 70), (3, 3, 3), (2, 2, 2)),
    Case((300, 14, 14, 5), (3, 3), (2, 2)),
    Case((2, 30_000, 2), (9_001,), (2_500,)),
    Case((1, 2, 700, 5), (2, 1_500), (2, 1)),
    Case((2, 20, 19, 300), (17, 16), (9, 9)),
    Case((2, 90, 70), (70,), (3,)),
    Case((900, 7, 7, 9), (7, 7), (1, 1), "VALID"),
    Case((2, 5_000, 1), (10,), (4_000,), "VALID"),
    Case((1, 9, 3), (2_000,), (3,), ((1_999, 1_999),)),
]
