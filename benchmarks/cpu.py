"""The reference back end beside LiteRT's reference kernels, on the CPU, one sample a call."""

import argparse
import functools
from pathlib import Path

import torch
from measure import check, litert, random_batch, seconds

import tflite_gpu_ops as tgo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files with one 8-bit input")
    for path in parser.parse_args().models:
        model = tgo.load(path, backend="reference")
        x = random_batch(model, 1)
        check(path, x, model(x))
        ours = seconds(functools.partial(model, x), 3)
        theirs = seconds(functools.partial(litert(path), x.numpy()), 3)
        print(
            f"{path.stem}: {ours * 1e3:.1f} ms on {torch.get_num_threads()} threads, "
            f"LiteRT {theirs * 1e3:.1f} ms, speed-up {theirs / ours:.2f}"
        )


if __name__ == "__main__":
    main()
