"""Timing, inputs and LiteRT, for all benchmarks."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import tflite_gpu_ops as tgo
from tflite_gpu_ops.runtime.program import Program


def seconds(call: Callable[[], object], calls: int, rounds: int = 7) -> float:
    """The median time of one call, when calls are made back to back and the GPU is awaited once at the end."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    call(), call()
    times = []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def as_graph(call: Callable[[], object], times: int = 1) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(times):
            call()
    return graph.replay


def replayed_seconds(call: Callable[[], object]) -> float:
    """The time of one of 20 calls in a graph. They reuse their inputs, so small ones stay in the L2 cache."""
    call(), call()
    return seconds(as_graph(call, 20), 10, rounds=5) / 20


def floors(program: Program, batch: int, bandwidth: float) -> list[float]:
    """For each launch, the time to read its activations and write its result once."""
    nodes = program.kernels(batch)
    return [batch * sum(value.operand.nbytes for value in (*node.inputs, node.output)) / bandwidth for node in nodes]


def random_batch(model: tgo.Model, size: int) -> torch.Tensor:
    """For a model with one 8-bit input."""
    (info,) = model.inputs
    generator = torch.Generator(model.device).manual_seed(0)
    raw = torch.randint(256, (size, *info.shape[1:]), generator=generator, dtype=torch.uint8, device=model.device)
    return raw.view(info.dtype)


def litert(path: Path, threads: int | None = None) -> Callable[[np.ndarray], np.ndarray]:
    """XNNPACK on that many threads, or else the reference kernels."""
    resolver = OpResolverType.AUTO if threads else OpResolverType.BUILTIN_REF
    interpreter = Interpreter(model_path=str(path), num_threads=threads, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    first, last = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def run(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(first, x)
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return run


def check(path: Path, x: torch.Tensor, y: torch.Tensor) -> None:
    """Stop unless the first, middle and last samples equal LiteRT's."""
    reference = litert(path)
    for sample in {0, len(x) // 2, len(x) - 1}:
        if not np.array_equal(y[sample, None].cpu().numpy(), reference(x[sample, None].cpu().numpy())):
            raise SystemExit(f"{path.name}: sample {sample} of {len(x)} differs from LiteRT's reference kernels")
