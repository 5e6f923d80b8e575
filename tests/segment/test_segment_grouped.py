"""`Segments` and `segment_reduce`: arguments, errors, derivatives and transforms."""

import copy
import io
import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_tfops as tfops
from tests.helpers.segment.messages import FUSED, Calls, graph, looped, with_gradients
from torch_tfops._core.primitive import PRIMITIVES

KINDS = ("mean", "prod", "max")


def inputs(device, size=0, dtype=torch.float64):
    indices, ids = graph(3 + size, 7 + size, 4 + size, device)
    data = torch.randn(3 + size, 2, 2, dtype=dtype, device=device)
    return data, torch.rand(7 + size, 2, dtype=dtype, device=device) + 0.5, indices, ids


def passing(reduction, count=4):
    def step(data, weights, indices, ids):
        segments = ids if isinstance(ids, tfops.Segments) else tfops.Segments(ids, count)
        return tfops.segment_reduce(data, segments, reduction, indices=indices, weights=weights)

    return step


def test_offsets_and_ids_give_the_same_segments(device):
    segments = tfops.Segments.from_offsets(
        torch.tensor([0, 2, 2, 3], dtype=torch.int16, device=device)
    )
    assert (segments.segment_ids.tolist(), segments.num_segments) == ([0, 0, 2], 3)
    data = torch.tensor([1.0, 2.0, 4.0], device=device)
    assert tfops.segment_reduce(data, segments, "Mean").tolist() == [1.5, 0, 4]
    assert tfops.Segments.from_offsets([0]).num_segments == 0


def test_later_changes_to_the_ids_do_not_reach_it():
    ids, offsets = torch.tensor([0, 1]), torch.tensor([0, 1, 2])
    both = tfops.Segments(ids, 2), tfops.Segments.from_offsets(offsets)
    ids[0] = 1
    offsets[1] = 2
    for segments in both:
        assert tfops.segment_reduce([3.0, 4.0], segments, "sum").tolist() == [3, 4]
        assert segments.segment_ids.tolist() == [0, 1]


def test_moving_copying_and_saving():
    segments, file = tfops.Segments([1, 0, 1], 2), io.BytesIO()
    torch.save(segments, file)
    file.seek(0)
    for other in (
        segments.to("cpu"),
        segments.to(torch.half),
        copy.deepcopy(segments),
        torch.load(file),
    ):
        assert tfops.segment_reduce([1, 2, 4], other, "sum").tolist() == [2, 5]
    meta = tfops.segment_reduce(torch.empty(3, 5, device="meta"), segments.to(device="meta"), "max")
    assert (meta.shape, meta.is_meta) == ((2, 5), True)


@pytest.mark.parametrize(
    ("reduction", "options", "expected"),
    [
        ("max", {}, [-torch.inf, 0, 3]),
        ("min", {"empty_value": 7}, [-torch.inf, 7, 2]),
        ("mean", {"empty_value": -1}, [-torch.inf, -1, 2.5]),
        ("max", {"weights": [1, -1, -1], "empty_value": 7}, [-torch.inf, 7, -2]),
        ("logsumexp", {"empty_value": 0}, [-torch.inf, 0, 3.3132617]),
        ("logsumexp", {"indices": [1, 1, 1], "weights": [1, 2, 2]}, [2, -torch.inf, 4.6931472]),
        ("argmax", {"indices": [0, 2, 1]}, [0, -1, 1]),
        ("argmin", {"empty_value": 3}, [0, 3, 1]),
    ],
)
def test_small_cases(reduction, options, expected):
    found = tfops.segment_reduce(
        [-torch.inf, 2, 3], tfops.Segments([0, 2, 2], 3), reduction, **options
    )
    assert found.tolist() == pytest.approx(expected)


def test_weights_broadcast_over_trailing_ones():
    data, weights, indices, ids = inputs("cpu")
    expected = looped(data, ids, 4, "sum", indices, weights)
    assert_close(passing("sum")(data, weights[..., None], indices, ids), expected)
    assert_close(
        passing("sum")(data, weights.tolist(), indices.numpy(), ids.tolist()),
        expected,
        rtol=1e-14,
        atol=1e-14,
    )


