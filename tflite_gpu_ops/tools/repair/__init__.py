"""Moves a file's weights and biases so that its outputs come closer to its float twin's."""

import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ...convert.trainable import SUFFIXES, check_not_source
from ...errors import ModelError
from ...files import check_destination
from ...runtime.model import Model, Source
from ..data.real_inputs import Data
from ..diagnose import open_with_inputs
from ..twins import FloatNetwork, TwinSource, full_precision, open_twin, twin_path
from .correction import corrected
from .distillation import Student
from .spool import Spool

_LEAST_SAMPLES = 8
_HELD_BACK, _CHECKED = 0.2, 0.15  # shares of the samples: for the outcome, and for choices along the way
_MOST_CHECKED = 256
_CALIBRATION_BYTES = {"cpu": 2**29, "cuda": 2**32}  # of the float network's tensors
_MOST_CALIBRATED = 64
_BATCH = 32


@dataclass(frozen=True)
class RepairOutcome:
    """Errors are the mean squared difference from the twin's outputs, on samples that nothing was fitted to."""

    error_before: float
    error_after: float
    samples: int  # that were used, with those held back
    held_back: int
    is_written: bool


def repair(
    model: Model | Source,
    data: Data,
    float_model: TwinSource,
    output: str | os.PathLike,
    *,
    steps: int = 200,
    max_samples: int = 4096,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> RepairOutcome:
    """Corrects roundings and biases layer by layer, distils for at most `steps`, and saves the result if it is better.

    `data` and the options are as for `diagnose`. Of more than `max_samples`, so many are drawn at random.
    """
    if float_model is None:
        raise ValueError("repair needs the float twin: a .tflite file, or the module that the file was made from")
    if steps < 0 or max_samples < _LEAST_SAMPLES:
        raise ValueError(f"repair needs 0 or more steps, and max_samples of at least {_LEAST_SAMPLES}")
    output = Path(output)
    loaded, inputs, settings = open_with_inputs("repair", model, data, {"batch_size": _BATCH} | options)
    check_destination(output, SUFFIXES, [twin_path(float_model), *inputs.files])
    if not overwrite:
        check_not_source(output, model)
    if isinstance(float_model, Model):
        check_not_source(output, float_model)
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        teacher = FloatNetwork(loaded, open_twin(float_model, loaded), inputs.probe)
        student = Student(loaded, teacher, settings.batch_size, progress)
        if not student.net.tensors:
            raise ModelError("the model has no weights that repair could change")
        with closing(Spool(teacher.device)) as spool, closing(Spool(teacher.device)) as targets:
            reading = tqdm(inputs, "reading", inputs.count, unit="sample", mininterval=1, disable=not progress)
            spool.draw(reading, max_samples)
            held_back, checked, fitted = _parts(len(spool))
            student.study(spool, targets)
            before = student.errors(held_back).outputs
            count = min(max(_CALIBRATION_BYTES[teacher.device.type] // teacher.sample_bytes, 4), _MOST_CALIBRATED)
            student.keep_if_better(corrected(teacher, student.choice, spool[fitted[:count]], progress), checked)
            student.distil(fitted, checked, steps)
            after = student.errors(held_back).outputs
    if after < before:
        student.net.save(output, overwrite=True)
    return RepairOutcome(before, after, len(spool), len(held_back), after < before)


def _parts(count: int) -> tuple[list[int], list[int], list[int]]:
    """At random, since data is often sorted by class."""
    if count < _LEAST_SAMPLES:
        raise ValueError(f"repair needs at least {_LEAST_SAMPLES} samples, to hold some back, but the data has {count}")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    first = round(count * _HELD_BACK)
    second = first + min(round(count * _CHECKED), _MOST_CHECKED)
    return order[:first], order[first:second], order[second:]
