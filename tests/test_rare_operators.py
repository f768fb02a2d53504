"""Scatters, searches, StableHLO and the other operators that few models have: their types, sizes and bad values."""

import itertools

import numpy as np
import pytest
import torch
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer import BadValueError
from tflite_gpu_ops.importer.table import ANY, LOWERINGS

from .support.backends import each_general_backend, load
from .support.cases import CASES, rearranging, scattering, stablehlo
from .support.cases.option_tables import operator
from .support.generators import Generator
from .support.litert import LiteRT, as_tuple, assert_same, check_against_litert, random_array, run_alone, runtime_for
from .test_free_axis import resized, samples_in
from .test_operator_codes import litert_knows

NAN, INF = np.nan, np.inf
ON_STRINGS = {"HASHTABLE", "HASHTABLE_FIND", "HASHTABLE_IMPORT", "HASHTABLE_SIZE", "SKIP_GRAM"}


def test_whatever_litert_has_a_kernel_for_is_lowered_or_needs_strings():
    names = {name for name in vars(schema.BuiltinOperator) if name.isupper()} - {"CUSTOM", *LOWERINGS}
    assert {name for name in names if litert_knows(name, 1)} == ON_STRINGS


@pytest.mark.parametrize(
    "name",
    [
        *("builtin_suppression", "embedding_bag", "fake_quant_left_in", "fused_bidirectional_lstm", "video_conv_3d"),
        *("local_response_norm", "reverse_sequence_lengths", "scatter_to_grid", "stablehlo_scatter_cache"),
    ],
)
def test_a_reported_case(data, name):
    path = data / "reports" / f"missing_{name}.tflite"
    model, arrays = tgo.load(path), np.load(path.with_suffix(".npz"))
    results = as_tuple(model(*(torch.from_numpy(arrays[f"in{i}"]) for i in range(len(model.inputs)))))
    for got, want in zip(results, sorted(key for key in arrays if key.startswith("want")), strict=True):
        assert_same(got, arrays[want])


def any_values(rng, shape, dtype):
    """Integers of every size, so that signs and overflow show."""
    dtype = np.dtype(str(dtype).removeprefix("torch."))
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "c":
        return rng.standard_normal((*shape, 2), np.float32).view(dtype)[..., 0]
    return random_array(rng, shape, dtype)


def check_case(g, content, backend="reference", tolerance=1e-5):
    model = load(content, backend)
    inputs = list(g.adjust(*(any_values(g.rng, (2, *x.shape), x.dtype) for x in model.inputs)))
    for pair in zip(as_tuple(model(*map(torch.from_numpy, inputs))), LiteRT(content).run(inputs), strict=True):
        assert_same(*pair, tolerance)


def other_types():
    """Each type that a lowering takes, where its case is written for any."""
    modules = [module.__name__ for module in (rearranging, scattering, stablehlo)]
    for (name, own, _), make in CASES.items():
        if make.__module__ in modules and name != "BITCAST" and not name.startswith("RANDOM"):
            kinds = {types[0] for types in LOWERINGS[name].types or ()} - {own}
            yield from (pytest.param(name, kind, make, id=f"{name}-{kind}") for kind in sorted(kinds))


@pytest.mark.parametrize(("name", "dtype", "make"), list(other_types()))
def test_each_type(name, dtype, make):
    for seed in range(3 if "SCATTER" in name or "WINDOW" in name else 1):
        g = Generator(seed, dtype)
        check_case(g, make(g, name), tolerance=2e-3 if (name, dtype) == ("STABLEHLO_SCATTER", "float16") else 1e-5)


def test_a_bitcast_from_and_to_each_type():
    for source, result in [*itertools.product(ANY, ["uint8", "int64"]), *itertools.product(["int16", "uint32"], ANY)]:
        if result == "bool":
            continue
        g = Generator(0, source)
        model = tgo.load(rearranging.bitcast(g, "BITCAST", result))
        x = any_values(g.rng, model.inputs[0].shape, source)
        got = model(torch.from_numpy(x))
        assert_same(got, x.ravel().view(result).reshape(got.shape), 0)


