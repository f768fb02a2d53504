"""The generic convolution, under a vendor's tuning. Matrix products and Winograd's middle stage are cases of it."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.spec import ceil_div
from tflite_gpu_ops.ir.dtypes import is_floating
from tflite_gpu_ops.ir.operations import Window
from tflite_gpu_ops.selectors import GenericParams, WeightLayout, WeightStorage
from tflite_gpu_ops.selectors.weights import slices

from ..spec import (
    Argument,
    ClLaunchSpec,
    ClTarget,
    EpilogueCode,
    Local,
    PerSample,
    Tensor,
    Texture,
    Triple,
    reading,
    type_name,
)
from . import weights as packing
from .low_bit import LowBit
from .weights import Weights, WeightStep

_STAGED_BYTES = 2048  # of weights in local memory at a time
_THREADS_PER_UNIT = 512  # fewer leave a compute unit waiting for memory
_MAX_SPLITS = 8
_LARGE_BATCH = 2**20


@dataclass(frozen=True, eq=False)
class ProductOperands:
    """What a convolution or a matrix product multiplies."""

    window: Window
    x: Tensor
    dtype: np.dtype
    weights: Weights
    bias: Tensor = None
    bias_dtype: np.dtype | None = None
    matrices: int = 0  # runs of images in a sample that are multiplied apart; with 0 all samples are one run
    x_step: int = 0  # between those runs
    bias_step: int = 0
    zero_point: int = 0
    weight_offset: int = 0  # what the packed weights lack
    sums_weights: bool = False  # for the share of the zero point, where it is not in the bias
    low_bit: LowBit | None = None  # which is read in place of packed weights

    @property
    def in_slices(self) -> int:
        return slices(self.weights.inputs)

    @property
    def depth(self) -> int:
        return self.weights.taps * self.in_slices

    @property
    def is_float(self) -> bool:
        return is_floating(self.dtype)

    @property
    def stored_dtype(self) -> np.dtype:
        return packing.stored_floats(self.weights.dtype) if self.is_float else np.dtype(np.int8)

    @property
    def macros(self) -> dict[str, Any]:
        return reading(self.dtype) | ({} if self.bias_dtype is None else {"bias_type": type_name(self.bias_dtype)})


def generic_launches(
    product: ProductOperands, code: EpilogueCode, batch: int, target: ClTarget
) -> tuple[list[ClLaunchSpec], str]:
    """With a description of the tuning."""
    params = _params(product, batch, target)
    stored = _stored_params(product, params, target)
    packed, conversion = ([*product.low_bit.arguments], []) if product.low_bit else _packed(product, stored)
    window, weights, (block_x, block_y, block_slices) = product.window, product.weights, params.block
    # Pixels that share nothing but the weights are one long row, unless the tuning needs a tile.
    is_row = window.is_pointwise and (window.height == 1 or block_y == params.work_group[1] == 1)
    if is_row:
        window = Window(1, 1, window.places, window.channels, 1, window.places, window.out_channels)
    sizes: list[Argument] = list(astuple(window))
    if not product.matrices:
        for position in (2, 5) if is_row else (0,):
            sizes[position] = PerSample(astuple(window)[position])

    def groups(samples: int, work_group: Triple) -> int:
        joined, slabs = 1 if product.matrices else samples, weights.groups * _slabs(product, params)
        across = ceil_div(joined * window.width, block_x) if is_row else ceil_div(window.out_width, block_x)
        across, down = across * (1 if is_row else joined * window.images), ceil_div(window.out_height, block_y)
        if work_group[1] == 1:
            across, down = across * down, 1
        tiles = ceil_div(across, work_group[0]) * ceil_div(down, work_group[1])
        return (samples * product.matrices or 1) * slabs * tiles

    splits = _splits(product, params, groups(batch, params.work_group), target)
    chunk, local = _staging(product, params, splits, target)
    macros = product.macros | code.macros | _macros(product, params) | {"splits_depth": splits > 1}
    macros["stored_slices"] = stored.block[2]
    matrices = PerSample(weights.matrices) if weights.per_sample else weights.matrices
    runs = weights.groups, sizes[0], product.x_step, matrices, product.bias_step
    numbers = *sizes[1:], *runs, product.zero_point, product.weight_offset, chunk
    work_group = *params.work_group[:2], splits
    arguments = product.x, *packed, product.bias, *code.arguments, *numbers, local
    why = f"work group {_by(work_group)}, block {_by((block_x, block_y, block_slices))}, "
    why += f"{params.weight_layout} weights in {params.weight_storage} storage"
    sources = code.sources if product.is_float else (*code.sources, "byte_dot")
    if product.low_bit:
        sources, macros = (*sources, "low_bit"), macros | product.low_bit.macros
        why += f", unpacked from {macros['code_bits']} bits"
    return [*conversion, ClLaunchSpec((*sources, "convolution"), macros, arguments, groups, work_group)], why


def _params(product: ProductOperands, batch: int, target: ClTarget) -> GenericParams:
    """The vendor's, within what the device has. Bytes keep their inputs innermost, for products of four at once."""
    window, weights, capacity = product.window, product.weights, target.capacity
    params = target.rules.generic_params(window, weights.groups, product.dtype, batch, product.matrices)
    if product.low_bit:  # a work group shares the cost of unpacking
        params = params._replace(weight_storage=WeightStorage.LOCAL, weight_layout=WeightLayout.GROUP_O4I4)
    slabs, matrices = weights.groups * _slabs(product, params), weights.matrices
    columns, rows = slabs * params.block[2], product.depth * matrices
    # A kernel serves batches of up to four times the typical one.
    image_fits = (
        columns <= capacity.image_size[0] and rows * (4 * batch if weights.per_sample else 1) <= capacity.image_size[1]
    )
    constants_fit = 16 * product.stored_dtype.itemsize * columns * rows <= capacity.constant_bytes
    match params.weight_storage:
        case WeightStorage.FOUR_TEXTURES if not image_fits:
            params = params._replace(weight_storage=WeightStorage.GLOBAL, weight_layout=WeightLayout.GROUP_I4O4)
        case WeightStorage.CONSTANT if weights.per_sample or not constants_fit:
            params = params._replace(weight_storage=WeightStorage.GLOBAL)
        case WeightStorage.SUBGROUP if not capacity.has_subgroups or capacity.work_items[0] < params.work_group[0]:
            params = params._replace(weight_storage=WeightStorage.LOCAL)
    if product.is_float:
        return params
    in_textures = params.weight_storage == WeightStorage.FOUR_TEXTURES
    return params._replace(
        weight_layout=WeightLayout.TEXTURES_O4 if in_textures else WeightLayout.GROUP_O4I4,
        unroll=1 if weights.inputs % 4 else math.gcd(product.in_slices, 4),
    )


