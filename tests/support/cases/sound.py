"""The operators on sound. tflite-micro leaves some results unwritten, so test_signal.py has those options."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from ..litert import random_array
from .registry import case


def custom(g, name, inputs, results, **options):
    """An input is an array of constants, or like a result a shape and a dtype."""
    g.runs_on = "micro" if name.startswith("Signal") else "xnnpack"
    tensors = [g.constant(x) if isinstance(x, np.ndarray) else g.tensor(*x) for x in inputs]
    outputs = g.custom(name, tensors, [g.tensor(*y) for y in results], flexbuffers.Dumps(options))
    return g.done([index for index, x in zip(tensors, inputs, strict=True) if isinstance(x, tuple)], *outputs)


def of_every_size(g, x):
    """Integers like `x`, with any number of significant bits."""
    limits = np.iinfo(x.dtype)
    values = g.rng.integers(limits.min, limits.max, x.shape, x.dtype, endpoint=True)
    return values >> g.rng.integers(0, limits.bits, x.shape).astype(x.dtype)


def spread(g):
    g.adjust = lambda *inputs: [of_every_size(g, x) for x in inputs]


def type_code(g):
    return getattr(schema.TensorType, g.dtype.upper())


@case("SignalWindow", "int16")
def window(g, name):
    x = (*g.shape(0, 2), g.between(1, 30)), "int16"
    return custom(g, name, [x, random_array(g.rng, x[0][-1], "int16")], [x], shift=g.pick(0, 12, 15))


@case("SignalFftAutoScale", "int16")
def auto_scale(g, name):
    x = [g.between(2, 40)], "int16"
    g.adjust = lambda x: [x >> g.between(0, 15)]
    return custom(g, name, [x], [x, ((), "int32")])


@case("SignalRfft SignalIrfft", "int16")
def fft(g, name, length=None):
    length, lead = length or g.pick(4, 8), g.shape(0, 1)
    frames, spectra = ((*lead, length), g.dtype), ((*lead, length + 2), g.dtype)
    x, y = (((*lead, length - g.pick(0, 3)), g.dtype), spectra) if name == "SignalRfft" else (spectra, frames)
    return custom(g, name, [x], [y], T=type_code(g), fft_length=length)


@case("SignalEnergy", "int16")
def energy(g, name):
    bins = g.between(1, 40)
    return custom(g, name, [([2 * bins], "int16")], [([bins], "uint32")], start_index=0, end_index=bins)


@case("SignalFilterBank", "uint32")
def filter_bank(g, name):
    spread(g)
    channels = g.between(1, 6)
    weights = [random_array(g.rng, 30, "int16") for _ in range(2)]
    layout = [np.int16(g.between(0, most, channels + 1)) for most in (14, 24, 6)]
    return custom(g, name, [([20], "uint32"), *weights, *layout], [([channels], "uint64")], num_channels=channels)


@case("SignalFilterBankSquareRoot", "uint64")
def square_root(g, name):
    g.adjust = lambda x, bits: [of_every_size(g, x), bits % 16]
    return custom(g, name, [([200], "uint64"), ((), "int32")], [([200], "uint32")])


@case("SignalFilterBankSpectralSubtraction", "uint32")
def spectral_subtraction(g, name):
    spread(g)
    g.calls, x = 3, ([41], "uint32")
    shares = "smoothing", "one_minus_smoothing", "alternate_smoothing", "alternate_one_minus_smoothing"
    options = {share: g.between(0, 2**14) for share in (*shares, "min_signal_remaining")}
    options |= {"smoothing_bits": g.pick(0, 10), "spectral_subtraction_bits": g.pick(12, 14)}
    return custom(g, name, [x], [x, x], clamping=g.pick(False, True), num_channels=41, **options)


@case("SignalPCAN", "uint32")
def pcan(g, name):
    spread(g)
    x = [300], "uint32"
    return custom(g, name, [x, x, random_array(g.rng, 125, "int16")], [x], snr_shift=g.pick(0, 6, 20))


@case("SignalFilterBankLog", "uint32")
def logarithm(g, name):
    spread(g)
    options = {"input_correction_bits": g.pick(0, 3), "output_scale": g.pick(64, 1600, 50_000)}
    return custom(g, name, [([999], "uint32")], [([999], "int16")], **options)


@case("SignalDelay", "int16")
def delay(g, name):
    g.calls, x = 3, (g.shape(1, 3), "int16")
    return custom(g, name, [x], [x], delay_length=g.between(0, 7))


@case("SignalFramer", "int16")
def framer(g, name, **options):
    g.calls, lead, frames = 3, g.shape(0, 2), g.between(1, 3)
    options = {"frame_size": g.between(4, 11), "frame_step": g.between(1, 4), "prefill": True} | options
    results = [((*lead, frames, options["frame_size"]), "int16"), ((), "bool")]
    return custom(g, name, [((*lead, frames * options["frame_step"]), "int16")], results, **options)


@case("SignalStacker", "int16")
def stacker(g, name, right=0, step=1):
    g.calls, channels, left = 3, g.between(1, 5), g.between(0, 3)
    options = {"stacker_left_context": left, "stacker_right_context": right, "stacker_step": step}
    results = [([channels * (left + 1 + right)], "int16"), ((), "bool")]
    return custom(g, name, [([channels], "int16")], results, num_channels=channels, **options)


@case("SignalOverlapAdd", "int16")
def overlap_add(g, name, sizes=None):
    frames, size, step = sizes or (g.between(1, 4), g.between(4, 9), g.between(1, 4))
    g.calls, lead = 3, g.shape(0, 2)
    x, y = ((*lead, frames, size), g.dtype), ((*lead, frames * step), g.dtype)
    return custom(g, name, [x], [y], T=type_code(g), frame_step=step)


@case("AudioSpectrogram", "float32")
def spectrogram(g, name):
    options = {"window_size": g.pick(2, 16, 25), "stride": g.pick(1, 10, 30), "magnitude_squared": g.pick(False, True)}
    return custom(g, name, [((70, g.between(1, 2)), "float32")], [((), "float32")], **options)


@case("Mfcc", "float32")
def mfcc(g, name):
    g.adjust = lambda x: [x * x]
    options = {"lower_frequency_limit": g.pick(0, 20.5, 300), "upper_frequency_limit": g.pick(3000, 4000.0)}
    options |= {"filterbank_channel_count": g.pick(13, 40), "dct_coefficient_count": g.pick(1, 10, 13)}
    inputs = [((g.between(1, 2), 3, g.pick(33, 129)), "float32"), np.int32([g.pick(8000, 16000)])]
    return custom(g, name, inputs, [((), "float32")], **options)
