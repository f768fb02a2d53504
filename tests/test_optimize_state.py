"""An optimized module behaves as its original does: over many calls, and whatever is done to it afterwards."""

import collections
import copy
import cProfile
import io
import itertools
import math
import pickle
import pstats
import random
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tflite_gpu_ops as tgo
from tflite_gpu_ops.convert.optimize import kept_weights

from .support import networks
from .support.changes import CHANGES
from .support.optimizing import our_kernels
from .support.vision import with_statistics

SETTINGS = types.ModuleType("settings")
SETTINGS.gain = 1.0
LOG = []


@pytest.fixture(autouse=True)
def _our_kernels(request):
    with our_kernels("cuda" if request.node.get_closest_marker("gpu") else "cpu"):
        yield


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x

    def tick(self):
        self.calls += 1
        return self.calls


class Net(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU6())
        self.first = nn.Linear(5, 5)
        self.second = nn.Linear(5, 5)
        self.temperature = 1.0
        self.uses_norm = True
        self.factors = [1.0, 2.0]

    def forward(self, x):
        y = self.conv(x)
        y = self.block(self.norm(y) if self.uses_norm else y)
        y = (self.first(y) + self.second(x)) * self.factors[-1] * SETTINGS.gain + self.shift
        return torch.cat([y, (y / self.temperature).softmax(1)], 1)


class Stateful(Net):
    def __init__(self):
        super().__init__()
        self.counter = Counter()
        self.table = {"calls": 0, "inner": [0]}
        self.record = types.SimpleNamespace(calls=0)
        self.queue = collections.deque([1.0], maxlen=1)
        self.ticks = collections.Counter()
        self.generator = torch.Generator().manual_seed(3)
        self.numpy_generator = np.random.default_rng(3)
        self.python_generator = random.Random(3)
        self.array = np.zeros(1)
        self.plain = torch.zeros(5)
        self.held = [torch.zeros(5)]
        self.register_buffer("total", torch.zeros(5))
        self.attention = nn.MultiheadAttention(5, 1)

    @property
    def next_number(self):
        return self.counter.tick()


def fresh_zeros(m, x):
    total = torch.zeros(2, 4, 5, 5).to(x.device)
    total += m.block(x)
    return total


def in_a_dict(m, x):
    m.table["calls"] += 1
    return m.block(x) * m.table["calls"]


def in_a_nested_list(m, x):
    m.table["inner"][0] = m.table["inner"][0] + m.block(x)
    return m.table["inner"][0]


def by_setattr(m, x):
    setattr(m.record, "calls", m.record.calls + 1)  # noqa: B010
    return m.block(x) * m.record.calls


def in_a_queue(m, x):
    m.queue.append(m.queue[0] * 2)
    return m.block(x) * m.queue[0]


def in_a_global(m, x):
    LOG.append(m)
    return m.block(x) * LOG.count(m)


def in_an_array(m, x):
    np.add(m.array, 1, out=m.array)
    return m.block(x) * float(m.array[0])


def statistics_changed_between(m, x):
    y = m.conv(x)
    m.norm.running_mean.add_(1)
    return m.norm(y)


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return m.block(x)


def caught(m, x):
    try:
        return m.block(x).view(7, -1)
    except RuntimeError:
        return m.block(x)


def two_names_for_a_size(m, x):
    _, channels, height, _ = x.shape
    before = channels
    channels += 1
    return m.block(x) * before / channels * (-2) ** height * math.sqrt(height)


def no_attention_weights(m, x):
    y, weights = m.attention(*[m.block(x)[0]] * 3, need_weights=False)
    return y if weights is None else weights


