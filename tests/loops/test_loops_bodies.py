"""Ordinary bodies compile and export: views, checkpoints, nesting, our ops, random numbers."""

import io
import warnings

import pytest
import torch
from torch.nn.functional import dropout, embedding
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_tfops as tfops
from tests.helpers.loops.checks import Model, check, compiled, each, fresh_compiler, slow, traced  # noqa: F401

T = torch.tensor


def repeat(step, h, n):
    return tfops.while_loop(lambda i, _: i < n, lambda i, h: (i + 1, step(h)), (0, h))[1]


def all_five(step, xs, h, n):
    def advance(h, x):
        return step(h + x)

    folds = [fold(advance, xs, h) for fold in (tfops.scan, tfops.foldl, tfops.foldr)]
    return repeat(step, h, n), tfops.map_fn(step, xs), *folds


def two_views(xs, w, n):
    first, flat = w[0], w.flatten()
    return all_five(lambda h: torch.tanh(h @ w.T @ w + first + flat[2:5]), xs, w[1], n)


def checkpointed(xs, w, n):
    def loops(xs, w):
        return all_five(lambda h: torch.tanh(h @ w), xs, xs[0], n)

    return checkpoint(loops, xs, w, use_reentrant=False)


def checkpointed_steps(xs, w, n):
    return repeat(
        lambda h: checkpoint(lambda h: (h @ w).sin().sin(), h, use_reentrant=False), xs, n
    )


def while_in_scans(xs, w, n):
    def inner(x):
        return repeat(lambda h: torch.tanh(h @ w), x, n + (x[0] > 0) - 1)

    return tfops.map_fn(inner, xs), tfops.scan(lambda h, x: inner(h + x), xs, reverse=True)


def nested_writes(xs, w, n):
    def outer(i, out):
        def inner(j, out):
            return j + 1, out.write(3 * i + j, out.read(i) * w[j, 0] + xs[i, j])

        return i + 1, tfops.while_loop(lambda j, _: j < 3, inner, (0, out))[1]

    start = 0, tfops.TensorArray(xs.dtype, xs.numel()).unstack(xs.flatten())
    return tfops.while_loop(lambda i, _: i < n, outer, start)[1].stack()


def our_ops(xs, w, n):
    ids = torch.arange(3) // 2

    def step(h):
        pooled = tfops.avg_pool1d((h @ w).view(1, 3, 1), 2, 1, "SAME").flatten()
        return tfops.unsorted_segment_max(pooled, ids, 3).clamp(min=-1) + tfops.relu(h) / 2

    return all_five(step, xs, xs[0], n)


def assigned_rows(xs, w, n):
    def step(i, out, table):
        out[i] = table[i] @ w + out[i - 1]
        out[1:, i] = out[:3, 0] * 2
        out[i, i] = 1.5
        return i + 1, out, table

    return tfops.while_loop(lambda i, *_: i < n, step, (0, xs * 2, xs))[1]


def one_row(xs, w, n):
    """Each weight's gradient is one product, after the loop."""
    other, h = w.cos(), xs[:1]

    def step(h):
        return torch.tanh(torch.nn.functional.linear(h @ w, other))

    return repeat(step, h, n), tfops.scan(lambda h, x: step(h) + x, xs[:, None], reverse=True)


def shared_sums(xs, w, n):
    """Forward adds rows to zeros too, and two tensors get one gradient from an inner loop."""
    other = xs.cos()

    def step(i, h):
        both = xs + other
        h = (h + torch.zeros_like(h).index_add(0, i[None] % 3, h[:1])).sin() * both[i]
        _, h = tfops.while_loop(lambda j, _: j < i, lambda j, h: (j + 1, h * both[j]), (0, h))
        return i + 1, h + both[i + 1]

    return tfops.while_loop(lambda i, _: i < n, step, (0, w[0]))[1]


def old_versions(xs, w, n):
    """Each array is read as it was before a write, after that write."""

    def step(i, a, b):
        new_b = b.write(i, a.read(i) @ w)
        new_a = a.write(i, a.read(i + new_b.size() - 4) * 2 + new_b.read(i))
        newer_b = new_b.write(0, b.read(i) + new_a.read(i))
        return i + 1, new_a, newer_b

    a, b = (tfops.TensorArray(xs.dtype, 4).unstack(rows) for rows in (xs, xs.cos()))
    _, a, b = tfops.while_loop(lambda i, *_: i < n, step, (0, a, b))
    return a.stack(), b.stack()


def transposed_steps(xs, w, n):
    return repeat(
        lambda h: (h.T.sin().T.contiguous().T * xs.T).exp().T.flatten().view(-1, 3), xs / 9, n
    )


