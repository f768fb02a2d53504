"""Trains a file's integers towards its twin's outputs, and keeps the best that it sees."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from tqdm import tqdm

from ...convert.layers import FloatProduct
from ...convert.trainable import Trainable
from ...convert.trainable.weights import choose
from ...importer.cutting import logits_of
from ...runtime.model import Model, runner_of
from ..models import as_tuple
from ..twins import FloatNetwork
from .spool import Spool

_FIRST_RATE = 0.1  # in steps of a weight, or for a bias in steps of the result
_FLOAT_STEP = 1 / 127  # as a share of the largest value, for what has no step
_ROUND = 20  # steps between two checks
_PATIENCE = 3  # rounds in a row that find nothing better


class Errors(NamedTuple):
    """Mean squared errors."""

    outputs: float
    logits: float

    def beats(self, other: "Errors") -> bool:
        """Both count, since on a few samples a rounded softmax shows mostly chance."""
        return (self.outputs * self.logits, self.logits) < (other.outputs * other.logits, other.logits)


class Student:
    """It learns on logits, since a quantized softmax is mostly zeros. Samples go by their positions in `inputs`."""

    def __init__(self, model: Model, teacher: FloatNetwork, batch_size: int, progress: bool) -> None:
        self._teacher, self._batch_size, self._progress = teacher, batch_size, progress
        writers = {index: layer.operator for layer in teacher.layers for index in layer.outputs}
        self._learned = [logits_of(index, writers) for index in teacher.judged]
        self._ends = list(dict.fromkeys((*teacher.judged, *self._learned)))
        self.net = Trainable(model, outputs=self._ends)
        self.choice = choose(runner_of(model).subgraph)
        self._values = {int(key): x for key, x in self.net.tensors.items()}

    def study(self, inputs: Spool, targets: Spool) -> None:
        """Fills `targets` with the teacher's results."""
        self._inputs, self._targets = inputs, targets
        with tqdm(
            None, "running the twin", len(inputs), unit="sample", mininterval=1, disable=not self._progress
        ) as bar:
            for batch in self._batches(range(len(inputs))):
                values = self._teacher(inputs[batch])
                for row, position in enumerate(batch):
                    targets[position] = [values[index][row] for index in self._ends]
                bar.update(len(batch))

    def errors(self, samples: Sequence[int]) -> Errors:
        sums = dict.fromkeys(self._ends, 0.0)
        for batch in self._batches(samples):
            for index, difference in self._differences(batch).items():
                sums[index] += difference.double().square().sum().item() / len(samples)

        def mean(indices: Sequence[int]) -> float:
            return sum(sums[n] for n in indices) / sum(math.prod(self._teacher.tensors[n].shape) for n in indices)

        return Errors(mean(self._teacher.judged), mean(self._learned))

    def keep_if_better(self, values: Mapping[int, torch.Tensor], checked: Sequence[int]) -> None:
        before, kept = self.errors(checked), self._copy()
        self._load(values)
        if not self.errors(checked).beats(before):
            self._load(kept)

    def distil(self, fitted: Sequence[int], checked: Sequence[int], steps: int) -> None:
        """A round that ends worse than it began is undone, and the next one is gentler."""
        best, rate, failures = self.errors(checked), _FIRST_RATE, 0
        batches, units = self._shuffled(fitted), self._units()
        moves = {index: torch.zeros_like(x) for index, x in self._values.items()}
        # Adam moves copies that are counted in steps, since the channels' steps differ by powers of ten.
        optimizer = torch.optim.Adam(moves.values(), eps=1e-20)
        with tqdm(None, "distilling", steps, unit="step", mininterval=1, disable=not self._progress) as bar:
            for start in range(0, steps, _ROUND):
                kept, length = self._copy(), min(_ROUND, steps - start)
                for step in range(length):
                    for index, gradient in self._gradients(next(batches)).items():
                        moves[index].zero_().grad = gradient * units[index]
                    optimizer.param_groups[0]["lr"] = rate * (1 - step / length)
                    optimizer.step()
                    for index, x in self._values.items():
                        x.addcmul_(moves[index], units[index])
                    bar.update()
                if (errors := self.errors(checked)).beats(best):
                    best, failures = errors, 0
                else:
                    self._load(kept)
                    rate, failures = rate / 3, failures + 1
                bar.set_postfix(error=f"{best.outputs:.3g}", refresh=False)
                if failures == _PATIENCE:
                    break

    @torch.enable_grad()
    def _gradients(self, batch: Sequence[int]) -> dict[int, torch.Tensor]:
        differences = self._differences(batch)
        loss = torch.stack([differences[index].square().sum() for index in self._learned]).sum()
        if not loss.requires_grad:
            return {}
        gradients = torch.autograd.grad(loss, list(self._values.values()), materialize_grads=True)
        return dict(zip(self._values, gradients, strict=True))

    def _differences(self, batch: Sequence[int]) -> dict[int, torch.Tensor]:
        results = zip(self._ends, as_tuple(self.net(*self._inputs[batch])), self._targets[batch], strict=True)
        return {index: y - target for index, y, target in results}

    def _units(self) -> dict[int, torch.Tensor]:
        units = {}
        for index, x in self._values.items():
            trained = self.choice.trained.get(index)
            has_step = trained and trained.tensor.dtype.kind != "f"
            units[index] = x.new_tensor(trained.step) if trained and has_step else x.abs().max() * _FLOAT_STEP
        for layer, function in self._teacher.own.items():
            scale = self._teacher.scales[layer.outputs[0]]
            if isinstance(function, FloatProduct) and function.product.operands.bias in units and scale.is_quantized:
                units[function.product.operands.bias] = scale.step.mean()
        return units

    def _batches(self, samples: Sequence[int]) -> Iterator[Sequence[int]]:
        return (samples[start : start + self._batch_size] for start in range(0, len(samples), self._batch_size))

    def _shuffled(self, samples: Sequence[int]) -> Iterator[Sequence[int]]:
        generator = torch.Generator().manual_seed(0)
        while True:
            order = torch.randperm(len(samples), generator=generator).tolist()
            whole = max(len(order) - len(order) % self._batch_size, min(len(order), self._batch_size))
            yield from self._batches([samples[position] for position in order[:whole]])

    def _copy(self) -> dict[int, torch.Tensor]:
        return {index: x.detach().clone() for index, x in self._values.items()}

    def _load(self, values: Mapping[int, torch.Tensor]) -> None:
        for index in values.keys() & self._values.keys():
            self._values[index].copy_(values[index])
