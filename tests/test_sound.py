"""From .wav files to a model's results. Models that give back their input show what they were fed."""

import json
import wave

import numpy as np
import pytest
import soundfile
from flatbuffers import flexbuffers
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools.data import sounds

from .support.litert import Micro
from .support.metadata import with_metadata

WORDS = ["silence", "unknown", "yes", "no"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo(shape, dtype="float32", *quantization):
    w = ModelWriter()
    x, y = (w.tensor(shape, dtype, *quantization) for _ in range(2))
    w.connect([x], [w.operator("RESHAPE", [x, w.constant(np.int32(shape))], y)])
    return w


def signal(name, shape, results, **options):
    w = ModelWriter()
    x = w.tensor(shape, "int16")
    w.connect([x], w.custom(name, [x], [w.tensor(*y) for y in results], flexbuffers.Dumps(options)))
    return w


def saved(writer, name):
    with open(name, "wb") as file:
        file.write(writer.content())
    return name


def clip(samples, name="a.wav", rate=16000, subtype="PCM_16"):
    soundfile.write(name, samples, rate, subtype, format="WAV")
    return name


def fed(model, clips, **options):
    """Each clip's raw output."""
    model = model.content() if isinstance(model, ModelWriter) else model
    outputs = []
    tgo.predict(model, clips, postprocess=lambda y: outputs.extend(y.flatten(1).tolist()) or y, **options)
    return outputs


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_stereo_integers_of_any_width_are_mixed(width):
    values = np.array([[64, 0], [-128, -128], [10, 20]]) << (8 * width - 8)
    with wave.open("A.WAV", "wb") as file:
        file.setparams((2, width, 16000, 0, "NONE", ""))
        stored = (values + 128 * (width == 1)).ravel().tolist()
        file.writeframes(b"".join(x.to_bytes(width, "little", signed=width > 1) for x in stored))
    assert fed(echo([1, 4]), "A.WAV") == [[0.25, -1, 15 / 128, 0]]


@pytest.mark.parametrize(
    ("model", "want"),
    [
        (echo([3]), [0.5, -0.25, 1]),
        (echo([1, 3, 1], "int16"), [16384, -8192, 32767]),
        (echo([-1, 3], "uint8", 1 / 128, 128), [192, 96, 255]),
    ],
)
def test_floats_take_the_form_of_the_input(model, want):
    assert fed(model, clip([0.5, -0.25, 1], subtype="FLOAT")) == [want]


def test_another_rate_is_resampled_without_aliases_or_else_named():
    def tone(pitch, rate):
        return 0.4 * np.sin(2 * np.pi * pitch * np.arange(rate // 10) / rate)

    model, path = echo([1, 800]), clip(tone(1000, 44100) + tone(7000, 44100), rate=44100)
    with pytest.raises(ValueError, match=r"a\.wav has a sample rate of 44100 Hz.*--sample-rate"):
        fed(model, path)
    for (got,) in fed(model, path, sample_rate=8000), fed(with_metadata(model, sample_rate=8000), path):
        np.testing.assert_allclose(got[100:-100], tone(1000, 8000)[100:-100], atol=2e-3)


def test_a_long_clip_gives_its_loudest_part_and_a_free_axis_all_of_it():
    samples = np.zeros(100)
    samples[[5, 70, 71, 72]] = 0.25, 0.5, -0.5, 0.5
    with pytest.warns(UserWarning, match="loudest part"):
        assert fed(echo([1, 8]), clip(samples)) == [samples[68:76].tolist()]
    for shape in [-1], [1, -1]:
        assert fed(echo(shape), ["a.wav", clip(samples[:7], "b.wav")]) == [samples.tolist(), samples[:7].tolist()]


@pytest.mark.parametrize("most", [2**24, 40])
def test_streams_of_unequal_length_end_on_their_own_last_frames(most, monkeypatch):
    monkeypatch.setattr(sounds, "_MOST_SAMPLES", most)
    model = signal("SignalDelay", [1, 4], [([1, 4], "int16")], delay_length=2)
    paths = [clip(np.arange(1, length + 1, dtype="int16"), f"{length}.wav") for length in (12, 1, 22, 4)]
    assert fed(model, paths) == [[7, 8, 9, 10], [0, 0, 1, 0], [15, 16, 17, 18], [0, 0, 1, 2]]


def test_frames_of_features_are_a_step_apart():
    features, path = saved(echo([1, 4], "int16"), "f.tflite"), clip(np.arange(1, 9, dtype="int16"))
    model = echo([1, 3, 4], "int16")
    assert fed(model, path, features=features, frame_step=2 / 16) == [[1, 2, 3, 4, 3, 4, 5, 6, 5, 6, 7, 8]]
    with pytest.raises(ValueError, match="pass --frame-step"):
        fed(model, path, features=features)


def test_features_are_quantized_for_the_model():
    features = tgo.load(echo([2]).content())
    assert fed(echo([1, 2], "int8", 0.125, -100), clip([0.5, -0.25]), features=features) == [[-96, -102]]


def test_invalid_frames_are_dropped_on_the_way_to_a_window_or_a_stream():
    framer = signal("SignalFramer", [2], [([1, 4], "int16"), ([], "bool")], frame_size=4, frame_step=2, prefill=False)
    features = saved(framer, "f.tflite")
    paths = [clip(np.arange(1, length + 1, dtype="int16"), f"{length}.wav") for length in (6, 10)]
    assert fed(echo([2, 4], "int16"), paths[0], features=features) == [[1, 2, 3, 4, 3, 4, 5, 6]]
    stream = signal("SignalDelay", [1, 4], [([1, 4], "int16")], delay_length=1)
    assert fed(stream, paths, features=features) == [[4, 3, 4, 5], [8, 7, 8, 9]]


@pytest.mark.parametrize(
    ("model", "features", "problem"),
    [
        (echo([1, 49, 10]), None, r"shape \[1, 49, 10\].*--features"),
        (echo([1, 1960], "int8", 0.1, -128), None, "values from 0 to 25.5.*--features"),
        (echo([1, 10]), echo([4]), "do not stack up"),
        (echo([1, 4, 3]), echo([4]), "do not stack up"),
        (echo([1, 4]), echo([4], "int16"), "no scale leads"),
    ],
)
def test_a_model_that_would_misread_the_sound_is_refused(model, features, problem):
    with pytest.raises(ValueError, match=problem):
        fed(model, clip([0.5]), features=features and saved(features, "f.tflite"))


def test_bad_files_are_named(tmp_path):
    (tmp_path / "text.wav").write_text("no sound")
    bad = clip([], "empty.wav"), clip([np.nan], "nan.wav", subtype="FLOAT"), clip([9e3], "loud.wav", subtype="FLOAT")
    for name in "text.wav", "missing.wav", *bad:
        with pytest.raises(ValueError, match=name):
            fed(echo([4]), name)


def test_the_speech_model_is_fed_tflite_micros_features(data):
    features, paths = data / "tasks" / "speech_features_int8.tflite", sorted(data.glob("tasks/*.wav"))
    got = fed(echo([1, 1960], "int8", 0.1, -128), paths, features=features, arithmetic="micro")
    for path, rows in zip(paths, got, strict=True):
        frames = np.lib.stride_tricks.sliding_window_view(soundfile.read(path, dtype="int16")[0], 480)[::320, None]
        assert rows == Micro(features.read_bytes()).run([frames])[0].ravel().tolist()


@pytest.mark.filterwarnings("ignore:.*loudest part")
def test_the_speech_model_hears_its_words_however_they_are_stored(data, command, tmp_path):
    for word in "yes", "no", "silence":
        samples, folder = soundfile.read(data / "tasks" / f"{word}.wav")[0], tmp_path / "clips" / word
        folder.mkdir(parents=True)
        clip(samples, folder / "plain.wav")
        clip(np.pad(samples, (20_000, 9000)), folder / "long.wav")
        clip(np.stack([samples.repeat(3)] * 2, 1), folder / "studio.WAV", 48000, "PCM_24")
    (tmp_path / "labels.txt").write_text("\n".join(WORDS))
    model = data / "tasks" / "speech_words_int8.tflite"
    options = "--features", data / "tasks" / "speech_features_int8.tflite", "--labels", "labels.txt", "--json"
    options += "--arithmetic", "micro"
    report = json.loads(command("eval", model, "clips", *options, "--sample-rate", 16000).out)
    assert (report["samples"], report["metrics"]["micro"]["top1"]) == (9, 1)
    (record,) = json.loads(command("run", model, "clips/yes/plain.wav", *options).out)
    assert record["classes"][0]["label"] == "yes"
