"""`eval` on each path that pictures can take, beside its two halves: reading alone, and the model alone."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from measure import random_batch, seconds
from PIL import Image
from records import Run, gpu_name, make_parser

import tflite_gpu_ops as tgo
from tflite_gpu_ops.tools.data import images
from tflite_gpu_ops.tools.data.datasets import Files
from tflite_gpu_ops.tools.data.kinds import reader_for
from tflite_gpu_ops.tools.data.loading import cores_for_workers, loader
from tflite_gpu_ops.tools.data.preprocessing import Preprocessing

BATCH = 64
VIEWS = 50
PATHS = {"nothing": "cpu", "resizing": "cpu", "decoding and resizing": "gpu"}  # what the GPU does, and --decode
_PRINT_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def make_data(folder: Path, photograph: Path, count: int) -> Path:
    """Links to a few views of a photograph, as JPEGs of ImageNet's usual size."""
    (folder / "1").mkdir(parents=True)
    whole = Image.open(photograph).convert("RGB").resize((500, 375))
    for number in range(count):
        path = folder / "1" / f"{number}.jpg"
        if number < VIEWS:
            whole.resize(whole.size, box=(2 * number, number, 500 - number, 375 - number)).save(path, quality=90)
        else:
            path.symlink_to(f"{number % VIEWS}.jpg")
    return folder


def peak_memory(model: Path, folder: Path, workers: int, decode: str) -> float:
    """The command's, in GB. A process starts with its parent's peak, so a small one stands between."""
    options = f"--workers {workers} --batch-size {BATCH} --class-offset 0 --decode {decode}".split()
    command = [sys.executable, "-m", "tflite_gpu_ops", "eval", model, folder, *options]
    return int(subprocess.check_output([sys.executable, "-c", _PRINT_PEAK, *command])) * 1024 / 1e9


def reading_rate(model: tgo.Model, folder: Path, workers: int, decode: str) -> float:
    reader = reader_for(model, None, Preprocessing(decode=decode))
    data = Files(folder / "1", os.listdir(folder / "1"), int, reader)
    batches = [range(data.count)[start : start + BATCH] for start in range(0, data.count, BATCH)]
    start = time.perf_counter()
    with cores_for_workers(model):
        for loaded in loader(data, batches, workers, model):
            reader.feed(loaded.decoded, model.device)
    return data.count / (time.perf_counter() - start)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path, help="a classifier with an 8-bit input")
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--images", type=int, nargs="+", default=[4_096, 40_960])
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--quick", action="store_true", help="leave out the memory, and reading alone")
    options = parser.parse_args()
    run = Run("evaluation", options, gpu_name())
    model, workers = tgo.load(options.model), options.workers
    alone = BATCH / seconds(functools.partial(model, random_batch(model, BATCH)), 3)
    paths = PATHS if images.gpu_of(model) else {"nothing": "cpu"}
    for count in options.images:
        with tempfile.TemporaryDirectory() as name:
            folder = make_data(Path(name), options.photograph, count)
            first = None
            for on_gpu, decode in paths.items():
                is_forced = on_gpu == "nothing" and len(paths) > 1  # no option chooses this path
                with mock.patch.object(images, "gpu_of", return_value=None) if is_forced else contextlib.nullcontext():
                    report = tgo.evaluate(
                        model, folder, class_offset=0, batch_size=BATCH, workers=workers, decode=decode
                    )
                    reading = None if options.quick else reading_rate(model, folder, workers, decode)
                first = first or report
                run.add(
                    model=options.model.stem,
                    on_gpu=on_gpu,
                    workers=workers,
                    images=count,
                    peak_gb=None if options.quick or is_forced else peak_memory(options.model, folder, workers, decode),
                    eval_rate=report.samples_per_second,
                    speedup=report.samples_per_second / first.samples_per_second,
                    changed=sum(a != b for a, b in zip(report.predictions, first.predictions, strict=True)) / count,
                    decoding_rate=reading,
                    model_rate=alone,
                    share=reading and report.samples_per_second / min(reading, alone),
                )


if __name__ == "__main__":
    main()
