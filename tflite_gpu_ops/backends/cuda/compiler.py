"""A `LaunchSpec` becomes macros in front of its source, and NVRTC turns that into a cubin."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ..kernel_cache import cached
from ..nvidia.kernel import Binary, NvidiaFunction
from ..packing import LAYOUT
from ..spec import Target

_FOLDER = Path(__file__).parent
_OPTIONS = "--std=c++17", "--device-as-default-execution-space"


class CudaFunction(NvidiaFunction):
    def source(self, intrinsics: Path = _FOLDER / "intrinsics.cuh") -> str:
        """Only numbers come from the model."""
        constants, name = LAYOUT | self.description.constants | {"threads": self.threads}, self.description.source
        files = [intrinsics, _FOLDER / "bytes.cuh", _FOLDER / "epilogue.cuh"]
        if self._needs_hopper:
            files += [intrinsics.with_stem(f"{intrinsics.stem}_hopper"), _FOLDER / "patch.cuh"]
        elif "piece" in constants:
            files.append(_FOLDER / "products.cuh")
        files.append(_FOLDER / f"{name}.cu")
        return "".join([*map(definition, constants, constants.values()), *(f.read_text("utf-8") for f in files)])

    @property
    def threads(self) -> int:
        return 32 * self.description.warps

    @property
    def _needs_hopper(self) -> bool:
        return self.description.source == "wgmma"

    def build(self) -> Binary:
        cubin = cubin_of(self.source(), replace(self.target, architecture="90a") if self._needs_hopper else self.target)
        return Binary(cubin, self.description.source, self.threads, self.description.constants.get("shared_bytes", 0))


def definition(name: str, value: int | str | tuple[int, ...] | dict[str, int]) -> str:
    """A number, a text or an array's values are a macro, and named numbers a struct."""
    if isinstance(value, str):
        return f"#define {name} {value}\n"
    if isinstance(value, tuple):
        return f"#define {name.upper()} {{{', '.join(str(int(n)) for n in value)}}}\n"
    if not isinstance(value, dict):
        return f"#define {name.upper()} {int(value)}\n"
    return f"struct {name} {{ static constexpr int {', '.join(f'{key} = {int(n)}' for key, n in value.items())}; }};\n"


def cubin_of(source: str, target: Target) -> bytes:
    options = *_OPTIONS, f"--gpu-architecture=sm_{target.architecture}"
    return cached(f"NVRTC {nvrtc_version()} {options}\n{source}", lambda: _compile(source, options))


@functools.cache
def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*_checked(*nvrtc.nvrtcVersion()))


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    from cuda.bindings import nvrtc

    (program,) = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytearray(*_checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendError(f"NVRTC {nvrtc_version()} failed: {log[:-1].decode(errors='replace').strip()}")
        cubin = bytearray(*_checked(*nvrtc.nvrtcGetCUBINSize(program)))
        _checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, *results: Any) -> tuple:
    if status:
        raise BackendError(f"NVRTC failed: {status.name}")
    return results