FORWARDS = {
    **{
        function.__name__: function
        for function in (
            *(fresh_zeros, in_a_dict, in_a_nested_list, by_setattr, in_a_queue, in_a_global, in_an_array),
            *(statistics_changed_between, under_autocast, caught, two_names_for_a_size, no_attention_weights),
        )
    },
    "a constant result": lambda m, x: (m.block(x), torch.ones(3)),
    "a child's attribute": lambda m, x: m.counter(m.block(x)) * m.counter.calls,
    "a child's method": lambda m, x: m.block(x) * m.counter.tick(),
    "a property": lambda m, x: m.block(x) * m.next_number,
    "a counter": lambda m, x: m.block(x) * (m.ticks.update("a") or m.ticks["a"]),
    "torch's generator": lambda m, x: m.block(x) + torch.rand(5),
    "its own generator": lambda m, x: m.block(x) + torch.rand(5, generator=m.generator),
    "NumPy's generator": lambda m, x: m.block(x) + m.numpy_generator.random(),
    "Python's generator": lambda m, x: m.block(x) + m.python_generator.uniform(0, 1),
    "a buffer": lambda m, x: m.block(x) + m.total[:].add_(1),
    "a plain tensor": lambda m, x: m.block(x) + m.plain.add_(1),
    "a tensor in a list": lambda m, x: m.block(x) + m.held[0].add_(1),
    "its weights": lambda m, x: m.conv.weight.data.mul_(2).sum() + m.norm(m.conv(x)),
    "the grad mode": lambda m, x: m.block(x) * torch.is_grad_enabled(),
    "an identity": lambda m, x: m.block(x) * (x.dtype is torch.float32),
    "a key": lambda m, x: m.block(x) * {4: 2}.get(x.shape[1], 1),
    "text": lambda m, x: m.block(x) * (f"{x.device}" == "cpu"),
    "a missing attribute": lambda m, x: m.block(x) * hasattr(x, "logits") + getattr(m, "absent", 2),
    "a layer's type": lambda m, x: m.block(x) * isinstance(m.block[0], nn.Conv2d),
    "the first parameter": lambda m, x: m.block(x.to(next(m.parameters()).device)),
    "an ordered dict": lambda m, x: collections.OrderedDict(y=m.block(x)),
}


def images():
    return torch.randn(2, 4, 5, 5)


def twins(module):
    module = with_statistics(module).requires_grad_(False)
    return tgo.optimize(module), module


