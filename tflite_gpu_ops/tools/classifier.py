"""Which output of a model holds the scores of its classes, and what the classes are called."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..importer import Subgraph
from ..runtime.model import Model, runner_of
from ..runtime.tensor_info import TensorInfo
from .data.classes import Classes
from .data.labels import embedded_label_texts, fitted_labels, label_source, label_text

_KEEP_VALUES = "CAST", "DEQUANTIZE", "EXPAND_DIMS", "QUANTIZE", "RESHAPE", "SQUEEZE"


class UnknownScoresError(ValueError):
    """No output, or more than one, may hold a classifier's scores."""


class LastOperator(NamedTuple):
    name: str | None
    inputs: Sequence[int]


@dataclass(frozen=True)
class Classifier:
    position: int  # among the model's outputs
    output: TensorInfo
    classes: Classes

    def fits(self, outputs: Sequence[torch.Tensor]) -> bool:
        """Whether the output has kept its size. With free axes, a map looks like a vector until it is computed."""
        return outputs[self.position][0].numel() == math.prod(self.output.shape)

    def scores(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        """The real scores as [sample, class] on the CPU, from outputs that lead with the samples."""
        y = outputs[self.position].cpu()
        if not self.fits(outputs):
            shape = list(y.shape[1:])
            raise ValueError(f"output {self.output.name!r} has the shape {shape}, not one score for each class")
        scores = self.output.dequantize(y).reshape(len(y), -1)
        return torch.cat([1 - scores, scores], 1) if scores.shape[1] < self.classes.count else scores


def find_classifier(
    model: Model, labels: Path | Sequence[str] | None = None, offset: int | None = None, scores: str | None = None
) -> Classifier:
    """`scores` names the output, or gives its position. Without `labels`, those inside the model are taken.

    Among several outputs, the one that the labels fit is taken, or else the one that is a softmax or a sigmoid.
    """
    subgraph = runner_of(model).subgraph
    positions = range(len(model.outputs)) if scores is None else [output_position(model, scores)]
    vectors = [n for n in positions if math.prod(model.outputs[n].shape) == max(model.outputs[n].shape, default=1)]
    if scores is None:
        vectors = [n for n in vectors if not _scores_anchors(model.outputs[n], model.outputs)]
    if not vectors:
        info = model.outputs[positions[0]]
        raise UnknownScoresError(f"the model is no classifier: output {info.name!r} has the shape {list(info.shape)}")
    texts = [[label_text(labels)]] * len(model.outputs) if labels else embedded_label_texts(model)
    candidates, refusals = [], []
    for position in vectors:
        info = model.outputs[position]
        width = math.prod(info.shape)
        counts = [width]
        if width == 1 and last_operator(subgraph, position).name == "LOGISTIC":
            counts = [2, 1] if labels else [2]  # the user may name both classes, or the one that it detects
        try:
            classes = fitted_classes(texts[position], label_source(labels), counts, offset)
        except ValueError as error:
            refusals.append(error)
            if labels:
                continue
            classes = Classes(counts[0], None, offset)
        candidates.append(Classifier(position, info, classes))
    if not candidates:
        raise refusals[0]
    return _likeliest(candidates, subgraph)


def _scores_anchors(info: TensorInfo, outputs: Sequence[TensorInfo]) -> bool:
    """A detector of one class has a column of scores, beside a box for each."""
    is_column = len(info.shape) == 3 and info.shape[1] > 1 and info.shape[2] == 1
    return is_column and any(y.shape[:-1] == info.shape[:-1] and y.shape[-1] >= 4 for y in outputs)


def output_position(model: Model, name: str) -> int:
    positions = {str(position): position for position in range(len(model.outputs))}
    positions |= {info.keyword: position for position, info in enumerate(model.outputs)}
    positions |= {info.name: position for position, info in enumerate(model.outputs)}
    if name not in positions:
        raise ValueError(f"the model has no output {name!r}; it has {', '.join(repr(x.name) for x in model.outputs)}")
    return positions[name]


def fitted_classes(texts: Sequence[str], source: str, counts: Sequence[int], offset: int | None) -> Classes:
    """The classes by the first text that fits one of the counts."""
    refusals = []
    for text in texts:
        for count in counts:
            try:
                return Classes(count, fitted_labels(text, source, count, offset), offset)
            except ValueError as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
    return Classes(counts[0], None, offset)


def _likeliest(candidates: Sequence[Classifier], subgraph: Subgraph) -> Classifier:
    ranked = {op.inputs[0] for op in subgraph.operators if op.name == "ARG_MAX"}

    def evidence(candidate: Classifier) -> tuple[int, ...]:
        labels, last = candidate.classes.labels or [], last_operator(subgraph, candidate.position).name
        unnamed = sum(name == f"class {n}" for n, name in enumerate(labels))  # numbered labels fit any wider output
        is_sigmoid = last == "LOGISTIC" and math.prod(candidate.output.shape) == 1
        is_probability = last in ("SOFTMAX", "LOG_SOFTMAX") or is_sigmoid
        return bool(labels), -unnamed, is_probability, subgraph.outputs[candidate.position] in ranked

    best = max(map(evidence, candidates))
    likeliest = [candidate for candidate in candidates if evidence(candidate) == best]
    if len(likeliest) > 1:
        names = " or ".join(f"{x.output.name!r} {list(x.output.shape)}" for x in likeliest)
        raise UnknownScoresError(f"the scores may be output {names}; name it with --scores")
    return likeliest[0]


def last_operator(subgraph: Subgraph, position: int, passes: Sequence[str] = ()) -> LastOperator:
    """The last operator that computes an output's values, other than those that it `passes`."""
    index = subgraph.outputs[position]
    for operator in reversed(subgraph.operators):
        if index in operator.outputs:
            if operator.name not in (*_KEEP_VALUES, *passes):
                return LastOperator(operator.name, operator.inputs)
            index = operator.inputs[0]
    return LastOperator(None, ())
