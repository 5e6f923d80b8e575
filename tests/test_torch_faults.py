"""The faults that `torch_tfops._torch` patches, each in plain torch, so we know when to drop one.

One of our loops is compiled first, so these also show that no patch reaches another's graph.
"""

import contextlib

import pytest
import torch
from torch._functorch import config
from torch._higher_order_ops.scan import scan
from torch.export import Dim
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

    with fault("inductor._with_traced_strides", "stride"):
        torch.compile(branch, fullgraph=True)(torch.ones(2, 3), torch.tensor(True))


class Sums(torch.nn.Module):
    def forward(self, xs):
        return scan(lambda total, x: (total + x, total + x), xs[0].clone(), xs)


def test_a_scan_needs_fullgraph():
    with fault("allow_scalar_outputs in inductor._prepare_scan", "_local_scalar_dense"):
        torch.compile(Sums())(torch.ones(3, 2))


def test_an_exported_scan_lacks_the_symbols_of_its_results():
    """The fault stops the build before any C++ is compiled."""
    program = torch.export.export(Sums(), (torch.ones(3, 2),), dynamic_shapes=[{1: Dim.DYNAMIC}])
    with fault("inductor._pass_symbols", r"KeyError: s\d+"):
        torch._inductor.aot_compile(program.module(), (torch.ones(3, 2),))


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
    with (
        contextlib.nullcontext() if is_mended else fault("inductor.donate_no_buffers", "not close")
    ):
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

    with fault("loops.dynamo.hide_mode_changes and show_mode_changes", "(?i)side.effect"):
        torch.compile(loop, fullgraph=True, backend="eager")(torch.tensor(0))
