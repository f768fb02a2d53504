"""What all kernels use."""

import hashlib
from typing import Any

import triton
import triton.language as tl


class Constants:
    """A kernel's compile-time values as one argument. Triton keys it by its repr; attributes are constexprs."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._text = hashlib.sha256(repr(sorted(values.items())).encode()).hexdigest()
        vars(self).update({name: _constant(value) for name, value in values.items()})

    def replace(self, name: str, value: Any) -> None:
        """For what is made from a value that the key already holds."""
        setattr(self, name, tl.constexpr(value))

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)


def _constant(value: Any) -> Any:
    return tl.tuple([_constant(item) for item in value]) if isinstance(value, tuple) else tl.constexpr(value)


@triton.jit
def wait_for_input(C: tl.constexpr) -> None:
    """On Hopper a kernel starts early and fetches its constants. It must call this before it touches an activation."""
    if C.overlaps_launches:
        code: tl.constexpr = "griddepcontrol.launch_dependents; griddepcontrol.wait; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,~{memory}", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def as_index(value: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.cast(value, tl.int64 if C.has_wide_indices else tl.int32)


@triton.jit
def program(C: tl.constexpr) -> tl.tensor:
    return as_index(tl.program_id(0), C)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32 if x.dtype.is_floating() else tl.int32)


@triton.jit
def slotted(offset: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Where an offset into the result lies in y, which may hold other results beside it."""
    if C.slot_run != C.slot_pitch:
        offset = offset // C.slot_run * C.slot_pitch + offset % C.slot_run + C.slot_start
    return offset
