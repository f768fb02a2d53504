"""What `convert` writes as source and as ONNX: its results against LiteRT, and how the source reads."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools import export

from .support.cases import CASES
from .support.generators import Generator
from .support.litert import as_tuple, random_array
from .support.networks import SAME
from .test_cli_run import MODEL
from .test_to_torch import content_of, errors


@pytest.fixture
def converted(command):
    """Gives a function of the inputs, each with an axis in front of the file's shape, as `errors` calls it."""

    def convert(content, suffix=".py", *options):
        Path("model.tflite").write_bytes(content)
        printed = command("convert", "model.tflite", "--output", f"network{suffix}", *options).err
        shapes = [ast.literal_eval(f"[{sizes}]") for sizes in re.findall(r"\[N,? ?(.*?)\]", printed)]
        run = runpy.run_path("network.py")["Network"]() if suffix == ".py" else on_onnxruntime("network.onnx")

        def call(*inputs):
            results = run(*(x.reshape(-1, *shape) for x, shape in zip(inputs, shapes, strict=True)))
            return tuple(y[:, None] if inputs[0].dim() > len(shapes[0]) + 1 else y for y in as_tuple(results))

        return call

    return convert


def on_onnxruntime(path):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    names = [x.name for x in session.get_inputs()]
    return lambda *xs: tuple(
        map(torch.from_numpy, session.run(None, dict(zip(names, map(np.asarray, xs), strict=True))))
    )


def assert_agrees(content, module, samples=3, tolerance=1e-4):
    rng, model = np.random.default_rng(0), tgo.load(content, backend="reference")
    inputs = [random_array(rng, (samples, *x.shape), x.dtype) for x in model.inputs]
    assert max(error.max() for error in errors(content, module, inputs)) <= tolerance


def forward():
    return [line.strip() for line in Path("network.py").read_text().split('"""')[-1].splitlines() if line]


@pytest.mark.parametrize("key", [key for key in CASES if key[1] == "float32"], ids="-".join)
def test_every_operator_as_source(key, converted, command):
    g, content = content_of(key)
    try:
        tgo.to_torch(content)
    except tgo.ModelError:  # test_to_torch.py has the reasons
        Path("model.tflite").write_bytes(content)
        command("convert", "model.tflite", "--output", "network.py", status=2)
        return
    inputs = g.adjust(
        *(random_array(g.rng, (2, *x.shape), x.dtype) for x in tgo.load(content, backend="reference").inputs)
    )
    is_quantized = any(x.quantization for subgraph in g.model.subgraphs for x in subgraph.tensors)
    for error in errors(content, converted(content), inputs, g.runs_on or "reference"):
        assert error.max() <= (0.04 if is_quantized else 1e-4)


def shuffled(seed):
    """Reshapes and transposes of 144 values, between operators that care which axis is which."""
    g = Generator(seed, "float32")
    shape = [g.pick(1, 2), 6, 4, 3]
    x = y = g.tensor(shape, "float32")
    for _ in range(10):
        axis, order = g.between(0, len(shape) - 1), g.rng.permutation(len(shape)).tolist()
        match g.pick(
            "reshape", "reshape", "transpose", "transpose", "scale", "center", "swap", "pad", "softmax", "layer"
        ):
            case "reshape":
                primes = [p for size in shape for p in (2, 3) for n in range(1, 5) if size % p**n == 0]
                shape = [1] * g.between(2, 5)
                for prime in primes:
                    shape[g.between(0, len(shape) - 1)] *= prime
                y = g.operator("RESHAPE", [y, g.integers(shape)], g.like(x))
            case "transpose":
                y, shape = g.operator("TRANSPOSE", [y, g.integers(order)], g.like(x)), [shape[n] for n in order]
            case "scale":
                factors = random_array(g.rng, [g.pick(1, size) for size in shape][axis:], "float32")
                y = g.operator("MUL", [y, g.constant(factors)], g.like(x))
            case "center":
                mean = g.operator("MEAN", [y, g.integers(order[:2])], g.like(x), keepDims=True)
                y = g.operator("ADD", [mean, y], g.like(x))
            case "swap" if shape[axis] > 1:
                parts = g.operator(
                    "SPLIT_V", [y, g.integers(1, -1), g.integers(axis)], [g.like(x), g.like(x)], numSplits=2
                )
                y = g.operator("CONCATENATION", parts[::-1], g.like(x), axis=axis)
            case "pad":
                y = g.operator("PAD", [y, g.integers([[int(n == axis), 0] for n in range(len(shape))])], g.like(x))
                y = g.operator("SLICE", [y, g.integers([0] * len(shape)), g.integers(shape)], g.like(x))
            case "softmax" if shape[-1] > 1:
                y = g.operator("SOFTMAX", [y], g.like(x), beta=1.0)
            case "layer":
                options = {"keepNumDims": True, "fusedActivationFunction": "NONE"}
                y = g.filtered("FULLY_CONNECTED", y, (shape[-1], shape[-1]), **options)
    return g.done([x], g.operator("NEG", [y], g.like(x)))


