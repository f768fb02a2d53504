"""What reaches NVIDIA's driver through cuda-bindings, as a stand-in for the driver sees it."""

import ctypes.util
import subprocess
from pathlib import Path

import pytest
import torch

from tflite_gpu_ops.backends import cuda
from tflite_gpu_ops.backends.nvidia import driver
from tflite_gpu_ops.backends.nvidia.graph import KernelGraph
from tflite_gpu_ops.backends.nvidia.kernel import Binary, NvidiaFunction, load_binary
from tflite_gpu_ops.backends.spec import Target
from tflite_gpu_ops.runtime.stream_order import Pieces

pytestmark = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="the real driver is installed")
GPU = torch.device("cuda", 0)
KERNEL = "function 7 sizes 5 1 1 128 1 1 4096"


@pytest.fixture(scope="module", autouse=True)
def _fake_driver(tmp_path_factory):
    pytest.importorskip("cuda.bindings")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("support") / "fake_driver.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    ctypes.CDLL(library)


@pytest.fixture
def calls(capfd, monkeypatch):
    """A function that gives the lines that the driver has printed since the last time."""
    monkeypatch.setattr(driver, "current_stream", lambda device: 33)
    return lambda: capfd.readouterr().out.splitlines()


def loaded(architecture):
    function = NvidiaFunction(None, None, Target("nvidia", architecture))
    function.binary = Binary(b"\x7fELF", f"for_{architecture}", 128, 4096)
    function.load(GPU)
    return function


@pytest.mark.parametrize(("architecture", "early_start"), [("86", ""), ("100", " attribute 6 is 1")])
def test_a_launch(architecture, early_start, calls):
    loaded(architecture).bind((-3, 1.0), 5)()
    assert calls() == [
        "attribute 8 is 4096",
        f"launch on 33 with 1 contexts{early_start} {KERNEL} arguments -3 {0x3F800000}",
    ]


def test_a_graph_starts_kernels_early_and_follows_its_tensors(calls):
    function, own, other = loaded("90"), torch.zeros(4), torch.zeros(4)
    calls()
    launches = [function.bind((own if number == 1 else 0, number), 5) for number in range(4)]
    graph = KernelGraph(launches, [[], [0], [], [1, 2]])
    built = calls()
    first = int(built[0].split()[1])
    assert built == [
        f"node {first} after {KERNEL} arguments 0 0",
        f"node {first + 1} after {KERNEL} arguments {own.data_ptr()} 1",
        f"1 edge from {first} to {first + 1} ports 1 0 type 1",
        f"node {first + 2} after {KERNEL} arguments 0 2",
        f"node {first + 3} after {first + 1} {first + 2} {KERNEL} arguments 0 3",
    ]
    rebind, replay = graph.aim_of([own]), "replay on 33 with 1 contexts"
    for x in other, own:
        rebind(x.data_ptr())
        graph()
        graph()
        assert calls() == [f"set node {first + 1} {KERNEL} arguments {x.data_ptr()} 1", replay, replay]


def test_pieces_are_graphs_around_the_steps_in_plain_torch(calls):
    launch = loaded("90").bind((0, 0), 5)
    replay = Pieces([launch, launch, lambda: print("torch", flush=True), launch])
    calls()
    replay()
    assert [line.split()[0] for line in calls()] == ["replay", "torch", "replay"]


def test_the_drivers_errors_are_named():
    with pytest.raises(RuntimeError, match=r"cuModuleLoadData failed: CUDA_ERROR_INVALID_IMAGE \(200\)"):
        load_binary(Binary(b"damaged", "kernel", 32), GPU)
    with pytest.raises(torch.OutOfMemoryError):
        load_binary(Binary(b"too large", "kernel", 32), GPU)


def test_a_new_stream_does_not_wait_for_the_default_one():
    assert driver.new_stream(GPU) == 101


def test_the_trial_loads_what_nvrtc_compiles(calls):
    cuda.try_out(Target("nvidia", "89"), GPU)
    assert calls() == ["attribute 8 is 0"]
