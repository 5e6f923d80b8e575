"""Runs a converted module beside TensorFlow, and compares results and gradients."""

import numpy as np
import tensorflow as tf
import torch
from torch.testing import assert_close

from tests.helpers.tensorflow_parity import to_tensorflow, to_torch
from torch_tfops import convert


def assert_near(found, wanted, tolerance=1e-5, what="", floor=1e-2):
    """Within `tolerance` of the largest value."""
    wanted = wanted if isinstance(wanted, torch.Tensor) else to_torch(tf.convert_to_tensor(wanted))
    atol = 0
    if wanted.numel() and (wanted.is_floating_point() or wanted.is_complex()):
        atol = tolerance * max(float(wanted.detach().abs().nan_to_num(0, 0).max()), floor)
    assert_close(found, wanted, rtol=0, atol=atol, equal_nan=True, msg=lambda x: f"{what}: {x}")


def free_spec(x):
    return tf.TensorSpec([None] * x.ndim, to_tensorflow(x).dtype)


def fixed_spec(x):
    return tf.TensorSpec(x.shape, to_tensorflow(x).dtype)


def traced(function, inputs, spec=free_spec):
    return tf.function(function, autograph=False).get_concrete_function(*map(spec, inputs))


def converted(function, inputs, spec=free_spec):
    return convert.from_function(traced(function, inputs, spec), check=False)


def assert_same_function(module, function, inputs, variables=None, tolerance=1e-5, gradients=True):
    """`variables` are TensorFlow's, by the names of the module's parameters."""
    parameters = dict(module.named_parameters()) if gradients else {}
    assert not gradients or parameters.keys() == (variables or {}).keys()
    inputs = [x.detach().requires_grad_(gradients and x.is_floating_point()) for x in inputs]
    theirs = [to_tensorflow(x) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad] + list(parameters.values())
    sources = [y for x, y in zip(inputs, theirs, strict=True) if x.requires_grad]
    sources += [variables[name] for name in parameters]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        wanted = tf.nest.flatten(function(*theirs))
    found = tf.nest.flatten(module(*inputs))
    for place, (x, y) in enumerate(zip(found, wanted, strict=True)):
        assert_near(x, y, tolerance, f"result {place}")

    pairs = [(x, y) for x, y in zip(found, wanted, strict=True) if x.is_floating_point()]
    if not (leaves and pairs):
        return
    upstream = [torch.randn_like(x) for x, _ in pairs]
    expected = tape.gradient(
        [y for _, y in pairs], sources, [to_tensorflow(x) for x in upstream], "zero"
    )
    total = sum((x * grad).sum() for (x, _), grad in zip(pairs, upstream, strict=True))
    ours = [torch.zeros_like(x) for x in leaves]
    if total.requires_grad:
        ours = torch.autograd.grad(total, leaves, materialize_grads=True)
    expected = [to_torch(tf.convert_to_tensor(x)) for x in expected]
    # A gradient that is 0 in theory, as that of a bias before a batch norm, is all rounding.
    floor = max(
        [1e-2, *(0.1 * float(x.abs().max()) for x in expected[-len(parameters) :] if parameters)]
    )
    names = [f"input {place}" for place in range(len(leaves) - len(parameters))] + list(parameters)
    for name, x, y in zip(names, ours, expected, strict=True):
        assert_near(x, y, tolerance, f"gradient of {name}", floor)


def assert_same_model(model, inputs, training=False, tolerance=1e-4, module=None):
    """Of Keras. With `training`, the moving statistics must also move alike."""
    module = module or convert.from_keras(model, training=training, check=False)

    def by_name(variables):
        return {
            getattr(x, "path", x.name).removesuffix(":0").replace("/", "."): x for x in variables
        }

    def call(*xs):
        return model(xs[0] if len(xs) == 1 else list(xs), training=training)

    trainable = {
        name: getattr(x, "_value", x) for name, x in by_name(model.trainable_variables).items()
    }
    assert_same_function(module, call, inputs, trainable, tolerance)
    state = module.state_dict()
    for name, variable in by_name(model.non_trainable_weights).items():
        if "moving" in name:
            assert_near(state[name], variable.numpy(), tolerance, name)
    return module


def ops_run_by(module, *inputs):
    with torch.profiler.profile() as profile:
        module(*inputs)
    return [event.name for event in profile.events()]


def with_realistic_statistics(model, *inputs):
    """Random scales and offsets, and moving statistics near those that `inputs` give."""
    random = np.random.default_rng(0)
    for variable in model.weights:
        name = variable.name.rpartition("/")[2]
        if name.startswith(("gamma", "beta", "bias")):
            center, spread = (1, 0.2) if name.startswith("gamma") else (0, 0.1)
            variable.assign(random.normal(center, spread, variable.shape).astype("float32"))
    layers = [x for x in model._flatten_layers() if hasattr(x, "moving_mean")]
    if layers:
        momenta = [layer.momentum for layer in layers]
        for layer in layers:
            layer.momentum = 0.0
        model(*map(to_tensorflow, inputs), training=True)
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum
            variance = layer.moving_variance.numpy()
            layer.moving_variance.assign(variance * random.uniform(1, 1.5, variance.shape) + 0.01)
    return model
