"""Files with control flow, as converters write them."""

import math

import numpy as np

from .cases.stateful import add_function
from .generators import Generator
from .litert import random_array

COUNTER = [], "int32"
ROW = [1, 3], "float32"


def op(g, name, *inputs, dtype="float32", **options):
    """Lists and numbers become constants."""
    inputs = [g.integers(x) if isinstance(x, list) else x for x in inputs]
    return g.operator(name, inputs, g.tensor([], dtype), **options)


def plus(g, counter, step):
    return op(g, "ADD", counter, g.integers(step), dtype="int32")


def vector(g, *entries):
    """Of tensors, and of numbers in lists."""
    return op(
        g,
        "PACK",
        *(g.integers(x[0]) if isinstance(x, list) else x for x in entries),
        dtype="int32",
        valuesCount=len(entries),
    )


def add_while(g, inputs, described, condition, body):
    """In the subgraph that is being written."""
    main, first = g.subgraph, len(g.model.subgraphs)
    add_function(g, described, lambda *values: [condition(*values)])
    second = len(g.model.subgraphs)
    add_function(g, described, body)
    g.subgraph = main
    return g.operator(
        "WHILE", inputs, [g.tensor(*each) for each in described], condSubgraphIndex=first, bodySubgraphIndex=second
    )


def add_if(g, condition, inputs, described, results, *branches):
    main, numbers = g.subgraph, []
    for branch in branches:
        numbers.append(len(g.model.subgraphs))
        add_function(g, described, branch)
    g.subgraph = main
    outputs = [g.tensor(*each) for each in results]
    return g.operator("IF", [condition, *inputs], outputs, thenSubgraphIndex=numbers[0], elseSubgraphIndex=numbers[1])


READS = {
    "gather": lambda g, x, t, depth: op(g, "GATHER", x, t),
    "index": lambda g, x, t, depth: op(
        g,
        "STRIDED_SLICE",
        x,
        vector(g, t, [0]),
        vector(g, plus(g, t, 1), [0]),
        [1, 1],
        beginMask=2,
        endMask=2,
        shrinkAxisMask=1,
    ),
    "slice": lambda g, x, t, depth: op(
        g, "RESHAPE", op(g, "SLICE", x, vector(g, t, [0], [0]), [1, -1, depth]), [-1, depth]
    ),
}


def _joined(g, items, item, t):
    before = op(g, "SLICE", items, [0, 0, 0], vector(g, t, [-1], [-1]))
    after = op(g, "SLICE", items, vector(g, plus(g, t, 1), [0], [0]), [-1, -1, -1])
    return op(g, "CONCATENATION", before, item, after)


WRITES = {
    "join": _joined,
    "update": lambda g, items, item, t: op(g, "DYNAMIC_UPDATE_SLICE", items, item, vector(g, t, [0], [0])),
}


def keras_gru(read="gather", write="join", is_backward=False, turns=4, depth=5, units=6, stops_early=False):
    """A GRU with a free batch axis. With `stops_early`, a second input says after how many steps it ends."""
    g = Generator(0, "float32")
    x, length = g.tensor([-1, turns, depth], "float32"), g.tensor(*COUNTER) if stops_early else g.integers(turns)
    rows = op(g, "GATHER", op(g, "SHAPE", x, dtype="int32", outType=2), g.integers(0), dtype="int32")
    state, items = (
        op(g, "FILL", vector(g, *shape), g.integers(0, dtype="float32"))
        for shape in ([rows, [units]], [[turns], rows, [units]])
    )

    def gates(x, size):
        weights = g.constant(random_array(g.rng, (3 * units, size), "float32") / np.float32(math.sqrt(size)))
        sums = op(g, "FULLY_CONNECTED", x, weights, -1)
        return g.operator("SPLIT", [g.integers(1), sums], [g.tensor([], "float32") for _ in range(3)], numSplits=3)

    def body(count, end, steps, state, items):
        t = op(g, "SUB", g.integers(turns - 1), count, dtype="int32") if is_backward else count
        own, recurrent = gates(READS[read](g, steps, t, depth), depth), gates(state, units)
        update, reset = (op(g, "LOGISTIC", op(g, "ADD", own[at], recurrent[at])) for at in range(2))
        candidate = op(g, "TANH", op(g, "ADD", own[2], op(g, "MUL", reset, recurrent[2])))
        state = op(g, "ADD", candidate, op(g, "MUL", update, op(g, "SUB", state, candidate)))
        items = WRITES[write](g, items, op(g, "EXPAND_DIMS", state, g.integers(0)), t)
        return [plus(g, count, 1), end, steps, state, items]

    shapes = [turns, -1, depth], [-1, units], [turns, -1, units]
    described = [COUNTER, COUNTER, *((shape, "float32") for shape in shapes)]
    inputs = [g.integers(0), length, op(g, "TRANSPOSE", x, [1, 0, 2]), state, items]
    *_, state, items = add_while(g, inputs, described, lambda t, end, *_: op(g, "LESS", t, end, dtype="bool"), body)
    return g.done([x, length] if stops_early else [x], op(g, "TRANSPOSE", items, [1, 0, 2]), state)


def greedy_decoder(words=7, units=9):
    """Feeds each word back in until it gets word 0, or has 5. Gives the last word, the state and the count."""
    g = Generator(3, "float32")
    described = [COUNTER, ([1], "int32"), ([1, units], "float32")]
    word, state = g.tensor(*described[1]), g.tensor(*described[2])

    def goes_on(count, word, _):
        has_room = op(g, "LESS", count, g.integers(5), dtype="bool")
        return op(g, "LOGICAL_AND", has_room, op(g, "NOT_EQUAL", word, [0], dtype="bool"), dtype="bool")

    def body(count, word, state):
        def weights(*shape):
            return g.constant(random_array(g.rng, shape, "float32"))

        both = op(g, "CONCATENATION", op(g, "GATHER", weights(words, 3), word), state, axis=1)
        state = op(g, "TANH", op(g, "FULLY_CONNECTED", both, weights(units, 3 + units), weights(units)))
        scores = op(g, "FULLY_CONNECTED", state, weights(words, units), -1)
        return [plus(g, count, 1), op(g, "ARG_MAX", scores, g.integers(1), dtype="int32", outputType=2), state]

    return g.done([word, state], *add_while(g, [g.integers(0), word, state], described, goes_on, body))


def counted(step, count=3):
    """`step` takes the generator, the counter and a row."""
    g = Generator(0, "float32")
    x = g.tensor(*ROW)
    _, y = add_while(
        g,
        [g.integers(0), x],
        [COUNTER, ROW],
        lambda t, _: op(g, "LESS", t, g.integers(count), dtype="bool"),
        lambda t, x: [plus(g, t, 1), step(g, t, x)],
    )
    return g.done([x], y)
