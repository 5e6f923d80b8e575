"""Convolution from its definition, one element of the window at a time."""

import itertools

import torch


def same_pads(sizes, windows, strides, dilations):
    totals = [
        max((-(-size // stride) - 1) * stride + (window - 1) * dilation + 1 - size, 0)
        for size, window, stride, dilation in zip(sizes, windows, strides, dilations, strict=True)
    ]
    return [[total // 2, total - total // 2] for total in totals]


def convolve(x, filters, strides, pads, dilations):
    """`x` has its channels last, and the lists have an item for each spatial dimension."""
    windows, groups = filters.shape[:-2], x.shape[-1] // filters.shape[-2]
    x = torch.nn.functional.pad(x, [0, 0, *itertools.chain(*pads[::-1])])
    out = 0
    for tap in itertools.product(*map(range, windows)):
        axes = zip(x.shape[1:-1], tap, windows, strides, dilations, strict=True)
        picks = [
            slice(place * gap, size - (window - 1 - place) * gap, stride)
            for size, place, window, stride, gap in axes
        ]
        pixels = x[(slice(None), *picks)].unflatten(-1, (groups, -1))
        matrices = filters[tap].unflatten(-1, (groups, -1))
        out = out + torch.einsum("...gi,igo->...go", pixels, matrices).flatten(-2)
    return out
