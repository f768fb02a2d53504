"""A forked child cannot use its parent's OpenCL driver, and must give the same results without it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo

from ..support import networks
from ..support.litert import LiteRT, assert_same

pytestmark = [pytest.mark.opencl, pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.mark.parametrize("start", ["called", "loaded", "loaded in the child"])
def test_a_model_runs_in_a_data_loaders_worker(start):
    content = networks.halving(6)
    oracle, model = LiteRT(content), tgo.load(content, backend="opencl")
    (x,) = oracle.random_inputs(np.random.default_rng(0), 4)
    if start == "called":
        model(torch.from_numpy(x))

    def run(samples):
        own = tgo.load(content, backend="opencl") if start == "loaded in the child" else model
        return own(torch.from_numpy(np.stack(samples))), own.explain()

    loader = torch.utils.data.DataLoader(
        x, 4, num_workers=1, collate_fn=run, timeout=30, multiprocessing_context="fork"
    )
    ((result, plan),) = loader
    assert_same(result, oracle.run([x])[0])
    assert "OpenCL does not survive a fork" in plan
    assert_same(model(torch.from_numpy(x)), oracle.run([x])[0])
    assert model.steps()[-1].backend == "opencl"


def fork_and_exit():
    model, x = tgo.load(networks.halving(6), backend="opencl"), torch.ones(1, 6, dtype=torch.int8)
    want, rows = model(x), torch.arange(6.0).view(2, 3)
    with tgo.ops.use_backend("opencl"):
        tgo.ops.softmax(rows, -1)
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(30)
        torch.testing.assert_close(tgo.ops.softmax(rows, -1), rows.softmax(-1))
    assert torch.equal(model(x), want)


def test_a_child_runs_operators_and_exits_in_the_usual_way():
    command = [sys.executable, "-c", f"from {__name__} import fork_and_exit; fork_and_exit()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("OpenCL does not survive a fork") == 1
