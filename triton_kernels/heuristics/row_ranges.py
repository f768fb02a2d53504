"""A dynamic-range layer that quantizes as it loads, after the product that finds its ranges. Or else they run apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tflite_gpu_ops.backends.printer import grid_of
from tflite_gpu_ops.backends.spec import (
    Argument,
    Call,
    Input,
    KernelSpec,
    LaunchSpec,
    Output,
    Scratch,
    Target,
    ceil_div,
    mapped,
    power_of_two,
    round_up,
)
from tflite_gpu_ops.ir.expansion import layer_store
from tflite_gpu_ops.ir.expr import FLOAT32, INT32, REDUCTIONS, Expr, walk
from tflite_gpu_ops.ir.indexing import axes_in, flat, offset_in, size_of, substituted
from tflite_gpu_ops.ir.operations import Attention, Convolution, Fused, Problem, RangedPair
from tflite_gpu_ops.ir.packed import PackedArray
from tflite_gpu_ops.ir.regions import loads_in, reduced_axes

from ..printer import ROW_ENDS, Extremes, RangePrinter
from . import linear
from .attention import attention_spec
from .tall_layer import is_tall_layer, tall_layer_spec

_MOST_COLUMNS = 512  # of a layer with many rows
_MOST_VALUES = 2**12  # that a processor quantizes for a layer whose programs each scan one whole row

_LEAST_ROWS = 32  # of a sample; with fewer, few batches have many
_LEAST_WEIGHTS = 2**16  # a smaller layer with few rows is left to the kernel that runs small steps as one
_LEAST_PART = 16  # values of a row that a tile of the product has

_Wiring = tuple[Sequence[Argument], Sequence[Argument]]  # a step's inputs and outputs


@dataclass(frozen=True)
class Form:
    """Of a layer that quantizes as it loads."""

    tiling: linear.LayerTiling
    chunks: int = 0  # tiles that a program holds side by side; with none, the kernel is the layer's own
    registers: int | None = None


def ranged_pair_spec(
    op: RangedPair, batch: int, target: Target, spec_of: Callable[[Problem, int, Target], KernelSpec | None]
) -> KernelSpec | None:
    """`spec_of` gives the kernel of a step alone."""
    if not (_is_served(op) and (ends := _ends(op))):
        return None
    own = [Input(at) for at in range(len((op.product or op.region).inputs))]
    floats = [Scratch(op.product.output.size, op.product.output.dtype)] if op.product else []
    rows = floats * len(op.region.inputs) or own
    quantized = [Scratch(y.size, y.dtype) for y in op.region.outputs]
    others = (Input(len(own) + at) for at in range(len(op.layer.inputs)))
    seen = [quantized[op.reads[at]] if at in op.reads else next(others) for at in range(len(op.layer.inputs))]

    form, extremes = choose_form(op, batch, target), _extremes(op, len(ends))
    first = _with_extremes(op.product, batch, target, extremes) if form and form.chunks and op.product else None
    if form and (first or not form.chunks):
        parts = first.launches[-1].constants["extreme_parts"] if first else 0
        arguments, constants = _quantizer(op, ends, form.tiling, extremes, parts)
        last = _quantizing_launch(op, ends, form, constants)
        how = "from the extremes that those tiles leave" if first else "having found their ranges"
        layer = KernelSpec("linear", f"a layer that quantizes its rows as it loads, {how}", [last])
        specs = [first or spec_of(op.product, batch, target), layer] if op.product else [layer]
        wirings: list[_Wiring] = [([_moved(arguments, rows, []), *seen[1:]], [Call.OUTPUT])]
    else:
        specs = [spec_of(step, batch, target) for step in (op.product, op.region, op.layer) if step]
        wirings = [(rows, quantized), (seen, [Call.OUTPUT])]
    if op.product:
        wirings.insert(0, (own, floats))
    steps = [(spec, wiring) for spec, wiring in zip(specs, wirings, strict=True) if spec]
    if len(steps) < len(specs):
        return None
    launches = [replace(x, arguments=_moved(x.arguments, *wiring)) for spec, wiring in steps for x in spec.launches]
    name = steps[0 if op.product else -1][0].name
    return KernelSpec(name, "; then ".join(spec.why for spec, _ in steps), launches)


def choose_form(op: RangedPair, batch: int, target: Target) -> Form | None:
    """None where a launch of its own is faster on an H200, since all programs that share a row would quantize it."""
    layer, weights = _layer_of(op)
    rows, columns, depth = batch * layer.window.places, layer.window.out_channels, layer.window.channels
    if rows >= 64 * target.processors:
        is_served = target.has_matrix_cores and layer.epilogue.dtype == INT32 and columns <= _MOST_COLUMNS
        return _form_for_many_rows(columns, op.region.inputs[0].dtype, target) if is_served else None
    tiling = linear.choose_tiling(layer, weights, batch, target)
    values = ceil_div(rows * ceil_div(columns, tiling.block_columns), target.processors) * depth
    return Form(tiling) if tiling.block_rows == 1 and values <= _MOST_VALUES else None


def _form_for_many_rows(columns: int, dtype: np.dtype, target: Target) -> Form:
    """A program holds the sums of up to 256 columns. With 192, three programs fit a processor."""
    tiling = linear.LayerTiling(64, 32 if dtype == FLOAT32 else 64, 64, 4, 3 if target.shared_bytes > 2**16 else 1)
    held = ceil_div(columns, ceil_div(columns, 256))
    return Form(tiling, ceil_div(held, tiling.block_columns), 168 if dtype == FLOAT32 and held <= 192 else None)


def _is_served(op: RangedPair) -> bool:
    """Whether the rows of all steps are the same, and the region gives nothing else of a row's length."""
    layer, region = op.layer.operation, op.region.operation
    if not (isinstance(layer, Convolution) and isinstance(region, Fused) and op.reads.get(0) == 0):
        return False
    has_many_rows = op.product and layer.epilogue.dtype == INT32 and layer.window.places >= _LEAST_ROWS
    if not (has_many_rows or layer.stored.size >= _LEAST_WEIGHTS) or linear.served_weights(layer, op.layer) is None:
        return False
    axes, inner, (first, *others) = axes_in(region.stores), reduced_axes(region.stores), region.stores
    if not (inner and set(inner) == set(axes[-len(inner) :]) and size_of(inner) == layer.window.channels):
        return False
    if first.args[0] is not flat(axes) or any(x.args[0].free & set(inner) for x in others):
        return False
    places = [x.args[0] for x in loads_in(region.stores)]
    if op.product and (_row_length(op.product) != size_of(inner) or any(x is not flat(axes) for x in places)):
        return False
    has_all_axes = all(x.free == set(axes) for x in places)
    return has_all_axes and size_of(axes) == op.region.inputs[0].size == op.layer.inputs[0].size


