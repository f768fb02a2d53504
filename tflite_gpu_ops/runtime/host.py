"""Which profile LiteRT's kernels have on this machine."""

import platform
import re
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")
# By implementer and part: Cortex-A53 and A55, Qualcomm's versions of them, and its first Kryo.
_SMALL_CORES = {(0x41, 0xD03), (0x41, 0xD05), *((0x51, part) for part in (0x201, 0x205, 0x211, 0x801, 0x803, 0x805))}


def host_profile(resolver: str) -> str | None:
    """`resolver` names a member of OpResolverType. The builtin kernels of x86-64 have no profile."""
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    if resolver == "BUILTIN_REF":
        return "reference"
    if resolver == "BUILTIN_WITHOUT_DEFAULT_DELEGATES":
        return "builtin-arm" if is_arm else None
    if not is_arm:
        return "xnnpack"
    cores = _arm_cores()
    return "xnnpack-a53" if cores and cores <= _SMALL_CORES else "xnnpack-arm"


def _arm_cores() -> set[tuple[int, int]]:
    """Only Linux lists them."""
    text = _CPU_INFO.read_text(encoding="utf-8", errors="replace") if _CPU_INFO.exists() else ""
    pairs = re.findall(r"^CPU implementer\s*: (0x\w+).*?^CPU part\s*: (0x\w+)", text, re.M | re.S)
    return {(int(implementer, 16), int(part, 16)) for implementer, part in pairs}
