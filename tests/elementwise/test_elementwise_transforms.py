"""What the generic tests do not see: copies under vmap, masks in derivatives, and decomposition."""

import itertools

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import hessian, jacfwd, jacrev, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_tfops as tfops
from tests.helpers.elementwise.operands import INF, mixed_pairs
from tests.helpers.elementwise.ops import GRADIENTS

POWERS = ["sqrt_grad", "rsqrt_grad", "reciprocal_grad"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (2, None), (None, 1), (0, 2)])
def test_vmap_hands_the_kernel_the_callers_memory(in_dims):
    args = [torch.rand((4, 4) if dim is None else (4, 4, 4)) for dim in in_dims]
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, operands=(), kwargs=None):
            if op.namespace == "tfops":
                seen.append([operand.data_ptr() for operand in operands[:2]])
            return op(*operands, **(kwargs or {}))

    with Recorder():
        vmap(tfops.sqrt_grad, in_dims)(*args)
    assert seen == [[arg.data_ptr() for arg in args]]


@pytest.mark.parametrize("name", GRADIENTS)
def test_vmap_does_not_make_unequal_shapes_broadcast(name):
    with pytest.raises(ValueError, match=rf"{name}: .* one shape, got \[3\] and \[3, 3\]"):
        vmap(getattr(tfops, name), (0, None))(torch.ones(3, 3), torch.ones(3, 3))


@pytest.mark.parametrize("name", ["pow", "realdiv", "right_shift", "squared_difference"])
def test_ranks_that_differ_when_every_size_is_the_batchs(name):
    function = getattr(tfops, name)
    dtype = torch.int32 if name == "right_shift" else torch.float64
    for ranks, side in itertools.product(itertools.product(range(3), repeat=2), range(2)):
        args = [torch.randint(1, 5, [3] * (r + (i == side))).to(dtype) for i, r in enumerate(ranks)]
        members = [(row, args[1]) if side == 0 else (args[0], row) for row in args[side]]
        found = vmap(function, (0, None) if side == 0 else (None, 0))(*args)
        assert_close(found, torch.stack([function(*member) for member in members]))


@pytest.mark.parametrize(("name", "slope"), [*zip(POWERS, [0.25, -4, -4], strict=True)])
@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_the_mask_does_not_hide_the_derivative_in_dy(name, slope, transform):
    found = transform(getattr(tfops, name), 1)(torch.tensor([2.0]), torch.tensor([0.0]))
    assert found.item() == slope


@pytest.mark.parametrize("name", POWERS)
@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_where_dy_is_zero_the_derivative_in_y_is_too(name, transform):
    y = torch.tensor([0.0, INF, torch.nan, 2.0])
    assert not transform(getattr(tfops, name))(y, torch.zeros(4)).any()


@pytest.mark.parametrize(
    ("name", "second"), [("sqrt", -0.25), ("rsqrt", 0.75), ("reciprocal", 2.0)]
)
def test_an_unused_singular_point_stays_out_of_the_hessian(name, second):
    found = hessian(lambda x: getattr(tfops, name)(x)[1])(torch.tensor([0.0, 1.0]))
    assert found[1].tolist() == [0, second]
    assert found[0, 1] == 0


def all_thirteen(a, b):
    table = torch.stack([a, b], 1)
    return *(getattr(tfops, name)(a, b) for name in GRADIENTS), tfops.bias_add_grad(table[300:])


def test_compiled_graphs_hold_only_torchs_ops():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def loss(a, b):
        parts = *all_thirteen(a, b), tfops.sqrt(a), tfops.pow(a, b)
        return sum(part.sum() for part in parts)

    args = [torch.rand(400, requires_grad=True) for _ in range(2)]
    compiled = torch.compile(loss, fullgraph=True, backend=aot_autograd(fw_compiler=record))
    assert_close(torch.autograd.grad(compiled(*args), args), torch.autograd.grad(loss(*args), args))
    assert len(graphs) == 2
    assert not any("tfops" in str(node.target) for graph in graphs for node in graph.graph.nodes)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(
            pytest.param(dtype, marks=pytest.mark.exhaustive)
            for dtype in (torch.float64, torch.bfloat16, torch.float16)
        ),
    ],
)
def test_inductor_agrees_with_the_kernels_at_special_values(dtype, device):
    args = [x.to(device) for x in mixed_pairs(dtype)]
    found = torch.compile(all_thirteen, fullgraph=True)(*args)
    assert_close(found, all_thirteen(*args), equal_nan=True)


