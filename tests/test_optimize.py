"""`optimize` keeps what a model computes, and each case says which of our operators must run."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import tflite_gpu_ops as tgo

from .support.operators import DEVICE, random
from .support.optimizing import assert_same_calls, our_kernels
from .support.vision import network, with_statistics


@pytest.fixture(autouse=True)
def _our_kernels():
    with our_kernels():
        yield


@torch.no_grad()
def kernels_of(module, *inputs, **named):
    """Compares with the original in float64."""
    module = with_statistics(module).to(DEVICE)
    optimized, original = tgo.optimize(module), copy.deepcopy(module).double()
    for _ in range(2):
        torch.manual_seed(1)
        with tgo.ops.recorded_kernels() as ran:
            got = optimized(*(x.clone() for x in inputs), **named)
        torch.manual_seed(1)
        want = original(*(x.to(torch.float64, copy=True) for x in inputs), **named)
        torch.testing.assert_close(got.double(), want, rtol=0, atol=2e-3 if got.is_cuda else 2e-5 * want.abs().max())
    return [
        name.partition(".")[2].removeprefix("dynamic_").partition("_")[0].replace("depthwise", "convolution")
        for name in ran
    ]


@pytest.mark.parametrize(
    ("name", "convolutions", "concats"), [("mobilenet_v2", 52, 0), ("resnet18", 20, 0), ("squeezenet1_1", 26, 8)]
)
def test_torchvision(name, convolutions, concats):
    module = network(name)
    kernels = kernels_of(module, random(2, 3, 64, 64))
    assert (kernels.count("convolution"), kernels.count("concat")) == (convolutions, concats)
    assert not [x for x in tgo.optimize(module).modules() if isinstance(x, nn.Conv2d | nn.BatchNorm2d | nn.ReLU6)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.first, self.second, self.narrow = nn.Linear(6, 5), nn.Linear(6, 5, bias=False), nn.Linear(6, 1)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU6())
        self.calls, self.seen = 0, []


def aliased(self, x):
    y = other = self.conv(x)
    y += x
    return other


def changed_between(self, x):
    y = self.first(x)
    x.mul_(2)
    return y + self.second(x)


def counting(self, x):
    self.calls += 1
    return self.block(x) * self.calls


def collecting(self, x):
    self.seen.append(x)
    return self.block(x) * len(self.seen)


def accumulating(self, x):
    total = torch.zeros(2, 4, 6, 6, device=DEVICE)
    total += self.block(x)
    return total.to(x.dtype)


C = ["convolution"]
FORWARDS = {
    "chain": (lambda m, x: m.relu(m.norm(m.conv(x))), C),
    "read before the norm": (lambda m, x: m.norm(y := m.conv(x)) + y, C),
    "read before the activation": (lambda m, x: (y := m.norm(m.conv(x))).tanh() + y, C),
    "activation in place": (lambda m, x: [y := m.conv(x), y.relu_()][0], C),
    "used twice": (lambda m, x: m.norm(m.conv(functional.hardtanh(m.conv(x)))), C * 2),
    "another range": (lambda m, x: functional.hardtanh(m.conv(x), -0.1, 0.2), C),
    "weights read too": (lambda m, x: m.norm(m.conv(x)) + m.conv.weight.sum(), C),
    "aliased": (aliased, C),
    "two linears": (lambda m, x: (m.first(x) + m.second(x.sin())).relu(), ["fc"]),
    "broadcast rows": (lambda m, x: (m.first(x) + m.second(x[0])).sigmoid(), []),
    "broadcast columns": (lambda m, x: m.first(x) + m.narrow(x), []),
    "scaled sum": (lambda m, x: torch.add(m.first(x), m.second(x), alpha=2), []),
    "one linear twice": (lambda m, x: (y := m.first(x)) + y, []),
    "changed between": (changed_between, []),
    "softmax": (lambda m, x: functional.softmax(x, dim=1) + x.softmax(-1).tanh(), ["softmax"] * 2),
    "softmax in float64": (lambda m, x: x.double().softmax(1) + x.softmax(1, dtype=torch.float64), []),
    "cat": (lambda m, x: torch.cat([x, torch.concat(x.chunk(2, 1)[::-1], dim=1)]), ["concat"] * 2),
    "cat that promotes": (lambda m, x: torch.cat([x, x.long()], 1), []),
    "branch on values": (lambda m, x: m.block(x) if x.sum() > -1e9 else x, C),
    "reaches inside": (lambda m, x: m.block[0](x) * m.conv.groups + m.block(x) if len(x) else x, C),
    "looks at types": (lambda m, x: m.block(x) if isinstance(x, torch.Tensor) and type(m.conv) is nn.Conv2d else x, C),
    "random": (lambda m, x: m.block(x) + torch.rand(6, dtype=torch.float32).to(DEVICE), C),
    "counting": (counting, C),
    "collecting": (collecting, C),
    "accumulating": (accumulating, C),
    "assertion": (lambda m, x: (torch._assert(x.dim() == 4, f"got {x.shape}"), x.softmax(1))[1], ["softmax"]),
    "optional argument": (lambda m, x, scale=None: m.block(x) if scale is None else x * scale, C),
}


def net(name):
    return type("Net", (Net,), {"forward": FORWARDS[name][0]})()


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_pattern(name, is_nested):
    module = nn.Sequential(nn.Conv2d(4, 4, 1), net(name)) if is_nested else net(name)
    assert kernels_of(module, random(2, 4, 6, 6)) == C * is_nested + FORWARDS[name][1]


def test_an_optional_argument_still_works():
    assert kernels_of(net("optional argument"), random(2, 4, 6, 6), scale=3) == []


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(module):
    module.register_forward_hook(lambda module, inputs, y: y + 1)
    return module


@pytest.mark.parametrize(
    ("module", "kernels"),
    [
        (nn.Conv2d(4, 4, 2, padding="same", dilation=2, groups=2), C),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), []),
        (nn.Sequential(Doubled(4, 4, 1), nn.BatchNorm2d(4)), C),
        (nn.Sequential(hooked(nn.Conv2d(4, 4, 1)), nn.ReLU()), []),
        (nn.Sequential(nn.Conv2d(4, 4, 1), hooked(nn.BatchNorm2d(4))), C),
        (hooked(nn.Sequential(nn.Conv2d(4, 4, 1))), C),
        (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, track_running_stats=False)), C),
        (
            nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, affine=False), nn.Softmax(1)),
            [*C, "softmax"],
        ),
    ],
)
def test_layers(module, kernels):
    assert kernels_of(module, random(2, 4, 6, 6)) == kernels


def test_the_result_is_a_frozen_copy_that_can_be_stored(capsys):
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Linear(5, 2))
    optimized, x = tgo.optimize(module.to(DEVICE), verbose=True), random(2, 3, 5, 5)
    assert capsys.readouterr().out == "0 + 1 + 2: Conv2d\n"
    assert module.training
    assert all(p.requires_grad for p in module.parameters())
    for each in optimized, pickle.loads(pickle.dumps(optimized)), copy.deepcopy(optimized):
        torch.testing.assert_close(each(x), module.eval()(x), rtol=0, atol=2e-3 if x.is_cuda else 1e-5)
        assert not each(x).requires_grad


def test_the_report_says_what_was_left_alone(capsys):
    tgo.optimize(nn.Sequential(net("counting")), verbose=True)
    assert "0: left alone, as it stores values\n" in capsys.readouterr().out


def test_the_report_names_the_convolutions_and_norms_that_stay(capsys):
    layers = nn.Conv2d(4, 4, 3, padding_mode="reflect"), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
    tgo.optimize(nn.Sequential(*layers, nn.BatchNorm2d(4, track_running_stats=False)), verbose=True)
    assert capsys.readouterr().out.splitlines() == [
        "2: Conv2d",
        "0: left alone, as its padding mode is 'reflect'",
        "1: left alone, as no convolution of ours feeds it alone",
        "3: left alone, as it takes its statistics from the batch",
    ]


def test_it_compiles_whole():
    module, x = net("chain").eval().to(DEVICE), random(2, 4, 6, 6)
    assert_same_calls(torch.compile(tgo.optimize(module), fullgraph=True, backend="eager"), module, x)
