"""What the original lacks: higher and forward derivatives, vmap, compile and export."""

import io

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from tests.helpers.scatter.cases import DISTINCT, typical
from torch_tfops import export, scatter
from torch_tfops.segment._along._primitives import AddAlong, ExtremumAlong, RunIds, TakeAlong

each_function = pytest.mark.parametrize("name", DISTINCT)
each_form = pytest.mark.parametrize("form", ["vector", "batched"])


def values(result):
    return result[0] if type(result) is tuple else result


@each_function
@each_form
def test_derivatives(name, form):
    function, src, index = typical(name, form)
    inputs = (src.requires_grad_(),)

    def of_src(src):
        return values(function(src, index))

    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(of_src, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(of_src, inputs, check_fwd_over_rev=True, **options)

    def loss(src):
        return of_src(src).sin().sum()

    assert_close(torch.func.hessian(loss)(src), torch.func.jacrev(torch.func.grad(loss))(src))


@each_function
@each_form
@pytest.mark.parametrize("in_dims", [(1, None), (None, -1), (0, 0)], ids=str)
def test_vmap(name, form, in_dims):
    function, *first = typical(name, form)
    members = [first, *(typical(name, form)[1:] for _ in range(2))]
    members = [
        [b if d is None else a for a, b, d in zip(m, first, in_dims, strict=True)] for m in members
    ]
    batch = [
        first[at] if dim is None else torch.stack([member[at] for member in members], dim)
        for at, dim in enumerate(in_dims)
    ]

    def with_gradient(src, index):
        out, pull = torch.func.vjp(lambda src: values(function(src, index, 4)), src)
        return function(src, index, 4), pull(out.cos())

    if name == "gather_csr" and in_dims[1] is not None:
        with pytest.raises(ValueError, match="vmap over indptr needs out"):
            torch.vmap(function, in_dims)(*batch)
        return
    expected = tree_map(lambda *xs: torch.stack(xs), *(with_gradient(*m) for m in members))
    assert_close(torch.vmap(with_gradient, in_dims)(*batch), expected)


def test_vmap_over_an_index_keeps_members_apart():
    src, index = torch.ones(2), torch.tensor([[0, 2], [0, 1]])
    assert torch.vmap(lambda x: scatter.scatter(x, index[0]))(index).shape == (2, 3)
    with pytest.raises(ValueError, match="dim_size must be given"):
        torch.vmap(lambda ids: scatter.scatter(src, ids))(index)
    for reduce in "sum", "max", "mul":
        with pytest.raises(IndexError, match="index has 2 at position 1"):
            torch.vmap(lambda ids, how=reduce: scatter.scatter(src, ids, 0, None, 2, how))(index)


@each_function
def test_meta_tensors(name):
    function, src, index = typical(name, "batched")
    if name != "gather_csr":
        found = function(src.to("meta"), index.to("meta"), 4)
        assert_close(found, tree_map(lambda x: x.to("meta"), function(src, index, 4)))


@pytest.mark.exhaustive
def test_opcheck():
    src, index = torch.randn(2, 3, 2, requires_grad=True), torch.tensor([[0, 2, 2], [1, 0, 1]])
    for primitive in AddAlong, TakeAlong, ExtremumAlong:
        torch.library.opcheck(primitive.overload, (src, index, 1, 3, True, False, "test"))
    torch.library.opcheck(RunIds.overload, (index.sort().values, 4, "test"))


class Model(torch.nn.Module):
    def __init__(self, names, form, finds_size):
        super().__init__()
        self.functions = [typical(name, form)[0] for name in names]
        self.names, self.form, self.finds_size = names, form, finds_size

    def inputs(self, **sizes):
        pairs = [typical(name, self.form, **sizes)[1:] for name in self.names]
        pairs = [(src.requires_grad_(), index) for src, index in pairs]
        return pairs, torch.ones(sizes.get("size", 4))

    def forward(self, pairs, nodes):
        size = None if self.finds_size else nodes.shape[0]
        return [function(*pair, size) for function, pair in zip(self.functions, pairs, strict=True)]

    def assert_matches(self, other):
        for sizes in {}, {"length": 11, "size": 6}:
            pairs, nodes = self.inputs(**sizes)
            outcomes = []
            for function in other, self:
                results = function(pairs, nodes)
                loss = sum(x.sin().sum() for x in tree_leaves(results) if x.requires_grad)
                outcomes.append([results, torch.autograd.grad(loss, [src for src, _ in pairs])])
            assert_close(*outcomes)


FEW = ["scatter_mean", "scatter_mul", "segment_max_csr", "gather_csr"]


def slow(*values):
    return pytest.param(DISTINCT, *values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("names", "form", "finds_size", "backend"),
    [
        (FEW, "vector", True, "aot_eager"),
        slow("batched", False, "aot_eager"),
        slow("vector", True, "inductor"),
        slow("batched", False, "inductor"),
    ],
)
def test_compile(names, form, finds_size, backend):
    torch.compiler.reset()
    model = Model(names, form, finds_size)
    model.assert_matches(torch.compile(model, fullgraph=True, dynamic=True, backend=backend))


@pytest.mark.parametrize("fullgraph", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_compile_with_out_and_a_size_from_data(fullgraph):
    def function(src, index, out):
        pooled = scatter.scatter(src, index, 0, reduce="mean")
        again = scatter.scatter_softmax(pooled, (pooled[:, 0] > 0).long(), 0)
        return (
            again,
            scatter.scatter_max(src, index, 0, out),
            scatter.scatter_add(src, index, 0, out),
        )

    torch.compiler.reset()
    _, src, index = typical("scatter", "vector")
    compiled = torch.compile(function, fullgraph=fullgraph, backend="aot_eager")
    outs = [torch.zeros(4, 2).double() for _ in range(2)]
    assert_close((compiled(src, index, outs[0]), outs[0]), (function(src, index, outs[1]), outs[1]))
    with pytest.raises(IndexError, match="index has -1"):
        compiled(src, index.index_fill(0, torch.tensor(2), -1), outs[0])


@pytest.mark.parametrize(
    ("names", "form", "finds_size", "strict"),
    [
        (["scatter_max"], "batched", True, False),
        slow("vector", False, False),
        slow("vector", True, True),
    ],
)
def test_export(names, form, finds_size, strict):
    model = Model(names, form, finds_size)
    inputs = model.inputs()
    shapes = tree_map(lambda x: [Dim.AUTO] * x.ndim, inputs)
    program = torch.export.export(model, inputs, dynamic_shapes=shapes, strict=strict)
    assert "tfops._" not in str(program.graph)
    model.assert_matches(program.module())
    lowered = export.lower(program)
    assert "tfops." not in str(lowered.graph)
    model.assert_matches(lowered.module())


@pytest.mark.exhaustive
def test_onnx():
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = Model(FEW, "vector", True)
    inputs = model.inputs()
    shapes = tree_map(lambda x: [Dim.AUTO] * x.ndim, inputs)
    program = export.lower(torch.export.export(model, inputs, dynamic_shapes=shapes))
    file = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    session = runtime.InferenceSession(file)

    def run(inputs):
        pairs = zip(session.get_inputs(), tree_leaves(inputs), strict=False)
        return session.run(None, {slot.name: x.detach().numpy() for slot, x in pairs})

    inputs = model.inputs(length=11, size=6)
    assert_close(list(map(torch.tensor, run(inputs))), tree_leaves(model(*inputs)))
    for member in 0, 2:  # an index, and offsets
        inputs = model.inputs()
        inputs[0][member][1][1] = -1
        with pytest.raises(Exception, match="out of data bounds"):
            run(inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_torchscript_exporter_to_onnx(dim, is_dynamic):
    runtime = pytest.importorskip("onnxruntime")
    if torch.__version__ >= "2.16":
        pytest.skip("this torch has no TorchScript")

    class Model(torch.nn.Module):
        def forward(self, x, index, indptr):
            return (
                *scatter.scatter_max(x, index, dim, dim_size=6),
                *scatter.scatter_min(x, index, dim),
                *scatter.segment_max_csr(x, indptr),
                scatter.scatter_softmax(x, index, dim, dim_size=6),
                scatter.scatter_mul(x, index, dim, dim_size=6),
                scatter.scatter_mean(x, index, dim, dim_size=4).exp(),
                scatter.scatter_mean(x, index, dim).exp(),
            )

    def arguments(*shape):
        index = torch.arange(shape[dim]).flip(0) % 3
        return {"x": torch.randn(shape), "index": index, "indptr": torch.tensor([0, 2, 2, 5])}

    file, given = io.BytesIO(), arguments(5, 3)
    axes = {"x": {0: "rows", 1: "columns"}, "index": {0: "length"}} if is_dynamic else None
    options = {"input_names": list(given), "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(Model(), tuple(given.values()), file, **options)
    given = arguments(7, 4) if is_dynamic else arguments(5, 3)
    feed = {name: tensor.numpy() for name, tensor in given.items()}
    found = runtime.InferenceSession(file.getvalue()).run(None, feed)
    assert_close(tuple(map(torch.from_numpy, found)), Model()(**given))
