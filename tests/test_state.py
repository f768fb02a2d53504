"""A model with state, whose output is the running total of its inputs."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from .support.cases.stateful import handle
from .support.generators import Generator

START = 100.0


def accumulator(grows=False):
    """`add` adds x to the total, or appends it, and divides an integer on the way. `peek` gives the total."""
    g = Generator(0, "float32")
    x, divisor = g.tensor((1, 2), "float32"), g.tensor((1,), "int32")
    g.operator("CALL_ONCE", [], [], initSubgraphIndex=1)
    variable = handle(g)
    pair = [g.operator("READ_VARIABLE", [variable], g.tensor((1, 2), "float32")), x]
    total = g.operator("CONCATENATION", pair, g.like(x), axis=1) if grows else g.operator("ADD", pair, g.like(x))
    g.operator("ASSIGN_VARIABLE", [variable, total], [])
    g.operator("FLOOR_DIV", [divisor, divisor], g.tensor((1,), "int32"))
    g.connect([x, divisor], [total])
    g.signature("add", {"x": x, "divisor": divisor}, {"total": total})
    g.add_subgraph()
    g.operator("ASSIGN_VARIABLE", [handle(g), g.constant(np.full((1, 2), START, "f"))], [])
    g.connect([], [])
    g.add_subgraph()
    unused, total = g.tensor((1,), "int32"), g.operator("READ_VARIABLE", [handle(g)], g.tensor((1, 2), "float32"))
    g.signature("peek", {"unused": unused}, {"total": total})
    return tgo.load(g.done([unused], total))


def add(model, *rows, divisor=1):
    x = torch.tensor(rows, dtype=torch.float32)[:, None].expand(-1, 2)
    return (model(x, torch.tensor([divisor], dtype=torch.int32))[:, -1] - START).tolist()


def test_each_sample_has_its_own_until_it_is_reset():
    model = accumulator()
    assert [add(model, 1, 10), add(model, 2, 20), add(model, 3, 30)] == [[1, 10], [3, 30], [6, 60]]
    with pytest.raises(ValueError, match=r"2 sample.*got 3.*reset_state"):
        add(model, 1, 2, 3)
    model.reset_state()
    assert add(model, 1, 2, 3) == [1, 2, 3]


def test_signatures_share_it():
    model = accumulator()
    add(model, 5)
    assert model.signatures["peek"](unused=torch.zeros(1, dtype=torch.int32)).tolist() == [[START + 5] * 2]


def test_looking_inside_and_failed_calls_leave_it_alone():
    model, inputs = accumulator(), (torch.ones(1, 2), torch.ones(1, dtype=torch.int32))
    model.trace(inputs[0].expand(7, 2), inputs[1])
    with pytest.raises(ValueError, match="division by zero"):
        add(model, 1, 2, divisor=0)
    add(model, 5)
    assert model.trace(*inputs)[runner_of(model).file.subgraphs[0].outputs[0]].tolist() == [[START + 6] * 2]
    model.explain(9)
    with pytest.raises(ValueError, match="division by zero"):
        add(model, 1, divisor=0)
    assert add(model, 1) == [6]


def test_it_is_copied_stored_and_moved_with_the_model():
    model, fresh = accumulator(), accumulator()
    with torch.inference_mode():
        add(model, 1, 2)
    stored = model.state_dict()
    fresh.load_state_dict(stored)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fresh, model.cpu().half():
        assert add(twin, 10, 10) == [11, 12]
    fresh.load_state_dict(stored)
    assert add(fresh, 0, 0) == [1, 2]
    fresh.load_state_dict(accumulator().state_dict())
    assert add(fresh, 4) == [4]


def test_a_variable_may_change_its_shape():
    model = accumulator(grows=True)
    shapes = [model(torch.ones(3, 2), torch.ones(1, dtype=torch.int32)).shape for _ in range(3)]
    assert shapes == [(3, 4), (3, 6), (3, 8)]


def test_threads_lose_no_update():
    model = accumulator()
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: add(model, 1)[0], range(60)))
    assert sorted(totals) == list(range(1, 61))


@pytest.mark.gpu
def test_each_replay_of_the_callers_graph_carries_it_on():
    model, graph = accumulator(), torch.cuda.CUDAGraph()
    inputs = torch.ones(3, 2, device="cuda"), torch.ones(1, dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        total = model(*inputs)
    for _ in range(4):
        graph.replay()
    assert total.unique().tolist() == [START + 4]
    assert model(*inputs).unique().tolist() == [START + 5]


@pytest.mark.parametrize("samples", [[1], 1, [-2], np.array([False, True, False]), torch.tensor([1])])
def test_single_samples_forget_it(samples):
    model = accumulator()
    model.reset_state(samples)
    add(model, 1, 10, 100)
    model.reset_state(samples)
    model.reset_state([])
    assert add(model, 1, 10, 100) == [2, 10, 200]
    for wrong, error in ([3], IndexError), ([True], ValueError), ([0.0], ValueError):
        with pytest.raises(error):
            model.reset_state(wrong)
    assert add(model, 0, 0, 0) == [2, 10, 200]


def test_a_quantized_state_starts_again_from_its_zero_point(data):
    model = tgo.load(data / "models" / "lstm_mnist_int8.tflite")
    x = torch.randint(-128, 128, (2, 28, 28), dtype=torch.int8, generator=torch.Generator().manual_seed(0))
    model(x)
    first = {name: rows.clone() for name, rows in runner_of(model).state.tensors.items()}
    model.reset_state([0])
    model(x)
    for name, rows in runner_of(model).state.tensors.items():
        assert torch.equal(rows[0], first[name][0])
