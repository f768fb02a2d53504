"""The totals of a classifier."""

import math
from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from ..data.classes import Classes
from .base import Metrics, Record

NO_CLASS = -1  # the prediction where a score is NaN


class Judged(NamedTuple):
    target: int
    prediction: int
    score: float
    rank: int  # of the true class, from 0
    margin: float | None  # of two classes, how far the second is favoured


def judged(scores: np.ndarray, targets: np.ndarray, are_probabilities: bool) -> list[Judged]:
    """`scores` are [sample, class]. Of equal scores the lowest class comes first, as with argmax."""
    columns = targets[:, None]
    true = np.take_along_axis(scores, columns, 1)
    ranks = ((scores > true) | ((scores == true) & (np.arange(scores.shape[1]) < columns))).sum(1)
    predictions = scores.argmax(1)
    best = scores[np.arange(len(scores)), predictions]  # argmax takes NaN for the largest
    has_nan = np.isnan(best)
    predictions[has_nan] = NO_CLASS
    ranks[has_nan] = np.iinfo(ranks.dtype).max
    margins = [None] * len(scores)
    if scores.shape[1] == 2:
        with np.errstate(invalid="ignore"):
            margin = scores[:, 1].astype(np.float64) - (0 if are_probabilities else scores[:, 0])
        worst = np.where(targets == 1, -math.inf, math.inf)
        margins = np.where(has_nan | np.isnan(margin), worst, margin).tolist()
    return list(map(Judged, targets.tolist(), predictions.tolist(), best.tolist(), ranks.tolist(), margins))


class ClassMetrics(Metrics):
    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self._margins = array("d"), array("d")  # by true class
        self.samples = 0
        self.top1 = 0
        self.top5 = 0
        self.confusion: Counter[tuple[int, int]] = Counter()  # by true and predicted class

    @property
    def nan(self) -> int:
        """Samples with a NaN score, which count as wrong."""
        return sum(count for (_, prediction), count in self.confusion.items() if prediction == NO_CLASS)

    def update(self, name: str, result: Judged) -> None:
        self.samples += 1
        self.top1 += result.rank < 1
        self.top5 += result.rank < 5
        self.confusion[result.target, result.prediction] += 1
        if result.margin is not None:
            self._margins[result.target].append(result.margin)

    def compute(self) -> dict[str, float]:
        metrics = {"top1": self.top1 / self.samples, "top5": self.top5 / self.samples}
        if all(self._margins):
            metrics["auc"] = _area_under_roc(*map(np.asarray, self._margins))
        return metrics

    def per_class(self) -> list[Record]:
        truths: Counter[int] = Counter()
        answers: Counter[int] = Counter()
        for (target, prediction), count in self.confusion.items():
            truths[target] += count
            answers[prediction] += count
        return [
            {
                "class": number,
                "label": self._classes.name(number),
                "samples": truths[number],
                "correct": self.confusion[number, number],
                "recall": self.confusion[number, number] / truths[number] if truths[number] else None,
                "precision": self.confusion[number, number] / answers[number] if answers[number] else None,
            }
            for number in sorted({*truths, *answers} - {NO_CLASS})
        ]

    def correct_if_shifted(self, shift: int) -> int:
        return sum(count for (target, answer), count in self.confusion.items() if NO_CLASS < answer == target + shift)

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


def _area_under_roc(negatives: np.ndarray, positives: np.ndarray) -> float:
    """The share of pairs that are in the right order. A tie counts half."""
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives, "left").sum()
    not_above = np.searchsorted(ordered, positives, "right").sum()
    return float((below + not_above) / (2 * len(negatives) * len(positives)))
