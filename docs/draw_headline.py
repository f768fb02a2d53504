"""Draws the README's chart from the MobileNetV2 table of speed.md."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent


def main() -> None:
    lines = (DOCS / "speed.md").read_text(encoding="utf-8").split("\n## ")[1].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| mobilenet_v2")]
    labels = ["{}, {}, {}, batch {}".format(name.rpartition("_")[2], *setting[:3]) for name, *setting in rows]
    colours = ["C0" if row[2] == "auto" else "silver" for row in rows]
    figure = Figure(figsize=(7, 0.3 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, [float(row[6]) for row in rows], color=colours), fmt="%.1fx", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="MobileNetV2: speed-up over torch.compile in float16", ylim=(len(rows) - 0.4, -0.6), xmargin=0.1)
    figure.savefig(DOCS / "mobilenet.png", dpi=100)


if __name__ == "__main__":
    main()
