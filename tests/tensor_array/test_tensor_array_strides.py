"""Inductor picks its own memory order for a tensor, which a loop must not be built around."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops


@pytest.mark.exhaustive
def test_a_compiled_loop_takes_transposed_tensors():
    def loop(x, steps):
        factor = x.T.sin().contiguous()
        start = 0, (x * 2).T
        return tfops.while_loop(lambda i, _: i < steps, lambda i, h: (i + 1, h * factor), start)[1]

    args = torch.randn(3, 5), torch.tensor(3)
    assert_close(torch.compile(loop, fullgraph=True)(*args), loop(*args))
