"""jacobian and batch_jacobian."""

import subprocess
import sys
import warnings

import pytest
import torch
from torch.autograd import gradcheck
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops._torch import retained

each_way = pytest.mark.parametrize(
    "options", [{}, {"parallel_iterations": 2}, {"use_pfor": False}], ids=str
)


@pytest.fixture(autouse=True)
def _a_loop_is_an_error():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* used a loop")
        yield


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@each_way
def test_nested_and_unconnected_inputs(options):
    matrix, vector, unused = leaf(3, 2), leaf(2), leaf(4)
    found = tfops.jacobian(matrix @ vector, {"used": (matrix, vector), "not": unused}, **options)
    by_matrix = torch.eye(3)[:, :, None] * vector
    assert_close(found, {"used": (by_matrix, matrix), "not": None})


@each_way
def test_an_input_that_is_not_a_leaf_and_a_graph_that_is_kept(options):
    x = leaf(3)
    doubled = 2 * x
    y = doubled.sin()
    assert_close(tfops.jacobian(y, doubled, **options), doubled.cos().diag())
    assert x.grad is None
    y.sum().backward()
    assert_close(x.grad, 2 * doubled.cos())


@each_way
@pytest.mark.parametrize("name", ["jacobian", "batch_jacobian"])
def test_the_result_is_differentiable_in_everything_behind_it(name, options):
    def penalty(x, weights):
        y = tfops.sigmoid(tfops.unsorted_segment_prod((x @ weights).T, [0, 1, 1, 2], 3)).T
        return getattr(tfops, name)(y, x, **options).square().sum() + y.sum()

    args = leaf(2, 3), leaf(3, 4)
    assert gradcheck(penalty, args)
    expected = torch.autograd.grad(penalty(*args), args, retain_graph=True)
    penalty(*args).backward()  # which frees the graph as it goes
    assert_close([arg.grad for arg in args], expected)


@each_way
def test_a_hessian(options):
    x = leaf(3)
    found = tfops.jacobian(tfops.jacobian(x**3, x, **options), x, **options)
    assert_close(found, torch.diag_embed(torch.diag_embed(6 * x)))


@each_way
def test_under_no_grad_nothing_is_recorded(options):
    x = leaf(3)
    y = x.exp()
    with torch.no_grad():
        found = tfops.jacobian(y, x, **options)
    assert not found.requires_grad
    assert_close(found, y.diag())


def test_chunks_do_not_keep_their_intermediate_results():
    x, storages = leaf(3), []
    hidden = (x @ leaf(3, 50)).tanh()
    hidden.register_hook(
        lambda grad: storages.append(
            StorageWeakRef(torch.func.debug_unwrap(grad).untyped_storage())
        )
    )
    found = tfops.jacobian(hidden @ leaf(50, 6), x, parallel_iterations=2)
    assert found.requires_grad
    assert [storage.expired() for storage in storages] == [True] * 3


@each_way
@pytest.mark.parametrize(("shape", "result"), [((), ()), ((0, 2), (0, 2, 0, 2))])
def test_scalars_and_empty_tensors(shape, result, options):
    x = leaf(*shape)
    assert_close(tfops.jacobian(3 * x, x, **options), torch.full(result, 3.0).double())


@each_way
@pytest.mark.parametrize("shape", [(3,), (0, 2), (3, 0)])
def test_batches_of_scalars_and_of_nothing(shape, options):
    x = leaf(*shape)
    expected = torch.full((*shape, *shape[1:]), 3.0).double()
    assert_close(tfops.batch_jacobian(3 * x, x, **options), expected)


def test_a_constant_output():
    assert tfops.jacobian(torch.ones(2), [leaf(2)]) == [None]
    assert tfops.batch_jacobian(leaf(2, 3), leaf(2, 3)) is None


def test_a_backward_pass_that_vmap_refuses():
    x = leaf(2)
    y = 2 * x
    y.register_hook(lambda grad: torch.tensor(grad.tolist(), dtype=grad.dtype))
    with pytest.warns(UserWarning, match="jacobian used a loop") as caught:
        assert tfops.jacobian(y, x).tolist() == [[2, 0], [0, 2]]
    assert [warning.filename for warning in caught] == [__file__]


