"""Triton compiles for NVIDIA GPUs in processes of its own."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.spec import Call, LaunchSpec, Target
from tflite_gpu_ops.backends.triton_kernels import workers
from tflite_gpu_ops.backends.triton_kernels.compiler import Specialization
from tflite_gpu_ops.ir.operations import Concat, Operand, Problem

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it compiles in the caller's process")


def threads_of_a_kernel(warps=1, source="trial"):
    problem = Problem(Concat(0), (), (Operand((1,), np.dtype(np.int32)),))
    launch = LaunchSpec(source, (Call.OUTPUT,), {}, lambda _: 1, warps=warps)
    code, _, threads, _ = workers.cubin(*Specialization(problem, launch, Target("nvidia", "90", 100)).job())
    assert code.startswith(b"\x7fELF")
    return threads


def test_each_thread_gets_its_own_kernel_from_a_process_without_torch():
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(threads_of_a_kernel, (1, 2, 4))) == [32, 64, 128]
    assert "libtorch" not in Path(f"/proc/{workers._server.process.pid}/maps").read_text()


def test_an_error_reaches_the_caller():
    with pytest.raises(tgo.BackendError, match=r"No module named .*absent"):
        threads_of_a_kernel(source="absent")
    assert threads_of_a_kernel() == 32


def test_it_outlives_an_interrupt_and_starts_again_if_it_is_killed():
    threads_of_a_kernel()
    process = workers._server.process
    os.kill(process.pid, signal.SIGINT)
    assert threads_of_a_kernel() == 32
    assert workers._server.process is process
    process.kill()
    process.wait()
    assert threads_of_a_kernel() == 32


def test_a_triton_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "triton.py").write_text("raise ImportError('libtriton.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workers, "_server", None)
    with pytest.raises(tgo.BackendError, match=r"libtriton\.so is missing"):
        threads_of_a_kernel()
