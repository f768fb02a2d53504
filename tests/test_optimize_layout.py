"""An NCHW model runs channels-last inside, where that pays, and no one outside can tell."""

import random as randomness

import pytest
import torch
from torch import nn
from torch.nn import functional

import tflite_gpu_ops as tgo
from tflite_gpu_ops.convert.optimize import costs

from .support import vision
from .support.operators import DEVICE, random
from .support.optimizing import assert_same_calls, operators_of, our_kernels

LAYOUTS = torch.contiguous_format, torch.channels_last


class Net(nn.Module):
    def __init__(self, function, channels=4):
        super().__init__()
        self.function = function
        self.a, self.b, self.c = (
            nn.Sequential(nn.Conv2d(channels, channels, size, padding=size // 2), nn.BatchNorm2d(channels))
            for size in (3, 1, 3)
        )
        self.pool = nn.MaxPool2d(3, 1, 1)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.function(self, x)


def twins(function, channels=4):
    module = vision.with_statistics(Net(function, channels)).to(DEVICE)
    return tgo.optimize(module), module


def written_through_a_view(m, x):
    y = m.a(x)
    y.view(-1)[::2] = 0
    return m.b(y)


def viewed_and_then_written(m, x):
    y = m.a(x)
    z = m.relu(y)
    view = y.view(2, -1)
    z *= 3
    return view, z


def input_changed_between(m, x):
    y = m.a(x)
    x += 1
    return y * m.b(x)


def excited(m, x):
    y = m.a(x)
    return m.c(m.b(y.mean((2, 3), keepdim=True)).sigmoid() * y)


FORWARDS = {
    "a chain": (lambda m, x: m.c(m.pool(m.b(m.a(x)))), 1),
    "a view": (lambda m, x: (y := m.b(m.a(x))).view(y.size(0), -1), 1),
    "a residual block": (lambda m, x: m.relu(m.b(m.relu(m.a(x))) + x), 2),
    "branches": (lambda m, x: m.c(torch.cat([m.a(x), m.b(x)], 2)), 2),
    "squeeze and excite": (excited, 1),
    "two results": (lambda m, x: (y := m.a(x), m.b(functional.interpolate(y, scale_factor=2))), 2),
    "indices": (lambda m, x: functional.max_pool2d(m.a(x), 2, return_indices=True)[0], 1),
    "a transposed operand": (lambda m, x: x.mT * m.a(x), 1),
    "written through a view": (written_through_a_view, 2),
    "viewed and then written": (viewed_and_then_written, 1),
    "input changed between": (input_changed_between, 1),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_copies_are_made_only_at_the_edges(name):
    function, copies = FORWARDS[name]
    optimized, original = twins(function)
    x = random(2, 4, 6, 6)
    with our_kernels():
        assert_same_calls(optimized, original, x)
        assert operators_of(optimized, x)["copy"] == copies


@pytest.mark.parametrize("model_layout", LAYOUTS)
@pytest.mark.parametrize("input_layout", LAYOUTS)
def test_a_layout_set_afterwards(model_layout, input_layout):
    optimized, original = twins(FORWARDS["a residual block"][0])
    x = random(2, 4, 6, 6)
    with our_kernels():
        optimized(x)
        optimized.to(memory_format=model_layout), original.to(memory_format=model_layout)
        assert_same_calls(optimized, original, x.contiguous(memory_format=input_layout))


# Each takes the model and two earlier values, and gives a value of their shape.
STEPS = [
    lambda m, p, q: m.a(p),
    lambda m, p, q: m.relu(m.b(p)),
    lambda m, p, q: q + m.c(p),
    lambda m, p, q: m.a(p).add_(q),
    lambda m, p, q: q.add_(m.b(p)),
    lambda m, p, q: p.tanh() * q,
    lambda m, p, q: p.mul_(q.sigmoid()),
    lambda m, p, q: m.relu(p),
    lambda m, p, q: functional.silu(p, inplace=1),
    lambda m, p, q: m.pool(p),
    lambda m, p, q: m.b(functional.adaptive_avg_pool2d(p, 1)).sigmoid() * q,
    lambda m, p, q: functional.avg_pool2d(torch.cat([p, q], 2), (2, 1)),
    lambda m, p, q: p.mT,
    lambda m, p, q: p[:],
    lambda m, p, q: p.contiguous(),
    lambda m, p, q: p.contiguous(memory_format=torch.channels_last),
]


def drawn(m, x):
    values = [x]
    for step, first, second in m.program:
        values.append(STEPS[step](m, values[first], values[second]))
    return values[-1], values[m.also]


def drawn_net(seed):
    draw = randomness.Random(seed)
    module = vision.with_statistics(Net(drawn)).to(DEVICE)
    earlier = [[max(index - draw.choice((0, 0, 1, 2, 3)), 0) for _ in "pq"] for index in range(8)]
    module.program = tuple((draw.choice((0, 1, 2, 3, *range(len(STEPS)))), *pair) for pair in earlier)
    module.also = draw.randrange(9)
    module.get_submodule(draw.choice("abc")).to(memory_format=draw.choice((*LAYOUTS, *LAYOUTS[:1] * 2)))
    return module, random(2, 4, 5, 5).contiguous(memory_format=draw.choice((*LAYOUTS, LAYOUTS[0])))


@pytest.mark.parametrize("seed", range(40))
def test_a_drawn_graph(seed):
    module, x = drawn_net(seed)
    with our_kernels():
        # In float64 cuDNN gives NCHW, after which `contiguous` would copy where it is to alias.
        assert_same_calls(tgo.optimize(module), module, x, exact_device="cpu")


def test_a_cpu_keeps_torchs_kernels_and_layout(capsys):
    module = vision.with_statistics(Net(FORWARDS["a residual block"][0]))
    optimized = tgo.optimize(module, verbose=True)
    assert "on cpu: left to torch's kernels, with norms folded, as ours would be slower" in capsys.readouterr().out
    for layout in LAYOUTS:
        x = torch.randn(2, 4, 6, 6).contiguous(memory_format=layout)
        assert_same_calls(optimized, module, x)
        assert operators_of(optimized, x) == {"convolution": 2, "relu": 2, "add": 1}


def test_weights_that_are_dear_to_watch_are_not_folded():
    module = vision.with_statistics(Net(lambda m, x: m.a(x)))
    optimized, x = tgo.optimize(module).share_memory(), torch.randn(2, 4, 6, 6)
    assert torch.equal(optimized(x), module(x))
    assert operators_of(optimized, x) == {"convolution": 1, "native_batch_norm": 1}


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """Without a GPU, the rules for one choose between torch's kernels and the reference back end's."""
    monkeypatch.setattr(costs, "has_fast_kernels", lambda x: True)


def deep(m, x):
    for _ in range(3):
        x = m.relu(m.b(m.relu(m.a(x))) + x)
    return x


@pytest.mark.usefixtures("_as_on_a_gpu")
class TestRules:
    def test_an_nchw_model_is_turned_only_for_a_row_of_convolutions(self):
        x = random(2, 4, 6, 6)
        assert operators_of(twins(deep)[0], x) == {"copy": 2, "our conv2d": 6}
        block, original = twins(FORWARDS["a residual block"][0])
        for layout in LAYOUTS:
            assert operators_of(block, x.contiguous(memory_format=layout)) == {"our conv2d": 2}
            assert_same_calls(block, original, x.contiguous(memory_format=layout))

    @pytest.mark.parametrize("seed", range(40, 60))
    def test_a_drawn_graph_keeps_its_layouts(self, seed):
        module, x = drawn_net(seed)
        assert_same_calls(tgo.optimize(module), module, x, exact_device="cpu")

    @pytest.mark.parametrize("is_tf32", [False, True])
    def test_a_large_deep_float32_convolution_goes_to_torch_if_that_has_tf32(self, is_tf32, monkeypatch):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_tf32)
        monkeypatch.setattr(costs, "_CALL", 0.01)  # so a small image stands for a large one
        monkeypatch.setattr(costs, "_LEVEL", 0.0)
        monkeypatch.setattr(costs, "_TF32_WAIT", 0.0)
        optimized, original = twins(deep, channels=64)
        x = random(1, 64, 8, 8)
        assert_same_calls(optimized, original, x, tolerance=1e-2 if x.is_cuda else 2e-5)
        operators = operators_of(optimized, x)
        assert (operators["our conv2d"], operators.get("convolution", 0)) == ((3, 3) if is_tf32 else (6, 0))

    def test_a_compiler_follows_them_for_any_batch(self):
        torch.compiler.reset()
        optimized, original = twins(lambda m, x: torch.cat([deep(m, x), x], 1).softmax(1))
        compiled = torch.compile(optimized, fullgraph=True, dynamic=True, backend="eager")
        with tgo.ops.recorded_kernels() as ran:
            assert_same_calls(compiled, original, random(3, 4, 6, 6))
        assert sum("convolution" in name for name in ran) == 6

    def test_a_small_softmax_or_cat_is_torchs_unless_more_is_spared(self):
        x = random(2, 4, 6, 6).contiguous(memory_format=torch.channels_last)
        assert operators_of(twins(lambda m, x: torch.cat([x, x]).softmax(1))[0], x).keys() >= {"cat", "softmax"}
        fused = twins(lambda m, x: torch.cat([m.a(x), x]).softmax(1).tanh())[0]
        assert operators_of(fused, x) == {"our conv2d": 1, "our cat": 1, "our softmax": 1}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_on_a_gpu_the_default_rules_keep_layouts_eagerly_and_in_a_graph(layout, dtype):
    def function(m, x):
        y = excited(m, deep(m, x))
        return y, y.mean((2, 3)).view(-1)

    optimized, original = (each.to(dtype, memory_format=layout) for each in twins(function, channels=16))
    x = random(2, 16, 12, 12, dtype=dtype).contiguous(memory_format=layout)
    assert_same_calls(optimized, original, x, tolerance=1e-2)
    operators = operators_of(optimized, x)
    assert operators["our conv2d"] == 9
    assert operators.get("copy", 0) == (2 if layout is torch.contiguous_format else 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = optimized(x)
    x.mul_(0.5)
    graph.replay()
    torch.testing.assert_close(replayed, optimized(x), rtol=0, atol=0)


@pytest.mark.gpu
def test_on_a_gpu_cudnn_takes_a_large_float32_convolution_between_ours(capsys):
    _, original = twins(deep, channels=256)
    optimized, x = tgo.optimize(original, verbose=True), random(32, 256, 14, 14)
    assert "a.0 + a.1 + relu: Conv2d, but torch's kernel for large inputs (cuDNN is faster)" in capsys.readouterr().out
    assert_same_calls(optimized, original, x, tolerance=1e-2)
    operators = operators_of(optimized, x)
    assert (operators["our conv2d"], operators["convolution"]) == (3, 3)
