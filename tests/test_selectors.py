"""The vendor rules."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tflite_gpu_ops import selectors
from tflite_gpu_ops.selectors import GpuInfo, Hints

LAYER = {"height": 56, "width": 56, "in_channels": 64, "out_channels": 64, "kernel": (3, 3)}


def test_the_shared_cases(data):
    for case in json.loads((data / "selector_cases.json").read_text()):
        got = getattr(selectors, case["function"])(GpuInfo(**case["device"]), **case["problem"])
        assert json.loads(json.dumps(got)) == case["expect"], case["id"]


def test_they_import_no_torch():
    code = "import sys, tflite_gpu_ops as tgo; tgo.selectors.GpuInfo(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("name", "vendor"),
    [
        ("QUALCOMM Snapdragon", "adreno"),
        ("Samsung Xclipse 920", "amd"),
        ("AMD Radeon Pro 5500M, Apple", "amd"),
        ("Mali-G610 r0p0", "mali"),
        ("PowerVR B-Series", "powervr"),
        ("V3D 4.2", "unknown"),
    ],
)
def test_the_vendor_follows_from_the_name(name, vendor):
    assert GpuInfo(name=name).vendor == vendor


def test_generations_are_parsed_and_not_looked_up():
    assert [GpuInfo(name=f"Adreno (TM) {model}").adreno_generation for model in (619, 720, 830)] == [6, 7, 8]
    families = [GpuInfo(name=f"Mali-{model}").mali_family.name for model in ("T860", "G71", "G710", "G76", "G925")]
    assert families == ["MIDGARD", "BIFROST_1", "VALHALL", "BIFROST_3", "VALHALL"]
    chips = "A12", "A16", "A18 Pro", "M1", "M1 Pro", "M3 Max", "M9"
    assert [GpuInfo(name=f"Apple {chip}").compute_units for chip in chips] == [4, 5, 6, 8, 16, 40, 10]


def test_real_devices():
    device = SimpleNamespace(
        name="QUALCOMM Adreno(TM)", vendor="QUALCOMM", opencl_c_version="OpenCL C 2.0 Adreno(TM) 640"
    )
    vars(device).update(type=4, extensions="", version="OpenCL 2.0", platform=SimpleNamespace(version="OpenCL 2.0"))
    vars(device).update(max_compute_units=2, max_work_item_sizes=[1024] * 3, max_work_group_size=1024, local_mem_type=1)
    assert (GpuInfo.from_opencl(device).adreno_generation, GpuInfo.from_opencl(device).compute_units) == (6, 2)
    vars(device).update(name="AMD EPYC", type=2)
    assert GpuInfo.from_opencl(device).vendor == GpuInfo.from_torch("cpu").vendor == "unknown"


@pytest.mark.parametrize(
    ("name", "units", "changes", "want"),
    [
        ("NVIDIA", 8, {}, ((32, 1, 1), (2, 1, 4), "local", "OSpatialIOGroupI4O4", 2)),
        ("NVIDIA", 128, {}, ((32, 1, 1), (1, 1, 1), "local", "OSpatialIOGroupI4O4", 4)),
        ("NVIDIA", 8, {"groups": 8}, ((32, 1, 1), (2, 1, 2), "local", "OSpatialIOGroupI4O4", 2)),
        ("Radeon", 8, {}, ((8, 4, 1), (2, 2, 2), "constant", "OSpatialIOGroupI4O4", 1)),
        ("Radeon", 64, {}, ((8, 4, 1), (2, 1, 1), "constant", "OSpatialIOGroupI4O4", 4)),
        ("Intel", 24, {"out_channels": 12}, ((16, 1, 1), (1, 1, 3), "local", "OSpatialIOGroupI4O4", 2)),
        ("PowerVR", 1, {}, ((32, 1, 1), (1, 1, 8), "local", "OSpatialIOGroupI4O4", 1)),
        ("PowerVR", 1, {"precision": "f16"}, ((32, 1, 1), (2, 1, 4), "local", "OSpatialIOGroupI4O4", 2)),
        ("Adreno 640", 2, {"height": 1}, ((8, 2, 1), (2, 1, 1), "four_textures", "2DX4I4", 1)),
        ("Adreno 330", 2, {"per_row_weights": True}, ((16, 1, 1), (4, 1, 1), "four_textures", "2DX4I4", 1)),
        ("Mali-G78", 10, {}, ((4, 4, 1), (2, 2, 1), "global", "OSpatialIOGroupI4O4", 1)),
        ("Mali-G52", 2, {"precision": "f16"}, ((4, 4, 1), (2, 1, 2), "global", "OSpatialIOGroupI4O4", 1)),
        ("Apple M1", 8, {}, ((8, 4, 1), (1, 2, 4), "global", "OSpatialIOGroupO4I4", 1)),
        ("V3D", 1, {}, ((8, 2, 1), (1, 1, 4), "global", "OSpatialIOGroupI4O4", 2)),
    ],
)
def test_the_generic_convolution_s_tuning(name, units, changes, want):
    gpu = GpuInfo(name=name, compute_units=units)
    assert selectors.generic_convolution_params(gpu, **LAYER | changes) == want


def test_run_time_weights():
    adreno, product = GpuInfo(name="Adreno 740"), LAYER | {"kernel": (1, 1)}
    assert selectors.select_convolution_for_batched_matmul(adreno, **product) == "conv_generic"
    assert selectors.select_weights_converter(adreno, **LAYER) == ("OHWI", "2DX4I4", 2)
    assert selectors.select_weights_converter(GpuInfo("intel"), batched_matmul=True, **product) == (
        "HWIO",
        "OSpatialIOGroupI4O4",
        4,
    )
    with pytest.raises(ValueError, match="groups"):
        selectors.weights_description(adreno, **LAYER, groups=2)


def test_hints_and_storage():
    nvidia, mali = GpuInfo("nvidia"), GpuInfo("mali")
    assert selectors.choose_convolution(nvidia, **LAYER) == "winograd"
    assert selectors.choose_convolution(nvidia, Hints(no_winograd=True), **LAYER) == "conv_generic"
    assert [selectors.fc_fc_add_fuses(gpu) for gpu in (nvidia, mali)] == [True, False]
    assert not selectors.fc_fc_add_fuses(nvidia, Hints(no_special_kernels=True))
    assert [selectors.fc_fc_add_weight_storage(mali, quantized=q) for q in (False, True)] == ["buffer", "texture"]


def test_upstream_s_defects_are_not_mirrored():
    assert selectors.softmax_work_group(GpuInfo(max_work_group_size=1), channels=99) == (1, 1, 1)
    assert selectors.select_concat(GpuInfo(), axis="width", shapes=[[1, 2, 2, 4], [2, 2, 2, 4]]) == "unsupported"
