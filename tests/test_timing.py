"""Steps are timed where they run. How fast they are is for the benchmarks."""

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of
from tflite_gpu_ops.runtime.timing import step_seconds

from .support import networks
from .support.litert import LiteRT, assert_same


@pytest.mark.parametrize(
    "backend",
    ["reference", pytest.param("auto", marks=pytest.mark.gpu), pytest.param("opencl", marks=pytest.mark.opencl)],
)
def test_each_step_but_a_view_takes_time_and_the_model_still_works(backend):
    model, oracle = tgo.load(networks.classifier(), backend=backend), LiteRT(networks.classifier())
    times = step_seconds(runner_of(model).engine, runner_of(model).declared_entry, 3)
    assert [time > 0 for time in times] == [step.kernel != "view" for step in model.steps(3)]
    (x,) = oracle.random_inputs(np.random.default_rng(0), 3)
    assert_same(model(torch.from_numpy(x)), oracle.run([x])[0])