def complex_weights(xs, w, n):
    z = torch.complex(w[0], w[1]) / 2
    return torch.view_as_real(repeat(lambda h: h * z + 1, torch.complex(xs, xs), n))


def unused_error(xs, w, n):
    """Nothing uses the last error, at which the square root has no finite slope."""

    def step(i, h, _):
        return i + 1, torch.tanh(h @ w), (h - h).square().sum().sqrt()

    return tfops.while_loop(lambda i, _, error: i + error < n, step, (0, xs, xs.new_zeros(())))[1]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def own_derivative(xs, w, n):
    return repeat(lambda h: Reversed.apply(h) @ w, torch.ones_like(xs), n)


def transformed_steps(xs, w, n):
    force = torch.vmap(torch.func.grad(lambda row: (row @ w).sin().sum()))
    return repeat(lambda h: h - force(h) / 8, xs, n)


def selected_rows(xs, w, n):
    def step(i, h):
        return i + 1, h + (xs[xs[:, 0] > h[0]] @ w).sin().sum(0)

    return tfops.while_loop(lambda i, _: i < n, step, (0, w[0]))[1]


def branches(xs, w, n):
    return repeat(lambda h: torch.cond(h.sum() > 0, lambda h: -h @ w, torch.cos, (h,)), xs, n)


def map_of_nothing(xs, w, n):
    return tfops.map_fn(lambda x: x @ w, xs[torch.arange(xs.shape[0]) < n])


