"""Pooling layers, with the arguments of Keras's."""

from torch import Tensor, nn

from torch_tfops import pooling
from torch_tfops._core.arguments import Sizes
from torch_tfops._core.windows import Padding

__all__ = ["AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d"]


class _Pool(nn.Module):
    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Padding = "VALID",
        data_format: str | None = None,
    ) -> None:
        super().__init__()
        self.pool_size = pool_size
        self.strides = pool_size if strides is None else strides
        self.padding = padding
        self.data_format = data_format

    def extra_repr(self) -> str:
        names = "pool_size", "strides", "padding", "data_format"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _window(self) -> tuple[Sizes, Sizes, Padding, str | None]:
        return self.pool_size, self.strides, self.padding, self.data_format


class _MaxPool(_Pool):
    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Padding = "VALID",
        data_format: str | None = None,
        *,
        propagate_nans: bool = False,
    ) -> None:
        super().__init__(pool_size, strides, padding, data_format)
        self.propagate_nans = propagate_nans

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, propagate_nans={self.propagate_nans!r}"


class MaxPool1d(_MaxPool):
    """Calls `max_pool1d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.MaxPool1d(2, padding="same", data_format="NCW")(torch.tensor([[[-5, -3, -8]]]))
        tensor([[[-3, -8]]])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.max_pool1d(input, *self._window(), propagate_nans=self.propagate_nans)


class MaxPool2d(_MaxPool):
    """Calls `max_pool2d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.MaxPool2d(3, 2, "same", "NCHW")(torch.zeros(8, 64, 112, 112)).shape
        torch.Size([8, 64, 56, 56])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.max_pool2d(input, *self._window(), propagate_nans=self.propagate_nans)


class MaxPool3d(_MaxPool):
    """Calls `max_pool3d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.MaxPool3d((1, 2, 2))(torch.zeros(8, 4, 6, 6, 3)).shape
        torch.Size([8, 4, 3, 3, 3])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.max_pool3d(input, *self._window(), propagate_nans=self.propagate_nans)


class AvgPool1d(_Pool):
    """Calls `avg_pool1d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.AvgPool1d(2, padding="same", data_format="NCW")(torch.tensor([[[1.0, 3, 8]]]))
        tensor([[[2., 8.]]])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool1d(input, *self._window())


class AvgPool2d(_Pool):
    """Calls `avg_pool2d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.AvgPool2d(3, 1, "same")(torch.zeros(8, 35, 35, 256)).shape
        torch.Size([8, 35, 35, 256])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool2d(input, *self._window())


class AvgPool3d(_Pool):
    """Calls `avg_pool3d`. Strides default to `pool_size`, and channels come last by default.

    Example:
        >>> tfops.nn.AvgPool3d()(torch.zeros(8, 4, 6, 6, 3)).shape
        torch.Size([8, 2, 3, 3, 3])
    """

    def forward(self, input: Tensor) -> Tensor:
        return pooling.avg_pool3d(input, *self._window())
