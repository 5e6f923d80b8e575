"""Inductor picks its own memory order for a tensor, which a loop must not be built around."""

import pytest
import torch
from torch.testing import assert_close

import torch_tfops as tfops


@pytest.mark.parametrize("is_trained", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_compiled_loop_takes_transposed_tensors(is_trained):
    def loop(x, steps):
        factor = x.T.sin().contiguous()
        start = 0, (x * 2).T
        return tfops.while_loop(lambda i, _: i < steps, lambda i, h: (i + 1, h * factor), start)[1]

    x, steps = torch.randn(3, 5, requires_grad=is_trained), torch.tensor(3)
    found, expected = torch.compile(loop, fullgraph=True)(x, steps), loop(x, steps)
    assert_close(found, expected)
    if is_trained:
        assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in (found, expected)))
