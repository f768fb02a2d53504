"""Loads a model with the CUDA kernel for float16 blocks and Triton's for the rest, with or without a GPU."""

from dataclasses import replace
from unittest import mock

import tflite_gpu_ops as tgo
from tflite_gpu_ops.backends.cuda import halves
from tflite_gpu_ops.backends.placement import place
from tflite_gpu_ops.runtime import runner

from .backends import HAS_GPU, HOPPER, emulated


def load_in_half(source):
    placement = place("auto" if HAS_GPU else "triton", None)
    selectors = placement.selectors if HAS_GPU else {"cuda": _select_emulated} | placement.selectors
    placement = replace(placement, selectors=selectors)
    with mock.patch.object(runner, "place", return_value=placement):
        return tgo.load(source, precision="float16")


def _select_emulated(problem, batch):
    with mock.patch.object(halves, "HalfFunction", emulated(halves.HalfFunction, "halves_on_cpu.h")):
        return halves.select(HOPPER, problem, batch)
