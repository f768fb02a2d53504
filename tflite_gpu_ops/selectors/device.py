"""Describes a GPU, and recognises its vendor and generation from its name."""

import re
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, Self


class Vendor(StrEnum):
    ADRENO = "adreno"
    MALI = "mali"
    POWERVR = "powervr"
    AMD = "amd"
    INTEL = "intel"
    NVIDIA = "nvidia"
    APPLE = "apple"
    UNKNOWN = "unknown"


class MaliFamily(IntEnum):
    MIDGARD = 0
    BIFROST_1 = 1
    BIFROST_2 = 2
    BIFROST_3 = 3
    VALHALL = 4


_KEYWORDS = {  # the first that is found decides
    "adreno": Vendor.ADRENO,
    "advanced micro devices": Vendor.AMD,
    "amd": Vendor.AMD,
    "apple": Vendor.APPLE,
    "intel": Vendor.INTEL,
    "mali": Vendor.MALI,
    "nvidia": Vendor.NVIDIA,
    "power": Vendor.POWERVR,
    "qualcomm": Vendor.ADRENO,
    "radeon": Vendor.AMD,
    "xclipse": Vendor.AMD,
}
_BIFROST = {
    **dict.fromkeys((31, 51, 71), MaliFamily.BIFROST_1),
    **dict.fromkeys((52, 72), MaliFamily.BIFROST_2),
    76: MaliFamily.BIFROST_3,
}
# Metal does not report compute units. A chip that is newer than these counts as the newest of its line.
_APPLE_UNITS = {
    ("a", ""): {14: 4, 15: 5},
    ("a", "pro"): {17: 6},
    ("m", ""): {1: 8, 2: 10},
    ("m", "pro"): {1: 16, 2: 19, 3: 18},
    ("m", "max"): {1: 32, 2: 38, 3: 40},
    ("m", "ultra"): {1: 64, 2: 76},
}
_APIS = "opencl", "metal", "opengl", "cuda", "hip"
_OPENCL_GPU, _OPENCL_DEDICATED_LOCAL_MEMORY = 4, 1


@dataclass(frozen=True, kw_only=True)
class Hints:
    """Upstream's switches. Special kernels are those that fuse several operators, as FC+FC+add does."""

    no_winograd: bool = False
    no_special_kernels: bool = False


@dataclass(frozen=True, init=False)
class GpuInfo:
    """With no `vendor`, the name decides. `driver` is OpenCL's platform version."""

    vendor: Vendor
    name: str
    api: str
    driver: str
    compute_units: int
    metal_version: str
    max_work_group_size: int  # in x
    subgroup_sizes: tuple[int, ...]  # those that a kernel may demand
    preferred_work_group_multiple: int | None  # OpenCL 3 reports it
    dedicated_local_memory: bool

    def __init__(
        self,
        vendor: str | None = None,
        name: str = "",
        api: str = "opencl",
        driver: str = "",
        compute_units: int | None = None,
        metal_version: str = "0",
        max_work_group_size: int = 1024,
        subgroup_sizes: tuple[int, ...] = (),
        preferred_work_group_multiple: int | None = None,
        dedicated_local_memory: bool = True,
    ) -> None:
        vendor = recognise_vendor(name) if vendor is None else vendor.lower()
        for label, value, known in ("vendor", vendor, tuple(Vendor)), ("api", api.lower(), _APIS):
            if value not in known:
                raise ValueError(f"{label} is {value!r}; it must be one of {', '.join(known)}")
        if max_work_group_size < 1 or (compute_units is not None and compute_units < 1):
            raise ValueError("compute_units and max_work_group_size must be at least 1")
        vars(self).update(
            vendor=Vendor(vendor),
            name=name,
            api=api.lower(),
            driver=driver,
            compute_units=compute_units or (_apple_units(name) if vendor == Vendor.APPLE else 1),
            metal_version=str(metal_version),
            max_work_group_size=max_work_group_size,
            subgroup_sizes=tuple(subgroup_sizes),
            preferred_work_group_multiple=preferred_work_group_multiple,
            dedicated_local_memory=dedicated_local_memory,
        )

    @classmethod
    def from_torch(cls, device: Any = "cuda") -> Self:
        import torch

        if torch.device(device).type != "cuda":
            return cls(Vendor.UNKNOWN, str(device))
        gpu = torch.cuda.get_device_properties(device)
        vendor, api = (Vendor.AMD, "hip") if torch.version.hip else (Vendor.NVIDIA, "cuda")
        return cls(vendor, gpu.name, api, compute_units=gpu.multi_processor_count)

    @classmethod
    def from_opencl(cls, device: Any) -> Self:
        """From a pyopencl device. Many Adreno drivers give the model only in the language's version."""
        description = f"{device.name} {device.vendor} {device.opencl_c_version}"
        vendor = recognise_vendor(description) if device.type & _OPENCL_GPU else Vendor.UNKNOWN
        fixes_subgroups = "cl_intel_required_subgroup_size" in device.extensions
        is_opencl_3 = device.version.startswith("OpenCL 3")
        return cls(
            vendor,
            description if vendor == Vendor.ADRENO else device.name.strip(),
            driver=device.platform.version,
            compute_units=device.max_compute_units,
            max_work_group_size=min(device.max_work_item_sizes[0], device.max_work_group_size),
            subgroup_sizes=(8, 16, 32) if fixes_subgroups else (),
            preferred_work_group_multiple=device.preferred_work_group_size_multiple if is_opencl_3 else None,
            dedicated_local_memory=device.local_mem_type == _OPENCL_DEDICATED_LOCAL_MEMORY,
        )

    @property
    def adreno_generation(self) -> int | None:
        model = re.search(r"adreno\D*(\d)\d\d", self.name.lower()) or re.fullmatch(r"(\d)\d\d", self.name)
        return int(model[1]) if model and self.vendor == Vendor.ADRENO else None

    @property
    def mali_family(self) -> MaliFamily:
        model = re.search(r"(?:\b|mali)([tg])(\d+)", self.name.lower())
        if model and model[1] == "t":
            return MaliFamily.MIDGARD
        return _BIFROST.get(int(model[2]) if model else 0, MaliFamily.VALHALL)

    @property
    def apple_generation(self) -> int:
        """The number of an A chip. Every M chip has what an A15 has, and a name with no chip counts as the oldest."""
        line, number, _ = _apple_chip(self.name)
        return max(number + 13, 15) if line == "m" else number


def recognise_vendor(description: str) -> Vendor:
    return next((vendor for word, vendor in _KEYWORDS.items() if word in description.lower()), Vendor.UNKNOWN)


def _apple_chip(name: str) -> tuple[str, int, str]:
    chip = re.search(r"\b([am])(\d+)[xz]?\s*(pro|max|ultra)?", name.lower())
    return (chip[1], int(chip[2]), chip[3] or "") if chip else ("a", 7, "")


def _apple_units(name: str) -> int:
    line, number, tier = _apple_chip(name)
    listed = _APPLE_UNITS.get((line, tier), {})
    return next((units for since, units in reversed(listed.items()) if number >= since), 4)
