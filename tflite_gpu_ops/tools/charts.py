"""Draws the error by layer, confusion matrices and precision-recall curves."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..files import whole_file
from .differences import Differences
from .drawing import shortened
from .tensor_errors import LayerError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".eps", ".ps", ".svgz"
_MOST_ROWS = 25  # of a confusion matrix; more could not be read
_MOST_CURVES = 10  # that have a colour and a name
_MOST_COLUMNS = 3
_LONGEST_NAME = 22

Confusion = Mapping[tuple[int, int], int]  # counts by true and predicted class


def plot_differences(differences: Differences, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # which takes a second to import

    layers = differences.layers
    positions = [x.position for x in layers]
    figure = Figure(figsize=(9, 5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    upper.bar(positions, [100 * min(x.share, 1) for x in layers])
    lower.bar(positions, [100 * x.differing / x.values for x in layers])
    upper.set(ylabel="Largest error, % of range", ylim=(0, None))
    lower.set(ylabel="Values that differ, %", xlabel="Operator", ylim=(0, None))
    if first := differences.first:
        title += f"\nfirst difference: operator {first.position} ({first.operator})"
        upper.axvline(first.position, color="red", linewidth=1)
    upper.set_title(title, parse_math=False)
    _save(figure, path)


def plot_layer_errors(layers: Sequence[LayerError], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    positions, worst = [x.operator for x in layers], max(layers, key=lambda x: x.effect)
    figure = Figure(figsize=(9, 7), layout="constrained")
    upper, middle, lower = figure.subplots(3, sharex=True)
    effects = np.nan_to_num([x.effect for x in layers], posinf=np.nan)
    upper.bar(positions, effects, color=["C3" if x is worst else "C0" for x in layers], log=bool((effects > 0).any()))
    middle.plot(positions, [x.isolated_sqnr for x in layers], ".", label="Its own")
    middle.plot(positions, [x.cumulative_sqnr for x in layers], label="Accumulated")
    middle.legend()
    lower.bar(positions, [100 * x.saturation for x in layers])
    upper.set(ylabel="Effect on the outputs")
    middle.set(ylabel="SQNR, dB")
    lower.set(ylabel="Clipped values, %", xlabel="Operator", ylim=(0, None))
    upper.set_title(f"{title}\nlargest effect: operator {worst.operator} ({worst.kind})", parse_math=False)
    _save(figure, path)


def plot_confusion(panels: Mapping[str, Confusion], name: Callable[[int], str], path: Path) -> None:
    """A matrix under each title. Of too many classes, those with the most mistakes are shown, and the rest as one."""
    mistakes: Counter[int] = Counter()
    for counts in panels.values():
        for pair, count in counts.items():
            mistakes.update(dict.fromkeys(pair, count if pair[0] != pair[1] else 0))
    shown = sorted(mistakes if len(mistakes) <= _MOST_ROWS else dict(mistakes.most_common(_MOST_ROWS - 1)))
    names = [shortened(name(number), _LONGEST_NAME) for number in shown]
    if rest := len(mistakes) - len(shown):
        names.append(f"({rest:,} others)")
    places = {number: place for place, number in enumerate(shown)}
    side = 3.5 + 0.25 * len(names)
    figure, all_axes = _panels(len(panels), side, side)
    for axes, (title, counts) in zip(all_axes, panels.items(), strict=True):
        matrix = np.zeros((len(names), len(names)), np.int64)
        for (truth, predicted), count in counts.items():
            matrix[places.get(truth, -1), places.get(predicted, -1)] += count
        shares = 100 * matrix / matrix.sum(1, keepdims=True).clip(1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        for row, column in zip(*matrix.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 55 else "black"
            axes.text(column, row, _brief(matrix[row, column]), ha="center", va="center", color=colour, size=7)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.set_title(title, parse_math=False, size="medium")
    figure.colorbar(image, ax=all_axes, label="Share of the true class, %", shrink=0.7)
    _save(figure, path)


def plot_precision_recall(panels: Mapping[str, Sequence[tuple[str, np.ndarray]]], path: Path) -> None:
    """Each class's name, and its precision at evenly spaced recalls. The first panel's worst classes are named."""
    worst = sorted(next(iter(panels.values())), key=lambda pair: pair[1].mean())[:_MOST_CURVES]
    named = [name for name, _ in worst]
    figure, all_axes = _panels(len(panels), 7.5, 4.5)
    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        mean = np.mean([curve for _, curve in curves], 0)
        recalls = np.linspace(0, 1, len(mean))
        lines = axes.plot(recalls, mean, color="black", linewidth=2.5, zorder=3)
        labels = [f"mean: {mean.mean():.3f}"]
        for name, curve in curves:
            if name in named:
                lines += axes.plot(recalls, curve, color=f"C{named.index(name)}", linewidth=1.2)
                labels.append(f"{shortened(name, _LONGEST_NAME)}: {curve.mean():.3f}")
            else:
                axes.plot(recalls, curve, color="lightgrey", linewidth=0.6, zorder=1)
        heading = "AP at IoU 0.5" + (f", {len(named)} of {len(curves)} classes" if len(curves) > len(named) else "")
        legend = axes.legend(lines, [""] * len(lines), title=heading, loc="upper left", bbox_to_anchor=(1, 1))
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)  # `legend` would hide a label that starts with "_"
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.set_title(title, parse_math=False, size="medium")
    _save(figure, path)


def _panels(count: int, width: float, height: float) -> tuple["Figure", list["Axes"]]:
    from matplotlib.figure import Figure

    rows = math.ceil(count / _MOST_COLUMNS)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(width * columns + 1, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _brief(count: int) -> str:
    """A count that fits in a cell, though a mask's may be billions."""
    thousands = (len(str(count)) - 1) // 3
    return f"{count // 1000**thousands}{' kMGTPE'[thousands]}" if count > 9999 else str(count)


def _save(figure: "Figure", path: Path) -> None:
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
