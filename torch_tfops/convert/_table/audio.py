"""The audio features of speech models. TensorFlow computes them in float64, and so do we."""

import math
from typing import Any

from torch import Tensor

from torch_tfops.convert._recording import helper, torch
from torch_tfops.convert._table.registry import op


@op("AudioSpectrogram")
@helper
def audio_spectrogram(
    samples: Tensor, *, window_size: int, stride: int, magnitude_squared: bool
) -> Tensor:
    """From `[samples, channels]` to `[channels, frames, bins]`, with a periodic Hann window."""
    length = 1 << (window_size - 1).bit_length()
    if samples.shape[0] < window_size:
        return samples.new_zeros(samples.shape[1], 0, length // 2 + 1)
    window = torch.hann_window(window_size, dtype=torch.float64, device=samples.device)
    spectrum = torch.fft.rfft(samples.T.double().unfold(1, window_size, stride) * window, length)
    magnitudes = spectrum.abs()
    return (magnitudes.square() if magnitude_squared else magnitudes).to(samples.dtype)


@op("Mfcc")
@helper
def mfcc(
    spectrogram: Tensor,
    sample_rate: Tensor,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Tensor:
    """Of squared magnitudes: the cosine transform of the logarithms of the mel bands.

    As in TensorFlow, the result is zeros if the bands reach past the last bin.
    """
    bands, power = filterbank_channel_count, spectrogram.double()
    filters, fit = mel_filters(
        power.shape[-1], sample_rate, bands, lower_frequency_limit, upper_frequency_limit
    )
    # The square root of silence would have an infinite gradient.
    magnitudes = power.where(power != 0, 1).sqrt().where(power != 0, 0)
    places = torch.arange(bands, dtype=torch.float64, device=power.device)
    angles = (places[:, None] + 0.5) * places[:dct_coefficient_count] * (math.pi / bands)
    logarithms = (magnitudes @ filters).clamp(min=1e-12).log()
    coefficients = logarithms @ (angles.cos() * math.sqrt(2 / bands))
    return coefficients.where(fit, 0).to(spectrogram.dtype)


def mel_filters(bins: int, sample_rate: Tensor, bands: int, lowest: float, highest: float) -> Any:
    """`[bins, bands]` of triangles that are evenly spaced in mels, and whether they all fit."""
    places = torch.arange(bins, dtype=torch.float64, device=sample_rate.device)
    hertz_per_bin = sample_rate.double() / 2 / (bins - 1)
    first, last = (1.5 + lowest / hertz_per_bin).floor(), (highest / hertz_per_bin).floor()
    low, high = math.log1p(lowest / 700), math.log1p(highest / 700)
    in_bands = ((places * hertz_per_bin / 700).log1p() - low) * ((bands + 1) / (high - low))
    centers = torch.arange(1, bands + 1, device=places.device)
    triangles = (1 - (in_bands[:, None] - centers).abs()).clamp(min=0)
    return triangles * ((places >= first) & (places <= last))[:, None], last < bins
