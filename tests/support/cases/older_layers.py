"""Layers of older converters, and convolutions over volumes."""

import math

from ..generators import ACTIVATIONS
from ..litert import random_array
from .option_tables import operator
from .registry import case


def weights(g, *shape, dtype="float32"):
    values = random_array(g.rng, shape, dtype)
    return g.constant(values / math.sqrt(shape[-1])) if dtype == "float32" else g.constant(values.clip(-127), 0.004)


@case("CONV_3D CONV_3D_TRANSPOSE", "float32")
def volumes(g, name):
    kernel, strides, dilations = g.between(1, 3, 3), g.between(1, 3, 3), g.pick([1] * 3, g.between(1, 2, 3))
    options = {"padding": g.pick("SAME", "VALID"), "fusedActivationFunction": g.pick(*ACTIVATIONS)}
    large, small = [], []
    for axis, taps, stride, dilation in zip("DHW", kernel, strides, dilations, strict=True):
        options |= {f"stride{axis}": stride, f"dilation{axis}Factor": dilation}
        lost, size = (taps - 1) * dilation * (options["padding"] == "VALID"), g.between(2, 5)
        large.append(size + lost)
        small.append(-(-size // stride))
    videos, channels, filters = g.pick(1, 2), g.between(1, 5), g.between(1, 5)
    if name == "CONV_3D":
        x = g.tensor([videos, *large, channels], "float32")
        inputs = [x, weights(g, *kernel, channels, filters)]
    else:
        x = g.tensor([videos, *small, channels], "float32")
        inputs = [g.integers([videos, *large, filters]), weights(g, *kernel, filters, channels), x]
    bias = g.pick([], [weights(g, filters)], [weights(g, filters)])
    return g.done([x], operator(g, name, inputs + bias, g.like(x), **options))


@case("LOCAL_RESPONSE_NORMALIZATION", "float32")
def response_norm(g, name):
    x = g.tensor([*g.between(1, 3, 3), g.pick(3, 9, 20)], "float32")
    options = {"radius": g.pick(0, 2, 2, 5), "bias": 1.5, "alpha": 0.3, "beta": g.pick(0.5, 0.75, 1.0)}
    return g.done([x], g.operator(name, [x], g.like(x), **options))


@case("FAKE_QUANT", "float32")
def fake_quant(g, name):
    g.tolerance, x = 0, g.tensor([3, 50], "float32")
    options = {"min": g.pick(0.0, -1.0, -1.1, 0.5), "max": g.pick(1.0, 2.3), "numBits": g.pick(2, 8, 8, 16)}
    return g.done([x], g.operator(name, [x], g.like(x), **options))


@case("LSTM", "float32 uint8")
def basic_lstm(g, name):
    """Its states are variables, or else inputs."""
    rows, depth, cells, has_variables = g.pick(1, 3), 7, 9, g.pick(False, True)
    narrow = ("float32",) if g.is_float else ("uint8", 1 / 128, 128)
    wide = ("float32",) if g.is_float else ("int16", 2.0**-11)
    x = g.tensor([rows, depth], *narrow)
    states = [(g.variable if has_variables else g.tensor)([rows, cells], *kind) for kind in (narrow, wide)]
    if g.is_float:
        matrix, bias = weights(g, 4 * cells, depth + cells), weights(g, 4 * cells)
    else:
        scale = g.scale(g.pick(0.001, 0.01, 0.04))
        matrix = g.constant(random_array(g.rng, (4 * cells, depth + cells), "uint8"), scale, g.between(100, 150))
        bias = g.constant(random_array(g.rng, 4 * cells, "int32") * 9, scale / 128)
    results = [g.tensor([], *kind) for kind in (narrow, wide, narrow, wide)]
    g.operator(name, [x, states[0], matrix, bias, states[1]], results, kernelType=1, fusedActivationFunction="TANH")
    g.calls = 3 if has_variables else 1
    return g.done([x] if has_variables else [x, *states], *results)


def sequences(g, name):
    """An input, the number of its rows, the type of the weights, and the options."""
    g.calls, rows, is_time_major, weight_type = 2, g.pick(1, 2), g.pick(False, True), g.pick("float32", "int8")
    g.tolerance = 1e-5 if weight_type == "float32" else 2e-2  # as for a dynamic-range LSTM
    options = {"fusedActivationFunction": g.pick("TANH", "RELU"), "asymmetricQuantizeInputs": g.pick(False, True)}
    options |= {"timeMajor": is_time_major} if name != "RNN" else {}
    options |= {"mergeOutputs": g.pick(False, True)} if name.startswith("BI") else {}
    if name.startswith("BI") and (not is_time_major if "LSTM" in name else is_time_major and weight_type == "int8"):
        rows = 1  # with more, and merged outputs, LiteRT leaves its buffers
    shape = [rows, 7] if name == "RNN" else [3, rows, 7] if is_time_major else [rows, 3, 7]
    return g.tensor(shape, "float32"), rows, weight_type, options


def second_input(g, x, may_differ):
    """The auxiliary input or -1, and its depth if it has weights."""
    kind = g.pick("none", "stacked", "weighed")
    depth = g.pick(7, 5) if kind == "weighed" and may_differ else 7
    second = -1 if kind == "none" else g.tensor([*g.subgraph.tensors[x].shape[:2], depth], "float32")
    return second, depth * (kind == "weighed")


def finish(g, name, sources, inputs, options):
    results = [g.tensor([], "float32") for _ in range(1 if options.get("mergeOutputs", True) else 2)]
    return g.done([x for x in sources if x >= 0], *operator(g, name, inputs, results, **options))


@case("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN", "float32")
def rnn(g, name):
    x, rows, dtype, options = sequences(g, name)

    def layer(units):
        matrices = weights(g, units, 7, dtype=dtype), weights(g, units, units, dtype=dtype)
        return [*matrices, weights(g, units), g.variable((rows, units), "float32")]

    if not name.startswith("BI"):
        return finish(g, name, [x], [x, *layer(6)], options)
    second, depth = second_input(g, x, dtype == "float32" and not options["timeMajor"])
    auxiliary = [weights(g, units, depth, dtype=dtype) if depth else -1 for units in (6, 4)]
    return finish(g, name, [x, second], [x, *layer(6), *layer(4), second, *auxiliary], options)


@case("BIDIRECTIONAL_SEQUENCE_LSTM", "float32")
def two_way_lstm(g, name):
    x, rows, dtype, options = sequences(g, name)
    couples, peeps, projects = (g.pick(False, False, True) for _ in range(3))
    cells, outputs = 8, 5 if projects else 8

    def gates(*shape, dtype=dtype, present=True):
        return [weights(g, *shape, dtype=dtype) if present and (gate or not couples) else -1 for gate in range(4)]

    def layer():
        projection = [weights(g, outputs, cells, dtype=dtype), weights(g, outputs)] if projects else [-1, -1]
        peepholes = gates(cells, present=peeps)[:3]
        return [*gates(cells, 7), *gates(cells, outputs), *peepholes, *gates(cells, dtype="float32"), *projection]

    second, depth = second_input(g, x, True)
    states = [g.variable((rows, size), "float32") for size in (outputs, cells) * 2]
    auxiliary = [*gates(cells, depth, present=depth), *gates(cells, depth, present=depth)]
    options |= {"cellClip": g.pick(0.0, 0.8), "projClip": g.pick(0.0, 0.5)}
    return finish(g, name, [x, second], [x, *layer(), *layer(), *states, second, *auxiliary], options)
