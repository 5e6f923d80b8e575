"""The matrix product of a compiled step. Small whole numbers make every sum exact."""

import itertools

import pytest
import torch
from torch.nn import functional

import torch_tfops as tfops
from tests.helpers.instruction_sets import using_isa
from tests.helpers.kernel_errors import KernelValueError
from tests.helpers.loops.checks import Model, check, compiled, fresh_compiler, slow  # noqa: F401
from torch_tfops._core import native
from torch_tfops.loops._compiler import products
from torch_tfops.loops._compiler.products import STEP_PRODUCT

LAYOUTS = [
    lambda x: x,
    lambda x: x.T.contiguous().T,
    lambda x: x.repeat_interleave(2, 1)[:, 1::2],
    lambda x: x[:1].expand_as(x),
]


@pytest.mark.kernel
@pytest.mark.parametrize("isa", native.ISAS)
@pytest.mark.parametrize("depth", [0, 1, 7, 128, 531])
def test_every_shape_and_layout(isa, depth):
    for rows, columns in itertools.product([*range(8), 18, 19, 45], [0, 1, 8, 33, 64, 141]):
        matrices = [torch.randint(-9, 10, size) for size in [(rows, depth), (depth, columns)]]
        for layouts in itertools.product(LAYOUTS[:2], LAYOUTS):
            x, y = (layout(m.float()) for layout, m in zip(layouts, matrices, strict=True))
            with using_isa(isa):
                assert torch.equal(STEP_PRODUCT(x, y), (x.long() @ y.long()).float())


@pytest.mark.kernel
def test_nan_and_infinity_reach_only_their_row_and_column():
    x, y = torch.ones(7, 300), torch.ones(300, 19)
    x[2, 0], y[299, 18] = torch.inf, torch.nan
    expected = torch.full((7, 19), 300.0)
    expected[2], expected[:, 18] = torch.inf, torch.nan
    torch.testing.assert_close(STEP_PRODUCT(x, y), expected, equal_nan=True)


@pytest.mark.kernel
@pytest.mark.parametrize("columns", [100, 1000])
def test_threads_change_no_bit(columns, set_threads):
    x, y, results = torch.randn(50, 300), torch.randn(300, columns), []
    for threads in 1, 2, 5:
        set_threads(threads)
        results.append(STEP_PRODUCT(x, y))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.kernel
@pytest.mark.parametrize("y", [torch.ones(4, 2), torch.ones(3), torch.ones(3, 2).double()])
def test_a_wrong_operand_is_refused(y):
    with pytest.raises(KernelValueError, match=r"_step_product: (cannot|y must)"):
        STEP_PRODUCT(torch.ones(2, 3), y)


def recurrent(xs, first, second, bias):
    def step(h, x):
        return torch.tanh(functional.linear(h, first, bias) @ second + x)

    return tfops.scan(step, xs, xs[0])


def arguments(batch):
    return torch.randn(4, batch, 5), torch.randn(7, 5) / 3, torch.randn(7, 5) / 3, torch.randn(7)


def count_of_calls(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
    return sum(event.name == STEP_PRODUCT.name() for event in profile.events())


@pytest.fixture
def as_on_amd(monkeypatch):
    monkeypatch.setattr(products, "has_slow_products", lambda: True)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@pytest.mark.parametrize("cpp_wrapper", [False, pytest.param(True, marks=slow)])
def test_a_compiled_loop_uses_it_at_any_batch_size(cpp_wrapper, as_on_amd):
    function = compiled(recurrent, "inductor", dynamic=True, options={"cpp_wrapper": cpp_wrapper})
    for batch in 3, 70:
        check(recurrent, function, *arguments(batch))
    assert count_of_calls(function, *(x.requires_grad_() for x in arguments(3))) == 2 * 4


@slow
def test_a_package_does_without_it(as_on_amd, tmp_path):
    args = arguments(3)
    program = torch.export.export(Model(recurrent), args)
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/p.pt2")
    function = torch._inductor.aoti_load_package(path)
    torch.testing.assert_close(function(*args), recurrent(*args))
    assert count_of_calls(function, *args) == 0
