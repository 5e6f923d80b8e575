# These are Python functions over torch's convolutions, so the tests beside this file cover them.
OPS = []

NOT_OPS = ["conv1d", "conv2d", "conv3d", "depthwise_conv2d"]
