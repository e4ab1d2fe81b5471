"""`python -m bench [NAME ...]`: each part is a module whose `main()` returns its rows.

A name such as `language.mlp` runs that function of the module in place of `main`.
"""

import argparse
import importlib

from bench.chart import draw
from bench.harness import Row

PARTS = (
    "gram",
    "composite",
    "likelihood",
    "matvec",
    "scale",
    "fisher",
    "vectors",
    "network",
    "language",
    "attribution",
    "classify",
    "estimates",
    "mixed",
    "jobs",
    "growth",
    "tests",
    "families",
    "waiting",
)


def run(name: str) -> list[Row]:
    part, _, case = name.partition(".")
    return getattr(importlib.import_module(f"bench.{part}"), case or "main")() or []


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("parts", nargs="*", metavar="NAME", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--chart", default="bench.png", help="where to save the chart")
    arguments = parser.parse_args()
    names = arguments.parts or PARTS
    if unknown := {name.partition(".")[0] for name in names} - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(PARTS)}")
    rows = [row for name in names for row in run(name)]
    if rows := [row for row in rows if len(row.runs) > 1]:
        draw(rows, arguments.chart)
