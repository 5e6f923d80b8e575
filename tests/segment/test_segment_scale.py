"""Tensors beyond 2^31 elements, and the memory that a call needs."""

import re
from pathlib import Path

import pytest
import torch

from tests.helpers.segment.reference import function, make_ids
from torch_tfops._torch import accelerator


def test_more_than_2_to_the_31_elements(device):
    rows, width = 2**21 + 3, 1024
    data = torch.zeros(rows, width, dtype=torch.uint8, device=device)
    data[-1, -1], data[-2, 0] = 7, 5
    for count, ids in (3, torch.arange(rows) % 3), (rows, torch.arange(rows).roll(1)):
        out = function("max")(data, ids.to(device), count)
        assert (out[ids[-1], -1], out[ids[-2], 0], out.count_nonzero()) == (7, 5, 2)


def test_a_gradient_of_more_than_2_to_the_31_elements(device):
    rows, width = 2**21 + 3, 1024
    data = torch.ones(width, dtype=torch.bfloat16, device=device).expand(rows, -1).requires_grad_()
    out = function("sum")(data, torch.arange(rows, device=device) % 4, 4)
    upstream = torch.randn_like(out)
    assert torch.equal(torch.autograd.grad(out, data, upstream)[0][-7:-3], upstream)


def test_more_than_2_to_the_31_rows():
    rows = 2**31 + 5
    data = torch.zeros(rows, dtype=torch.uint8)
    data[-1], data[0] = 7, 2
    ids = torch.ones(1, dtype=torch.int32).expand(rows)
    assert function("sum")(data, ids, 2).tolist() == [0, 9]


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(call):
    if accelerator.MODULE:  # or kept memory would be reused, and not counted
        accelerator.MODULE.release_kept_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_no_pass_needs_a_second_copy_of_the_rows(reduction, dtype, transposed):
    rows, width, count = 400_000, 256, 2_000
    data = torch.ones((width, rows) if transposed else (rows, width), dtype=dtype)
    data = (data.T if transposed else data).requires_grad_()
    ids, allowance = make_ids("skewed dropped", rows, count), data.nbytes / 3

    def reduce(data):
        return function(reduction)(data, ids[: len(data)], count)

    torch.func.jvp(reduce, (data[:2],), (data[:2],))  # loads what torch loads on first use
    assert peak_growth(lambda: reduce(data)) < allowance
    assert peak_growth(lambda: torch.func.jvp(reduce, (data,), (data,))) < allowance
    assert (
        peak_growth(lambda: torch.autograd.grad(reduce(data).sum(), data)) < data.nbytes + allowance
    )
