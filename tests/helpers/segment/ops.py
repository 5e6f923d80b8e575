import functools

import torch

from tests.helpers.op_info import COMPLEX, FLOATS, INTEGERS, OpInfo, random_tensor

REALS = FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX


def _unsorted_samples(dtype, device, size=0):
    def sample(shape, id_shape, count, id_dtype=torch.int64):
        ids = torch.randint(-1, max(count - 1, 0), id_shape, dtype=id_dtype).to(device)
        return random_tensor(shape, dtype, device), ids, count

    yield sample((9 + size, 2 + size), (9 + size,), 4 + size)
    yield sample((7,), (7,), 3, torch.int32)
    yield sample((2, 3, 2, 1), (2, 3), 4)
    yield random_tensor((3,), dtype, device), torch.tensor(1, device=device), 2
    yield sample((0, 2), (0,), 3)
    yield sample((3, 0), (3,), 3)


def _samples_without_empty_segments(dtype, device, size=0):
    """An empty segment's logsumexp is -inf, where finite differences fail."""
    for data, ids, _ in _unsorted_samples(dtype, device, size):
        used, renumbered = ids.unique(return_inverse=True)
        drops = int((used < 0).sum())
        yield data, (renumbered - drops).to(ids.dtype), len(used) - drops


def _sorted_ids(length, count, device, dtype=torch.int64):
    return torch.randint(count, (length,), dtype=dtype).sort().values.to(device)


def _other_sorted_ids(ids):
    return (ids - torch.randint_like(ids, 2)).clamp(min=0).sort().values


def _sorted_samples(dtype, device, size=0):
    def sample(shape, count, id_dtype=torch.int64):
        ids = _sorted_ids(shape[0], count - 1, device, id_dtype)
        return random_tensor(shape, dtype, device), ids, count

    yield sample((7 + size, 2 + size), 4 + size)
    yield sample((7,), 3, torch.int32)
    yield sample((0, 2), 3)
    yield sample((3, 0), 3)


def _sparse_samples(weighted, dtype, device, size=0):
    def sample(shape, length, count, heads=(), id_dtype=torch.int64):
        indices = torch.randint(shape[0], (length,), dtype=id_dtype).to(device)
        arguments = (
            random_tensor(shape, dtype, device),
            indices,
            _sorted_ids(length, count - 1, device, id_dtype),
            count,
        )
        weights = (
            _other_weights(torch.empty(length, *heads, dtype=dtype, device=device))
            if weighted
            else None
        )
        return *arguments, weights

    yield sample((3 + size, 2 + size), 6 + size, 4 + size)
    yield sample((4, 2, 2), 5, 3, (2,), torch.int32)
    yield sample((4,), 5, 3)
    yield sample((2, 1), 1, 3)  # not 0 indices, for which TensorFlow's gradient is uninitialised


def _broadcast_samples(dtype, device, size=0):
    def sample(row, weight_row):
        length, count = 6 + size, 4 + size
        return (
            random_tensor((3 + size, *row), dtype, device),
            torch.randint(3 + size, (length,)).to(device),
            _sorted_ids(length, count - 1, device),
            count,
            _other_weights(torch.empty(length, *weight_row, dtype=dtype, device=device)),
        )

    yield sample((3, 2 + size), (1, 2 + size))
    yield sample((1, 2), (3, 1))
    yield sample((2, 1, 2), (1, 3, 2))


def _other_weights(weights):
    return torch.rand_like(weights) + 0.5  # so that no mean divides by nearly 0


def _unsorted(reduction, dtypes, not_in_tensorflow=(), **options):
    name = f"unsorted_segment_{reduction}"
    options = {"samples": _unsorted_samples, "tensorflow": f"math.{name}", **options}
    return OpInfo(name, dtypes, not_in_tensorflow=not_in_tensorflow, sizes=(2,), **options)


def _sorted(reduction, dtypes, theirs=None, **options):
    name, theirs = f"segment_{reduction}", theirs or _in_tensorflow("sorted_reduction", reduction)
    return OpInfo(
        name, dtypes, _sorted_samples, theirs, sizes=(2,), vary={1: _other_sorted_ids}, **options
    )


def _sparse(reduction, dtypes, weighted=False, **options):
    samples = functools.partial(_sparse_samples, weighted)
    options = {"samples": samples, "case": "weighted" * weighted, **options}
    return OpInfo(
        f"sparse_segment_{reduction}",
        dtypes,
        tensorflow=_in_tensorflow("sparse_reduction", reduction),
        keywords=("weights",),
        sizes=(3,),
        vary={2: _other_sorted_ids, 4: _other_weights},
        **options,
    )


def _in_tensorflow(name, *settings):
    def call(*args):
        from tests.helpers.segment import in_tensorflow as segment_tensorflow

        return getattr(segment_tensorflow, name)(*settings, *args)

    return call


OPS = [
    _unsorted("sum", NUMBERS),
    _unsorted("prod", NUMBERS, representative=True),
    _unsorted("mean", NUMBERS, COMPLEX, representative=True),
    _unsorted("sqrt_n", REALS, INTEGERS),
    _unsorted("min", REALS),
    _unsorted("max", REALS),
    _unsorted("softmax", FLOATS, tensorflow=_in_tensorflow("softmax"), representative=True),
    _unsorted(
        "logsumexp",
        FLOATS,
        tensorflow=_in_tensorflow("logsumexp"),
        samples=_samples_without_empty_segments,
    ),
    _unsorted(
        "argmax", REALS, tensorflow=_in_tensorflow("winners", "argmax"), differentiable=False
    ),
    _unsorted(
        "argmin", REALS, tensorflow=_in_tensorflow("winners", "argmin"), differentiable=False
    ),
    _sorted("sum", NUMBERS),
    _sorted("prod", NUMBERS),
    _sorted("mean", NUMBERS),
    _sorted("min", REALS),
    _sorted("max", REALS, representative=True),
    _sorted("softmax", FLOATS, _in_tensorflow("softmax")),
    _sorted("log_softmax", FLOATS, _in_tensorflow("log_softmax")),
    _sparse("sum", REALS),
    _sparse("mean", FLOATS),
    _sparse("sqrt_n", FLOATS),
    _sparse("sum", FLOATS, weighted=True),
    _sparse("sum", FLOATS, weighted=True, samples=_broadcast_samples, case="broadcast"),
    _sparse("mean", FLOATS, weighted=True, representative=True),
    _sparse("sqrt_n", FLOATS, weighted=True),
]
NOT_OPS = ["Segments", "segment_reduce"]
