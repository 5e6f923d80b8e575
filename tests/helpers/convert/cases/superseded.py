"""The ops of old or optimised graphs, quantisation, dilation and the rarer kinds of suppression."""

import itertools

import tensorflow as tf

from tests.helpers.convert.cases.tools import case, ids, normal, raw, unit

_PADS = [[0, 0], [1, 2], [2, 0], [0, 0]]
case(
    "superseded layouts",
    lambda x: [
        raw.Reverse(tensor=x, dims=[False, True, False, True]),
        raw.SpaceToBatch(input=x, paddings=[[1, 0], [1, 1]], block_size=2),
        raw.BatchToSpace(input=x, crops=[[1, 0], [1, 2]], block_size=2),
        raw.SparseMatMul(a=x[0, 0], b=x[1, 1], transpose_a=True),
        raw.SparseMatMul(a=x[0, 0], b=x[1, 1], transpose_b=True),
        raw.ScatterNdNonAliasingAdd(input=x, indices=[[1], [1]], updates=x[:2]),
    ],
    normal(4, 3, 4, 2),
)
case(
    "superseded searches and copies",
    lambda x, targets, boxes: [
        raw.InTopK(predictions=x, targets=targets, k=2),
        raw.NonMaxSuppression(boxes=boxes, scores=x[:, 0], max_output_size=5, iou_threshold=0.1),
        raw.DeepCopy(x=x),
        raw.GuaranteeConst(input=x),
    ],
    *(normal(9, 4), ids(4, 9), unit(9, 4)),
    gradients=False,
)
case(
    "fused convolutions",
    lambda x, kernel: [
        raw.FusedPadConv2D(
            input=x,
            paddings=_PADS,
            filter=kernel,
            mode="REFLECT",
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
        *(
            raw.FusedResizeAndPadConv2D(
                input=x,
                size=[7, 9],
                paddings=_PADS,
                filter=kernel,
                mode="SYMMETRIC",
                strides=[1] * 4,
                padding="VALID",
                resize_align_corners=flag,
            )
            for flag in (False, True)
        ),
    ],
    normal(1, 5, 4, 2),  # TensorFlow's kernel is wrong for the later images of a batch
    normal(3, 2, 2, 3),
    gradients=False,
)
case(
    "dilation and erosion",
    lambda x, kernel: [
        tf.nn.dilation2d(x, kernel, [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]),
        tf.nn.erosion2d(x, kernel, [1] * 4, "VALID", "NHWC", [1] * 4),
    ],
    normal(2, 5, 6, 2),
    normal(3, 2, 2),
)
case(
    "soft suppression, and by overlaps",
    lambda boxes, scores, overlaps: [
        tf.image.non_max_suppression_overlaps(overlaps, scores, 20, 0.7, 0.2),
        *(
            raw.NonMaxSuppressionV5(
                boxes=boxes,
                scores=scores,
                max_output_size=most,
                iou_threshold=0.1,
                score_threshold=0.25,
                soft_nms_sigma=sigma,
                pad_to_max_output_size=most > 5,
            )
            for most, sigma in [(20, 0.05), (5, scores[0] / 9), (20, 0.0)]
        ),
    ],
    *(unit(12, 4), unit(12), unit(12, 12)),
    gradients=False,
)


def _grids(x):
    results = []
    for is_signed, is_given, is_narrow in itertools.product([False, True], repeat=3):
        shared = {"input": x, "signed_input": is_signed, "range_given": is_given}
        shared |= {"narrow_range": is_narrow, "num_bits": 4}
        columns = {"input_min": [-1.0, -0.2, 0], "input_max": [0.3, 1.5, 1], "axis": 1}
        results += [
            raw.QuantizeAndDequantizeV2(
                **shared, input_min=-1.1, input_max=0.4, round_mode="HALF_UP"
            ),
            raw.QuantizeAndDequantizeV3(**shared, **columns),
        ]
    limits = {"input_min": -0.5, "input_max": 1.0, "range_given": True}
    return [*results, raw.QuantizeAndDequantizeV4(input=x, **limits)]


case("quantisation to a grid", _grids, normal(6, 3))
