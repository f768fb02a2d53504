"""Loops are one step, and branches on the data are selects. Both batch, and a sample equals a run of its own."""

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.reference import loop
from tflite_gpu_ops.ir.operations import Loop
from tflite_gpu_ops.runtime.model import runner_of

from .support.backends import each_general_backend, load
from .support.cases.stateful import handle
from .support.generators import Generator
from .support.litert import LiteRT, as_tuple, assert_same, check_against_litert, random_array, run_alone
from .support.loops import COUNTER, ROW, add_if, add_while, counted, greedy_decoder, keras_gru, op, plus, vector


def loops_of(model):
    return [node for node in runner_of(model).declared_program.graph.nodes if isinstance(node.operation, Loop)]


def batches(model):
    return all(step.kernel != "per_sample" for step in model.steps())


def floats(*shape):
    return random_array(np.random.default_rng(0), shape, "float32")


@each_general_backend
def test_a_gru_is_one_kernel(backend):
    assert check_against_litert(keras_gru(), backend, samples=2).count(f"{backend}.while") == 1


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize(("read", "write"), [("gather", "join"), ("index", "update"), ("slice", "join")])
def test_a_loop_carries_only_the_state_and_multiplies_its_input_beforehand(read, write, is_backward):
    content, x = keras_gru(read, write, is_backward), floats(3, 4, 5)
    model = tgo.load(content, backend="reference")
    (node,) = loops_of(model)
    assert [value.shape for value in node.inputs] == [(1, 6), (4, 1, 18)]
    assert runner_of(model).free_axis.is_batch(0, ((1, 4, 5),), (0,), 3)
    for got, want in zip(model(torch.from_numpy(x)), LiteRT(content).run([x[:, None]]), strict=True):
        assert_same(got, want[:, 0])


