"""The corners of tflite-micro's Signal operators, and of LiteRT's on sound."""

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo

from .support.backends import load
from .support.cases import sound
from .support.generators import Generator
from .support.litert import Micro, as_tuple, assert_same, check_against_litert, random_array, runtime_for


def check(content, *inputs, backend="reference"):
    check_against_litert(content, backend, inputs, tolerance=0, oracle=Micro(content), arithmetic="micro")


def streamed(content, calls):
    """Each output over all calls, here and under tflite-micro."""
    model = load(content, "reference", arithmetic="micro")
    results = [as_tuple(model(torch.from_numpy(x))) for x in calls]
    return [torch.stack(output) for output in zip(*results, strict=True)], Micro(content).run([calls])


@pytest.mark.parametrize("name", ["SignalRfft", "SignalIrfft"])
@pytest.mark.parametrize("dtype", ["int16", "int32", "float32"])
@pytest.mark.parametrize("length", [6, 240, 512])
def test_an_fft_has_the_same_bits_even_where_it_overflows(name, dtype, length):
    g = Generator(length, dtype)
    content = sound.fft(g, name, length)
    x = random_array(g.rng, (6, *g.subgraph.tensors[0].shape), dtype)
    if dtype != "float32":
        limits = np.iinfo(dtype)
        x[:2] = sound.of_every_size(g, x[:2])
        x[2:5] = g.rng.choice([limits.min, limits.max], x[2:5].shape)
        x[5] = limits.min
    check(content, x)


def test_auto_scale_forgets_its_peak_at_the_least_value():
    g, x = Generator(0, "int16"), ([5], "int16")
    content = sound.custom(g, "SignalFftAutoScale", [x], [x, ((), "int32")])
    check(content, g.rng.choice(np.int16([-32768, -9000, -300, -20, -1, 0, 0, 3, 700, 32767]), (3000, 5)))


def test_square_roots_round_at_the_same_places():
    g = Generator(0, "uint64")
    roots = [*range(1, 40), 2**16 - 1, 2**16, 2**32 - 1, *sound.of_every_size(g, np.zeros(500, "uint32")).tolist()]
    x = [root * root + offset for root in roots for offset in (-root, 0, root, root + 1, 2 * root)]
    content = sound.custom(
        g, "SignalFilterBankSquareRoot", [([len(x)], "uint64"), np.array(0, "i4")], [([len(x)], "u4")]
    )
    check(content, np.array([x], np.uint64))


def test_energy_outside_its_range_is_zero():
    g = Generator(0, "int16")
    content = sound.custom(g, "SignalEnergy", [([12], "int16")], [([6], "uint32")], start_index=1, end_index=4)
    (got,), _ = streamed(content, np.full((1, 12), -32768, np.int16))
    assert got.tolist() == [[0, 2**31, 2**31, 2**31, 0, 0]]


@pytest.mark.parametrize(
    ("make", "name", "options"),
    [
        *((sound.framer, "SignalFramer", {"frame_size": n, "frame_step": 3, "prefill": False}) for n in (2, 6, 13)),
        *((sound.stacker, "SignalStacker", {"right": right, "step": step}) for right, step in ((2, 1), (1, 2), (3, 4))),
    ],
)
def test_frames_are_valid_at_the_same_calls(make, name, options):
    for seed in range(3):
        g = Generator(seed, "int16")
        content = make(g, name, **options)
        calls = random_array(g.rng, (12, *g.subgraph.tensors[0].shape), "int16")
        (frames, flags), (want, is_valid) = streamed(content, calls)
        assert is_valid.any()
        assert_same(flags, is_valid)
        assert_same(frames[flags], want[is_valid])


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("sizes", [(1, 4, 4), (2, 40, 3), (20, 37, 2)])
def test_overlapping_frames_are_added_in_order(dtype, sizes):
    g = Generator(0, dtype)
    content = sound.overlap_add(g, "SignalOverlapAdd", sizes)
    (got,), (want,) = streamed(content, random_array(g.rng, (9, *g.subgraph.tensors[0].shape), dtype))
    assert_same(got, want, 0)


def test_one_sample_forgets_its_stream():
    g, x = Generator(0, "int16"), ([2], "int16")
    model = load(sound.custom(g, "SignalDelay", [x], [x], delay_length=1), "reference")
    batch = torch.tensor([[1, 2], [3, 4]], dtype=torch.int16)
    model(batch)
    model.reset_state([0])
    assert model(batch).tolist() == [[0, 1], [4, 3]]


def test_mfcc_takes_its_sample_rate_as_an_input():
    g = Generator(0, "float32")
    options = {"lower_frequency_limit": 20, "upper_frequency_limit": 4000}
    options |= {"filterbank_channel_count": 20, "dct_coefficient_count": 9}
    content = sound.custom(g, "Mfcc", [((1, 2, 65), "float32"), ([1], "int32")], [((), "float32")], **options)
    inputs = [g.rng.random((2, 1, 2, 65), np.float32), np.int32([[8000], [22050]])]
    check_against_litert(content, "reference", inputs, oracle=runtime_for("xnnpack", content))


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("SignalRfft", {"fft_length": 28}, "no prime factor above 5"),
        ("SignalRfft", {"fft_length": 8}, "longer than its fft_length"),
        ("SignalIrfft", {"fft_length": 16}, "rows of 18"),
        ("SignalDelay", {}, "delay_length must be a number"),
        ("SignalDelay", {"delay_length": 2**31 - 1}, "its state"),
        ("SignalFramer", {"frame_size": 8, "frame_step": 5, "prefill": True}, "no whole number of steps"),
    ],
)
def test_options_that_do_not_fit_are_named(name, options, problem):
    x = [12], "int16"
    with pytest.raises(tgo.ModelError, match=problem):
        tgo.load(sound.custom(Generator(0, "int16"), name, [x], [x], **options))


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.filterwarnings("error")
def test_the_speech_features_are_those_of_tflite_micro(data, backend):
    content = (data / "tasks" / "speech_features_int8.tflite").read_bytes()
    model, rng = load(content, backend, arithmetic="micro"), np.random.default_rng(0)
    calls = random_array(rng, (2, 2, 1, 480), "int16") >> np.int16([0, 7])[:, None, None]
    got = torch.stack([model(torch.from_numpy(x)) for x in calls], 1)
    for sample in range(2):
        assert_same(got[sample], *Micro(content).run([calls[:, sample]]))