def test_a_sparse_gradient():
    table = leaf(3, 1)
    rows = torch.nn.functional.embedding(torch.tensor([2, 0]), table, sparse=True)
    assert tfops.jacobian(rows, table, use_pfor=False).squeeze().tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("jacobian", (leaf(2), torch.ones(3)), ValueError, r"must require grad.* shape \[3\]"),
        ("jacobian", (torch.sin, leaf(2)), TypeError, "output must be a tensor, got builtin"),
        ("jacobian", (leaf(2), [1.0]), TypeError, "inputs must be a tensor, got float"),
        ("batch_jacobian", (leaf(2), leaf(3)), ValueError, r"got shapes \[2\] and \[3\]"),
        ("batch_jacobian", (leaf(), leaf()), ValueError, "the same first dimension"),
    ],
)
def test_messages(name, args, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(tfops, name)(*args)


def test_inside_a_map_it_loops():
    x, weights = leaf(3, 2), leaf(2)
    y = x @ weights
    assert_close(tfops.pfor(lambda i: tfops.jacobian(y[i], weights), 3), x)
    found = tfops.vectorized_map(lambda row: tfops.jacobian(row * row, row), x, warn=False)
    assert_close(found, torch.diag_embed(2 * x))


def test_inside_a_transform_it_is_right_or_raises():
    x, weights = torch.randn(3, 2).double(), leaf(2)
    second = torch.func.grad(lambda row: tfops.jacobian(row**3, row).sum())
    assert_close(torch.vmap(second)(x), 6 * x)
    for transform in torch.func.jacrev, torch.func.jacfwd:
        with pytest.raises(RuntimeError, match="transform hides how output depends on inputs"):
            transform(lambda row: tfops.jacobian(row * weights, weights))(x[0])


def test_a_path_inside_a_compiled_graph_is_not_taken_for_none():
    torch.compiler.reset()
    hidden, cubed = torch.compile(lambda x: (h := 2 * x, h**3), backend="aot_eager")(leaf(2))
    assert_close(tfops.jacobian(hidden.sin(), hidden), hidden.cos().diag())
    for output in cubed, cubed + hidden:
        with pytest.raises(RuntimeError, match="inputs comes from a compiled graph"):
            tfops.jacobian(output, hidden)


PEAK_GROWTH = """
import re, torch, torch_tfops as tfops
from pathlib import Path

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10

x, w = torch.randn(2, requires_grad=True), torch.randn(10_000, 2)
tfops.jacobian((w[:4] * x).sum(1).sin(), x, parallel_iterations=2).sum().backward()
before = peak()
found = tfops.jacobian((w * x).sum(1).sin(), x, parallel_iterations=64)
print(peak() - before)
torch.testing.assert_close(found, (w @ x).cos().unsqueeze(1) * w)
"""


def test_the_heap_does_not_grow_with_the_chunks():
    """In a process of its own, whose peak no other test has raised. All chunks take 1,200 MB."""
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH])) < 100


@pytest.mark.parametrize("options", [{}, {"parallel_iterations": 1}, {"use_pfor": False}], ids=str)
@pytest.mark.parametrize("function", [tfops.jacobian, tfops.batch_jacobian])
def test_a_retained_gradient_is_left_alone(function, options):
    x = torch.tensor([[1.0, 2.0]], requires_grad=True)
    hidden = 3 * x
    hidden.retain_grad()
    out = hidden.square()
    for passes in 1, 2:
        assert function(out, x, **options).view(2, 2).tolist() == [[18, 0], [0, 36]]
        out.sum().backward(retain_graph=True)
        assert hidden.grad.tolist() == [[6 * passes, 12 * passes]]
    hidden.grad = None
    function(out, x, **options).sum().backward()  # which is 6 * hidden
    assert hidden.grad.tolist() == [[6, 6]]


def test_a_gradient_that_was_retained_before_the_first_jacobian(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "retain_grad", torch._C.TensorBase.retain_grad)
    retained._start_noting.cache_clear()
    x = torch.ones(2, requires_grad=True)
    hidden = 3 * x
    hidden.retain_grad()
    tfops.jacobian(hidden.square(), x)
    retained._start_noting.cache_clear()
    assert hidden.grad is None
