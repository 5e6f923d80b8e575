"""Pooling, batch norm and elementwise ops on DTensors, and whole models on several ranks."""

import copy
import functools

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.distributed.checks import Traffic, check, place, ramp, whole
from tests.helpers.distributed.ranks import on_ranks

CHANNELS = 3


def images(batch=3):
    return torch.randn(batch, 5, 6, CHANNELS, dtype=torch.float64)


def vectors(count):
    return (torch.rand(count, CHANNELS, dtype=torch.float64) + 0.5).unbind()


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@on_ranks(2)
def test_pooling_by_batch_or_channel_sends_nothing(mesh, name):
    pool = functools.partial(getattr(tfops, name), ksize=3, strides=2, padding="SAME")
    for dim in 0, 3:
        for x in images(), images(1)[..., :1]:
            assert check(mesh, pool, [x], [Shard(dim)], order=2) == []
    channels_last = images().permute(0, 3, 1, 2)
    assert (
        check(mesh, functools.partial(pool, data_format="NCHW"), [channels_last], [Shard(1)]) == []
    )
    check(mesh, pool, [images()], [Shard(1)])
    check(mesh, pool, [images()], [Partial()], upstream=Partial())


@on_ranks(2)
def test_indices_count_in_the_whole_tensor(mesh):
    args = images(), 2, 2, "SAME", "NHWC", torch.int64, True
    assert check(mesh, tfops.max_pool_with_argmax, args, [Shard(0)]) == []
    check(mesh, tfops.max_pool_with_argmax, args, [Shard(3)])
    # A window too large for taps, and one across the channels.
    check(mesh, tfops.max_pool, (torch.randn(2, 300, 3), 256, 8, "VALID"), [Shard(2)], order=2)
    check(mesh, tfops.max_pool, (images(), *[[1, 1, 1, 3]] * 2, "VALID"), [Shard(3)])


@pytest.mark.parametrize("batch", [0, 1, 3])
@on_ranks(2)
def test_batch_norm_sends_only_vectors(mesh, batch):
    train = functools.partial(tfops.fused_batch_norm, exponential_avg_factor=0.1)
    args = images(batch), *vectors(4)
    for dim in 0, 1:
        sent = check(mesh, train, args, [Shard(dim)], order=2 if batch else 1)
        assert max(sent) <= 3 * CHANNELS, sent
    assert check(mesh, train, args, [Shard(3), *[Shard(0)] * 4]) == []


@on_ranks(2)
def test_a_training_step_takes_one_collective_each_way(mesh):
    assert len(check(mesh, tfops.fused_batch_norm, (images(), *vectors(2)), [Shard(0)])) == 2


@on_ranks(2)
def test_moments_far_from_zero_and_of_other_dtypes(mesh):
    x = torch.tensor([[1.0, 0.1], [5.0, 0.1], [9.0, 0.1]]) + 1e6
    mean, variance = map(whole, tfops.moments(place(x, mesh, Shard(0)), 0))
    assert_close(mean, x[1], rtol=0, atol=0)
    assert_close(variance, torch.tensor([32 / 3, 0]), rtol=1e-6, atol=0)
    for dtype in torch.bfloat16, torch.int32:
        check(mesh, tfops.moments, (torch.tensor([1, 2, 4, 9, 3], dtype=dtype), 0), [Shard(0)])
    huge = torch.tensor([3e38, 3e38, -3e38])
    mean, variance = map(whole, tfops.moments(place(huge, mesh, Shard(0)), 0))
    assert_close((mean, variance), (huge[0] / 3, torch.tensor(torch.inf)))
    special = torch.tensor([[1, torch.nan, torch.inf, 1], [2, 1, 1, -torch.inf]])
    check(mesh, tfops.moments, (special, 0), [Shard(0)], order=0)


@on_ranks(2)
def test_batch_norm_keeps_the_memory_format(mesh):
    x = DTensor.from_local(images(), mesh, [Shard(0)]).permute(0, 3, 1, 2)
    y, _, _ = tfops.fused_batch_norm(x, *vectors(2), data_format="NCHW")
    assert y.stride() == x.stride() == y.to_local().stride(), (y.stride(), x.stride())


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("weights", ["plain", "distributed"])
@on_ranks(2)
def test_the_layer_has_global_statistics(mesh, masked, weights):
    alone = tfops.nn.BatchNormalization(momentum=0.5, num_features=CHANNELS, dtype=torch.float64)
    if weights == "plain":
        layer = tfops.nn.BatchNormalization(momentum=0.5, dtype=torch.float64)
    else:
        layer = distribute_module(copy.deepcopy(alone), mesh)
    mask = torch.rand(3, 5, 6) < torch.tensor([0.3, 0.8, 0])[:, None, None] if masked else None

    def step(layer, x):
        out = layer(x.requires_grad_(), mask=mask)
        out.backward(place(ramp(out), mesh, Shard(0) if isinstance(out, DTensor) else None))
        return [out, x.grad, layer.gamma.grad, layer.beta.grad, *layer.buffers()]

    for training in True, True, False:
        x = images()
        sharded = place(x, mesh, Shard(0))
        with Traffic() as traffic:
            found = step(layer.train(training), sharded)
        assert_close(list(map(whole, found)), step(alone.train(training), x))
        assert max(traffic.sizes) <= 3 * CHANNELS, traffic.sizes


