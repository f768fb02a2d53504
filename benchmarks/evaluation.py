"""`eval` beside its two halves, decoding alone and the model alone, and its memory for two sizes of data."""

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
from records import Run, gpu_name, make_parser

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools.data.datasets import Files
from tflite_gpu_ops.tools.data.kinds import reader_for
from tflite_gpu_ops.tools.data.preprocessing import Preprocessing

BATCH = 64


def make_data(folder: Path, photograph: Path, count: int) -> Path:
    """Links to one JPEG of ImageNet's usual size."""
    (folder / "1").mkdir(parents=True)
    Image.open(photograph).convert("RGB").resize((500, 375)).save(first := folder / "1" / "0.jpg", quality=90)
    for number in range(1, count):
        first.with_name(f"{number}.jpg").symlink_to(first)
    return folder


def evaluated(path: Path, folder: Path, workers: int) -> tuple[float, float]:
    """The command's samples a second, and its peak memory in GB."""
    options = f"--workers {workers} --batch-size {BATCH} --class-offset 0 --json".split()
    command = [sys.executable, "-m", "tflite_gpu_ops", "eval", path, folder, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(printed)["samples_per_second"], usage.ru_maxrss * 1024 / 1e9


def decoding_rate(model: tgo.Model, folder: Path, workers: int) -> float:
    data = Files(folder / "1", os.listdir(folder / "1"), int, reader_for(model, None, Preprocessing()))
    batches = [range(data.count)[start : start + BATCH] for start in range(0, data.count, BATCH)]
    start = time.perf_counter()
    loader = torch.utils.data.DataLoader(data, None, sampler=batches, num_workers=workers)
    return sum(len(loaded.targets.samples) for loaded in loader) / (time.perf_counter() - start)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path, help="a classifier with an 8-bit input")
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 40_000])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    run = Run("evaluation", options, gpu_name())
    model = tgo.load(options.model)
    alone = BATCH / seconds(functools.partial(model, random_batch(model, BATCH)), 3)
    for count in options.images:
        with tempfile.TemporaryDirectory() as name:
            folder = make_data(Path(name), options.photograph, count)
            rate, memory = evaluated(options.model, folder, options.workers)
            decoding = decoding_rate(model, folder, options.workers)
        run.add(
            model=options.model.stem,
            workers=options.workers,
            images=count,
            peak_gb=memory,
            eval_rate=rate,
            decoding_rate=decoding,
            model_rate=alone,
            share=rate / min(decoding, alone),
        )


if __name__ == "__main__":
    main()
