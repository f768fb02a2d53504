"""A module's weights go to the device once, and again only after they change."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.ops import weight_cache

from ..ops.test_changed_weights import convolution, each_module
from ..support.changes import CHANGES
from ..support.operators import random

pytestmark = pytest.mark.opencl


@pytest.fixture
def uploads(monkeypatch):
    """The size of each array that reaches the device."""
    import pyopencl as cl

    sizes, buffer, copy = [], cl.Buffer, cl.enqueue_copy

    def recording(*arguments, hostbuf=None):
        sizes.extend([] if hostbuf is None else [hostbuf.nbytes])
        return buffer(*arguments, hostbuf=hostbuf)

    def copying(queue, to, source):
        sizes.extend([source.nbytes] if isinstance(to, buffer) else [])
        return copy(queue, to, source)

    monkeypatch.setattr(cl, "Buffer", recording)
    monkeypatch.setattr(cl, "enqueue_copy", copying)
    with tgo.use_backend("opencl"):
        yield sizes


def on_reference(module, inputs):
    with tgo.use_backend("reference"):
        return copy.deepcopy(module)(*inputs)


@each_module
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_inputs_are_uploaded_until_the_weights_change(make, make_inputs, mode, uploads, seen):
    with mode():
        module, inputs = make().cpu(), [x.cpu() for x in make_inputs()]
        module(*inputs)
        with_packing = len(seen.work_groups)
        for change in CHANGES.values():
            other = make().cpu()
            want = on_reference(other, inputs)
            change(module, other)
            for _ in range(2):
                uploads.clear()
                seen.work_groups.clear()
                torch.testing.assert_close(module(*inputs), want, rtol=1e-4, atol=1e-4)
            assert uploads == [x.nbytes for x in inputs]
            assert len(seen.work_groups) < with_packing


def test_a_like_call_makes_no_buffer_and_threads_share_none(seen):
    module = tgo.nn.Conv2d(random(5, 7, 3, 3), algorithm="generic").cpu()
    inputs = [torch.full((1, 7, 4, 4), float(value)) for value in range(24)]

    def call(x):
        with tgo.use_backend("opencl"):
            return module(x)

    call(inputs[-1])
    vars(seen).update(buffers=0, arguments=0)
    results = [call(x) for x in inputs[:4]]
    assert (seen.buffers, seen.arguments) == (0, 0)
    with ThreadPoolExecutor(4) as pool:
        results += pool.map(call, inputs[4:])
    want = torch.conv2d(torch.cat(inputs).double(), module.weight.double())
    torch.testing.assert_close(torch.cat(results).double(), want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("prepare", [copy.deepcopy, lambda module: torch.compile(module, backend="eager")])
def test_the_copy_serves_other_sizes_and_sees_numpys_writes(prepare, uploads):
    module = prepare(tgo.nn.Conv2d(random(5, 7, 3, 3), algorithm="generic").cpu())
    for size in 3, 4, 3:
        module(torch.ones(1, 7, size, size))
    assert uploads.count(module.weight.nbytes) == 1
    array, x = module.weight.numpy(), torch.ones(1, 7, 3, 3)
    for value in 1, 1, 2:
        array[:] = value
        assert module(x).flatten().tolist() == [63 * value] * 5
    assert uploads.count(module.weight.nbytes) == 3


def test_the_copy_goes_with_the_module_and_an_operator_keeps_none(uploads):
    module, x = convolution().cpu(), torch.ones(1, 3, 4, 4)
    weight = module.weight.clone()
    module(x)
    gc.collect()
    watched = {*weight_cache._watches}
    tgo.ops.conv2d(x, weight, algorithm="winograd")
    assert {*weight_cache._watches} == watched
    own = {id(each.untyped_storage()) for each in (*module.buffers(), *module._packed(module.weight))}
    del module
    gc.collect()
    assert own <= watched - {*weight_cache._watches}