@pytest.mark.parametrize("backend", ["triton", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_a_loop_too_heavy_for_one_block_is_unrolled(backend, monkeypatch):
    monkeypatch.setattr("tflite_gpu_ops.passes.loops._LIGHT_BYTES", 100)
    assert f"{backend}.while" not in check_against_litert(keras_gru(turns=2), backend, samples=2)


@each_general_backend
def test_each_sample_of_a_decoder_stops_by_itself(backend):
    content, inputs = greedy_decoder(), [np.int32([[0], [1], [4], [6]]), floats(4, 1, 9)]
    assert len(set(LiteRT(content).run(inputs)[0].tolist())) > 2
    assert f"{backend}.while" in check_against_litert(content, backend, inputs)


@each_general_backend
def test_a_fault_in_a_loop_names_its_sample(backend):
    model, state = load(greedy_decoder(), backend), torch.zeros(2, 1, 9)
    with pytest.raises(ValueError, match=r"GATHER: an index is outside.*sample 1"):
        model(torch.tensor([[0], [7]], dtype=torch.int32), state)


@pytest.mark.parametrize(("read", "write"), [("gather", "join"), ("index", "update"), ("slice", "join")])
def test_sequences_of_different_lengths_batch(read, write):
    content, x = keras_gru(read, write, stops_early=True), floats(3, 1, 4, 5)
    assert "reference.while" in check_against_litert(content, "reference", [x, np.int32([4, 0, 2])])
    with pytest.raises(ValueError, match="sample 2"):
        tgo.load(content)(torch.from_numpy(x), torch.tensor([4, 0, 5], dtype=torch.int32))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_values_swap_places_and_a_branch_differs_from_turn_to_turn(backend):
    g = Generator(0, "float32")
    a, b = g.tensor(*ROW), g.tensor(*ROW)

    def body(t, a, b, c):
        is_positive = op(g, "GREATER", op(g, "SUM", c, [0, 1]), g.integers(0, dtype="float32"), dtype="bool")
        branches = (lambda a, c, name=name: [op(g, name, c, a)] for name in ("SUB", "ADD"))
        return [plus(g, t, 1), b, a, *add_if(g, is_positive, [a, c], [ROW, ROW], [ROW], *branches)]

    goes_on = lambda t, *_: op(g, "LESS", t, g.integers(5), dtype="bool")  # noqa: E731
    _, *results = add_while(g, [g.integers(0), a, b, a], [COUNTER, ROW, ROW, ROW], goes_on, body)
    model = load(g.done([a, b], *results), backend)
    assert len(loops_of(model)) == 1
    a, b = inputs = torch.from_numpy(floats(2, 4, 3))
    c = a
    for _ in range(5):  # LiteRT overwrites one of two values that swap, so it is no oracle here
        a, b, c = b, a, torch.where(c.sum(1, keepdim=True) > 0, c - a, c + a)
    torch.testing.assert_close(tuple(model(*inputs)), (a, b, c), rtol=0, atol=0)


def rotated(g, t, x):
    """Its slices look like those of a list's update, but are not."""
    column = op(g, "RESHAPE", x, [3, 1])
    before = op(g, "SLICE", column, [1, 0], vector(g, t, [-1]))
    after = op(g, "SLICE", column, vector(g, plus(g, t, 1), [0]), [-1, -1])
    return op(g, "RESHAPE", op(g, "CONCATENATION", before, op(g, "SLICE", column, [0, 0], [1, 1]), after), [1, 3])


def tail_summed(g, t, x):
    return op(g, "ADD", x, op(g, "SUM", op(g, "SLICE", x, vector(g, [0], t), [1, -1]), [1], keepDims=True))


def grown(g, t, x):
    return op(g, "CONCATENATION", x, x, axis=1)


@pytest.mark.parametrize("step", [rotated, tail_summed, grown])
def test_a_loop_whose_turns_are_not_alike_is_unrolled(step):
    kernels = check_against_litert(counted(step), "reference")
    assert kernels
    assert "reference.while" not in kernels


def test_the_turns_of_nested_loops_count_together():
    def inner(g, _, x):
        goes_on = lambda t, _: op(g, "LESS", t, g.integers(4), dtype="bool")  # noqa: E731
        return add_while(g, [g.integers(0), x], [COUNTER, ROW], goes_on, lambda t, x: [plus(g, t, 1), op(g, "SIN", x)])[
            1
        ]

    assert check_against_litert(counted(inner), "reference", limits=tgo.Limits(loop_turns=15)) == ["reference.while"]
    with pytest.raises(tgo.ModelError, match="loop_turns"):
        tgo.load(counted(inner), limits=tgo.Limits(loop_turns=14))


def test_a_loop_over_the_rows_of_a_free_axis_is_no_batch():
    g, rows = Generator(0, "float32"), ([-1, 3], "float32")
    x = g.tensor(*rows)
    count = op(g, "GATHER", op(g, "SHAPE", x, dtype="int32", outType=2), g.integers(0), dtype="int32")
    _, y = add_while(
        g,
        [count, x],
        [COUNTER, rows],
        lambda left, _: op(g, "GREATER", left, g.integers(0), dtype="bool"),
        lambda left, x: [plus(g, left, -1), op(g, "ADD", x, x)],
    )
    assert tgo.load(g.done([x], y))(torch.ones(4, 3)).unique().tolist() == [2**4]


def with_a_total(control):
    """`control` takes the generator, an integer, a row, and a function that adds a row to a variable."""
    g = Generator(0, "float32")
    number, x = g.tensor(*COUNTER), g.tensor(*ROW)
    g.operator("CALL_ONCE", [], [], initSubgraphIndex=1)
    main = g.subgraph
    g.add_subgraph()
    g.operator("ASSIGN_VARIABLE", [handle(g), g.constant(np.ones((1, 3), "f"))], [])
    g.connect([], [])
    g.subgraph = main

    def add(x):
        variable = handle(g)
        total = op(g, "ADD", g.operator("READ_VARIABLE", [variable], g.tensor(*ROW)), x)
        g.operator("ASSIGN_VARIABLE", [variable, total], [])
        return total

    return g.done([number, x], control(g, number, x, add))


def added_if_positive(g, number, x, add):
    is_positive = op(g, "GREATER", number, g.integers(0), dtype="bool")
    return add_if(g, is_positive, [x], [ROW], [ROW], lambda x: [add(x)], lambda x: [op(g, "NEG", x)])[0]


def added_so_often(g, number, x, add):
    goes_on = lambda left, _: op(g, "GREATER", left, g.integers(0), dtype="bool")  # noqa: E731
    return add_while(g, [number, x], [COUNTER, ROW], goes_on, lambda left, x: [plus(g, left, -1), add(x)])[1]


@each_general_backend
@pytest.mark.parametrize("control", [added_if_positive, added_so_often])
def test_only_the_samples_that_get_there_write_a_variable(control, backend):
    content, x = with_a_total(control), floats(3, 1, 3)
    calls = [[np.int32(numbers), x] for numbers in ([0, 1, 3], [2, 0, 1], [1, 1, 0])]
    model = load(content, backend)
    assert batches(model)
    for inputs, (want,) in zip(calls, run_alone("reference", content, calls), strict=True):
        assert_same(model(*map(torch.from_numpy, inputs)), want)


def guarded(then, otherwise=lambda g, at: op(g, "NEG", at, dtype="int32")):
    """The first branch takes the numbers below 5."""
    g = Generator(0, "int32")
    at = g.tensor(*COUNTER)
    branches = (lambda at, branch=branch: [branch(g, at)] for branch in (then, otherwise))
    return g.done(
        [at], *add_if(g, op(g, "LESS", at, g.integers(5), dtype="bool"), [at], [COUNTER], [COUNTER], *branches)
    )


def test_a_fault_counts_only_in_the_branch_that_is_taken():
    model = tgo.load(guarded(lambda g, at: op(g, "GATHER", [10, 11, 12], at, dtype="int32")))
    assert batches(model)
    assert model(torch.tensor([2, 9, 0], dtype=torch.int32)).tolist() == [12, -9, 10]
    with pytest.raises(ValueError, match=r"GATHER.*sample 1"):
        model(torch.tensor([9, 4], dtype=torch.int32))


def test_a_loop_takes_no_turns_for_the_samples_of_another_branch(monkeypatch):
    def counted_up(g, at):
        goes_on = lambda at: op(g, "NOT_EQUAL", at, g.integers(5), dtype="bool")  # noqa: E731
        return add_while(g, [at], [COUNTER], goes_on, lambda at: [plus(g, at, 1)])[0]

    model, turns, carrier = tgo.load(guarded(counted_up), backend="reference"), [], loop._carrier
    monkeypatch.setattr(loop, "_carrier", lambda *tensors: lambda: turns.append(carrier(*tensors)()))
    assert model(torch.tensor([2, 9], dtype=torch.int32)).tolist() == [5, -9]
    assert len(turns) == 3


def test_a_broken_branch_stops_only_the_calls_that_take_it():
    model = tgo.load(guarded(lambda g, at: op(g, "RESHAPE", at, [2], dtype="int32")))
    assert model(torch.tensor([7], dtype=torch.int32)).tolist() == [-7]
    with pytest.raises(tgo.ModelError, match="RESHAPE"):
        model(torch.tensor([1], dtype=torch.int32))


def test_branches_with_results_of_different_shapes_run_sample_by_sample():
    model = tgo.load(guarded(lambda g, at: vector(g, at, at)))
    assert [as_tuple(model(torch.tensor(at, dtype=torch.int32)))[0].tolist() for at in (3, 8)] == [[3, 3], -8]


def test_a_users_operator_sees_only_the_samples_of_its_branch():
    seen = []
    tgo.register_custom_op("test watch", lambda options, x: seen.append(x.item()) or x)
    model = tgo.load(guarded(lambda g, at: g.custom("test watch", [at], [g.tensor(*COUNTER)], b"")[0]))
    seen.clear()
    assert model(torch.tensor([9, 3, 6], dtype=torch.int32)).tolist() == [-9, 3, -6]
    assert set(seen) - {0} == {3}  # zeros tell the shapes of its results


def test_to_torch_takes_loops_and_branches():
    x = floats(2, 1, 4, 5)
    got = tgo.to_torch(keras_gru())(torch.from_numpy(x[:, 0]))[0]
    assert_same(got.detach(), LiteRT(keras_gru()).run([x])[0][:, 0])
    module = tgo.to_torch(guarded(lambda g, at: op(g, "MUL", at, at, dtype="int32")))
    assert module(torch.tensor([3, 8], dtype=torch.int32)).tolist() == [9, -8]
