"""`tgo.evaluate` and `tgo.predict`, and the records that the commands print."""

import json
import os
from pathlib import Path

import anomaly
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_score, recall_score, roc_auc_score, top_k_accuracy_score

import tflite_gpu_ops as tgo

from .support.generators import Generator
from .support.litert import run_alone
from .test_cli_eval import COLOURS, PIXELS, QUICK, TARGETS, colour_model, folders, labels

X = torch.from_numpy(PIXELS)
Y = torch.from_numpy(TARGETS)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def vector_model(width, last="NEG"):
    g = Generator(0, "float32")
    x = g.tensor((1, width), "float32")
    return tgo.load(g.done([x], g.operator(last, [x], g.like(x), **({"beta": 1.0} if last == "SOFTMAX" else {}))))


class Seen:
    """A metric that keeps what it was given."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.batches = []

    def update(self, predictions, targets):
        self.batches.append((predictions, targets))

    def compute(self):
        return torch.tensor(len(self.batches))


def test_a_report_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 8, 100)
    scores = (rng.random((100, 8)) + 0.4 * np.eye(8)[y]).astype("f")
    loader = torch.utils.data.DataLoader(list(zip(-scores, y, strict=True)), batch_size=33)
    report = tgo.evaluate(vector_model(8), loader, labels=dict(enumerate("abcdefgh")))
    assert (report.task, report.samples) == ("classification", 100)
    assert report.metrics == {f"top{k}": top_k_accuracy_score(y, scores, k=k) for k in (1, 5)}
    for key, score in ("recall", recall_score), ("precision", precision_score):
        assert [x[key] for x in report.per_class] == pytest.approx(score(y, scores.argmax(1), average=None))
    assert [(x["sample"], x["label"]) for x in report.predictions] == [
        (str(n), "abcdefgh"[best]) for n, best in enumerate(scores.argmax(1))
    ]


@pytest.mark.parametrize(("width", "last"), [(2, "NEG"), (2, "SOFTMAX"), (1, "LOGISTIC")])
def test_the_area_under_the_curve_with_ties(width, last):
    rng = np.random.default_rng(1)
    x, y = rng.integers(-3, 4, (60, width)).astype("f"), rng.integers(0, 2, 60)
    margin = (x[:, -1] - x[:, 0] * (width - 1)) * (-1 if last == "NEG" else 1)
    model = vector_model(width, last)
    assert tgo.evaluate(model, [(x[:7], y[:7]), (x[7:], y[7:])]).metrics["auc"] == pytest.approx(
        roc_auc_score(y, margin)
    )
    assert "auc" not in tgo.evaluate(model, [(x, y * 0)]).metrics


@pytest.mark.parametrize(
    ("batches", "options"),
    [
        ([(X[:1], Y[:1]), (X[1:], Y[1:])], {}),
        ([(X[:, None], Y.tolist())], {}),
        ([(tuple(X[:3]), Y[:3]), ((X[3],), [0])], {}),
        ([([PIXELS], np.eye(3)[TARGETS])], {}),
        ([({"tensor0": X}, Y[:, None] + 1)], {"class_offset": -1}),
        ([(X / 255, Y)], {"quantize": True}),
        ([(X.permute(0, 3, 1, 2), Y)], {"preprocess": lambda x: x.permute(0, 2, 3, 1)}),
        ([(X, 2 - Y)], {"postprocess": lambda y: y.flip(1).float()}),
    ],
)
def test_batches_in_every_form(batches, options):
    report = tgo.evaluate(colour_model(), iter(batches), **options)
    assert [x["correct"] for x in report.predictions] == [True, True, True, False]


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        ([], {}, ValueError, "no samples"),
        ([X], {}, ValueError, "a pair of inputs and targets"),
        ([(X, Y[:3])], {}, ValueError, "4 predictions, but 3 targets"),
        ([(X, Y + 1)], {}, ValueError, "has the class 3, but the model 0 to 2"),
        ([(X, Y / 2)], {}, ValueError, "whole class numbers"),
        ([(X.float(), Y)], {}, TypeError, "uint8"),
        ([(X, Y)], {"mean": 0.5}, ValueError, "do that in preprocess"),
        ([(X, Y)], {"features": "features.tflite"}, ValueError, "for .wav files"),
        ([(X, Y)], {"crop": 0.5}, ValueError, "not resized"),
        ([(X, Y)], {"batchsize": 2}, TypeError, "no option 'batchsize'"),
        ([(X, Y)], {"arithmetic": "micro"}, ValueError, "when a model is loaded"),
        ([(X, Y)], {"task": "depth"}, ValueError, "no task 'depth'"),
        ([(X, Y)], {"task": "segmentation"}, ValueError, "no segmenter"),
        ([(X, Y)], {"metrics": {"mine": Seen}}, TypeError, "must be an object"),
        ([(X, Y)], {"postprocess": lambda y: y.argmax(1)}, ValueError, "scores, and not its class"),
        ([(X, Y)], {"metrics": {"mine": Seen()}, "output": "a.csv"}, ValueError, "only the built-in tasks"),
    ],
)
def test_a_mistake_is_named(data, options, error, cause):
    with pytest.raises(error, match=cause):
        tgo.evaluate(tgo.load(colour_model()), data, **options)


def test_batches_that_leave_out_the_background_give_no_accuracy():
    arguments = colour_model(has_background=True), [(X, Y)], None, None, ["background", *COLOURS]
    with pytest.raises(ValueError, match="class-offset 1"):
        tgo.evaluate(*arguments)
    assert tgo.evaluate(*arguments, class_offset=1).metrics["top1"] == 0.75


def test_a_folder_gives_what_the_command_does(command):
    Path(folders(), "red/broken.png").touch()
    printed = json.loads(command("eval", colour_model(), "data", *labels(), "--output", "a.csv", *QUICK).out)
    with pytest.warns(UserWarning, match="broken.png"):
        report = tgo.evaluate("model.tflite", "data", labels="labels.txt", output="b.csv", plot="b.png", workers=0)
    assert printed["metrics"] == {"reference": report.metrics} == {"reference": {"top1": 5 / 6, "top5": 1}}
    assert (report.samples, list(report.unreadable)) == (6, ["red/broken.png"])
    assert [x["sample"] for x in report.predictions if not x["correct"]] == ["red/a.png"]
    assert (Path("a.csv").read_bytes(), Image.open("b.png").format) == (Path("b.csv").read_bytes(), "PNG")
    with pytest.raises(ValueError, match="also an input"):
        tgo.evaluate("model.tflite", "data", labels="labels.txt", plot="data/red/a.png")


def test_a_stray_sound_does_not_hide_the_pictures():
    Path(folders(), "red/note.wav").touch()
    with pytest.warns(UserWarning, match="the images are taken"):
        assert tgo.evaluate(colour_model(), "data", labels=list(COLOURS)).samples == 6


def test_own_metrics_get_real_outputs_and_the_targets_as_given():
    seen, model = Seen(), tgo.load(colour_model())
    for task, targets in ("keypoints", {"points": torch.arange(8).reshape(4, 2)}), (None, None):
        report = tgo.evaluate(model, [(X, targets)], task, metrics={"batches": seen})
        assert (report.samples, report.metrics) == (4, {"batches": 1})
        torch.testing.assert_close(seen.batches[0], (X[:, 0, 0] / 255, targets))
        torch.testing.assert_close(report.predictions[1]["target"], targets and {"points": torch.tensor([2, 3])})
    report = tgo.evaluate(model, [(X, Y)], "classification", metrics={"batches": seen})
    assert report.metrics == {"top1": 0.75, "top5": 1, "batches": 1}


def test_own_steps_on_class_folders():
    def preprocess(pictures):
        return np.stack([picture.resize((4, 4)) for picture in pictures])

    seen = Seen()
    hooks = {"preprocess": preprocess, "postprocess": lambda y: y.argmax(1), "metrics": {"batches": seen}}
    report = tgo.evaluate(colour_model(), folders(), labels=list(COLOURS), batch_size=3, workers=1, **hooks)
    predictions, targets = (torch.cat(column).tolist() for column in zip(*seen.batches, strict=True))
    assert (predictions, targets) == ([2, 2, 1, 1, 2, 0], [2, 2, 1, 1, 0, 0])
    assert report.predictions[4] == {"sample": "red/a.png", "prediction": 2, "target": 0}


def test_the_anomaly_example_gives_litert_s_scores(data):
    path, rng = data / "models" / "ad01_int8.tflite", np.random.default_rng(0)
    y = np.arange(8) % 2
    clips = rng.normal(-30, 3 + 0.1 * y[:, None, None], (8, 7, 128)).astype("f")
    np.savez("clips.npz", spectrograms=clips, labels=y)
    report = anomaly.score(path, "clips.npz", "reference")
    model = tgo.load(path)
    windows = np.stack([clips[:, n : n + 5].reshape(8, 640) for n in range(3)], 1)
    x = model.inputs[0].quantize(windows).reshape(24, 1, 640).numpy()
    rebuilt = model.outputs[0].dequantize(run_alone("reference", path.read_bytes(), [[x]])[0][0]).reshape(8, 3, 640)
    errors = ((rebuilt.numpy() - windows) ** 2).mean((1, 2))
    assert [x["prediction"] for x in report.predictions] == pytest.approx(errors, 1e-5)
    assert (report.samples, report.metrics["auc"]) == (8, roc_auc_score(y, errors))
    with pytest.raises(ValueError, match="pass task, or metrics"):
        tgo.evaluate(model, [(x, np.zeros(24))])


def test_predict_gives_the_records_of_run(command):
    files = sorted(Path(folders()).glob("*/*"))
    printed = json.loads(command("run", colour_model(), *files, *labels(), "--top", 1, "--json").out)
    assert printed[0] == {
        "input": "data/blue/a.png",
        "classes": [{"label": "blue", "class": 2, "score": printed[0]["classes"][0]["score"]}],
    }
    assert printed[0]["classes"][0]["score"] == pytest.approx(200 / 255)
    for pictures in files, "data":
        assert tgo.predict("model.tflite", pictures, labels="labels.txt", top=1) == printed
    green = Image.new("RGB", (9, 7), COLOURS["green"])
    records = tgo.predict("model.tflite", [green, np.asarray(green), X[:1], (X[2:], Y[2:]), files[0]])
    assert [x["classes"][0]["class"] for x in records] == [1, 1, 0, 2, 2, 2]
    assert [x["input"] for x in records] == [*"01234", "data/blue/a.png"]
    assert [x["prediction"] for x in tgo.predict("model.tflite", X, postprocess=lambda y: y.argmax(1))] == [0, 1, 2, 2]


def test_outputs_of_no_known_task_are_valid_json(command):
    g = Generator(0, "float32")
    x = g.tensor((1, 3), "float32")
    Path("model.tflite").write_bytes(g.done([x], g.operator("NEG", [x], g.tensor((1, 3), "float32", name="y"))))
    np.save("x.npy", np.float32([1, np.nan, np.inf]))
    printed = json.loads(command("run", "model.tflite", "x.npy", "--json").out)
    assert printed == [{"input": "x.npy", "outputs": [{"name": "y", "values": [[-1, None, None]]}]}]
    assert "pass one picture" in command("run", "model.tflite", "x.npy", "--output", "y.png", status=2).err


def test_the_scores_of_anchors_are_no_classes():
    g = Generator(0, "float32")
    x = g.tensor((1, 4, 4, 1), "float32")
    boxes = g.operator("RESHAPE", [x, g.integers(1, 4, 4)], g.tensor((1, 4, 4), "float32"))
    scores = g.operator("MEAN", [boxes, g.integers(2)], g.tensor((1, 4, 1), "float32"), keepDims=True)
    content, inputs = g.done([x], boxes, scores), torch.ones(2, 4, 4, 1)
    assert [len(record["outputs"]) for record in tgo.predict(content, inputs)] == [2, 2]
    with pytest.raises(ValueError, match="pass --task"):
        tgo.evaluate(content, [(inputs, [0, 1])])


def test_metadata_gives_the_task_the_labels_and_the_normalization(command, data):
    arguments = data / "tasks" / "classifier_float32.tflite", data / "models" / "inputs" / "cat.png"
    best = tgo.predict(*arguments)[0]["classes"][0]
    assert ("cat" in best["label"], best["score"]) == (True, pytest.approx(0.486, abs=0.002))
    command("run", *arguments, "--output", "drawn.png")
    assert Image.open("drawn.png").tobytes() != Image.open(arguments[1]).convert("RGB").tobytes()


def test_several_models_give_one_table(command):
    Path(colour_model(dtype="float32", size=6)).rename("twin.tflite")
    arguments = "eval", "twin.tflite", "--arithmetic", "reference", "xnnpack", colour_model(), folders(), *labels()
    rows = [line.split()[:3] for line in command(*arguments, "--workers", 0).out.splitlines()[3:7]]
    assert rows == [[f"{x}.tflite", y, "83.33%"] for x in ("twin", "model") for y in ("reference", "xnnpack")]
    printed = json.loads(command(*arguments, *QUICK).out)
    assert [(x["model"], x["metrics"]["xnnpack"]["top1"]) for x in printed] == [
        (f"{x}.tflite", 5 / 6) for x in ("twin", "model")
    ]
    assert "one model" in command(*arguments, "--output", "out.csv", status=2).err


def test_every_process_gets_the_whole_report(tmp_path):
    def evaluated(**options):
        discs = Path(anomaly.__file__).with_name("discs")
        options |= {"annotations": discs / "masks", "backend": "reference", "device": "cpu", "workers": 0}
        report = tgo.evaluate(discs / "int8.tflite", discs / "images", batch_size=3, **options)
        return repr((report.metrics, report.per_class, report.predictions))

    def process(rank):
        torch.set_num_threads(1)  # a fork has none of its parent's threads
        os.environ["WORLD_SIZE"] = "3"
        torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=rank, world_size=3)
        Path(str(rank)).write_text(evaluated(distributed=True))
        torch.distributed.barrier()  # the script's own group is still there

    alone = evaluated()
    torch.multiprocessing.start_processes(process, nprocs=3, start_method="fork")
    assert [Path(str(rank)).read_text() for rank in range(3)] == [alone] * 3
