"""OpenCL 1.2 kernels, chosen and tuned by the vendors' rules."""

from tflite_gpu_ops.backends.kernel import Kernel
from tflite_gpu_ops.backends.spec import fits_32_bits
from tflite_gpu_ops.backends.vendor_rules import VendorRules
from tflite_gpu_ops.ir.operations import Problem

from .device import Device
from .heuristics import recipe_for
from .spec import ClTarget


def select(device: Device, rules: VendorRules, problem: Problem, batch: int) -> Kernel | None:
    from .kernel import OpenClKernel  # which imports pyopencl

    spec = fits_32_bits(problem) and recipe_for(problem, batch, ClTarget(device.capacity, rules))
    return OpenClKernel(device, spec) if spec else None
