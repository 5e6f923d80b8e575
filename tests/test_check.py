"""`python -m torch_tfops check` passes, reaches every kernel, and notices a fault."""

import itertools
import re

import pytest
import torch

from tests.helpers.processes import run_python
from torch_tfops._check import _command
from torch_tfops._check._programs import Program
from torch_tfops._core.primitive import PRIMITIVES

pytestmark = pytest.mark.native


def test_it_passes_and_reaches_every_kernel():
    report = "\n".join(run_python("-m", "torch_tfops", "check"))
    kernels = [name for name, x in PRIMITIVES.items() if x.has_native_kernels]
    on_cpu = [name for name in kernels if not name.startswith("_scatter_")]
    assert re.search(rf"(?m)^cpu: passed, in \d+ calls of {len(on_cpu)} kernels", report)


def refuse(out):
    raise RuntimeError("no kernel image")


TURNS = itertools.count()


@pytest.mark.filterwarnings("ignore:.*overrid")
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            lambda out: out.view(-1)[-1:].add_(0.01),
            "_segment_spread, torch.float32, .* 1 of 21 differ",
        ),
        (lambda out: out.view(-1)[:1].fill_(torch.nan), "nan is not"),
        (lambda out: out.mul_(1 + next(TURNS) % 2 * 1e-6), "two runs differ"),
        (refuse, "RuntimeError: no kernel image"),
    ],
)
def test_a_fault_in_a_backward_kernel_fails_it(fault, words, monkeypatch, capsys):
    def spread(*args):
        out = PRIMITIVES["_segment_spread"].portable(*args)
        fault(out)
        return out

    def calls(make):
        ids = torch.arange(7, device=make.device) % 3
        yield lambda x: torch.ops.tfops.unsorted_segment_sum(x, ids, 3), make.numbers(7, 3)

    monkeypatch.setattr(_command, "PROGRAMS", [Program("segment", calls)])
    with torch.library._scoped_library("tfops", "IMPL") as library:
        library.impl("_segment_spread", spread, "CPU", allow_override=True)
        with pytest.raises(SystemExit) as caught:
            _command.check()
    assert caught.value.code == 1
    assert re.search(f"(?s)cpu: FAILED.*{words}", capsys.readouterr().out)