@on_ranks(2)
def test_elementwise_ops_send_nothing(mesh):
    x, y = torch.rand(2, 3, 5, dtype=torch.float64) + 0.5
    for dim in 0, 1:
        assert check(mesh, tfops.sqrt, [x], [Shard(dim)], order=2) == []
        for function in tfops.tanh_grad, tfops.pow:
            assert check(mesh, function, [x, y], [Shard(dim)] * 2, order=2) == []
    check(mesh, tfops.pow, [x[:, :1], y[0]], [Shard(0), Shard(0)])
    assert check(mesh, tfops.bias_add_grad, [x], [Shard(0)]) == [5]


@on_ranks(2)
def test_conjugated_and_negated_views(mesh):
    z = torch.randn(5, 2, dtype=torch.complex128)
    check(mesh, lambda z: tfops.sqrt_grad(z.conj(), z), [z], [Shard(0)], order=2)
    for view in z.conj(), z.conj().imag:
        sharded = DTensor.from_local(view, mesh, [Shard(1)])
        expected = tfops.segment_sum(view, [0, 0, 1, 1, 1])
        assert_close(tfops.segment_sum(sharded, [0, 0, 1, 1, 1]).to_local(), expected)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = tfops.nn.BatchNormalization(num_features=CHANNELS)
        self.words = torch.nn.Parameter(torch.randn(6, CHANNELS))
        self.decay = torch.nn.Parameter(torch.rand(CHANNELS))

    def forward(self, x, words):
        rows = tfops.max_pool(self.norm(x), 3, 2, "SAME").flatten(0, 2)
        rows = tfops.unsorted_segment_max(rows, torch.arange(len(rows)) % 2, 2)
        rows = rows * tfops.sparse_segment_mean(self.words, words, [0, 0, 1])
        return tfops.scan(lambda state, row: state * self.decay + row, rows).square().sum()


@on_ranks(2)
def test_distributed_data_parallel_averages_the_gradients(mesh):
    alone = Model().double()
    parallel = DistributedDataParallel(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (alone, parallel)]
    for _ in range(3):
        batches = [(images(), torch.randint(6, (3,))) for _ in range(2)]
        (sum(alone(*batch) for batch in batches) / 2).backward()
        parallel(*batches[mesh.get_local_rank()]).backward()
        assert_close(*([p.grad for p in model.parameters()] for model in (parallel, alone)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("split", "masked"), [(1, False), (0, False), (2, True)])
@on_ranks(2)
def test_a_synchronized_layer_is_one_layer_on_the_whole_batch(mesh, split, masked):
    x, upstream = images().requires_grad_(), images()
    mask = torch.rand(x.shape[:-1]) > 0.3 if masked else None
    own = slice(split, None) if mesh.get_rank() else slice(split)

    def run(rows, synchronized):
        options = {"dtype": x.dtype, "unbiased_variance": True, "synchronized": synchronized}
        layer = tfops.nn.BatchNormalization(**options)
        out = layer(x[rows], mask=mask[rows] if masked else None)
        first = torch.autograd.grad(out.sin(), (x, layer.gamma), upstream[rows], create_graph=True)
        (second,) = torch.autograd.grad(first[0].square().sum(), x)
        return out, [grad.detach() for grad in (*first, second)], list(layer.buffers())

    out, grads, statistics = run(own, True)
    for grad in grads:
        torch.distributed.all_reduce(grad)
    expected, *others = run(slice(None), False)
    assert_close((out, grads, statistics), (expected[own], *others))


@on_ranks(2)
def test_a_batch_that_is_empty_on_every_rank_leaves_the_statistics(mesh):
    layer = tfops.nn.BatchNormalization(momentum=0.5, synchronized=True)
    layer(torch.empty(0, 1)).sum().backward()
    assert [buffer.item() for buffer in layer.buffers()] == [0, 1]
    assert layer.gamma.grad.item() == 0
