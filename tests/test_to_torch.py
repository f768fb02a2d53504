"""Converted modules against LiteRT."""

import contextlib
import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import tflite_gpu_ops as tgo
from tflite_gpu_ops.cli import main
from tflite_gpu_ops.runtime.model import runner_of

from .support import networks
from .support.cases import CASES
from .support.generators import Generator
from .support.litert import as_tuple, assert_same, random_array, run_alone, with_shapes
from .test_cli_run import MODEL
from .test_model_zoo import FLOAT, INTEGER, MIXED, STATEFUL, inputs_for

NO_FLOAT_FORM = ("FLOOR_DIV", "int8"), ("FLOOR_MOD", "int8"), ("NEG", "int8"), ("QUANTIZE", "int32")
FEED_FORWARD = [name for name in FLOAT + INTEGER + MIXED if name not in STATEFUL]


def errors(content, module, inputs, runs_on="reference"):
    """For each output, the differences as shares of its range."""
    model = tgo.load(content, backend="reference")
    real = [
        info.dequantize(x) if info.scale else torch.from_numpy(x) for info, x in zip(model.inputs, inputs, strict=True)
    ]
    with torch.no_grad():
        results = as_tuple(module(*real))
    for got, want, info in zip(results, run_alone(runs_on, content, [inputs])[0], model.outputs, strict=True):
        want = info.dequantize(want) if info.scale else torch.from_numpy(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.numel():
            got, want = (
                torch.view_as_real(x) if x.is_complex() else x.double().nan_to_num(0, 0, 0) for x in (got, want)
            )
            spread = max(want.max() - want.min(), want.abs().max() * (want.numel() < 9), 64 * np.max(info.scale), 1e-9)
            yield (got - want).abs() / spread


def content_of(key):
    g = Generator(0, key[1])
    content = CASES[key](g, key[0])
    return g, content if g.runs_on else with_shapes(content)


@pytest.mark.parametrize("key", [key for key in CASES if key[1] in ("float32", "int8", "int32")], ids="-".join)
def test_every_operator(key):
    g, content = content_of(key)
    model, scale_is_ignored = tgo.load(content, backend="reference"), key[:2] in NO_FLOAT_FORM
    if g.calls > 1 or scale_is_ignored or (model.steps()[-1:] and model.steps()[-1].kernel == "per_sample"):
        with pytest.raises(tgo.ModelError, match="no float form" if scale_is_ignored else "only a feed-forward"):
            tgo.to_torch(content)
        return
    if key[0].startswith("NON_MAX_SUPPRESSION"):
        with pytest.raises(tgo.ModelError, match=f"{key[0]}, run on the host, does not convert"):
            tgo.to_torch(content)
        return
    inputs = g.adjust(*(random_array(g.rng, (2, *x.shape), x.dtype) for x in model.inputs))
    is_quantized = any(x.quantization for subgraph in runner_of(model).file.subgraphs for x in subgraph.tensors)
    for error in errors(content, pickle.loads(pickle.dumps(tgo.to_torch(content))), inputs, g.runs_on or "reference"):
        assert error.max() <= (0.04 if is_quantized else 1e-4)


def test_a_step_that_reads_a_fixed_part_of_a_tensor():
    """With one row, each gate of this LSTM is one run of the layer's result."""
    g = Generator(2, "float32")
    content = CASES["LSTM", "float32", "basic_lstm"](g, "LSTM")
    inputs = [random_array(g.rng, (2, *x.shape), x.dtype) for x in tgo.load(content, backend="reference").inputs]
    assert inputs[0].shape[1] == 1
    assert max(error.max() for error in errors(content, tgo.to_torch(content), inputs)) <= 1e-4


@pytest.mark.parametrize("name", FEED_FORWARD)
def test_a_real_model(data, name):
    content = (data / "models" / f"{name}.tflite").read_bytes()
    inputs = inputs_for(tgo.load(content, backend="reference"), np.random.default_rng(0), 2)
    found = list(errors(content, tgo.to_torch(content), inputs, "xnnpack" if "selfie" in name else "reference"))
    if name in FLOAT:
        assert max(error.max() for error in found) <= 1e-4
    else:  # rounding reorders detections, so there only the scores are alike
        assert max(error.mean() for error in (found[2:3] if "ssd" in name else found)) <= 0.08


@pytest.mark.parametrize("name", ["mobilenet_v2_uint8", "mobilenet_v2_int8"])
def test_the_photographs_keep_their_classes(data, name):
    model = tgo.load(data / "models" / f"{name}.tflite", backend="reference")
    photographs = [Image.open(data / "models" / "inputs" / f"{x}.png") for x in ("cat", "macaw", "chickadee")]
    x = model.inputs[0].dequantize(torch.from_numpy(np.stack(photographs)))
    assert tgo.to_torch(model)(x).argmax(1).tolist() == [286, 89, 20]


def test_the_example_learns_new_classes_from_its_logits_and_hardly_through_its_softmax():
    digits = np.load(MODEL.with_name("test.npz"))
    x, targets = torch.from_numpy(digits["image"])[..., None] / 255, (torch.from_numpy(digits["labels"]) + 1) % 10
    accuracies = []
    for module in tgo.to_torch(MODEL), tgo.to_torch(MODEL, outputs="logits"):
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(60):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(x[:260]), targets[:260]).backward()
            optimizer.step()
        accuracies.append((module(x[260:]).argmax(1) == targets[260:]).float().mean())
    assert accuracies[0] < 0.5
    assert accuracies[1] > 0.8


