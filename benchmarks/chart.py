"""Draws the speed-ups in a results file: python -m benchmarks.chart RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot, rcParams


def main(results: str, chart: str) -> None:
    rows = [row for row in json.loads(Path(results).read_text()) if row["charted"]]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "tenon", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8, 0.25 * len(rows) + 0.8), layout="constrained")
    names, ratios = [row["measure"] for row in rows], [row["value"] for row in rows]
    bars = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#3b6ea5")
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Tenon's speed over stock PyTorch's on the CPU (log scale)")
    axes.set_xlim(min(0.9, 0.6 * min(ratios)), 2 * max(ratios))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
