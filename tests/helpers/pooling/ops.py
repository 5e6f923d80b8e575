import torch

import torch_tfops as tfops
from tests.helpers.op_info import FLOATS, INTEGERS, OpInfo, random_tensor

FEW = (torch.float32, torch.float64)
WIDE_UNSIGNED = (torch.uint32, torch.uint64)


def _distinct(shape, dtype, device):
    """No two floats are close, so finite differences do not change a max's choice."""
    if dtype in INTEGERS:
        return random_tensor(shape, dtype, device)
    count = torch.Size(shape).numel()
    return ((torch.randperm(count) - count // 2) / 16).reshape(shape).to(device, dtype)


def _windows(rank, size):
    """Shapes, and the arguments after them. Growing keeps every size above 1."""
    if rank == 1:
        yield (2, 5 + size, 2), [3], [2], "SAME"
    elif rank == 2:
        yield (2, 3 + size, 4 + 2 * size, 2), [3, 2], [2], "SAME"
    else:
        yield (2, 3 + size, 2 + size, 2, 2), [2], [2, 1, 1], "SAME"


def _samples(rank, more=()):
    def samples(dtype, device, size=0):
        for shape, *args in [*_windows(rank, size), *more]:
            yield _distinct(shape, dtype, device), *args

    return samples


_MORE = [
    ((1, 4, 3, 1), [1, 2, 2, 1], [1], "VALID"),
    ((1, 5, 3), [2], [1], "SAME"),
    ((0, 3, 3, 2), [2], [2], "SAME"),
]


def _dilated(kind):
    def samples(dtype, device, size=0):
        input = _distinct((2, 4 + size, 3 + size, 2), dtype, device)
        yield input, [2, 2], kind, [1, 1], "VALID", "NHWC", [2, 1]

    return samples


def _max_grad_samples(transposed):
    def samples(dtype, device, size=0):
        for shape, *args in _windows(2, size):
            input = _distinct(shape, dtype, device)
            output = tfops.max_pool(input, *args)
            grad = random_tensor((input if transposed else output).shape, dtype, device)
            yield input, output, grad, *args

    return samples


def _avg_grad_samples(dtype, device, size=0):
    for shape, *args in _windows(2, size):
        output = tfops.avg_pool(torch.empty(shape, device="meta"), *args)
        yield list(shape), random_tensor(output.shape, dtype, device), *args


def _raw(name, *tensor_names):
    def call(*args):
        import tensorflow as tf

        *tensors, ksize, strides, padding = args
        window = {"ksize": [1, *ksize, 1], "strides": [1, *strides * 2, 1], "padding": padding}
        return getattr(tf.raw_ops, name)(**dict(zip(tensor_names, tensors, strict=True)), **window)

    return call


def _few_values(arg):
    return torch.randint_like(arg, 3)


def _alias(kind, rank):
    name = f"{kind}_pool{rank}d"
    return OpInfo(name, (torch.float32,), _samples(rank), f"nn.{name}")


_ORIGINALS = "orig_input", "orig_output", "grad"

OPS = [
    OpInfo(
        "max_pool",
        FLOATS + INTEGERS,
        _samples(2, _MORE),
        "nn.max_pool",
        WIDE_UNSIGNED,
        representative=True,
    ),
    OpInfo("avg_pool", FLOATS, _samples(2, _MORE), "nn.avg_pool", representative=True),
    *(_alias(kind, rank) for kind in ("max", "avg") for rank in (1, 2, 3)),
    *(OpInfo("pool", FEW, _dilated(kind), "nn.pool", case=kind) for kind in ("MAX", "AVG")),
    OpInfo("max_pool_with_argmax", FLOATS + INTEGERS, _samples(2), "nn.max_pool_with_argmax"),
    OpInfo("max_pool_grad", FLOATS, _max_grad_samples(False), _raw("MaxPoolGrad", *_ORIGINALS)),
    # It jumps if orig_input or orig_output moves, so test_pooling_edges.py differentiates `grad`.
    OpInfo(
        "max_pool_grad_grad",
        FLOATS,
        _max_grad_samples(True),
        _raw("MaxPoolGradGrad", *_ORIGINALS),
        vary={0: _few_values, 1: _few_values},
        differentiable=False,
    ),
    OpInfo(
        "avg_pool_grad",
        FLOATS,
        _avg_grad_samples,
        _raw("AvgPoolGrad", "orig_input_shape", "grad"),
        sizes=(0,),
    ),
]

NOT_OPS = []