def test_it_stops_at_inner_tensors_before_an_unsupported_tail():
    g = Generator(0, "float32")
    x = g.tensor([1, 3], "float32")
    first = g.operator("ABS", [x], g.tensor([1, 3], "float32", name="first"))
    second = g.operator("SQRT", [first], g.like(x))
    content, x = g.done([x], *g.custom("Unknown", [second], [g.like(x)])), torch.randn(5, 3)
    torch.testing.assert_close(tgo.to_torch(content, outputs=[second, "first"])(x), (x.abs().sqrt(), x.abs()))


def test_a_signature_is_chosen_here_or_at_load():
    g = Generator(0, "float32")
    for name in "ABS", "EXP":
        x = g.tensor([1, 3], "float32")
        y = g.operator("SOFTMAX", [g.operator(name, [x], g.like(x))], g.like(x), beta=1.0)
        g.signature(name, {name.lower() + "_input": x}, {"y": y})
        content = g.done([x], y)
        g.add_subgraph()
    x, model = torch.randn(5, 3), tgo.load(content, backend="reference", signature="EXP")
    torch.testing.assert_close(tgo.to_torch(content, signature="EXP")(exp_input=x), x.exp().softmax(1))
    torch.testing.assert_close(tgo.to_torch(model, outputs="logits")(x), x.exp())
    torch.testing.assert_close(tgo.to_torch(model, signature="ABS")(x), x.abs().softmax(1))


def test_nchw_moves_the_channels_of_images_and_keeps_the_state_dict():
    content, x = networks.segmenter(), torch.randn(2, 3, 6, 6)
    plain, module = tgo.to_torch(content), tgo.to_torch(content, nchw=True)
    module.load_state_dict(plain.state_dict())
    (want,) = run_alone("reference", content, [[x.permute(0, 2, 3, 1)[:, None].numpy()]])[0]
    assert_same(module(x).detach(), want[:, 0].transpose(0, 3, 1, 2))
    with pytest.raises(ValueError, match="nchw needs an input with four axes"):
        tgo.to_torch(networks.float_sum([1, 2], [1, 2]), nchw=True)


def test_nchw_leaves_an_input_that_has_its_channels_first():
    g = Generator(0, "float32")
    x = g.tensor([1, 3, 4, 5], "float32")
    y = g.operator("TRANSPOSE", [g.operator("ABS", [x], g.like(x)), g.integers(0, 2, 3, 1)], g.like(x))
    y = g.operator("MAX_POOL_2D", [y], g.like(x), filterHeight=1, filterWidth=1, **networks.SAME)
    x, module = torch.randn(2, 3, 4, 5), tgo.to_torch(g.done([x], y), nchw=True)
    torch.testing.assert_close(module(x), x.abs())


def test_it_can_be_fine_tuned():
    module, x, targets = tgo.to_torch(networks.classifier()).train(), torch.randn(8, 6, 6, 3), torch.arange(8)
    assert sum(p.numel() for p in module.parameters()) == (27 + 9 + 8 + 3) * 8 + (6 * 6 * 8 + 1) * 10
    optimizer, losses = torch.optim.Adam(module.parameters(), 3e-3), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(module(x), targets))
        losses[-1].backward()
        optimizer.step()
    assert all(p.grad.any() for p in module.parameters())
    assert losses[-1] < losses[0] / 2


