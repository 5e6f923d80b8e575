"""nn.BatchNormalization as a torch module. test_batch_norm_tensorflow.py compares it with Keras."""

import copy
import math
import pickle

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.testing import assert_close

from tests.helpers.batch_norm.reference import parameters, trained
from torch_tfops.nn import BatchNormalization, update_statistics


def loaded(channels=3, **options):
    layer = BatchNormalization(**options)
    layer.set_weights(parameters(channels))
    return layer


@pytest.mark.parametrize("padding", [0.0, math.nan, math.inf])
def test_masked_values_do_not_count(padding, device):
    layer = BatchNormalization(momentum=0, epsilon=0, device=device)
    x = torch.tensor([[1], [5], [padding], [padding]], device=device)
    assert layer(x, mask=[1, 1, 0, 0])[:2].tolist() == [[-1], [1]]
    assert (layer.moving_mean.item(), layer.moving_variance.item()) == (3, 4)


def test_a_mask_for_channels_first_with_a_large_mean():
    x, mask = torch.randn(6, 50, 3) + 10_000, torch.rand(6, 50) < 0.2
    layer = BatchNormalization(1, momentum=0)
    layer(x.mT, mask=mask[:, None])
    assert_close(layer.moving_variance, trained(x, 1, 0, 0, mask)[2].float())


def test_the_ways_to_run_as_in_inference():
    layer, x = loaded(), torch.randn(5, 3)
    before = copy.deepcopy(layer.state_dict())
    expected = (x - layer.moving_mean) / (layer.moving_variance + 0.001).sqrt()
    expected = expected * layer.gamma + layer.beta
    assert_close(layer(x, training=False), expected)
    assert_close(layer.eval()(x), expected)
    layer.trainable = False
    frozen = layer.train()(x, training=True)
    assert_close(frozen, expected)
    assert not frozen.requires_grad
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}], ids=str)
def test_state_round_trips(options):
    layer, x = BatchNormalization(**options), torch.randn(5, 3)
    assert layer.get_weights() == []
    layer(x).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    by_dict, by_weights = BatchNormalization(**options), BatchNormalization(**options)
    by_dict.load_state_dict(layer.state_dict())
    by_weights.set_weights(layer.get_weights())
    assert len(layer.state_dict()) == 4 - len(options)
    for other in by_dict, by_weights, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_close(other.state_dict(), layer.state_dict(), rtol=0, atol=0)
        assert_close(other.eval()(x), layer.eval()(x), rtol=0, atol=0)


