"""Runs an operator on a back end, and compares it with torch in float64."""

import copy
import re

import torch
from torch.utils._pytree import tree_map_only

import tflite_gpu_ops as tgo

from .backends import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
FLOATS = torch.float32, torch.float16, torch.bfloat16
ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu6": torch.nn.functional.relu6,
    "relu_n1_to_1": torch.nn.functional.hardtanh,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
SPECIAL_VALUES = torch.nan, torch.inf, -torch.inf
_OPENCL_KERNELS = {
    **dict.fromkeys(("fc_fc_add_vector", "fc_fc_add_matrix"), "fc_fc_add"),
    **{f"softmax_{x}": "softmax_(cooperative|per_pixel)" for x in ("cooperative", "short_rows", "split", "strided")},
}


class Runner:
    def __init__(self, backend, gpu_info=None):
        self.backend, self.choice = backend, {"gpu_info": gpu_info}

    def __call__(self, kernel, function, *arguments, choice=None, on_opencl=None, **options):
        """Asserts that `kernel` ran, or nothing if it is None, and that no input changed.

        `kernel` is Triton's name. OpenCL's is the same, unless the table above or `on_opencl` gives a pattern.
        """
        if self.backend == "opencl" and HAS_GPU:
            function = copy.deepcopy(function).cpu() if isinstance(function, torch.nn.Module) else function
            arguments, options = tree_map_only(torch.Tensor, _on_cpu, (arguments, options))
        before = tree_map_only(torch.Tensor, torch.clone, arguments)
        with tgo.use_backend(self.backend, **(choice or self.choice)), tgo.ops.recorded_kernels() as ran:
            result = function(*arguments, **options)
        if kernel is None or self.backend == "triton":
            assert ran == ([f"triton.{kernel}"] if kernel else [])
        elif self.backend == "opencl":
            assert re.fullmatch(f"opencl.({on_opencl or _OPENCL_KERNELS.get(kernel, kernel)})", " ".join(ran)), ran
        else:
            assert [name.partition(".")[0] for name in ran] == ["reference"]
        for x, y in zip(tensors_in(arguments), tensors_in(before), strict=True):
            assert torch.equal(bits(x), bits(y))
        return result.to(DEVICE)


def _on_cpu(x):
    """With the same strides and offset."""
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().cpu(), x.storage_offset(), x.shape, x.stride())


def tensors_in(arguments):
    return [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]


def bits(x):
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x).view(-1).view(torch.uint8)


def random(*shape, dtype=torch.float32, scale=1.0):
    if dtype.is_floating_point or dtype.is_complex:
        return (torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else None) * scale).to(DEVICE, dtype)
    if dtype == torch.bool:
        return (torch.rand(shape) < 0.5).to(DEVICE)
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, min(limits.max + 1, 2**62), shape).to(DEVICE, dtype)


def scattered(x):
    """The same values in a view with gaps that starts off a 16-byte boundary."""
    room = torch.zeros((*(size + 1 for size in x.shape), 2), dtype=x.dtype, device=x.device)
    return room[(*(slice(1, None),) * x.dim(), 1)].copy_(x)


def misaligned(x):
    return torch.zeros(x.numel() + 1, dtype=x.dtype, device=x.device)[1:].view(x.shape).copy_(x)


def exactly(function, *arguments, **options):
    """`function` in float64 on the CPU."""
    return function(*tree_map_only(torch.Tensor, lambda x: x.cpu().double(), arguments), **options)


def assert_close(got, want, dtype=torch.float32, noise=3e-6):
    """Within one step of `dtype`, plus float32's noise on the largest value. NaN and infinities must match."""
    assert (got.dtype, got.shape) == (dtype, want.shape)
    largest = want.nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    atol = noise * largest + torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    torch.testing.assert_close(got.cpu().double(), want, rtol=torch.finfo(dtype).eps, atol=atol, equal_nan=True)
