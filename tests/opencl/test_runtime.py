"""A model stays on the device."""

import pickle
import subprocess
import sys
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.model import runner_of

from ..support.generators import Generator
from ..support.litert import LiteRT, assert_same, check_against_litert
from ..support.networks import SAME, classifier, float_sum

pytestmark = pytest.mark.opencl


def example(content, samples=3):
    oracle = LiteRT(content)
    inputs = oracle.random_inputs(np.random.default_rng(samples), samples)
    return list(map(torch.from_numpy, inputs)), oracle.run(inputs)


@pytest.mark.parametrize("content", [classifier(), float_sum([3, 5], [5])], ids=["classifier", "two in, two out"])
def test_a_later_call_is_one_upload_the_launches_and_one_download(content, seen):
    model, (inputs, _) = tgo.load(content, backend="opencl"), example(content)
    model(*map(torch.zeros_like, inputs))
    vars(seen).update(buffers=0, images=0, arguments=0, copies=[], work_groups=[])
    results = model(*inputs)
    assert_same(results[0] if isinstance(results, tuple) else results, example(content)[1][0])
    assert (seen.buffers, seen.images, seen.arguments, seen.copies) == (0, 0, 0, ["up", "down"])
    assert len(seen.work_groups) == sum(step.kernel != "view" for step in model.steps(3))


@pytest.mark.parametrize("length", [5, 2**17], ids=["by one thread", "by torch"])
def test_a_repeated_call_copies_each_input_and_result(length):
    content = float_sum([3, length], [length])
    model, oracle, calls = tgo.load(content, backend="opencl"), LiteRT(content), []
    for seed in range(3):
        inputs = oracle.random_inputs(np.random.default_rng(seed), 2)
        calls.append((model(*map(torch.from_numpy, inputs)), oracle.run(inputs)))
    assert runner_of(model).engine._repeats
    for results, wanted in calls:
        for got, want in zip(results if isinstance(results, tuple) else [results], wanted, strict=True):
            assert_same(got, want)


def test_another_batch_size_uploads_no_weights(seen):
    model, ((x,), (want,)) = tgo.load(classifier(), backend="opencl"), example(classifier())
    assert {step.backend for step in model.steps()} == {"opencl"}
    model(x)
    seen.buffers = 0
    assert_same(model(x[:2]), want[:2])
    assert seen.buffers == 0


def test_a_step_with_no_kernel_runs_on_the_cpu_and_the_plan_says_so(seen):
    g = Generator(0, "float32")
    x = g.activation((1, 4, 4, 8), 0.05)
    first = g.filtered("CONV_2D", x, (8, 3, 3, 8), **SAME)
    sums = g.operator("CUMSUM", [first, g.integers(1)], g.like(x))
    content = g.done([x], g.filtered("CONV_2D", sums, (8, 3, 3, 8), **SAME), first)
    assert [name.partition(".")[0] for name in check_against_litert(content, "opencl")] == [
        *("opencl", "reference", "opencl")
    ]
    assert seen.copies == ["up", "down", "up", "down"]
    assert "no opencl kernel fits, so plain torch runs it" in tgo.load(content, backend="opencl").explain()


def test_threads_share_a_model_and_keep_their_results():
    model, examples = tgo.load(classifier(), backend="opencl"), [example(classifier(), n) for n in (1, 2, 5, 9)] * 6
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: model(*pair[0]), examples))
    for got, (_, (want,)) in zip(results, examples, strict=True):
        assert_same(got, want)


def test_a_pickle_keeps_its_device():
    from tflite_gpu_ops.backends.opencl_fallback.device import open_device

    model, ((x,), (want,)) = tgo.load(classifier(), opencl_device=open_device(None).handle), example(classifier())
    model(x)
    copy = pickle.loads(pickle.dumps(model))
    assert f"(OpenCL {open_device(None).label})" in copy.explain()
    assert_same(copy(x), want)


SECOND_PROCESS = """
import sys, pyopencl, torch, tflite_gpu_ops as tgo
real = pyopencl._cl._Program
def from_binaries_only(context, devices, binaries):
    return real(context, devices, binaries)
pyopencl._cl._Program = from_binaries_only
print(tgo.load(sys.stdin.buffer.read(), backend="opencl")(torch.ones(1, 6, 6, 3, dtype=torch.int8)).tolist())
"""


def test_another_process_finds_the_programs_on_disk(monkeypatch):
    monkeypatch.undo()  # build with the options that the other process has
    x = np.ones((1, 1, 6, 6, 3), np.int8)
    check_against_litert(classifier(), "opencl", [x])
    printed = subprocess.check_output([sys.executable, "-c", SECOND_PROCESS], input=classifier()).decode()
    assert printed.strip() == str(LiteRT(classifier()).run([x])[0][0].tolist())


def test_a_build_that_logs_neither_warns_nor_touches_the_filters(monkeypatch):
    from tflite_gpu_ops.backends.opencl_fallback import compiler

    def watched(key, build):
        seen.append(warnings.filters)
        return build()

    source_of, seen = compiler.source_of, []
    monkeypatch.setattr(compiler, "source_of", lambda launch: f"#warning {uuid.uuid4()}\n{source_of(launch)}")
    monkeypatch.setattr(compiler, "_OPTIONS", [option for option in compiler._OPTIONS if option != "-w"])
    monkeypatch.setattr(compiler, "cached", watched)
    with warnings.catch_warnings(action="error"), tgo.use_backend("opencl"):
        assert tgo.ops.softmax(torch.zeros(1, 4)).tolist() == [[0.25] * 4]
        assert {filters is warnings.filters for filters in seen} == {True}
