"""Each vendor's rules decide what is launched, within what the device reports. Expected values are upstream's."""

import math

import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.opencl_fallback.device import open_device
from tflite_gpu_ops.selectors import GpuInfo, Hints

from ..support.backends import assert_ran_on
from ..support.calls import CALLS
from ..support.generators import Generator
from ..support.litert import check_against_litert
from ..support.networks import classifier, one_convolution, two_layers
from ..support.operators import Runner, assert_close, exactly, random
from ..support.vendors import GPUS

pytestmark = pytest.mark.opencl
each_vendor = pytest.mark.parametrize("vendor", GPUS)


def run_alone(content, gpu, **options):
    """The one step of a model that equals LiteRT."""
    (kernel,) = check_against_litert(content, "opencl", samples=1, gpu_info=gpu, **options)
    (step,) = tgo.load(content, backend="opencl", gpu_info=gpu, **options).steps()
    assert kernel == f"opencl.{step.kernel}"
    return step


@pytest.mark.parametrize(
    ("vendor", "work_group", "block", "storage"),
    [
        ("adreno", (8, 2, 1), "2x2x2", "four_textures"),
        ("mali", (4, 4, 1), "2x2x1", "global"),
        ("powervr", (32, 1, 1), "1x1x8", "local"),
        ("amd", (8, 4, 1), "2x2x2", "constant"),
        ("intel", (16, 1, 1), "1x1x4", "subgroup"),
        ("nvidia", (32, 1, 1), "2x1x4", "local"),
        ("apple", (32, 1, 1), "1x2x4", "global"),
        ("unknown", (8, 2, 1), "1x1x4", "global"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_the_generic_convolution_is_tuned(dtype, vendor, work_group, block, storage, seen):
    step = run_alone(one_convolution(dtype, (20, 22), (32, 3, 3, 12)), GPUS[vendor])
    storage = "local" if storage == "subgroup" and not open_device(None).capacity.has_subgroups else storage
    assert step.kernel == "convolution"
    assert f"block {block}," in step.why
    assert f"in {storage} storage" in step.why
    assert seen.work_groups[-1][:2] == work_group[:2]
    assert seen.images == 4 * (vendor == "adreno")


@each_vendor
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_small_weights_become_constants(dtype, vendor):
    step = run_alone(one_convolution(dtype, (7, 9), (8, 3, 3, 3)), GPUS[vendor])
    assert step.kernel == ("convolution_constants" if vendor in ("adreno", "nvidia", "unknown") else "convolution")


@each_vendor
def test_winograd_serves_large_float_layers(vendor):
    content = one_convolution("float32", (15, 30), (64, 3, 3, 64))
    assert run_alone(content, GPUS[vendor]).kernel == "convolution" + "_winograd" * (vendor != "adreno")


@pytest.mark.parametrize(("dtype", "hints"), [("float32", Hints(no_winograd=True)), ("int8", None)])
def test_winograd_gives_way_to_a_hint_and_to_exactness(dtype, hints):
    assert run_alone(one_convolution(dtype, (15, 30), (64, 3, 3, 64)), GPUS["amd"], hints=hints).kernel == "convolution"


def test_apple_under_metal_takes_the_simd_product():
    gpu = GpuInfo(name="Apple M2", api="metal", metal_version="3.0", compute_units=1)
    assert run_alone(one_convolution("float32", (8, 8), (64, 1, 1, 16)), gpu).kernel == "convolution_simd"


@pytest.mark.parametrize(
    ("vendor", "width", "in_texture"),
    [
        *(("adreno", 32, False), ("mali", 16, False), ("amd", 16, False), ("apple", 16, True), ("unknown", 16, True)),
        *(("intel", 8, True), ("nvidia", 8, True), ("powervr", 8, True)),
    ],
)
@pytest.mark.parametrize("name", ["fc_fc_add", "fc_fc_add_int8"])
def test_fc_fc_add(name, vendor, width, in_texture, seen):
    arguments = CALLS[name].make_arguments(2)
    got = Runner("opencl", GPUS[vendor])("fc_fc_add", CALLS[name].function, *arguments)
    assert_close(got, exactly(CALLS[name].in_torch, *arguments))
    assert (seen.work_groups[-1], seen.images) == ((width, 4, 1), 2 * (in_texture or "int8" in name))


@each_vendor
def test_only_desktop_vendors_fuse_two_layers(vendor):
    kernels = check_against_litert(two_layers(), "opencl", gpu_info=GPUS[vendor])
    assert_ran_on("opencl", kernels)
    assert (kernels == ["opencl.fc_fc_add"]) == (vendor in ("amd", "intel", "nvidia"))


def softmax_of(shape, dtype):
    g = Generator(0, dtype)
    y = g.tensor([], dtype, *(() if g.is_float else (1 / 256, -128)))
    x = g.activation(shape, 0.25)
    return g.done([x], g.operator("SOFTMAX", [x], y, beta=1.0))


@pytest.mark.parametrize(("vendor", "threads"), [("adreno", 256), ("mali", 256), ("nvidia", 128)])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_work_group_shares_a_long_row(dtype, vendor, threads, seen):
    assert run_alone(softmax_of((1, 1001), dtype), GPUS[vendor]).kernel == "softmax_cooperative"
    assert seen.work_groups == [(threads, 1, 1)]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_many_pixels_get_a_thread_each(dtype):
    assert run_alone(softmax_of((1, 5, 5, 21), dtype), GPUS["mali"]).kernel == "softmax_per_pixel"


@each_vendor
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_small_device_holds_the_rules_in(dtype, vendor, limit, seen):
    limit(work_group=8, work_items=(4, 2, 1), local_bytes=1024, constant_bytes=64, image_size=(0, 0))
    for content in classifier(dtype=dtype, channels=12), softmax_of((1, 300), "int8"), two_layers():
        assert all(
            name.startswith("opencl.") for name in check_against_litert(content, "opencl", gpu_info=GPUS[vendor])
        )
        assert "in constant" not in tgo.load(content, backend="opencl", gpu_info=GPUS[vendor]).explain()
    assert all(math.prod(size) <= 8 and size[0] <= 4 and size[2] == 1 for size in seen.work_groups)
    assert seen.images == 0


def test_a_tensor_past_the_largest_buffer_is_refused(limit):
    limit(buffer_bytes=4096)
    with tgo.use_backend("opencl"), pytest.raises(tgo.BackendError, match="8,000 bytes are needed in one buffer"):
        tgo.ops.softmax(torch.zeros(2000))


def test_a_batch_past_the_largest_buffer_runs_in_slices(limit, seen):
    limit(buffer_bytes=2**14)
    check_against_litert(classifier(), "opencl", samples=50)
    assert seen.copies.count("up") > 2


def test_a_module_keeps_to_the_choice_in_force():
    layer, x = torch.nn.Conv2d(3, 8, 3), random(2, 3, 7, 7).cpu()
    module, want = tgo.nn.Conv2d.from_torch(layer), layer.double()(x.double()).detach()
    for vendor, kernel in ("adreno", "convolution_constants"), ("mali", "convolution"):
        assert_close(Runner("opencl", GPUS[vendor])(kernel, module, x), want)
