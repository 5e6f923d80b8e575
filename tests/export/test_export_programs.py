"""Whole programs: what `lower` keeps, what it refuses, and what they become in ONNX."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import torch_tfops as tfops
from tests.helpers.export.programs import Call, Onnx, export, targets
from torch_tfops.export import lower

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

T = torch.tensor


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = torch.nn.Parameter(torch.randn(3, 3, 2, 4))
        self.norm = tfops.nn.BatchNormalization(num_features=4)
        self.norm.set_weights(torch.rand(4, 4) + 0.5)
        self.pool = tfops.nn.MaxPool2d(3, 2, "same")

    def forward(self, x):
        x = self.pool(tfops.relu(self.norm(tfops.conv2d(x, self.filters, 1, "SAME"))))
        return tfops.avg_pool2d(x, 2, 1, "SAME")


@pytest.mark.parametrize("is_direct", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_network_becomes_onnxs_own_operators(is_direct):
    network, args = Network().eval(), (torch.randn(2, 9, 8, 2),)
    shapes = [dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)]
    if is_direct:
        model = Onnx(network, args, dynamic_shapes=shapes)
    else:
        model = Onnx(lower(torch.export.export(network, args, dynamic_shapes=shapes)))
    assert {"Conv", "BatchNormalization", "MaxPool", "AveragePool"} <= set(model.operators)
    for x in torch.randn(3, 12, 7, 2), torch.randn(1, 1, 2, 2):
        assert_close(model(x)[0], network(x), rtol=1e-5, atol=1e-5)


def with_every_check(x, ids, ordered, indices, offsets, index):
    return (
        tfops.unsorted_segment_sum(x, ids, 3),
        tfops.sparse_segment_sum(x, indices, ordered),
        tfops.segment_reduce(x, tfops.Segments.from_offsets(offsets), "sum"),
        torch.ops.tfops.tensor_array_read(x, index),
    )


def good_arguments(rows):
    ids, x = torch.arange(rows), torch.randint(9, (rows, 8)).float()
    return [x, ids % 4 - 1, ids // 2, ids.flip(0), T([0, 1, 1, rows]), T(1)]


def bad_arguments(rows):
    """With the words of each one's error."""
    for argument, position, value, words in [
        (1, 2, 3, "less than num_segments"),
        (2, 0, -1, "must not be negative"),
        (2, 3, 0, "must not decrease"),
        (3, 1, -1, "rows of data"),
        (3, 1, rows, "rows of data"),
        (4, 0, 1, "must start at 0"),
        (4, 1, 2, "must not decrease"),
        (5, ..., -1, "out of range"),
        (5, ..., rows, "out of range"),
    ]:
        args = good_arguments(rows)
        args[argument][position] = value
        yield args, words


@pytest.fixture(scope="module")
def checking():
    return lower(export(with_every_check, good_arguments(6)))


def test_a_bad_id_is_an_error_in_torch_and_in_onnx(checking):
    in_torch, in_onnx = checking.module(), Onnx(checking)
    for rows in 9, 50_000:
        args = good_arguments(rows)
        for model in in_torch, in_onnx:
            assert_close(model(*args), with_every_check(*args))
    for args, words in bad_arguments(9):
        with pytest.raises(RuntimeError, match=words):
            in_torch(*args)
        with pytest.raises(Exception, match="out of data bounds"):
            in_onnx(*args)


WITHOUT_US = """
import sys, torch
sys.modules["torch_tfops"] = None
path, data = sys.argv[1:]
good, expected, bad = torch.load(data)
torch.set_num_threads(2)
is_package = "package" in path
model = torch._inductor.aoti_load_package(path) if is_package else torch.export.load(path).module()
torch.testing.assert_close(model(*good), expected)
for args in bad:
    try:
        model(*args)
    except RuntimeError:
        print("refused")
"""


@pytest.mark.parametrize("name", ["program", pytest.param("package", marks=pytest.mark.exhaustive)])
def test_it_runs_without_us_and_survives_a_bad_id(name, checking, tmp_path, set_threads):
    path, data, rows = tmp_path / f"{name}.pt2", tmp_path / "data.pt", 50_000
    if name == "program":
        torch.export.save(checking, path)
    else:
        set_threads(2)
        large = lower(export(with_every_check, good_arguments(rows + 2)))  # so that it has threads
        torch._inductor.aoti_compile_and_package(large, package_path=str(path))
    good, bad = good_arguments(rows), [args for args, _ in bad_arguments(rows)]
    torch.save((good, with_every_check(*good), bad), data)
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_US, path, data], text=True)
    assert output.split() == ["refused"] * len(bad)


