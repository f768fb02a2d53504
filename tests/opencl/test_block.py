"""An inverted residual block is one launch, with LiteRT's integers under any tiling."""

import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.opencl_fallback.device import ByteDot, open_device
from tflite_gpu_ops.backends.opencl_fallback.heuristics import block
from tflite_gpu_ops.backends.opencl_fallback.heuristics.block_tiling import Tiling
from tflite_gpu_ops.selectors import Hints

from ..support.generators import Generator
from ..support.litert import check_against_litert, runtime_for, with_shapes
from ..support.networks import SAME, inverted_residual
from ..support.vendors import GPUS

pytestmark = pytest.mark.opencl
PLAIN = inverted_residual(Generator(0, "int8"), (5, 6), (8, 32, 8), 1, 1, "SAME")


@pytest.fixture(autouse=True)
def _as_a_desktop_gpu(limit):
    limit(has_own_local_memory=True, byte_dots=open_device(None).capacity.byte_dots or (ByteDot.PLAIN,))


def check(content, arithmetic="reference"):
    options = {"oracle": runtime_for(arithmetic, content), "arithmetic": arithmetic, "gpu_info": GPUS["nvidia"]}
    assert check_against_litert(content, "opencl", **options) == ["opencl.block"]


@pytest.mark.parametrize(
    ("dtype", "shapes", "tiling"),
    [
        ("uint8", ((9, 11), (16, 48, 16), 1, 1, "SAME"), Tiling(4, 3, 32, 4, 4, 2, 5, 2, 3)),
        ("int8", ((10, 7), (8, 24, 11), 2, 1, "SAME"), Tiling(3, 3, 16, 6, 3, 3, 2, 2, 1)),
        ("uint8", ((13, 18), (3, 20, 7), 1, 3, "VALID"), Tiling(2, 4, 64, 5, 7, 1, 3, 1, 5)),
    ],
)
def test_tiles_that_divide_nothing(dtype, shapes, tiling, monkeypatch):
    monkeypatch.setattr(block, "best_tiling", lambda *_: tiling)
    check(inverted_residual(Generator(1, dtype), *shapes))


def test_xnnpacks_rounding():
    check(PLAIN, "xnnpack")


def random_block(seed):
    g = Generator(seed, ("int8", "uint8")[seed % 2])
    channels, inner = g.pick(1, 3, 4, 8), 4 * g.pick(2, 3, 4, 12)

    def activated(y):
        return g.operator("HARD_SWISH", [y], g.activation([], 0.05)) if g.pick(False, False, True) else y

    def steps():
        return {"strideH": g.pick(1, 2), "strideW": g.pick(1, 2, 3), "padding": g.pick("SAME", "SAME", "VALID")}

    expands = g.pick(False, True, True)
    y = x = g.activation((g.pick(1, 2), *g.between(13, 19, 2), channels if expands else inner), 0.05)
    if expands:
        options = g.pick(SAME, steps())
        y = activated(g.filtered("CONV_2D", x, (inner, g.pick(1, 3), g.pick(1, 2), channels), **options))
    height, width, dilation = g.pick((3, 3, 1), (5, 5, 1), (3, 3, 2), (1, 4, 1), (2, 3, 2))
    options = steps() | {"dilationHFactor": dilation, "dilationWFactor": dilation, "depthMultiplier": 1}
    y = activated(g.filtered("DEPTHWISE_CONV_2D", y, (1, height, width, inner), 3, **options))
    y = activated(g.filtered("CONV_2D", y, (g.pick(1, 6, 8, 20), 1, 1, inner), **SAME))
    return with_shapes(g.done([x], y))


@pytest.mark.parametrize("seed", range(6))
def test_any_windows_and_activations(seed):
    check(random_block(seed))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"has_own_local_memory": False}, {}),
        ({"byte_dots": ()}, {}),
        ({"local_bytes": 32}, {}),
        ({}, {"gpu_info": GPUS["mali"]}),
        ({}, {"hints": Hints(no_special_kernels=True)}),
    ],
)
def test_elsewhere_the_layers_run_apart(fields, options, limit):
    limit(**fields)
    model = tgo.load(PLAIN, backend="opencl", **{"gpu_info": GPUS["nvidia"]} | options)
    assert [step.kernel.partition("_")[0] for step in model.steps()] == ["convolution", "depthwise", "convolution"]


def test_it_keeps_within_a_small_device(limit, seen):
    limit(work_group=128, local_bytes=1024)
    check(PLAIN)
    assert seen.work_groups == [(128, 1, 1)]
