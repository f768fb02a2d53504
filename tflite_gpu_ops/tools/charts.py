"""Draws the error by layer."""

from pathlib import Path

from .differences import Differences
from .files import whole_file

SUFFIXES = ".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".eps", ".ps", ".svgz"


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
    with whole_file(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower() or "png")
