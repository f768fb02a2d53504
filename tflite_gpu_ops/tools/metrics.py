"""The totals of an evaluation."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

NO_CLASS = -1  # the prediction where a score is NaN


class Outcome(NamedTuple):
    """One batch. The arrays are [profile, sample]."""

    samples: list[int]
    targets: np.ndarray  # [sample]
    predictions: np.ndarray
    ranks: np.ndarray  # of the true class, from 0
    scores: np.ndarray
    failures: dict[int, str]


def judged(samples: list[int], targets: np.ndarray, scores: np.ndarray, failures: dict[int, str]) -> Outcome:
    """`scores` are [profile, sample, class]. Of equal scores the lowest class comes first, as with argmax."""
    columns = targets[None, :, None]
    true = np.take_along_axis(scores, columns, 2)
    ranks = ((scores > true) | ((scores == true) & (np.arange(scores.shape[2]) < columns))).sum(2)
    predictions = scores.argmax(2)
    has_nan = np.isnan(scores).any(2)
    predictions[has_nan] = NO_CLASS
    ranks[has_nan] = np.iinfo(ranks.dtype).max
    return Outcome(samples, targets, predictions, ranks, scores.max(2), failures)


class Metrics:
    """Counts of samples. Lists and arrays have an entry for each profile."""

    def __init__(self, profiles: Sequence[str]) -> None:
        self.profiles = profiles
        self.samples = self.unreadable = 0
        self.seconds = 0.0
        self.correct = np.zeros((len(profiles), 2), int)  # in the top 1, and the top 5
        self.nan = np.zeros(len(profiles), int)  # samples with a NaN score, which count as wrong
        self.shifted = {shift: np.zeros(len(profiles), int) for shift in (-1, 1)}  # correct, were the classes shifted
        self.confusion: Counter[tuple[int, int]] = Counter()  # by true class and the first profile's prediction
        self.differences = dict.fromkeys(itertools.combinations(range(len(profiles)), 2), 0)

    def add(self, outcome: Outcome) -> None:
        self.samples += len(outcome.samples)
        self.unreadable += len(outcome.failures)
        self.correct += (outcome.ranks[..., None] < (1, 5)).sum(1)
        self.nan += (outcome.predictions == NO_CLASS).sum(1)
        self.confusion.update(zip(outcome.targets.tolist(), outcome.predictions[0].tolist(), strict=True))
        for shift, count in self.shifted.items():
            count += (outcome.predictions == outcome.targets + shift).sum(1)
        for a, b in self.differences:
            self.differences[a, b] += int((outcome.predictions[a] != outcome.predictions[b]).sum())

    def seems_permuted(self) -> bool:
        """Whether most samples go to a wrong class that is the usual answer for their own class, and for no other."""
        by_target: dict[int, int] = {}
        by_prediction: dict[int, int] = {}
        for (target, prediction), _ in self.confusion.most_common():
            by_target.setdefault(target, prediction)
            by_prediction.setdefault(prediction, target)
        # A class's first sample shows nothing, since it must go somewhere.
        repeats = sum(
            self.confusion[target, prediction] - 1
            for target, prediction in by_target.items()
            if by_prediction[prediction] == target and prediction not in (target, NO_CLASS)
        )
        return repeats > max((self.samples - len(by_target)) / 2, 2)
