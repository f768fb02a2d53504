"""Launches of the weights converter. Constant weights go through it too, once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tflite_gpu_ops.backends.spec import Input
from tflite_gpu_ops.ir.indexing import strides_of
from tflite_gpu_ops.ir.operations import Convolution, DynamicConvolution, Problem

from ..spec import ClLaunchSpec, Memory, PerSample, Tensor, Texture, reading, threads, type_name

AnyConvolution = Convolution | DynamicConvolution


class WeightStep(NamedTuple):
    """A move through the weights. Its fields are in the order of the converter's table."""

    output: int = 0
    input: int = 0
    tap: int = 0
    matrix: int = 0
    group: int = 0


NEXT_OUTPUT, NEXT_INPUT, NEXT_TAP, NEXT_GROUP = (
    WeightStep(output=1),
    WeightStep(input=1),
    WeightStep(tap=1),
    WeightStep(group=1),
)
OUTPUT_SLICE, INPUT_SLICE, NOWHERE = WeightStep(output=4), WeightStep(input=4), WeightStep()
Axes = Sequence[tuple[int, WeightStep]]  # innermost first


@dataclass(frozen=True, eq=False)
class Weights:
    """As they come. `outputs` and `inputs` are those of one group."""

    source: Tensor
    dtype: np.dtype
    outputs: int
    inputs: int
    strides: WeightStep
    taps: int = 1
    groups: int = 1
    matrices: int = 1
    per_sample: bool = False
    offset: int = 0  # what packing takes off each


def weights_of(op: AnyConvolution, problem: Problem, is_converted: bool = True) -> Weights | None:
    """None where one stride does not lead through the taps."""
    if isinstance(op, Convolution):
        source: Tensor = op.weights if is_converted else None
        dtype, shape, strides, per_sample = op.stored.dtype, op.stored.shape, strides_of(op.stored.shape), False
    else:
        source, dtype, per_sample = Input(1), problem.inputs[1].dtype, not problem.inputs[1].shared
        shape, strides = op.weight_shape, op.weight_strides
    (outputs, height, width, inputs), (output_step, row_step, column_step, input_step) = shape, strides
    if min(height, width) > 1 and row_step != width * column_step:
        return None
    outputs //= op.groups
    tap_step, matrix_step = column_step if width > 1 else row_step, problem.inputs[1].size if per_sample else 0
    steps = WeightStep(output_step, input_step, tap_step, matrix_step, output_step * outputs)
    return Weights(source, dtype, outputs, inputs, steps, height * width, op.groups, per_sample=per_sample)


def matrix_weights(problem: Problem, position: int) -> Weights:
    """Of a shared [out, in] input."""
    outputs, inputs = problem.inputs[position].shape
    return Weights(Input(position), problem.inputs[position].dtype, outputs, inputs, WeightStep(inputs, 1))


def int8_offset(weights: np.ndarray) -> int:
    """The least that must come off each weight for all to fit int8."""
    return max(int(weights.max()) - 127, 0) + min(int(weights.min()) + 128, 0)


def stored_floats(dtype: np.dtype) -> np.dtype:
    """OpenCL has no bfloat16 vectors or texels."""
    return np.dtype(np.float16 if dtype == np.float16 else np.float32)


def vector_count(axes: Axes) -> int:
    return math.prod(size for size, _ in axes)


def packed_buffer(weights: Weights, dtype: np.dtype, lane: WeightStep, axes: Axes) -> tuple[Memory, ClLaunchSpec]:
    memory = Memory(4 * dtype.itemsize * vector_count(axes) * weights.matrices, weights.per_sample)
    return memory, converter_launch(weights, memory, dtype, lane, axes)


def converter_launch(
    weights: Weights,
    packed: Memory | Texture,
    dtype: np.dtype,
    lane: WeightStep,
    axes: Axes,
    start: WeightStep = NOWHERE,
    first_vector: int = 0,
) -> ClLaunchSpec:
    """Writes vectors of four values that are `lane` apart. The matrices are the outermost axis."""
    rows = [(0, WeightStep(weights.outputs, weights.inputs)), (0, weights.strides), (0, start), (0, lane), *axes]
    table = np.array([(size, *step, 0, 0) for size, step in rows], np.int32)
    vectors, width = vector_count(axes) * weights.matrices, packed.width if isinstance(packed, Texture) else 0
    return ClLaunchSpec(
        ("weights_converter",),
        reading(weights.dtype) | {"weight_type": type_name(dtype), "to_texture": isinstance(packed, Texture)},
        (weights.source, packed, table, len(axes), PerSample(vectors), first_vector, width, weights.offset),
        threads(vectors),
        is_setup=not weights.per_sample,
    )
