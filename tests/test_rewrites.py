"""Steps that vanish from a graph, with LiteRT's results as before."""

import numpy as np
import pytest

import tflite_gpu_ops as tgo

from .support.generators import DTYPES, Generator, added
from .support.litert import check_against_litert, random_array
from .support.networks import SAME

VALID = SAME | {"padding": "VALID"}


def kernels(content):
    """Those of plain torch, after a comparison with LiteRT."""
    return [name.removeprefix("reference.") for name in check_against_litert(content, "reference")]


def depthwise(g, x, **options):
    return g.filtered("DEPTHWISE_CONV_2D", x, (1, 3, 3, 8), 3, depthMultiplier=1, **options)


def padded(g, x, pads):
    return g.operator("PAD", [x, g.integers(pads)], g.like(x))


@pytest.mark.parametrize(
    ("dtype", "backend"),
    [
        *((dtype, backend) for dtype in ("float32", "uint8") for backend in ("reference", "triton")),
        *(pytest.param(dtype, "opencl", marks=pytest.mark.opencl) for dtype in ("float32", "uint8")),
        ("uint8", "cuda"),
    ],
)
def test_padding_becomes_that_of_each_convolution_that_reads_it(dtype, backend):
    g = Generator(0, dtype)
    x = g.activation((1, 5, 6, 8), 0.05)
    y = padded(g, x, [[0, 0], [4, 1], [0, 3], [0, 0]])  # wider than the kernels
    content = g.done([x], depthwise(g, y, **VALID | {"strideH": 2}), g.filtered("CONV_2D", y, (8, 3, 2, 8), **SAME))
    assert [name for name in check_against_litert(content, backend) if "pad" in name] == []


def test_other_padding_stays():
    g = Generator(0, "float32")
    x = g.activation((1, 5, 6, 6), 0.05)
    of_channels = padded(g, x, [[0, 0], [1, 1], [1, 1], [0, 2]])
    of_ones = g.operator(
        "PADV2", [x, g.integers([[0, 0], [1, 1], [0, 0], [0, 0]]), g.integers(1, dtype="f4")], g.like(x)
    )
    content = g.done([x], depthwise(g, of_channels, **VALID), g.filtered("CONV_2D", of_ones, (4, 3, 3, 6), **VALID))
    assert sorted(kernels(content)) == ["convolution", "convolution", "pad", "pad"]


@pytest.mark.parametrize(
    ("pool", "activation", "fill", "before", "stays"),
    [
        ("MAX_POOL_2D", "NONE", -128, 1, False),
        ("MAX_POOL_2D", "RELU", -127, 2, False),
        ("MAX_POOL_2D", "NONE", -127, 1, True),
        ("MAX_POOL_2D", "NONE", -128, 3, True),
        ("AVERAGE_POOL_2D", "NONE", -128, 1, True),
    ],
)
def test_a_maximum_needs_no_padding_that_is_below_its_values(pool, activation, fill, before, stays):
    g = Generator(0, "int8")
    x = g.activation((1, 5, 6, 8), 0.05)
    y = depthwise(g, x, **SAME | {"fusedActivationFunction": activation})
    quantization = g.subgraph.tensors[y].quantization
    quantization.zeroPoint = [-20]
    filler = g.constant(np.int8(fill), quantization.scale, -20)
    y = g.operator("PADV2", [y, g.integers([[0, 0], [before, 1], [1, 2], [0, 0]]), filler], g.like(y))
    y = g.operator(pool, [y], g.like(y), filterHeight=3, filterWidth=3, **VALID | {"strideH": 2})
    assert ("pad" in kernels(g.done([x], y))) == stays


