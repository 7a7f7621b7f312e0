#!/usr/bin/env python3
"""Draws docs/performance/moe.svg from the first times in docs/performance.md. It needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
STYLES = {"ggml": ("#c2571a", "-"), "gatefuse": ("#1a66c2", "-"), "limit": ("#777777", "--")}


def cells_after(label: str, page: str) -> list[str]:
    row = next(line for line in page.splitlines() if line.startswith(f"| {label} |"))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    tokens = [int(cell) for cell in cells_after("tokens", page)]
    # Text stays text, and the same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gatefuse"})
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, (colour, line) in STYLES.items():
        times = zip(tokens, cells_after(f"{name}, µs a block", page), strict=True)
        points = [(count, float(time)) for count, time in times if time]
        axes.loglog(*zip(*points, strict=True), line, color=colour, marker="o", markersize=4, label=name)
    for axis, ticks in ((axes.xaxis, [1, 8, 64, 512, 4096]), (axes.yaxis, [10, 30, 100, 300, 1000, 3000])):
        axis.set_ticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="µs a block", title="An MoE block of Qwen3-30B-A3B on an H100")
    axes.grid(color="#e4e4e4")
    axes.legend()
    figure.savefig(DOCS / "performance/moe.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
