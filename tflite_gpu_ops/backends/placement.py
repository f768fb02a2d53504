"""From the user's `backend` and `device` to a device and the back ends that get a say there, best first."""

import functools
import os
import warnings
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from ..errors import BackendError
from ..ir.operations import Problem
from ..selectors import GpuInfo, Hints
from . import cuda, opencl_fallback, triton_kernels
from .kernel import Kernel, Selector
from .opencl_fallback.device import Device, default_is_gpu, label_of, open_device
from .reference import ReferenceKernel
from .spec import Target
from .vendor_rules import VendorRules

BACKENDS = "auto", "reference", "triton", "cuda", "opencl"
_SELECTS = {"cuda": cuda.select, "triton": triton_kernels.select}
_OLDEST_NVIDIA = 80


@dataclass(frozen=True)
class Placement:
    device: torch.device
    selectors: dict[str, Selector]
    rules: VendorRules = VendorRules()
    advice: str = ""  # what to install for faster 8-bit models
    opencl: Device | None = None

    @property
    def where(self) -> str:
        return f"{self.opencl.name} (OpenCL {self.opencl.label})" if self.opencl else str(self.device)

    def wait(self) -> None:
        """Until the device is idle."""
        if self.opencl:
            self.opencl.queue.finish()
        elif self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def supports(self, problem: Problem) -> bool:
        """Whether there is a kernel, which never depends on the batch."""
        return any(selector(problem, 1) for selector in self.selectors.values())

    def select(self, problem: Problem, batch: int) -> Kernel:
        for selector in self.selectors.values():
            if kernel := selector(problem, batch):
                return kernel
        if not self.selectors:
            return ReferenceKernel(problem, "plain torch")
        return ReferenceKernel(problem, f"no {' or '.join(self.selectors)} kernel fits, so plain torch runs it")


def place(
    backend: str,
    device: torch.device | None,
    gpu_info: GpuInfo | None = None,
    hints: Hints | None = None,
    opencl_device: str | None = None,
    has_wide_indices: bool = False,
) -> Placement:
    if backend == "opencl" or (backend == "auto" and device is None and _only_opencl_has_a_gpu()):
        return _on_opencl(device, gpu_info, hints, opencl_device, has_wide_indices)
    device = _checked(device or default_device(backend))
    target = Target("interpreter") if _interprets(backend) else target_of(device)
    names = _automatic(target) if backend == "auto" else _named(backend, target, device)
    rules = VendorRules(gpu_info or GpuInfo.from_torch(device), hints or Hints(), are_binding=gpu_info is not None)
    if target is None:
        return Placement(device, {}, rules)
    target = replace(target, rules=rules, has_wide_indices=has_wide_indices)
    lacks_cupy = backend == "auto" and target.vendor == "nvidia" and "cuda" not in names
    advice = f"8-bit models run faster on this GPU with CuPy: {_install_cupy()}" if lacks_cupy else ""
    return Placement(device, {name: functools.partial(_SELECTS[name], target) for name in names}, rules, advice)


def checked_choice(
    backend: str, gpu_info: GpuInfo | None, hints: Hints | None, opencl_device: object
) -> tuple[str, str | None]:
    """The back end, and the label of any OpenCL device. Naming one asks for OpenCL."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; this version has {', '.join(map(repr, BACKENDS))}")
    for name, value, kind in ("gpu_info", gpu_info, GpuInfo), ("hints", hints, Hints):
        if not isinstance(value, kind | None):
            raise TypeError(f"{name} must be a tflite_gpu_ops.selectors.{kind.__name__}, got {type(value).__name__}")
    if opencl_device is None:
        return backend, None
    if backend not in ("auto", "opencl"):
        raise ValueError(f"opencl_device is for backend='opencl', not {backend!r}")
    return "opencl", label_of(opencl_device)


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        raise BackendError(f"there is no device {device!r}; use 'cpu', 'cuda' or 'cuda:N'") from None


def default_device(backend: str) -> torch.device:
    if backend in ("reference", "opencl") or _interprets(backend) or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _only_opencl_has_a_gpu() -> bool:
    return not torch.cuda.is_available() and default_is_gpu()


def _on_opencl(
    device: torch.device | None, gpu_info: GpuInfo | None, hints: Hints | None, label: str | None, is_large: bool
) -> Placement:
    if device is not None and device.type != "cpu":
        raise BackendError(f"backend='opencl' keeps its torch tensors on the CPU, but the device is '{device}'")
    opencl = open_device(label)
    rules = VendorRules(gpu_info or opencl.gpu, hints or Hints(), are_binding=True)
    select = functools.partial(opencl_fallback.select, opencl, rules)
    # The kernels index in 32 bits.
    return Placement(torch.device("cpu"), {"opencl": (lambda *_: None) if is_large else select}, rules, opencl=opencl)


def _interprets(backend: str) -> bool:
    return backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def _checked(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise BackendError(f"the device '{device}' is not supported; use 'cpu' or 'cuda'")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (device.index or 0) >= count:
        raise BackendError(f"the device '{device}' is not available: {_gpu_count(count)}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _gpu_count(count: int) -> str:
    return f"torch sees {count} GPUs" if count else "torch sees no GPU; it needs a driver and a CUDA or ROCm build"


def target_of(device: torch.device) -> Target | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("amd", gpu.gcnArchName.split(":")[0], gpu.multi_processor_count)
    architecture = 10 * gpu.major + gpu.minor
    return Target("nvidia", str(architecture), gpu.multi_processor_count) if architecture >= _OLDEST_NVIDIA else None


def _automatic(target: Target | None) -> list[str]:
    if target is None:
        return []
    names = ["triton"] if find_spec("triton") else []
    return ["cuda", *names] if target.vendor == "nvidia" and find_spec("cupy") else names


def _named(backend: str, target: Target | None, device: torch.device) -> list[str]:
    if backend == "reference":
        return []
    gpus = "an NVIDIA GPU (Ampere or later)" + (" or an AMD one" if backend == "triton" else "")
    package, install = ("triton", "pip install triton") if backend == "triton" else ("cupy", _install_cupy())
    if target is None or (backend == "cuda" and target.vendor != "nvidia"):
        found = f"the device is '{device}'" if torch.cuda.is_available() else _gpu_count(0)
        also = "" if find_spec(package) else f". It also needs: {install}"
        raise BackendError(f"backend={backend!r} needs {gpus}, but {found}{also}")
    if not find_spec(package):
        raise BackendError(f"backend={backend!r} needs {package}: {install}")
    return ["triton"] if backend == "triton" else _automatic(target)


def _install_cupy() -> str:
    return f"pip install cupy-cuda{(torch.version.cuda or '13').split('.')[0]}x"


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