def _layer_of(op: RangedPair) -> tuple[Convolution, PackedArray]:
    layer = op.layer.operation
    assert isinstance(layer, Convolution)
    weights = linear.served_weights(layer, op.layer)
    assert weights
    return layer, weights


def _row_length(product: Problem) -> int:
    """Of floats, from a kernel that can leave their extremes, or else 0. Heads must lie side by side."""
    op = product.operation
    if product.output.dtype.kind != "f":
        return 0
    if isinstance(op, Convolution):
        return op.window.out_channels if op.epilogue.tail is not None and linear.served_weights(op, product) else 0
    if not isinstance(op, Attention):
        return 0
    matrices, rows, _, _, columns = op.axes.sizes
    side_by_side = offset_in((rows, matrices, columns), (op.axes.row, op.axes.matrix, op.axes.column))
    return matrices * columns if op.result.args[0] is side_by_side and columns >= _LEAST_PART else 0


def _ends(op: RangedPair) -> dict[Expr, Expr]:
    """The region's reductions as the ends of a range, if it is one that quantizes rows."""
    assert isinstance(op.region.operation, Fused)
    stores = op.region.operation.stores
    x, *others = loads_in(stores)
    labels = [axis.value.label[0] for axis in reduced_axes(stores)]
    # A split axis changes how a reduction names its axes, but not which it leaves.
    reductions = {(node.op, node.args[0], node.free): node for node in walk(stores) if node.op in REDUCTIONS}
    for ends in [abs(x).amax(*labels)], [x.amin(*labels), x.amax(*labels)]:
        keys = [(end.op, end.args[0], end.free) for end in ends]
        if set(reductions) == set(keys) and not others:
            return dict(zip((reductions[key] for key in keys), ROW_ENDS, strict=False))
    return {}


