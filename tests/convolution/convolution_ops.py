# These are Python functions over torch's convolutions, so the tests beside this file cover them.
OPS = []

NOT_OPS = [
    "conv1d",
    "conv1d_transpose",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "depthwise_conv2d",
]
