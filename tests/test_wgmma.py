"""The dense kernel of Hopper, forced on small layers. Without that GPU it runs in the emulator."""

import functools
from dataclasses import replace

import pytest

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.backends.cuda import wgmma
from tflite_gpu_ops.backends.cuda.wgmma_layout import Tiling

from .support.backends import HAS_GPU, HOPPER, has_hopper, load_on_cpu
from .support.generators import Generator, added
from .support.litert import check_against_litert, runtime_for, with_shapes
from .support.networks import SAME, prelu
from .support.sketch import Sketch

pytestmark = pytest.mark.skipif(HAS_GPU and not has_hopper(), reason="needs a GPU with wgmma")
HALVING = {"strideH": 2, "strideW": 2}


@pytest.fixture
def force(monkeypatch):
    """On two processors, so that a block takes many tiles and goes round its stages."""
    spec = wgmma.spec
    monkeypatch.setattr(wgmma, "spec", lambda layer, tiling, target: spec(layer, tiling, replace(target, processors=2)))
    return lambda tiling: monkeypatch.setattr(cuda, "best_wgmma_tiling", lambda *_: tiling)


@pytest.mark.parametrize(
    ("dtype", "image", "filters", "options", "tiling"),
    [
        ("int8", (9, 11, 64), (64, 3, 3), {}, Tiling(64, 64)),
        ("int8", (6, 7, 416), (136, 3, 3), {}, Tiling(32, 64, groups=2)),
        ("uint8", (11, 10, 48), (40, 3, 3), HALVING, Tiling(32, 64, teams=3)),
        ("uint8", (7, 9, 200), (276, 1, 1), {}, Tiling(96, 128, groups=3, teams=1)),
        ("int8", (13, 12, 24), (16, 2, 4), {"padding": "VALID", "strideH": 3, "dilationWFactor": 2}, Tiling(32, 32)),
        ("int8", (5, 4, 16), (32, 3, 3), {"dilationHFactor": 6, "dilationWFactor": 5}, Tiling(32, 16)),
        ("int8", (6, 16, 16), (16, 3, 3), {}, Tiling(32, 64, pixels=4)),
        ("uint8", (14, 16, 3), (64, 7, 7), HALVING, Tiling(64, 16, groups=2, pixels=2)),
    ],
)
def test_a_convolution_has_literts_bytes(dtype, image, filters, options, tiling, force):
    force(tiling)
    g = Generator(5, dtype)
    x = g.activation((1, *image), 0.05)
    content = g.done([x], g.filtered("CONV_2D", x, (*filters, image[2]), **SAME | options))
    assert check_against_litert(content, "cuda", samples=5) == ["cuda.convolution_wgmma"]


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs", "tiling"), [(19, 8, 8, Tiling(64, 64)), (5, 24, 40, Tiling(32, 32))]
)
def test_a_chunk_of_a_grouped_convolution_reads_its_own_channels(groups, inputs, outputs, tiling, force):
    force(tiling)
    g = Generator(1, "int8")
    x = g.activation((1, 6, 7, groups * inputs), 0.05)
    content = g.done([x], g.filtered("CONV_2D", x, (groups * outputs, 3, 3, inputs), **SAME))
    assert check_against_litert(content, "cuda") == ["cuda.convolution_wgmma"]


@pytest.mark.parametrize(("dtype", "channels"), [("int8", 80), ("uint8", 24)])
def test_a_residual_is_added(dtype, channels, force):
    force(Tiling(64, 32))
    g = Generator(3, dtype)
    x = g.activation((2, 9, 7, channels), 0.05)
    content = g.done([x], added(g, x, g.filtered("CONV_2D", x, (channels, 3, 3, channels), **SAME)))
    assert check_against_litert(content, "cuda") == ["cuda.convolution_wgmma"]


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
def test_tables_are_looked_up_and_results_land_in_a_concatenation(arithmetic, force):
    force(Tiling(32, 64, pixels=2))
    s = Sketch(2, "int8")
    x = s.input((1, 5, 8, 32))
    content = with_shapes(s.finish(s.concatenate([s.silu(s.convolution(x, n, 3)) for n in (32, 24)], 3)))
    oracle = runtime_for(arithmetic, content)
    assert check_against_litert(content, "cuda", oracle=oracle, arithmetic=arithmetic) == ["cuda.convolution_wgmma"] * 2


def test_a_pooled_and_padded_shortcut_is_added_before_a_prelu(force):
    force(Tiling(32, 16))
    g = Generator(0, "int8")
    x = g.activation((2, 6, 8, 16), 0.05)
    pooled = g.operator("MAX_POOL_2D", [x], g.like(x), filterHeight=2, filterWidth=2, **SAME | HALVING)
    padded = g.operator("PAD", [pooled, g.integers([[0, 0]] * 3 + [[0, 8]])], g.like(x))
    y = added(g, padded, g.filtered("CONV_2D", x, (24, 3, 3, 16), **SAME | HALVING))
    assert check_against_litert(g.done([x], prelu(g, y, 24)), "cuda") == ["cuda.convolution_wgmma"]


def test_the_kernel_is_chosen_for_large_layers_on_hopper_alone():
    def kernel(target, channels, size, batch):
        s = Sketch(0, "int8")
        content = s.finish(s.convolution(s.input((1, 14, 14, channels)), 128, size))
        return load_on_cpu(content, {"cuda": functools.partial(cuda.select, target)}).steps(batch)[0].kernel

    assert kernel(HOPPER, 256, 3, 16) == kernel(HOPPER, 256, 1, 256) == "convolution_wgmma"
    assert kernel(HOPPER, 32, 1, 1) == kernel(replace(HOPPER, architecture="100"), 256, 3, 256) == "convolution"
