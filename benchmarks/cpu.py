"""The reference back end beside LiteRT's reference kernels, on the CPU, one sample a call."""

import functools
from pathlib import Path

import torch
from measure import check, litert, random_batch, seconds
from records import Run, make_parser

import tflite_gpu_ops as tgo


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files with one 8-bit input")
    options = parser.parse_args()
    run = Run("cpu", options, None)
    for path in options.models:
        model = tgo.load(path, "cpu", backend="reference")
        x = random_batch(model, 1)
        check(path, x, model(x))
        ours = seconds(functools.partial(model, x), 3)
        theirs = seconds(functools.partial(litert(path), x.numpy()), 3)
        run.add(model=path.stem, threads=torch.get_num_threads(), ours_ms=ours * 1e3, litert_ms=theirs * 1e3)


if __name__ == "__main__":
    main()
