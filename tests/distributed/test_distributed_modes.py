"""DTensors under the compiler, the transforms and the grad modes, and beside plain tensors."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.distributed.checks import check, place, whole
from tests.helpers.distributed.ranks import on_ranks


def model(x, scale, ids):
    y, _, _ = tfops.fused_batch_norm(x, scale, scale)
    rows = tfops.avg_pool(tfops.max_pool(tfops.selu(y), 2, 1, "SAME"), 3, 3, "VALID")
    return tfops.unsorted_segment_max(rows, ids, 3, empty_value=0) + tfops.segment_mean(
        rows, ids, 3
    )


def sample(rows=5):
    x, scale = torch.randn(rows, 3, 3, 2).double(), torch.randn(2).double()
    return x, scale, torch.arange(rows) // 4


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", None, marks=pytest.mark.exhaustive),
        pytest.param("aot_eager", True, marks=pytest.mark.exhaustive),
        pytest.param("inductor", False, marks=pytest.mark.exhaustive),
    ],
)
@on_ranks(2)
def test_compile(mesh, backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        for rows in (5,) if dynamic is False else (7, 10, 9):
            x, scale, ids = sample(rows)
            found = []
            for function, placement in (compiled, Shard(0)), (model, None):
                leaves = [t.detach().requires_grad_() for t in (place(x, mesh, placement), scale)]
                out = whole(function(*leaves, place(ids, mesh, placement)))
                found.append([out, *map(whole, torch.autograd.grad(out.sin().sum(), leaves))])
            assert_close(*found)


@pytest.mark.exhaustive
@on_ranks(2)
def test_a_compiled_layer_moves_its_statistics(mesh):
    layer = tfops.nn.BatchNormalization(num_features=1)
    x = place(torch.tensor([[1.0], [5.0]]), mesh, Shard(0))
    with torch.no_grad():
        torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_close(list(layer.buffers()), [torch.tensor([0.03]), torch.tensor([1.03])])


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
@on_ranks(2)
def test_without_autograd(mesh, mode):
    x, scale, ids = sample()
    with getattr(torch, mode)():
        sharded = place(x, mesh, Shard(0))
        assert_close(whole(model(sharded, scale, ids)), model(x, scale, ids))
        op = torch.ops.tfops.segment_mean
        assert_close(whole(op(sharded, ids)), op(x, ids))


@on_ranks(2)
def test_func_transforms(mesh):
    x, scale, ids = sample()
    sharded, replicated = place(x, mesh, Shard(0)), place(scale, mesh, Replicate())
    gradient = torch.func.grad(lambda *args: model(*args).sin().sum())
    assert_close(whole(gradient(sharded, replicated, ids)), gradient(x, scale, ids))
    batched = torch.vmap(lambda rows: tfops.unsorted_segment_mean(rows, ids, 3), 1)
    assert_close(whole(batched(sharded)), batched(x))


@on_ranks(2)
def test_forward_mode_is_refused(mesh):
    x, scale, ids = sample()
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError):
        model(place(x, mesh, Shard(0)), forward_ad.make_dual(scale, scale), ids)


@on_ranks(2)
def test_changes_in_place_never_spoil_a_gradient(mesh):
    data, ids = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0, 0, 1])
    sharded = place(data, mesh, Replicate()).requires_grad_()
    out = tfops.unsorted_segment_max(sharded, ids, 2)
    ids.zero_()
    assert whole(torch.autograd.grad(out.sum(), sharded)[0]).tolist() == [0, 1, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        tfops.unsorted_segment_max(sharded, ids, 2).add_(1).sum().backward()


@on_ranks(2)
def test_loops_carry_dtensors(mesh):
    def running_sums(rows):
        return tfops.scan(torch.add, rows), tfops.map_fn(torch.sin, rows)

    assert check(mesh, running_sums, [torch.randn(4, 3)], [Shard(1)]) == []


@on_ranks(2)
def test_two_meshes_are_refused(mesh):
    other = init_device_mesh("cpu", (1, 2))
    data, ids = place(torch.ones(2), mesh, Shard(0)), torch.zeros(2, dtype=torch.int64)
    with pytest.raises(ValueError, match="must share one mesh"):
        tfops.segment_sum(data, place(ids, other, [Replicate(), Shard(0)]))


def test_plain_calls_do_not_import_dtensor():
    program = (
        "import sys, torch, torch_tfops as tfops\n"
        "tfops.segment_sum(torch.ones(1, requires_grad=True), [0]).backward()\n"
        "assert 'torch.distributed.tensor' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@on_ranks(2)
def test_the_example_in_the_docs(mesh):
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["means"].to_local().tolist() == [3, 4]
