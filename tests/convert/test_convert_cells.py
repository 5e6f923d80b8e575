"""Standard recurrent layers run on torch's kernels and on ONNX's."""

from functools import partial
from itertools import pairwise
from unittest import mock

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers
from torch.export import Dim
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.helpers.convert.parity import (
    assert_near,
    assert_same_model,
    ops_run_by,
    with_realistic_statistics,
)
from tests.helpers.cuda.fakes import disguised_as_cuda
from tests.helpers.export.programs import Onnx
from torch_tfops import convert


def converted(layer, *shape):
    inputs = keras.Input([None, 3])
    model, x = keras.Model(inputs, layer(inputs)), torch.randn(*shape or (2, 5), 3)
    with_realistic_statistics(model, x)
    return model, convert.from_keras(model, check=False), x


KERNELS = {"aten::lstm": "lstm", "GruOnCpu": "gru"}


def kernels_of(module, *inputs):
    return [KERNELS[x] for x in ops_run_by(module, *inputs) if x in KERNELS]


LAYERS = {
    "lstm": (lambda: layers.LSTM(4, return_sequences=True, return_state=True), ["lstm"]),
    "both ways": (lambda: layers.Bidirectional(layers.LSTM(4)), ["lstm"] * 2),
    "gru": (lambda: layers.GRU(4, return_sequences=True, go_backwards=True), ["gru"]),
    "reset first": (lambda: layers.GRU(4, reset_after=False), []),
    "other gates": (lambda: layers.LSTM(4, recurrent_activation="tanh"), []),
    "other cell": (lambda: layers.GRU(4, activation="sigmoid"), []),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients(name):
    make, kernels = LAYERS[name]
    model, module, x = converted(make())
    assert kernels_of(module, x) == kernels
    assert_same_model(model, [x], module=module)


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_transforms_and_second_derivatives(kind):
    model, module, x = converted(kind(4, return_sequences=True))
    theirs = tf.constant(x.numpy())
    with tf.GradientTape() as outer:
        outer.watch(theirs)
        with tf.GradientTape() as inner:
            inner.watch(theirs)
            out = model(theirs)
        slope = inner.gradient(out, theirs)
        penalty = tf.reduce_sum(slope**2)
    leaf = x.clone().requires_grad_()
    (found,) = torch.autograd.grad(module(leaf).sum(), leaf, create_graph=True)
    assert_near(torch.autograd.grad(found.square().sum(), leaf)[0], outer.gradient(penalty, theirs))
    assert_near(torch.vmap(module)(x[:, None])[:, 0], out)
    assert_near(torch.func.jvp(module, (x,), (torch.ones_like(x),))[1].sum(), tf.reduce_sum(slope))
    assert_near(torch.compile(module, backend="aot_eager", fullgraph=True)(x), out)
    assert module(x[:0]).shape == (0, 5, 4)
    x[0, 3, 0] = torch.nan
    assert_near(module(x), model(x.numpy()))


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_result_may_change_in_place(kind):
    model, module, x = converted(kind(4, return_sequences=True))
    theirs = tf.constant(x.numpy())
    with tf.GradientTape() as tape:
        tape.watch(theirs)
        out = 2 * model(theirs)
    module(x.requires_grad_()).mul_(2).sum().backward()
    assert_near(x.grad, tape.gradient(out, theirs))


def test_a_grus_backward_runs_twice_batched_and_under_autocast():
    model, module, x = converted(layers.GRU(4))
    theirs = tf.constant(x.numpy())
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(theirs)
        out = model(theirs)
    wanted = tape.jacobian(out, theirs, experimental_use_pfor=False).numpy()
    out, seeds = module(x.requires_grad_()), torch.eye(8).view(8, 2, 4)
    (batched,) = torch.autograd.grad(out, x, seeds, retain_graph=True, is_grads_batched=True)
    assert_near(batched.view(wanted.shape), wanted)
    with torch.autocast("cpu"):
        assert_near(torch.autograd.grad(out, x, seeds[0])[0], wanted[0, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_selective_checkpoint_saves_the_products(kind, dtype):
    layer = getattr(tf_keras.layers, kind)(4, return_sequences=True, dtype=dtype)
    model = tf_keras.Sequential([tf_keras.Input([None, 3], dtype=dtype), layer])
    module, x = (
        convert.from_keras(model, check=False),
        torch.randn(2, 5, 3).to(getattr(torch, dtype)),
    )
    theirs = tf.constant(x.numpy())
    with tf.GradientTape() as tape:
        tape.watch(theirs)
        out = model(theirs)
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.mm.default]
    policy = partial(create_selective_checkpoint_contexts, saved)
    checkpoint(module, x.requires_grad_(), use_reentrant=False, context_fn=policy).sum().backward()
    assert_near(x.grad, tape.gradient(out, theirs))


def test_a_cell_with_its_gates_in_another_order_keeps_its_loop():
    class Cell(layers.LSTMCell):
        def _compute_carry_and_output_fused(self, z, c):
            i, g, f, o = z
            return super()._compute_carry_and_output_fused((i, f, g, o), c)

    model, module, x = converted(layers.RNN(Cell(4)))
    assert kernels_of(module, x) == []
    assert_same_model(model, [x], module=module)


MASKS = [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]]
MASKED = {
    "repeats": lambda kind, _: kind(4, return_sequences=True, return_state=True),
    "zeros": lambda kind, _: kind(4, return_sequences=True, zero_output_for_mask=True),
    "backwards": lambda kind, _: kind(4, return_state=True, go_backwards=True),
    "both ways": lambda kind, both: both(kind(4, return_sequences=True)),
}


def masked(library, kind, form):
    """Its inputs are the sequences, the mask and the first state."""
    layer = MASKED[form](getattr(library.layers, kind), library.layers.Bidirectional)
    count = (1 + (kind == "LSTM")) * (1 + (form == "both ways"))
    x, mask = library.Input([None, 3]), library.Input([None], dtype="bool")
    state = [library.Input([4]) for _ in range(count)]
    model = library.Model([x, mask, *state], layer(x, mask=mask, initial_state=state))
    inputs = [torch.randn(5, 5, 3), torch.tensor(MASKS).bool(), *torch.randn(count, 5, 4)]
    with_realistic_statistics(model)
    return model, convert.from_keras(model, check=False), inputs


@pytest.mark.parametrize("form", MASKED)
@pytest.mark.parametrize(("library", "kind"), [(keras, "LSTM"), (keras, "GRU"), (tf_keras, "LSTM")])
def test_any_mask(library, kind, form):
    model, module, inputs = masked(library, kind, form)
    assert set(kernels_of(module, *inputs)) == {kind.lower()}
    assert_same_model(model, inputs, module=module)
    inputs[0][~inputs[1]] = torch.nan
    wanted = tf.nest.flatten(model([x.numpy() for x in inputs]))
    looped = torch.vmap(module)(*[x[None] for x in inputs])
    for x, y, z in zip(*map(tf.nest.flatten, (module(*inputs), looped)), wanted, strict=True):
        assert_near(x, z)
        assert_near(y[0], z)
    inputs[0].normal_(), inputs[1].zero_()
    assert_same_model(model, inputs, module=module)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_for_cudnn_the_weights_lie_side_by_side(kind):
    model, module, inputs = masked(keras, kind, "zeros")
    kernel = getattr(torch, name := kind.lower())
    with disguised_as_cuda(), mock.patch.object(torch, name, wraps=kernel) as call:
        out = module(*inputs)
    assert_near(out, model([x.numpy() for x in inputs]))
    weights = call.call_args.args[2]
    assert all(x.data_ptr() + x.nbytes == y.data_ptr() for x, y in pairwise(weights))


def test_one_step_of_a_large_cell_copies_no_weights():
    model, module, x = converted(layers.LSTM(128), 1, 1)
    assert kernels_of(module, x) == [] and kernels_of(module, x.repeat(1, 9, 1)) == ["lstm"]
    assert_same_model(model, [x], module=module)


def test_dropout_of_the_inputs_is_one_mask_for_all_steps():
    model = keras.Sequential([keras.Input([None, 40]), layers.GRU(4, dropout=0.5)])
    module, x = convert.from_keras(model, training=True), torch.randn(2, 5, 40, requires_grad=True)
    assert kernels_of(module, x) == ["gru"]
    (out := module(x)).sum().backward()
    is_kept = x.grad != 0
    assert (is_kept == is_kept[:, :1]).all() and 20 < is_kept[:, 0].sum() < 60
    assert_near(out, model((2 * x * is_kept).detach().numpy()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnx_gets_its_own_nodes():
    both = layers.Bidirectional(layers.LSTM(4, return_sequences=True))
    last = layers.GRU(5, return_sequences=True, return_state=True)
    model, module, x = converted(lambda x: last(both(x)))
    run = Onnx(module, (x,), dynamic_shapes=[[Dim.DYNAMIC, Dim.DYNAMIC, None]])
    assert [x for x in run.operators if x in ("LSTM", "GRU", "Loop")] == ["LSTM", "LSTM", "GRU"]
    for x in torch.randn(3, 7, 3), torch.randn(1, 1, 3):
        for found, wanted in zip(run(x), model(x.numpy()), strict=True):
            assert_near(found, wanted)
    assert [y.shape for y in run(torch.zeros(0, 4, 3))] == [(0, 4, 5), (0, 5)]
    assert run(torch.zeros(2, 0, 3))[1].tolist() == [[0] * 5] * 2
