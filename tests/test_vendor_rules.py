"""The vendor rules in a model: FC+FC+add, the choice of convolution, and what the plan says of them."""

import pickle

import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.selectors import GpuInfo, Hints

from .support.litert import check_against_litert
from .support.networks import one_convolution, two_layers

NVIDIA = GpuInfo(name="NVIDIA RTX")
FUSED = ("FULLY_CONNECTED", "FULLY_CONNECTED", "ADD")


def fuses(content, backend="reference", **options):
    return FUSED in [step.operators for step in tgo.load(content, backend=backend, **options).steps()]


@pytest.mark.parametrize(("rows", "samples", "kernel"), [(1, 1, "vector"), (1, 3, "vector"), (7, 5, "matrix")])
def test_two_layers_and_their_sum_are_one_kernel(rows, samples, kernel):
    content = two_layers(rows=(rows, rows))
    assert check_against_litert(content, "triton", samples=samples, gpu_info=NVIDIA) == [f"triton.fc_fc_add_{kernel}"]
    assert check_against_litert(content, "reference", samples=samples, gpu_info=NVIDIA) == ["reference.fc_fc_add"]


@pytest.mark.parametrize("vendor", tgo.selectors.Vendor)
def test_only_desktop_vendors_fuse(vendor):
    assert fuses(two_layers(), gpu_info=GpuInfo(vendor)) == (vendor in ("intel", "nvidia", "amd"))
    assert not fuses(two_layers(), gpu_info=GpuInfo(vendor), hints=Hints(no_special_kernels=True))


@pytest.mark.gpu
def test_the_real_gpu_fuses():
    assert fuses(two_layers(), "auto")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"dtype": "uint8"},
        {"activations": ("RELU", "NONE")},
        {"activations": ("NONE", "RELU6")},
        {"rows": (3, 1)},
        {"widths": (9, 1)},
        *({"change": name} for name in ("same layer", "first is output", "second is output", "second is read again")),
    ],
    ids=str,
)
def test_what_must_not_fuse(options):
    assert not fuses(two_layers(**options), gpu_info=NVIDIA)
    check_against_litert(two_layers(**options), "reference", gpu_info=NVIDIA)


@pytest.mark.parametrize(
    ("name", "hints", "dtype", "image", "weights", "kernel", "rule"),
    [
        ("Adreno 640", None, "float32", (7, 9), (8, 3, 3, 3), "convolution_constants", "adreno is conv_constants"),
        ("Adreno 640", None, "int8", (7, 9), (8, 3, 3, 3), "convolution", "adreno is conv_constants"),
        ("Radeon", None, "float32", (15, 30), (32, 3, 3, 64), "convolution_winograd", "amd is winograd"),
        ("Radeon", Hints(no_winograd=True), "float32", (15, 30), (32, 3, 3, 64), "convolution", "amd is conv_generic"),
    ],
)
def test_a_described_gpu_chooses_the_float_convolution(name, hints, dtype, image, weights, kernel, rule):
    content, options = one_convolution(dtype, image, weights), {"gpu_info": GpuInfo(name=name), "hints": hints}
    assert check_against_litert(content, "triton", samples=1, **options) == [f"triton.{kernel}"]
    assert f"TFLite's choice for {rule}" in tgo.load(content, backend="triton", **options).explain()


def test_the_description_is_stored_with_the_model():
    model = tgo.load(two_layers(), gpu_info=GpuInfo(name="Intel Arc", subgroup_sizes=(8, 16)), hints=Hints())
    assert runner_of(pickle.loads(pickle.dumps(model))).options == runner_of(model).options
