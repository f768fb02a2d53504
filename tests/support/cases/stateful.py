"""Recurrent layers, variables, control flow and sparse weights."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ..litert import random_array
from .registry import case


def lstm(g, name, weight_type):
    g.calls, is_plain = 3, g.pick(False, True)
    couples, peeps, projects, normalizes = (not is_plain and g.pick(False, True) for _ in range(4))
    rows, depth, cells, is_time_major = g.pick(1, 2), 7, 8, g.pick(False, True)
    outputs = 5 if projects and not (peeps and g.dtype == "int8") else cells
    shape = (rows, depth) if name == "LSTM" else (4, rows, depth) if is_time_major else (rows, 4, depth)
    x = g.activation(shape, g.scale(0.02))

    def weights(*shape, dtype=weight_type, scale=0.004):
        values = random_array(g.rng, shape, dtype)
        return (
            g.constant(values / 2)
            if dtype == "float32"
            else g.constant(values.clip(-127) if dtype == "int8" else values, g.scale(scale))
        )

    def vector(size, dtype, scale):
        return weights(size, dtype="float32" if g.is_float else dtype, scale=scale)

    def gates(make):
        return [-1 if couples and gate == 0 else make() for gate in range(4)]

    peephole = gates(lambda: (weights(cells) if g.is_float else vector(cells, "int16", 2e-5)) if peeps else -1)
    state, cell = ((), ()) if g.is_float else ((g.scale(1 / 128), g.between(-9, 9)), (2.0 ** g.pick(-11, -12, -13), 0))
    inputs = [
        x,
        *gates(lambda: weights(cells, depth)),
        *gates(lambda: weights(cells, outputs)),
        *(peephole[gate] for gate in (0, 1, 3)),
        *gates(lambda: vector(cells, "int32", 1e-4)),
        *((weights(outputs, cells), g.pick(-1, vector(outputs, "int32", 1e-4))) if projects else (-1, -1)),
        g.variable((rows, outputs), g.dtype, *state),
        g.variable((rows, cells), "float32" if g.is_float else "int16", *cell),
        *gates(lambda: vector(cells, "int16", 3e-5) if normalizes else -1),
    ]
    options = {
        "cellClip": g.pick(0.0, 0.8, 10.0),
        "projClip": g.pick(0.0, 0.5),
        "asymmetricQuantizeInputs": g.pick(False, True),
    }
    options |= {"fusedActivationFunction": g.pick("TANH", "RELU") if g.is_float else "TANH"}
    options |= {} if name == "LSTM" else {"timeMajor": is_time_major}
    y = g.operator(name, inputs, g.tensor([], g.dtype, *state), **options)
    if not g.is_float:
        hidden = (g.scale(0.007), g.between(-9, 9)) if projects else state
        between = [*(g.tensor([0], "int16", g.scale(5e-4), 0) for _ in range(4)), g.tensor([0], "int8", *hidden)]
        g.subgraph.operators[-1].intermediates = between
    return g.done([x], y)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM LSTM", "float32 int8")
def plain_lstm(g, name):
    return lstm(g, name, g.dtype)


@case("UNIDIRECTIONAL_SEQUENCE_LSTM LSTM", "float32")
def dynamic_range_lstm(g, name):
    g.tolerance = 2e-2  # a last-place difference in one step can move a quantized value in the next
    return lstm(g, name, "int8")


@case("UNIDIRECTIONAL_SEQUENCE_LSTM", "int16")
def wide_lstm(g, name):
    g.calls, g.runs_on, x = 3, "micro", g.activation((1, 4, 7), g.scale(0.02))

    def gates(shape, dtype, scale):
        return [g.constant(random_array(g.rng, shape, dtype), g.scale(scale)) for _ in range(4)]

    inputs = [
        x,
        *gates((8, 7), "int8", 0.004),
        *gates((8, 8), "int8", 0.004),
        -1,
        -1,
        -1,
        *gates(8, "int64", 1e-6),
        -1,
        -1,
    ]
    inputs += [g.variable((1, 8), "int16", 2.0**-15, 0), g.variable((1, 8), "int16", 2.0**-12, 0), -1, -1, -1, -1]
    y = g.tensor((1, 4, 8), "int16", 2.0**-15, 0)
    return g.done([x], g.operator(name, inputs, y, fusedActivationFunction="TANH", cellClip=g.pick(0.0, 0.8)))


@case("SVDF", "float32 int8")
def svdf(g, name):
    g.calls, (rows, rank), memory = 5, g.between(1, 2, 2), 3
    x, is_plain = g.activation((rows, 9), g.scale(0.05)), g.is_float and g.pick(False, True)
    types = ("float32",) * 3 if is_plain else ("int8", "int8", "float32") if g.is_float else ("int8", "int16", "int32")
    shapes, scales = ((6 * rank, 9), (6 * rank, memory), (6,)), (0.005, 0.005 if g.is_float else 1e-5, 1e-6)
    weights = [
        g.constant(random_array(g.rng, shape, dtype).clip(-127), None if dtype == "float32" else g.scale(scale))
        for shape, dtype, scale in zip(shapes, types, scales, strict=True)
    ]
    state = g.variable((rows, 6 * rank * memory), *(("float32",) if g.is_float else ("int16", g.scale(5e-4), 0)))
    options = {"rank": rank, "fusedActivationFunction": g.pick("NONE", "RELU") if g.is_float else "RELU"}
    return g.done([x], g.operator(name, [x, *weights, state], g.activation([], g.scale(2e-4)), **options))


def handle(g, name="total"):
    index = g.tensor([], "int32")
    g.subgraph.tensors[index].type = schema.TensorType.RESOURCE
    return g.operator("VAR_HANDLE", [], index, container="", sharedName=name)


@case("VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE", "float32 int8")
def running_total(g, name):
    g.calls, x = 3, g.activation((1, 4), 0.1)
    g.operator("CALL_ONCE", [], [], initSubgraphIndex=1)
    variable, before = handle(g), g.like(x)
    g.subgraph.tensors[before].shape = [1, 4]
    total = g.operator("ADD", [x, g.operator("READ_VARIABLE", [variable], before)], g.like(x))
    g.operator("ASSIGN_VARIABLE", [variable, total], [])
    g.connect([x], [total, before])
    quantization = g.subgraph.tensors[x].quantization
    g.add_subgraph()
    start = g.constant(random_array(g.rng, (1, 4), g.dtype))
    g.subgraph.tensors[start].quantization = quantization
    g.operator("ASSIGN_VARIABLE", [handle(g), start], [])
    return g.done([])


def add_function(g, inputs, body):
    g.add_subgraph()
    tensors = [g.tensor(*described) for described in inputs]
    g.connect(tensors, body(*tensors))


@case("WHILE", "float32")
def loop(g, name):
    """Multiplies by 1.5 a fixed number of times, or as often as an input says."""
    described = [([], "int32"), ([], "int32"), ([2, 3], "float32")]
    count, x = g.tensor(*described[1]), g.tensor(*described[2])
    inputs = [g.integers(0), g.pick(count, g.integers(g.pick(0, 4))), g.operator("ABS", [x], g.like(x))]
    results = g.operator(
        name, inputs, [g.tensor(*each) for each in described], condSubgraphIndex=1, bodySubgraphIndex=2
    )
    g.connect([count, x], [g.operator("NEG", results[2:], g.like(x)), results[0]])
    g.adjust = lambda count, x: [count % 5, x]
    add_function(g, described, lambda at, end, _: [g.operator("LESS", [at, end], g.tensor([], "bool"))])

    def body(at, end, x):
        grown = g.operator("MUL", [x, g.integers(1.5, dtype="float32")], g.tensor(*described[2]))
        return [g.operator("ADD", [at, g.integers(1)], g.tensor([], "int32")), end, grown]

    add_function(g, described, body)
    return g.content()


@case("IF", "float32")
def branch(g, name):
    flag, x = g.tensor([1], "bool"), g.tensor([2, 3], "float32")
    condition = g.pick(flag, flag, g.constant(np.array([g.pick(False, True)])))
    g.connect(
        [flag, x],
        [g.operator(name, [condition, x], g.tensor([2, 3], "float32"), thenSubgraphIndex=1, elseSubgraphIndex=2)],
    )
    for operator in "SIN", "COS":
        add_function(
            g,
            [([2, 3], "float32")],
            lambda x, operator=operator: [g.operator(operator, [x], g.tensor([2, 3], "float32"))],
        )
    return g.content()


@case("STABLEHLO_COMPOSITE", "float32")
def composite(g, name):
    g.runs_on = "xnnpack"  # the reference resolver lacks it
    x = g.tensor([2, 3], "float32")
    g.connect([x], [g.operator(name, [x], g.tensor([2, 3], "float32"))])
    operator = g.subgraph.operators[0]
    operator.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    operator.builtinOptions2 = schema.StableHLOCompositeOptionsT("example.square", 1, [0])
    add_function(g, [([2, 3], "float32")], lambda x: [g.operator("MUL", [x, x], g.tensor([2, 3], "float32"))])
    return g.content()


@case("DENSIFY", "float32 int8")
def sparse(g, name):
    """Rows of blocks, compressed."""
    down, across = g.pick((1, 1), (1, 4), (2, 2))
    is_kept = g.rng.random((4 // down, 8 // across)) < 0.5
    is_kept[0, 0] = True
    stored = g.constant(random_array(g.rng, (is_kept.sum(), down, across), g.dtype), *(() if g.is_float else (0.1, 0)))
    vector_type = g.pick("Int32Vector", "Uint16Vector", "Uint8Vector")
    kind = getattr(schema.SparseIndexVector, vector_type)
    segments, indices = (
        getattr(schema, f"{vector_type}T")(v.tolist())
        for v in (np.append(0, is_kept.sum(1).cumsum()), is_kept.nonzero()[1])
    )
    blocks = {axis: size for axis, size in enumerate((down, across)) if size > 1}
    levels = [schema.DimensionMetadataT(0, 4 // down), schema.DimensionMetadataT(1, 0, kind, segments, kind, indices)]
    levels += [schema.DimensionMetadataT(0, size) for size in blocks.values()]
    g.subgraph.tensors[stored].shape = [4, 8]
    g.subgraph.tensors[stored].sparsity = schema.SparsityParametersT(list(range(len(levels))), list(blocks), levels)
    x = g.activation((4, 8), 0.1)
    return g.done([x], g.operator("ADD", [x, g.operator(name, [stored], g.like(stored))], g.activation([], 0.2)))
