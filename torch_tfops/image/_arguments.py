"""Checks the images that this family's functions take."""

import torch
from torch import Tensor

from torch_tfops._core import dtypes
from torch_tfops._core.arguments import TensorLike, as_tensor
from torch_tfops._core.checks import check_tensor
from torch_tfops._torch.torchscript import refuse_tracing


def as_images(
    op: str,
    name: str,
    value: TensorLike,
    allowed: frozenset[torch.dtype] = dtypes.NUMBERS,
    ranks: tuple[int, ...] = (4,),
) -> Tensor:
    """Masks pass wherever every number does, since such an op only moves elements."""
    refuse_tracing(op)
    images = as_tensor(op, name, value)
    is_mask = images.dtype == torch.bool and allowed == dtypes.NUMBERS
    check_tensor(op, name, images, frozenset({torch.bool}) if is_mask else allowed)
    if images.ndim not in ranks:
        raise ValueError(
            f"{op}: {name} must have {' or '.join(map(str, ranks))} dimensions, "
            f"got shape {list(images.shape)}"
        )
    return images
