"""The `eval` command."""

import argparse
import contextlib
import os
import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from tqdm import tqdm

from ..runtime.model import Model, runner_of
from ..tools.data.classes import Classes
from ..tools.data.datasets import LabelledData, Loaded, open_data
from ..tools.data.labels import embedded_labels, read_labels
from ..tools.metrics import Metrics, Outcome, predictions_file
from ..tools.models import as_tuple, class_count, open_model
from ..tools.processes import Processes, joined
from .printing import check_destination


def main(options: argparse.Namespace) -> None:
    check_destination(options.output, [options.model, options.data, options.labels])
    profiles = list(dict.fromkeys(" ".join(options.arithmetic or ["reference"]).replace(",", " ").split()))
    with joined() as processes, contextlib.ExitStack() as stack:
        device = processes.device(options.device, "opencl" if options.opencl_device else options.backend)
        models = [open_model(options, device=device, arithmetic=name) for name in profiles]
        if not _computes_on_cpu(models[0]):  # torch's threads would wait for cores that the workers hold
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        classes = _classes(models[0], options)
        data, is_first = open_data(options, models[0].inputs, classes), processes.rank == 0
        write = stack.enter_context(predictions_file(options.output if is_first else None, profiles, data, classes))
        metrics, total = Metrics(profiles), len(data.targets)
        progress = stack.enter_context(tqdm(total=total, unit="sample", disable=None if is_first else True))
        for outcome in _outcomes(models, data, options, processes, metrics):
            metrics.add(outcome)
            write(outcome)
            progress.update(len(outcome.samples) + len(outcome.failures))
        progress.close()
        if is_first:
            metrics.report(runner_of(models[0]).placement.where, processes.count, options.json)


def _computes_on_cpu(model: Model) -> bool:
    return model.device.type == "cpu" and not runner_of(model).placement.opencl


def _classes(model: Model, options: argparse.Namespace) -> Classes:
    count, offset = class_count(model, "eval"), options.class_offset
    if count == 1 and not any(x.name == "LOGISTIC" for x in runner_of(model).loaded.file.subgraphs[0].operators[-3:]):
        raise ValueError("eval needs a score for each class, or one sigmoid for two classes")
    count = max(count, 2)
    labels = (
        read_labels(options.labels, count, offset) if options.labels else embedded_labels(options.model, count, offset)
    )
    return Classes(count, labels, offset)


def _outcomes(
    models: Sequence[Model], data: LabelledData, options: argparse.Namespace, processes: Processes, metrics: Metrics
) -> Iterator[Outcome]:
    """In the data's order, and only in the first process. The batches are the same for any number of processes."""
    total, size = len(data.targets), options.batch_size
    starts = range(processes.rank * size, processes.rank * size + total, size * processes.count)  # as many for all
    batches = [range(start, min(start + size, total)) for start in starts if start < total]
    cores = (os.cpu_count() or 1) // processes.local_count // (4 if _computes_on_cpu(models[0]) else 1)
    workers = min(max(cores, 1), data.most_workers) if options.workers is None else options.workers
    workers = min(workers, len(batches))
    pins = models[0].device.type == "cuda"
    loader = torch.utils.data.DataLoader(data, None, sampler=batches, num_workers=workers, pin_memory=pins)
    if pins:
        torch.cuda.set_device(models[0].device)
    if batches:  # compiling is not part of the rate
        _judged(models, data[batches[0]], data)
    start, loaded = time.perf_counter(), iter(loader)
    for _ in starts:
        yield from processes.gathered(_judged(models, next(loaded, Loaded([], [], {})), data))
    metrics.seconds = time.perf_counter() - start


def _judged(models: Sequence[Model], loaded: Loaded, data: LabelledData) -> Outcome:
    if loaded.fault:
        raise ValueError(loaded.fault)
    if not loaded.samples:
        nothing = np.zeros((len(models), 0), int)
        return Outcome([], nothing, nothing, nothing, loaded.failures)
    inputs = [x.to(models[0].device, non_blocking=True) for x in loaded.inputs]
    outputs = []
    for model in models:
        model.reset_state()
        outputs.append(as_tuple(model(*inputs))[0].reshape(len(loaded.samples), -1))
    scores = models[0].outputs[0].dequantize(torch.stack(outputs).cpu()).nan_to_num(-torch.inf).numpy()
    scores = np.concatenate([1 - scores, scores], 2) if scores.shape[2] == 1 else scores
    targets = data.targets[loaded.samples][None, :, None]
    true = np.take_along_axis(scores, targets, 2)
    # Of equal scores the lowest class comes first, as with argmax.
    ranks = ((scores > true) | ((scores == true) & (np.arange(scores.shape[2]) < targets))).sum(2)
    return Outcome(loaded.samples, scores.argmax(2), ranks, scores.max(2), loaded.failures)
