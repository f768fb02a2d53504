"""StableHLO's operators, their TFLite twins, and random numbers."""

import numpy as np

from .option_tables import operator
from .registry import case
from .stateful import add_function


def add_body(g, name):
    """A function of two scalars. With no name it gives the second."""

    def body(x, y):
        return [g.operator(name, [x, y], g.tensor([], g.dtype)) if name else y]

    add_function(g, [([], g.dtype)] * 2, body)


def some_axes(g, rank, count):
    return sorted(g.rng.permutation(rank)[:count].tolist())


def start_indices(g, batch, depth):
    """Their tensor, and its axis of coordinates."""
    axis = g.between(0, len(batch))
    return g.tensor([*batch[:axis], depth, *batch[axis:]], g.pick("int32", "int64")), axis


@case("STABLEHLO_ADD STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY", "float32")
@case("STABLEHLO_AND STABLEHLO_SHIFT_LEFT", "int32")
def stablehlo_elementwise(g, name):
    x, y = (g.tensor([3, 11], g.dtype) for _ in range(2))
    if name == "STABLEHLO_SHIFT_LEFT":
        g.adjust = lambda x, y: [x, y % 32]
    return g.done([x, y], g.operator(name, [x, y], g.like(x)))


@case("STABLEHLO_GATHER", "float32")
def general_gather(g, name):
    shape, batch = g.between(2, 5, g.between(1, 4)), g.between(2, 3, g.between(1, 2))
    collapsed = some_axes(g, len(shape), g.between(0, len(shape)))
    indexed = g.rng.permutation(len(shape))[: g.between(1, len(shape))].tolist()
    x, (picks, axis) = g.tensor(shape, g.dtype), start_indices(g, batch, len(indexed))
    rank = len(batch) + len(shape) - len(collapsed)
    options = {"offsetDims": some_axes(g, rank, rank - len(batch)), "collapsedSliceDims": collapsed}
    options |= {"sliceSizes": [1 if at in collapsed else g.between(1, size) for at, size in enumerate(shape)]}
    g.adjust = lambda x, picks: [x, picks % 7 - 1]
    y = g.tensor([1] * rank, g.dtype)
    return g.done([x, picks], operator(g, name, [x, picks], y, startIndexMap=indexed, indexVectorDim=axis, **options))


@case("STABLEHLO_SCATTER", "float32")
def general_scatter(g, name):
    shape, batch = g.between(2, 4, g.between(1, 4)), g.between(2, 3, g.between(1, 2))
    inserted = some_axes(g, len(shape), g.between(0, len(shape)))
    indexed = g.rng.permutation(len(shape))[: g.between(1, min(len(shape), 2))].tolist()
    window = [g.pick(size, g.between(1, size)) for at, size in enumerate(shape) if at not in inserted]
    window_axes, update_shape = some_axes(g, len(batch) + len(window), len(window)), list(batch)
    for at, size in zip(window_axes, window, strict=True):
        update_shape.insert(at, size)
    x, updates = g.tensor(shape, g.dtype), g.tensor(update_shape, g.dtype)
    picks, axis = start_indices(g, batch, len(indexed))
    options = {"updateWindowDims": window_axes, "insertedWindowDims": inserted, "scatterDimsToOperandDims": indexed}
    options |= {"indexVectorDim": axis, "updateComputationSubgraphIndex": 1}
    g.connect([x, picks, updates], [operator(g, name, [x, picks, updates], g.like(x), **options)])
    g.adjust = lambda x, picks, updates: [x, picks % 5 - 1, updates]
    for body in g.rng.permutation(["", "ADD", "MAXIMUM", "MINIMUM", "MULTIPLY"])[:2]:
        add_body(g, body and f"STABLEHLO_{body}")
    return g.content()


