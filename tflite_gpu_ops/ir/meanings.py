"""What a formula computes, stated as data, so that a back end can have a kernel for it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Padding:
    before: tuple[int, ...]
    fill: float


@dataclass(frozen=True, eq=False)
class Selection:
    places: dict[int, np.ndarray]  # for some axes, where in the input each index of the result reads


@dataclass(frozen=True, eq=False)
class Bilinear:
    """Integer weights multiply to `fraction_bits`. With none they are floats."""

    tables: tuple[np.ndarray, ...]  # two neighbours for each row, their weights, and the same for the columns
    fraction_bits: int
    ties_away: bool
    lerps: bool = False  # a + (b - a) * weight, across and then down


@dataclass(frozen=True)
class Arithmetic:
    """A function of one value, or of two that broadcast. It is named as TFLite's operator is."""

    function: str
    clamp: tuple[float, float] | None = None
    alpha: float = 0.0
    approximates: bool = False  # it has the edges of XNNPACK's function


@dataclass(frozen=True)
class Lookup:
    """The last input is a table, indexed by the bits of the one or two before it."""


@dataclass(frozen=True)
class Cast:
    """To the result's dtype."""


@dataclass(frozen=True, eq=False)
class ArgExtreme:
    """The index of the first largest or smallest value along an axis, where NaN loses to everything.

    With `resize`, the input passes through that.
    """

    axis: int
    is_largest: bool
    loses_lanes: bool = False  # of LiteRT's four, one that holds only NaN hides its partners
    resize: Bilinear | None = None


@dataclass(frozen=True)
class Gather:
    """The first input is [outer, *sizes, any]. The second lists places in `sizes`, which are clamped once flat."""

    sizes: tuple[int, ...]
    outer: int = 1


@dataclass(frozen=True)
class AnyOutside:
    """Whether a Gather has to clamp."""

    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Detection:
    """The settings of TFLite_Detection_PostProcess."""

    classes: int
    detections: int
    classes_per_detection: int
    detections_per_class: int
    is_per_class: bool
    score_threshold: float
    overlap_threshold: float
    box_scales: tuple[float, ...]  # y, x, height, width
    scales: tuple[float, ...]  # of the three inputs; floats have 1, and a zero point of 0
    zero_points: tuple[int, ...]


Meaning = Padding | Selection | Bilinear | Arithmetic | Lookup | Cast | ArgExtreme | Gather | AnyOutside | Detection
