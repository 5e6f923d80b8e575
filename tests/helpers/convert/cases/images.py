"""Resizes, patches and the ops of detectors."""

import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, each, gradient_of, ids, normal, raw, ties, unit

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
    gradient_of(
        lambda x: [tf.image.resize(x, [5, 7], how) for how in ("bilinear", "nearest", "bicubic")]
    ),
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
case(
    "filtered resizes",
    lambda x: [
        tf.image.resize(x, size, how, antialias=how != "lanczos3")
        for how in ("bilinear", "bicubic", "lanczos3", "gaussian")
        for size in ([3, 9], tf.shape(x)[1:3] // 2)
    ],
    normal(1, 7, 6, 2),
)
_COLOURS = torch.cat([unit(1, 4, 5, 3), ties(1, 4, 5, 3).abs() / 2])
case("hsv", tf.image.rgb_to_hsv, unit(2, 3, 3))
case(
    "colours",
    lambda x: [
        tf.image.rgb_to_hsv(x),
        tf.image.hsv_to_rgb(x),
        tf.image.adjust_hue(x * 255 - 200, -0.3),
        tf.image.adjust_saturation(x, 1.7),
    ],
    _COLOURS,
    gradients=False,
)
for _mode in "CONSTANT", "REFLECT", "WRAP", "NEAREST":

    def _warps(x, transforms, mode=_mode):
        shared = {"images": x, "output_shape": [9, 8], "fill_mode": mode}
        return [
            raw.ImageProjectiveTransformV3(
                **shared, transforms=transforms, fill_value=2.0, interpolation="BILINEAR"
            ),
            raw.ImageProjectiveTransformV2(
                **shared, transforms=transforms[:1], interpolation="NEAREST"
            ),
        ]

    _TRANSFORMS = normal(3, 8) * torch.tensor([1, 1, 5, 1, 1, 5, 0.02, 0.02])
    case(f"warps, {_mode}", _warps, normal(3, 5, 6, 2), _TRANSFORMS, gradients=False)
