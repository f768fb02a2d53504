"""LiteRT and tflite-micro, in a process of their own, because some files and inputs make them abort."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from ..dropin.imports import is_stand_in
from ..errors import BackendError

Sample = Sequence[np.ndarray]
_PACKAGES = {"LiteRT": ("ai_edge_litert", "litert"), "tflite-micro": ("tflite_micro", "micro")}
_MICRO_ARENA_BYTES = 2**29


def apart(runtime: str, function: Callable, *arguments: Any) -> Any:
    """Calls a function of this module. Whatever stops it becomes a BackendError."""
    package, extra = _PACKAGES[runtime]
    if not (spec := find_spec(package)) or is_stand_in(spec):
        raise BackendError(f"{runtime} is not installed: pip install 'tflite-gpu-ops[{extra}]'")
    with tempfile.TemporaryDirectory() as folder:
        result, job = Path(folder, "result"), pickle.dumps((function.__name__, arguments))
        # sys.path lacks the folder through which `exec` installs our classes, so the child has the real ones.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run([sys.executable, "-m", __name__, result], input=job, capture_output=True, env=environment)
        if done.returncode == 0:
            return pickle.loads(result.read_bytes())
    if done.returncode < 0:
        raise BackendError(f"{runtime} ended its process on this file and input ({signal.strsignal(-done.returncode)})")
    raise BackendError(f"{runtime} failed: {(done.stderr.decode(errors='replace').splitlines() or ['?'])[-1][:400]}")


def litert_tensors(
    content: bytes, subgraph: int, samples: Sequence[Sample], wanted: list[int], resolver: str
) -> list[dict]:
    results = []
    for sample in samples:  # each from a fresh state
        interpreter = _litert(_giving(content, subgraph, wanted), sample, resolver)
        interpreter.invoke()
        results.append(
            {index: np.asarray(interpreter.get_tensor(index)) for index in wanted if _has(interpreter, index)}
        )
    return results


def micro_tensors(content: bytes, subgraph: int, samples: Sequence[Sample], wanted: list[int]) -> list[dict]:
    from tflite_micro.python.tflite_micro.runtime import Interpreter

    results = []
    for sample in samples:
        interpreter = Interpreter.from_bytes(_giving(content, subgraph, wanted), arena_size=_MICRO_ARENA_BYTES)
        for position, x in enumerate(sample):
            interpreter.set_input(x, position)
        interpreter.invoke()
        results.append({index: interpreter.get_output(position) for position, index in enumerate(wanted)})
    return results


def litert_seconds(content: bytes, subgraph: int, sample: Sample, batch: int, threads: int, budget: float) -> float:
    """For one sample under XNNPACK."""
    content = _giving(content, subgraph) if subgraph else content
    interpreter = _litert(content, [np.concatenate([x] * batch) if batch > 1 else x for x in sample], "AUTO", threads)
    calls = max(int(budget / 3 / min(timeit.repeat(interpreter.invoke, number=1, repeat=2))), 1)
    if batch > 1 and any(tuple(y["shape"][:1]) != (batch,) for y in interpreter.get_output_details()):
        raise ValueError("it does not batch this file")
    return sorted(timeit.repeat(interpreter.invoke, number=calls, repeat=3))[1] / calls / batch


def _litert(content: bytes, sample: Sample, resolver: str, threads: int = 1) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType[resolver]
    interpreter = Interpreter(model_content=content, num_threads=threads, experimental_op_resolver_type=kernels)
    inputs = list(zip(interpreter.get_input_details(), sample, strict=True))
    for details, x in inputs:
        if tuple(details["shape"]) != x.shape:
            interpreter.resize_tensor_input(details["index"], x.shape)
    interpreter.allocate_tensors()
    for details, x in inputs:
        interpreter.set_tensor(details["index"], x)
    return interpreter


def _has(interpreter: Any, index: int) -> bool:
    """LiteRT gives no empty tensor."""
    return 0 not in interpreter._get_tensor_details(index, 0)["shape"]


def _giving(content: bytes, subgraph: int, outputs: list[int] | None = None) -> bytes:
    """The file with that subgraph first, and these tensors as its outputs: XNNPACK and tflite-micro show no others."""
    from ai_edge_litert.schema_py_generated import ModelT

    model, builder = ModelT.InitFromPackedBuf(content), flatbuffers.Builder()
    first = model.subgraphs[0] = copy.copy(model.subgraphs[subgraph])
    first.outputs = first.outputs if outputs is None else outputs
    model.signatureDefs = None
    for buffer in model.buffers:
        if buffer.offset > 1:  # after the FlatBuffer
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


if __name__ == "__main__":
    name, job_arguments = pickle.load(sys.stdin.buffer)
    Path(sys.argv[1]).write_bytes(pickle.dumps(globals()[name](*job_arguments)))
