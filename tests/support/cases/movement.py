import math

import numpy as np

from ..litert import random_array
from .registry import MOVED, NUMBERS, case


def moved(g, name, shape, *more, **options):
    x = g.activation(shape, 0.1)
    return g.done([x], g.operator(name, [x, *more], g.like(x), **options))


def axis_of(g, shape):
    return g.between(-len(shape), len(shape) - 1)


@case("RESHAPE", MOVED)
def reshape(g, name):
    return moved(g, name, (2, 3, 4), g.integers(g.pick([6, -1], [24], [1, 2, 12])))


@case("RESHAPE", "float32")
def reshape_by_option(g, name):
    return moved(g, name, (2, 3, 4), newShape=g.pick([6, -1], [24], [1, 2, 12]))


@case("SQUEEZE", MOVED)
def squeeze(g, name):
    return moved(g, name, (1, 3, 1, 2, 1), squeezeDims=g.pick([], [0], [-1, 2]))


@case("EXPAND_DIMS", MOVED)
def expand_dims(g, name):
    return moved(g, name, (2, 3), g.integers([g.between(-3, 2)]))


@case("TRANSPOSE", MOVED)
def transpose(g, name):
    shape = g.shape(2, 5)
    return moved(g, name, shape, g.integers(g.rng.permutation(len(shape))))


@case("REVERSE_V2", MOVED)
def reverse(g, name):
    shape = g.shape(2)
    return moved(g, name, shape, g.integers(g.pick([axis_of(g, shape)], [0, 1])))


@case("TILE", "float32 int8 uint8 int32 int64 bool")
def tile(g, name):
    shape = g.shape(1, 5)
    return moved(g, name, shape, g.integers(g.between(1, 3, len(shape)), dtype=g.pick("int32", "int64")))


@case("BROADCAST_TO", MOVED)
def broadcast_to(g, name):
    shape = g.shape(2, 5)
    return moved(g, name, [g.pick(size, 1) for size in shape[1:]], g.integers(shape))


@case("SLICE", MOVED)
def slice_(g, name):
    shape = g.shape(1, 5)
    begins = [g.between(0, size - 1) for size in shape]
    sizes = [g.pick(-1, g.between(1, size - begin)) for size, begin in zip(shape, begins, strict=True)]
    return moved(g, name, shape, g.integers(begins), g.integers(sizes))


@case("STRIDED_SLICE", MOVED)
def strided_slice(g, name):
    shape = g.between(4, 7, g.between(1, 4))
    steps = [g.pick(1, 1, 2, -1, -3) for _ in shape]
    bounds = [(g.pick(0, 1, -4, -99), g.pick(3, -1, 99))[:: 1 if step > 0 else -1] for step in steps]
    masks = {f"{kind}Mask": g.between(0, 2 ** len(shape) - 1) for kind in ("begin", "end")}
    special, at = g.pick(None, "shrinkAxisMask", "newAxisMask", "ellipsisMask"), g.between(0, len(shape) - 1)
    if special:
        masks[special], steps[at], bounds[at] = 1 << at, 1, g.pick((-1, 0), (2, 3))
    return moved(g, name, shape, *map(g.integers, (*zip(*bounds, strict=True), steps)), **masks)


@case("SPLIT SPLIT_V", "float32 int8 uint8 int16 int32")
@case("UNPACK", "float32 int8 uint8 int16 int32 bool")
def split(g, name):
    shape, count = g.shape(), g.between(2, 3)
    axis = axis_of(g, shape)
    shape[axis] = count if name == "UNPACK" else 2 * count
    x = g.activation(shape, 0.1)
    inputs, options = [x], {"num": count, "axis": axis} if name == "UNPACK" else {"numSplits": count}
    if name == "SPLIT":
        inputs = [g.integers(axis), x]
    elif name == "SPLIT_V":
        inputs = [x, g.integers([1, -1, 3][:count]), g.integers(axis)]
    return g.done([x], *g.operator(name, inputs, [g.like(x) for _ in range(count)], **options))


@case("CONCATENATION", MOVED)
@case("PACK", NUMBERS)
def join(g, name):
    shape, count = g.shape(), g.between(2, 4)
    axis, first = axis_of(g, shape), g.activation(shape, 0.1)
    rescales = g.dtype == "uint8" and name == "CONCATENATION"
    inputs = [first, *(g.activation([], g.scale(0.07)) if rescales else g.like(first) for _ in range(count - 1))]
    for x in inputs[1:]:
        g.subgraph.tensors[x].shape = list(shape)
        g.subgraph.tensors[x].shape[axis] = shape[axis] if name == "PACK" else g.between(1, 4)
    joined = list(inputs)
    if g.pick(False, False, True):
        joined.append(g.constant(random_array(g.rng, shape, g.dtype)))
        g.subgraph.tensors[joined[-1]].quantization = g.subgraph.tensors[first].quantization
    options = {"valuesCount": len(joined)} if name == "PACK" else {}
    return g.done(inputs, g.operator(name, joined, g.like(first), axis=axis, **options))


@case("PAD PADV2", NUMBERS)
@case("MIRROR_PAD", NUMBERS)
def pad(g, name):
    shape = g.between(3, 5, g.between(1, 4))
    x, pads = g.activation(shape, 0.1), g.integers(g.between(0, 2, (len(shape), 2)))
    if name == "PADV2":
        fill = g.like(x)
        return g.done([x, fill], g.operator(name, [x, pads, fill], g.like(x)))
    return g.done(
        [x], g.operator(name, [x, pads], g.like(x), **({"mode": g.between(0, 1)} if "MIRROR" in name else {}))
    )


