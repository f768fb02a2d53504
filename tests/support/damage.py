"""Damages files. As a program it does so many times over: python -m tests.support.damage COUNT FILE..."""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch

import tflite_gpu_ops as tgo
from tflite_gpu_ops.importer import BadValueError

LIMITS = tgo.Limits(tensor_bytes=2**20, loop_turns=100)


def damaged(content, rng):
    if rng.random() < 0.1:
        return content[: rng.integers(len(content))]
    changed = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        changed[rng.integers(len(content))] = rng.choice([0, 1, 2, 3, 9, 127, 128, 255, rng.integers(256)])
    return bytes(changed)


def runs(content):
    """Zeros are no valid divisors or indices for every file, so the model may refuse them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            model = tgo.load(content, "cpu", limits=LIMITS)
            model(*(torch.zeros(info.shape, dtype=info.dtype) for info in model.inputs))
    except (tgo.ModelError, BadValueError):
        return False
    return True


if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        count = sum(runs(damaged(path.read_bytes(), np.random.default_rng(seed))) for seed in range(int(sys.argv[1])))
        print(f"{path}: {count} ran, and the others were refused")