@pytest.mark.parametrize("seed", range(30))
def test_reshapes_and_transposes_cancel_to_the_same_values(seed, converted):
    assert_agrees(shuffled(seed), converted(shuffled(seed)))


def named_blocks():
    """As TensorFlow and litert-torch write an activation, a gate and a layer norm, and name their tensors."""
    g = Generator(0, "float32")

    def op(name, *inputs, **options):
        operands = [x if isinstance(x, int) else g.constant(np.float32(x)) for x in inputs]
        return g.operator(name, operands, g.tensor([], "float32"), **options)

    def layer(operator, x, name, shape, activation="NONE", **options):
        y = g.filtered(operator, x, shape, **options | {"fusedActivationFunction": activation})
        g.subgraph.tensors[y].name = name
        return y

    image = g.tensor([1, 6, 6, 3], "float32", name="serving_default_image:0")
    x = op("PAD", image, g.integers([[0, 0], [1, 1], [1, 1], [0, 0]]))
    x = layer("CONV_2D", x, "net/re_lu/Relu6;net/Stem/Conv2D", (8, 3, 3, 3), "RELU6", **SAME | {"padding": "VALID"})
    y = layer("CONV_2D", x, "net/block1/expand/Conv2D;net/Stem/Conv2D", (8, 1, 1, 8), **SAME)
    y = op("MUL", y, op("LOGISTIC", y))
    y = layer("CONV_2D", y, "net/block1/project/BiasAdd", (8, 1, 1, 8), **SAME)
    y = op("MUL", op("MUL", y, op("ADD", y, 3.0, fusedActivationFunction="RELU6")), 1 / 6)
    x = op("MEAN", op("ADD", x, y, fusedActivationFunction="RELU"), g.integers(1, 2))
    mean = op("MEAN", x, g.integers([1]), keepDims=True)
    scale = op("RSQRT", op("ADD", op("MEAN", op("SQUARED_DIFFERENCE", x, mean), g.integers([1]), keepDims=True), 1e-5))
    x = op("ADD", op("MUL", x, scale), op("SUB", 0.0, op("MUL", scale, mean)))
    g.subgraph.tensors[x].name = "models.Net/torch.nn.modules.normalization.LayerNorm_final_norm;7"
    x = op("ADD", op("MUL", x, g.rng.random(8)), g.rng.random(8))
    x = layer("FULLY_CONNECTED", x, "models.Net/torch.nn.Sequential_head/torch.nn.modules.linear.Linear_0;", (4, 8))
    return g.done([image], op("GELU", x))


def test_the_source_reads_as_a_person_would_write_it(converted):
    assert_agrees(named_blocks(), converted(named_blocks()))
    converted(named_blocks(), ".py", "--nchw")
    assert forward() == [
        "x = F.relu6(self.stem(image))",
        "y = F.silu(self.block1_expand(x))",
        "x = x + F.hardswish(self.block1_project(y))",
        "x = self.final_norm(F.relu(x).mean(dim=(2, 3)))",
        "return F.gelu(self.head_0(x))",
    ]
    source = Path("network.py").read_text()
    assert "self.stem = nn.Conv2d(3, 8, kernel_size=3, padding=1)" in source
    assert "self.final_norm = nn.LayerNorm(8, eps=1e-05)" in source


@pytest.mark.parametrize(
    ("scale", "zero_point", "line"),
    [
        (0.0235285, -128, "F.relu6(x)"),
        (1 / 64, -128, "F.relu(x).clamp(max=3.984375)"),
        (1 / 64, 0, "x.clamp(-2.0, 1.984375)"),
    ],
)
def test_a_quantized_range_is_the_activation_that_it_implies(converted, scale, zero_point, line):
    g = Generator(0, "int8")
    x = g.tensor([1, 200], "int8", 1 / 16, name="x")
    y = g.operator("QUANTIZE", [x], g.tensor([], "int8", scale, zero_point))
    content = g.done([x], g.operator("QUANTIZE", [y], g.tensor([], "int8", 1 / 16)))  # its wider range never acts
    assert_agrees(content, converted(content), tolerance=0.02)
    assert forward() == [f"return {line}"]


def top_three():
    """Of values that tie."""
    g = Generator(0, "float32")
    x = g.tensor([1, 40], "float32")
    return g.done(
        [x],
        *g.operator("TOPK_V2", [g.operator("SIGN", [x], g.like(x)), g.integers(3)], [g.like(x), g.tensor([], "int32")]),
    )


