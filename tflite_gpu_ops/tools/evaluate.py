"""Measures a classifier's accuracy and throughput on labelled data."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from ..runtime.model import Model, runner_of
from .classifier import Classifier
from .data.classes import Numbering
from .data.datasets import LabelledData, Loaded
from .files import check_not_read
from .metrics import Metrics, Outcome, judged
from .models import as_tuple
from .predictions import predictions_file
from .processes import Processes


def evaluate(
    models: Mapping[str, Model],
    classifier: Classifier,
    data: LabelledData,
    *,
    batch_size: int = 64,
    workers: int | None = None,
    output: Path | None = None,
    processes: Processes | None = None,
    on_batch: Callable[[Outcome], None] = lambda outcome: None,
) -> Metrics:
    """`models` are one file under each profile. Only the first process gets the totals, and writes `output`."""
    if classifier.classes.count < 2:
        raise ValueError("eval needs a score for each class, or one sigmoid for two classes")
    if output:
        check_not_read(output, data.files())
    processes = processes or Processes()
    is_first, first_model = processes.rank == 0, next(iter(models.values()))
    metrics = Metrics(list(models))
    total = len(data.targets)
    # The batches are the same for any number of processes, and every process takes as many turns.
    starts = range(processes.rank * batch_size, processes.rank * batch_size + total, batch_size * processes.count)
    batches = [range(start, min(start + batch_size, total)) for start in starts if start < total]
    loader = _loader(data, batches, workers, first_model, processes)

    def judge(loaded: Loaded) -> Outcome:
        return _judged(list(models.values()), classifier, loaded, data.targets)

    with (
        _cores_for_workers(first_model),
        predictions_file(output if is_first else None, metrics.profiles, data, classifier.classes) as write,
    ):
        if batches:  # compiling is not part of the rate
            judge(data[batches[0]])
        start, loaded = time.perf_counter(), iter(loader)
        for _ in starts:
            for outcome in processes.gathered(judge(next(loaded, Loaded([], [], {})))):
                metrics.add(outcome)
                write(outcome)
                on_batch(outcome)
        metrics.seconds = time.perf_counter() - start
        if is_first:  # inside the block, so that a run without a result leaves the old file
            _check_totals(metrics, data.numbering)
    return metrics


def _computes_on_cpu(model: Model) -> bool:
    return model.device.type == "cpu" and not runner_of(model).placement.opencl


@contextlib.contextmanager
def _cores_for_workers(model: Model) -> Iterator[None]:
    """torch's threads would wait for cores that the workers hold."""
    threads = torch.get_num_threads()
    if not _computes_on_cpu(model):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _loader(
    data: LabelledData, batches: Sequence[range], workers: int | None, model: Model, processes: Processes
) -> torch.utils.data.DataLoader:
    if workers is None:
        cores = (os.cpu_count() or 1) // processes.local_count // (4 if _computes_on_cpu(model) else 1)
        workers = min(max(cores, 1), data.most_workers)
    pins = model.device.type == "cuda"
    if pins:
        torch.cuda.set_device(model.device)
    return torch.utils.data.DataLoader(
        data, None, sampler=batches, num_workers=min(workers, len(batches)), pin_memory=pins
    )


def _judged(models: Sequence[Model], classifier: Classifier, loaded: Loaded, targets: np.ndarray) -> Outcome:
    if loaded.fault:
        raise ValueError(loaded.fault)
    parts = [np.zeros((len(models), 0, classifier.classes.count), np.float32)]
    for call in loaded.calls:
        inputs = [x.to(models[0].device, non_blocking=True) for x in call]
        outputs = []
        for model in models:
            model.reset_state()
            outputs.append(as_tuple(model(*inputs)))
        parts.append(np.stack([classifier.scores(output).numpy() for output in outputs]))
    return judged(loaded.samples, targets[loaded.samples], np.concatenate(parts, 1), loaded.failures)


def _check_totals(metrics: Metrics, numbering: Numbering) -> None:
    doubt = numbering.doubt
    if not metrics.samples:
        raise ValueError(f"none of the {metrics.unreadable:,} samples could be read")
    if metrics.nan.min() == metrics.samples:
        raise ValueError(f"the scores of all {metrics.samples:,} samples are NaN")
    if doubt and (hits := metrics.shifted[doubt].max()) > max(metrics.samples / 4, 2 * metrics.correct[:, 0].max(), 1):
        raise ValueError(
            f"{hits:,} of {metrics.samples:,} predictions are one {'above' if doubt > 0 else 'below'} the data's "
            f"class number, so the two seem to count differently; pass --class-offset {doubt}, or 0 if they do not"
        )
    if numbering.is_assumed and metrics.seems_permuted():
        raise ValueError(
            "the model tells the data's classes apart, but does not seem to number them in sorted order; name them by "
            "class number, or pass --labels that match them. To keep the sorted order, pass --class-offset"
        )
