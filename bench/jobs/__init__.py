"""Whole jobs, each through the call that users make, beside the usual tool or a plain version.

`python -m bench jobs.NAME` runs one job. A job is a function of a size that gives two pieces of
work, kmjax's and the peer's. It runs under JAX's default settings, on NumPy float64 data.
"""

import functools
import statistics

from bench.harness import race
from bench.jobs import inference, kernels, models, prediction
from bench.jobs.table import JOBS

__all__ = ["inference", "kernels", "models", "prediction"]


def side_of(name, side, size):
    return JOBS[name].build(size)[side]


def _run(name):
    job = JOBS[name]
    sides = {who: functools.partial(side_of, name, i) for i, who in enumerate(("kmjax", job.peer))}
    unchecked = tuple(sides) if job.tolerance is None else ()
    options = {"tolerance": job.tolerance, "unchecked": unchecked}
    return [race(job.title.format(size), sides, size=size, **options) for size in job.sizes]


def __getattr__(name):
    if name not in JOBS:
        raise AttributeError(f"There is no job {name}. Choose from {', '.join(JOBS)}.")
    return functools.partial(_run, name)


def _cells(row):
    ours, *peer = row.runs.values()
    if not peer:
        return f"{ours.seconds * 1e3:,.1f} ms | |"
    warm, first = peer[0].seconds / ours.seconds, peer[0].first_seconds / ours.first_seconds
    return f"{ours.seconds * 1e3:,.1f} ms | {warm:.2g} | {first:.2g}"


def main():
    found = {name: _run(name) for name in JOBS}
    print("\n| Job | Peer | Small | Warm | First | Large | Warm | First |\n" + "|---" * 8 + "|")
    for name, (small, large) in found.items():
        job = JOBS[name]
        title = job.title.replace("{:,}", "{:,} or {:,}").format(*job.sizes)
        print(f"| {title} | {job.peer} | {_cells(small)} | {_cells(large)} |")
    times = [[run.seconds for run in large.runs.values()] for _, large in found.values()]
    mean = statistics.geometric_mean(pair[1] / pair[0] for pair in times if len(pair) == 2)
    print(f"\nThe geometric mean over the large warm rows is {mean:.2f}.")
    return [large for _, large in found.values()]
