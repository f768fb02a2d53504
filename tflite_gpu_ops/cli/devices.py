"""The `devices` command."""

import argparse
from collections.abc import Iterator
from importlib.util import find_spec

import torch

from ..backends.opencl_fallback import device as opencl
from ..backends.placement import gpu_backends, place
from ..backends.trials import opencl_obstacle
from ..errors import BackendError
from ..selectors import GpuInfo


def main(options: argparse.Namespace) -> None:
    for title, lines in ("CUDA and ROCm (--device)", _torch_gpus()), ("OpenCL (--opencl-device)", _opencl_devices()):
        print(title, *lines, sep="\n  ")
    best = place("auto", None)
    print(f"By default, models run on {best.where} with the {next(iter(best.selectors), 'reference')} back end.")
    if best.advice:
        print(best.advice)


def _torch_gpus() -> Iterator[str]:
    if not torch.cuda.is_available():
        has_build = torch.version.cuda or torch.version.hip
        yield f"none: {'torch finds no GPU or driver' if has_build else 'this build of torch has no CUDA or ROCm'}"
        return
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        gpu = GpuInfo.from_torch(device)
        yield f"{device}  {gpu.name}, vendor {gpu.vendor}"
        for backend in gpu_backends():
            try:
                place(backend, device)
                yield f"  {backend}: ready"
            except BackendError as error:
                yield f"  {error}"


def _opencl_devices() -> Iterator[str]:
    if not find_spec("pyopencl"):
        yield f"none: {opencl.INSTALL_PYOPENCL}"
    elif not opencl.installed_devices():
        yield f"none: {opencl.INSTALL_DRIVER}"
    for label, handle in opencl.installed_devices().items():
        kind = f"vendor {GpuInfo.from_opencl(handle).vendor}" + ("" if opencl.is_gpu(handle) else " (not a GPU)")
        yield f"{label}  {handle.name.strip()}, {kind}, from {handle.platform.name}"
        yield f"  opencl: {opencl.shortcoming(handle) or opencl_obstacle(label) or 'ready'}"
