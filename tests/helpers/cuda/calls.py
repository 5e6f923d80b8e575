"""The public functions that the table of ops lacks, each with its tensors."""

from functools import partial

import torch

import torch_tfops as tfops
from torch_tfops import image, scatter

ROWS, IDS, OFFSETS = torch.ones(6, 2, 4), torch.arange(6) // 2, torch.tensor([0, 2, 4, 6])
IMAGES, FILTERS = torch.ones(2, 4, 6, 4), torch.ones(2, 2, 4, 4)
TABLE, WEIGHTS = torch.ones(3, 4), torch.ones(6)
OPS = torch.ops.tfops


def along(name, **options):
    return partial(getattr(scatter, name), **options)


def grouped(reduction):
    def call(data, weights, ids):
        segments = tfops.Segments(ids, 3)
        return tfops.segment_reduce(data, segments, reduction, indices=ids, weights=weights)

    return call


def on_a_graph(op, *options):
    def call(ids, *operands):
        grouping = OPS.segments_from_ids(ids, 6)[1:]
        return op(*operands, *options, ids, ids, *grouping, *grouping)

    return call


def safe_lookup(table, weights, ids, offsets):
    """Fake tensors cannot be sparse, so this is the op behind the function."""
    args = "mean", 1.0, True, 0, False
    return OPS.embedding_lookup_entries([table, table], ids, weights, offsets, [3, 2], *args)


def renormalized_bags(table, ids, offsets):
    return tfops.embedding_bag(ids, table, offsets, max_norm=1.0, scale_grad_by_freq=True)


CALLS = {
    **{
        f"scatter_{name}": (along(f"scatter_{name}", dim=0, dim_size=3), ROWS, IDS)
        for name in ("sum", "mul", "mean", "max", "std", "softmax", "log_softmax", "logsumexp")
    },
    "scatter by a full index": (along("scatter_sum", dim=1, dim_size=3), ROWS, ROWS.long()),
    "scatter into out": (lambda x, ids: scatter.scatter_max(x, ids, 0, x[:3] * 2), ROWS, IDS),
    "segment_mean_coo": (along("segment_mean_coo", dim_size=3), ROWS, IDS),
    "gather_coo": (scatter.gather_coo, ROWS, IDS),
    "segment_sum_csr": (scatter.segment_sum_csr, ROWS, OFFSETS),
    "segment_min_csr": (scatter.segment_min_csr, ROWS, OFFSETS),
    "gather_csr": (lambda x, offsets: scatter.gather_csr(x[:3], offsets, x * 2), ROWS, OFFSETS),
    **{
        f"segment_reduce {name}": (grouped(name), ROWS, torch.ones(6, 1, 4), IDS)
        for name in ("mean", "max", "logsumexp", "std")
    },
    "graph_reduce": (on_a_graph(OPS.graph_reduce, "mean"), IDS, ROWS, WEIGHTS),
    "graph_dot": (on_a_graph(OPS.graph_dot), IDS, ROWS, ROWS),
    "graph_additive_scores": (
        on_a_graph(OPS.graph_additive_scores, 0.2),
        *(IDS, ROWS, ROWS, ROWS, ROWS[:1]),
    ),
    "graph_reduce_rectified": (on_a_graph(OPS.graph_reduce_rectified, True), IDS, ROWS, ROWS),
    "safe_embedding_lookup_sparse": (safe_lookup, TABLE, WEIGHTS, IDS, OFFSETS),
    "embedding_bag": (renormalized_bags, TABLE, IDS, OFFSETS),
    **{
        f"resize {name}": (partial(image.resize, size=[3, 9], method=name), IMAGES)
        for name in ("nearest", "area", "lanczos3")
    },
    "resize bilinear": (partial(image.resize, size=[3, 9], half_pixel_centers=False), IMAGES),
    "extract_patches": (lambda x: image.extract_patches(x, 3, 2, 1, "SAME"), IMAGES),
    "depth_to_space": (lambda x: tfops.depth_to_space(x, 2), IMAGES),
    "local_response_normalization": (tfops.local_response_normalization, IMAGES),
}

CONVOLUTIONS = {
    "conv2d": (lambda x, w: tfops.conv2d(x, w, 1, "SAME"), IMAGES, FILTERS),
    "depthwise_conv2d": (lambda x, w: tfops.depthwise_conv2d(x, w, 1, "SAME"), IMAGES, FILTERS),
    "conv2d_transpose": (
        lambda x, w: tfops.conv2d_transpose(x, w, [2, 7, 12, 4], 2, "SAME"),
        *(IMAGES, FILTERS),
    ),
}
