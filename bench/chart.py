#!/usr/bin/env python3
"""Draws the charts in docs/performance/ from the tables beside which they stand. It needs matplotlib."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
STYLES = {"ggml": ("#c2571a", "-"), "gatefuse": ("#1a66c2", "-"), "limit": ("#777777", "--")}


def cells_after(label: str, page: str) -> list[str]:
    row = next(line for line in page.splitlines() if line.startswith(f"| {label} |"))
    return [cell.strip() for cell in row.split("|")[2:-1]]


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / "performance" / name, metadata={"Date": None, "Creator": None})


def draw_block() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    tokens = [int(cell) for cell in cells_after("tokens", page)]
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
    save(figure, "moe.svg")


def draw_models() -> None:
    page = (DOCS / "performance/models.md").read_text(encoding="utf-8")
    table = page[page.index("| Shape | Engine |") :].split("\n\n")[0]
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    colours = {"gatefuse": STYLES["gatefuse"][0], "llama.cpp": STYLES["ggml"][0], "limit": "#c8c8c8"}
    shapes = [row[0] for row in rows if row[0]]
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    for column, axes in enumerate(figure.subplots(1, len(header) - 2, sharey=True), start=2):
        for place, (name, colour) in enumerate(colours.items()):
            cells = [row[column] for row in rows if row[1] == name]
            rates = [float(cell.replace(",", "")) for cell in cells]
            places = [shape + (place - 1) * 0.27 for shape in range(len(shapes))]
            bars = axes.barh(places, rates, 0.25, color=colour, label=name)
            axes.bar_label(bars, cells, padding=2, fontsize=8)
        axes.margins(x=0.4)
        axes.set(title=header[column], xticks=[], yticks=range(len(shapes)), yticklabels=shapes)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    figure.suptitle("Tokens a second on an H100")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, "models.svg")


def main() -> None:
    # Text stays text, and the same table gives the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gatefuse"})
    draw_block()
    draw_models()


if __name__ == "__main__":
    main()
