"""NON_MAX_SUPPRESSION_V4 and V5: takes boxes by their scores, and drops or weakens those that overlap a taken one.

LiteRT keeps the candidates in a binary heap, whose history decides between equal scores. Python's `heapq` moves its
items just as that one does, so the search runs on the host, a sample at a time.
"""

import heapq

import numpy as np
import torch

from ...ir.expr import FLOAT32, INT32
from ...ir.operations import Extern
from ...quantization import libm
from ..builder import Builder, Result, literal
from ..checks import require
from ..table import FLOAT, lowers
from .operands import require_type, scalar

_TYPES = [("float32", "float32", "int32")]


@lowers("NON_MAX_SUPPRESSION_V4", "", _TYPES)
@lowers("NON_MAX_SUPPRESSION_V5", "", _TYPES)
def non_max_suppression(b: Builder) -> None:
    """A sixth input, sigma, makes it soft and adds the scores to its results. Places past the count are zero."""
    boxes, scores, is_soft = b.input(0), b.input(1), b.has(5)
    fits = len(scores.shape) == 1 and boxes.shape == (*scores.shape, 4)
    require(fits, f"boxes {list(boxes.shape)} do not fit the scores {list(scores.shape)}")
    positions = range(3, 5 + is_soft)
    require_type(b, FLOAT, *positions)
    settings = [b.reshaped(b.input(position), ()) for position in positions]
    if is_soft:
        b.fail_where(scalar(b, 5) < 0, "sigma is negative")
    else:
        settings.append(literal(np.zeros((), FLOAT32)))
    (most,) = b.integers(2)
    require(most >= 0, f"it cannot take {most} boxes")

    def search(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with np.errstate(all="ignore"):
            taken = _taken(most, *(x.numpy(force=True) for x in tensors))
        numbers, kept_scores = np.zeros(most, INT32), np.zeros(most, FLOAT32)
        numbers[: len(taken)] = [each.box for each in taken]
        kept_scores[: len(taken)] = [-each for each in taken]
        return list(map(torch.from_numpy, (numbers, kept_scores, np.array(len(taken)))))

    results: list[Result] = [((most,), INT32), ((most,), FLOAT32), ((), INT32)]
    operation = Extern(b.operator.name.lower(), search, is_foreign=True)
    numbers, kept_scores, count = b.add_all(operation, [boxes, scores, *settings], results)
    b.define(*([numbers, kept_scores, count] if is_soft else [numbers, count]))


class _Candidate(float):
    """A negated score, since `heapq` gives the least. Nothing else about it may break a tie."""

    __slots__ = "box", "seen"
    box: int
    seen: int  # how many of the taken boxes its score accounts for


def _candidate(score: float, box: int, seen: int) -> _Candidate:
    candidate = _Candidate(-score)
    candidate.box = box
    candidate.seen = seen
    return candidate


def _taken(
    most: int, boxes: np.ndarray, scores: np.ndarray, most_overlap: np.ndarray, least: np.ndarray, sigma: np.ndarray
) -> list[_Candidate]:
    """LiteRT's NonMaxSuppression. It puts a taken box back, so one without an area is taken again and again."""
    numbers = np.flatnonzero(scores > least)
    heap: list[_Candidate] = []
    for box, score in enumerate(scores[numbers].tolist()):
        heapq.heappush(heap, _candidate(score, box, 0))
    corners = _ordered(boxes[numbers])
    is_dropped = np.zeros(len(numbers), bool)
    taken: list[_Candidate] = []
    while heap and len(taken) < min(most, len(numbers)):
        best = heapq.heappop(heap)
        if is_dropped[best.box]:
            continue
        score = np.float32(-best)
        if sigma > 0:
            overlaps = _overlaps(corners[:, [best.box]], corners[:, [each.box for each in taken[best.seen :]]])
            score = _weakened(score, overlaps[overlaps != 0], sigma)
        seen = len(taken)
        if score == -best:
            taken.append(best)
            is_dropped |= _overlaps(corners, corners[:, [best.box]]) >= most_overlap
        if score > least:
            heapq.heappush(heap, _candidate(float(score), best.box, seen))
    return [_candidate(-each, numbers[each.box], 0) for each in taken]


def _weakened(score: np.float32, overlaps: np.ndarray, sigma: np.ndarray) -> np.float32:
    """The latest box counts first, and each product is rounded."""
    scale = np.float32(-0.5 / float(sigma))
    for weight in libm.expf(scale * overlaps * overlaps)[::-1]:
        score = score * weight
    return score


def _ordered(boxes: np.ndarray) -> np.ndarray:
    """The tops, lefts, bottoms and rights, from any two opposite corners."""
    first, second = boxes.T[:2], boxes.T[2:]
    return np.concatenate([_least(first, second), _largest(first, second)])


def _overlaps(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union."""
    own_area, other_area = ((corners[2:] - corners[:2]).prod(0) for corners in (own, others))
    sides = _least(own[2:], others[2:]) - _largest(own[:2], others[:2])
    shared = np.maximum(sides, 0).prod(0)
    return np.where((own_area <= 0) | (other_area <= 0), 0, shared / (own_area + other_area - shared))


def _least(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """C++'s std::min, which gives the first operand if either is NaN."""
    return np.where(b < a, b, a)


def _largest(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a < b, b, a)
