"""Charts of benchmark records."""

import itertools

from matplotlib.figure import Figure
from records import Record

_OPERATOR_PEERS = ("eager_us", "eager torch", "o"), ("compiled_us", "torch.compile", "s"), ("floor_us", "floor", "|")


def mobilenet(record: Record) -> Figure:
    rows = record.rows
    labels = [f"{x['model'].rpartition('_')[2]}, {x['profile']}, {x['backend']}, batch {x['batch']}" for x in rows]
    colours = ["C0" if row["backend"] == "auto" else "silver" for row in rows]
    figure = Figure(figsize=(7, 0.3 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, [row["speedup"] for row in rows], color=colours), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="MobileNetV2: speed-up over torch.compile in float16", ylim=(len(rows) - 0.4, -0.6), xmargin=0.1)
    axes.set_title(_title(record), fontsize="medium")
    return figure


def operators(record: Record) -> Figure:
    families = {name: list(rows) for name, rows in itertools.groupby(record.rows, lambda row: row["family"])}
    counts = [len(rows) for rows in families.values()]
    figure = Figure(figsize=(8, 0.24 * sum(counts) + 2), layout="constrained")
    panels = figure.subplots(len(counts), sharex=True, height_ratios=counts, squeeze=False)[:, 0]
    for axes, (name, rows) in zip(panels, families.items(), strict=True):
        labels = [row["shape"] for row in rows]
        for field, legend, marker in _OPERATOR_PEERS:
            axes.plot([row[field] / row["ours_us"] for row in rows], labels, marker, label=legend)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", ylim=(len(labels) - 0.5, -0.5), ylabel=name)
        axes.grid(alpha=0.3)
    ticks = 0.25, 0.5, 1, 2, 4, 8, 16, 32
    panels[-1].set_xticks(ticks, map(str, ticks))
    panels[-1].set_xlabel("Their time over ours: right of 1, ours is faster")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3, title=_title(record))
    return figure


def _title(record: Record) -> str:
    return f"{record.gpu}, torch {record.versions['torch']}, commit {record.commit}"


CHARTS = {"mobilenet": mobilenet, "operators": operators}
