"""The poses that MoveNet finds. They are reported and drawn, and not scored."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image

from ...runtime.model import Model
from ..data.geometry import Geometry
from ..data.layout import image_layout
from ..drawing import draw_keypoints
from .base import Record, Task, TaskOptions

# COCO's keypoints, in its order.
_PAIRED = "eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"
_NAMES = "nose", *(f"{side} {part}" for part in _PAIRED for side in ("left", "right"))
_LIMBS = (
    *((0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10)),
    *((5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)),
)
_ONE_POSE = 1, 1, 17, 3  # y, x and score, in fractions of the input
_SIX_POSES = 1, 6, 56  # each with those 51 numbers, then a box and its score
_MIN_SCORE = 0.2


class Keypoints(Task):
    name = "keypoints"

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        if not self.recognizes(model):
            raise ValueError(f"keypoints are read from MoveNet's one output, {list(_ONE_POSE)} or {list(_SIX_POSES)}")
        self._info = model.outputs[0]
        self._min_score = _MIN_SCORE if options.min_score is None else options.min_score

    @classmethod
    def recognizes(cls, model: Model) -> bool:
        takes_picture = len(model.inputs) == 1 and image_layout(model.inputs[0]) is not None
        return takes_picture and [info.shape for info in model.outputs] in ([_ONE_POSE], [_SIX_POSES])

    def decode(self, outputs: Sequence[torch.Tensor], geometries: Sequence[Any]) -> list[torch.Tensor]:
        """For each picture, x, y and score by [pose, keypoint]."""
        values = self._info.dequantize(outputs[0].cpu())
        return [self._poses(y, geometry) for y, geometry in zip(values, geometries, strict=True)]

    def record(self, prediction: torch.Tensor) -> Record:
        poses = [
            [{"label": name, "score": score, "point": [x, y]} for name, (x, y, score) in zip(_NAMES, pose, strict=True)]
            for pose in prediction.tolist()
        ]
        return {"poses": poses}

    def describe(self, prediction: torch.Tensor) -> str:
        poses = (
            "; ".join(f"{_NAMES[number]} ({x:.0f}, {y:.0f})" for number, (x, y) in pose.items())
            for pose in self._seen(prediction)
        )
        return " | ".join(filter(None, poses)) or "no keypoints"

    def draw(self, picture: Image.Image, prediction: torch.Tensor) -> Image.Image:
        return draw_keypoints(picture, self._seen(prediction), _LIMBS)

    def _poses(self, values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
        if self._info.shape == _SIX_POSES:
            rows = values.reshape(_SIX_POSES[1:])
            values = rows[rows[:, -1] >= self._min_score, : 3 * len(_NAMES)]
        y, x, scores = values.reshape(-1, len(_NAMES), 3).unbind(-1)
        points = geometry.to_picture(torch.stack([x * geometry.input_width, y * geometry.input_height], -1))
        poses = torch.cat([points, scores[..., None]], -1)
        return poses[poses.isfinite().flatten(1).all(1)]

    def _seen(self, poses: torch.Tensor) -> list[dict[int, list[float]]]:
        return [
            {n: point for n, (*point, score) in enumerate(pose) if score >= self._min_score} for pose in poses.tolist()
        ]
