"""`python -m bench [NAME ...]`: each part is a module whose `main()` returns its rows."""

import argparse
import importlib

from bench.chart import draw

PARTS = (
    "gram",
    "composite",
    "likelihood",
    "matvec",
    "scale",
    "fisher",
    "vectors",
    "network",
    "estimates",
    "tests",
    "families",
    "waiting",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("parts", nargs="*", metavar="NAME", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--chart", default="bench.png", help="where to save the chart")
    arguments = parser.parse_args()
    names = arguments.parts or PARTS
    if unknown := set(names) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}; choose from {', '.join(PARTS)}")
    rows = [row for name in names for row in importlib.import_module(f"bench.{name}").main() or ()]
    if rows := [row for row in rows if sum(map(bool, row.runs.values())) > 1]:
        draw(rows, arguments.chart)
