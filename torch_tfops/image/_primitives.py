"""The primitive of every resize. It is its own transpose, with sources and targets swapped."""

from typing import Any

import torch
from torch import Tensor

from torch_tfops._core.primitive import Grads, Needs, Primitive
from torch_tfops._dtensor.rules import Layout
from torch_tfops.image import _portable
from torch_tfops.image._taps import FlatTaps


class Resample(Primitive):
    """Mixes the rows and the columns of real images in float32, by a `FlatTaps` for each."""

    schema = (
        "_resample(Tensor images, Tensor down_sources, Tensor down_targets, Tensor down_weights, "
        "SymInt height, Tensor across_sources, Tensor across_targets, Tensor across_weights, "
        "SymInt width) -> Tensor"
    )
    images_shape: torch.Size
    images_dtype: torch.dtype
    down_sources: Tensor
    down_targets: Tensor
    down_weights: Tensor
    height: int
    across_sources: Tensor
    across_targets: Tensor
    across_weights: Tensor
    width: int

    @staticmethod
    def fake(images: Tensor, *, height: int, width: int) -> Tensor:
        shape = images.shape[0], height, width, images.shape[3]
        return images.new_empty(shape, dtype=torch.float32)

    @staticmethod
    def portable(images: Tensor, *taps: Any) -> Tensor:
        return _portable.resample(images, FlatTaps(*taps[:4]), FlatTaps(*taps[4:]))

    @staticmethod
    def sharding() -> Layout:
        names = "batch", None, None, "channels"
        return Layout([names], [names])

    def vjp(self, needs: Needs, grad: Tensor) -> Grads:
        down, across = map(FlatTaps.transposed, self._taps(), self.images_shape[1:3])
        return (Resample.op(grad, *down, *across).to(self.images_dtype),)

    def jvp(self, d_images: Tensor) -> Tensor:
        down, across = self._taps()
        return Resample.op(d_images, *down, *across)

    @staticmethod
    def vmap(info: Any, dims: Any, images: Tensor, *taps: Any) -> Any:
        members = images.movedim(dims.images, 0)
        return Resample.op(members.flatten(0, 1), *taps).unflatten(0, members.shape[:2]), 0

    def _taps(self) -> tuple[FlatTaps, FlatTaps]:
        return (
            FlatTaps(self.down_sources, self.down_targets, self.down_weights, self.height),
            FlatTaps(self.across_sources, self.across_targets, self.across_weights, self.width),
        )
