"""Draws the README's chart from the JSON of suite.py."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

SERIES = {
    "eager": ("PyTorch eager", "#b9bec7"),
    "compiled": ("torch.compile", "#7c8594"),
    "cold": ("lowrank", "#1f6fd0"),
    "floor": ("only reading the bytes", "#e3a33b"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    rows = [row for row in results["shapes"] if "compiled" in row and row["kind"] != "several"]
    if not rows:
        parser.error(f"{options.json} has no compiled times: run suite.py without --no-compile")
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots()
    for i, (key, (label, colour)) in enumerate(SERIES.items()):
        places = [place + (i - 1.5) * 0.21 for place in range(len(rows))]
        bars = axes.bar(places, [row[key] for row in rows], 0.2, label=label, color=colour)
        if key == "cold":
            axes.bar_label(bars, fmt="%.1f", label_type="center", rotation=90, color="white")
    labels = ["{} x {}\nk = {} {}".format(*row["case"].replace(",", "").split()) for row in rows]
    axes.set_xticks(range(len(rows)), labels, fontsize=7.5)
    axes.set_ylabel("microseconds (lower is better)")
    axes.set_title(
        f"A @ (B @ v), one vector, cold device time ({results['hardware']})", fontsize=10
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.01)
    axes.legend(frameon=False, ncols=2, loc="upper left", fontsize=9)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
