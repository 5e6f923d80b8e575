"""Arguments of the resampling primitive whose sums are exact, and its result by two products."""

import torch

import torch_tfops  # noqa: F401

RESAMPLE = torch.ops.tfops._resample.default
# The old height and width, then the new. They take both orders of the passes.
SIZES = [(5, 7, 11, 3), (9, 4, 2, 13), (1, 1, 3, 3), (6, 40, 6, 2)]
CHANNELS = [1, 3, 4, 11, 16, 35]


def random_taps(inputs, outputs):
    """An output has from no taps to five."""
    targets = torch.arange(outputs).repeat_interleave(torch.randint(6, [outputs]))
    weights = torch.randint(-2, 3, targets.shape) / 2
    return torch.randint(inputs, targets.shape), targets, weights, outputs


def arguments(sizes, channels, dtype=torch.float32, batch=2):
    images = torch.randint(256, (batch, *sizes[:2], channels)).to(dtype)
    return images, *random_taps(*sizes[::2]), *random_taps(*sizes[1::2])


def by_products(images, *taps):
    def matrix(inputs, sources, targets, weights, outputs):
        return torch.zeros(outputs, inputs).index_put_((targets, sources), weights, True)

    down, across = matrix(images.shape[1], *taps[:4]), matrix(images.shape[2], *taps[4:])
    return torch.einsum("yh,xw,bhwc->byxc", down, across, images.float())