@case("STABLEHLO_PAD DILATE", "float32")
def dilation(g, name):
    shape = g.between(3, 5, rank := g.between(1, 3))
    x, filling = g.tensor(shape, g.dtype), g.tensor([], g.dtype)
    if name == "DILATE":
        return g.done([x, filling], g.operator(name, [x, g.integers(g.between(1, 3, rank)), filling], g.like(x)))
    options = {"edgePaddingLow": g.between(-2, 2, rank), "edgePaddingHigh": g.between(-1, 2, rank)}
    y = operator(g, name, [x, filling], g.like(x), interiorPadding=g.between(0, 2, rank), **options)
    return g.done([x, filling], y)


@case("REDUCE_WINDOW STABLEHLO_REDUCE_WINDOW", "float32")
def windows(g, name):
    shape = g.between(6, 8, rank := g.between(1, 3))
    x, start = g.tensor(shape, g.dtype), g.tensor([], g.dtype)
    window, strides, dilations = g.between(1, 3, rank), g.between(1, 2, rank), g.between(1, 2, rank)
    if name == "REDUCE_WINDOW":
        inputs = [x, start, *(g.integers(each, dtype="int64") for each in (window, strides, dilations))]
        function = g.between(3 if g.dtype == "bool" else 1, 6)
        return g.done([x, start], operator(g, name, inputs, g.like(x), reduceFunction=function))
    options = {"windowDimensions": window, "windowStrides": strides, "windowDilations": dilations}
    options |= {"baseDilations": g.pick(None, g.between(1, 2, rank)), "bodySubgraphIndex": 1}
    options |= {"padding": np.c_[g.between(-1, 2, rank), g.between(0, 2, rank)].ravel().tolist()}
    g.connect([x, start], [operator(g, name, [x, start], g.like(x), **options)])
    bodies = ["STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", "STABLEHLO_MULTIPLY"]
    bodies = (
        ["LOGICAL_OR", "STABLEHLO_AND"] if g.dtype == "bool" else [*bodies, "MAXIMUM", "MUL"] if g.is_float else bodies
    )
    for body in g.rng.permutation(bodies)[:2]:
        add_body(g, body)
    return g.content()


@case("STABLEHLO_CASE", "float32")
def branches(g, name):
    number, x = g.tensor([], "int32"), g.tensor([2, 3], "float32")
    g.connect(
        [number, x], [operator(g, name, [number, x], g.tensor([2, 3], "float32"), branchSubgraphIndices=[1, 2, 3])]
    )
    g.adjust = lambda number, x: [number % 5 - 1, x]
    for each in "SIN", "COS", "ABS":
        add_function(
            g, [([2, 3], "float32")], lambda x, each=each: [g.operator(each, [x], g.tensor([2, 3], "float32"))]
        )
    return g.content()


@case("STABLEHLO_RNG_BIT_GENERATOR", "uint64")
def random_bits(g, name):
    algorithm = g.between(0, 2)
    shape = [2 if algorithm == 2 else g.between(2, 3)]
    state, bits = g.tensor(shape, "uint64"), g.tensor(g.shape(1, 2), g.pick("int32", "int64", "uint32", "uint64"))
    g.adjust = lambda state: [np.where(state % 3, state * np.uint64(0x9E3779B97F4A7C15), np.uint64(2**64 - 2))]
    return g.done([state], *operator(g, name, [state], [g.tensor(shape, "uint64"), bits], algorithm=algorithm))


@case("MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM", "float32")
def random_numbers(g, name):
    g.calls, shape = 3, [g.between(1, 3), g.between(3, 9)]
    x, seeds = g.tensor(shape, "float32"), {"seed": g.between(1, 2**62), "seed2": g.between(-(2**62), 9)}
    if name == "MULTINOMIAL":
        y = g.tensor([], g.pick("int32", "int64"))
        return g.done([x], operator(g, name, [x, g.integers(g.between(1, 9))], y, **seeds))
    noise = operator(g, name, [g.integers(shape)], g.like(x), **seeds)
    return g.done([x], g.operator("ADD", [x, noise], g.like(x)))
