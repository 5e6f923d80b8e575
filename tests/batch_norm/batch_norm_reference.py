"""The formulas in plain float64 torch ops, and inputs to give them."""

import torch


def normalized(x, mean, variance, scale, offset, epsilon):
    return (x.double() - mean) / (variance.double() + epsilon).sqrt() * scale + offset


def trained(x, scale, offset, epsilon, mask=None):
    """Channels-last batch norm by the statistics of the rows that `mask` keeps."""
    rows = x.double().flatten(0, -2)
    kept = torch.ones(rows.shape[0], 1) if mask is None else mask.reshape(-1, 1)
    mean = (rows * kept).sum(0) / kept.sum()
    variance = ((rows - mean).square() * kept).sum(0) / kept.sum()
    return normalized(x, mean, variance, scale, offset, epsilon), mean, variance


def parameters(channels, dtype=torch.float32, device="cpu"):
    """A scale, offset, mean and variance."""
    scale, offset, mean, variance = torch.randn(4, channels, dtype=dtype).to(device)
    return scale.clone(), offset.clone(), mean.clone(), variance.abs() + 0.5


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]
