"""OpenCL 1.2 kernels, chosen and tuned by the vendors' rules."""

from tflite_gpu_ops.backend import Kernel
from tflite_gpu_ops.operations import Problem
from tflite_gpu_ops.recipe import fits_32_bits
from tflite_gpu_ops.vendor_rules import VendorRules

from .device import Device
from .passes import Target
from .recipes import recipe_for


def select(device: Device, rules: VendorRules, problem: Problem, batch: int) -> Kernel | None:
    from .kernel import OpenClKernel  # which imports pyopencl

    recipe = fits_32_bits(problem) and recipe_for(problem, batch, Target(device.capacity, rules))
    return OpenClKernel(device, recipe) if recipe else None
