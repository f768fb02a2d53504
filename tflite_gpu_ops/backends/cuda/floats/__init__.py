"""The kernel for the operators' float convolutions on Hopper, which takes their tensors in any of torch's layouts."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ....ir.dtypes import is_floating
from ....ir.expr import Expr
from ....ir.operations import OHWI, OIHW, DynamicConvolution, Layouts, NchwConvolution, Problem
from ....ir.regions import loads_in
from ....selectors import ConvolutionKernel
from ... import winograd
from ...compiled import CompiledKernel
from ...nvidia.kernel import Binary
from ...spec import Call, Input, KernelSpec, LaunchSpec, Target, fits_32_bits, slot_constants
from ..compiler import CudaFunction, cubin_of, definition
from ..patch import patch_of
from ..tail import float_bits, tail_body
from . import costs
from .layout import Layer, Layout, Run

_FOLDER = Path(__file__).parent
_INTRINSICS = _FOLDER.parent / "intrinsics.cuh", _FOLDER.parent / "intrinsics_hopper.cuh", _FOLDER / "intrinsics.cuh"
_FROM_LAYOUT = "cells read_cells slices chunks steps round patch_pitch filter_pitch filter_piece buffers resident"
_MOST_TAPS = 121
_LEAST_OUTPUTS = 8  # of each of several groups, which take a tile of 64 each
_MOST_POSITIONS = 4  # for each pixel of the result, so that they too count in 32 bits


def select(target: Target, problem: Problem, batch: int) -> CompiledKernel | None:
    op, layouts = problem.operation, Layouts()
    if isinstance(op, NchwConvolution):
        layouts = op.layouts
        op = op.convolution
    if not (isinstance(op, DynamicConvolution) and _may_choose(op, target) and _has_served_operands(op, problem)):
        return None
    layer = _served_layer(op, problem.output.dtype.itemsize, layouts)
    layout = layer and costs.best_layout(layer, batch, target)
    if not layout:
        return None
    tiling = layout.tiling
    why = f"a matrix product on wgmma, in tiles of {tiling.tile} pixels by {64 * tiling.rows} filters"
    suits_winograd = not op.algorithm and winograd.suits_deep_layer(op, problem, batch, target)
    gives_way = suits_winograd or not costs.pays(layout, batch, target)
    spec = KernelSpec("float_convolution", why, [_launch(op, problem, layout)], gives_way)
    return CompiledKernel("cuda", problem, spec, target, FloatFunction)


class FloatFunction(CudaFunction):
    def source(self, *intrinsics: Path) -> str:
        """Only numbers come from the caller."""
        common, hopper, own = intrinsics or _INTRINSICS
        constants = self.description.constants | {"threads": self.threads}
        headers = (_FOLDER.parent / f"{name}.cuh" for name in ("primitives", "patch"))
        files = common, _FOLDER.parent / "bytes.cuh", hopper, *headers, own, _FOLDER / "convolution.cu"
        return "".join([*map(definition, constants, constants.values()), *(f.read_text("utf-8") for f in files)])

    def build(self) -> Binary:
        cubin = cubin_of(self.source(), replace(self.target, architecture="90a"))
        return Binary(cubin, "convolution", self.threads, self.description.constants["shared_bytes"])


def _may_choose(op: DynamicConvolution, target: Target) -> bool:
    is_free = op.algorithm in (None, ConvolutionKernel.GENERIC) and not target.rules.are_binding
    return is_free and target.architecture == "90" and not target.has_wide_indices


def _has_served_operands(op: DynamicConvolution, problem: Problem) -> bool:
    """As `ops.conv2d` has them: shared weights, and a residual before the activation."""
    epilogue, dtype = op.epilogue, problem.output.dtype
    x, *constants = problem.inputs[: 2 + op.has_bias]
    images = [x, *problem.inputs[-1:] * bool(epilogue.residual)]
    if any(each.shared for each in images) or not all(each.shared for each in constants) or problem.slots:
        return False
    if not is_floating(dtype) or dtype.itemsize > 4 or any(each.dtype != dtype for each in (*images, *constants)):
        return False
    others = replace(epilogue, residual=None, clamp=epilogue.clamp if epilogue.residual else None, tail=None)
    loads_more = epilogue.tail is not None and len(loads_in([epilogue.tail])) > 1
    return fits_32_bits(problem) and not (others.has_stages or loads_more)


def _served_layer(op: DynamicConvolution, element: int, layouts: Layouts) -> Layer | None:
    window, patch = op.window, patch_of(op.window)
    is_oihw = not op.has_layout(OHWI)
    layer = Layer(window, op.groups, element, layouts, is_oihw)
    is_aligned = layouts.input_is_nchw or layer.group_inputs * element % 16 == 0
    is_aligned &= layouts.output_is_nchw or layer.group_outputs % 4 == 0
    fits = window.images == 1 and window.taps <= _MOST_TAPS
    fits &= op.groups == 1 or layer.group_outputs >= _LEAST_OUTPUTS
    fits &= patch.pitch_y * patch.pitch_x <= _MOST_POSITIONS * window.places
    return layer if is_aligned and fits and (not is_oihw or op.has_layout(OIHW)) else None


def _launch(op: DynamicConvolution, problem: Problem, layout: Layout) -> LaunchSpec:
    layer, tiling, epilogue, dtype = layout.layer, layout.tiling, op.epilogue, problem.output.dtype
    words: list[int] = []

    def param(node: Expr) -> str:
        words.append(float_bits(node.number.item()))
        return f"__int_as_float(p{len(words) - 1})"

    tail = "{ return accumulator; }"
    if epilogue.tail is not None:
        tail = tail_body(epilogue.tail, param, {"sigmoid": "sigmoid({0})"})
    low, high = epilogue.residual.clamp if epilogue.residual else epilogue.clamp or (-math.inf, math.inf)
    addresses = [layout.address(*half) for half in layout.half_steps]
    constants: dict[str, Any] = asdict(layer.window) | asdict(layer.layouts) | asdict(tiling) | slot_constants(None)
    constants |= {name: getattr(layout, name) for name in _FROM_LAYOUT.split()}
    constants |= {name: getattr(layer, name) for name in ("groups", "group_inputs", "group_outputs", "element")}
    constants |= {f"run_{name}s": tuple(getattr(run, name) for run in layout.runs) for name in Run._fields}
    constants |= {
        "runs": len(layout.runs),
        "half_step_taps": tuple(tap for tap, _ in layout.half_steps),
        "half_step_units": tuple(unit for _, unit in layout.half_steps),
        "step_fields": tuple(a | ((b - a) << 16) for a, b in zip(addresses[::2], addresses[1::2], strict=True)),
        "pitch_y": layout.patch.pitch_y,
        "pitch_x": layout.patch.pitch_x,
        "shared_bytes": layout.shared_bytes,
        "is_oihw": layer.is_oihw,
        "is_half": dtype == np.float16,
        "has_bias": op.has_bias,
        "has_residual": bool(epilogue.residual),
        "low_bits": float_bits(low),
        "high_bits": float_bits(high),
        "TAIL": tail,
        "PARAMETERS": "".join(f", int p{n}" for n in range(len(words))),
        "PRODUCT": _instruction(tiling.tile, dtype),
    }
    # Any tensor stands for a bias or a residual that is absent.
    tensors = Input(0), Input(1), Input(1 + op.has_bias), Input(-1), Call.OUTPUT
    return LaunchSpec("convolution", (*tensors, Call.SAMPLES, *words), constants, layout.blocks, 4 * tiling.splits)


def _instruction(tile: int, dtype: np.dtype) -> str:
    count, kind = tile // 2, "tf32" if dtype.itemsize == 4 else "f16" if dtype == np.float16 else "bf16"
    names = [f"%{n}" for n in range(count + 6)]
    operands = f"{{{','.join(names[:count])}}}, {{{','.join(names[count:-2])}}}, {names[-2]}, adds, 1, 1"
    form = f"m64n{tile}k{32 // dtype.itemsize}.f32.{kind}.{kind} {operands}{'' if kind == 'tf32' else ', 0'}"
    sums = ", ".join(f'"+f"(sums[{n}])' for n in range(count))
    filters = ", ".join(f'"r"(filters[{n}])' for n in range(4))
    return (
        f'asm volatile("{{.reg .pred adds; setp.ne.b32 adds, {names[-1]}, 0; wgmma.mma_async.sync.aligned.{form};}}"'
        f' : {sums} : {filters}, "l"(pixels), "r"((int)adds))'
    )
