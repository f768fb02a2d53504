"""A dynamic-range layer quantizes its rows as it loads them, and the product before it finds their ranges."""

from unittest import mock

import numpy as np
import pytest
import torch

from tflite_gpu_ops.backends.triton_kernels.heuristics import row_ranges
from tflite_gpu_ops.runtime.model import runner_of

from .support.attention import AttentionSketch
from .support.backends import HAS_GPU, load
from .support.litert import LiteRT, assert_same, run_alone
from .support.low_bit import blockwise, by_channel

ROWS, DEPTH = 66, 96  # a sample ends inside a tile
SAMPLES = 256 if HAS_GPU else 2  # enough rows for all processors


def layer(s, x, weights, **options):
    units = s.subgraph.tensors[weights].shape[0]
    inputs = [x, weights, s.weights((units,))]
    return s.operator_on("FULLY_CONNECTED", inputs, (*s.shapes[x][:-1], units), keepNumDims=True, **options)


def given(s, rows):
    return s.input((1, rows, DEPTH))


def after_gelu(s, rows):
    return s.unary("GELU", layer(s, s.input((1, rows, 32)), by_channel(s, (DEPTH, 32), 4)[0]))


def after_attention(s, rows):
    q, k, v = (s.transpose(s.input((1, length, 4, 24)), [0, 2, 1, 3]) for length in (rows, 20, 20))
    return s.reshape(s.transpose(s.attended(q, k, v), [0, 2, 1, 3]), (1, rows, DEPTH))


def symmetric(s, x, units=40):
    return layer(s, x, s.constant(s.rng.integers(-127, 128, (units, DEPTH), np.int8), 0.02))


def asymmetric(s, x):
    return layer(s, x, by_channel(s, (40, DEPTH), 4)[0], asymmetricQuantizeInputs=True)


def in_blocks(s, x):
    return layer(s, x, blockwise(s, (40, DEPTH), 4, 32)[0])


def wide(s, x):
    """Two programs share the columns, and the second has spare ones."""
    return symmetric(s, x, 300)


def network(make_rows, rows, reader=None):
    s = AttentionSketch(0, "float32")
    x, s.rng = make_rows(s, rows), np.random.default_rng(1)
    return s.finish(reader(s, x) if reader else x)


def run(content, inputs, **options):
    """The last two samples' result, and the launches of the last step."""
    with mock.patch.object(row_ranges, "_LEAST_WEIGHTS", 0):
        model = load(content, "triton", **options)
        *_, last = runner_of(model).declared_program.kernels(len(inputs[0])).values()
        return model(*map(torch.from_numpy, inputs))[-2:].cpu(), last.specs


def check(make_rows, rows, reader, arithmetic, samples):
    """LiteRT's layer gets our floats, so it must give the very same result, but for the order of a float sum."""
    inputs = LiteRT(network(make_rows, rows)).random_inputs(np.random.default_rng(0), samples)
    floats = inputs[0] if make_rows is given else run(network(make_rows, rows), inputs, arithmetic=arithmetic)[0]
    got, launches = run(network(make_rows, rows, reader), inputs, arithmetic=arithmetic)
    ((want,),) = run_alone(arithmetic, network(given, rows, reader), [[np.asarray(floats)]])
    assert_same(got, want, 1e-5 * (reader is in_blocks))
    return launches


@pytest.mark.parametrize(
    ("make_rows", "reader", "arithmetic"),
    [
        (after_gelu, wide, "reference"),
        (after_attention, asymmetric, "reference"),
        (after_attention, symmetric, "xnnpack"),
    ],
)
def test_many_rows_are_quantized_as_litert_does(make_rows, reader, arithmetic):
    _, last = check(make_rows, ROWS, reader, arithmetic, SAMPLES)
    assert last.source == "row_ranges.quantizing_layer"
    assert last.constants["shares"] == 1 + (reader is wide)


@pytest.mark.parametrize(
    ("make_rows", "reader", "arithmetic"),
    [
        (after_gelu, in_blocks, "xnnpack"),
        (after_attention, symmetric, "reference"),
        (given, asymmetric, "reference"),
    ],
)
def test_a_layer_of_one_row_finds_its_range_itself(make_rows, reader, arithmetic):
    *product, last = check(make_rows, 1, reader, arithmetic, 1)
    assert last.constants["scans"]
    assert len(product) == (make_rows is not given)


@pytest.mark.parametrize(
    ("rows", "reader", "samples", "options"),
    [(ROWS, asymmetric, SAMPLES, {"precision": "float16"}), (1, in_blocks, 1, {"arithmetic": "xnnpack"})],
)
def test_a_launch_of_its_own_gives_the_same_bits(rows, reader, samples, options):
    content = network(after_gelu, rows, reader)
    inputs = LiteRT(network(after_gelu, rows)).random_inputs(np.random.default_rng(0), samples)
    want, together = run(content, inputs, **options)
    with mock.patch.object(row_ranges, "choose_form", return_value=None):
        got, apart = run(content, inputs, **options)
    assert torch.equal(got, want)
    assert (len(together), len(apart)) == (2, 3)
