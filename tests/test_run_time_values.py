"""What only a run can tell: indices, loop counts, shapes, and what a user's custom operator gives."""

from unittest import mock

import numpy as np
import pytest
import torch
from flatbuffers import flexbuffers

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.reference import evaluate
from tflite_gpu_ops.importer import Importer
from tflite_gpu_ops.quantization.profiles import REFERENCE
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.runtime.program import Program

from .support.cases.stateful import add_function
from .support.generators import Generator
from .support.litert import LiteRT, assert_same
from .support.loops import counted, op


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("bad", [-1, 4, 2**31 - 1])
@pytest.mark.parametrize("name", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
def test_an_index_out_of_range_raises_as_in_litert_and_the_model_lives_on(name, bad):
    g = Generator(0, "float32")
    indices, rows = g.tensor([1], "int32"), g.constant(np.arange(8, dtype="f").reshape(4, 2))
    content = g.done([indices], g.operator(name, [rows, indices][:: -1 if "LOOKUP" in name else 1], g.like(rows)))
    model = tgo.load(content)
    with pytest.raises(RuntimeError):
        LiteRT(content).run([np.int32([[bad]])])
    for _ in range(3):
        with pytest.raises(ValueError, match=rf"{name}: an index is outside.*sample 1"):
            model(int32(0, bad)[:, None])
        assert model(int32(3, 1)[:, None]).flatten().tolist() == [6, 7, 2, 3]


@pytest.mark.parametrize("choices", [4, 5])
def test_an_arg_max_is_checked_only_if_it_can_leave_the_table(choices):
    g = Generator(0, "float32")
    x, rows = g.tensor([2, choices], "float32"), g.constant(np.arange(8, dtype="f").reshape(4, 2))
    best = g.operator("ARG_MAX", [x, g.integers([1])], g.tensor([2], "int32"), outputType=2)
    best = g.operator("RESHAPE", [best, g.integers([1, 2])], g.tensor([1, 2], "int32"))
    model = tgo.load(g.done([x], g.operator("GATHER", [rows, best], g.like(rows))))
    scores = torch.eye(choices)
    assert model(scores[[3, 1]]).flatten().tolist() == [6, 7, 2, 3]
    assert len(runner_of(model).declared_entry.faults) == choices - 4
    if choices > 4:
        with pytest.raises(ValueError, match="GATHER: an index is outside"):
            model(scores[[3, 4]])


def counting_loop(end=None):
    g, described = Generator(0, "int32"), [([], "int32")] * 2
    x = g.tensor([], "int32")
    inputs = [g.integers(0), g.operator("NEG", [x], g.like(x)) if end is None else g.integers(end)]
    count, _ = g.operator("WHILE", inputs, [g.like(x), g.like(x)], condSubgraphIndex=1, bodySubgraphIndex=2)
    g.connect([x], [g.operator("MUL", [count, x], g.like(x))])
    add_function(g, described, lambda at, end: [g.operator("NOT_EQUAL", [at, end], g.tensor([], "bool"))])
    add_function(g, described, lambda at, end: [g.operator("ADD", [at, g.integers(1)], g.like(at)), end])
    return g.content()


def test_the_plan_says_where_samples_run_alone():
    g = Generator(0, "int32")
    x = g.tensor([], "int32")
    numbers = g.operator("RANGE", [g.integers(0), g.operator("NEG", [x], g.like(x)), g.integers(1)], g.like(x))
    model = tgo.load(g.done([x], g.operator("SUM", [numbers, g.integers([0])], g.like(x))))
    assert [step.operators for step in model.steps()] == [("NEG",), ("RANGE", "SUM")]
    assert "outside the captured graph" in model.explain()
    assert model(int32(-3, -1, -5)).tolist() == [3, 0, 10]


def test_a_loop_on_the_data_batches_and_can_be_traced():
    model = tgo.load(counting_loop())
    assert "outside" not in model.explain()
    assert model(int32(-3, 0, -5)).tolist() == [-9, 0, -25]
    assert {x.item() for x in model.trace(int32(-3)[0]).values()} == {-3, 3, -9}


def test_a_loop_that_does_not_end_is_stopped():
    limits = tgo.Limits(loop_turns=50)
    with pytest.raises(tgo.ModelError, match="loop_turns"):
        tgo.load(counting_loop(-1), limits=limits)
    model = tgo.load(counting_loop(), limits=limits)
    with pytest.raises(tgo.ModelError, match="loop_turns"):
        model(int32(1))
    assert model(int32(-50, -50)).tolist() == [-2500] * 2


def test_a_loop_too_long_to_unroll_still_runs(monkeypatch):
    monkeypatch.setattr("tflite_gpu_ops.importer.walk._MAX_UNROLLED_OPERATORS", 200)
    model = tgo.load(counted(lambda g, t, x: op(g, "CONCATENATION", x, g.integers([[1]], dtype="f"), axis=1), 110))
    assert model(torch.zeros(1, 3)).sum() == 110
    assert "outside the captured graph" in model.explain()


def test_a_subgraph_that_calls_itself_is_refused():
    g = Generator(0, "float32")
    x = g.tensor([1], "float32")
    content = g.done([x], g.operator("IF", [g.constant(np.array([True])), x], g.like(x)))
    with pytest.raises(tgo.ModelError, match="subgraph_depth"):
        tgo.load(content)


def test_samples_with_results_of_different_shapes():
    g = Generator(0, "bool")
    x = g.tensor([3], "bool")
    model = tgo.load(g.done([x], g.operator("WHERE", [x], g.tensor([], "int64"))))
    flags = torch.tensor([[True, False, True], [False, True, False]])
    assert [model(row).flatten().tolist() for row in flags] == [[0, 2], [1]]
    with pytest.raises(ValueError, match="one by one"):
        model(flags)


def test_shape_arithmetic_follows_a_dynamic_axis():
    g = Generator(0, "float32")
    x = g.tensor([1, -1, 2], "float32")
    shape = g.operator("SHAPE", [x], g.tensor([3], "int32"), outType=2)
    reversed_shape = g.operator("REVERSE_V2", [shape, g.integers([0])], g.tensor([3], "int32"))
    model = tgo.load(g.done([x], g.operator("RESHAPE", [x, reversed_shape], g.like(x))))
    for length in 3, 8:
        x = torch.randn(4, 1, length, 2)
        assert_same(model(x), x.reshape(4, 2, length, 1))


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_custom_operator_gets_its_options_and_one_sample_at_a_time(is_declared):
    def scaled_and_counted(options, x):
        return x.mul_(options["factor"]), torch.tensor([sum(value > 0 for value in x.tolist()[0])], device=x.device)

    g = Generator(0, "float32")
    x, outputs = g.tensor([1, 3], "float32"), [g.tensor([1, 3] * is_declared, "float32"), g.tensor([1], "int64")]
    scaled, count = g.custom("test scale", [x], outputs, flexbuffers.Dumps({"factor": -2}))
    content = g.done([x], g.operator("ADD", [scaled, x], g.like(x)), count)
    tgo.register_custom_op("test scale", scaled_and_counted)
    model = tgo.load(content)
    for _ in range(3):
        x = torch.randn(5, 1, 3)
        total, count = model(x)
        assert_same(total, -x)
        assert_same(count, (x < 0).sum(2))

    tgo.register_custom_op("test scale", lambda options, x: x)
    with pytest.raises(tgo.ModelError, match="'test scale' gave"):
        tgo.load(content)(x)


def test_the_model_works_after_running_out_of_memory():
    model = tgo.load(counting_loop(2))
    model(int32(1))
    with (
        mock.patch.object(Program, "new_arena", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        model(int32(*range(500)))
    assert model(int32(4, 5)).tolist() == [8, 10]


def test_weights_stored_after_the_flatbuffer():
    g, weights = Generator(0, "float32"), np.arange(3, dtype="f")
    x, constant = g.tensor([3], "float32"), g.constant(weights)
    g.model.buffers[-1].data, g.model.buffers[-1].offset, g.model.buffers[-1].size = None, 4096, weights.nbytes
    content = g.done([x], g.operator("ADD", [x, constant], g.like(x))).ljust(4096, b"\0") + weights.tobytes()
    assert tgo.load(content)(torch.ones(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_the_turns_of_a_loop_share_its_weights(dtype):
    g, described = Generator(0, "float32"), [([], "int32"), ([1, 128], "float32")]
    x = g.tensor(*described[1])
    outputs = [g.tensor(*each) for each in described]
    g.connect([x], g.operator("WHILE", [g.integers(0), x], outputs, condSubgraphIndex=1, bodySubgraphIndex=2)[1:])
    add_function(g, described, lambda at, _: [g.operator("LESS", [at, g.integers(40)], g.tensor([], "bool"))])

    def body(at, x):
        weights = g.constant(np.roll(np.eye(128, dtype=dtype), 1, 0), 1.0 if dtype == "int8" else None)
        if dtype == "float16":
            weights = g.operator("DEQUANTIZE", [weights], g.tensor([128, 128], "float32"))
        turned = g.operator("FULLY_CONNECTED", [x, weights, -1], g.tensor(*described[1]))
        return [g.operator("ADD", [at, g.integers(1)], g.tensor([], "int32")), turned]

    add_function(g, described, body)
    model, x = tgo.load(g.content(), limits=tgo.Limits(total_bytes=2**17)), torch.randint(-1, 2, (3, 128)).float()
    assert_same(model(x), x.roll(40, 1))
    unrolled = Importer(runner_of(model).file, REFERENCE, tgo.Limits(total_bytes=2**17), evaluate).lower(
        0, [(1, 128)], {}
    )
    values = {value for node in unrolled.context.nodes for value in node.inputs}
    assert sum(value.operand.size == 128**2 for value in values) == 1