def atrous(dtype, blocks, gathered=None, images=1, options=VALID):
    g, size = Generator(1, dtype), (7, 10)
    x = g.activation((images, *size, 8), 0.05)
    crops = [(0, -n % block) for n, block in zip(size, blocks, strict=True)]
    pads = [(block, block + crop) for block, (_, crop) in zip(blocks, crops, strict=True)]
    spread = g.operator("SPACE_TO_BATCH_ND", [x, g.integers(blocks), g.integers(pads)], g.like(x))
    y = depthwise(g, spread, **options)
    return g.done(
        [x], g.operator("BATCH_TO_SPACE_ND", [y, g.integers(gathered or blocks), g.integers(crops)], g.like(y))
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("blocks", "images", "options"), [((2, 2), 1, VALID), ((3, 4), 2, VALID), ((1, 3), 1, SAME)])
def test_space_to_batch_becomes_dilation(blocks, images, options, dtype):
    assert kernels(atrous(dtype, blocks, images=images, options=options)) == ["convolution"]


def test_blocks_that_are_gathered_otherwise_stay():
    assert kernels(atrous("int8", (2, 3), gathered=(3, 2))) == ["fused_pointwise", "convolution", "fused_pointwise"]


def test_transposes_cancel():
    g = Generator(0, "int8")
    x = g.activation((2, 3, 4, 5), 0.05)
    y = g.operator("TRANSPOSE", [x, g.integers(0, 3, 1, 2)], g.like(x))
    y = g.operator("RESHAPE", [y, g.integers(2, 5, 12)], g.like(x))
    assert kernels(g.done([x], g.operator("TRANSPOSE", [y, g.integers(0, 2, 1)], g.like(x)))) == []


MOVES = {
    "slice": ("SLICE", [0, 1, 0], [2, 2, 2]),
    "transpose": ("TRANSPOSE", [2, 0, 1]),
    "reverse": ("REVERSE_V2", [1]),
    "tile": ("TILE", [1, 2, 1]),
    "reshape": ("RESHAPE", [2, -1, 2]),
    "reshape_again": ("RESHAPE", [4, -1, 3]),
}


@pytest.mark.parametrize(
    "moves",
    [
        "transpose transpose",
        "transpose slice",
        "slice reverse",
        "transpose tile",
        "reverse transpose slice transpose",
        "reverse reshape transpose",
        "reverse reshape reshape_again reshape transpose",
    ],
)
def test_moves_in_a_row_are_one_copy(moves):
    g = Generator(0, "int8")
    y = x = g.activation((4, 3, 6), 0.05)
    for name, *arguments in map(MOVES.get, moves.split()):
        y = g.operator(name, [y, *map(g.integers, arguments)], g.like(x))
    assert len(kernels(g.done([x], y))) == 1


def test_reshapes_in_a_row_are_one_step():
    g = Generator(0, "int8")
    y = x = g.activation((4, 3, 6), 0.05)
    for shape in (12, 6), (72,), (8, 9):
        y = g.operator("RESHAPE", [y, g.integers(shape)], g.like(x))
    content = g.done([x], y)
    assert kernels(content) == []
    assert [step.operators for step in tgo.load(content).steps()] == [("RESHAPE",) * 3]


