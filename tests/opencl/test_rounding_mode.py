"""On a device that rounds toward zero, integers are still LiteRT's. PoCL is made into one by x86's control register."""

import platform

import numpy as np
import pytest

from tflite_gpu_ops.backends.opencl_fallback import device

from ..support import generators as make
from ..support.litert import check_against_litert, runtime_for, with_shapes

pytestmark = pytest.mark.opencl


@pytest.fixture(autouse=True)
def _round_toward_zero(monkeypatch):
    from tflite_gpu_ops.backends.opencl_fallback import compiler

    if platform.machine() != "x86_64" or "Portable" not in device.open_device(None).handle.platform.name:
        pytest.skip("needs PoCL on x86-64")
    source_of, start = compiler.source_of, "#define {0}(axis) (__builtin_ia32_ldmxcsr(0x7F80), {0}(axis))\n"
    prefix = "".join(f"#undef {name}\n" + start.format(name) for name in ("get_global_id", "get_group_id"))
    monkeypatch.setattr(compiler, "source_of", lambda launch: prefix + source_of(launch))


def beside_ties(kind):
    """A file whose float product with each input lies within an ulp or so of a half, and those inputs."""
    g = make.Generator(0, "int8")
    if kind == "QUANTIZE":
        x = g.tensor((1, 200), "float32")
        content = g.done([x], g.operator(kind, [x], g.tensor([], "int8", 0.3)))
        ties = ((np.arange(-100, 100) + 0.5) * 0.3).astype(np.float32).view(np.int32)
        return content, np.stack([ties + step for step in range(-2, 3)]).view(np.float32)[:, None]
    x = g.tensor((1, 1), "int8", 1.0)
    weights = g.constant(np.ones((3, 1), np.int8), [0.1, 0.3, 0.7], 0, 0)
    content = g.done([x], g.operator(kind, [x, weights, -1], g.tensor([], "int8", 1.0)))
    return content, np.arange(-128, 128, dtype=np.int8).reshape(-1, 1, 1)


def run(content, arithmetic, *inputs):
    content = with_shapes(content)
    oracle = runtime_for(arithmetic, content)
    return check_against_litert(content, "opencl", list(inputs), tolerance=0, oracle=oracle, arithmetic=arithmetic)


def test_a_layer_rounds_to_nearest_on_the_device(limit):
    content, x = beside_ties("FULLY_CONNECTED")
    with pytest.raises(AssertionError, match="Arrays are not equal"):  # if the device hid its rounding
        run(content, "xnnpack", x)
    limit(has_ieee_floats=False)
    assert [name.split(".")[0] for name in run(content, "xnnpack", x)] == ["opencl"]


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
def test_quantizing_keeps_its_integers(arithmetic, limit):
    limit(has_ieee_floats=False)
    content, x = beside_ties("QUANTIZE")
    run(content, arithmetic, x)


@pytest.mark.parametrize(("generate", "dtype"), [(make.dequantize, "int8"), (make.add, "float32")])
def test_pointwise_floats_keep_their_bits(generate, dtype, limit):
    limit(has_ieee_floats=False)
    run(generate(make.Generator(1, dtype)), "reference")


def test_a_softmax_in_floats_is_left_to_the_cpu(limit):
    limit(has_ieee_floats=False)
    g = make.Generator(0, "int8")
    x = g.tensor((1, 10), "int8", 0.05)
    content = g.done([x], g.operator("SOFTMAX", [x], g.tensor([], "int8", 1 / 256, -128), beta=1.0))
    assert run(content, "xnnpack") == ["reference.softmax"]


def test_large_sums_become_the_nearest_float(limit):
    limit(has_ieee_floats=False)
    g = make.Generator(0, "int8")
    x, ties = g.tensor((1, 1), "int8", 1.0), np.arange(64) * 2**21 + 2**27 + 2**20
    inputs = x, g.constant(np.ones((64, 1), np.int8), 2.0**-21), g.constant(ties.astype(np.int32), 2.0**-21)
    content = g.done([x], g.operator("FULLY_CONNECTED", inputs, g.tensor([], "int8", 1.0, -100)))
    assert run(content, "xnnpack", np.arange(-20, 20, dtype=np.int8).reshape(-1, 1, 1))[0].startswith("opencl.")


def test_the_devices_report_decides():
    class Embedded:
        single_fp_config = 8  # CL_FP_ROUND_TO_ZERO alone

        def __getattr__(self, name):
            return getattr(handle, name)

    handle = device.open_device(None).handle
    assert device._capacity(handle).has_ieee_floats
    assert not device._capacity(Embedded()).has_ieee_floats