def test_it_runs_in_float16():
    content, x = networks.segmenter(), torch.randn(2, 6, 6, 3, generator=torch.Generator().manual_seed(0))
    want = tgo.load(content, backend="reference")(x)
    torch.testing.assert_close(
        tgo.to_torch(content).half()(x.half()).float(), want, rtol=0, atol=want.abs().max() / 100
    )


def test_it_batches_as_a_model_does():
    module = tgo.to_torch(MODEL)
    assert [module(image=torch.zeros(*lead, 8, 8, 1)).shape[:-1] for lead in ((1,), (7,), (7, 1))] == [
        (1,),
        (7,),
        (7, 1),
    ]
    with pytest.raises(AssertionError, match=r"must end in \[8, 8, 1\]"):
        module(torch.zeros(7, 1, 8, 8))
    module, a, b = tgo.to_torch(networks.float_sum([3, 5], [5])), torch.randn(4, 3, 5), torch.randn(5)
    torch.testing.assert_close(module(a, b), (a + b, (b + b).expand(4, 5)))
    torch.testing.assert_close(module(a[0], b), (a[0] + b, b + b))


def test_dynamic_axes_take_the_given_sizes():
    module, x = tgo.to_torch(networks.float_sum([1, -1], [1, -1]), shapes=[(1, 9), (1, 9)]), torch.randn(4, 9)
    torch.testing.assert_close(module(x, x)[0], 2 * x)


def test_a_name_from_the_file_is_never_code():
    g = Generator(0, "float32")
    x = g.tensor([1, 2], "float32", name="x=exit()):#")
    assert "exit" not in tgo.to_torch(g.done([x], g.operator("RELU", [x], g.like(x)))).code


LOADS_ALONE = """
import sys, torch
sys.modules["tflite_gpu_ops"] = None
x = torch.load("x.pt")
for module in torch.export.load("digits.pt2").module(), torch.load("digits.pt", weights_only=False):
    print(module(x).argmax(1).tolist(), module(x[:1]).argmax(1).tolist())
"""


def test_what_is_saved_loads_without_this_package(tmp_path):
    assert main(["convert", str(MODEL), "--output", str(tmp_path / "digits.pt2")]) == 0
    torch.save(tgo.to_torch(MODEL), tmp_path / "digits.pt")
    pixels = np.stack([Image.open(MODEL.with_name(f"{name}.png")) for name in ("seven", "two", "four")])
    torch.save(torch.from_numpy(pixels)[..., None] / 255, tmp_path / "x.pt")
    assert (
        subprocess.check_output([sys.executable, "-c", LOADS_ALONE], cwd=tmp_path, text=True) == "[7, 2, 4] [7]\n" * 2
    )


def test_a_refused_conversion_leaves_the_old_file(tmp_path, capsys):
    model, output = tmp_path / "state.tflite", tmp_path / "old.pt2"
    model.write_bytes(content_of(("SVDF", "float32", "svdf"))[1])
    output.write_text("old")
    assert main(["convert", str(model), "--output", str(output)]) == 2
    assert ("keeps state" in capsys.readouterr().err, output.read_text()) == (True, "old")


@pytest.mark.parametrize(
    "names",
    [
        ("A", "a"),
        ("a", "A"),
        ("InputIds", "input_ids"),
        ("__x__", "x"),
        ("input", "input_1"),
        ("x1", "x0:0"),
        ("Self", "Torch"),
        ("reshape", "sub"),
        ("constant0", "NoneType"),
        ("class", "named"),
        ("\ufb01", "fi"),
        ("a'\"\n) #", "{b}"),
    ],
    ids=ascii,
)
def test_inputs_keep_their_places_and_names(names):
    g = Generator(0, "float32")
    inputs = [g.tensor([1, 2], "float32", name=name) for name in names]
    network = tgo.to_torch(g.done(inputs, g.operator("SUB", inputs, g.tensor([], "float32"))))
    a, b = torch.rand(2, 3, 2)
    for each in network, copy.deepcopy(network), pickle.loads(pickle.dumps(network)):
        assert torch.equal(each(a, b), a - b)
        with contextlib.suppress(TypeError):  # a name that cannot be a parameter is refused
            assert torch.equal(each(**{names[1]: b, names[0]: a}), a - b)
    parameters = tuple(inspect.signature(network.forward).parameters)
    assert parameters == names if names[0] in ("a", "reshape") else set(parameters).isdisjoint(names)
