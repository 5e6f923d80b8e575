"""The faults that we work around, each in plain torch, so we know when to drop one.

One of our loops is compiled first, so these also show that no patch reaches another's graph.
"""

import contextlib

import pytest
import torch
from torch._functorch import config
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torch_tfops as tfops


@pytest.fixture(scope="module", autouse=True)
def _one_of_our_loops_is_compiled():
    # A cached graph would never reach Inductor, and so leave it unpatched.
    with torch.no_grad(), config.patch(enable_autograd_cache=False):
        product = torch.compile(lambda xs: tfops.foldl(torch.mul, xs))(torch.tensor([2.0, 3.0]))
    assert product == 6


@contextlib.contextmanager
def fault(patch, message):
    with pytest.raises(Exception, match=message):
        yield
        pytest.fail(
            f"torch {torch.__version__} has mended this. Drop {patch} from that version on."
        )


def test_a_branch_gets_its_operand_in_the_wrong_order():
    def branch(x, flag):
        return torch.cond(flag, torch.mm, torch.mm, (x.T.neg().contiguous(), x))

    with fault("the patch 'cond strides'", "stride"):
        torch.compile(branch, fullgraph=True)(torch.ones(2, 3), torch.tensor(True))


class Unknown(torch._ops.HigherOrderOperator):
    def __call__(self, function, x):
        return function(x)


def test_dynamo_refuses_an_operator_that_it_was_not_taught():
    unknown = Unknown("tfops_test_unknown")
    with fault("the patch 'loops in Dynamo'", "(?i)unsupported|not supported"):
        torch.compile(lambda x: unknown(torch.sin, x), fullgraph=True, backend="eager")(
            torch.ones(1)
        )


class LoopsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        a, b = x @ x, x @ x.T
        ctx.save_for_backward(a, b)  # which the compiler donates
        return a @ b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return torch.while_loop(lambda h: h.sum() < 20, lambda h: (h @ (a + 1),), (grad @ b,))[0]


def test_a_loop_in_backward_overwrites_what_it_closes_over():
    x = torch.eye(2, requires_grad=True)
    torch.compile(lambda x: LoopsInBackward.apply(x), fullgraph=True)(x).sum().backward()
    is_mended = torch.__version__ >= "2.15"
    with contextlib.nullcontext() if is_mended else fault("donate_no_buffers", "not close"):
        assert_close(x.grad, torch.full((2, 2), 9.0))  # two steps, and each triples the ones


class Mode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def test_a_mode_in_a_loop_body_counts_as_a_side_effect():
    def body(x):
        with Mode():
            return (x + 1,)

    def loop(x):
        return torch.while_loop(lambda x: x < 2, body, (x,))

    with fault("hide_mode_changes and show_mode_changes", "(?i)side.effect"):
        torch.compile(loop, fullgraph=True, backend="eager")(torch.tensor(0))
