"""The ops that TensorFlow runs only on a GPU, against Keras's CPU layers and torch's."""

import keras
import pytest
import tensorflow as tf
import torch
from keras.src.backend.tensorflow import rnn as keras_rnn
from torch.nn.utils import rnn

from tests.helpers.convert.cases import CASES
from tests.helpers.convert.parity import (
    assert_near,
    assert_same_function,
    converted,
    fixed_spec,
    traced,
)
from tests.helpers.tensorflow_parity import to_tensorflow
from torch_tfops import convert

raw = tf.raw_ops


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_graph_that_keras_builds_for_a_gpu(kind, is_masked, monkeypatch):
    built = {"is_cuda_build": True, "is_rocm_build": False}  # which decides a GRU's gate order
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)
    layer = getattr(keras.layers, kind)(3, return_sequences=True, return_state=True)
    layer.zero_output_for_mask = True
    layer.build((2, 5, 4))
    weights = [torch.randn(*x.shape) / 2 for x in layer.weights]
    states = [torch.randn(2, 3) for _ in range(1 + (kind == "LSTM"))]
    mask = tf.sequence_mask([5, 2]) if is_masked else None

    def on_gpu(x, *others):
        build = getattr(keras_rnn, f"_cudnn_{kind.lower()}")
        flags = {"time_major": False, "go_backwards": False, "return_sequences": True}
        return build(x, *others, mask=mask, **flags)[1:]

    def on_cpu(x, *others):
        return layer.stateless_call(
            others[-3:], layer.non_trainable_variables, x, list(others[:-3]), mask
        )[0]

    inputs = [torch.randn(2, 5, 4), *states, *weights]
    assert_same_function(converted(on_gpu, inputs, fixed_spec), on_cpu, inputs)


def flat(network):
    """cuDNN's order is torch's, but that all biases come last."""
    named = sorted(network.named_parameters(), key=lambda pair: "bias" in pair[0])
    return torch.cat([x.flatten() for _, x in named])


NETWORKS = {
    "lstm": lambda **sizes: torch.nn.LSTM(4, 3, **sizes),
    "lstm projected": lambda **sizes: torch.nn.LSTM(4, 3, proj_size=2, **sizes),
    "gru": lambda **sizes: torch.nn.GRU(4, 3, **sizes),
    "rnn_tanh": lambda **sizes: torch.nn.RNN(4, 3, **sizes),
    "rnn_relu": lambda **sizes: torch.nn.RNN(4, 3, nonlinearity="relu", **sizes),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("name", "version", "directions"),
    [("lstm", "", 2), ("gru", "V2", 2), ("rnn_tanh", "", 1), *((x, "V3", 2) for x in NETWORKS)],
)
def test_deep_networks(name, version, directions):
    network = NETWORKS[name](num_layers=2, bidirectional=directions == 2)
    lengths = [5, 2] if version == "V3" else [5, 5]
    attrs = {
        "rnn_mode": name.split()[0],
        "direction": ["uni", "bi"][directions - 1] + "directional",
    }
    if version == "V3":
        attrs |= {"sequence_lengths": lengths, "num_proj": network.proj_size}

    def program(x, h, c, params):
        op = getattr(raw, f"CudnnRNN{version}")
        return op(input=x, input_h=h, input_c=c, params=params, **attrs)[: 2 + ("lstm" in name)]

    x, c = torch.randn(5, 2, 4, requires_grad=True), torch.randn(2 * directions, 2, 3)
    h = torch.randn(2 * directions, 2, network.proj_size or 3)
    inputs = [x, h, c, flat(network)]
    found = converted(program, inputs, fixed_spec)(*inputs)
    rows, last = network(rnn.pack_padded_sequence(x, lengths), (h, c) if "lstm" in name else h)
    wanted = [rnn.pad_packed_sequence(rows)[0], *tf.nest.flatten(last)]
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair)
    leaves = [x, *network.parameters()]
    gradients = [
        torch.autograd.grad(sum(y.sin().sum() for y in ys), leaves) for ys in (found, wanted)
    ]
    for pair in zip(*gradients, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("input_mode", ["skip_input", "auto_select"])
def test_a_skipped_input_is_added_as_it_is(input_mode):
    def program(x, h, params):
        attrs = {"rnn_mode": "rnn_tanh", "input_mode": input_mode}
        return raw.CudnnRNN(input=x, input_h=h, input_c=0.0, params=params, **attrs).output

    inputs = x, h, params = torch.randn(1, 2, 3), torch.randn(1, 2, 3), torch.randn(15)
    wanted = torch.tanh(x + h @ params[:9].view(3, 3).T + params[9:12] + params[12:])
    assert_near(converted(program, inputs, fixed_spec)(*inputs), wanted)


@pytest.mark.parametrize("is_training", [False, True])
def test_dropout_between_layers(is_training):
    def program(x, params):
        attrs = {"rnn_mode": "rnn_relu", "dropout": 0.25, "is_training": is_training}
        h = tf.zeros([2, 4000, 1])
        return raw.CudnnRNN(input=x, input_h=h, input_c=0.0, params=params, **attrs).output

    inputs = torch.full([1, 4000, 1], 3.0), torch.tensor([1.0, 0, 1, 0, 0, 0, 0, 0])
    y = convert.from_function(traced(program, inputs, fixed_spec), check=False)(*inputs)
    assert y.unique().tolist() == ([0, 4] if is_training else [3])
    assert y.mean().item() == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("version", ["", "V2"])
def test_the_layout_of_the_parameters(version):
    network = torch.nn.LSTM(4, 3, 2, bidirectional=True, proj_size=2 if version else 0)
    sizes = {"num_layers": 2, "num_units": 3, "input_size": 4, "direction": "bidirectional"}
    sizes |= {"num_proj": 2} if version else {}
    counts = {"num_params_weights": 36, "num_params_biases": 32} if version else {"num_params": 32}

    def program(params):
        split = getattr(raw, f"CudnnRNNParamsToCanonical{version}")
        weights, biases = split(params=params, **sizes, **counts)
        join = getattr(raw, f"CudnnRNNCanonicalToParams{version}")
        size = raw.CudnnRNNParamsSize(T=tf.float32, S=tf.int32, **sizes)
        return (
            weights[5],
            weights[-1],
            biases[9],
            join(weights=weights, biases=biases, **sizes),
            size,
        )

    params = flat(network)
    last = network.weight_hr_l1_reverse if version else network.weight_hh_l1_reverse[9:]
    wanted = [network.weight_hh_l0[3:6], last, network.bias_ih_l0_reverse[3:6], params]
    *found, size = converted(program, [params])(params)
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair)
    assert size.tolist() == [len(params)]


