import functools
from dataclasses import dataclass

import torch

from tests.helpers.op_info import FLOATS, OpInfo, random_tensor

EPSILON = 0.01


def _variance(shape, dtype, device):
    return (torch.rand(shape, dtype=torch.float64) + 0.5).to(dtype).to(device)


def _another_variance(like):
    return _variance(like.shape, like.dtype, like.device)


def _global_samples(dtype, device, size=0):
    for shape, scales in ((2 + size, 1, 2, 2 + size), True), ((3, 2), False):
        x, mean, beta, gamma = (random_tensor(s, dtype, device) for s in [shape, *[shape[-1:]] * 3])
        yield x, mean, _variance(shape[-1:], dtype, device), beta, gamma, EPSILON, scales


def _global_grad_samples(dtype, device, size=0):
    for x, mean, variance, _, gamma, *options in _global_samples(dtype, device, size):
        yield x, mean, variance, gamma, torch.randn_like(x), *options


def _broadcast_samples(dtype, device, size=0):
    def sample(shape, statistics, offset, scale):
        x, mean, offset, scale = (
            None if s is None else random_tensor(s, dtype, device)
            for s in (shape, statistics, offset, scale)
        )
        return x, mean, _variance(statistics, dtype, device), offset, scale, EPSILON

    yield sample((3 + size, 2 + size), *[(2 + size,)] * 3)
    yield sample((2, 3), (2, 1), (3,), None)  # as in layer norm
    yield sample((2, 1), (2, 1, 1), None, (2,))  # x is broadcast too


def _moments_samples(dtype, device, size=0):
    yield random_tensor((3 + size, 2 + size, 2), dtype, device), [0, -1]
    yield random_tensor((2, 3, 2), dtype, device), [1], None, True
    yield random_tensor((5,), dtype, device), [0]


def _fused_samples(shapes, axis, dtype, device, size=0):
    for shape in shapes:
        shape = [length + size * (length > 1) for length in shape]
        wide = torch.promote_types(dtype, torch.float32)
        scale, offset = (random_tensor((shape[axis],), wide, device) for _ in range(2))
        yield random_tensor(shape, dtype, device), scale, offset


@dataclass(frozen=True)
class FusedInfo(OpInfo):
    """Shows the generic tests y as a function of x, scale and offset.

    They would differentiate the statistics too, which are constants. test_batch_norm_tensorflow.py
    and test_batch_norm_transforms.py check those.
    """

    options: tuple = ()

    def _taking_samples(self, function):
        return functools.partial(_y_alone, function, dict(self.options))


def _y_alone(function, options, x, scale, offset):
    if options.get("is_training", True):
        return function(x, scale, offset, **options)[0]
    like = scale if isinstance(scale, torch.Tensor) else offset  # one may be a list or an array
    mean = torch.arange(like.shape[0], dtype=like.dtype, device=like.device) / 2
    return function(x, scale, offset, mean, mean + 0.5, **options)[0]


def _fused(case, shapes, representative=False, **options):
    def in_tensorflow(x, scale, offset):
        import tensorflow as tf

        axis = 1 if options.get("data_format") == "NCHW" else -1
        mean = tf.range(scale.shape[0], dtype=scale.dtype) / 2
        y, _, _ = tf.compat.v1.nn.fused_batch_norm(
            tf.experimental.numpy.moveaxis(x, axis, -1),
            *(scale, offset, mean, mean + 0.5),
            data_format="NHWC" if x.ndim == 4 else "NDHWC",
            is_training=options.get("is_training", True),
        )
        return tf.experimental.numpy.moveaxis(y, -1, axis)

    samples = functools.partial(_fused_samples, shapes, 1 if "data_format" in options else -1)
    return FusedInfo(
        *("fused_batch_norm", FLOATS, samples, in_tensorflow, (torch.float64,), case),
        options=tuple(options.items()),
        representative=representative,
    )


def _global_grad_in_tensorflow(x, mean, variance, gamma, backprop, *options):
    import tensorflow as tf

    sources = [x, mean, variance, tf.zeros_like(mean), gamma]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = tf.nn.batch_norm_with_global_normalization(*sources, *options)
    return tape.gradient(y, sources, backprop, tf.UnconnectedGradients.ZERO)


_GLOBAL = "batch_norm_with_global_normalization"

OPS = [
    OpInfo(_GLOBAL, FLOATS, _global_samples, f"nn.{_GLOBAL}", vary={2: _another_variance}),
    OpInfo(
        f"{_GLOBAL}_grad",
        FLOATS,
        _global_grad_samples,
        _global_grad_in_tensorflow,
        vary={2: _another_variance},
    ),
    OpInfo(
        "batch_normalization",
        FLOATS,
        _broadcast_samples,
        "nn.batch_normalization",
        vary={2: _another_variance},
    ),
    OpInfo("moments", FLOATS, _moments_samples, "nn.moments", representative=True),
    _fused("training", [(2, 1, 2, 2), (1, 3, 1, 1, 2)], representative=True),
    _fused("inference", [(2, 2, 1, 2)], data_format="NCHW", is_training=False),
]

NOT_OPS = []
