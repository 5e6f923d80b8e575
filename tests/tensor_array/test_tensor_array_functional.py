"""The ops in `torch.ops.tfops.tensor_array_*`."""

import itertools
from typing import NamedTuple

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.func import vmap
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close
from torch.utils._pytree import tree_map, tree_map_only

import torch_tfops  # noqa: F401 (registers the ops)
from tests.helpers.op_table import bind_constants, gradients, outputs, requiring_grad

OPS = torch.ops.tfops
T = torch.tensor


def F(values):
    return torch.tensor(values, dtype=torch.float64)


class Case(NamedTuple):
    name: str
    args: tuple
    expected: object
    # For each output, the dimensions whose size depends on data.
    symbolic: tuple = ((),)
    label: str = ""

    @property
    def op(self):
        return getattr(OPS, f"tensor_array_{self.name}").default

    def on(self, device):
        return tree_map_only(torch.Tensor, lambda arg: arg.to(device), self.args)


A = F([[1, 2], [3, 4], [5, 6]])
V = F([[7, 8], [9, 10], [11, 12]])
CASES = [
    Case("create", (2, [1], torch.float64), F([[0], [0]])),
    Case("grad", (A,), F([[0, 0]] * 3)),
    Case("size", (A,), T(3).int()),
    Case("size", (A, T(2)), T(2).int(), label="padded"),
    Case("write", (A, T(1), V[0]), F([[1, 2], [7, 8], [5, 6]])),
    Case("write", (A, T(1).int(), V[0], False, True), F([[1, 2], [10, 12], [5, 6]]), label="add"),
    Case("write", (A[:1], T(2), V[0], True), F([[1, 2], [0, 0], [7, 8]]), ((0,),), "grow"),
    Case("read", (A, T(2)), F([5, 6])),
    Case("read", (A, T(1), T(2), T([2, 1, 0])), F([3]), ((0,),), "ragged"),
    Case("stack", (A.T,), F([[1, 3, 5], [2, 4, 6]])),
    Case("stack", (A, T(2)), F([[1, 2], [3, 4]]), ((0,),), "padded"),
    Case("stack", (A, T(2), T([1, 1, 2])), F([[1], [3]]), ((0, 1),), "ragged"),
    Case("unstack", (A, V[:1]), F([[7, 8], [3, 4], [5, 6]])),
    Case("unstack", (A, V[:1], True), F([[7, 8]]), label="resize"),
    Case("unstack", (A[:1], V[:2], True, True), F([[8, 10], [9, 10]]), label="add"),
    Case("gather", (A, T([2, 0, 2])), F([[5, 6], [1, 2], [5, 6]])),
    Case("gather", (A, T([]).long()), A[:0], label="empty"),
    Case("gather", (A, T([2, 0]), None, T([1, 2, 1])), F([[5], [1]]), ((1,),), "ragged"),
    Case("scatter", (A, T([2, 0, 2]), V), F([[9, 10], [3, 4], [11, 12]])),
    Case(
        "scatter", (A, T([2, 0, 2]), V, False, True), F([[10, 12], [3, 4], [23, 26]]), label="add"
    ),
    Case("scatter", (A[:0], T([1]), V[:1], True), F([[0, 0], [7, 8]]), ((0,),), "grow"),
    Case("concat", (A,), (F([1, 2, 3, 4, 5, 6]), T([2, 2, 2])), ((), ())),
    Case("concat", (A, T(2)), (F([1, 2, 3, 4]), T([2, 2])), ((0,), (0,)), "padded"),
    Case("concat", (A, None, T([1, 0, 2])), (F([1, 5, 6]), T([1, 0, 2])), ((0,), ()), "ragged"),
    Case("split", (F([1, 2, 3]), T([1, 0, 2])), F([[1, 0], [0, 0], [2, 3]]), ((1,),)),
]


def each_case(keep=lambda case: True, slow=lambda case: False):
    cases = [
        pytest.param(
            case, id=f"{case.name}-{case.label}", marks=[pytest.mark.exhaustive] * slow(case)
        )
        for case in filter(keep, CASES)
    ]
    return pytest.mark.parametrize("case", cases)


def is_differentiable(case):
    return case.name not in ("create", "grad", "size")


def test_every_op_has_a_case():
    names = torch._C._dispatch_get_all_op_names()
    prefix = "tfops::tensor_array_"
    assert {n.removeprefix(prefix) for n in names if n.startswith(prefix)} == {
        case.name for case in CASES
    }


@each_case()
def test_values(case, device):
    args = case.on(device)
    before = tree_map_only(torch.Tensor, torch.clone, args)
    result = case.op(*args)
    assert_close(result, case.expected, check_device=False)
    for out in outputs(result):  # no output may alias an input
        out.add_(1)
    for arg, old in zip(args, before, strict=True):
        assert not isinstance(arg, torch.Tensor) or torch.equal(arg, old)


@each_case()
def test_fake_tensors_describe_every_output(case, device):
    args = case.on(device)
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fakes = tree_map_only(torch.Tensor, lambda t: mode.from_tensor(t, static_shapes=True), args)
        described = outputs(case.op(*fakes))
    for fake, real, symbolic in zip(described, outputs(case.op(*args)), case.symbolic, strict=True):
        assert (fake.dtype, fake.device) == (real.dtype, real.device)
        assert [size if type(size) is int else None for size in fake.shape] == [
            None if dim in symbolic else size for dim, size in enumerate(real.shape)
        ]


