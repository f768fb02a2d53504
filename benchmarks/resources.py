"""A model's time to its first result, its GPU memory, and its time per image at a very large batch."""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import torch
from measure import check, random_batch, seconds

import tflite_gpu_ops as tgo


def first_result(path: Path, backend: str, batch: int, label: str) -> None:
    """In a new process. The clock starts once torch is imported and the CUDA context exists."""
    torch.zeros(1, device="cuda").cpu()
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    model = tgo.load(path, backend=backend)
    x = random_batch(model, batch)
    model(x).cpu()
    elapsed = time.perf_counter() - start
    check(path, x, [model(x) for _ in range(3)][-1])
    used = free - torch.cuda.mem_get_info()[0]
    print(f"batch {batch}, {label} caches: first result after {elapsed:.1f} s; {used / 1e6:.0f} MB with the input")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file with one 8-bit input")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    for batch in 1, 256:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TFLITE_GPU_OPS_CACHE=folder, TRITON_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
            for label in "cold", "warm":
                work = arguments.model, arguments.backend, batch, label
                process = multiprocessing.get_context("spawn").Process(target=first_result, args=work)
                process.start(), process.join()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TFLITE_GPU_OPS_CACHE=folder, TRITON_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
        model = tgo.load(arguments.model, backend=arguments.backend)
        for batch in 256, 2560:
            x = random_batch(model, batch)
            print(f"batch {batch}: {seconds(functools.partial(model, x), 5120 // batch) / batch * 1e6:.2f} µs an image")
            check(arguments.model, x, model(x))


if __name__ == "__main__":
    main()