@pytest.mark.parametrize("seed", range(150))
def test_any_chain_of_moves_keeps_its_result(seed):
    g = Generator(seed, "int8")
    y = x = g.activation(shape := [g.pick(2, 3, 4, 6) for _ in range(3)], 0.05)
    copies = 0
    for _ in range(4):
        name, order = g.pick("TRANSPOSE", "RESHAPE", "SLICE", "REVERSE_V2", "TILE"), g.rng.permutation(3).tolist()
        copies += name != "RESHAPE"
        if name == "SLICE":
            starts = [g.between(0, size // 2) for size in shape]
            arguments = starts, shape = starts, [g.between(1, n - at) for n, at in zip(shape, starts, strict=True)]
        elif name == "TILE":
            arguments = ([g.pick(1, 2) for _ in shape],)
            shape = np.multiply(shape, arguments[0]).tolist()
        elif name == "REVERSE_V2":
            arguments = (order[:1],)
        else:
            shape = [shape[axis] for axis in order]
            arguments = (order if name == "TRANSPOSE" else shape,)
        y = g.operator(name, [y, *map(g.integers, arguments)], g.like(x))
    assert len(kernels(g.done([x], y))) <= copies


def test_floats_between_bytes_become_a_table():
    g = Generator(0, "int8")
    x = g.tensor((1, 256), "uint8")
    y = g.operator("SQRT", [g.operator("CAST", [x], g.tensor([], "float32"))], g.tensor([], "float32"))
    y = g.operator("QUANTIZE", [y], g.tensor([], "int8", 1 / 16, -128))
    y = g.operator("SUB", [y, g.constant(np.full((1, 1), 9, np.int8), 0.1)], g.tensor([], "int8", 0.07, -90))
    content = g.done([x], y)
    assert check_against_litert(content, "reference", [np.arange(256, dtype=np.uint8)[None, None]]) == [
        "reference.table"
    ]


def test_a_round_trip_through_floats_leaves_one_selection():
    g = Generator(0, "int8")
    x = g.activation((1, 4, 5, 3), 0.05)
    y = g.operator("DEQUANTIZE", [x], g.tensor([], "float32"))
    y = g.operator("RESIZE_NEAREST_NEIGHBOR", [y, g.integers(9, 7)], g.tensor([], "float32"))
    y = g.operator("MIRROR_PAD", [y, g.integers([[0, 0], [2, 1], [1, 2], [0, 0]])], g.tensor([], "float32"))
    content = g.done([x], g.operator("QUANTIZE", [y], g.like(x)))
    assert kernels(content) == ["take"]
    assert "+".join("+".join(step.operators) for step in tgo.load(content).steps()).count("QUANTIZE") == 2


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_resize_to_the_same_size_vanishes(dtype):
    g = Generator(0, dtype)
    x = g.activation((1, 4, 5, 3), 0.05)
    assert kernels(g.done([x], g.operator("RESIZE_BILINEAR", [x, g.integers(4, 5)], g.like(x)))) == []


def joined(g, parts, axis):
    for part in parts[1:]:
        g.subgraph.tensors[part].quantization = g.subgraph.tensors[parts[0]].quantization
    return g.operator("CONCATENATION", parts, g.like(parts[0]), axis=axis)


@pytest.mark.parametrize("backend", ["triton", "cuda"])
@pytest.mark.parametrize(("axis", "channels"), [(3, 20), (1, 8), (2, 8), (0, 8)])
def test_convolutions_write_straight_into_a_concatenation(axis, channels, backend):
    g = Generator(0, "int8")
    x = g.activation((2, 3, 5, 8), 0.05)
    y = joined(g, [g.filtered("CONV_2D", x, (channels, 1, 1, 8), **SAME), depthwise(g, x, **SAME)], axis)
    content = g.done([x], g.operator("LOGISTIC", [y], g.tensor([], "int8", 1 / 256, -128)))
    assert check_against_litert(content, backend) == [f"{backend}.convolution", f"{backend}.depthwise"]


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_part_that_others_read_is_copied_into_a_concatenation(dtype):
    g = Generator(0, dtype)
    x, small = g.activation((1, 4, 6, 8), 0.05), g.activation((1, 2, 3, 8), 0.05)
    g.subgraph.tensors[small].quantization = g.subgraph.tensors[x].quantization
    parts = [
        x,
        g.operator("MAX_POOL_2D", [x], g.like(x), filterHeight=3, filterWidth=3, **SAME),
        g.operator("RESIZE_BILINEAR", [small, g.integers(4, 6)], g.like(x)),
        padded(g, small, [[0, 0], [1, 1], [3, 0], [0, 0]]),
        g.operator("MAXIMUM", [x, g.constant(random_array(g.rng, 8, dtype), g.scale_of(x))], g.like(x)),
        added(g, x, x),
    ]
    ran = check_against_litert(g.done([x, small], joined(g, parts, 3)), "triton")
    # The copy, the maximum and the sum read one tensor, and so do the resize and the padding.
    assert sorted(ran) == ["triton.fused_pointwise", "triton.fused_pointwise", "triton.pool"]