@pytest.mark.parametrize("suffix", [".py", ".onnx"])
@pytest.mark.parametrize("make", [named_blocks, top_three])
def test_a_network_takes_any_batch(converted, make, suffix):
    module = converted(make(), suffix)
    for samples in 1, 5:
        assert_agrees(make(), module, samples)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("models/blazeface_sparse_float16", 1e-4), ("models/dtln_float32", 1e-4), ("converted/vit_a16w8", 0.02)],
)
def test_a_real_model_as_source(data, converted, name, tolerance):
    """Noise saturates the inner tensors of a quantized layer norm."""
    content = (data / f"{name}.tflite").read_bytes()
    assert_agrees(content, converted(content), 1, tolerance)


def test_onnx_has_the_file_s_names_and_the_options(command):
    command("convert", MODEL, "--output", "digits.onnx", "--nchw", "--outputs", "logits", "0")
    session = onnxruntime.InferenceSession("digits.onnx")
    found = [(x.name, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    assert found == [("image", ["batch", 1, 8, 8]), ("scores", ["batch", 10]), ("image_1", ["batch", 1, 8, 8])]
    digits = np.load(MODEL.with_name("test.npz"))
    logits, _ = session.run(None, {"image": digits["image"][:, None] / np.float32(255)})
    assert ((logits.argmax(1) == digits["labels"]).mean() > 0.95, logits.min() < -1) == (True, True)
    for folder in sys.prefix, Path(tgo.__file__).parent:
        assert str(folder).encode() not in Path("digits.onnx").read_bytes()


def test_the_file_s_names_do_not_clash_with_those_inside_onnx(converted):
    g = Generator(0, "float32")
    x = g.tensor([1, 4], "float32", name="fc1.weight")
    y = g.filtered("FULLY_CONNECTED", x, (4, 4), fusedActivationFunction="RELU")
    y = g.operator("NEG", [y], g.tensor([], "float32", name="relu"))
    content = g.done([x], y, y)
    assert_agrees(content, converted(content, ".onnx"))
    assert [y.name for y in onnx.load("network.onnx").graph.output] == ["relu", "relu_1"]


def test_onnx_names_its_extra_where_that_is_missing(command, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    assert "tflite-gpu-ops[onnx]" in command("convert", MODEL, "--output", "digits.onnx", status=2).err


RUNS_ALONE = """
import sys, numpy, torch
sys.modules["tflite_gpu_ops"] = None
from folder.digits import Network
digits = numpy.load(sys.argv[1])
scores = Network()(torch.from_numpy(digits["image"])[:, None] / 255)
scores.sum().backward()
print((scores.argmax(1).numpy() == digits["labels"]).mean())
"""


def test_the_source_needs_only_torch_and_safetensors(command):
    Path("folder").mkdir()
    command("convert", MODEL, "--output", "folder/digits.py", "--nchw")
    assert float(subprocess.check_output([sys.executable, "-c", RUNS_ALONE, MODEL.with_name("test.npz")])) > 0.95


@pytest.mark.parametrize(
    "names",
    [
        ('"""\nraise SystemExit #', "{x}\\"),
        ("self", "class"),
        ("forward", "training"),
        ("F", "torch"),
        ("x", "y"),
        ("batch", "batch"),
        ("1", "\u4e2d\x1b[2J"),
        ("__x", "a/" * 5000),
    ],
    ids=lambda names: ascii(names)[:30],
)
def test_names_from_the_file_stay_names(converted, names):
    g = Generator(0, "float32")
    inputs = [g.tensor([1, 4], "float32", name=name) for name in names]
    inner = [g.filtered("FULLY_CONNECTED", x, (4, 4), fusedActivationFunction="RELU") for x in inputs]
    outputs = [g.operator(name, inner, g.like(inputs[0])) for name in ("SUB", "MUL")]
    for index, name in zip(inner + outputs, names * 2, strict=True):
        g.subgraph.tensors[index].name = name
    content = g.done(inputs, *outputs, outputs[0], inputs[1])
    assert_agrees(content, converted(content))
    source = Path("network.py").read_text()
    assert (source.isascii(), "\x1b" in source, max(map(len, source.splitlines())) < 200) == (True, False, True)


@pytest.mark.parametrize("obstacle", ["model", "source", "folder"])
def test_the_weights_are_checked_as_the_source_is(command, obstacle):
    Path("model.tflite").write_bytes(MODEL.read_bytes())
    Path("out.py").write_text("old")
    weights = Path("out.safetensors")
    weights.mkdir() if obstacle == "folder" else weights.symlink_to(
        "out.py" if obstacle == "source" else "model.tflite"
    )
    assert "out.safetensors" in command("convert", "model.tflite", "--output", "out.py", status=2).err
    assert (Path("out.py").read_text(), Path("model.tflite").read_bytes()) == ("old", MODEL.read_bytes())
