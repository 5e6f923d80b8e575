"""Arrays and loops under torch.compile and torch.export, against the same code run eagerly."""

import io
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import grad, vmap
from torch.testing import assert_close

import torch_tfops as tfops
from tests.helpers.loops.checks import Model, check, compiled, each, fresh_compiler, slow, traced  # noqa: F401
from tests.helpers.op_table import requiring_grad
from torch_tfops import TensorArray

T = torch.tensor
F32 = torch.float32


def constant_start(xs, w, n):
    start = 0, torch.ones_like(w)
    return tfops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h * w), start)[1]


def growing(xs, w, n):
    inputs = TensorArray(F32, xs.shape[0]).unstack(xs)

    def step(i, h, out):
        h = torch.tanh(h * w + inputs.read(i))
        return i + 1, h, out.write(i, h)

    out = TensorArray(F32, dynamic_size=True, element_shape=w.shape)
    start = 0, torch.ones_like(w), out
    out = tfops.while_loop(lambda i, *_: i < n, step, start, maximum_iterations=8)[2]
    return out.stack(), out.size()


def fixed(xs, w, n):
    def step(i, out):
        return i + 1, out.write(i, out.read(i - 1) * w + xs[i])

    start = 1, TensorArray(F32, xs.shape[0]).write(0, w)
    return tfops.while_loop(lambda i, _: i < n, step, start)[1].concat()


def mixed_state(xs, w, n):
    def step(state):
        z = state["z"] * torch.complex(w, xs[0])
        return {"z": z, "big": state["big"] - 2**60 - 1, "odd": ~state["odd"], "i": state["i"] + 1}

    start = {"i": 0, "big": 3, "odd": False, "z": torch.ones_like(w, dtype=torch.complex64)}
    end = tfops.while_loop(lambda state: state["i"] < n, step, [start])[0]
    return end["z"].real, end["big"], end["odd"]


def complex_state(xs, w, n):
    turn = torch.complex(w, xs[0]).conj()
    negated = turn.imag

    def step(i, z):
        return i + 1, z * z.conj() / 4 + z * turn + xs[i] * negated

    return torch.view_as_real(tfops.while_loop(lambda i, _: i < n, step, (0, w * 1j))[1])


def complex_scan(xs, w, n):
    turns = torch.complex(xs, xs * w).conj()
    return torch.view_as_real(tfops.scan(lambda z, turn: z * turn / 2 + n, turns, w * 1j))


def ragged(xs, w, n):
    pieces = TensorArray(F32, 2).split(xs, torch.stack([n, xs.shape[0] - n]))
    start = 0, torch.zeros_like(w)
    sums = tfops.while_loop(
        lambda i, _: i < 2,
        lambda i, s: (i + 1, 2 * s + pieces.read(i).sum(0)),
        start,
        back_prop=False,
    )[1]
    return sums, pieces.read(1) * w, pieces.write(0, xs[:1] * w).concat()


def scans(xs, w, n):
    def step(state, x):
        return torch.tanh(state[0] * w + x), state[1] + n

    return *tfops.scan(step, xs, (torch.ones_like(w), 2**40), reverse=True), xs * w


def map_and_folds(xs, w, n):
    mapped = tfops.map_fn(lambda pair: {"y": pair[0] * w, "top": pair[1].argmax()}, (xs, xs))
    folded = tfops.foldr(lambda a, x: torch.sin(a * w) + x, xs)
    return mapped["y"], mapped["top"], folded, tfops.scan(torch.mul, xs)


def fold_into_an_array(xs, w, n):
    start = TensorArray(F32, dynamic_size=True)
    return tfops.foldl(lambda out, x: out.write(out.size(), x * w), xs, start).stack()


def map_of_a_stack(xs, w, n):
    return tfops.map_fn(torch.sin, growing(xs, w, n + 1)[0].detach()), xs * w


def while_in_while(xs, w, n):
    def step(i, h):
        return i + 1, h * constant_start(xs, w, i)

    return tfops.while_loop(lambda i, _: i < n, step, (0, torch.ones_like(w)))[1]


def fold_in_while(xs, w, n):
    def step(i, h):
        return i + 1, tfops.foldl(lambda a, x: torch.sin(a * w + x), xs, h)

    return tfops.while_loop(lambda i, _: i < n, step, (0, torch.ones_like(w)))[1]


def without_a_loop(xs, w, n):
    unrolled = TensorArray(F32, 3, infer_shape=False)
    for i in range(3):
        unrolled = unrolled.write(i, xs[i:] * w)
    grown = TensorArray(F32, dynamic_size=True).write(1, w).write(n, xs[0])
    scattered = TensorArray(F32, 5).scatter([4, 0], xs[:2])
    sums = scattered.grad("source").write(n, w).write(n, xs[1])
    even = TensorArray(F32, 2).split(xs[:4], [2, 2])
    return (
        unrolled.concat(),
        grown.stack(),
        scattered.gather(torch.stack([n, n + 1])),
        sums.stack(),
        even.read(n % 2),
    )


