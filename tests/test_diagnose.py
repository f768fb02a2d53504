"""`diagnose`, and how a float twin is matched with a file."""

import json
import weakref
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo

from .support import twins
from .support.litert import LiteRT
from .support.twins import Source, converted, in_litert, pictures, rescaled, spoiled

EXAMPLES = Path(__file__).parents[1] / "examples"
FLOAT, INT8 = converted(Source(), False), converted(Source())
X = pictures(24, seed=1)


def figures(diagnosis):
    return np.array([astuple(layer)[3:] for layer in diagnosis.layers])


def decibels(real, other):
    return 10 * np.log10(np.square(real).sum() / np.square(real - other).sum())


def results_of(content):
    return [each["outputs"][0] for each in LiteRT(content).interpreter._get_ops_details()]


def test_figures_are_those_of_litert_and_torch():
    content, source = rescaled(INT8, twins.STEM, 0.5), Source().eval()
    diagnosis = tgo.diagnose(content, X, FLOAT)
    real, quantized = (in_litert(each, X, results_of(each)) for each in (FLOAT, content))
    assert [(x.operator, x.name) for x in diagnosis.layers][:3] == [(0, "stem"), (1, "inner"), (2, "left")]
    np.testing.assert_allclose(
        [x.cumulative_sqnr for x in diagnosis.layers], [*map(decibels, real, quantized)], atol=0.01
    )
    assert diagnosis.error == pytest.approx(np.square(real[-1] - quantized[-1]).mean(), 1e-3)

    stem = diagnosis.layers[0]
    assert stem.isolated_sqnr == pytest.approx(stem.cumulative_sqnr)
    assert stem.saturation == pytest.approx((real[0] > quantized[0].max() * 255.5 / 255).mean(), abs=1e-4)
    source.stem.register_forward_hook(lambda *_: torch.from_numpy(quantized[0]).movedim(-1, 1))
    changed = source(X.movedim(-1, 1)).softmax(1).detach().numpy()
    assert stem.effect == pytest.approx(np.square(changed - real[-1]).mean(), 1e-3)

    def only_the_last_layer(model, subgraph):
        subgraph.operators = subgraph.operators[twins.LAST : twins.LAST + 1]
        subgraph.inputs, subgraph.outputs = subgraph.operators[0].inputs[:1], subgraph.operators[0].outputs

    (alone,) = in_litert(twins.edited(content, only_the_last_layer), torch.from_numpy(real[twins.LAST - 1]))
    assert diagnosis.layers[twins.LAST].isolated_sqnr == pytest.approx(decibels(real[twins.LAST], alone), abs=0.01)


@pytest.mark.parametrize("position", [twins.STEM, twins.DEPTHWISE, twins.LEFT, twins.RIGHT, twins.LAST])
def test_a_spoiled_layer_ranks_first_against_a_file_and_its_source(position):
    content, source = spoiled(INT8, position, 1000 if position == twins.LEFT else 60), Source()
    of_file, of_module = (tgo.diagnose(content, X, twin) for twin in (FLOAT, source))
    np.testing.assert_allclose(figures(of_module), figures(of_file), 0.01, 1e-9)
    for diagnosis in of_file, of_module:
        assert diagnosis.ranked[0].operator == diagnosis.findings[0].operator == position
        assert "weights differ from the twin's" in diagnosis.findings[0].cause
        assert min(x.isolated_sqnr for x in diagnosis.layers if x.operator != position) > 22
    assert source.training
    torch.testing.assert_close(source.state_dict(), Source().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", [tgo.to_torch, tgo.load, lambda _: Source().double()])
def test_other_forms_of_the_twin(form):
    np.testing.assert_allclose(*(figures(tgo.diagnose(INT8, X, twin)) for twin in (form(FLOAT), FLOAT)), 0.01, 1e-9)


def perceptron(*layers):
    """A float file of (weights, bias, activation) layers."""
    w = ModelWriter()
    x = first = w.tensor((1, layers[0][0].shape[1]), "float32")
    for weights, bias, activation in layers:
        inputs = [x, *(w.constant(each.detach().numpy()) for each in (weights, bias))]
        y = w.tensor((1, len(weights)), "float32")
        x = w.operator("FULLY_CONNECTED", inputs, y, fusedActivationFunction=activation)
    w.connect([first], [x])
    return w.content()


def test_what_a_converter_folds_is_no_error(tmp_path):
    """A normalization goes into the layer after it, and a hard sigmoid into those on both sides."""
    torch.manual_seed(0)
    norm, a, b = torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 7), torch.nn.Linear(7, 3)
    for x in norm.weight, norm.bias:
        torch.nn.init.uniform_(x, 1, 3)
    source, x = torch.nn.Sequential(norm, a, torch.nn.Hardsigmoid(), b), torch.randn(20, 6)
    first, last = (
        (a.weight * norm.weight / (1 + norm.eps) ** 0.5, a(norm.bias) + 3, "RELU6"),
        (b.weight / 6, b.bias, "NONE"),
    )
    diagnosis = tgo.diagnose(perceptron(first, last), x, source)
    assert (figures(diagnosis)[:, :2].min() > 100, diagnosis.notes) == (True, [])
    outcome = tgo.repair(perceptron((-first[0], *first[1:]), last), x, source, tmp_path / "new.tflite", steps=0)
    assert outcome.error_after < 1e-10 < 1e-3 < outcome.error_before