def test_a_sorted_softmax_exports_without_its_number_of_segments():
    def model(x, ids):
        return tfops.segment_softmax(x, ids), tfops.segment_log_softmax(x, ids)

    module = export(model, [torch.randn(5), T([0, 0, 1, 3, 3])]).module()
    expected = T([0.5, 0.5, 1])
    assert_close(module(T([2.0, 2.0, 7.0]), T([1, 1, 8])), (expected, expected.log()))


def test_the_last_bag_ends_with_an_input_of_any_length():
    layer = tfops.nn.EmbeddingBag.from_pretrained(T([[1.0], [10.0], [100.0]]), mode="sum")
    program = lower(export(layer, [T([0, 1, 2]), T([0, 2])]), differentiable=False)
    assert program.module()(T([2, 0, 1, 1, 0]), T([0, 1, 1])).tolist() == [[100], [0], [22]]


def gradient_of(function, x):
    return torch.autograd.grad(sum(y.sin().sum() for y in tree_leaves(function(x))), x)


def test_the_rest_of_the_model_keeps_its_gradients():
    def model(x):
        with torch.no_grad():
            scale = tfops.softplus(x)
        y = torch.zeros_like(x)
        y[1] = x[0] * 3
        return scale * y * x.detach(), tfops.vectorized_map(tfops.selu, x)

    x = torch.randn(3, 2, requires_grad=True)
    program = torch.export.export(Call(model), (x,))
    before, lowered = str(program), lower(program)
    assert str(program) == before
    assert all(target.startswith("aten.") for target in targets(lowered))
    assert_close(gradient_of(lowered.module(), x), gradient_of(model, x))


def test_a_change_that_autograd_does_not_see_is_refused():
    def model(x):
        y = tfops.sin(x)
        with torch.no_grad():
            y.round_()
        return y

    x = torch.randn(3, requires_grad=True)
    program = torch.export.export(Call(model), (x,))
    with pytest.raises(NotImplementedError, match=r"changes sin in place.*differentiable=False"):
        lower(program)
    found = lower(program, differentiable=False).module()(x)
    assert not found.requires_grad
    assert_close(found, x.detach().sin().round())


def test_a_layer_in_training_moves_its_statistics():
    ours, copy = (tfops.nn.BatchNormalization(num_features=2, momentum=0.5) for _ in range(2))
    x = torch.randn(5, 2, requires_grad=True)
    module = lower(torch.export.export(copy, (x,))).module()
    for _ in range(2):
        assert_close(gradient_of(module, x), gradient_of(ours, x))
    assert_close(module.state_dict(), dict(ours.state_dict()))
    assert not module.moving_mean.requires_grad


def test_a_large_mean_does_not_cancel_in_onnx():
    def normalized(x):
        return tfops.batch_normalization(x, [1e7], [1 / 9], None, None, 1e-9)

    x = T([[1e7 + 1], [1e7 - 2]])
    assert_close(Onnx(Call(normalized), (x,))(x)[0], T([[3.0], [-6.0]]))


@pytest.mark.exhaustive
def test_a_mean_of_large_integers_is_exact_in_onnx():
    x, ids = T([2**55 + 1, 2**55 + 4, -(2**40) - 1, 0]), T([0, 0, 1, 1])
    (found,) = Onnx(Call(tfops.segment_mean), (x, ids))(x, ids)
    assert found.tolist() == [2**55 + 2, -(2**39)]


def test_the_torch_ops_that_onnx_export_lacks():
    def model(x, counts):
        strides = counts.new_ones(5).cumsum(0).cumprod(0)
        ordered = x.sort(stable=True, descending=True, dim=0)
        return *ordered, counts.argsort(stable=True), counts.prod(), strides

    def arguments(rows):
        return torch.randint(3, (rows, 2)).float(), torch.randint(1, 3, (rows,))

    lowered = lower(export(model, arguments(4)))
    for run in lowered.module(), Onnx(lowered):
        for args in arguments(40), arguments(1):
            assert_close(run(*args), model(*args))
    x, counts = arguments(40)
    args = x.masked_fill(x == 1, torch.nan), counts
    assert_close(lowered.module()(*args), model(*args), equal_nan=True)


def test_only_a_program_is_taken():
    with pytest.raises(TypeError, match=r"must be an ExportedProgram, such as .* got Network"):
        lower(Network())
