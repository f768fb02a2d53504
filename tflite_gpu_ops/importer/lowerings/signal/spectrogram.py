"""LiteRT's AudioSpectrogram and Mfcc."""

import numpy as np
import torch

from ....ir.expr import call, maximum
from ....ir.graph import Value
from ...builder import Builder, literal, loaded
from ...checks import require
from ...table import FLOAT, lowers, same
from ..custom import custom_name
from .common import option, rows_of

_LEAST_BAND = 1e-12


@lowers(custom_name("AudioSpectrogram"), "", same(FLOAT))
def audio_spectrogram(b: Builder) -> None:
    """It computes in float64, as LiteRT does: a logarithm would magnify float32's noise in quiet bins."""
    x, size, stride = b.input(0), option(b, "window_size", 2), option(b, "stride", 1)
    require(len(x.shape) == 2, f"it takes [samples, channels], not {list(x.shape)}")
    length, is_squared = 1 << (size - 1).bit_length(), option(b, "magnitude_squared")

    def spectra(x: torch.Tensor) -> torch.Tensor:
        window = torch.hann_window(size, dtype=torch.float64, device=x.device)
        magnitudes = torch.fft.rfft(x.T.double().unfold(1, size, stride) * window, length).abs()
        return magnitudes.square() if is_squared else magnitudes

    frames = max((x.shape[0] - size) // stride + 1, 0)
    b.define(b.extern(spectra, [x], (x.shape[1], frames, length // 2 + 1)))


@lowers(custom_name("Mfcc"), "", [("float32", "int32", "float32")])
def mfcc(b: Builder) -> None:
    """The cosine transform of the logarithms of a power spectrum's mel bands."""
    x, channels = b.input(0), option(b, "filterbank_channel_count", 1)
    count = option(b, "dct_coefficient_count", 1, channels)
    require(len(x.shape) == 3 and x.shape[2] > 1, f"it takes [channels, frames, bins], not {list(x.shape)}")
    if not x.operand.size:
        return b.define(literal(np.zeros((*x.shape[:2], count), x.dtype)))
    b.limits.check_tensor("its filters", (channels, max(x.shape[2], count)), 8)
    magnitudes = b.fused(call("sqrt", loaded(x)), x.shape)
    bands = _products(b, magnitudes, _mel_filters(b, channels, x.shape[2]))
    logarithms = b.fused(call("log", maximum(_LEAST_BAND, loaded(bands))), bands.shape)
    cosines = np.cos(np.pi / channels * np.outer(np.arange(count), np.arange(channels) + 0.5))
    b.define(_products(b, logarithms, cosines * np.sqrt(2 / channels)))


def _products(b: Builder, x: Value, matrix: np.ndarray) -> Value:
    rows, size = rows_of(x)
    terms = loaded(x, (rows, 1, size)) * loaded(literal(matrix.astype(np.float32)))
    return b.fused(terms.sum(-1), (*x.shape[:-1], len(matrix)))


def _mel_filters(b: Builder, channels: int, bins: int) -> np.ndarray:
    """[channels, bins]: triangles that are evenly spaced in mels. The bin nearest to the lower limit is left out."""
    (rate,), low = b.integers(1), option(b, "lower_frequency_limit")
    high = option(b, "upper_frequency_limit", low + 1)
    require(rate > 0, f"the sample rate cannot be {rate}")
    width, places = rate / 2 / (bins - 1), np.arange(bins)
    require(int(high / width) < bins, f"sound at {rate} Hz does not reach its upper_frequency_limit of {high}")
    corners, spacing = np.linspace(np.log1p(low / 700), np.log1p(high / 700), channels + 2, retstep=True)
    triangles = 1 - abs(np.log1p(places * width / 700) - corners[1:-1, None]) / spacing
    return np.where(places >= int(1.5 + low / width), triangles.clip(0), 0)