def test_a_factor_that_moved_between_layers_is_no_error():
    torch.manual_seed(0)
    a, b, factors = torch.nn.Linear(6, 7), torch.nn.Linear(7, 3), torch.arange(1.0, 8)
    content = perceptron((a.weight * factors[:, None], a.bias * factors, "RELU"), (b.weight / factors, b.bias, "NONE"))
    diagnosis = tgo.diagnose(content, torch.randn(20, 6), torch.nn.Sequential(a, torch.nn.ReLU(), b))
    assert figures(diagnosis)[:, :2].min() > 100
    assert "operator(s) 0," in diagnosis.notes[0]


def test_the_person_detector(data):
    content = spoiled((data / "models/vww_int8.tflite").read_bytes(), 10, 30)
    diagnosis = tgo.diagnose(content, twins.crops(data, 6, 0), data / "models/vww_float32.tflite")
    assert diagnosis.ranked[0].operator == 10


def test_a_transformer(data):
    net = tgo.Trainable(data / "converted/vit_a8w8.tflite")
    operators = LiteRT(net.content()).interpreter._get_ops_details()
    layer = [each for each in operators if each["op_name"] == "FULLY_CONNECTED"][5]
    net.tensors[str(layer["inputs"][1])].data[::2] *= -1
    x = torch.randn((1, 3, 112, 112), generator=torch.Generator().manual_seed(0))
    diagnosis = tgo.diagnose(net.content(), x, data / "converted/vit_float.tflite")
    assert [x.operator for x in diagnosis.findings if "weights differ" in x.cause] == [layer["index"]]


def test_without_a_twin_it_says_what_it_cannot_show():
    diagnosis = tgo.diagnose(spoiled(INT8, twins.LEFT), X)
    assert diagnosis.layers[twins.LEFT].isolated_sqnr > 25
    assert "cannot show errors in the weights" in diagnosis.notes[0]


def test_a_sound_file_has_no_findings():
    diagnosis = tgo.diagnose(INT8, X, FLOAT)
    assert (diagnosis.findings, diagnosis.notes, diagnosis.samples) == ([], [], len(X))


@pytest.mark.parametrize(
    ("content", "x", "operator", "words"),
    [
        (rescaled(INT8, twins.STEM, 0.2), X, twins.STEM, "saturates"),
        (rescaled(INT8, twins.STEM, 40), X, twins.STEM, "too wide"),
        (spoiled(INT8, twins.RIGHT, 20000, operand=2), X, twins.RIGHT, "wrong bias"),
        (INT8, X * 5, None, "saturates"),
    ],
    ids=["narrow", "wide", "bias", "input"],
)
def test_causes(content, x, operator, words):
    first = tgo.diagnose(content, x, FLOAT).findings[0]
    assert first.operator == operator
    assert words in first.cause


@pytest.mark.parametrize(("largest_box", "is_found"), [(640, True), (1, False)])
def test_boxes_and_scores_under_one_scale(largest_box, is_found):
    w, joined = ModelWriter(), (largest_box / 255, -128)
    boxes, logits = w.tensor((1, 9, 4), "int8", *joined), w.tensor((1, 9, 2), "int8", 0.1)
    scores = w.operator("LOGISTIC", [logits], w.tensor((1, 9, 2), "int8", 1 / 256, -128))
    scores = w.operator("QUANTIZE", [scores], w.tensor((1, 9, 2), "int8", *joined))
    w.connect(
        [boxes, logits], [w.operator("CONCATENATION", [boxes, scores], w.tensor((1, 9, 6), "int8", *joined), axis=2)]
    )
    found = tgo.diagnose(w.content(), (torch.rand(4, 9, 4) * largest_box, torch.randn(4, 9, 2))).findings
    assert [(x.operator, "only 0.4 of its steps" in x.cause, "separate" in x.remedy) for x in found] == [
        (2, True, True)
    ] * is_found


