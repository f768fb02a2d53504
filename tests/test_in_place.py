"""A signature that writes a cache where it lies."""

import numpy as np
import pytest
import torch

from tflite_gpu_ops.runtime.model import runner_of

from .support.backends import each_general_backend, load
from .support.generators import Generator


def caches(reads_old=False):
    """Two caches, of which a row and a column are updated."""
    g = Generator(0, "float32")
    keys, values, new = (g.tensor(shape, "float32") for shape in [(1, 8, 8), (1, 8, 8), (1, 1, 8)])
    row, column = g.tensor((3,), "int32"), g.tensor((3,), "int32")
    turned = g.operator("RESHAPE", [new, g.integers([1, 8, 1])], g.tensor((1, 8, 1), "float32"))
    results = {
        "keys": g.operator("DYNAMIC_UPDATE_SLICE", [keys, new, row], g.tensor((1, 8, 8), "float32")),
        "values": g.operator("DYNAMIC_UPDATE_SLICE", [values, turned, column], g.tensor((1, 8, 8), "float32")),
    }
    factors = [keys if reads_old else results["keys"], results["values"]]
    results["product"] = g.operator("BATCH_MATMUL", factors, g.tensor((1, 8, 8), "float32"))
    inputs = {"keys": keys, "values": values, "new": new, "row": row, "column": column}
    g.connect(list(inputs.values()), list(results.values()))
    g.signature("step", inputs, results)
    return g.content()


def step(model, keys, values, position):
    """With what torch gives."""
    new = torch.arange(24.0, device=model.device).view(3, 1, 1, 8) + position
    starts = {"row": [0, position, 0], "column": [0, 0, position]}
    starts = {name: torch.tensor(start, dtype=torch.int32, device=model.device) for name, start in starts.items()}
    want = keys.expand(3, 1, 8, 8).clone(), values.expand(3, 1, 8, 8).clone()
    want[0][:, :, position] = want[1][..., position] = new[:, :, 0]
    result = model.signatures["step"].in_place(keys=keys, values=values, new=new, **starts)
    assert torch.equal(result["keys"], want[0])
    assert torch.equal(result["values"], want[1])
    return result


@each_general_backend
def test_caches_stay_where_they_are(backend):
    model = load(caches(), backend)
    keys, values = (torch.ones(3, 1, 8, 8, device=model.device) for _ in range(2))
    for position in range(4):  # on a GPU the later calls replay a graph
        result = step(model, keys, values, position)
        assert (result["keys"].data_ptr(), result["values"].data_ptr()) == (keys.data_ptr(), values.data_ptr())
        np.testing.assert_allclose(result["product"].cpu(), keys.cpu() @ values.cpu(), 1e-5)


@pytest.mark.gpu
def test_a_repeated_call_leaves_a_cache_that_is_given_twice_alone():
    model = load(caches(), "triton")
    keys, values = (torch.ones(3, 1, 8, 8, device=model.device) for _ in range(2))
    for position in range(3):
        step(model, keys, values, position)
    before = keys.clone()
    step(model, keys, keys, 5)
    assert torch.equal(keys, before)


@pytest.mark.parametrize("case", ["read again", "given twice", "shared by the batch"])
def test_an_input_that_is_still_needed_is_left_alone(case):
    model = load(caches(reads_old=case == "read again"), "reference")
    keys = torch.ones((1, 8, 8) if case == "shared by the batch" else (3, 1, 8, 8))
    step(model, keys, keys if case == "given twice" else torch.ones(3, 1, 8, 8), 2)
    assert (keys == 1).all()


def test_tritons_kernel_can_write_into_its_own_input():
    model = load(caches(), "triton")
    program = runner_of(model).declared_program
    program.load(1)
    node, kernel = next(iter(program.kernels(1).items()))
    by_shape = {(1, 8, 8): torch.ones(1, 8, 8), (1, 1, 8): torch.zeros(1, 8), (3,): torch.tensor([[0, 2, 0]]).int()}
    inputs = [by_shape[x.shape].to(model.device) for x in node.inputs]
    cache = next(x for x in inputs if x.dim() == 3)
    (launch,) = kernel.bind(inputs, [cache], None)
    launch()
    assert cache.sum(2).tolist() == [[8, 8, 0, 8, 8, 8, 8, 8]]
