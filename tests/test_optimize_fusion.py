"""What `optimize` makes part of a convolution, however the model spells it."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import tflite_gpu_ops as tgo

from .support import vision
from .support.operators import DEVICE, random
from .support.optimizing import assert_same_calls, operators_of, our_kernels


@pytest.fixture(autouse=True)
def _our_kernels():
    with our_kernels():
        yield


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.other = nn.Conv2d(4, 4, 1)
        self.norm = nn.BatchNorm2d(4)
        self.pad = nn.ZeroPad2d((0, 1, 2, 0))
        self.skip = nn.Sequential(nn.Identity(), nn.Dropout(), nn.Dropout2d())
        self.gain = nn.Parameter(torch.rand(4) + 0.5)
        self.register_buffer("picture", torch.randn(4, 6, 6))

    def forward(self, x):
        return self.function(self, x)


def left_to_torch(module, x=None):
    """torch's operators, and how many convolutions are ours. The module is also checked with torch's kernels."""
    module = vision.with_statistics(module).to(DEVICE)
    optimized = tgo.optimize(module)
    x = (3 * random(2, 4, 6, 6) if x is None else x).contiguous(memory_format=torch.channels_last)
    assert_same_calls(optimized, module, x)
    with tgo.use_backend("auto"):
        assert_same_calls(optimized, module, x)
    operators = operators_of(optimized, x)
    return operators.pop("our conv2d", 0), operators


ACTIVATIONS = {
    "SiLU": nn.SiLU(inplace=True),
    "Hardswish": nn.Hardswish(),
    "Hardsigmoid": nn.Hardsigmoid(),
    "GELU": nn.GELU(),
    "GELU by tanh": nn.GELU("tanh"),
    "LeakyReLU": nn.LeakyReLU(0.2, inplace=True),
    "silu": lambda y: functional.silu(y, True),
    "hardswish": lambda y: functional.hardswish(y, inplace=True),
    "hardsigmoid": functional.hardsigmoid,
    "gelu": lambda y: functional.gelu(y, approximate="tanh"),
    "leaky_relu": functional.leaky_relu,
    "leaky_relu_": lambda y: functional.leaky_relu_(y, 0.3),
    "sigmoid_": lambda y: y.sigmoid_(),
    "clamp": lambda y: y.clamp(min=0),
    "clamp_": lambda y: y.clamp_(0, 6),
    "gated": lambda y: y * torch.sigmoid(y),
    "gated in place": lambda y: y.mul_(y.sigmoid()),
    "hard gated": lambda y: functional.hardsigmoid(y) * y,
    "hard sigmoid by hand": lambda y: y.add_(3.0).clamp_(0.0, 6.0).div_(6.0),
    "hard swish by hand": lambda y: y * functional.relu6(y + 3) / 6,
    "hard swish by its gate": lambda y: y.mul(functional.relu6(y + 3.0).div_(6.0)),
}


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_an_activation_after_a_norm_and_after_a_sum(activation):
    block = Block(lambda m, x: m.activation(m.other(m.activation(m.norm(m.conv(x)))) + x))
    block.activation = activation
    assert left_to_torch(block) == (2, {})


def added_in_place(m, x):
    y = m.conv(x)
    y += x
    return y.relu()


def added_to(m, x):
    y = m.other(x)
    y += m.conv(y)
    return y.relu()


def added_to_a_viewed_tensor(m, x):
    y = m.other(x)
    view = y[:1]
    y += m.conv(x)
    return view


def changed_before_the_sum(m, x):
    y = m.conv(x)
    x.mul_(2)
    return y + x


def scale_changed_before_its_use(m, x):
    scale = (m.gain * 1).view(4, 1, 1)
    scale.mul_(2)
    return m.conv(x) * scale


def functions(m, x):
    y = functional.conv2d(x, weight=m.conv.weight, bias=m.conv.bias, stride=[2, 1], padding=1)
    torch._assert(y.dim() == 4, "not images")
    norm = m.norm
    return functional.batch_norm(y, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=0.5)


FORWARDS = {
    "+": (lambda m, x: m.norm(m.conv(x)) + x, 1, {}),
    "+ from the left": (lambda m, x: (x + m.conv(x)).relu_(), 1, {}),
    "+=": (added_in_place, 1, {}),
    "add": (lambda m, x: torch.add(m.conv(x), x).tanh(), 1, {}),
    "add_": (lambda m, x: m.conv(x).add_(x), 1, {}),
    "two branches": (lambda m, x: (m.norm(m.conv(x)) + m.other(x)).relu(), 2, {}),
    "added to the shortcut": (added_to, 2, {}),
    "added to the input": (lambda m, x: x.add_(m.conv(x)), 1, {"add": 1}),
    "added to a viewed tensor": (added_to_a_viewed_tensor, 2, {"add": 1}),
    "changed before the sum": (changed_before_the_sum, 1, {"mul": 1, "add": 1}),
    "a scaled sum": (lambda m, x: torch.add(m.conv(x), x, alpha=2), 1, {"add": 1}),
    "a broadcast residual": (lambda m, x: (m.conv(x) + x[:1]).relu(), 1, {"add": 1, "relu": 1}),
    "a broadcast result": (lambda m, x: m.conv(x[:1]) + x, 1, {"add": 1}),
    "a size as the residual": (lambda m, x: x.shape[0] + m.conv(x), 1, {"add": 1}),
    "through layers that do nothing": (lambda m, x: m.skip(m.norm(m.skip(m.conv(x)))) + m.skip(x), 1, {}),
    "through dropout": (lambda m, x: functional.dropout(m.conv(x), 0.5, m.training).relu(), 1, {}),
    "functions": (functions, 1, {}),
    "a computed weight": (lambda m, x: functional.conv2d(x, -m.conv.weight), 0, {"neg": 1, "convolution": 1}),
    "arithmetic": (lambda m, x: (m.gain[:, None, None] * m.conv(x) - 0.5) / m.gain.sqrt().view(1, -1, 1, 1), 1, {}),
    "a scale for each pixel": (lambda m, x: m.conv(x) * m.picture, 1, {"mul": 1}),
    "a scale for each column": (lambda m, x: m.conv(x[..., :4]) * m.gain, 1, {"mul": 1}),
    "subtracted from a number": (lambda m, x: 2 - m.conv(x), 1, {"rsub": 1}),
    "a changed scale": (scale_changed_before_its_use, 1, {"mul": 3}),
    "a gate that overwrites": (lambda m, x: (y := m.conv(x)) * y.sigmoid_(), 1, {"sigmoid": 1, "mul": 1}),
    "a padding layer": (lambda m, x: m.conv(m.pad(x)), 1, {}),
    "padding by size": (lambda m, x: m.conv(functional.pad(x, [0, max(x.shape[3] - 5, 0), 1, 0])), 1, {}),
    "padding by ones": (lambda m, x: m.conv(functional.pad(x, (1, 1, 1, 1), value=1)), 1, {"constant_pad_nd": 1}),
    "cropping": (lambda m, x: m.conv(functional.pad(x, (-1, 0, 0, 0))), 0, {"constant_pad_nd": 1, "convolution": 1}),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_pattern(name):
    function, *expected = FORWARDS[name]
    assert left_to_torch(Block(function)) == tuple(expected)


def test_a_sum_that_promotes():
    block = Block(lambda m, x: m.conv(x) + x.double())
    assert left_to_torch(block) == (1, {"copy": 1, "add": 1})


@pytest.mark.parametrize(("size", "scale"), [(1e3, 1e-7), (1e-4, 1e7)])
def test_a_scale_that_would_take_the_weights_out_of_range_is_not_folded(size, scale):
    block = Block(lambda m, x: functional.conv2d(x, m.conv.weight) * scale).to(DEVICE, torch.half)
    x = random(2, 4, 6, 6, dtype=torch.half, scale=size)
    assert torch.equal(tgo.optimize(block)(x), block(x))


def test_torchs_errors_stay():
    optimized = tgo.optimize(Block(lambda m, x: m.norm(m.conv(x))).to(DEVICE))
    with pytest.raises(ValueError, match="expected 4D input"):
        optimized(random(4, 4, 6))
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        optimized(random(1, 3, 6, 6))
    with pytest.raises(AssertionError, match="not images"):
        tgo.optimize(Block(functions).to(DEVICE))(random(4, 4, 6))


def frozen_resnet():
    torchvision = vision.torchvision()
    return torchvision.models.resnet.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, norm_layer=torchvision.ops.FrozenBatchNorm2d
    )


def from_timm(name):
    return vision.timm().create_model(name, drop_path_rate=0.1, num_classes=10)


GATES = {"our image_mean", "our scale_channels"}


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda: vision.network("mobilenet_v3_small"), {"hardswish", *GATES}),
        (lambda: vision.network("efficientnet_b0"), GATES),
        (frozen_resnet, {"our max_pool", "our image_mean"}),
        (lambda: from_timm("tf_mobilenetv3_small_075"), GATES),
        (lambda: from_timm("regnety_002"), GATES),
        (lambda: from_timm("convnext_atto"), {"native_layer_norm"}),
    ],
    ids=["MobileNetV3", "EfficientNet", "frozen norms", "timm's TF MobileNetV3", "timm's RegNet", "timm's ConvNeXt"],
)
def test_a_network(make, left):
    module = make()
    convolutions, operators = left_to_torch(module, random(1, 3, 33, 32))
    assert convolutions == sum(isinstance(each, nn.Conv2d) for each in module.modules())
    assert operators.keys() - {"copy", "mean"} == {"addmm", *left}  # torch takes the mean of a single pixel


def timm_block():
    layers = vision.timm().layers
    block = nn.Sequential(layers.Conv2dSame(4, 4, 3, 2), layers.BatchNormAct2d(4, act_layer=nn.SiLU))
    return vision.with_statistics(block).to(DEVICE)


def test_a_subclass_is_followed_through_its_edits():
    original, x = timm_block(), random(2, 4, 6, 7)
    optimized = tgo.optimize(original)
    for edit in (
        lambda m: m[1].running_var.mul_(2),
        lambda m: setattr(m[1], "act", nn.Tanh()),
        lambda m: setattr(m[0], "stride", (1, 3)),
        lambda m: setattr(m[0], "bias", None),
    ):
        edit(optimized), edit(original)
        assert_same_calls(optimized, original, x)
        assert operators_of(optimized, x).keys() == {"our conv2d", "copy"}
    torch.testing.assert_close(optimized.train()(x), original.train()(x), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(optimized.state_dict(), original.state_dict(), rtol=1e-2, atol=1e-2)


def test_the_result_has_the_originals_names_and_saves_with_safetensors(tmp_path):
    original, x = timm_block(), random(2, 4, 6, 6)
    optimized = tgo.optimize(timm_block().apply(lambda m: [p.data.mul_(3) for p in m.parameters(False)]))
    optimized(x)
    assert [name for name, _ in optimized.named_modules()] == [name for name, _ in original.named_modules()]
    optimized.load_state_dict(original.state_dict())
    assert_same_calls(optimized, original, x)
    safetensors.torch.save_file(optimized.state_dict(), tmp_path / "state")
    safetensors.torch.save_model(optimized, tmp_path / "model")
    for name in "state", "model":
        torch.testing.assert_close(safetensors.torch.load_file(tmp_path / name, DEVICE), original.state_dict())
    assert_same_calls(optimized, original, x)


@pytest.mark.parametrize("is_strict", [False, True])
def test_it_exports_for_any_batch(is_strict):
    original = nn.Sequential(timm_block(), Block(FORWARDS["+ from the left"][0]), nn.Flatten()).eval().to(DEVICE)
    shapes = [{0: torch.export.Dim("batch", min=2, max=1000)}]
    program = torch.export.export(
        tgo.optimize(original), (random(2, 4, 6, 6),), dynamic_shapes=shapes, strict=is_strict
    )
    x = random(5, 4, 6, 6)
    assert_same_calls(program.module(), original, x)
    assert operators_of(program.module().requires_grad_(False), x)["our conv2d"] == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_old_tracer_records_the_models_own_operators():
    original = nn.Sequential(timm_block(), nn.Conv2d(4, 4, 1)).eval().to(DEVICE)
    traced = torch.jit.trace(tgo.optimize(original), random(2, 4, 6, 6))
    x = random(2, 4, 7, 7)
    torch.testing.assert_close(traced(x), original(x))


def test_stored_modules_open_in_a_new_process(tmp_path):
    original = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Softmax(1))
    original, x = vision.with_statistics(original).to(DEVICE), random(2, 4, 6, 6)
    optimized = tgo.optimize(original)
    torch.export.save(torch.export.export(optimized, (x,)), tmp_path / "program.pt2")
    torch.save((optimized, x, original(x).detach()), tmp_path / "module.pt")
    script = """
import torch, tflite_gpu_ops
program = torch.export.load("program.pt2")
assert "tflite_gpu.conv2d" in str(program.graph)
module, x, want = torch.load("module.pt", weights_only=False)
for each in program.module(), module:
    torch.testing.assert_close(each(x), want, rtol=0, atol=1e-3)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