def test_masks_survive_compiling_and_exporting():
    class Model(torch.nn.Module):
        def forward(self, x, dy):
            return tfops.sqrt(x)[1] + tfops.sqrt_grad(x[1], dy)

    args = torch.tensor([0.0, 4.0], requires_grad=True), torch.tensor(0.0, requires_grad=True)
    program = torch.export.export(Model(), args)
    for model in (
        torch.compile(Model(), fullgraph=True, backend="aot_eager"),
        program.module(),
        program.run_decompositions().module(),
    ):
        assert [x.tolist() for x in torch.autograd.grad(model(*args), args)] == [[0, 0.25], 0.125]


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_a_compiled_negative_integer_exponent_is_an_error(backend):
    compiled = torch.compile(tfops.pow, fullgraph=True, backend=backend)
    assert compiled(torch.tensor([2, 3]), torch.tensor([3, 0])).tolist() == [8, 1]
    with pytest.raises(RuntimeError, match="pow: y must not be negative"):
        compiled(torch.tensor([2, 3]), torch.tensor([3, -1]))


def test_numbers_as_operands_compile_once_and_exactly():
    def function(x, scale, count):
        powers = tfops.pow(x, 2) + tfops.pow(2, x) + tfops.pow(x, 0.5)
        return powers, tfops.realdiv(x, scale), tfops.realdiv(x, count), tfops.realdiv(x, len(x))

    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for size in range(3, 8):
        x, scale, count = torch.rand(size, dtype=torch.float64), size / 10, size * 10**9
        expected = x**2 + 2**x + x.sqrt(), x / scale, x / count, x / size
        assert_close(compiled(x, scale, count), expected, rtol=1e-14, atol=0)
    assert backend.frame_count == 1


@pytest.mark.parametrize("value", [3 * 10**9, [3 * 10**9, 7]])
def test_a_symbolic_int_keeps_64_bits(value):
    compiled = torch.compile(tfops.relu, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(value).tolist() == value


@pytest.mark.parametrize("count", [-1, np.int64(256)])
def test_a_compiled_number_that_does_not_fit_is_refused(count):
    compiled = torch.compile(tfops.right_shift, backend="aot_eager")
    with pytest.raises((ValueError, RuntimeError), match=r"y must fit in torch\.uint8"):
        compiled(torch.tensor([200], dtype=torch.uint8), count)


@pytest.mark.parametrize("strict", [False, True])
def test_a_size_as_an_operand_stays_symbolic_in_an_export(strict):
    class Model(torch.nn.Module):
        def forward(self, x):
            return tfops.realdiv(x, x.shape[0])

    shapes = ([torch.export.Dim("rows")],)
    program = torch.export.export(Model(), (torch.ones(3),), dynamic_shapes=shapes, strict=strict)
    assert program.module()(torch.ones(4)).tolist() == [0.25] * 4


@pytest.mark.parametrize("transform", [jacrev, jacfwd])
def test_a_second_derivative_of_a_complex_reciprocal_under_vmap(transform):
    second = transform(transform(lambda r: tfops.reciprocal(torch.complex(r, 2 * r)).real))
    assert_close(vmap(second)(torch.tensor([1.0, 2.0])), torch.tensor([0.4, 0.05]))


def test_the_result_of_relu6_may_change_in_place():
    x = torch.tensor([-1.0, 1.0, 7.0], requires_grad=True)
    assert torch.autograd.grad(tfops.relu6(x).add_(1).sum(), x)[0].tolist() == [0, 1, 0]


def test_a_learned_scalar_beside_a_large_tensor():
    large, two = torch.rand(40_000, dtype=torch.float64) + 0.5, torch.tensor(2.0).double()
    assert torch.equal(tfops.pow(large, two.clone().requires_grad_()), large * large)
    options = {"vectorize": True, "outer_jacobian_strategy": "forward-mode"}
    found = torch.autograd.functional.hessian(
        lambda y: tfops.realdiv(large, y).sum(), two, **options
    )
    assert_close(found, large.sum() / 4)