def test_every_form_of_data_gives_the_same(tmp_path):
    labels = torch.zeros(len(X))
    np.save(tmp_path / "x.npy", X.double().numpy())
    np.savez_compressed(tmp_path / "x.npz", labels=labels.numpy(), photos=X.numpy())
    dataset = torch.utils.data.TensorDataset(X, labels)
    forms = (X,), X[:, None], X.numpy(), iter(X.split(5)), dataset, torch.utils.data.DataLoader(dataset, 7)
    want = figures(tgo.diagnose(INT8, X))
    for form in *forms, {"picture": X}, tmp_path / "x.npy", str(tmp_path / "x.npz"):
        np.testing.assert_allclose(figures(tgo.diagnose(INT8, form)), want, 1e-6)
    np.testing.assert_allclose(figures(tgo.diagnose(INT8, X, batch_size=5)), want, 0.01)


def test_no_tensor_outlives_its_batch():
    alive, counts = weakref.WeakValueDictionary(), []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if isinstance(result := function(*arguments, **keywords or {}), torch.Tensor):
                alive[id(result)] = result
            return result

    def batches():
        for seed in range(8):
            counts.append(len(alive))
            yield pictures(4, seed)

    with Counting():
        tgo.diagnose(INT8, batches(), FLOAT, batch_size=4)
    assert counts[3] == counts[-1] > 0


class Deeper(Source):
    def forward(self, x):
        return super().forward(x) @ torch.ones(5, 5)


@pytest.mark.parametrize(
    ("twin", "words"),
    [
        (EXAMPLES / "discs/float32.tflite", "inputs have the shapes"),
        (converted(Source(width=4), False), "nothing in the place of operator 0"),
        (converted(Source(seed=1), False), "other weights in 5 of 5"),
        (Source(seed=1), "other weights in 5 of 5"),
        (Deeper(), "1 more layer"),
        (torch.nn.Linear(7, 7), "fails on inputs of the shapes"),
    ],
    ids=range(6),
)
def test_a_twin_that_is_another_network(twin, words):
    with pytest.raises(ValueError, match=f"twin is another network: .*{words}"):
        tgo.diagnose(INT8, X, twin)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (X.movedim(-1, 1), r"shape \[N, 8, 8, 3\], but the data has \[24, 3, 8, 8\]"),
        ([X, X[:, :4]], "shape"),
        (X[:0], "no samples"),
        (X.to(torch.int8), "real values"),
        (X / 0, "not finite"),
    ],
    ids=range(5),
)
def test_wrong_data(x, words):
    with pytest.raises(ValueError, match=words):
        tgo.diagnose(INT8, x)


def test_a_file_with_state(data):
    path = data / "models/lstm_mnist_int8.tflite"
    for call in (
        tgo.Trainable,
        lambda path: tgo.diagnose(path, X),
        lambda path: tgo.repair(path, X, FLOAT, "new.tflite"),
    ):
        with pytest.raises(tgo.ModelError, match="keeps state"):
            call(path)


def test_the_command(command):
    Path("m.tflite").write_bytes(spoiled(INT8, twins.STEM).replace(b"stem", b"\x1b[2J"))
    Path("float.tflite").write_bytes(FLOAT)
    np.save("x.npy", X.numpy())
    lines = command("diagnose", "m.tflite", "x.npy", "--float", "float.tflite", "--plot", "chart.png").out.splitlines()
    assert lines[1].split()[:2] == ["0", "CONV_2D"]
    assert "\x1b" not in "".join(lines)
    assert any("Remedy: Run repair" in line for line in lines)
    assert Path("chart.png").read_bytes().startswith(b"\x89PNG")
    printed = json.loads(command("diagnose", "float.tflite", "x.npy", "--json").out, parse_constant=pytest.fail)
    assert [x["operator"] for x in printed["layers"]] == list(range(10))
    assert "also an input" in command("diagnose", "m.tflite", "chart.png", "--plot", "chart.png", status=2).err
    assert "FILE.py:NAME" in command("diagnose", "m.tflite", "x.npy", "--float", __file__, status=2).err


def test_verify_against_the_source(command):
    def with_a_relu(model, subgraph):
        subgraph.operators[twins.LEFT].builtinOptions.fusedActivationFunction = 1

    Path("float.tflite").write_bytes(FLOAT)
    Path("wrong.tflite").write_bytes(twins.edited(FLOAT, with_a_relu))
    Path("source.py").write_text("from tests.support.twins import Source\n")
    torch.export.save(torch.export.export(Source().eval(), (X[:1].movedim(-1, 1),)), "source.pt2")
    for twin in "source.py:Source", "source.pt2", "float.tflite":
        assert "tensors agree" in command("verify", "float.tflite", "--against", twin).out
        assert "first difference is in operator 2" in command("verify", "wrong.tflite", "--against", twin, status=1).out