@each_case(lambda case: case.name != "create")
def test_meta_tensors(case):
    if any(case.symbolic):
        with pytest.raises(ValueError, match="cannot be a meta tensor"):
            case.op(*case.on("meta"))
    else:
        found = outputs(case.op(*case.on("meta")))
        assert [out.shape for out in found] == [out.shape for out in outputs(case.expected)]


@each_case(is_differentiable)
def test_derivatives(case, device):
    function, inputs = bind_constants(case.op, requiring_grad(case.on(device)))
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(lambda *x: outputs(function(*x))[0].sin(), inputs, check_fwd_over_rev=True)


@each_case(lambda case: case.name != "create")
def test_vmap_over_any_arguments(case, device):
    def second(arg):  # integers that set a shape must agree between members
        if arg.is_floating_point():
            return torch.randn_like(arg)
        return arg if any(case.symbolic) else (arg - 1).clamp(min=0)

    args = case.on(device)
    choices = [(None, 0, -1) if isinstance(arg, torch.Tensor) else (None,) for arg in args]
    for in_dims in list(itertools.product(*choices))[1:]:
        pairs = list(zip(args, in_dims, strict=True))
        others = [arg if dim is None else second(arg) for arg, dim in pairs]
        batch = [
            arg if dim is None else torch.stack([arg, other], dim)
            for (arg, dim), other in zip(pairs, others, strict=True)
        ]
        expected = tree_map(lambda *t: torch.stack(t), case.op(*args), case.op(*others))
        assert_close(vmap(case.op, in_dims)(*batch), expected)


def test_vmap_over_different_lengths():
    lengths = T([[1, 0, 2], [1, 1, 1]])
    value = F([1, 2, 3])
    padded = vmap(OPS.tensor_array_split, (None, 0))(value, lengths)
    assert padded.tolist() == [[[1, 0], [0, 0], [2, 3]], [[1, 0], [2, 0], [3, 0]]]
    joined = vmap(OPS.tensor_array_concat, (0, None, 0))(padded, None, lengths)
    assert_close(joined, (value.expand(2, 3), lengths))


@each_case(slow=lambda case: case.name != "concat" or case.label != "ragged")
def test_opcheck(case, device):
    torch.library.opcheck(case.op, requiring_grad(case.on(device)))


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [("aot_eager", False), pytest.param("inductor", True, marks=pytest.mark.exhaustive)],
)
def test_every_op_compiles(backend, dynamic, device):
    ops = [case.op for case in CASES]

    def call_all(arguments):
        return [op(*args) for op, args in zip(ops, arguments, strict=True)]

    def values_and_gradients(function):
        arguments = [
            requiring_grad(tree_map_only(torch.Tensor, torch.clone, case.on(device)))
            for case in CASES
        ]
        results = [out for result in function(arguments) for out in outputs(result)]
        return results, gradients(results, sum(arguments, ()), lambda out: out.detach() + 1)[0]

    compiled = torch.compile(call_all, fullgraph=True, dynamic=dynamic, backend=backend)
    assert_close(values_and_gradients(compiled), values_and_gradients(call_all))


@pytest.mark.parametrize(
    ("name", "args", "error", "message"),
    [
        ("create", (-1, [2], torch.float32), ValueError, r"got -1 and \[2\]"),
        ("read", (A, T(3)), IndexError, "read: index 3 is out of range for an array of size 3"),
        ("read", (A, T(2), T(2)), IndexError, "index 2 .* size 2"),
        ("read", (A, T(3), T(9)), IndexError, "index 3 .* size 3"),
        ("read", (A, T(1.0)), ValueError, "index must be one integer"),
        ("read", (A, T(0), None, T([3, 0, 0])), ValueError, r"lengths\[0\] must be at most 2"),
        ("write", (A, T(-1), V[0], True), IndexError, "index -1"),
        ("write", (A, T(0), V[0, :1]), ValueError, r"shape \[2\], got \[1\]"),
        ("write", (A, T(0), V[0].float()), ValueError, "float64 on cpu, got torch.float32"),
        ("gather", (A, T([0, -2])), IndexError, "index -2"),
        ("scatter", (A, T([0, 3]), V[:2]), IndexError, "index 3"),
        ("scatter", (A, T([0]), V), ValueError, r"shape \[1, 2\], got \[3, 2\]"),
        ("stack", (A, T(4)), ValueError, "from 0 to the array's 3, got 4"),
        ("stack", (A, None, T([1, 2, 2])), ValueError, "from 1 to 2 rows"),
        ("unstack", (A[:1], V), IndexError, "3 elements do not fit"),
        ("concat", (A[0],), ValueError, "2 or more dimensions"),
        ("concat", (A, None, T([1])), ValueError, "expected 3 lengths, got 1"),
        ("split", (A, T([1, 1])), ValueError, "the 3 rows of value, but add up to 2"),
    ],
)
def test_bad_input(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(OPS, f"tensor_array_{name}")(*args)
