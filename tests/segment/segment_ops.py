import torch

from op_info import COMPLEX, FLOATS, INTEGERS, OpInfo, random_tensor


def _segment_samples(dtype, device, size=0):
    def sample(shape, id_shape, count, id_dtype=torch.int64):
        ids = torch.randint(-1, max(count - 1, 0), id_shape, dtype=id_dtype).to(device)
        return random_tensor(shape, dtype, device), ids, count

    yield sample((9 + size, 2 + size), (9 + size,), 4 + size)
    yield sample((7,), (7,), 3, torch.int32)
    yield sample((2, 3, 2, 1), (2, 3), 4)
    yield random_tensor((3,), dtype, device), torch.tensor(1, device=device), 2
    yield sample((0, 2), (0,), 3)
    yield sample((3, 0), (3,), 3)


def _unsorted(reduction, dtypes, not_in_tensorflow=(), **options):
    name = f"unsorted_segment_{reduction}"
    return OpInfo(
        name, dtypes, _segment_samples, f"math.{name}", not_in_tensorflow, sizes=(2,), **options
    )


OPS = [
    _unsorted("sum", FLOATS + INTEGERS + COMPLEX),
    _unsorted("prod", FLOATS + INTEGERS + COMPLEX, representative=True),
    _unsorted("mean", FLOATS + INTEGERS + COMPLEX, COMPLEX, representative=True),
    _unsorted("sqrt_n", FLOATS + INTEGERS, INTEGERS),
    _unsorted("min", FLOATS + INTEGERS),
    _unsorted("max", FLOATS + INTEGERS),
]

NOT_OPS = []