def _extremes(op: RangedPair, ends: int) -> Extremes:
    window = _layer_of(op)[0].window
    most_parts = round_up(ceil_div(window.channels, _LEAST_PART), 16)
    return Extremes(Scratch(window.places * ends * most_parts, op.region.inputs[0].dtype), is_symmetric=ends == 1)


def _with_extremes(product: Problem, batch: int, target: Target, extremes: Extremes) -> KernelSpec | None:
    op = product.operation
    if isinstance(op, Attention):
        return attention_spec(op, product, batch, target, extremes)
    assert isinstance(op, Convolution)
    if is_tall_layer(target, product, batch):
        return tall_layer_spec(op, product, target, extremes)
    return linear.linear_spec(op, product, batch, target, extremes)


def _results(op: RangedPair, ends: dict[Expr, Expr]) -> dict[int, Expr]:
    """The region's, in terms of the rows' ends."""
    assert isinstance(op.region.operation, Fused)
    return {x.value: substituted(x.args[1:], ends)[0] for x in op.region.operation.stores}


def _quantizer(
    op: RangedPair, ends: dict[Expr, Expr], tiling: linear.LayerTiling, extremes: Extremes, parts: int
) -> tuple[tuple[Argument, ...], dict[str, Any]]:
    """The arguments and the constants of `row_ends` and `tile_inputs`. With no parts of extremes, it scans the rows."""
    assert isinstance(op.region.operation, Fused)
    stores = op.region.operation.stores
    inner, roots = reduced_axes(stores), {"quantized_at": _results(op, ends)[0]}
    constants: dict[str, Any] = extremes.constants(parts) | {"scans": not parts}
    arguments: list[Argument] = []
    if parts:
        arguments.append(extremes.scratch)
        constants["block_parts"] = max(power_of_two(parts), tiling.block_depth)
    else:
        roots["float_at"] = loads_in(stores)[0]
        constants["block_parts"] = power_of_two(size_of(inner))
    for name, root in roots.items():
        printer = RangePrinter(grid_of([root], op.region, inner), arguments)
        constants[name], arguments = printer.function(name), printer.arguments
    return tuple(arguments), constants


def _quantizing_launch(op: RangedPair, ends: dict[Expr, Expr], form: Form, quantizer: dict[str, Any]) -> LaunchSpec:
    """The epilogue computes the rows' steps and zero points, where it would load them."""
    (layer, weights), results, tiling = _layer_of(op), _results(op, ends), form.tiling
    stores, window = [layer_store(layer, op.layer)], layer.window
    known = {x: results[op.reads[x.value[0]]].cast(x.dtype) for x in loads_in(stores) if x.value[0] in op.reads}
    (store,) = substituted(stores, known)
    if not form.chunks:
        launch = linear.layer_launch(layer, weights, op.layer, tiling, ranged_store=store)
        return replace(launch, constants=launch.constants | quantizer, registers=form.registers)
    result = RangePrinter(grid_of([store], op.layer, axes_in(stores)[-1:]))
    shares = ceil_div(window.out_channels, form.chunks * tiling.block_columns)
    stored, constants = linear.operands(layer, weights, op.layer, tiling)
    constants |= quantizer | {"result_at": result.function("result_at"), "quantizes": True, "tail_multiplies": True}
    constants |= {"rows": window.places, "chunks": form.chunks, "shares": shares}
    return LaunchSpec(
        "row_ranges.quantizing_layer",
        (tuple(result.arguments), Call.OUTPUT, Call.SAMPLES, Input(0), stored),
        constants,
        lambda samples: ceil_div(samples * window.places, tiling.block_rows) * shares,
        tiling.warps,
        tiling.stages,
        form.registers,
    )


def _moved(arguments: tuple, inputs: Sequence[Argument], outputs: Sequence[Argument]) -> tuple:
    """A step's arguments, with its tensors as the pair has them."""

    def moved(argument: Argument) -> Argument:
        if isinstance(argument, Input | Output):
            return (inputs if isinstance(argument, Input) else outputs)[argument.position]
        return outputs[0] if argument is Call.OUTPUT else argument

    return mapped(moved, arguments)
