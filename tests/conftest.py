import os
from pathlib import Path

import pytest
import torch

from tflite_gpu_ops.backends.opencl_fallback.device import installed_devices
from tflite_gpu_ops.cli import main

from .support.backends import assert_ran_on, launched_kernels

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"  # or PoCL compiles again for each size of work group
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores already, and torch's threads spin while they wait

pytest_plugins = ["tests.support.stand_ins"]


def pytest_addoption(parser):
    parser.addoption("--complete", action="store_true", help="fail any test that is skipped, unless it needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--complete") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test with a `backend` parameter fails unless its models ran on that back end's kernels."""
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend not in ("triton", "cuda", "opencl"):
        return (yield)
    with launched_kernels(counts_reference_models=False) as kernels:
        result = yield
    mark = item.get_closest_marker("plain_torch")
    assert_ran_on(backend, kernels, *mark.args if mark else ())
    return result


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("opencl") and not installed_devices():
            item.add_marker(pytest.mark.skip(reason="needs an OpenCL driver"))


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # workers share what they compile
    os.environ.update(TFLITE_GPU_OPS_CACHE=str(folder / "kernels"), TRITON_CACHE_DIR=str(folder / "triton"))


@pytest.fixture(scope="session")
def data():
    """The folder of real models and cases. If it is named, it must be there."""
    if "TFLITE_GPU_OPS_DATA" not in os.environ:
        pytest.skip("TFLITE_GPU_OPS_DATA is not set")
    return Path(os.environ["TFLITE_GPU_OPS_DATA"]).resolve(strict=True)


@pytest.fixture(params=["reference", "triton", "cuda", pytest.param("opencl", marks=pytest.mark.opencl)])
def backend(request):
    """Without a GPU, Triton's interpreter and an emulator of CUDA run the same kernels on the CPU."""
    return request.param


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder, checks its status, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        got, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert got == status, printed
        assert status != 2 or printed.err.splitlines()[-1].startswith("tflite-gpu-ops: error: ")
        return printed

    return run
