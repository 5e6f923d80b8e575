"""`nn.EmbeddingBag` beside torch's, on seeded cases and on its edges."""

import contextlib
import copy
import inspect
import pickle
import random

import pytest
import torch
from torch.nn import functional
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close

import torch_tfops as tfops
from torch_tfops.embedding._primitives import Bags
from torch_tfops.segment._edges._sparse_primitives import Distinct

KINDS = tfops.nn.EmbeddingBag, torch.nn.EmbeddingBag
# Under any mode, a call takes the long way, with all its checks.
each_way = pytest.mark.parametrize("way", [contextlib.nullcontext, BaseTorchFunctionMode])


def random_case(seed, device):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    rows, width, bags = pick([1, 5, 3000]), pick([1, 3, 40]), pick([1, 4, 90])
    mode, form = pick(["sum", "mean", "max"]), pick(["starts", "bounds", "matrix", "jagged"])
    options = {
        "mode": mode,
        "sparse": mode != "max" and pick([False, True]),
        "padding_idx": pick([None, 0, -1]),
        "max_norm": pick([None, None, 1.5]),
        "norm_type": pick([1, 2, 2.5, float("inf")]),
        "include_last_offset": form == "bounds" or (form != "starts" and pick([False, True])),
    }
    sizes = torch.full((bags,), 3) if form == "matrix" else torch.randint(6, (bags,))
    sizes[pick(range(bags))] = 3
    bounds = functional.pad(sizes.cumsum(0), (1, 0)).to(device, pick([torch.int32, torch.int64]))
    input = torch.randint(rows, (int(bounds[-1]),)).to(bounds)
    weights = torch.randn(input.shape, dtype=torch.float64, device=device, requires_grad=True)
    shaped = {
        "matrix": lambda x: x.view(bags, 3),
        "jagged": lambda x: torch.nested.nested_tensor_from_jagged(x, bounds),
    }.get(form, lambda x: x)
    is_weighted = mode == "sum" and pick([False, True])

    def arguments():
        offsets = {"starts": bounds[:-1], "bounds": bounds}.get(form)
        return shaped(input), offsets, shaped(weights) if is_weighted else None

    table = torch.randint(-2, 3, (rows, width)).to(device, torch.float64)  # with many ties
    if options["max_norm"]:  # whose rounding would break them
        table = torch.randn_like(table)
    return table, options, arguments, weights


@each_way
def test_seeded_cases_match_torch(way, device):
    for seed in range(100):
        table, options, arguments, weights = random_case(seed, device)
        results = []
        for kind in KINDS:
            layer = kind.from_pretrained(table.clone(), freeze=False, **options)
            with way():
                with torch.no_grad():
                    inferred = layer(*arguments())
                out = layer(*arguments())
            upstream = torch.arange(out.numel()).to(out).view_as(out).cos()
            grads = torch.autograd.grad(
                out, (layer.weight, weights), upstream, materialize_grads=True
            )
            assert grads[0].is_sparse == options["sparse"]
            results.append((out, inferred, layer.weight, grads[0].to_dense(), grads[1]))
        assert_close(*results, msg=f"seed {seed}, {options}: {{}}".format)


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("rows", [4, 40])
def test_scale_grad_by_freq(mode, rows, device):
    """Torch's CPU kernel divides by another index's count, so `embedding` is the reference."""
    table = torch.randn(rows, 2, dtype=torch.float64, device=device)
    table[3, 0] = torch.inf
    input = torch.tensor([[1, 1, 3], [2, 1, 3]], device=device)

    def ours(table):
        return tfops.embedding_bag(input, table, scale_grad_by_freq=True, mode=mode)

    def theirs(table):
        return getattr(functional.embedding(input, table, scale_grad_by_freq=True), mode)(1)

    upstream = torch.randn_like(table[:2])
    found, expected = (torch.func.vjp(function, table) for function in (ours, theirs))
    assert_close((found[0], found[1](upstream)), (expected[0], expected[1](upstream)))
    assert_close(torch.func.jacfwd(ours)(table), torch.func.jacrev(ours)(table))
    tables = torch.stack([table, table])
    assert_close(
        torch.func.vjp(torch.vmap(ours), tables)[1](upstream.expand(2, 2, 2))[0][1],
        *found[1](upstream),
    )


def test_it_has_the_interface_of_torch():
    ours, theirs = (kind(5, 2, padding_idx=-2, max_norm=3.0) for kind in KINDS)
    assert isinstance(ours, torch.nn.EmbeddingBag)  # DistributedDataParallel asks
    assert repr(ours) == repr(theirs)
    assert ours.weight[3].tolist() == [0, 0]
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())
    assert type(KINDS[0].from_pretrained(torch.ones(1, 1))) is KINDS[0]
    for pair in (ours.forward, theirs.forward), (tfops.embedding_bag, functional.embedding_bag):
        found, expected = (inspect.signature(function).parameters.values() for function in pair)
        assert [(p.name, p.default) for p in found] == [(p.name, p.default) for p in expected]


