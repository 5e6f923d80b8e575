"""Fused recurrent cells, CTC, audio features and combined suppression."""

import tensorflow as tf
import torch

from tests.helpers.convert.cases.tools import case, normal, raw, unit

_LSTM = "x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b"


def _lstm_inputs(*x):
    states, peepholes = normal(2, 2, 3) * 2, normal(3, 3)
    return normal(*x), *states, normal(7, 12), *peepholes, normal(12)


def _block(op, *inputs, **attrs):
    """Returns the cell states and the outputs, which are all that TensorFlow differentiates."""
    named = dict(zip(_LSTM, inputs, strict=True))
    named["seq_len_max"] = tf.shape(inputs[0], tf.int64)[0]
    results = op(**named, **attrs)
    return results.cs, results.h


def _short_block(*inputs):
    results = raw.BlockLSTM(seq_len_max=2, **dict(zip(_LSTM, inputs, strict=True)))
    return results.cs, results.h, [x[:2] for x in results]  # TensorFlow leaves the rest unwritten


case(
    "lstm block",
    lambda *xs: _block(raw.BlockLSTM, *xs, forget_bias=0.5, cell_clip=0.7),
    *_lstm_inputs(5, 2, 4),
)
# TensorFlow differentiates V2 with V1's order of gates. test_convert_cudnn.py checks ours.
case(
    "lstm block V2",
    lambda *xs: _block(raw.BlockLSTMV2, *xs, use_peephole=True),
    *_lstm_inputs(5, 2, 4),
    gradients=False,
)
case(
    "lstm block with peepholes",
    lambda *xs: _block(raw.BlockLSTM, *xs, cell_clip=-1, use_peephole=True),
    *_lstm_inputs(5, 2, 4),
)
case("lstm block that stops early", _short_block, *_lstm_inputs(5, 2, 4), gradients=False)
case(
    "lstm cell",
    lambda *xs: raw.LSTMBlockCell(
        **dict(zip(_LSTM, xs, strict=True)), use_peephole=True, cell_clip=0.7
    ),
    *_lstm_inputs(2, 4),
    gradients=False,
)
case(
    "gru cell",
    lambda x, h, w_ru, w_c, b_ru, b_c: raw.GRUBlockCell(
        x=x, h_prev=h, w_ru=w_ru, w_c=w_c, b_ru=b_ru, b_c=b_c
    ),
    *(normal(2, 4), normal(2, 3), normal(7, 6), normal(7, 3), normal(6), normal(3)),
    gradients=False,
)

# Repeats, a row that ends in a blank, a row with more labels than steps, and one with no steps.
_LABELS = [[0, 0, 1, 2], [2, 1, 3], [1, 2, 1, 2], [1]]
_INDICES = torch.tensor(
    [[row, x] for row, labels in enumerate(_LABELS) for x in range(len(labels))]
)
_VALUES = torch.tensor([x for labels in _LABELS for x in labels], dtype=torch.int32)


def _ctc(logits, indices, values, lengths, **attrs):
    return raw.CTCLoss(
        inputs=logits,
        labels_indices=indices,
        labels_values=values,
        sequence_length=lengths,
        **attrs,
    )


for _collapses in False, True:
    case(
        f"ctc loss, collapses={_collapses}",
        lambda *xs, collapses=_collapses: [
            _ctc(
                *xs,
                preprocess_collapse_repeated=collapses,
                ctc_merge_repeated=merges,
                ignore_longer_outputs_than_inputs=True,
            ).loss
            for merges in (True, False)
        ],
        *(normal(7, 4, 4), _INDICES, _VALUES, torch.tensor([7, 4, 3, 0], dtype=torch.int32)),
    )
case(
    "ctc loss with no path, and its gradient output",
    _ctc,
    *(normal(7, 4, 4), _INDICES, _VALUES, torch.tensor([4, 4, 7, 1], dtype=torch.int32)),
    gradients=False,
)
case(
    "ctc decoding",
    lambda logits, lengths: [
        raw.CTCGreedyDecoder(
            inputs=logits, sequence_length=lengths, merge_repeated=merges, blank_index=blank
        )
        for merges, blank in [(True, -1), (False, 0), (True, 1)]
    ],
    normal(12, 3, 3),
    torch.tensor([12, 0, 7], dtype=torch.int32),
    gradients=False,
)


def _audio(samples):
    power = raw.AudioSpectrogram(input=samples, window_size=400, stride=160, magnitude_squared=True)
    return [
        power,
        raw.AudioSpectrogram(input=samples, window_size=64, stride=100),
        raw.AudioSpectrogram(input=samples[:10], window_size=64, stride=100),
        raw.Mfcc(spectrogram=power, sample_rate=16000),
        raw.Mfcc(spectrogram=power, sample_rate=8000),
        raw.Mfcc(spectrogram=power, sample_rate=6000),
        raw.Mfcc(spectrogram=power * 0, sample_rate=16000),
        raw.Mfcc(
            spectrogram=power,
            sample_rate=tf.shape(samples)[0] * 22,
            lower_frequency_limit=125,
            upper_frequency_limit=7500,
            filterbank_channel_count=26,
            dct_coefficient_count=26,
        ),
    ]


case("audio features", _audio, normal(1000, 2), gradients=False)
for _per_class in 1, 3:
    case(
        f"combined suppression, {_per_class} boxes for each anchor",
        lambda boxes, scores: [
            tf.image.combined_non_max_suppression(boxes, scores, *options)
            for options in [
                (3, 7, 0.2),
                (2, 30, 0.1, 0.5, True, False),
                (20, 30, 0.3, 0.8),
                (2, 3, 0.3, 5.0),
            ]
        ],
        unit(2, 15, _per_class, 4) * 1.5 - 0.2,
        unit(2, 15, 3),
        gradients=False,
    )
