"""`eval` beside its two halves, decoding alone and the model alone, and its memory for two sizes of data."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import random_batch, seconds
from PIL import Image

import tflite_gpu_ops as tgo
from tflite_gpu_ops.cli.parser import make_parser
from tflite_gpu_ops.tools.data.classes import Classes
from tflite_gpu_ops.tools.data.datasets import open_data
from tflite_gpu_ops.tools.data.preprocessing import Preprocessing


def make_data(folder: Path, photograph: Path, count: int) -> Path:
    """Links to one JPEG of ImageNet's usual size."""
    (folder / "1").mkdir(parents=True)
    Image.open(photograph).convert("RGB").resize((500, 375)).save(first := folder / "1" / "0.jpg", quality=90)
    for number in range(1, count):
        first.with_name(f"{number}.jpg").symlink_to(first)
    return folder


def evaluated(arguments: list[str]) -> tuple[float, float]:
    """Samples a second, and the peak memory in MB."""
    with subprocess.Popen([sys.executable, "-m", "tflite_gpu_ops", *arguments], stdout=subprocess.PIPE) as process:
        printed, usage = process.stdout.read(), os.wait4(process.pid, 0)[2]
    return json.loads(printed)["samples_per_second"], usage.ru_maxrss / 1024


def decoding_rate(model: tgo.Model, options: argparse.Namespace) -> float:
    data, size = open_data(options.data, model, Classes(2, None, 0), Preprocessing()), options.batch_size
    batches = [range(len(data.targets))[start : start + size] for start in range(0, len(data.targets), size)]
    start = time.perf_counter()
    loader = torch.utils.data.DataLoader(data, None, sampler=batches, num_workers=options.workers)
    return sum(len(loaded.samples) for loaded in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier with an 8-bit input")
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--images", type=int, default=40_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for count in options.images // 4, options.images:
            data = make_data(Path(folder, str(count)), options.photograph, count)
            arguments = f"--workers {os.cpu_count()} --class-offset 0 --json".split()
            rate, memory = evaluated(arguments := ["eval", str(options.model), str(data), *arguments])
            print(f"eval of {count:,} images: {rate:,.0f} a second, {memory:,.0f} MB")
        model, settings = tgo.load(options.model), make_parser().parse_args(arguments)
        decoding = decoding_rate(model, settings)
    alone = settings.batch_size / seconds(functools.partial(model, random_batch(model, settings.batch_size)), 3)
    share = rate / min(decoding, alone)
    print(f"decoding: {decoding:,.0f}; the model: {alone:,.0f}; eval keeps {share:.0%} of the slower")


if __name__ == "__main__":
    main()
