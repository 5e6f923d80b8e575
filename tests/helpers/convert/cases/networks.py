"""Activations, convolutions, pooling and normalisation."""

import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, each, gradient_of, ids, normal, raw, unit

# Activations

_ACTIVATIONS = each("Relu Relu6 Elu Selu Softplus Softsign LeakyRelu", "features")
case("activations", _ACTIVATIONS, torch.arange(-4.0, 8))
case(
    "gradients of activations",
    gradient_of(lambda x: [_ACTIVATIONS(x), tf.tanh(x), tf.sigmoid(x)]),
    normal(9),
    gradients=False,
)
case(
    "gradients from results",
    each("EluGrad SeluGrad", "gradients", "outputs"),
    normal(9),
    normal(9),
    gradients=False,
)
case(
    "spelled activations",
    lambda x: [tf.nn.silu(x), tf.nn.gelu(x), tf.nn.gelu(x, True), tf.tanh(x)],
    normal(9),
)
case(
    "biases",
    lambda x, b: [
        tf.nn.bias_add(x, b),
        tf.nn.bias_add(x, b, "NCHW"),
        raw.BiasAddV1(value=x, bias=b),
    ],
    normal(2, 3, 2, 3),
    normal(3),
)
case("gradient of a bias", gradient_of(tf.nn.bias_add), normal(2, 3), normal(3))
case("softmax", each("Softmax LogSoftmax", "logits"), normal(2, 3, 4))
case(
    "losses",
    lambda x, y, n: [
        tf.nn.softmax_cross_entropy_with_logits(y, x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(n, x),
        tf.nn.l2_loss(x),
    ],
    normal(3, 4),
    unit(3, 4),
    ids(4, 3),
)

# Convolutions and pooling

_CONVOLUTIONS = {
    "conv2d": (
        lambda x, f: [
            tf.nn.conv2d(x, f, 2, "SAME"),
            tf.nn.conv2d(x, f, [1, 2], [[0, 0], [1, 2], [0, 1], [0, 0]]),
        ],
        normal(2, 6, 5, 3),
        normal(3, 2, 3, 4),
    ),
    "depthwise": (
        lambda x, f: tf.nn.depthwise_conv2d(x, f, [1, 2, 2, 1], "SAME"),
        normal(2, 6, 5, 3),
        normal(3, 3, 3, 2),
    ),
    "conv3d": (
        lambda x, f: tf.nn.conv3d(x, f, [1, 2, 1, 2, 1], "SAME"),
        normal(1, 4, 3, 4, 2),
        normal(2, 2, 3, 2, 3),
    ),
}
for _name, (_function, *_inputs) in _CONVOLUTIONS.items():
    case(_name, _function, *_inputs)
    case(f"gradient of {_name}", gradient_of(_function), *_inputs)
case(
    "dilated",
    lambda x, f: [
        tf.nn.atrous_conv2d(x, f, 2, "SAME"),
        tf.nn.conv2d(x, f, 1, "VALID", dilations=2),
    ],
    normal(1, 6, 7, 2),
    normal(3, 3, 2, 2),
    gradients=False,
    is_free=False,
)
case(
    "transposed",
    lambda x, f: tf.nn.conv2d_transpose(x, f, [tf.shape(x)[0], 6, 8, 2], 2),
    normal(2, 3, 4, 3),
    normal(3, 3, 2, 3),
)
for _name, _input in ("2d", normal(2, 5, 6, 3)), ("3d", normal(1, 4, 5, 4, 2)):

    def _pools(x):
        return [tf.nn.max_pool(x, 3, 2, "SAME"), tf.nn.avg_pool(x, 2, 1, "SAME")]

    case(f"pools {_name}", _pools, _input)
    case(f"gradient of pools {_name}", gradient_of(_pools), _input)
    case(
        f"second gradient of pools {_name}",
        gradient_of(gradient_of(_pools)),
        _input,
        gradients=False,
    )
case(
    "other pools",
    lambda x: [
        raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 1, 2, 1], padding="VALID"),
        tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"),
        tf.nn.max_pool2d(x, 3, 1, [[0, 0], [1, 0], [1, 1], [0, 0]]),
    ],
    normal(2, 5, 6, 3),
)

# Normalisation

_BATCH_NORM = normal(2, 3, 3, 4) * 2 + 5, unit(4), normal(4), normal(4) + 5, unit(4) * 4
for _is_training in True, False:

    def _fused(x, scale, offset, mean, variance, is_training=_is_training):
        call = each(
            "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
            "x",
            "scale",
            "offset",
            "mean",
            "variance",
            is_training=is_training,
            exponential_avg_factor=0.25,
        )
        return [
            outputs[:3]
            for outputs in call(
                x, scale, offset, tf.stop_gradient(mean), tf.stop_gradient(variance)
            )
        ]

    def _only_y(x, scale, offset, fused=_fused):
        return [
            outputs[0] for outputs in fused(x, scale, offset, *map(tf.constant, _BATCH_NORM[3:]))
        ]

    case(f"fused batch norm, training={_is_training}", _fused, *_BATCH_NORM, gradients=False)
    case(f"its result, training={_is_training}", _only_y, *_BATCH_NORM[:3])
    case(
        f"its gradient, training={_is_training}",
        gradient_of(_only_y),
        *_BATCH_NORM[:3],
        gradients=False,
    )
case(
    "spelled batch norm",
    lambda x, scale, offset, mean, variance: [
        tf.nn.batch_normalization(x, mean, variance, a, b, 1e-3)
        for a in (offset, None)
        for b in (scale, None)
    ],
    *_BATCH_NORM,
)
case(
    "spelled moments",
    lambda x, scale, offset: (
        [
            tf.nn.batch_normalization(
                x, *tf.nn.moments(x, axes, keepdims=keep), offset, scale, 1e-3
            )
            for axes, keep in [([0, 1, 2], False), ([3], True), ([1, 2], True)]
        ]
        + [tf.nn.moments(x, [0])]
    ),
    *_BATCH_NORM[:3],
)
case(
    "local response",
    lambda x: tf.nn.local_response_normalization(x, 1, 2, 0.5, 0.75),
    normal(1, 2, 2, 5),
)
case(
    "other gradient ops",
    gradient_of(
        lambda x: [
            tf.nn.local_response_normalization(x, 1, 2, 0.5, 0.75),
            raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 1, 2, 1], padding="SAME"),
            tf.nn.max_pool_with_argmax(x, 2, 1, "SAME")[0],
            tf.nn.max_pool_with_argmax(x, 3, 2, "VALID", include_batch_in_index=True)[0],
            tf.pad(x, [[0, 0], [2, 1], [0, 3], [1, 0]], "SYMMETRIC"),
        ]
    ),
    normal(2, 4, 5, 3),
    gradients=False,
)