def test_the_ctc_loss_whose_blank_comes_first():
    labels = tf.sparse.from_dense([[1, 1, 2], [3, 2, 0]])
    sparse = {"labels_indices": labels.indices, "labels_values": labels.values}

    def on_gpu(logits):
        return raw.CTCLossV2(inputs=logits, sequence_length=[6, 4], **sparse).loss

    def on_cpu(logits):
        return tf.nn.ctc_loss(labels, logits, None, [6, 4], blank_index=0)

    inputs = [torch.randn(6, 2, 4)]
    assert_same_function(converted(on_gpu, inputs), on_cpu, inputs)


def test_the_gradient_of_the_lstm_block_with_cudnn_s_order_of_gates():
    """TensorFlow has the right kernel for it, but registers the one for the other order."""
    function, inputs, _, _ = CASES["lstm block V2"]
    leaves = [x.detach().requires_grad_() for x in inputs]
    upstream = torch.randn(2, 5, 2, 3).unbind()
    found = torch.autograd.grad(converted(function, inputs)(*leaves), leaves, upstream)
    names = "x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"
    named = dict(zip(names, map(to_tensorflow, inputs), strict=True))
    named |= {"seq_len_max": 5, "use_peephole": True}
    named |= raw.BlockLSTMV2(**named)._asdict()
    wanted = raw.BlockLSTMGradV2(**named, cs_grad=upstream[0].numpy(), h_grad=upstream[1].numpy())
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair)


def test_a_checkpoint_that_holds_the_matrices(tmp_path):
    """As that of `tf.contrib.cudnn_rnn`, whose Saver packs them when it restores."""
    network, v1 = torch.nn.RNN(4, 3), tf.compat.v1
    stored = {name: x.detach().numpy() for name, x in network.named_parameters()}
    prefix, names = (
        str(tmp_path / "model"),
        {"tensor_names": list(stored), "shape_and_slices": [""] * 4},
    )
    raw.SaveV2(prefix=prefix, tensors=list(stored.values()), **names)
    with tf.Graph().as_default():
        params = v1.Variable(tf.zeros([0]), name="opaque_kernel", validate_shape=False)
        x, mode = v1.placeholder(tf.float32, [None, 2, 4], "x"), {"rnn_mode": "rnn_tanh"}
        h = tf.zeros([1, 2, 3])
        raw.CudnnRNN(input=x, input_h=h, input_c=0.0, params=params, name="y", **mode)
        file = tf.constant(prefix)
        parts = raw.RestoreV2(prefix=file, dtypes=[tf.float32] * 4, **names)
        sizes = {"num_layers": 1, "num_units": 3, "input_size": 4}
        packed = raw.CudnnRNNCanonicalToParams(weights=parts[:2], biases=parts[2:], **sizes, **mode)
        restore = params.assign(packed, read_value=False)
        saver = v1.train.SaverDef(filename_tensor_name=file.name, restore_op_name=restore.name)
        graph = v1.train.export_meta_graph(saver_def=saver)
    module, x = convert.from_graph_def(graph, "x", "y", checkpoint=prefix), torch.randn(5, 2, 4)
    assert_near(module(x), network(x)[0])
    assert [name for name, _ in module.named_parameters()] == ["opaque_kernel"]