def many_steps(xs, w, n):
    """More than one block of tape holds."""

    def step(i, h, out):
        h = h + tfops.unsorted_segment_sum((h @ w).sin(), torch.arange(4) // 2, 4) / 300
        return i + 1, h, out.write(i, h)

    start = 0, xs, tfops.TensorArray(xs.dtype, 800, element_shape=xs.shape)
    return tfops.while_loop(lambda i, *_: i < 256 * n + n // 3, step, start)[2].stack()


SETTINGS = {"rate": 0.25}


def outer_numbers(xs, w, n):
    rate, rows = SETTINGS["rate"] * 2, xs.shape[0] + 1
    table = T([1.0, 2, 3, 4, 5, 6, 7, 8, 9]).double()

    def step(h):
        return (h * rate + T([3.0, 1, 4, 1, 5, 9, 2, 6, 5])[4:7] * table[:3]).sin() @ w / rows

    return repeat(step, xs, n)


BODIES = [
    *(two_views, checkpointed, checkpointed_steps, while_in_scans, nested_writes, our_ops),
    *(shared_sums, one_row, old_versions, assigned_rows, transposed_steps),
    *(complex_weights, unused_error, own_derivative, transformed_steps),
    *(selected_rows, branches, map_of_nothing, many_steps, outer_numbers),
]
QUICK = {
    "aot_eager": [one_row, unused_error, own_derivative, transformed_steps],
    "export": [two_views],
    "cpp_wrapper": [many_steps],
}


def arguments(n, device="cpu"):
    tensors = torch.randn(4, 3).double(), torch.randn(3, 3).double() / 2, T(n)
    return [tensor.to(device) for tensor in tensors]


@each(BODIES, ["aot_eager", "dynamic", "inductor", "cpp_wrapper", "export"], QUICK)
def test_a_body(program, way, device):
    if (program, way) == (own_derivative, "export"):
        pytest.skip("torch.export keeps only the forward pass of an autograd.Function")
    function = traced(way, program, arguments(2, device))
    for n in 3, 0, 1:
        check(program, function, *arguments(n, device))


def dropped_in_a_while(x, n):
    return repeat(lambda h: dropout(h, 0.25), x, n)


def dropped_in_a_map(x, n):
    return tfops.map_fn(lambda row: dropped_in_a_while(dropout(row, 0.25), n - 1), x)


def dropped_in_a_checkpoint(x, n):
    return checkpoint(dropped_in_a_while, x, n, use_reentrant=False)


@each(
    [dropped_in_a_while, dropped_in_a_map, dropped_in_a_checkpoint],
    ["aot_eager", "inductor", "cpp_wrapper", "export"],
    {"aot_eager": [dropped_in_a_map]},
)
def test_backward_sees_the_random_numbers_of_forward(program, way):
    x = torch.ones(4, 512, requires_grad=True)
    function = traced(way, program, (x.detach(), T(2)))
    result = function(x, T(3))
    assert_close(torch.autograd.grad(result.sum(), x)[0], result)
    # Each step, row and call has a mask of its own.
    assert abs(result.bool().float().mean() - 0.75**3) < 0.05
    assert not (result[0].equal(result[1]) or result.equal(function(x, T(3))))


def test_a_dropout_of_nothing_lowers():
    def program(xs, w, n):
        return repeat(lambda h: dropout(h @ w, 0.0), xs, n)

    check(program, traced("lowered", program, arguments(2)), *arguments(3))


def lookups(xs, w, n, sparse=True):
    def step(h):
        bags = h.argsort(1)
        ids, rows = bags[:, 0], torch.arange(h.shape[0])
        h = h + embedding(ids, w, padding_idx=1, sparse=sparse)
        h = h + tfops.embedding_bag(bags, w, mode="sum", sparse=sparse, per_sample_weights=h)
        return h + tfops.sparse_segment_sum(w, ids, rows, h.shape[0], sparse_gradient=sparse)

    return repeat(step, xs, n)


def checkpointed_lookups(xs, w, n, sparse=True):
    def step(h):
        return h + embedding(h.argmax(1), w, sparse=sparse)

    return repeat(lambda h: checkpoint(step, h, use_reentrant=False), xs, n)


@each(
    [lookups, checkpointed_lookups], ["dynamic", "cpp_wrapper", "lowered"], {"dynamic": [lookups]}
)
def test_a_sparse_gradient_becomes_dense(program, way):
    check(lambda *args: program(*args, False), traced(way, program, arguments(2)), *arguments(3))


@pytest.mark.parametrize("lowers", [False, pytest.param(True, marks=slow)])
def test_a_sum_of_sizes_is_saved(lowers):
    def program(xs, ys):
        def step(h):
            return h + torch.cat([h, ys]).sum() / sum([h.shape[0], ys.shape[0], 1])

        return repeat(step, xs, 2)

    sizes, file = [({0: torch.export.Dim.DYNAMIC},) * 2], io.BytesIO()
    found = torch.export.export(
        Model(program), (torch.ones(3), torch.ones(4)), None, dynamic_shapes=sizes
    )
    torch.export.save(tfops.export.lower(found) if lowers else found, file)
    check(program, torch.export.load(file).module(), torch.randn(5), torch.randn(2))


@slow
def test_a_compiled_step_has_an_accurate_tanh():
    x = torch.cat([torch.linspace(0, 10, 9_995), torch.logspace(-30, 0, 1_000)])
    x = torch.cat([x, T([0.5, 90, 1e30, torch.inf, torch.nan])])
    x = torch.stack([x, -x])
    found = compiled(lambda x: tfops.map_fn(torch.tanh, x), "inductor")(x)
    assert_close(found.double(), x.double().tanh(), rtol=2 * 2**-23, atol=0, equal_nan=True)
    assert found[1, 0].signbit()


def test_a_memory_budget_is_refused_if_it_could_change_a_mask():
    x = torch.ones(4, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0):
        with pytest.raises(Exception, match="activation_memory_budget under 1, backward could"):
            compiled(dropped_in_a_while)(x, T(2))
        check(lambda x: repeat(torch.sin, x, 3), compiled(lambda x: repeat(torch.sin, x, 3)), x)


@pytest.mark.parametrize("way", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_autocast_reaches_the_body(way):
    def mixed(xs, w, n):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):  # which sums in bfloat16
            return repeat(lambda h: (h @ w).float(), xs, n)

    xs, w = T([[1.001, 2.0]]), T([[1.0, 2.0], [0.0, 1.0]])
    check(mixed, compiled(mixed, way), xs, w, T(2))


@slow
def test_a_count_that_depends_on_data_needs_no_fullgraph(capfd):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*runs eagerly")
        check(while_in_scans, torch.compile(while_in_scans), *arguments(3))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["while_loop", "map_fn"])
def test_a_body_that_cannot_be_traced_runs_eagerly_and_says_why(name):
    def step(h):
        return h * 2 if h.sum() < 5 else h

    def function(x):
        return repeat(step, x, 3) if name == "while_loop" else tfops.map_fn(step, x)

    x = T([1.0, 2.0])
    with pytest.warns(match=f"^{name} runs eagerly: .*[Dd]ata.dependent") as found:
        assert_close(torch.compile(function, backend="eager")(x), function(x))
    assert [(w.filename, str(w.message).count("\n")) for w in found] == [(__file__, 0)]


def test_an_exported_loop_runs_in_inference_mode():
    args = arguments(3)
    module = traced("export", assigned_rows, args)
    with torch.inference_mode():
        assert_close(module(*args), assigned_rows(*args))


def test_an_exported_loop_has_forward_derivatives_and_refuses_a_second_backward():
    xs, w, n = arguments(3)
    module = traced("export", transposed_steps, (xs, w, n))
    found, expected = (
        torch.func.jvp(lambda xs, f=f: f(xs, w, n), (xs,), (xs,))
        for f in (module, transposed_steps)
    )
    assert_close(found, expected)
    [grad] = torch.autograd.grad(module(xs.requires_grad_(), w, n).sum(), xs, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad((grad * xs).sum(), xs)
