"""Convolutions with TensorFlow's filter layout and padding."""

from torch_tfops.convolution._functions import conv1d, conv2d, conv3d, depthwise_conv2d

__all__ = ["conv1d", "conv2d", "conv3d", "depthwise_conv2d"]