@pytest.mark.parametrize(
    "optimiser",
    [
        lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
        lambda parameters: torch.optim.Adagrad(parameters, 0.1),
        lambda parameters: torch.optim.SparseAdam(parameters, 0.1),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_optimisers_take_the_steps_of_torch(optimiser, device):
    table, inputs = torch.randn(30, 3).double(), torch.randint(30, (6, 4, 3)).to(device)
    tables = []
    for kind in KINDS:
        layer = kind.from_pretrained(table.clone(), False, sparse=True, padding_idx=2).to(device)
        steps = optimiser(layer.parameters())
        for step, input in enumerate(inputs):
            layer(input).sin().sum().backward()
            if step % 3:  # or the next gradient is added to this one
                steps.step()
                steps.zero_grad(set_to_none=step % 2)
        tables.append(layer.weight)
    assert_close(*tables)


def test_a_stored_gradient_is_flagged_as_coalesced_only_if_it_is():
    layer, input = tfops.nn.EmbeddingBag(5, 1, mode="sum", sparse=True), torch.tensor([[3, 1, 3]])
    for each in layer, copy.deepcopy(layer):
        each(input).sum().backward()
        assert each.weight.grad.indices().tolist() == [[1, 3]]
    layer = pickle.loads(pickle.dumps(layer))
    layer(input)
    functional.embedding(input, layer.weight, sparse=True).sum().backward()
    assert not layer.weight.grad.is_coalesced()


@each_way
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_nothing_to_look_up(way, mode, device):
    table = torch.ones(2, 3, device=device, requires_grad=True)
    nothing = torch.zeros(0, dtype=torch.int64, device=device)
    for input, offsets, bags in [
        (nothing, nothing, 0),
        (nothing, nothing.new_zeros(2), 2),
        (nothing.view(2, 0), None, 2),
        (nothing.view(0, 2), None, 0),
        (nothing.new_ones(2, 2), None, 2),
    ]:
        for sparse in {False, mode != "max"}:
            with way():
                out = tfops.embedding_bag(
                    input, table, offsets, mode=mode, sparse=sparse, padding_idx=1
                )
            assert_close(out, table.new_zeros(bags, 3))
            assert not torch.autograd.grad(out.sum(), table)[0].to_dense().any()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_max_keeps_infinities_and_any_nan(requires_grad):
    table = torch.tensor([[-torch.inf], [torch.nan], [1.0]], requires_grad=requires_grad)
    out = tfops.embedding_bag([[0, 0], [1, 2], [2, 1]], table, mode="max")
    assert_close(out[:, 0], table[[0, 1, 1], 0], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{"sparse": True}, {"mode": "max"}, {"scale_grad_by_freq": True}]
)
def test_half_gradients_are_rounded_once(dtype, options, device):
    table = torch.ones(1, 1, dtype=dtype, device=device, requires_grad=True)
    out = tfops.embedding_bag(
        torch.zeros(8192, 1, dtype=torch.int64, device=device), table, **options
    )
    (grad,) = torch.autograd.grad(out, table, torch.ones_like(out))
    assert grad.to_dense().item() == (1 if "scale_grad_by_freq" in options else 8192)


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": [0, 1, 4]}, IndexError, "input has 4 at position 2, but weight has 4 rows"),
        ({"input": [0, -1, 2]}, IndexError, "input has -1 at position 1"),
        ({"input": [0.0, 1.0, 2.0]}, ValueError, "input must be integers, got torch.float32"),
        ({"input": [[[0]]]}, ValueError, r"input must be 1-D or 2-D, got shape \[1, 1, 1\]"),
        ({"input": [[0]]}, ValueError, "offsets must be None"),
        ({"offsets": None}, ValueError, "a 1-D input needs offsets"),
        ({"offsets": []}, ValueError, "offsets must start at 0, but has no elements"),
        ({"offsets": [[0]]}, ValueError, "offsets must be 1-D"),
        ({"offsets": [1, 2]}, ValueError, "offsets has 1 at position 0, but offsets must start"),
        ({"offsets": [0, 2, 1]}, ValueError, "offsets has 1 at position 2, after 2, but"),
        ({"offsets": [0, 4]}, ValueError, "offsets has 4 at position 1, but input has length 3"),
        ({"include_last_offset": True}, ValueError, "has 2 at position 1, but the last offset"),
        ({"per_sample_weights": [1.0]}, ValueError, r"input's shape, \[3\], got \[1\]"),
        ({"per_sample_weights": [1.0] * 3, "mode": "mean"}, NotImplementedError, "needs mode sum"),
        ({"padding_idx": 4}, IndexError, "padding_idx is 4, but weight has 4 rows"),
        ({"mode": "min"}, ValueError, "mode must be sum, mean or max, got 'min'"),
        ({"mode": "max", "sparse": True}, ValueError, "sparse=True needs mode sum or mean"),
        ({"sparse": True, "scale_grad_by_freq": True}, NotImplementedError, "needs sparse=False"),
    ],
)
def test_errors_name_their_cause_and_leave_the_table(change, error, message, max_norm):
    table = torch.ones(4, 2, requires_grad=True)
    given = {"input": [0, 1, 2], "offsets": [0, 2], "mode": "sum", **change}
    given = {
        name: torch.tensor(value, dtype=None if value else torch.int64)
        if type(value) is list
        else value
        for name, value in given.items()
    }
    with pytest.raises(error, match=f"embedding_bag: .*{message}"):
        tfops.embedding_bag(weight=table, max_norm=max_norm, **given)
    assert table.eq(1).all()


@pytest.mark.kernel
@pytest.mark.parametrize("threads", [1, 3])
def test_the_kernels_match_their_portable_forms_at_size(threads, set_threads):
    set_threads(threads)
    length = 150_000
    offsets = functional.pad(torch.randint(length + 1, (40_000,)).sort().values, (1, 1))
    offsets[-1] = length
    for rows, padding in (3, 1), (70_000, None), (2**32 - 1, None):
        input = torch.randint(rows, (length, 2))[:, 0]
        arguments = input, offsets, rows > 3, padding, "op"
        found = Bags.op(*arguments)
        assert_close(found, Bags.portable(*arguments))
        arguments = input, found[0], rows, "op"
        assert_close(Distinct.op(*arguments), Distinct.portable(*arguments))