def arguments(n, device="cpu", steps=5, width=2):
    tensors = torch.randn(steps, width), torch.randn(width), T(n)
    return [tensor.to(device) for tensor in tensors]


PROGRAMS = [
    *(constant_start, growing, fixed, mixed_state, complex_state, complex_scan, ragged),
    *(while_in_while, fold_in_while),
    *(scans, map_and_folds, fold_into_an_array, map_of_a_stack, without_a_loop),
]


@each(
    PROGRAMS,
    ["aot_eager", "inductor"],
    {"aot_eager": [scans, map_and_folds, without_a_loop], "inductor": [constant_start]},
)
def test_one_graph_serves_every_trip_count(program, way, device):
    backend = CompileCounterWithBackend(way)
    function = compiled(program, backend)
    for n in 3, 0, 1:
        check(program, function, *arguments(n, device))
    assert backend.frame_count == 1


@each(PROGRAMS, ["dynamic"], {})
def test_one_graph_serves_every_size(program, way, device):
    backend = CompileCounterWithBackend("aot_eager")
    function = compiled(program, backend, dynamic=True)
    for steps, width in (6, 3), (9, 4):
        check(program, function, *arguments(2, device, steps, width))
    assert backend.frame_count == 1


@each(PROGRAMS, ["export", "strict", "lowered"], {"export": [growing], "lowered": [complex_state]})
def test_export_survives_saving_and_differentiates(program, way, device):
    check(program, traced(way, program, arguments(1, device)), *arguments(3, device))


@each([growing, scans, map_and_folds, while_in_while, complex_state], ["cpp_wrapper"], {})
def test_the_steps_run_from_cpp(program, way, device):
    function = traced(way, program, ())
    for n in 3, 0:
        check(program, function, *arguments(n, device))


def work_after_a_loop(x, w, n):
    h = tfops.while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h @ w), (0, x + 1))[1]
    return h + (((h @ w).sin() @ w @ w).cos() @ w)


@pytest.mark.parametrize("way", ["cpp_wrapper", pytest.param("package", marks=slow)])
def test_the_results_of_no_steps_outlive_later_work(way, tmp_path):
    x, w = torch.randn(2, 3, 3).double()
    if way == "package":
        program = torch.export.export(Model(work_after_a_loop), (x, w.clone(), torch.tensor(1)))
        program = tfops.export.lower(program, differentiable=False)
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{tmp_path}/p.pt2")
        function = torch._inductor.aoti_load_package(path)
    else:
        function = traced(way, work_after_a_loop, ())
    for n in torch.tensor(0), torch.tensor(2):
        assert_close(function(x, w, n), work_after_a_loop(x, w, n))


@slow
def test_an_exported_program_compiles():
    module = torch.export.export(Model(constant_start), (*arguments(1),)).module()
    check(constant_start, compiled(module, "inductor"), *arguments(3))


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(4, 4)
        self.attention = torch.nn.MultiheadAttention(4, 2)
        self.norm = torch.nn.LayerNorm(4)

    def advance(self, h, x):
        h = self.cell(x, h)
        return self.norm(h + self.attention(h, x, x, need_weights=False)[0])

    def forward(self, xs, n):
        h = tfops.foldl(self.advance, xs)
        return tfops.while_loop(
            lambda i, _: i < n, lambda i, h: (i + 1, self.advance(h, xs[i, :])), (0, h)
        )[1]


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_bodies_call_modules(backend):
    model, xs = Layers().double(), torch.randn(4, 3, 4).double()

    def learn(function):
        result = function(xs, T(3))
        return result, torch.autograd.grad(result.sin().sum(), list(model.parameters()))

    assert_close(learn(compiled(model, backend)), learn(model))


@pytest.mark.parametrize("program", [pytest.param(growing, marks=slow), scans])
def test_inductor_without_fullgraph(program):
    check(program, torch.compile(program), *arguments(3))


def tens(n, **options):
    array = TensorArray(torch.int64, dynamic_size=True)
    return tfops.while_loop(
        lambda i, _: i < n,
        lambda i, a: (i + 1, a.write(2 * i, 10 * (i + 1))),
        (0, array),
        **options,
    )[1]


