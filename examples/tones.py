"""Writes a feature model, a classifier of low, middle and high tones, and a folder of clips for each."""

from pathlib import Path

import numpy as np
import soundfile
from flatbuffers import flexbuffers

from .tflite_writer import ModelWriter

PITCHES = {"high": (3000, 5000), "low": (200, 500), "middle": (1000, 2000)}  # in Hz, by class in sorted order
FRAME, FFT_LENGTH, RATE = 480, 512, 16_000


def feature_model() -> bytes:
    """From 30 ms of samples to the loudness of each class's band, in tflite-micro's fixed point."""
    w = ModelWriter()

    def signal(name: str, inputs: list[int], size: int, dtype: str, **options: int) -> int:
        return w.custom(f"Signal{name}", inputs, [w.tensor([size], dtype)], flexbuffers.Dumps(options))[0]

    bins = FFT_LENGTH // 2 + 1
    starts, ends = np.array([(0, 0), *PITCHES.values()]).T * FFT_LENGTH // RATE
    tables = np.ones(bins), np.zeros(bins), starts, starts, ends - starts  # each band weighs its own bins alike
    frame = w.tensor([FRAME], "int16")
    x = signal("Window", [frame, w.constant((4096 * np.hanning(FRAME)).astype("int16"))], FRAME, "int16", shift=12)
    x = signal("Rfft", [x], 2 * bins, "int16", T=7, fft_length=FFT_LENGTH)
    x = signal("Energy", [x], bins, "uint32", start_index=0, end_index=bins)
    x = signal("FilterBank", [x, *(w.constant(t.astype("int16")) for t in tables)], 3, "uint64", num_channels=3)
    x = signal("FilterBankSquareRoot", [x, w.constant(np.array(0, "int32"))], 3, "uint32")
    x = signal("FilterBankLog", [x], 3, "int16", input_correction_bits=0, output_scale=1)
    w.connect([frame], [w.operator("CAST", [x], w.tensor([3], "float32"))])
    return w.content()


def classifier() -> bytes:
    """The loudest band over a second's 49 frames."""
    w = ModelWriter()
    rows = w.tensor([1, 49, 3], "float32")
    means = w.operator("MEAN", [rows, w.constant(np.array([1], "int32"))], w.tensor([1, 3], "float32"))
    w.connect([rows], [w.operator("SOFTMAX", [means], w.tensor([1, 3], "float32"), beta=1.0)])
    return w.content()


def write(folder: str) -> None:
    rng, root = np.random.default_rng(0), Path(folder)
    for name, (low, high) in PITCHES.items():
        (root / "clips" / name).mkdir(parents=True, exist_ok=True)
        for number, rate in enumerate([16_000, 44_100]):
            tone = np.sin(2 * np.pi * rng.uniform(low, high) * np.arange(rate) / rate)
            soundfile.write(root / "clips" / name / f"{number}.wav", 0.3 * tone + rng.normal(0, 0.01, rate), rate)
    (root / "features.tflite").write_bytes(feature_model())
    (root / "model.tflite").write_bytes(classifier())
    (root / "labels.txt").write_text("\n".join(PITCHES))
