"""Convolutions with TensorFlow's filter layout and padding."""

from torch_tfops.convolution._functions import *

__all__ = [
    "arrange_filters",
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "depthwise_conv2d",
]
