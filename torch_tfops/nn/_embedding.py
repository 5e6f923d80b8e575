"""Torch's `EmbeddingBag` on our kernels."""

import torch
from torch import Tensor

from torch_tfops._core import native
from torch_tfops._torch.autograd import is_ordinary
from torch_tfops._torch.sparse import keep_gradient_coalesced
from torch_tfops.embedding import embedding_bag

__all__ = ["EmbeddingBag"]

torch.fx.wrap("embedding_bag")  # one node of a symbolic trace, as torch's layer is


class EmbeddingBag(torch.nn.EmbeddingBag):
    """Replaces `torch.nn.EmbeddingBag`, with its arguments, methods and state dict.

    `embedding_bag` has the edge behaviour. With `sparse=True`, the gradient has one row for each
    distinct index, so an optimiser has less to add and nothing to sort.

    Example:
        >>> table = torch.tensor([[1.0], [10.0], [100.0]])
        >>> layer = tfops.nn.EmbeddingBag.from_pretrained(table, mode="sum")
        >>> layer(torch.tensor([0, 1, 2]), torch.tensor([0, 2]))
        tensor([[ 11.],
                [100.]])
    """

    __module__ = "torch_tfops.nn"  # which pickles name

    def reset_parameters(self) -> None:
        """Draws the table anew, as torch does."""
        # With small pages, finding a row's page costs a lookup and the optimiser more than the row.
        if native.DEVICES and is_ordinary(self.weight) and self.weight.is_cpu:
            native.prefer_huge_pages(self.weight)
        super().reset_parameters()

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weight = self.weight
        if self.sparse and is_ordinary(weight) and weight.requires_grad:
            keep_gradient_coalesced(weight)
        return embedding_bag(
            input,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )
