"""Every field of every operator's options is honoured as LiteRT honours it, or the file is refused."""

import copy
import struct

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from tflite_writer import ModelWriter

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer.schema import model_generated
from tflite_gpu_ops.importer.table import LOWERINGS

from .support.cases import CASES
from .support.cases.option_tables import TABLES
from .support.generators import Generator
from .support.litert import LiteRT, as_tuple, assert_same, random_array, run_alone, with_shapes

# Fields that change no result in LiteRT either.
IRRELEVANT = {
    "CastOptions": {"inDataType", "outDataType"},  # the tensors' types count
    "SparseToDenseOptions": {"validateIndices"},  # they are always checked
    "StablehloGatherOptions": {"indicesAreSorted"},
    "StablehloScatterOptions": {"indicesAreSorted", "uniqueIndices"},
    "StableHLOCompositeOptions": {"name", "compositeAttributes", "compositeAttributesFormat", "version"},
}
# A zero in these means that the file does not say. LiteRT then stops, and we go by the tensors.
UNSTATED = "num", "numSplits", "outputType", "outType", "valuesCount"
BUILTINS = sorted(name for name in LOWERINGS if not name.startswith("custom"))


def table_of(name):
    """The name of an operator's options table, or None."""
    if name in TABLES:
        return TABLES[name]
    writer = ModelWriter()
    writer.operator(name, [], [])
    options = writer.subgraph.operators[0].builtinOptions
    return options and type(options).__name__.removesuffix("T")


def fields_of(table):
    """By the schema that the package reads with, under the names of LiteRT's object API."""
    adders = [name.removeprefix(f"{table}Add") for name in vars(model_generated) if name.startswith(f"{table}Add")]
    return [name[0].lower() + name[1:] for name in adders]


FIELDS = [(name, field) for name in BUILTINS if table_of(name) for field in fields_of(table_of(name))]
FIELDS = [pair for pair in FIELDS if pair[1] not in ("container", "sharedName")]  # these need two operators: see below


class Edited:
    """A seeded case whose operator can be changed. Its inputs stay the same."""

    def __init__(self, key, seed=0):
        self.g = g = Generator(seed, key[1])
        content = CASES[key](g, key[0])
        self.arithmetic = g.runs_on or "reference"
        g.model = schema.ModelT.InitFromPackedBuf(content if g.runs_on else with_shapes(content))
        self.tensors = g.model.subgraphs[0].tensors
        number = getattr(schema.BuiltinOperator, key[0], schema.BuiltinOperator.CUSTOM)
        operators = g.model.subgraphs[0].operators
        self.operator = next(op for op in operators if g.model.operatorCodes[op.opcodeIndex].builtinCode == number)
        self.options = self.operator.builtinOptions or self.operator.builtinOptions2
        inputs = tgo.load(content, backend="reference").inputs
        self.calls = [g.adjust(*(random_array(g.rng, (2, *x.shape), x.dtype) for x in inputs)) for _ in range(g.calls)]

    def ours(self):
        model = tgo.load(self.g.content(), backend="reference", arithmetic=self.arithmetic)
        return [y for inputs in self.calls for y in as_tuple(model(*map(torch.from_numpy, inputs)))]

    def theirs(self):
        return [y for outputs in run_alone(self.arithmetic, self.g.content(), self.calls) for y in outputs]

    def check(self):
        for pair in zip(self.ours(), self.theirs(), strict=True):
            assert_same(*pair, self.g.tolerance)


def other_values(field, value):
    if field == "fusedActivationFunction":
        return [0, 1, 2, 3, 4, 5]
    if field.endswith("Type"):
        return [schema.TensorType.FLOAT16, schema.TensorType.INT32, schema.TensorType.INT64]
    if field.endswith("SubgraphIndex"):
        return [3 - value]
    if field == "branchSubgraphIndices":
        return [value[::-1]]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [-0.5, 0.25, 3.0]
    if isinstance(value, int):
        return [value + 1, -1, -2] + [0] * (field not in UNSTATED)
    if isinstance(value, bytes):
        return [b"other"]
    return [[1], [0], [-1]] if field in ("newShape", "squeezeDims") else [[1]]


