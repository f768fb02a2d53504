"""A pass becomes macros in front of its source, and NVRTC turns that into a cubin."""

from pathlib import Path

from ...errors import BackendError
from ..kernel_cache import cached
from ..nvidia.kernel import Binary, NvidiaFunction
from ..packing import LAYOUT

_FOLDER = Path(__file__).parent
_OPTIONS = "--std=c++17", "--device-as-default-execution-space"


class CudaFunction(NvidiaFunction):
    def source(self, intrinsics: Path = _FOLDER / "intrinsics.cuh") -> str:
        """Only numbers come from the model."""
        constants, name = LAYOUT | self.description.constants | {"threads": self.threads}, self.description.source
        headers = "bytes.cuh", "epilogue.cuh", *(["products.cuh"] if "piece" in constants else [])
        files = intrinsics, *(_FOLDER / file for file in (*headers, f"{name}.cu"))
        return "".join([*map(_definition, constants, constants.values()), *(f.read_text("utf-8") for f in files)])

    @property
    def threads(self) -> int:
        return 32 * self.description.warps

    def build(self) -> Binary:
        source, options = self.source(), (*_OPTIONS, f"--gpu-architecture=sm_{self.target.architecture}")
        cubin = cached(f"{options}\n{source}", lambda: _compile(source, options))
        return Binary(cubin, self.description.source, self.threads, self.description.constants.get("shared_bytes", 0))


def _definition(name: str, value: int | dict[str, int]) -> str:
    """A number is a macro, and a group of them a struct."""
    if not isinstance(value, dict):
        return f"#define {name.upper()} {int(value)}\n"
    return f"struct {name} {{ static constexpr int {', '.join(f'{key} = {int(n)}' for key, n in value.items())}; }};\n"


def _compile(source: str, options: tuple[str, ...]) -> bytes:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise BackendError(f"NVRTC failed; a CuPy for a newer CUDA or backend='triton' may help:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)