def _stored_params(product: ProductOperands, params: GenericParams, target: ClTarget) -> GenericParams:
    """Small tasks get thinner slabs. They read the packing of large ones if they can, so that one copy serves all."""
    large = params if product.weights.per_sample else _params(product, _LARGE_BATCH, target)
    is_alike = (large.weight_storage, large.weight_layout) == (params.weight_storage, params.weight_layout)
    return large if is_alike and large.block[2] % params.block[2] == 0 else params


def _slabs(product: ProductOperands, params: GenericParams) -> int:
    return ceil_div(product.weights.outputs, 4 * params.block[2])


def _has_inputs_innermost(params: GenericParams) -> bool:
    return params.weight_layout in (WeightLayout.GROUP_O4I4, WeightLayout.TEXTURES_O4)


def _packed(product: ProductOperands, params: GenericParams) -> tuple[list[Argument], list[ClLaunchSpec]]:
    weights, dtype, slab = product.weights, product.stored_dtype, params.block[2]
    outer, lane = packing.NEXT_INPUT, packing.NEXT_OUTPUT
    if _has_inputs_innermost(params):
        outer, lane = lane, outer
    depth = (product.in_slices, packing.INPUT_SLICE), (weights.taps, packing.NEXT_TAP)
    slabs, groups = (_slabs(product, params), WeightStep(output=4 * slab)), (weights.groups, packing.NEXT_GROUP)
    if params.weight_storage != WeightStorage.FOUR_TEXTURES:
        axes = (4, outer), (slab, packing.OUTPUT_SLICE), *depth, slabs, groups
        memory, conversion = packing.packed_buffer(weights, dtype, lane, axes)
        return [memory], [conversion]
    columns = (slab, packing.OUTPUT_SLICE), slabs, groups
    first = Texture(packing.vector_count(columns), product.depth * weights.matrices, dtype, weights.per_sample)
    textures = [replace(first) for _ in range(4)]
    return [*textures], [
        packing.converter_launch(
            weights, texture, dtype, lane, (*columns, *depth), WeightStep(*(index * x for x in outer))
        )
        for index, texture in enumerate(textures)
    ]


def _splits(product: ProductOperands, params: GenericParams, groups: int, target: ClTarget) -> int:
    """Integer sums have no order, so threads may share a deep one where the GPU would be mostly idle."""
    size, capacity = math.prod(params.work_group), target.capacity
    most = min(
        _MAX_SPLITS,
        product.depth // (2 * params.unroll),
        _THREADS_PER_UNIT * target.rules.gpu.compute_units // (groups * size),
        min(capacity.work_group, capacity.local_bytes // (16 * math.prod(params.block))) // size,
    )
    return 1 if product.is_float else 1 << max(most, 1).bit_length() - 1


def _staging(product: ProductOperands, params: GenericParams, splits: int, target: ClTarget) -> tuple[int, Local]:
    """How much of the depth is staged at a time, and the local memory that this and the shared sums take."""
    per_thread = 16 * math.prod(params.block) * (splits > 1)
    if params.weight_storage != WeightStorage.LOCAL:
        return product.depth, Local(per_thread)
    step_bytes, room = params.block[2] * (64 if product.is_float else 16), target.capacity.local_bytes
    chunk = min(max(min(_STAGED_BYTES * splits, room) // step_bytes // params.unroll, 1) * params.unroll, product.depth)
    return chunk, Local(per_thread, chunk * step_bytes)


def _macros(product: ProductOperands, params: GenericParams) -> dict[str, Any]:
    return dict(zip(("block_x", "block_y", "block_slices"), params.block, strict=True)) | {
        "storage": params.weight_storage,
        "unroll": params.unroll,
        "inputs_innermost": _has_inputs_innermost(params),
        "x_aligned": product.weights.inputs % 4 == 0,
        "x_is_signed": product.dtype.kind == "i",
        "has_half_weights": product.stored_dtype == np.float16,
        "has_weight_offset": product.weight_offset != 0,
        "has_run_time_bytes": product.sums_weights,
    }


def with_run_time_bytes(product: ProductOperands, zero_point: int, weight_zero_point: int) -> ProductOperands:
    offset = 128 * (product.weights.dtype.kind == "u")
    return replace(
        product,
        weights=replace(product.weights, offset=offset),
        zero_point=zero_point,
        weight_offset=offset - weight_zero_point,
        sums_weights=True,
    )


def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