def outcomes(case, field):
    """For each other value of the field, whether it changed anything. What we run, we run as LiteRT does."""
    before, original = case.ours(), getattr(case.options, field)
    for value in other_values(field, original):
        setattr(case.options, field, value)
        try:
            after = case.ours()
        except tgo.ModelError:
            yield True
            continue
        if all(y.numel() for y in after):  # LiteRT stops at a window that leaves nothing
            case.check()
        yield not all(x.shape == y.shape and torch.equal(x, y) for x, y in zip(before, after, strict=True))


@pytest.mark.filterwarnings("ignore:.*reference arithmetic")
@pytest.mark.parametrize(("name", "field"), FIELDS, ids=map("-".join, FIELDS))
def test_a_field_is_honoured_or_refused(name, field):
    """A field that is new in the schema fails here until it is read, refused or declared irrelevant."""
    is_irrelevant = field in IRRELEVANT.get(table_of(name), ())
    dtypes = ["int16"] if field in ("potScaleInt16", "quantizedBiasType") else ["float32", "bool"]
    keys = [key for key in CASES if key[0] == name and key[1] in dtypes and key[2] != "wide_lstm"]
    keys = keys or [key for key in CASES if key[0] == name]
    for seed in range(1 if is_irrelevant else 12):
        changes = [change for key in keys for change in outcomes(Edited(key, seed), field)]
        if any(changes):
            break
    assert any(changes) != is_irrelevant


def test_a_lowering_names_its_operator_s_table():
    for name in BUILTINS:
        assert LOWERINGS[name].options_type in ("", table_of(name))


# What else in the file changes no result: names, and notes for converters and debuggers.
UNREAD = {
    "Buffer": set(),
    "DimensionMetadata": set(),
    "Operator": {"customOptionsFormat", "debugMetadataIndex", "mutatingVariableInputs"},
    "OperatorCode": set(),
    "QuantizationParameters": {"details", "max", "min"},  # any type of details is refused
    "SparsityParameters": set(),
    "SubGraph": {"debugMetadataIndex", "name"},
    "Tensor": {"hasRank", "variantTensors"},  # variant tensors are refused
}


@pytest.mark.parametrize("table", UNREAD)
def test_the_reader_reads_each_other_field(table, monkeypatch):
    accessors, read = getattr(model_generated, table), set()

    def recording(field, accessor):
        return lambda *arguments: (read.add(field), accessor(*arguments))[1]

    for field in fields_of(table):
        for suffix in "", "AsNumpy", "Length":
            if accessor := getattr(accessors, name := field[0].upper() + field[1:] + suffix, None):
                monkeypatch.setattr(accessors, name, recording(field, accessor))
    for key in ("DENSIFY", "int8", "sparse"), ("Convolution2DTransposeBias", "float32", "mediapipe"):
        tgo.load(CASES[key](Generator(0, key[1]), key[0]), backend="reference")
    assert set(fields_of(table)) - read <= UNREAD[table]


def first_case(name, dtype, seed=0):
    return Edited(next(key for key in CASES if key[:2] == (name, dtype)), seed)


def assert_both_refuse(case, message):
    with pytest.raises((RuntimeError, ValueError)):
        case.theirs()
    with pytest.raises(tgo.ModelError, match=message):
        case.ours()


SAME_SCALE = "BATCH_TO_SPACE_ND CONCATENATION EXPAND_DIMS FILL MIRROR_PAD PACK PADV2 REDUCE_MAX REDUCE_MIN"
SAME_SCALE += " SPACE_TO_BATCH_ND UNPACK"


