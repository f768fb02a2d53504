"""An inverted residual block of 8-bit layers as one launch, which keeps the tensors between them in local memory."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.packing import PackedEpilogue, Scaling
from tflite_gpu_ops.backends.spec import Input, pack_convolution_epilogue, round_up
from tflite_gpu_ops.ir.operations import Convolution, InvertedResidual, Problem, Window
from tflite_gpu_ops.selectors.weights import slices

from ..spec import ClKernelSpec, ClLaunchSpec, ClTarget, packed_epilogue_code, reading, row_length
from .block_tiling import Block, Room, best_tiling, local_words, pitch_of, step_of
from .weights import int8_offset

_MAX_GATHERED_BYTES = 80  # for each pixel, where the first layer is not pointwise
_MAX_REACH = 4  # of the depthwise filter beyond its first tap; more would expand too many pixels twice
_MAX_WEIGHTS = 2**20 + 2**16  # every work group reads them all
_LOADS_IN_FLIGHT = 8


def block_spec(op: InvertedResidual, problem: Problem, batch: int, target: ClTarget) -> ClKernelSpec | None:
    if not (_pays_on(target) and _is_served(op, problem)):
        return None
    *first, depthwise, last = op.layers
    packed = [_packed_epilogue(layer) for layer in op.layers]
    if not {x.form.scaling for x in packed} <= {Scaling.HIGH_WORD, Scaling.FIXED_POINT, packed[-1].form.scaling}:
        return None
    window, out_channels, capacity = depthwise.window, last.window.out_channels, target.capacity
    block = Block(window, _in_slices(first[0].window) if first else 0, slices(out_channels))
    room = Room(target.rules.gpu.compute_units, min(capacity.work_group, capacity.work_items[0]), capacity.local_bytes)
    if not (tiling := best_tiling(block, batch, room)):
        return None

    tile = tiling.tile_height, tiling.tile_width
    filtered_words, spare_words = local_words(block, *tile, tiling.chunk, tiling.splits)
    constants, macros = _constants(op, block, packed)
    macros |= asdict(window) | tiling._asdict() | {"out_channels": out_channels, "expands": bool(first)}
    macros |= {"slices": block.slices, "step": step_of(block.slices), "pitch": pitch_of(block.slices)}
    macros |= dict(zip(("patch_height", "patch_width"), block.patch(*tile), strict=True))
    macros |= {"spare_start": filtered_words, "local_words": filtered_words + spare_words}
    macros["project_unroll"] = max(_LOADS_IN_FLIGHT // (step_of(block.slices) * tiling.project_slices), 1)
    if first:
        macros |= _expansion_macros(first[0].window, block.in_slices)
    dtype, code = problem.inputs[0].dtype, packed_epilogue_code(problem, packed[-1], out_channels % 4 == 0)
    only = ClLaunchSpec(
        (*code.sources, "byte_dot", "block"),
        reading(dtype) | code.macros | macros | {"x_is_signed": dtype.kind == "i"},
        (Input(0), constants, *code.arguments),
        lambda samples, _: samples * block.tiles(*tile),
        (tiling.threads, 1, 1),
    )
    why = f"{len(op.layers)} layers in one kernel, with {tiling.threads} threads on {tile[0]}x{tile[1]} pixels"
    return ClKernelSpec("block", why, [only])


def _pays_on(target: ClTarget) -> bool:
    """The vendors are those for which the delegate, too, fuses layers through local memory."""
    return target.rules.fuses_fc_fc_add and target.capacity.has_own_local_memory and bool(target.capacity.byte_dots)


def _is_served(op: InvertedResidual, problem: Problem) -> bool:
    *first, depthwise, _ = op.layers
    window, dtype = depthwise.window, problem.inputs[0].dtype
    if op.layers[-1].is_depthwise or dtype.itemsize > 1 or any(x.shared or x.dtype != dtype for x in problem.inputs):
        return False
    for epilogue in (layer.epilogue for layer in op.layers):
        if epilogue.dtype != dtype or epilogue.tail is not None or epilogue.has_optional_stages:
            return False
        if epilogue.table is not None and epilogue.table.dtype != dtype:
            return False
    reach = max((window.kernel_height - 1) * window.dilation_y, (window.kernel_width - 1) * window.dilation_x)
    return (
        window.channels == window.out_channels
        and window.channels % 4 == 0
        and reach <= _MAX_REACH
        and all(_is_copied(x.window) or x.window.taps * x.window.channels <= _MAX_GATHERED_BYTES for x in first)
        and sum(math.prod(x.stored.shape) for x in op.layers) <= _MAX_WEIGHTS
        and all(x.weight_bits >= 8 for x in op.layers)  # the layers' own kernels keep the others packed
        and all(np.ptp(x.weights) <= 255 for x in op.layers)
    )


def _packed_epilogue(layer: Convolution) -> PackedEpilogue:
    """With rows for each channel even if there is only one, since the layers share the code that reads them."""
    length = row_length(layer.window.out_channels + 1)
    return pack_convolution_epilogue(layer, length, layer.zero_point, int8_offset(layer.weights))


def _is_copied(window: Window) -> bool:
    """Whether a pixel's own slices are what the expanding layer multiplies."""
    return window.is_pointwise and window.channels % 4 == 0


