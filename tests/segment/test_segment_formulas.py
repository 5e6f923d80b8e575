"""The formula primitives: their kernels, portable forms, memory and tracing."""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import torch_tfops as tfops
from tests.helpers.instruction_sets import using_isa
from tests.helpers.segment.messages import STATISTICS, Calls, with_gradients
from tests.helpers.segment.statistics import assert_matches_the_loop, inputs, ours, results
from torch_tfops._core import native
from torch_tfops._core.primitive import PRIMITIVES
from torch_tfops.segment._edges._primitives import Gather
from torch_tfops.segment._edges._terms import Edges
from torch_tfops.segment._formulas._primitives import sum_onto
from torch_tfops.segment._formulas._terms import Formula

INF, NAN = torch.inf, torch.nan


def everything(x, w, indices, segments):
    options = {"indices": indices, "weights": w}
    outs = [tfops.segment_reduce(x, segments, name, **options) for name in STATISTICS[:4]]
    outs += [tfops.segment_reduce(x, segments, "std", correction=1, indices=indices)]
    outs += [
        tfops.segment_reduce(x, segments, name, indices=indices, weights=w[:, None])
        for name in ("sum", "max")
    ]
    outs += [
        function(w, segments) for function in (tfops.segment_softmax, tfops.segment_log_softmax)
    ]
    return torch.cat([out.clamp(min=-1e3).flatten() for out in outs])


class Everything(torch.nn.Module):
    forward = staticmethod(everything)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["aot_eager", "inductor", "export"])
def test_one_traced_graph_serves_every_size(how, device):
    def arguments(size):
        *rest, ids = inputs((2, 2), (2,), device, 5 + size, 14 + size, 4 + size)
        return *rest, tfops.Segments(ids, 4 + size)

    torch.compiler.reset()
    if how == "export":
        auto = {0: torch.export.Dim.AUTO}
        shapes = auto, auto, auto, [auto] * 3
        traced = torch.export.export(Everything(), arguments(0), dynamic_shapes=shapes).module()
    else:
        traced = torch.compile(everything, fullgraph=True, dynamic=True, backend=how)
    for size, stance in (0, "default"), (5, "fail_on_recompile"):
        x, w, *rest = arguments(size)
        with torch.compiler.set_stance(stance):
            found = with_gradients(lambda x, w, rest=rest: traced(x, w, *rest), x, w)
        assert_close(found, with_gradients(lambda x, w, rest=rest: everything(x, w, *rest), x, w))


def test_portable_forms_and_fake_kernels_match_the_kernels(device):
    data, weights, indices, ids = inputs((2, 2), (2,), device)
    data[0, 0], weights[ids < 0] = -INF, NAN
    with Calls() as calls:
        with_gradients(
            lambda x, w: everything(x, w, indices, tfops.Segments(ids, 4)), data, weights
        )
    for op, args in calls.ours:
        assert_close(PRIMITIVES[op._opname].portable(*args), op(*args), equal_nan=True)
    for op, args in dict(calls.ours).items():
        torch.library.opcheck(
            op, tree_map(finite, args), test_utils=["test_schema", "test_faketensor"]
        )


def finite(x):
    return x.nan_to_num(0, 0, 0) if isinstance(x, torch.Tensor) else x


@pytest.mark.parametrize(
    ("reduction", "shapes"),
    [
        *((name, ((64,), weight_row)) for name in STATISTICS for weight_row in (None, ())),
        *((name, ((16, 2), (1, 2))) for name in ("sum", "max")),
        *((name, ((1, 16), (2, 1))) for name in ("mean", "var")),
    ],
)
def test_nothing_is_grouped_again_or_has_a_row_for_each_edge(reduction, shapes):
    data, weights, indices, ids = inputs(
        *shapes, nodes=20, edges=2000, count=20, dtype=torch.float32
    )
    function = ours(reduction, indices, ids, 20)
    with Calls() as calls:
        results(reduction, function, data, weights)
    assert calls.largest <= ids.nbytes
    assert "_segment_group" not in {op._opname for op, _ in calls.ours}


@pytest.mark.kernel
def test_equal_bits_for_any_threads_and_instruction_set(set_threads):
    data, weights, indices, ids = inputs((3, 3), (3,), "cpu", 500, 40_000, 300, torch.float32)
    ids[::2], indices[::2] = 7, 1  # a segment that is cut into pieces, in either direction
    segments, found = tfops.Segments(ids, 300), []
    for threads, isa in zip([1, 3, 2], itertools.cycle(native.ISAS), strict=False):
        set_threads(threads)
        with using_isa(isa):
            found.append(
                with_gradients(lambda x, w: everything(x, w, indices, segments), data, weights)
            )
    assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)
    exact = everything(data.double(), weights.double(), indices, segments)
    assert_close(found[0][0].double(), exact, rtol=1e-4, atol=1e-4)
    assert_matches_the_loop("var", data.double(), weights.double(), indices, ids, 300)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"index_term": torch.ones(2, 4)}, ValueError, "must be 3-D"),
        ({"id_term": torch.ones(3, 2, 4)}, ValueError, r"shape \[2, 2, 4\], got \[3, 2, 4\]"),
        ({"edge_term": torch.ones(3, 2, 5)}, ValueError, r"shape \[3, 2, 4\], got \[3, 2, 5\]"),
        ({"edge_factor": torch.ones(3, 1, 1).double()}, ValueError, "must have the dtype"),
        ({"index_term": torch.ones(1, 2, 4)}, IndexError, "indices has 1 at position 2"),
        ({"index_term": None}, ValueError, "needs an operand"),
        ({"function": "one"}, ValueError, "need each other"),
        ({"function": "tanh"}, ValueError, "no function 'tanh'"),
    ],
)
def test_the_kernel_checks_a_formula(changes, error, message):
    gather = Gather("test", Edges(torch.tensor([0, 0, 1]), torch.tensor([1, 0, 1])), 2)
    formula = Formula(index_term=torch.ones(2, 2, 4), function="exp")._replace(**changes)
    for side in "id", "edge":
        with pytest.raises(error, match=message):
            sum_onto(side, formula, gather, 2, 4)
