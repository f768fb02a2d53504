"""When "auto" takes Winograd for images that TFLite's rule finds too small."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn import functional

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.placement import Placement
from tflite_gpu_ops.backends.vendor_rules import VendorRules
from tflite_gpu_ops.ops import convolution
from tflite_gpu_ops.selectors import GpuInfo, Hints

from ..support.backends import HOPPER, load_on_cpu, selectors_for
from ..support.litert import check_against_litert
from ..support.networks import one_convolution
from ..support.operators import assert_close
from .test_convolution import channels_last, operands

NVIDIA = VendorRules(GpuInfo(name="NVIDIA H200"))
WINOGRAD = "triton.convolution_winograd"
LAYOUTS = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["nchw", "nhwc"])


def planned(layout, batch=32, side=14, channels=256, dtype=torch.float32, rules=NVIDIA, groups=1, **options):
    """The kernel that Hopper would run."""
    x = layout(torch.empty(2, channels, side, side, dtype=dtype))
    weight = torch.empty(channels, channels // groups, 3, 3, dtype=dtype)
    with (
        mock.patch.object(Placement, "select", side_effect=InterruptedError) as select,
        mock.patch.object(convolution, "runs_triton", return_value=True),
        pytest.raises(InterruptedError),
    ):
        tgo.ops.conv2d(x, weight, padding=1, groups=groups, **options)
    placement = Placement(torch.device("cpu"), selectors_for(replace(HOPPER, rules=rules)))
    kernel = placement.select(select.call_args.args[0], batch)
    return f"{kernel.backend}.{kernel.name}"


@LAYOUTS
@pytest.mark.parametrize(
    ("side", "channels", "too_few", "enough"), [(14, 256, 8, 32), (7, 512, 8, 32), (4, 512, 8, 96), (4, 2048, 8, 96)]
)
def test_the_batch_must_repay_the_transforms(side, channels, too_few, enough, layout):
    assert planned(layout, too_few, side, channels) == "cuda.float_convolution"
    assert planned(layout, enough, side, channels) == WINOGRAD


@LAYOUTS
@pytest.mark.parametrize(
    "change",
    [
        {"dtype": torch.float16},
        {"channels": 96},
        {"side": 2},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"algorithm": "generic"},
        {"rules": replace(NVIDIA, hints=Hints(no_winograd=True))},
        {"rules": replace(NVIDIA, are_binding=True)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_no_batch_brings_it_to_other_layers(change, layout):
    assert planned(layout, 1024, **change) in ("cuda.float_convolution", "triton.convolution")


@pytest.mark.parametrize(("side", "channels", "batch"), [(7, 256, 128), (28, 128, 128), (28, 64, 1)])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_half_precision_weights_stay_on_tensor_cores(precision, side, channels, batch):
    """A model's first layer has them, and a float32 input."""
    content = one_convolution("float32", (side, side), (channels, 3, 3, channels))
    (step,) = load_on_cpu(content, selectors_for(replace(HOPPER, rules=NVIDIA)), precision=precision).steps(batch)
    assert (step.kernel == "convolution_winograd") == (precision == "float32")


@pytest.mark.gpu
@LAYOUTS
@pytest.mark.parametrize(("side", "channels"), [(14, 200), (7, 512), (4, 512)])
def test_small_images_keep_float32s_accuracy(side, channels, layout):
    x, weight, bias = operands((97, channels, side, side), (channels, channels, 3, 3))
    with tgo.ops.recorded_kernels() as ran:
        results = tgo.ops.conv2d(layout(x), weight, bias, padding=1), tgo.nn.Conv2d(weight, bias, padding=1)(layout(x))
    assert ran == [WINOGRAD] * 2
    want = functional.conv2d(x.double(), weight.double(), bias.double(), padding=1).cpu()
    for got in results:
        assert_close(got, want, noise=2e-5)


@pytest.mark.gpu
def test_a_float_file_takes_it_too():
    content = one_convolution("float32", (7, 7), (256, 3, 3, 256))
    assert set(check_against_litert(content, "auto", samples=128, tolerance=1e-4)) == {WINOGRAD}
