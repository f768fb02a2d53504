"""The four outputs of a detector that suppresses its own boxes: boxes, classes, scores and their count."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from ...importer.file import Operator, Subgraph
from ...importer.lowerings.custom import custom_name, parsed_options
from ...runtime.model import Model, runner_of
from ...runtime.tensor_info import TensorInfo
from .boxes import Detections
from .values import LayoutError, check_scores, class_numbers, real_values

_POST_PROCESS = custom_name("TFLite_Detection_PostProcess")
_KEEP_VALUES = "CAST", "DEQUANTIZE", "QUANTIZE", "RESHAPE"
# The places of boxes, classes, scores and count in what TensorFlow 1 and TensorFlow 2 export.
_ORDERS = (0, 1, 2, 3), (1, 3, 0, 2)


class SsdOutputs(NamedTuple):
    """Positions among the model's outputs."""

    boxes: int
    classes: int
    scores: int
    total: int

    @classmethod
    def of(cls, model: Model) -> Self:
        """The graph knows best. Then come names, and last the orders that exporters use."""
        by_shape = _by_shape(model.outputs)
        if by_shape is None:
            raise LayoutError(
                "the layout ssd has four outputs: boxes [1, N, 4], classes and scores [1, N], a count [1]"
            )
        boxes, first, second, total = by_shape
        readings = [cls(boxes, first, second, total), cls(boxes, second, first, total)]
        subgraph = runner_of(model).subgraph
        described = model.metadata.outputs if model.metadata else ()
        for is_right in (
            lambda x: _source(subgraph, x.classes)[1] == 1,
            lambda x: described and (described[x.classes].holds_classes or _names_scores(described[x.scores].name)),
            lambda x: _names_scores(f"{model.outputs[x.scores].name} {model.outputs[x.scores].keyword}"),
            lambda x: not (model.outputs[x.classes].dtype.is_floating_point or model.outputs[x.classes].scale),
            lambda x: x in _ORDERS,
        ):
            if len(right := [x for x in readings if is_right(x)]) == 1:
                return right[0]
        names = " and ".join(repr(model.outputs[position].name) for position in (first, second))
        raise LayoutError(f"nothing in the model says which of the outputs {names} has the scores")

    def decode(
        self,
        infos: Sequence[TensorInfo],
        sample: Sequence[torch.Tensor],
        size: torch.Tensor,
        classes: int | None,
        min_score: float,
    ) -> Detections:
        """`size` is the input's width and height."""
        boxes, numbers, scores, total = (real_values(infos[at], sample[at].cpu()).flatten() for at in self)
        count = int(total.nan_to_num().round().clamp(0, len(scores)))  # the places past it hold anything
        check_scores(scores[:count], infos[self.scores], "ssd")
        found = Detections(
            boxes.reshape(-1, 4)[:count, [1, 0, 3, 2]] * size.repeat(2),
            scores[:count],
            class_numbers(numbers[:count], classes, infos[self.classes], "ssd"),
        )
        return found.select((found.scores >= min_score) & found.boxes.isfinite().all(1)).best()


def has_ssd_shapes(model: Model) -> bool:
    return _by_shape(model.outputs) is not None


def stated_classes(model: Model, outputs: SsdOutputs) -> int | None:
    """The number of classes, if the file's own post-processing operator gives the outputs."""
    operator, _ = _source(runner_of(model).subgraph, outputs.classes)
    return int(parsed_options(operator.custom_options)["num_classes"]) if operator else None


def _by_shape(infos: Sequence[TensorInfo]) -> tuple[int, int, int, int] | None:
    """The positions of the boxes, of the two outputs with a number for each box, and of the count."""
    if len(infos) != 4:
        return None
    by_rank = sorted(range(4), key=lambda position: len(infos[position].shape))
    total, first, second, boxes = (infos[position].shape for position in by_rank)
    if math.prod(total) == 1 and first == second and boxes == (*first, 4) and first[:-1] in ((), (1,)):
        return by_rank[3], by_rank[1], by_rank[2], by_rank[0]
    return None


def _source(subgraph: Subgraph, position: int) -> tuple[Operator | None, int | None]:
    """The post-processing operator that gives an output, and which of its results that is."""
    index = subgraph.outputs[position]
    for operator in reversed(subgraph.operators):
        if index in operator.outputs:
            if operator.name == _POST_PROCESS:
                return operator, operator.outputs.index(index)
            if operator.name not in _KEEP_VALUES:
                break
            index = operator.inputs[0]
    return None, None


def _names_scores(name: str) -> bool:
    return bool(re.search("score|confidence", name, re.IGNORECASE))