TWO = tfops.Segments([0, 1], 2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tfops.Segments([0, 5], 2),
            IndexError,
            "Segments: segment_ids has 5 at position 1",
        ),
        (lambda: tfops.Segments([0], 0), IndexError, "has 0 at position 0"),
        (lambda: tfops.Segments([[0]], 2), ValueError, r"must be 1-D, got shape \[1, 1\]"),
        (lambda: tfops.Segments([0.5], 2), ValueError, "must be integers"),
        (lambda: tfops.Segments([0], -1), ValueError, "must not be negative, got -1"),
        (lambda: tfops.Segments([0], 2**40), ValueError, "at most 4294967295"),
        (lambda: tfops.Segments.from_offsets([]), ValueError, "has no elements"),
        (lambda: tfops.Segments.from_offsets([1, 2]), ValueError, "has 1 at position 0"),
        (lambda: tfops.Segments.from_offsets([0, 3, 2]), ValueError, "2 at position 2, after 3"),
        (
            lambda: tfops.Segments.from_offsets(torch.zeros(2, device="meta").long()),
            ValueError,
            "offsets cannot be on meta",
        ),
        (lambda: tfops.segment_reduce([1.0], [0], "sum"), TypeError, "must be a Segments"),
        (
            lambda: tfops.segment_reduce([1.0], TWO, "sum"),
            ValueError,
            "data has length 1, but segments has length 2",
        ),
        (
            lambda: tfops.segment_reduce([1.0, 2.0], TWO, "add"),
            ValueError,
            "one of sum, .* got 'add'",
        ),
        (
            lambda: tfops.segment_reduce([1.0], TWO, "sum", indices=[0]),
            ValueError,
            "indices has length 1",
        ),
        (
            lambda: tfops.segment_reduce([1.0], TWO, "max", indices=[0, -1]),
            IndexError,
            "segment_reduce: indices has -1 at position 1, but data has 1 rows",
        ),
        (
            lambda: tfops.segment_reduce([1.0], TWO, "argmax", indices=[0, 1]),
            IndexError,
            "indices has 1 at position 1",
        ),
        (
            lambda: tfops.segment_reduce([1, 2], TWO, "sum", weights=[1, 2]),
            ValueError,
            "floating-point data",
        ),
        (
            lambda: tfops.segment_reduce([1.0, 2.0], TWO, "sum", weights=[1]),
            ValueError,
            "weights has length 1",
        ),
        (
            lambda: tfops.segment_reduce(torch.ones(2, 3), TWO, "sum", weights=torch.ones(2, 2)),
            ValueError,
            r"got shape \[2, 2\]",
        ),
        (
            lambda: tfops.segment_reduce([1.0, 2.0], TWO.to("meta"), "sum"),
            ValueError,
            "segments must be on data's device",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("reduction", [*FUSED, "logsumexp"])
@pytest.mark.parametrize("weighted", [False, True])
def test_derivatives(reduction, weighted, device):
    data, weights, indices, ids = inputs(device)
    leaves = [data.requires_grad_(), *[weights.requires_grad_()] * weighted]

    def function(data, weights=None):
        return passing(reduction)(data, weights, indices, ids).clamp(min=-1e3)

    assert gradcheck(function, leaves, check_forward_ad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("reduction", KINDS)
def test_second_derivatives_at_zeros_and_ties(reduction, device):
    data, weights, indices, ids = inputs(device)
    data[0], weights = 0, weights.round()

    def loss(reduce):
        return lambda x, w: reduce(x, w).add(1).sin().sum()

    ours = loss(lambda x, w: passing(reduction)(x, w, indices, ids))
    expected = hessian(loss(lambda x, w: looped(x, ids, 4, reduction, indices, w)), (0, 1))(
        data, weights
    )
    assert_close(jacfwd(jacfwd(ours, (0, 1)), (0, 1))(data, weights), expected)
    with torch.no_grad():
        assert_close(hessian(ours, (0, 1))(data, weights), expected)


@pytest.mark.parametrize("reduction", KINDS)
@pytest.mark.parametrize("weighted", [False, True])
def test_vmap_over_any_arguments(reduction, weighted, device):
    step, members = passing(reduction), [inputs(device) for _ in range(3)]
    members = [(x, w if weighted else None, i % 3, ids) for x, w, i, ids in members]
    loss = grad(lambda *args: step(*args).sin().sum(), (0, 1) if weighted else 0)
    for in_dims in itertools.product([None, -1], [None, 0][: 1 + weighted], [None, 1], [None, 0]):
        if set(in_dims) == {None}:
            continue
        columns = list(zip(zip(*members, strict=True), in_dims, strict=True))
        batch = [parts[0] if dim is None else torch.stack(parts, dim) for parts, dim in columns]
        for function in step, loss:
            each = [
                function(*(parts[0 if dim is None else i] for parts, dim in columns))
                for i in range(3)
            ]
            assert_close(
                vmap(function, in_dims)(*batch), tree_map(lambda *parts: torch.stack(parts), *each)
            )


def test_segments_pass_into_and_out_of_vmap(device):
    data = torch.tensor([1.0, 2.0, 4.0], device=device)
    by_ids = vmap(lambda ids: tfops.Segments(ids, 2))(
        torch.tensor([[0, 0, 1], [1, -1, 1]], device=device)
    )
    by_offsets = vmap(tfops.Segments.from_offsets)(
        torch.tensor([[0, 2, 3], [0, 0, 3]], device=device)
    )
    total = vmap(lambda segments: tfops.segment_reduce(data, segments, "sum"))
    assert total(by_ids).tolist() == [[3, 4], [0, 5]]
    assert total(by_offsets).tolist() == [[3, 4], [0, 7]]
    with pytest.raises(ValueError, match=r"must all end alike, got \[2, 3\]"):
        vmap(tfops.Segments.from_offsets)(torch.tensor([[0, 2], [0, 3]]))


def test_a_bad_index_does_not_reach_the_next_member():
    lookup = vmap(lambda data, indices: tfops.segment_reduce(data, TWO, "sum", indices=indices))
    with pytest.raises(IndexError, match=r"has 2 at position 1 of batch member \[0\]"):
        lookup(torch.ones(2, 2), torch.tensor([[0, 2], [0, 1]]))


@pytest.mark.parametrize(
    ("reduction", "backend"),
    [("mean", "inductor"), ("max", "aot_eager"), ("prod", "aot_eager")]
    + [pytest.param(name, "inductor", marks=pytest.mark.exhaustive) for name in ("max", "prod")],
)
def test_compiles_once_for_any_graph(reduction, backend, device):
    torch.compiler.reset()
    counter, step = CompileCounterWithBackend(backend), passing(reduction)
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    for size in 2, 9:
        data, weights, indices, ids = inputs(device, size, torch.float32)
        rest = indices, tfops.Segments(ids, 4 + size)
        found = with_gradients(lambda x, w, rest=rest: compiled(x, w, *rest), data, weights)
        assert_close(
            found, with_gradients(lambda x, w, rest=rest: step(x, w, *rest), data, weights)
        )
    assert counter.frame_count == 1


def test_segments_can_be_made_inside_a_graph(device):
    def both(data, ids, offsets):
        made = tfops.Segments(ids, 2), tfops.Segments.from_offsets(offsets)
        return [tfops.segment_reduce(data, segments, "max") for segments in made]

    torch.compiler.reset()
    arguments = [torch.tensor(x, device=device) for x in ([1.0, 2.0, 4.0], [1, 1, 0], [0, 1, 3])]
    found = torch.compile(both, fullgraph=True, backend="aot_eager")(*arguments)
    assert [out.tolist() for out in found] == [[4, 2], [1, 4]]


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_segments_and_survives_saving(strict, device):
    class Model(torch.nn.Module):
        def forward(self, *args):
            return passing("sqrt_n")(*args)

    def arguments(size):
        *rest, ids = inputs(device, size)
        return *rest, tfops.Segments(ids, 4 + size)

    auto, file = {0: torch.export.Dim.AUTO}, io.BytesIO()
    program = torch.export.export(
        Model(), arguments(0), dynamic_shapes=((auto, auto, auto, [auto] * 3),), strict=strict
    )
    assert torch.ops.tfops.segment_reduce.default in [node.target for node in program.graph.nodes]
    torch.export.save(program, file)
    other = arguments(5)
    assert_close(torch.export.load(file).module()(*other), Model()(*other))


@pytest.mark.parametrize("reduction", FUSED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_tensor_has_a_row_for_each_edge(reduction, dtype, device):
    indices, ids = graph(20, 2000, 20, device)
    data = torch.randn(20, 64, dtype=dtype, device=device)
    for weights in None, torch.rand(2000, device=device):
        with Calls() as calls:
            with_gradients(lambda x, w: passing(reduction, 20)(x, w, indices, ids), data, weights)
        assert calls.largest == ids.nbytes


@pytest.mark.parametrize("reduction", KINDS)
def test_portable_forms_and_fake_kernels_match_the_kernels(reduction, device):
    data, weights, indices, ids = inputs(device)
    with Calls() as calls:
        with_gradients(lambda x, w: passing(reduction)(x.round(), w, indices, ids), data, weights)
    for op, args in calls.ours:
        assert_close(PRIMITIVES[op._opname].portable(*args), op(*args))
        torch.library.opcheck(op, args, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("from_offsets", [False, True])
def test_changing_the_ids_that_it_returns_leaves_a_segments_unchanged(from_offsets):
    segments = (
        tfops.Segments.from_offsets([0, 1, 3]) if from_offsets else tfops.Segments([0, 1, 1], 2)
    )
    segments.segment_ids.zero_()
    assert segments.segment_ids.tolist() == [0, 1, 1]
    assert tfops.segment_reduce([1.0, 2.0, 4.0], segments, "sum").tolist() == [1, 6]