def _in_slices(window: Window) -> int:
    return window.channels // 4 if _is_copied(window) else round_up(slices(window.taps * window.channels), 2)


def _expansion_macros(window: Window, in_slices: int) -> dict[str, Any]:
    macros = {f"in_{name}": size for name, size in asdict(window).items()}
    macros |= {"in_slices": in_slices, "in_step": step_of(in_slices), "in_pitch": pitch_of(in_slices)}
    return macros | {"is_pointwise": _is_copied(window), "expand_unroll": _LOADS_IN_FLIGHT // step_of(in_slices)}


def _constants(op: InvertedResidual, block: Block, packed: list[PackedEpilogue]) -> tuple[np.ndarray, dict[str, Any]]:
    """All weights and the inner epilogues as one array, and macros that describe it. No tiling changes it."""
    *first, depthwise, last = op.layers
    macros: dict[str, Any] = {"padded_out_slices": round_up(block.out_slices, 2)}
    macros["project_has_offset"] = int8_offset(last.weights) != 0
    parts = {"project_weights": _by_slices(last, block.slices, macros["padded_out_slices"])}
    parts["filter_weights"] = _by_taps(depthwise)
    inner = [("filter", depthwise, packed[-2])]
    if first:
        parts["expand_weights"] = _by_slices(first[0], block.in_slices, block.slices)
        inner.append(("expand", first[0], packed[0]))
    for name, layer, epilogue in inner:
        parts[f"{name}_words"] = epilogue.words
        macros[f"{name}_has_offset"] = int8_offset(layer.weights) != 0
        for field in "scaling", "row_length", "adds_bias", "rounds_negatives", "clamps", "looks_up":
            macros[f"{name}_{field}"] = getattr(epilogue.form, field)
    starts = np.cumsum([0, *map(len, parts.values())])
    return np.concatenate([*parts.values()]), macros | dict(zip(parts, starts[:-1], strict=True))


def _by_slices(layer: Convolution, in_slices: int, out_slices: int) -> np.ndarray:
    """Words of four inputs, as [in_slices, 4 * out_slices]."""
    matrix = (layer.weights - int8_offset(layer.weights)).astype(np.int8).reshape(layer.window.out_channels, -1)
    padded = np.pad(matrix, ((0, 4 * out_slices - matrix.shape[0]), (0, 4 * in_slices - matrix.shape[1])))
    return np.ascontiguousarray(padded).view(np.int32).T.ravel()


def _by_taps(depthwise: Convolution) -> np.ndarray:
    """Words of four taps of a line, as [lines, words, channels]."""
    filters = (depthwise.weights[..., 0] - int8_offset(depthwise.weights)).astype(np.int8)
    padded = np.pad(filters, ((0, 0), (0, 0), (0, -filters.shape[2] % 4)))
    return np.moveaxis(np.ascontiguousarray(padded).view(np.int32), 0, -1).ravel()
