"""``python -m torch_tfops check``: compares every kernel with its portable form in float64."""
