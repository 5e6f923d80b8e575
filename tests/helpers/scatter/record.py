"""Records what the real torch_scatter gives for the cases of cases.py.

python -m tests.helpers.scatter.record          rewrites the file that the tests read
python -m tests.helpers.scatter.record 100000   only compares us with it, on that many cases
"""

import gzip
import inspect
import json
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from tests.helpers.scatter import cases as scatter_cases
from torch_tfops import scatter

PATH = Path(__file__).with_name("torch_scatter-2.1.2.json.gz")
COUNT = 1000


def signatures(library):
    """The names and defaults of each function's parameters."""
    functions = {name: getattr(library, name) for name in scatter_cases.NAMES}
    return {
        name: [
            f"{each.name}={each.default}"
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in {**functions, "broadcast": library.utils.broadcast}.items()
    }


def outcomes(torch_scatter, count):
    for seed in range(count):
        case = scatter_cases.make(seed)
        try:
            yield seed, case, case.outcome(getattr(torch_scatter, case.name))
        except (RuntimeError, IndexError):  # as it does on some empty inputs
            assert case.src.numel() == 0, case


def load():
    """The signatures, and the expected tensors by seed."""
    saved = json.loads(gzip.decompress(PATH.read_bytes()))
    return saved["signatures"], {
        int(seed): [
            torch.tensor(values, dtype=getattr(torch, dtype)).view(shape)
            for dtype, shape, values in tensors
        ]
        for seed, tensors in saved["outcomes"].items()
    }


def check(seed, case, found, expected):
    slack = {torch.float32: 2e-5, torch.float64: 1e-9}.get(case.src.dtype)
    assert_close(
        found,
        expected,
        rtol=slack,
        atol=slack,
        equal_nan=True,
        msg=lambda message: f"seed {seed}: {case}\n{message}",
    )


def _entry(tensor):
    digits = 11 if tensor.dtype == torch.float64 else 7
    values = tensor.flatten().tolist()
    if tensor.is_floating_point():
        values = [float(f"{value:.{digits}g}") for value in values]
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), values


def main(arguments):
    import torch_scatter

    assert torch_scatter.__version__ == "2.1.2"
    if arguments:
        for seed, case, expected in outcomes(torch_scatter, int(arguments[0])):
            check(seed, case, case.outcome(getattr(scatter, case.name)), expected)
        return
    entries = {seed: list(map(_entry, found)) for seed, _, found in outcomes(torch_scatter, COUNT)}
    text = json.dumps({"signatures": signatures(torch_scatter), "outcomes": entries})
    PATH.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1:])
