"""Computes each example's own gradient, as private training does, and checks it against a loop.

The model uses pooling, batch norm and a segment reduction.
"""

import argparse
import time

import torch
from torch import Tensor, nn
from torch.nn import functional

import torch_tfops as tfops

SIDE, CHANNELS, REGIONS, CLASSES = 8, 8, 4, 10

Batch = tuple[Tensor, Tensor, Tensor]


class RegionClassifier(nn.Module):
    """Classifies an image from the mean features of its regions, which differ for each image."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(3, CHANNELS, bias=False)
        self.gamma = nn.Parameter(torch.ones(CHANNELS))
        self.beta = nn.Parameter(torch.zeros(CHANNELS))
        self.classify = nn.Linear(REGIONS * CHANNELS, CLASSES)

    def forward(self, image: Tensor, regions: Tensor) -> Tensor:
        # The statistics are this image's alone, so that no example affects another's gradient.
        features, _, _ = tfops.fused_batch_norm(self.embed(image)[None], self.gamma, self.beta)
        pooled = tfops.max_pool2d(tfops.relu(features), 3, 2, "SAME")[0]
        return self.classify(tfops.unsorted_segment_mean(pooled, regions, REGIONS).flatten())


def make_batch(size: int) -> Batch:
    regions = torch.randint(REGIONS, (size, SIDE // 2, SIDE // 2))
    return torch.randn(size, SIDE, SIDE, 3), regions, torch.randint(CLASSES, (size,))


def vectorized_gradients(model: nn.Module, batch: Batch) -> list[Tensor]:
    def loss(parameters: dict[str, Tensor], example: Batch) -> Tensor:
        image, regions, label = example
        scores = torch.func.functional_call(model, parameters, (image, regions))
        return functional.cross_entropy(scores, label)

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    gradients = tfops.vectorized_map(
        lambda example: torch.func.grad(loss)(parameters, example),
        batch,
        fallback_to_while_loop=False,
    )
    return list(gradients.values())


def looped_gradients(model: nn.Module, batch: Batch) -> list[Tensor]:
    parameters = list(model.parameters())
    rows = [
        torch.autograd.grad(functional.cross_entropy(model(image, regions), label), parameters)
        for image, regions, label in zip(*batch, strict=True)
    ]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=256)
    size = parser.parse_args().batch
    torch.manual_seed(0)
    model, batch = RegionClassifier(), make_batch(size)

    results = []
    for label, compute in ("vectorized_map", vectorized_gradients), ("loop", looped_gradients):
        compute(model, batch)  # the first call loads parts of torch
        start = time.perf_counter()
        results.append(compute(model, batch))
        print(f"{label}: {1e3 * (time.perf_counter() - start):.1f} ms")
    torch.testing.assert_close(*results)
    norms = torch.cat([gradient.flatten(1) for gradient in results[0]], 1).norm(dim=1)
    print(f"the {size} gradients agree; their norms are {norms.min():.2f} to {norms.max():.2f}")


if __name__ == "__main__":
    main()