@each_general_backend
def test_a_bitcast_keeps_every_float16_that_is_a_number(backend):
    g, every = Generator(0, "float16"), np.arange(2**16, dtype=np.uint16)[::7].view(np.float16)
    numbers = np.append(every[~np.isnan(every)], np.float16([INF, -INF, -0.0]))
    halves, bits = g.tensor(numbers.shape, "float16"), g.tensor(numbers.shape, "int16")
    results = [g.operator("BITCAST", [x], g.tensor([], kind)) for x, kind in ((halves, "int16"), (bits, "float16"))]
    for got in load(g.done([halves, bits], *results), backend)(*map(torch.from_numpy, (numbers, numbers.view("i2")))):
        assert got.cpu().numpy().tobytes() == numbers.tobytes()


@pytest.mark.parametrize("row_size", [3, 4, 12, 13, 28, 29, 60, 61, 125])
def test_a_projection_hashes_rows_of_any_length(row_size):
    g = Generator(row_size, "uint8")
    check_case(g, scattering.projection(g, "LSH_PROJECTION", row_size))


def one_operator(name, inputs, results, **options):
    """Arrays are the model's inputs, and lists or numbers are constants of int32."""
    g = Generator(0, "float32")
    tensors = [g.tensor(x.shape, x.dtype) if isinstance(x, np.ndarray) else g.integers(x) for x in inputs]
    fed = [(tensor, x) for tensor, x in zip(tensors, inputs, strict=True) if isinstance(x, np.ndarray)]
    body = options.pop("body", None)
    g.connect([tensor for tensor, _ in fed], operator(g, name, tensors, [g.tensor([], y) for y in results], **options))
    if body is not None:
        stablehlo.add_body(g, body)
    return g.content(), [x[None] for _, x in fed]


def floats(*values):
    return np.array(values[0] if len(values) == 1 else values, np.float32)


def integers(*values):
    return np.array(values[0] if len(values) == 1 else values, np.int32)


def sprinkled(*shape):
    rng = np.random.default_rng(0)
    return np.where(rng.random(shape) < 0.2, rng.choice([NAN, NAN, INF, -INF], shape), rng.normal(size=shape)).astype(
        "f4"
    )


ROWS = {"updateWindowDims": [1], "insertedWindowDims": [0], "scatterDimsToOperandDims": [0], "indexVectorDim": 1}
ROWS |= {"updateComputationSubgraphIndex": 1}
BODIES = "", "STABLEHLO_ADD", "STABLEHLO_MAXIMUM", "STABLEHLO_MINIMUM", "STABLEHLO_MULTIPLY"


def scatters(height, count, width):
    """Some rows get several updates, some none, and some updates are left out."""
    ids = np.random.default_rng(0).integers(-1, height, count, np.int32)
    for kind in "MAX", "MIN", "PROD", "SUM":
        yield one_operator(f"UNSORTED_SEGMENT_{kind}", [sprinkled(count, width), ids, height], ["float32"])
    for body in BODIES:
        operands = [sprinkled(height, width), ids[:, None] + 1, sprinkled(count, width)[::-1].copy()]
        yield one_operator("STABLEHLO_SCATTER", operands, ["float32"], body=body, **ROWS)
    for dtype in "int8", "bool", "int64":
        updates = any_values(np.random.default_rng(0), (count, width), dtype)
        yield one_operator("SCATTER_ND", [abs(ids[:, None]), updates, [height, width]], [dtype])


def test_a_small_scatter_is_a_search():
    for content, inputs in scatters(20, 25, 3):
        assert not any("reference" in step.backend for step in load(content, "triton").steps())
        check_against_litert(content, "reference", inputs)


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.plain_torch("some")
@pytest.mark.filterwarnings("error:.*batching rule")
def test_a_large_scatter_takes_no_square_of_time(backend):
    for content, inputs in scatters(20_000, 25_000, 2):
        check_against_litert(content, backend, [np.concatenate([x, x[:, ::-1]]) for x in inputs])


def test_a_large_scatter_converts():
    for content, inputs in itertools.islice(scatters(900, 800, 2), 3, 6):
        assert_same(tgo.to_torch(content)(*map(torch.from_numpy, inputs)), LiteRT(content).run(inputs)[0])


