"""How an index is matched with its data."""

from torch import Tensor

from torch_tfops.scatter._fx import fx_leaf
from torch_tfops.segment._internal import aligned

__all__ = ["broadcast"]


@fx_leaf
def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands `src` to the shape of `other`: along `dim` if it is 1-D, and else from the front.

    Example:
        >>> tfops.scatter.utils.broadcast(torch.tensor([0, 1]), torch.ones(2, 3), 0)
        tensor([[0, 0, 0],
                [1, 1, 1]])
    """
    if src.dim() == 1 and (dim < -other.dim() or dim >= other.dim()):
        raise IndexError(
            f"broadcast: dim must be a dimension of other, of shape {list(other.shape)}, got {dim}"
        )
    return aligned(src, other.dim(), dim).expand_as(other)