def test_a_layer_first_called_in_inference_mode_can_train():
    layer, x = BatchNormalization(), torch.randn(5, 3)
    optimizer = torch.optim.SGD(layer.parameters(), 0.5)
    with torch.inference_mode():
        layer.eval()(x)
    layer.train()(x).sum().backward()
    optimizer.step()
    assert_close(layer.beta.detach(), torch.full((3,), -2.5))
    layer.reset_parameters()
    assert [weight[0] for weight in layer.get_weights()] == [1, 0, 0, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_half_inputs(dtype):
    layer, x = loaded(dtype=dtype), torch.randn(40, 3).bfloat16()
    wide = copy.deepcopy(layer).float()
    assert_close(layer(x), wide(x.float()).bfloat16())
    assert_close(layer.moving_variance, wide.moving_variance.to(dtype))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
def test_training_compiles_from_the_first_call(is_masked, backend):
    torch.compiler.reset()
    eager, layer = BatchNormalization(), BatchNormalization()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in (5, "default"), (6, "default"), (9, "fail_on_recompile"):
        x, upstream = torch.randn(2, size, 4, 3)
        x, mask = x.clone(), torch.rand(size, 4) < 0.7 if is_masked else None
        with torch.compiler.set_stance(stance):
            found = compiled(x, mask=mask)
        expected = eager(x, mask=mask)
        torch.autograd.backward([found, expected], [upstream, upstream])
        assert_close(found, expected)
    assert_close(layer.state_dict(), eager.state_dict())
    assert_close(layer.gamma.grad, eager.gamma.grad)


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_export(training):
    layer, x = loaded().train(training), torch.randn(7, 3)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(copy.deepcopy(layer), (torch.randn(5, 3),), dynamic_shapes=shapes)
    assert "tfops._" not in str(program)  # internal ops may change
    module = program.run_decompositions().module()
    assert_close(module(x), layer(x))
    assert_close(module.moving_mean, layer.moving_mean)


def test_an_ensemble_trains_under_vmap():
    layers, x = [loaded(), loaded()], torch.randn(5, 3)
    weights, buffers = torch.func.stack_module_state(layers)

    def loss(weights, buffers):
        return functional_call(layers[0], (weights, buffers), x).sin().sum()

    found = vmap(grad(loss))(weights, buffers)
    for index, layer in enumerate(layers):
        layer(x).sin().sum().backward()
        assert_close(found["gamma"][index], layer.gamma.grad)
        assert_close(buffers["moving_mean"][index], layer.moving_mean)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda layer: layer(torch.ones(2, 4)), r"gamma must have shape \[4\], .* got \[3\]"),
        (lambda layer: layer(torch.ones(2, 3, device="meta")), "gamma must be on .* got cpu"),
        (lambda layer: layer(torch.ones(2, 3).long()), "inputs must be .* got torch.int64"),
        (lambda layer: layer(torch.ones(2, 3), mask=[1, 0, 1]), r"mask must .* got \[3\]"),
        (lambda layer: layer(torch.ones(2, 2, 3), mask=[1, 0]), r"mask must .* got \[2\]"),
        (lambda layer: layer.set_weights([[1, 2, 3]] * 3), "weights must be 4 arrays .* got 3"),
        (
            lambda layer: layer.set_weights([[1, 2, 3]] * 3 + [[1]]),
            r"moving_variance must have shape \[3\], got \[1\]",
        ),
        (
            lambda _: BatchNormalization(64)(torch.ones(2, 64)),
            "axis must .* got 64; .* num_features",
        ),
        (lambda _: BatchNormalization(dtype=torch.int32), "dtype must .* got torch.int32"),
        (lambda _: BatchNormalization(momentum=2), "momentum must be from 0 to 1, got 2"),
        (lambda _: BatchNormalization(num_features=-1), "num_features must not be negative"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(action, message):
    layer = loaded()
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=f"BatchNormalization: {message}"):
        action(layer)
    assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_keras_2_moves_towards_the_unbiased_variance():
    x = torch.tensor([1.0, 5.0, 9.0]).reshape(3, 1, 1, 1)
    for unbiased, variance in (False, 4), (True, 8):
        layer = BatchNormalization(momentum=0, epsilon=0, unbiased_variance=unbiased)
        assert layer(x[:2]).flatten().tolist() == [-1, 1]
        assert layer.moving_variance == variance
        layer(x, mask=x[..., 0] > 1)
        assert layer.moving_variance == variance
        layer(x[:1])
        assert layer.moving_variance == 0


def test_a_layer_can_be_built_inside_a_transform():
    def first(x):
        return BatchNormalization(epsilon=12, num_features=1)(x)[0, 0]

    # The result is (a - b) / 2 / sqrt((a - b)**2 / 4 + 12).
    assert_close(
        torch.func.grad(first)(torch.tensor([[1.0], [5.0]])), torch.tensor([[3], [-3]]) / 32
    )