@pytest.mark.parametrize("field", ["scale", "zeroPoint"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int8") for name in (*SAME_SCALE.split(), "L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX")]
    + [(name, "int16") for name in ("LOGISTIC", "SOFTMAX", "TANH")],
)
def test_a_result_in_a_scale_that_the_operator_cannot_write_is_refused(name, dtype, field):
    case = next(
        case
        for case in (first_case(name, dtype, seed) for seed in range(9))
        if case.tensors[case.operator.outputs[0]].type == case.tensors[case.operator.inputs[int(name == "FILL")]].type
    )
    result = case.tensors[case.operator.outputs[0]]
    result.quantization = copy.copy(result.quantization)
    value = getattr(result.quantization, field)
    setattr(result.quantization, field, value * 1.5 if field == "scale" else value + (3 if value[0] < 100 else -3))
    assert_both_refuse(case, "scale|zero point")


@pytest.mark.parametrize(("name", "kind"), [("LSTM", "dynamic_range_lstm"), ("SVDF", "svdf")])
def test_recurrent_weights_with_a_scale_for_each_channel_are_refused(name, kind):
    case = Edited((name, "float32", kind), 4)
    weights = case.tensors[case.operator.inputs[2]]
    weights.quantization.scale = np.linspace(0.001, 0.002, weights.shape[0])
    weights.quantization.zeroPoint = [0] * weights.shape[0]
    with pytest.raises(tgo.ModelError, match="one scale"):
        case.ours()


def test_a_cell_state_whose_scale_is_no_power_of_two_is_refused():
    case = Edited(("LSTM", "int8", "plain_lstm"))
    case.tensors[case.operator.inputs[19]].quantization.scale = [3e-4]
    with pytest.raises(tgo.ModelError, match="no power of two"):
        case.ours()


@pytest.mark.parametrize(("position", "message"), [(0, "is a variable"), (1, "cannot have stored values")])
def test_a_variable_whose_values_would_be_dropped_is_refused(position, message):
    g = Generator(0, "float32")
    operands = g.tensor([3], "float32"), g.constant(np.ones(3, np.float32))
    g.subgraph.tensors[operands[position]].isVariable = True
    with pytest.raises(tgo.ModelError, match=message):
        tgo.load(g.done(operands[:1], g.operator("ADD", operands, g.tensor([3], "float32"))))


@pytest.mark.filterwarnings("ignore:.*reference arithmetic")
@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_sparse_weights_take_litert_s_sparse_kernel(dtype, arithmetic):
    g = Generator(0, dtype)
    scales = ((), ()) if g.is_float else ((0.5, 3), (4.0, -2))
    x, y = g.tensor((9, 32), dtype, *scales[0]), g.tensor((9, 4), dtype, *scales[1])
    weights = g.constant(g.rng.integers(-2, 3, (5, 16), "int8"), 0.5)
    segments, indices = schema.Int32VectorT([0, 1, 3, 4, 5]), schema.Int32VectorT([0, 0, 1, 1, 0])
    level = schema.DimensionMetadataT
    g.subgraph.tensors[weights].shape = [4, 32]
    g.subgraph.tensors[weights].sparsity = schema.SparsityParametersT(
        [0, 1, 2], [1], [level(0, 4), level(1, 0, 1, segments, 1, indices), level(0, 16)]
    )
    content = g.done([x], g.operator("FULLY_CONNECTED", [x, weights, -1], y))
    values = random_array(g.rng, (9, 9, 32), dtype)
    got = tgo.load(content, backend="reference", arithmetic=arithmetic)(torch.from_numpy(values))
    assert_same(got, run_alone(arithmetic, content, [[values]])[0][0], 0)


def test_a_quantized_table_with_a_zero_point_is_refused():
    g = Generator(0, "float32")
    indices, table = g.tensor([2], "int32"), g.constant(random_array(g.rng, (3, 4), "int8"), 0.1, 5)
    content = g.done([indices], g.operator("EMBEDDING_LOOKUP", [indices, table], g.tensor([2, 4], "float32")))
    with pytest.raises(RuntimeError):
        LiteRT(content)
    with pytest.raises(tgo.ModelError, match="zero point 0"):
        tgo.load(content)


@pytest.mark.parametrize("name", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_xnnpack_makes_no_promise_for_a_bias_without_a_scale(name):
    case = first_case(name, "int8")
    case.tensors[case.operator.inputs[2]].quantization = None
    with pytest.warns(UserWarning, match=f"{name}.*reference arithmetic"):
        tgo.load(case.g.content(), arithmetic="xnnpack")


def test_xnnpack_leaves_a_resize_of_plain_integers_to_the_builtin_kernel():
    for seed in range(4):
        case = first_case("RESIZE_BILINEAR", "int8", seed)
        case.arithmetic = "xnnpack"
        for tensor in case.tensors:
            tensor.quantization = None
        case.check()


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack", "micro"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_negative_leaky_slope(dtype, arithmetic):
    g = Generator(0, dtype)
    x, y = g.tensor([400], dtype, 0.0625), g.tensor([400], dtype, 0.125)
    content, values = g.done([x], g.operator("LEAKY_RELU", [x], y, alpha=-0.5)), random_array(g.rng, (2, 400), dtype)
    got = tgo.load(content, backend="reference", arithmetic=arithmetic)(torch.from_numpy(values))
    assert_same(got, run_alone(arithmetic, content, [[values]])[0][0])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_a_quotient_s_multiplier_is_worked_out_in_float64(dtype):
    for seed in 1, 24, 29:
        case = first_case("DIV", dtype, seed)
        case.calls = [case.g.adjust(*(random_array(case.g.rng, (100, *x.shape[1:]), dtype) for x in case.calls[0]))]
        assert_same(case.ours()[0], LiteRT(case.g.content()).run(case.calls[0])[0])


@pytest.mark.parametrize("arithmetic", ["reference", "xnnpack"])
@pytest.mark.parametrize("activation", range(6))
@pytest.mark.parametrize("name", ["LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_each_activation_of_each_kind_of_lstm(name, activation, arithmetic):
    for kind in ("float32", "plain_lstm"), ("float32", "dynamic_range_lstm"), ("int8", "plain_lstm"):
        case = Edited((name, *kind), activation)
        case.arithmetic, case.options.fusedActivationFunction = arithmetic, activation
        case.check()


def test_random_strided_slices_are_litert_s_or_refused():
    taken = 0
    for seed in range(600):
        g = Generator(seed, "float32")
        shape = g.between(1, 4, g.between(1, 4))
        count = g.between(1, len(shape) + 1)
        indices = g.between(-5, 5, count), g.between(-5, 5, count), [g.pick(1, 1, 2, -1, -2) for _ in range(count)]
        kinds = "begin", "end", "ellipsis", "newAxis", "shrinkAxis"
        options = {f"{kind}Mask": g.pick(0, 0, 0, 1 << g.between(0, count), g.between(0, 31)) for kind in kinds}
        inputs = [x := g.tensor(shape, "float32"), *map(g.integers, indices)]
        y = g.operator("STRIDED_SLICE", inputs, g.tensor([], "float32"), offset=g.pick(False, False, True), **options)
        content, values = g.done([x], y), random_array(g.rng, (1, *shape), "float32")
        try:
            model = tgo.load(content, backend="reference")
        except tgo.ModelError:
            continue
        assert_same(model(torch.from_numpy(values[0])), LiteRT(content).run([values])[0][0], 0)
        taken += 1
    assert taken > 150


@pytest.mark.parametrize("field", ["container", "sharedName"])
def test_a_variable_is_known_by_its_container_and_its_name(field):
    g = Generator(0, "float32")
    inputs, handles = [g.tensor([2], "float32") for _ in range(2)], [g.tensor([], "int32") for _ in range(2)]
    for x, handle, name in zip(inputs, handles, "ab", strict=True):
        g.subgraph.tensors[handle].type = schema.TensorType.RESOURCE
        g.operator("VAR_HANDLE", [], handle, **{"container": "c", "sharedName": "v", field: name})
        g.operator("ASSIGN_VARIABLE", [handle, x], [])
    content = g.done(inputs, g.operator("READ_VARIABLE", handles[:1], g.tensor([2], "float32")))
    values = [random_array(g.rng, (1, 2), "float32") for _ in inputs]
    got = tgo.load(content, backend="reference")(*(torch.from_numpy(x[0]) for x in values))
    assert_same(got, LiteRT(content).run(values)[0][0], 0)


def detection(**changes):
    case = first_case("TFLite_Detection_PostProcess", "float32")
    options = flexbuffers.Loads(bytes(case.operator.customOptions)) | changes
    case.operator.customOptions = list(flexbuffers.Dumps({key: x for key, x in options.items() if x is not None}))
    return case


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nms_iou_threshold": 0.0}, "nms_iou_threshold must be above 0"),
        ({"nms_iou_threshold": 1.5}, "nms_iou_threshold must be above 0"),
        ({"use_regular_nms": "false"}, "use_regular_nms is no number"),
        ({"y_scale": None}, "lack y_scale"),
    ],
)
def test_detection_refuses_options_that_it_cannot_honour(changes, message):
    with pytest.raises(tgo.ModelError, match=message):
        detection(**changes).ours()


@pytest.mark.parametrize(("words", "message"), [((0, 2, 2), "padding 0"), ((1, 2, 2, 1), "fused activation")])
def test_mediapipe_s_convolution_refuses_options_that_it_cannot_honour(words, message):
    case = first_case("Convolution2DTransposeBias", "float32")
    case.operator.customOptions = list(struct.pack(f"<{len(words)}i", *words))
    with pytest.raises(tgo.ModelError, match=message):
        case.ours()
