"""The chart of a run: each contender's time over kmjax's."""

import collections
import textwrap

from bench.harness import Row


def draw(rows: list[Row], path: str) -> None:
    from matplotlib.figure import Figure

    ratios = collections.defaultdict(list)
    for place, row in enumerate(rows):
        (_, ours), *others = row.runs.items()
        for name, run in others:
            ratios[name].append((run.seconds / ours.seconds, place))
    figure = Figure(figsize=(10, 1.2 + 0.42 * len(rows)), layout="constrained")
    ax = figure.subplots()
    for (name, points), marker in zip(ratios.items(), 3 * "osD^vPX", strict=False):
        ax.scatter(*zip(*points, strict=True), label=name, marker=marker, zorder=2)
    ax.axvline(1, color="black", linewidth=1)
    ax.set(xscale="log", xlabel="time over kmjax's: to the right of the line, kmjax is faster")
    ax.set_yticks(range(len(rows)), [textwrap.fill(row.case, 55) for row in rows], fontsize=8)
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.invert_yaxis()
    ax.grid(color="0.9")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)
    print(f"\nThe chart is in {path}")
