"""Resizes, patches and the ops of detectors."""

import tensorflow as tf

from convert_cases.tools import case, each, gradient_of, ids, normal, raw, unit

_CORNERS = {"align_corners": True}, {"half_pixel_centers": True}, {}
case(
    "resizes",
    lambda x: [
        each(
            "ResizeBilinear ResizeNearestNeighbor ResizeBicubic", "images", size=[7, 3], **corners
        )(x)
        for corners in _CORNERS
    ],
    normal(1, 4, 5, 2),
)
case(
    "resize by area",
    lambda x: [
        raw.ResizeArea(images=x, size=tf.shape(x)[1:3] - 2, align_corners=flag)
        for flag in (False, True)
    ],
    normal(1, 5, 7, 2),
    gradients=False,
)
case(
    "gradient of resizes",
    gradient_of(lambda x: [tf.image.resize(x, [5, 7], how) for how in ("bilinear", "nearest")]),
    normal(1, 3, 4, 2),
    gradients=False,
)
case(
    "blocks and patches",
    lambda x: [
        tf.nn.depth_to_space(x, 2),
        tf.nn.space_to_depth(x, 2),
        tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 1, 1], [1, 1, 1, 1], "SAME"),
    ],
    normal(1, 4, 4, 4),
)
case("contrast", lambda x: tf.image.adjust_contrast(x, 1.5), normal(2, 3, 3, 3), gradients=False)
case(
    "crops",
    lambda x, boxes, i: [
        tf.image.crop_and_resize(x, boxes, i, size, extrapolation_value=3)
        for size in ([3, 4], [1, 2])
    ],
    normal(2, 5, 6, 2),
    unit(3, 4) * 1.3,
    ids(2, 3),
)
case(
    "suppression",
    lambda boxes, scores: [
        raw.NonMaxSuppressionV2(boxes=boxes, scores=scores, max_output_size=4, iou_threshold=0.2),
        tf.image.non_max_suppression(boxes, scores, 20, 0.1, 0.3),
        tf.image.non_max_suppression_with_scores(boxes, scores, 20, 0.1),
        raw.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=20,
            iou_threshold=0.1,
            score_threshold=0.0,
            pad_to_max_output_size=True,
        ),
    ],
    unit(12, 4),
    unit(12),
    gradients=False,
)
