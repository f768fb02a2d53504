"""A `ClLaunchSpec` becomes macros in front of its sources, and the driver builds that once for each device."""

import functools
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyopencl as cl

from tflite_gpu_ops.backends.kernel_cache import cached
from tflite_gpu_ops.backends.packing import LAYOUT
from tflite_gpu_ops.backends.printer import Generated
from tflite_gpu_ops.errors import BackendError
from tflite_gpu_ops.selectors import WeightStorage

from .byte_dot import working_byte_dot
from .device import ByteDot, Device
from .spec import ClLaunchSpec, threads

_SOURCES = Path(__file__).with_name("kernels")
_OPTIONS = ["-cl-std=CL1.2", "-w"]
_CONSTANTS = LAYOUT | {f"storage_{storage}": number for number, storage in enumerate(WeightStorage)}
_CONSTANTS |= {f"byte_dot_{form.name}": form.value for form in ByteDot}
_programs: dict[tuple[Device, str], cl.Program] = {}
_building = threading.RLock()  # some drivers crash when two threads build


def source_of(description: ClLaunchSpec) -> str:
    """Nothing from a model is in it but types and tiles."""
    macros = sorted((_CONSTANTS | description.macros).items())
    defines = "".join(f"#define {name.upper()} {_literal(value)}\n" for name, value in macros)
    return defines + "".join(x if isinstance(x, Generated) else _read(x) for x in ("common", *description.sources))


def program_of(device: Device, description: ClLaunchSpec) -> cl.Program:
    with _building:
        macros = {"emulates_rounding": not device.capacity.has_ieee_floats} | description.macros
        if "byte_dot" in description.sources and "byte_dot" not in macros:
            macros["byte_dot"] = byte_dot_of(device, device.capacity.byte_dots)
        key = device, source_of(replace(description, macros=macros))
        try:
            if key not in _programs:
                _build(*key)
        except (BackendError, cl.Error) as error:
            last = description.sources[-1]
            name = "a generated kernel" if isinstance(last, Generated) else f"{last}.cl"
            raise BackendError(f"{device.name} could not build {name}: {error}") from error
    return _programs[key]


@functools.cache
def byte_dot_of(device: Device, listed: tuple[ByteDot, ...]) -> ByteDot:
    def build_trial(form: ByteDot, is_signed: bool) -> cl.Program:
        macros = {"byte_dot": form, "x_is_signed": is_signed}
        return program_of(device, ClLaunchSpec(("byte_dot", "byte_dot_trial"), macros, (), threads(1)))

    return working_byte_dot(device, listed, build_trial)


def _build(device: Device, source: str) -> None:
    def from_source() -> bytes:
        _programs[device, source] = _built(device, source)
        return _programs[device, source].binaries[0]

    handle = device.handle
    driver = handle.platform.version, handle.name, handle.version, handle.driver_version
    binary = cached(f"{driver}\n{_OPTIONS}\n{source}", from_source)
    if (device, source) not in _programs:
        _programs[device, source] = _built(device, [handle], [binary])


def _built(device: Device, *code: Any) -> cl.Program:
    """pyopencl's `build` warns where a driver logs a success, and a filter against that would bind every thread."""
    program = cl._cl._Program(device.context, *code)
    try:
        program._build(options=" ".join(_OPTIONS).encode(), devices=None)
    except cl.Error as error:
        raise BackendError(f"{error}\n{program.get_build_info(device.handle, cl.program_build_info.LOG)}") from error
    return cl.Program(program)


def _literal(value: Any) -> str:
    if isinstance(value, WeightStorage):
        return f"STORAGE_{value.upper()}"
    if isinstance(value, list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return f"{value.hex()}f" if isinstance(value, float) else value if isinstance(value, str) else str(int(value))


@functools.cache
def _read(name: str) -> str:
    return (_SOURCES / f"{name}.cl").read_text(encoding="utf-8")
