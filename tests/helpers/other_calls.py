"""A call of each public function and layer that the table of ops lacks."""

import torch

import torch_tfops as tfops


def spatial(x, rank):
    return [x[:, 0], x, x[:, None]][rank - 1]


def convolution(rank):
    function, filters = getattr(tfops, f"conv{rank}d"), torch.randn(*[2] * rank, 4, 3)
    return lambda x: function(spatial(x, rank), filters, 2, "SAME")


def transposed_convolution(rank):
    function, filters = getattr(tfops, f"conv{rank}d_transpose"), torch.randn(*[2] * rank, 4, 4)
    return lambda x: function(spatial(x, rank), filters, spatial(x, rank).shape, 1, "SAME")


def pooling_layer(kind, rank):
    layer = getattr(tfops.nn, f"{kind}Pool{rank}d")(3, 2, "SAME")
    return lambda x: layer(spatial(x, rank))


def with_gradient(function):
    def call(x):
        x = x.detach().requires_grad_()
        return function(x.sin().sum((2, 3)), x)

    return call


def norm_layer():
    layer = tfops.nn.BatchNormalization(momentum=1, num_features=4, unbiased_variance=True)
    layer.set_weights(torch.rand(4, 4) + 0.5)
    layer.requires_grad_(False)
    return lambda x: (layer(x), layer(x, mask=x[..., 0] > 0), layer(x, training=False))


def bag_layer():
    layer = tfops.nn.EmbeddingBag(4, 3, mode="mean", padding_idx=1).requires_grad_(False)
    return lambda x: layer(x.argmax(3).flatten(1))


def sparse_lookup(function):
    return lambda x: function(x[0, 0].T, (x[:, 0, 0] > 0).long().to_sparse(), None)


def ids_of(x):
    return torch.arange(x.shape[0]) % 2


# For each public name that the table of ops lacks, a function of a batch of images.
CALLS = {
    **{f"conv{rank}d": convolution(rank) for rank in (1, 2, 3)},
    **{f"conv{rank}d_transpose": transposed_convolution(rank) for rank in (1, 2, 3)},
    **{f"nn.{kind}Pool{n}d": pooling_layer(kind, n) for kind in ("Max", "Avg") for n in (1, 2, 3)},
    "depthwise_conv2d": lambda x: tfops.depthwise_conv2d(x, torch.ones(2, 2, 4, 1), 2, "SAME"),
    "arrange_filters": tfops.arrange_filters,
    "depth_to_space": lambda x: tfops.depth_to_space(x, 2),
    "space_to_depth": lambda x: tfops.space_to_depth(x, 2),
    "local_response_normalization": tfops.local_response_normalization,
    "image.resize": lambda x: tfops.image.resize(x, [3, 5], "bicubic"),
    "image.extract_patches": lambda x: tfops.image.extract_patches(x, 3, 2, 1, "SAME"),
    "nn.BatchNormalization": norm_layer(),
    "nn.EmbeddingBag": bag_layer(),
    "embedding_lookup_sparse": sparse_lookup(tfops.embedding_lookup_sparse),
    "safe_embedding_lookup_sparse": sparse_lookup(tfops.safe_embedding_lookup_sparse),
    "Segments": lambda x: tfops.Segments(ids_of(x), x.shape[0]).segment_ids,
    "segment_reduce": lambda x: tfops.segment_reduce(x, tfops.Segments(ids_of(x), 2), "mean"),
    "vectorized_map": lambda x: tfops.vectorized_map(torch.sin, x),
    "pfor": lambda x: tfops.pfor(lambda i: x[i], 2),
    "jacobian": with_gradient(tfops.jacobian),
    "batch_jacobian": with_gradient(tfops.batch_jacobian),
    "TensorArray": lambda x: tfops.TensorArray(x.dtype, 0, dynamic_size=True).unstack(x).stack(),
    "map_fn": lambda x: tfops.map_fn(torch.sin, x),
    **{
        name: lambda x, f=name: getattr(tfops, f)(torch.add, x)
        for name in ("scan", "foldl", "foldr")
    },
    "while_loop": lambda x: tfops.while_loop(lambda x: x.abs().sum() > 1, lambda x: [x / 2], [x])[
        0
    ],
}