@case("SPACE_TO_DEPTH DEPTH_TO_SPACE", "float32 int8 uint8 int32 int64")
def blocks(g, name):
    block = g.between(2, 3)
    return moved(g, name, (g.between(1, 2), block, 2 * block, 2 * block**2), blockSize=block)


@case("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", NUMBERS)
def batches(g, name):
    blocks = g.between(1, 3, g.pick(1, 2, 2))
    pads = [(g.between(0, block), 0) for block in blocks]
    pads = [(before, block - before) for block, (before, _) in zip(blocks, pads, strict=True)]
    images = g.between(1, 2) * (math.prod(blocks) if name == "BATCH_TO_SPACE_ND" else 1)
    return moved(g, name, (images, *(2 * block for block in blocks), 3), g.integers(blocks), g.integers(pads))


@case("GATHER", MOVED)
def gather(g, name):
    shape = g.shape()
    axis = axis_of(g, shape)
    shared = g.between(0, axis % len(shape))
    x, indices = g.activation(shape, 0.1), g.tensor(shape[:shared] + g.shape(0, 2), g.pick("int32", "int32", "int64"))
    g.adjust = lambda x, indices: [x, indices % shape[axis]]
    return g.done([x, indices], g.operator(name, [x, indices], g.like(x), axis=axis, batchDims=shared))


@case("GATHER_ND", MOVED)
def gather_nd(g, name):
    shape = g.shape()
    depth = g.between(1, len(shape))
    x, indices = g.activation(shape, 0.1), g.tensor([*g.shape(1, 2), depth], "int32")
    g.adjust = lambda x, indices: [x, indices % np.int32(shape[:depth])]
    return g.done([x, indices], g.operator(name, [x, indices], g.like(x)))


@case("EMBEDDING_LOOKUP", "float32 int8")
def embedding_lookup(g, name):
    indices, is_hybrid = g.tensor([5], "int32"), not g.is_float and g.pick(True, True, False)
    scales = None if g.is_float else [g.scale(0.1) for _ in range(g.pick(1, 9) if is_hybrid else 1)]
    table = g.constant(random_array(g.rng, (9, 6), g.dtype), scales)
    g.adjust = lambda indices: [indices % 9]
    return g.done(
        [indices], g.operator(name, [indices, table], g.tensor([], "float32") if is_hybrid else g.like(table))
    )


@case("ONE_HOT", "float32 int8 uint8 int32 int64 bool")
def one_hot(g, name):
    shape = g.shape(0, 3)
    indices, (on, off) = (
        g.tensor(shape, g.pick("int32", "int64")),
        (g.integers(value, dtype=g.dtype) for value in (5, 0)),
    )
    g.adjust = lambda indices: [indices % 8 - 1]
    inputs = [indices, g.integers(6), on, off]
    return g.done([indices], g.operator(name, inputs, g.tensor([], g.dtype), axis=g.between(-1, len(shape))))


@case("DYNAMIC_UPDATE_SLICE", "float32 int8 int32 bool")
def dynamic_update_slice(g, name):
    shape = g.shape()
    inputs = [
        g.tensor(shape, g.dtype),
        g.tensor([g.between(1, size) for size in shape], g.dtype),
        g.tensor([len(shape)], "int32"),
    ]
    g.adjust = lambda x, update, starts: [x, update, starts % 7 - 1]
    return g.done(inputs, g.operator(name, inputs, g.like(inputs[0])))


@case("SHAPE RANK", "float32 int8 int32")
@case("ZEROS_LIKE", "float32 int32 int64")
def of_the_shape(g, name):
    x = g.activation(g.shape(), 0.1)
    options = {"outType": 2} if name == "SHAPE" else {}
    return g.done([x], g.operator(name, [x], g.like(x) if name == "ZEROS_LIKE" else g.tensor([], "int32"), **options))


@case("FILL", "float32 int8 int16 int32 int64 bool")
def fill(g, name):
    value = g.activation([], 0.1)
    return g.done([value], g.operator(name, [g.integers(g.shape()), value], g.like(value)))


@case("BROADCAST_ARGS", "int32 int64")
def broadcast_args(g, name):
    inputs = [g.tensor([3], g.dtype), g.tensor([2], g.dtype)]
    g.adjust = lambda a, b: [a % 3 + 1, np.where(b > 0, 1, a[:, 1:] % 3 + 1).astype(b.dtype)]
    return g.done(inputs, g.operator(name, inputs, g.tensor([], g.dtype)))


@case("RANGE", "float32 int32 int64")
def range_(g, name):
    x, bounds = g.tensor([1], g.dtype), g.pick((0, 7, 1), (9, -4, -3), (1.5, 4, 0.3 if g.is_float else 2))
    values = g.operator(name, [g.integers(bound, dtype=g.dtype) for bound in bounds], g.like(x))
    return g.done([x], g.operator("ADD", [x, values], g.like(x)))


@case("WHERE", "bool float32 int32")
def where(g, name):
    x = g.tensor((3, 4), g.dtype)
    g.adjust = lambda x: [
        g.rng.permuted(np.tile(np.arange(12) % 3, (len(x), 1)), axis=1).reshape(x.shape).astype(x.dtype)
    ]
    return g.done([x], g.operator(name, [x], g.tensor([], "int64")))