def test_indices_may_leave_out_an_axis_of_one_coordinate():
    """LiteRT reads past their shape then, so it gets the axis."""
    x, picks, updates = sprinkled(3, 2), integers(2, 0), floats([[1, 2], [3, 4]])
    content, inputs = one_operator("STABLEHLO_SCATTER", [x, picks, updates], ["float32"], body="", **ROWS)
    whole, spelled = one_operator("STABLEHLO_SCATTER", [x, picks[:, None], updates], ["float32"], body="", **ROWS)
    assert_same(tgo.load(content)(*map(torch.from_numpy, inputs)), LiteRT(whole).run(spelled)[0])


def test_many_segments_that_are_known_have_a_kernel():
    content, inputs = one_operator("SEGMENT_SUM", [sprinkled(6000, 2), (np.arange(6000) // 3).tolist()], ["float32"])
    assert {step.backend for step in load(content, "triton").steps() if step.kernel != "view"} == {"triton"}
    check_against_litert(content, "reference", inputs)


def extreme_windows(function, start):
    options = {"windowDimensions": [3], "padding": [1, 0], "bodySubgraphIndex": 1, "body": function}
    return "STABLEHLO_REDUCE_WINDOW", [sprinkled(90), floats(start)], ["float32"], options


BOXES = floats(
    [[0, 0, 2, 2], [2, 2, 0.5, 0], [1, 1, 1, 3], [NAN, 0, 2, 2], [0, 0, 2, NAN], [0, 0, INF, 1], [3, 3, 4, 4]]
)
NONE = np.zeros((0, 2), np.float32)
CORNERS = {
    "largest": ("STABLEHLO_MAXIMUM", [floats(NAN, 1, INF), floats(1, NAN, -INF)], ["float32"], {}),
    "least": ("STABLEHLO_MINIMUM", [floats(NAN, 1, INF), floats(1, NAN, -INF)], ["float32"], {}),
    "window's largest": extreme_windows("MAXIMUM", 0.5),
    "window's least": extreme_windows("MINIMUM", NAN),
    "buckets": ("BUCKETIZE", [floats(NAN, INF, -INF, -0.0, 1)], ["int32"], {"boundaries": [-INF, 0, 1, 1, INF]}),
    "no buckets": ("BUCKETIZE", [floats(1, 2)], ["int32"], {"boundaries": []}),
    "levels": ("FAKE_QUANT", [floats(NAN, INF, -INF, 0.25)], ["float32"], {"min": -1, "max": 6.5, "numBits": 4}),
    "responses": (
        "LOCAL_RESPONSE_NORMALIZATION",
        [sprinkled(1, 2, 5, 9)],
        ["float32"],
        {"radius": 2, "bias": 1, "alpha": 0.5, "beta": 0.75},
    ),
    "distinct": ("UNIQUE", [floats(3, 5, NAN, -0.0, 0, NAN, INF)], ["float32", "int32"], {}),
    "distinct from NaN": ("UNIQUE", [floats(NAN, 5, 3)], ["float32", "int32"], {}),
    "unsorted keys": ("HASHTABLE_LOOKUP", [integers(range(9)), [5, 1, 7, 3, 4, 8], sprinkled(6)], ["f4", "u1"], {}),
    "odd boxes": (
        "NON_MAX_SUPPRESSION_V5",
        [BOXES, floats(INF, 3, -1, 2, 2, 1, NAN), integers(9), floats(0.9), floats(-2), floats(0.5)],
        ["int32", "float32", "int32"],
        {},
    ),
    "no boxes": ("NON_MAX_SUPPRESSION_V4", [BOXES, -sprinkled(7), 0, floats(0.5), floats(0)], ["int32"] * 2, {}),
    "logits": ("MULTINOMIAL", [floats([[NAN, 1, INF, 0, -INF], [NAN] * 5]), 9], ["int32"], {"seed": 1}),
    "segments by the data": ("SEGMENT_SUM", [sprinkled(4, 2), integers(0, 0, 1, 2)], ["float32"], {}),
    "no segment's rows": ("UNSORTED_SEGMENT_MAX", [NONE, integers([]), 3], ["float32"], {}),
    "wide rows": ("EMBEDDING_LOOKUP", [integers(2, 0), np.uint32([[1], [2], [2**32 - 1]])], ["uint32"], {}),
    "no updates": ("SCATTER_ND", [np.zeros((0, 1), np.int32), NONE, [3, 2]], ["float32"], {}),
    "32 bits": ("LSH_PROJECTION", [sprinkled(3, 32), integers(5, 6, 7)], ["int32"], {"type": 1}),
    "cropped away": (
        "STABLEHLO_PAD",
        [sprinkled(2, 3), floats(0)],
        ["float32"],
        {"edgePaddingLow": [-3, 0], "edgePaddingHigh": [0, 0], "interiorPadding": [0, 0]},
    ),
    "volumes": (
        "CONV_3D",
        [sprinkled(1, 9, 3, 3, 1), floats(np.ones((2, 1, 1, 1, 2)))],
        ["float32"],
        {"strideD": 2, "strideH": 1, "strideW": 1},
    ),
    "spread volumes": (
        "CONV_3D_TRANSPOSE",
        [[1, 6, 4, 3, 2], floats(np.ones((3, 1, 2, 2, 1))), sprinkled(1, 3, 2, 3, 1)],
        ["float32"],
        {"strideD": 2, "strideH": 2, "strideW": 1},
    ),
}


@pytest.mark.parametrize("corner", CORNERS)
def test_nan_infinities_and_empty_tensors(corner):
    name, operands, results, options = CORNERS[corner]
    content, inputs = one_operator(name, operands, results, **options)
    for arithmetic in "reference", "xnnpack":
        check_against_litert(
            content, "reference", inputs, oracle=runtime_for(arithmetic, content), arithmetic=arithmetic
        )


def bag_inputs(ids, bags):
    return [integers(ids), integers([[bag, 0] for bag in bags]), [2, 3], floats(1, 2, 3), sprinkled(4, 2)]


BAD_VALUES = [
    ("SCATTER_ND", [integers([[0, 3]]), floats([1]), [4, 3]], {}, r"outside \[4, 3\]"),
    ("SCATTER_ND", [integers([[1, -1]]), floats([1]), [4, 3]], {}, r"outside \[4, 3\]"),
    ("SPARSE_TO_DENSE", [integers(1, 4), [4], floats(1, 2), floats(0)], {}, r"outside \[4\]"),
    ("SEGMENT_SUM", [floats(1, 2), integers(0, 2)], {}, "grow by at most 1"),
    ("SEGMENT_SUM", [floats(1, 2), integers(1, 1)], {}, "start at 0"),
    ("UNSORTED_SEGMENT_SUM", [floats(1, 2), integers(0, 3), 3], {}, "not below 3"),
    ("REVERSE_SEQUENCE", [sprinkled(2, 3), integers(4, 1)], {"seqDim": 1}, "above 3"),
    ("EMBEDDING_LOOKUP_SPARSE", bag_inputs([0, 4, 1], [0, 0, 1]), {}, "outside 0 to 3"),
]


@pytest.mark.parametrize(("name", "operands", "options", "message"), BAD_VALUES, ids=[row[0] for row in BAD_VALUES])
def test_a_value_that_stops_litert_raises(name, operands, options, message):
    content, inputs = one_operator(name, operands, ["float32"], **options)
    with pytest.raises(RuntimeError):
        LiteRT(content).run(inputs)
    with pytest.raises(BadValueError, match=f"{name}: .*{message}"):
        tgo.load(content)(*map(torch.from_numpy, inputs))


@pytest.mark.parametrize(("bags", "message"), [([0, 1, 0], "follow each other"), ([0, 1, 2], "outside the dense")])
def test_a_mean_of_bags_that_litert_would_spoil_raises(bags, message):
    content, inputs = one_operator("EMBEDDING_LOOKUP_SPARSE", bag_inputs([0, 1, 2], bags), ["float32"], combiner=1)
    with pytest.raises(BadValueError, match=message):
        tgo.load(content)(*map(torch.from_numpy, inputs))


def test_a_negative_sigma_raises():
    operands = [BOXES, sprinkled(7), 3, floats(0.5), floats(0), floats(-1)]
    content, inputs = one_operator("NON_MAX_SUPPRESSION_V5", operands, ["int32", "float32", "int32"])
    with pytest.raises(BadValueError, match="sigma is negative"):
        tgo.load(content)(*map(torch.from_numpy, inputs))


HUGE = 2**31 - 1
WIDE_WINDOW = {"windowDimensions": [2**16], "padding": [0, 2**17], "bodySubgraphIndex": 1, "body": "ADD"}
REFUSED = [
    ("RANDOM_UNIFORM", [[3]], {}, "no seed"),
    ("RANDOM_UNIFORM", [[HUGE, HUGE]], {"seed": 1}, "tensor_bytes"),
    ("SCATTER_ND", [integers([[0, 0]]), floats([1]), [HUGE, HUGE]], {}, "tensor_bytes"),
    ("UNSORTED_SEGMENT_SUM", [floats(1, 2), [0, 1], HUGE], {}, "tensor_bytes"),
    ("DILATE", [floats(1, 2), [HUGE], floats(0)], {}, "tensor_bytes"),
    ("STABLEHLO_REDUCE_WINDOW", [floats(1, 2), floats(0)], WIDE_WINDOW, "all its windows.*tensor_bytes"),
    ("STABLEHLO_REDUCE_WINDOW", [floats(1, 2), floats(0)], WIDE_WINDOW | {"body": "SUB"}, "its body .* not SUB"),
    ("STABLEHLO_ADD", [floats(1, 2), floats([1])], {}, "one shape"),
    ("FAKE_QUANT", [floats(1, 2)], {"max": 1, "numBits": 8, "narrowRange": True}, "no narrow range"),
]


@pytest.mark.parametrize(("name", "operands", "options", "message"), REFUSED, ids=[row[0] for row in REFUSED])
def test_a_refusal_names_its_cause(name, operands, options, message):
    with pytest.raises(tgo.ModelError, match=message):
        tgo.load(one_operator(name, operands, ["float32"], **options)[0])


def test_a_generator_starts_again_with_the_state():
    content = stablehlo.random_numbers(Generator(0, "float32"), "RANDOM_UNIFORM")
    model = tgo.load(content)
    x = np.zeros((2, *model.inputs[0].shape), np.float32)
    (first,), (second,) = run_alone("reference", content, [[x]] * 2)
    for _ in range(2):
        assert_same(model(torch.from_numpy(x)), first, 0)
        assert_same(model(torch.from_numpy(x)), second, 0)
        model.reset_state()


@pytest.mark.parametrize(
    ("name", "options", "samples"),
    [
        ("STABLEHLO_PAD", {"edgePaddingLow": [0, 1], "edgePaddingHigh": [0, 0], "interiorPadding": [0, 1]}, 5),
        ("STABLEHLO_PAD", {"edgePaddingLow": [1, 0], "edgePaddingHigh": [-1, 0], "interiorPadding": [0, 0]}, 1),
        ("STABLEHLO_REDUCE_WINDOW", {"windowDimensions": [1, 2], "bodySubgraphIndex": 1}, 5),
        ("STABLEHLO_REDUCE_WINDOW", {"windowDimensions": [2, 1], "padding": [0, 1, 0, 0], "bodySubgraphIndex": 1}, 1),
    ],
)
def test_rows_are_samples_unless_a_window_or_a_shift_crosses_them(name, options, samples):
    g = Generator(0, "float32")
    x = g.tensor([-1, 4], "float32")
    g.connect([x], [operator(g, name, [x, g.integers(0, dtype="float32")], g.like(x), **options)])
    stablehlo.add_body(g, "ADD")
    model, rows = tgo.load(g.content()), random_array(g.rng, (5, 4), "float32")
    assert samples_in(model, rows) == samples
    assert_same(model(torch.from_numpy(rows)), resized(litert, g.content(), rows)[0])


UNUSUAL = "uint16 uint32 uint64 float64 complex64"
UNUSUAL_TYPES = {"MUL": "uint32", "BITWISE_XOR": "uint16 uint32", "RESIZE_NEAREST_NEIGHBOR": "bool int32 uint16 uint32"}
UNUSUAL_TYPES |= dict.fromkeys(("BATCH_TO_SPACE_ND", "MIRROR_PAD", "SPACE_TO_BATCH_ND"), UNUSUAL)
UNUSUAL_TYPES |= dict.fromkeys(("DYNAMIC_UPDATE_SLICE", "SELECT", "SELECT_V2"), "uint32 float64")
UNUSUAL_TYPES |= dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM"), "bool")


@pytest.mark.parametrize(("name", "dtype"), [(x, kind) for x in UNUSUAL_TYPES for kind in UNUSUAL_TYPES[x].split()])
def test_a_common_operator_in_an_unusual_type(name, dtype):
    make = next(make for key, make in CASES.items() if key[0] == name)
    for seed in range(2):
        g = Generator(seed, dtype)
        check_case(g, make(g, name))