@pytest.mark.parametrize("way", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_an_array_grows_in_a_loop_and_leaves_the_graph(way):
    function = compiled(lambda n: tens(n, maximum_iterations=8), way)
    array = function(T(3))
    assert array.stack().tolist() == [10, 0, 20, 0, 30]
    assert repr(array).startswith("TensorArray(torch.int64, size=5,")
    assert array.write(5, 7).stack().tolist() == [10, 0, 20, 0, 30, 7]
    with pytest.raises(IndexError, match=r"index 5 is out of range .* size 5"):
        array.read(5)
    with pytest.raises(IndexError, match=r"index 8 is past .* larger maximum_iterations"):
        function(T(5))


def test_an_array_is_an_input_and_an_output_of_a_program():
    def append(array, x):
        return array.write(1, array.read(0) * x)

    def first(x):
        return TensorArray(F32, 2).write(0, x)

    file = io.BytesIO()
    exported = torch.export.export(Model(append), (first(T(1.0)), T(1.0)))
    exported.example_inputs = None  # which torch would pickle
    torch.export.save(exported, file)
    for function in compiled(append), torch.export.load(file).module():
        assert function(first(T(2.0)), T(3.0)).stack().tolist() == [2, 6]


def test_a_loop_that_takes_no_step_leaks_no_nan():
    def roots(x, w):
        return tfops.while_loop(lambda x: x > 1, lambda x: w * (x - 1).sqrt(), [x])[0]

    x, w = requiring_grad([T(0.5), T(1.0)])
    assert torch.autograd.grad(compiled(roots)(x, w), (x, w)) == (1, 0)


@pytest.mark.parametrize("program", [fixed, scans])
def test_the_graph_does_not_grow_with_the_steps(program):
    sizes = []

    def count_nodes(graph, _):
        sizes.append(sum(len(module.graph.nodes) for module in graph.modules()))
        return graph

    with torch.no_grad():
        for steps in 10, 1000:
            compiled(program, count_nodes, dynamic=False)(*arguments(3, steps=steps))
    assert sizes[0] == sizes[1]


def test_operators_in_a_body_keep_their_meaning():
    def step(x):
        total = 2 - x + 2 / x + 2**x + 7 // x + 7 % x + (2 < x) + (x <= 2) - abs(-x)  # noqa: SIM300
        total += x @ x
        return total[[1, 0, 2]] + total[x.argmax()]

    x = T([1.0, 2.0, 3.0])
    with torch.no_grad():
        assert_close(compiled(lambda x: tfops.map_fn(step, x), "eager")(x[None])[0], step(x))


def test_scans_compile_inside_transforms():
    def loss(xs, w):
        return tfops.scan(lambda a, x: torch.sin(a * w + x), xs).sum()

    function, args = vmap(grad(loss, 1), (0, None)), (torch.randn(2, 3, 2), torch.randn(2))
    assert_close(compiled(function)(*args), function(*args))


def test_scans_compile_with_no_slices():
    def function(xs):
        return tfops.map_fn(torch.sum, xs), tfops.foldl(torch.add, xs, 1.0)

    assert_close(compiled(function)(torch.ones(0, 2)), (torch.ones(0), T(1.0)))


def repeat(step, x):
    return tfops.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, step(x)), (0, x))[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tens(x.sum()).stack(), "Pass maximum_iterations"),
        (lambda x: repeat(lambda a: a, TensorArray(F32, 2)), "Pass element_shape"),
        (lambda x: repeat(lambda x: x.repeat(2), x), r"from torch.float32 \[2\] .* \[4\]"),
        (lambda x: repeat(torch.Tensor.double, x), "to torch.float64"),
        (lambda x: tfops.foldl(lambda a, _: a.double(), x), "to torch.float64"),
        (lambda x: vmap(lambda x: repeat(torch.sin, x))(x), "Run the transform eagerly"),
        (lambda x: TensorArray(F32, 2).unstack(x).read(2), "index 2 is out of range"),
    ],
)
def test_what_cannot_compile_says_why(function, message):
    with pytest.raises((RuntimeError, IndexError)) as raised:
        compiled(function, "eager")(torch.ones(2, requires_grad=True))
    # Dynamo goes on to quote the line above, which holds the message too.
    assert re.search(message, str(raised.value).partition("from user code")[0])


def test_a_graph_break_falls_back_to_python():
    function = torch.compile(lambda n: tens(n).stack(), backend="eager")
    with pytest.warns(match="^while_loop runs eagerly: .*Pass maximum_iterations[^\n]*$") as found:
        assert function(T(2)).tolist() == [10, 0, 20]
    assert [warning.filename for warning in found] == [__file__]


def test_warnings_are_given_while_tracing():
    def dropped(x):
        array = TensorArray(F32, 1, element_shape=())
        array.write(0, x)
        return array.pack()

    with pytest.warns(DeprecationWarning, match="stack"), pytest.warns(match="never used"):
        compiled(dropped, "eager")(T(1.0))