def kernels_of_calls(optimized, original, count=3):
    """Compares only at the end, since a later call must not overwrite an earlier result."""
    inputs, results = [images() for _ in range(count)], []
    for module in original, optimized:
        torch.manual_seed(1)
        with tgo.ops.recorded_kernels() as ran:
            results.append([module(x.clone()) for x in inputs])
    assert list(map(type, results[1])) == list(map(type, results[0]))
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
    return [name.partition(".")[2].removeprefix("dynamic_") for name in ran[: len(ran) // count]]


WHOLE = ["convolution", "convolution", "fc_fc_add", "softmax", "concat"]


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_that_a_plain_trace_gets_wrong(name, is_nested):
    module = type("Net", (Stateful,), {"forward": FORWARDS[name]})()
    kernels = kernels_of_calls(*twins(nn.Sequential(nn.Conv2d(4, 4, 1), module) if is_nested else module))
    assert set(kernels[is_nested:]) == (set() if name == "under_autocast" else {"convolution"})


def test_state_in_a_closure_a_default_or_a_base_class():
    def counted(self, x):
        nonlocal calls
        calls += 1
        return self.block(x) * calls

    def defaulted(self, x, seen=[]):  # noqa: B006
        seen.append(x)
        return self.block(x) * len(seen)

    class Child(type("Base", (Net,), {"forward": in_a_global})):
        def forward(self, x):
            return super().forward(x)

    calls, x = 0, images()
    for kind in type("Net", (Net,), {"forward": counted}), type("Net", (Net,), {"forward": defaulted}), Child:
        optimized, original = twins(kind())
        for count in 1, 2, 3:
            torch.testing.assert_close(optimized(x), original.block(x) * count)


def test_a_base_class_is_rewritten_through_super():
    class Child(Net):
        def forward(self, x):
            return super().forward(x) + 1

    assert kernels_of_calls(*twins(Child())) == WHOLE


EDITS = {
    "a number": lambda m: setattr(m, "temperature", 3.0),
    "a number becomes a tensor": lambda m: setattr(m, "temperature", torch.rand(5, generator=torch.manual_seed(0))),
    "a class's attribute is hidden": lambda m: setattr(m, "shift", 2.0),
    "a switch": lambda m: setattr(m, "uses_norm", False),
    "a list grows": lambda m: m.factors.append(5.0),
    "an item": lambda m: m.factors.__setitem__(1, 5.0),
    "a layer's setting": lambda m: vars(m.conv).update(dilation=(2, 2), padding=(2, 2)),
    "a norm's epsilon": lambda m: setattr(m.norm, "eps", 1.0),
    "an activation's bound": lambda m: setattr(m.block[2], "max_val", 0.1),
    "no bias": lambda m: setattr(m.conv, "bias", None),
    "another layer": lambda m: setattr(m, "norm", nn.Tanh()),
    "one more layer": lambda m: m.block.insert(1, nn.Sigmoid()),
    "another forward": lambda m: setattr(m.block[1], "forward", torch.sin),
    "training": lambda m: m.train(),
    "one norm in training": lambda m: m.block[1].train(),
    "pruning": lambda m: prune.l1_unstructured(m.conv, "weight", 0.5),
    "a parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.conv, "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_afterwards(edit):
    optimized, original = twins(Net())
    assert kernels_of_calls(optimized, original) == WHOLE
    edit(optimized), edit(original)
    assert "convolution" in kernels_of_calls(optimized, original)


def test_a_global_or_a_class_attribute_set_afterwards(monkeypatch):
    optimized, original = twins(Net())
    for owner, name in (SETTINGS, "gain"), (Net, "shift"):
        monkeypatch.setattr(owner, name, 3.0)
        assert kernels_of_calls(optimized, original) == WHOLE


def test_an_attribute_that_changes_at_each_call():
    optimized, original = twins(Net())
    for step in range(1, 40):
        optimized.temperature = original.temperature = step
        assert kernels_of_calls(optimized, original, 1).count("convolution") == 2


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changed_weights(change, mode):
    other = with_statistics(Net(), seed=5).requires_grad_(False)
    with mode():
        optimized, original = twins(Net())
        kernels_of_calls(optimized, original)
        change(optimized, other)
        assert kernels_of_calls(optimized, other, 1) == WHOLE


def renewed_by_another(m):
    m.conv.weight.data.mul_(2)
    other = nn.Conv2d(4, 4, 3)
    with torch.no_grad():
        torch.func.functional_call(tgo.optimize(other), {"weight": m.conv.weight}, images())


VIEWS_AND_TIES = {
    "transposed": lambda m: setattr(m.conv.weight, "data", m.conv.weight.data.mT),
    "repeated": lambda m: setattr(m.norm.bias, "data", m.norm.bias.data[:1].expand(4)),
    "tied": lambda m: setattr(m.norm.weight, "data", m.block[1].weight.data),
    "marked again by another model": renewed_by_another,
}


@pytest.mark.parametrize("edit", VIEWS_AND_TIES.values(), ids=VIEWS_AND_TIES)
def test_a_change_that_leaves_the_memory_marked(edit):
    optimized, original = twins(Net())
    kernels_of_calls(optimized, original)
    edit(optimized), edit(original)
    assert kernels_of_calls(optimized, original) == WHOLE


def test_a_repeated_call_skips_the_long_check(monkeypatch):
    optimized, original = twins(Net())
    kernels_of_calls(optimized, original)
    monkeypatch.delattr(kept_weights, "derived")
    assert kernels_of_calls(optimized, original) == WHOLE
    assert optimized(images().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert kernels_of_calls(optimized, original) == []


def test_folded_weights_go_with_their_sources():
    optimized, original = twins(Net())
    kernels_of_calls(optimized, original)
    convolution = optimized.forward.plan.changes[0].replacement
    weight = weakref.ref(convolution._packed._shortcut().value[0])
    optimized.half()
    assert weight() is None


@pytest.mark.parametrize("path", [name for name, _ in Net().named_modules()])
@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_a_hook_on_a_submodule(path, register):
    def doubled(module, *tensors):
        seen.append(module)
        return 2 * (tensors[1] if len(tensors) == 2 else tensors[0][0])

    (optimized, original), seen = twins(Net()), []
    handles = [register(each.get_submodule(path), doubled) for each in (optimized, original)]
    assert "convolution" in kernels_of_calls(optimized, original)
    assert seen.count(optimized.get_submodule(path)) == 3
    for handle in handles:
        handle.remove()
    assert kernels_of_calls(optimized, original) == WHOLE


def test_a_global_hook_sees_each_module():
    (optimized, _), seen = twins(Net()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        optimized(images())
    assert set(seen) == set(optimized.modules())


def test_a_sequence_is_rewritten_on_both_sides_of_an_obstacle(capsys):
    module = nn.Sequential(*Net().block, Counter(), *Net().block)
    optimized = tgo.optimize(with_statistics(module), verbose=True)
    assert capsys.readouterr().out == "0 + 1 + 2: Conv2d\n3: left alone, as it stores values\n4 + 5 + 6: Conv2d\n"
    assert kernels_of_calls(optimized, module) == ["convolution"] * 2
    assert optimized[3].calls == 3


def test_a_norm_that_stays_in_training_mode():
    class Adapting(Net):
        def train(self, mode=True):
            super().train(mode)
            for each in self.modules():
                if isinstance(each, nn.BatchNorm2d):
                    each.train()
            return self

    optimized, original = twins(Adapting())
    assert kernels_of_calls(optimized.eval(), original) == WHOLE
    torch.testing.assert_close(optimized.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    "reshape", [lambda conv: prune.l1_unstructured(conv, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_computed_weight(reshape):
    module = with_statistics(Net())
    reshape(module.conv)
    assert "convolution" in kernels_of_calls(tgo.optimize(module), module)


def test_autocast():
    module = with_statistics(Net())
    with torch.autocast("cpu"):
        optimized = tgo.optimize(module)
        assert kernels_of_calls(optimized, module) == []
    assert kernels_of_calls(optimized, module) == WHOLE


def test_gradients_are_torchs():
    x, seen = images().requires_grad_(), []
    optimized, original = twins(Net())
    optimized.block[0].register_full_backward_hook(lambda *_: seen.append(1))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (optimized, original)))
    assert seen == [1]


def stored(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, stored, tgo.optimize])
def test_a_copy_has_its_own_attributes(duplicate):
    optimized, original = twins(Net())
    other, changed = duplicate(optimized), copy.deepcopy(original)
    other.temperature = changed.temperature = 4.0
    assert kernels_of_calls(other, changed) == (["convolution"] if duplicate is copy.copy else WHOLE)
    assert kernels_of_calls(optimized, original) == WHOLE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_called_as_it_is():
    module = with_statistics(nn.Sequential(*Net().block, torch.jit.script(nn.Tanh())))
    assert kernels_of_calls(tgo.optimize(module), module) == ["convolution"]


def test_a_graph_module_stays_optimized_in_its_copies():
    network, x = tgo.to_torch(networks.classifier()), torch.randn(2, 6, 6, 3)
    optimized = tgo.optimize(network)
    for each in optimized, copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized)), tgo.optimize(optimized):
        with tgo.ops.recorded_kernels() as ran:
            torch.testing.assert_close(each(x), network(x), rtol=1e-4, atol=1e-4)
        assert len(ran) == 3


def test_a_compiled_module_follows_edits():
    torch.compiler.reset()
    optimized, original = twins(Net())
    optimized = stored(optimized)
    compiled = torch.compile(optimized, fullgraph=True, backend="eager")
    assert kernels_of_calls(compiled, original) == WHOLE
    for name, module in itertools.product(("a switch", "a list grows"), (optimized, original)):
        EDITS[name](module)
        module.block[1].running_mean.data.add_(1)
    assert kernels_of_calls(compiled, original) == WHOLE


@pytest.mark.parametrize("name", ["fresh_zeros", "two_names_for_a_size", "the first parameter", "a tensor in a list"])
def test_what_a_graph_records_compiles_whole(name):
    torch.compiler.reset()
    optimized, original = twins(type("Net", (Stateful,), {"forward": FORWARDS[name]})())
    assert kernels_of_calls(torch.compile(optimized, fullgraph=True, backend="eager"), original) == ["convolution"]


def test_a_module_with_an_obstacle_compiles_whole():
    torch.compiler.reset()
    optimized, original = twins(nn.Sequential(*Net().block, Counter(), Net()))
    compiled = torch.compile(optimized, fullgraph=True, backend="eager")
    assert kernels_of_calls(compiled, original) == ["convolution", *WHOLE]


def test_an_exported_module_calls_our_operators():
    optimized, original = twins(Net())
    program = torch.export.export(optimized, (images(),), dynamic_shapes={"x": {0: torch.export.Dim.AUTO}})
    assert kernels_of_calls(program.module(), original) == WHOLE
    assert kernels_of_calls(optimized, original) == WHOLE


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 1)

    def forward(self, x):
        return self.conv(x) if x.sum() > 0 else x


class Chain(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = block(x)
        return x


@pytest.mark.parametrize("container", [Chain, lambda blocks: nn.Sequential(*blocks)])
def test_work_grows_as_the_number_of_blocks(container):
    def calls(count):
        module = container([kind() for _ in range(count) for kind in (Branching, nn.ReLU)])
        with cProfile.Profile() as profile:
            tgo.optimize(module)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(40) < 4.4 * calls(10)


@pytest.mark.gpu
def test_a_captured_graph_follows_a_state_dict():
    optimized, other = tgo.optimize(Net().cuda()), with_statistics(Net()).cuda()
    x, graph = images().cuda(), torch.cuda.CUDAGraph()
    optimized(x)
    with torch.cuda.graph(graph):
        result = optimized(x)
    optimized.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, tgo.optimize(other)(x))
