"""The records that CompiledModel takes. Of all their fields, only `CpuOptions.kernel_mode` changes a result."""

import enum
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Self


class HardwareAccelerator(enum.IntFlag):
    CPU = 1
    GPU = 2
    NPU = 4


class CpuKernelMode(enum.IntEnum):
    DELEGATE = 0
    XNNPACK = 0
    REFERENCE = 1
    BUILTIN = 2


@dataclass
class CpuOptions:
    num_threads: int = 0
    kernel_mode: CpuKernelMode | None = None
    enable_ynnpack: bool = False
    xnnpack_flags: int | None = None
    xnnpack_weight_cache_path: str = ""


@dataclass
class GpuOptions:
    enforce_f32: bool = False
    constant_tensor_sharing: bool = False
    infinite_float_capping: bool = False
    benchmark_mode: bool = False
    allow_src_quantized_fc_conv_ops: bool = False
    hint_waiting_for_completion: bool = False


class QualcommOptions(SimpleNamespace):
    """It takes any keywords, since nothing reads them."""


class IntelOpenVinoOptions(SimpleNamespace):
    """It takes any keywords, since nothing reads them."""


class Options:
    def __init__(
        self,
        hardware_accelerators: HardwareAccelerator = HardwareAccelerator.CPU,
        cpu_options: CpuOptions | None = None,
        gpu_options: GpuOptions | None = None,
        qualcomm_options: QualcommOptions | None = None,
        intel_openvino_options: IntelOpenVinoOptions | None = None,
    ) -> None:
        self.hardware_accelerators = hardware_accelerators
        self.cpu_options = cpu_options or CpuOptions()
        self.gpu_options = gpu_options or GpuOptions()
        self.qualcomm_options = qualcomm_options or QualcommOptions()
        self.intel_openvino_options = intel_openvino_options or IntelOpenVinoOptions()

    @classmethod
    def create(cls) -> Self:
        return cls()


@dataclass(frozen=True)
class EnvironmentOptions:
    runtime_path: str | None = None
    compiler_plugin_path: str = ""
    dispatch_library_path: str = ""
    compiler_cache_dir: str = ""


@dataclass(frozen=True, eq=False)
class Environment:
    """LiteRT's holds its plugins. This one holds nothing to release."""

    options: EnvironmentOptions

    @classmethod
    def create(cls, options: EnvironmentOptions | str | None = None, **paths: str) -> Self:
        if not isinstance(options, EnvironmentOptions):
            options = EnvironmentOptions(options)
        return cls(replace(options, **paths))

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
