"""The formulas in plain float64 torch ops, and inputs to give them."""

import math

import torch


def normalized(x, mean, variance, scale, offset, epsilon):
    return (x.double() - mean) / (variance.double() + epsilon).sqrt() * scale + offset


def trained(x, scale, offset, epsilon, mask=None):
    """Channels-last batch norm by the statistics of the rows that `mask` keeps."""
    rows = x.double().flatten(0, -2)
    kept = rows.new_ones(rows.shape[0], 1) if mask is None else mask.reshape(-1, 1)
    mean = (rows * kept).sum(0) / kept.sum()
    variance = ((rows - mean).square() * kept).sum(0) / kept.sum()
    return normalized(x, mean, variance, scale, offset, epsilon), mean, variance


def parameters(channels, dtype=torch.float32, device="cpu"):
    """A scale, offset, mean and variance."""
    scale, offset, mean, variance = torch.randn(4, channels, dtype=dtype).to(device)
    return scale.clone(), offset.clone(), mean.clone(), variance.abs() + 0.5


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def huge_values(layout, dtype):
    """An array of [groups, outer, channels, inner] whose sums overflow, and its exact moments."""
    groups, outer, channels, inner = layout
    x = torch.zeros(layout, dtype=dtype)
    mean, variance = torch.zeros(
        2, groups, channels, dtype=torch.promote_types(dtype, torch.float32)
    )
    exponent = math.frexp(torch.finfo(dtype).max)[1]
    top, root = 1.5 * 2.0 ** (exponent - 1), 2.0 ** (exponent // 2)
    x[:, ::2, 0], x[:, 1::2, 0], variance[:, 0] = top, -top, math.inf
    x[:, :, 1], mean[:, 1] = top, top
    x[:, outer // 2 :, 2], mean[:, 2], variance[:, 2] = -top, -top / 2, math.inf
    # Only the square overflows.
    share = 1 / (outer * inner)
    x[:, -1, 3, -1], mean[:, 3], variance[:, 3] = (
        root,
        root * share,
        share * (1 - share) * root * root,
    )
    return x, (mean, variance)