def test_statistics_are_recomputed_for_our_layers_and_torchs():
    class Branches(torch.nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    ours, frozen = (BatchNormalization(num_features=1, trainable=t) for t in (True, False))
    model = Branches([ours, frozen, torch.nn.BatchNorm1d(1)]).eval()
    ours.moving_mean.fill_(torch.nan)
    batches = torch.tensor([[1.0, 5.0], [7.0, 7.0], [0.0, 4.0]])[..., None]
    update_statistics([(batch, "label") for batch in batches], model)
    found = [float(value) for value in model.buffers()]
    assert found == pytest.approx([4, 8 / 3, 0, 1, 4, 16 / 3, 3])
    assert (ours.momentum, model[2].momentum, ours.training) == (0.99, 0.1, False)


def test_recomputed_statistics_skip_empty_batches_and_do_not_stall():
    layer = BatchNormalization(dtype=torch.bfloat16)
    batches = torch.linspace(0, 10, 600)[:, None, None].expand(600, 2, 1)
    update_statistics([torch.empty(0, 1), *batches, torch.empty(0, 1)], layer)
    assert (layer.moving_mean.item(), layer.moving_variance.item()) == (5, 0)


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_one_graph_may_infer_before_and_after_it_trains(backend):
    layer = BatchNormalization(momentum=0, epsilon=0, num_features=1)

    def step(x):
        return torch.cat([layer(x, training=mode)[1] for mode in (False, True, False)])

    torch.compiler.reset()
    run = torch.compile(step, backend=backend, fullgraph=True) if backend else step
    out = run(torch.tensor([[1.0], [5.0]]))  # the statistics move from 0 and 1 to 3 and 4
    assert out.tolist() == [5, 1, 1]
    out.backward(torch.tensor([1.0, 10.0, 100.0]))
    assert layer.gamma.grad == 115


def test_training_tells_autograd_that_the_statistics_changed():
    layer, weight = BatchNormalization(num_features=2), torch.ones(2, requires_grad=True)
    loss = (layer.moving_variance * weight).sum()
    layer(torch.randn(4, 2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("step", [1, 2])
def test_buffers_of_any_strides_move_once(step, device):
    layer = BatchNormalization(momentum=0.5, num_features=2, device=device)
    layer.moving_variance = torch.ones(2 * step, device=device)[::step]
    layer(torch.tensor([[1.0, 0.0], [7.0, 4.0]], device=device))
    assert (layer.moving_mean.tolist(), layer.moving_variance.tolist()) == ([2, 1], [5, 2.5])


@pytest.mark.parametrize("unbiased_variance", [False, True])
@pytest.mark.parametrize("shape", [(0, 2), (3, 0, 2)])
def test_an_empty_batch_leaves_the_statistics(shape, unbiased_variance):
    layer = BatchNormalization(unbiased_variance=unbiased_variance)
    layer.set_weights([[1, 1.0], [0, 0.0], [3, 4.0], [5, 6.0]])
    layer(torch.empty(shape)).sum().backward()
    assert [buffer.tolist() for buffer in layer.buffers()] == [[3, 4], [5, 6]]
    assert [weight.grad.tolist() for weight in layer.parameters()] == [[0, 0], [0, 0]]


def test_a_mask_that_keeps_nothing_counts_as_zeros_unless_the_batch_is_empty():
    layer, x = BatchNormalization(momentum=0.5), torch.tensor([[2.0, 5.0], [6.0, 9.0]])
    layer(x, mask=[[True, False], [True, False]])  # Keras takes 0 for that mean and variance
    layer(x[:0], mask=torch.ones(0, dtype=torch.bool))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[2, 0], [2.5, 0.5]]


def test_a_compiled_batch_that_turns_out_empty_leaves_the_statistics():
    layer, x = BatchNormalization(momentum=0.5, num_features=1), torch.tensor([[2.0], [6.0]])
    torch.compiler.reset()
    compiled = torch.compile(lambda keep: layer(x[keep]), backend="aot_eager", fullgraph=True)
    for keep in [True, True], [False, False]:
        compiled(torch.tensor(keep))
        assert [buffer.tolist() for buffer in layer.buffers()] == [[2], [2.5]]


def test_recomputed_statistics_give_no_weight_to_a_batch_with_nothing_kept():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = BatchNormalization()

        def forward(self, x):
            return self.layer(x, mask=x[:, 0] > 0)

    model = Model()
    update_statistics(torch.tensor([[[1.0], [3.0]], [[0.0], [0.0]], [[8.0], [0.0]]]), model)
    assert [buffer.tolist() for buffer in model.buffers()] == [[5], [0.5]]


def test_data_parallel_can_replicate_a_layer_that_has_weights():
    layer = BatchNormalization()
    with pytest.raises(RuntimeError, match="uninitialized parameters"):
        layer._replicate_for_data_parallel()
    layer(torch.ones(2, 3))
    assert layer._replicate_for_data_parallel().moving_mean is layer.moving_mean
