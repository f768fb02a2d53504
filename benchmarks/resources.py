"""A model's time to its first result, its GPU memory, and its time for a sample, by batch size."""

import functools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from measure import DEVICE, check, random_batch, seconds
from records import Run, gpu_name, make_parser

import tflite_gpu_ops as tgo


def measured(path: Path, backend: str, batch: int) -> tuple[float, int, float]:
    """The seconds to the first result, the bytes of GPU memory with the input, and the seconds for a sample.

    The clock starts once torch is imported and the CUDA context exists.
    """
    torch.zeros(1, device=DEVICE).cpu()
    free = torch.cuda.mem_get_info()[0]
    start = time.perf_counter()
    model = tgo.load(path, backend=backend)
    x = random_batch(model, batch)
    model(x).cpu()
    elapsed = time.perf_counter() - start
    check(path, x, [model(x) for _ in range(3)][-1])
    used = free - torch.cuda.mem_get_info()[0]
    return elapsed, used, seconds(functools.partial(model, x), max(min(5120 // batch, 300), 2)) / batch


def in_a_new_process(path: Path, backend: str, batch: int) -> tuple[float, int, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, path, backend, batch).result()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path, help="a file with one 8-bit input")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 256, 2560])
    options = parser.parse_args()
    run = Run("resources", options, gpu_name())
    for batch in options.batch_size:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TFLITE_GPU_OPS_CACHE=folder, TRITON_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
            cold, _, _ = in_a_new_process(options.model, options.backend, batch)
            warm, memory, sample = in_a_new_process(options.model, options.backend, batch)
        run.add(
            model=options.model.stem,
            backend=options.backend,
            batch=batch,
            cold_seconds=cold,
            warm_seconds=warm,
            memory_mb=memory / 1e6,
            sample_us=sample * 1e6,
        )


if __name__ == "__main__":
    main()
