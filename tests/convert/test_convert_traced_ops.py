"""The fused recurrent ops, audio features and tables compile, and export at other sizes."""

import pytest
import tensorflow as tf
import torch
from torch.export import Dim

from tests.helpers.convert.cases.tools import raw
from tests.helpers.convert.parity import assert_near, converted

RANDOM = tf.random.Generator.from_seed(0)


def lstm_block(x, w=RANDOM.normal([7, 12])):  # noqa: B008
    state, unused = tf.zeros([tf.shape(x)[1], 3]), dict.fromkeys(("wci", "wcf", "wco"), w[0, :3])
    steps = tf.shape(x, tf.int64)[0] - tf.cast(x[0, 0, 0] > 0, tf.int64)
    return raw.BlockLSTM(
        seq_len_max=steps, x=x, cs_prev=state, h_prev=state, w=w, b=w[0], **unused
    ).h


def cudnn(x, params=RANDOM.normal([162])):  # noqa: B008
    attrs = {"rnn_mode": "gru", "direction": "bidirectional"}
    h, lengths = tf.zeros([2, tf.shape(x)[1], 3]), tf.argmax(x[..., 0], 0, tf.int32) + 1
    return raw.CudnnRNNV3(
        input=x, input_h=h, input_c=0.0, params=params, sequence_lengths=lengths, **attrs
    ).output


def audio(x):
    power = raw.AudioSpectrogram(input=tf.tile(x[:, 0], [9, 1]), window_size=32, stride=8)
    return raw.Mfcc(
        spectrogram=power, sample_rate=8000, filterbank_channel_count=4, dct_coefficient_count=3
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", [lstm_block, cudnn, audio])
def test_compiled_and_exported(program):
    x, other = torch.randn(5, 2, 4, requires_grad=True), torch.randn(7, 3, 4)
    module = converted(lambda x: program(x), [x], lambda _: tf.TensorSpec([None, None, 4]))
    found, wanted = torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x)
    assert_near(found, wanted)
    assert_near(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (found, wanted)))
    exported = torch.export.export(module, (x.detach(),), dynamic_shapes=[[Dim.AUTO] * 3])
    assert_near(exported.module()(other), module(other))
