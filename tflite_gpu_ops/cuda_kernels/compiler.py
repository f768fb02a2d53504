"""A pass becomes macros in front of its source, and NVRTC turns that into a cubin."""

from pathlib import Path

from ..arithmetic.packing import LAYOUT
from ..errors import BackendError
from ..kernel_cache import cached
from ..nvidia.kernel import Binary, NvidiaFunction

_FOLDER = Path(__file__).parent
_OPTIONS = "--std=c++17", "--device-as-default-execution-space"


class CudaFunction(NvidiaFunction):
    def source(self, intrinsics: Path = _FOLDER / "intrinsics.cuh") -> str:
        """Only numbers come from the model."""
        macros = LAYOUT | self.description.constants
        signs = {
            "x_signed": self.problem.inputs[0].dtype,
            "y_signed": self.problem.output.dtype,
        }
        numbers = macros | {name: dtype.kind == "i" for name, dtype in signs.items()} | {"threads": self.threads}
        defines = "".join(f"#define {name.upper()} {int(value)}\n" for name, value in numbers.items())
        files = intrinsics, _FOLDER / "bytes.cuh", _FOLDER / "epilogue.cuh", _FOLDER / f"{self.description.source}.cu"
        return defines + "".join(file.read_text(encoding="utf-8") for file in files)

    @property
    def threads(self) -> int:
        return 32 * self.description.warps

    def build(self) -> Binary:
        source, options = self.source(), (*_OPTIONS, f"--gpu-architecture=sm_{self.target.architecture}")
        cubin = cached(f"{options}\n{source}", lambda: _compile(source, options))
        return Binary(cubin, self.description.source, self.threads)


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
