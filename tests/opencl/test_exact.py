"""The roundings that OpenCL does not promise, against numpy, on random values and beside ties."""

import numpy as np
import pytest

from tflite_gpu_ops.backends.opencl_fallback.device import open_device
from tflite_gpu_ops.backends.opencl_fallback.spec import ClLaunchSpec

pytestmark = pytest.mark.opencl
COUNT = 100_000


def on_device(function, result_dtype, *arrays):
    import pyopencl as cl

    from tflite_gpu_ops.backends.opencl_fallback.compiler import source_of
    from tflite_gpu_ops.backends.opencl_fallback.memory import allocate, upload

    device, result = open_device(None), np.empty(COUNT, result_dtype)
    y, a, b = ({"float32": "float", "int32": "int", "int64": "long"}[x.dtype.name] for x in (result, *arrays))
    source = source_of(ClLaunchSpec(("exact",), {}, (), None)) + (
        f"kernel void run(global {y}* y, global {a}* a, global {b}* b) "
        f"{{ size_t i = get_global_id(0); y[i] = {function}(a[i], b[i]); }}"
    )
    buffers = [place.buffer for place in (allocate(device, result.nbytes), *(upload(device, x) for x in arrays))]
    cl.Program(device.context, source).build(["-w"]).run(device.queue, (COUNT,), None, *buffers)
    cl.enqueue_copy(device.queue, result, buffers[0])
    return result


def beside_ties(rng):
    return rng.integers(-300, 300, COUNT) + np.where(np.arange(COUNT) % 2, 0.5, rng.random(COUNT))


def test_division_is_ieee():
    rng = np.random.default_rng(0)
    b = (np.exp(rng.uniform(-20, 20, COUNT)) * rng.choice([-1, 1], COUNT)).astype(np.float32)
    a = ((beside_ties(rng) * b).astype(np.float32).view(np.int32) + rng.integers(-2, 3, COUNT, np.int32)).view("f4")
    np.testing.assert_array_equal(on_device("divide_float", np.float32, a, b), a / b)


def test_a_float64_product_needs_no_float64():
    rng = np.random.default_rng(0)
    a = (rng.integers(1, 2**31, COUNT) >> rng.integers(0, 31, COUNT) | 1) * rng.choice([-1, 1], COUNT)
    scale = np.abs(beside_ties(rng) / a).view(np.int64) + rng.integers(-2, 3, COUNT)
    product = a * scale.view(np.float64)
    want = np.trunc(product) + np.sign(product) * (np.abs(np.modf(product)[0]) >= 0.5)
    np.testing.assert_array_equal(on_device("float64_product", np.int32, a.astype(np.int32), scale), want)
