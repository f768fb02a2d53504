"""A module computes with the weights that its state dict shows, however they came to be there."""

import copy
import gc
import weakref

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.ops import packing, weight_cache

from ..support.changes import CHANGES
from ..support.operators import DEVICE, assert_close, exactly, random


def convolution():
    return tgo.nn.Conv2d(random(4, 3, 3, 3), random(4), algorithm="winograd")


def two_layers():
    layers = [x for _ in range(2) for x in (random(3, 5, dtype=torch.int8), random(3))]
    return tgo.nn.FCFCAdd(*layers, scales=torch.rand(2).tolist(), zero_points=torch.randint(-9, 9, (2,)).tolist())


def quantized_linear():
    x_zero, weight_zero, out_zero, extra = torch.randint(1, 99, (4,)).tolist()
    zero_points = {"x_zero_point": x_zero, "weight_zero_point": weight_zero, "out_zero_point": out_zero}
    weight, bias = random(3, 5, dtype=torch.int8), random(3, dtype=torch.int8).int()
    return tgo.nn.QuantizedLinear(weight, bias, **zero_points, multiplier=extra << 24, shift=-1, out_dtype=torch.int16)


each_module = pytest.mark.parametrize(
    ("make", "make_inputs"),
    [
        (convolution, lambda: [random(1, 3, 4, 4)]),
        (two_layers, lambda: [random(2, 5), random(2, 5)]),
        (quantized_linear, lambda: [random(2, 5, dtype=torch.int8)]),
    ],
)


def check(module, x):
    """Only the kernels read Winograd's filters."""
    with tgo.use_backend("triton"), tgo.ops.recorded_kernels() as ran:
        assert_close(module(x), exactly(torch.conv2d, x, module.weight, module.bias), noise=2e-5)
    assert ran == ["triton.convolution_winograd"]


@each_module
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_is_followed(make, make_inputs, change, mode):
    with mode():
        module, other, inputs = make(), make(), make_inputs()
        want = other(*inputs)
        assert not torch.equal(module(*inputs), want)
        change(module, other)
        assert torch.equal(module(*inputs), want)


@each_module
def test_a_functional_call_takes_its_own_weights(make, make_inputs):
    module, other, inputs = make(), make(), make_inputs()
    before = module(*inputs)
    assert torch.equal(torch.func.functional_call(module, other.state_dict(), tuple(inputs)), other(*inputs))
    assert torch.equal(module(*inputs), before)


@each_module
def test_a_compiled_module_follows_its_weights(make, make_inputs):
    torch.compiler.reset()
    module, other, inputs = make(), make(), make_inputs()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    before = compiled(*inputs)
    next(module.buffers()).data.neg_()
    got = compiled(*inputs)
    assert not torch.equal(got, before)
    torch.testing.assert_close(got, copy.deepcopy(module)(*inputs))
    module.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(*inputs), other(*inputs))


def test_filters_are_made_once_for_each_change(monkeypatch):
    made, transform = [], packing.transformed_filters
    monkeypatch.setattr(packing, "transformed_filters", lambda weights: made.append(1) or transform(weights))
    module, x = convolution(), random(1, 3, 4, 4)
    alias = module.weight.data
    for count in 1, 2:
        check(module, x)
        check(module, x)
        assert len(made) == count
        alias.mul_(2)


def test_modules_that_share_a_weight_both_follow_it():
    first, second, x = convolution(), convolution(), random(1, 3, 4, 4)
    second.weight = first.weight
    for _ in range(2):
        check(first, x)
        check(second, x)
        first.weight.data.add_(1)


@pytest.mark.parametrize("prepare", [torch.clone, torch.Tensor.share_memory_])
def test_writes_that_torch_does_not_see(prepare):
    def doubled(x):
        made.append(1)
        return (x * 2,)

    weight, made = prepare(torch.ones(3)), []
    array = weight.numpy()
    for value in 1, 1, 5, 5:
        array[0] = value
        assert weight_cache.derived(None, doubled, [weight])[0].tolist() == [2 * value, 2, 2]
    assert len(made) == 2


def test_what_is_derived_goes_with_its_source():
    module = convolution()
    filters = weakref.ref(module._packed(module.weight)[1])
    module.half()
    gc.collect()
    assert filters() is None


def test_a_weight_that_needs_a_gradient_is_refused():
    module = convolution()
    module.weight = torch.nn.Parameter(module.weight)
    with pytest.raises(RuntimeError, match="no gradient"):
        module.to(DEVICE)(random(1, 3, 4, 4))


@pytest.mark.gpu
def test_a_captured_graph_follows_a_state_dict():
    module, other, x, graph = convolution(), convolution(), random(1, 3, 4, 4), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = module(x)
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x))


def test_memory_can_be_resized_once_its_mark_is_cleared():
    module, x = convolution(), random(1, 3, 4, 4)
    check(module, x)
    doubled, storage = module.weight * 2, module.weight.untyped_storage()
    module.weight.data_ptr()
    storage.resize_(0)
    storage.resize_(doubled.nbytes)
    module.weight.copy_(doubled)
    check(module, x)
