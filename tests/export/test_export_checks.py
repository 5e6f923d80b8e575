"""`checked` raises, and `is_dynamic` tells, in every form of a program."""

import pytest
import torch

import torch_tfops as tfops
from tests.helpers.export.programs import Call, Onnx, export

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def root(x):
    x = tfops.export.checked(x, x.shape[0] < 5, "too many")
    return tfops.export.checked(x, x > 0, "not positive").sqrt()


FORMS = {
    "eager": lambda x: root,
    "compiled": lambda x: torch.compile(root, backend="aot_eager"),
    "exported": lambda x: export(root, [x]).module(),
    "onnx": lambda x: Onnx(export(root, [x])),
}


@pytest.mark.parametrize("form", FORMS)
def test_values_and_sizes_are_checked(form):
    x = torch.tensor([1.0, 4.0, 9.0])
    run = FORMS[form](x)
    assert torch.cat([*run(x[:2])] if form == "onnx" else [run(x[:2])]).tolist() == [1, 2]
    for bad, message in (-x, "not positive"), (x.repeat(2), "too many"):
        with pytest.raises(Exception, match="out of data bounds" if form == "onnx" else message):
            run(bad)


@pytest.mark.parametrize("compiles", [False, True])
def test_under_transforms(compiles):
    slopes = torch.vmap(torch.func.grad(lambda x: root(x).sum()))
    slopes = torch.compile(slopes, backend="aot_eager", fullgraph=True) if compiles else slopes
    assert slopes(torch.tensor([[1.0], [4.0]])).tolist() == [[0.5], [0.25]]
    with pytest.raises((ValueError, RuntimeError), match=r"not positive|out of bounds"):
        slopes(torch.tensor([[1.0], [-4.0]]))


def test_a_lowered_program_keeps_numbers_that_onnx_export_would_drop_or_round():
    def program(x):
        return (x * 0 + 1e-10).log(), 1 - x * 0.999999, x.double() * 0.1

    x = torch.ones(2)
    found = Onnx(tfops.export.lower(export(program, [x])))(x)
    for ours, wanted, rtol in zip(found, program(x), (1e-6, 0, 0), strict=True):
        torch.testing.assert_close(ours, wanted, rtol=rtol, atol=0)


def test_a_condition_must_be_bool():
    with pytest.raises(TypeError, match="must be bool"):
        tfops.export.checked(torch.ones(1), torch.ones(1), "")


@pytest.mark.parametrize("strict", [False, True])
def test_only_what_may_change_is_dynamic(strict):
    def answers(x):
        free, fixed = x.shape
        sizes = free, fixed, free > 3, free >= 0, fixed > 3
        return torch.tensor([tfops.export.is_dynamic(size) for size in sizes])

    x, shapes = torch.ones(4, 2), (({0: torch.export.Dim.DYNAMIC},),)
    program = torch.export.export(Call(answers), (x,), dynamic_shapes=shapes, strict=strict)
    assert program.module()(x).tolist() == [True, False, True, False, False]
    assert not answers(x).any()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: tfops.unsorted_segment_sum(x, ids, 3),
        lambda x, ids: tfops.sparse_segment_sum(x, ids, ids, 3),
        lambda x, ids: tfops.scatter.scatter_max(x, ids, 0, dim_size=3),
        lambda x, ids: tfops.scatter.segment_csr(x, ids),
    ],
)
def test_a_check_that_does_not_fail_is_harmless(function):
    """As under a provider that checks no index. Torch raises if any other op meets a bad one."""

    class Unchecked(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "assert" in str(target):
                return None
            if "scatter_reduce" in str(target) and args[0].shape == (2, 1):
                assert 0 <= args[2].item() < args[0].numel()
                return args[0]
            return super().call_function(target, args, kwargs)

    x = torch.ones(4, 2)
    program = tfops.export.lower(export(function, [x, torch.tensor([0, 1, 2, 2])]))
    for bad in [0, 1, 2, 99], [-99, 1, 2, 3]:
        Unchecked(program.graph_module).run(x, torch.tensor(bad))
