"""How the time and the working memory of some jobs grow at ten times their size."""

import functools

from bench.harness import race
from bench.jobs import JOBS, side_of

# The smaller size of each job.
SIZES = {
    "logit": 200_000,
    "clustered": 200_000,
    "gamma": 5000,
    "inducing": 100_000,
    "nystrom": 50_000,
    "choose": 100_000,
    "nearest": 100_000,
    "median_distance": 5000,
    "matvec": 10_000,
    "mmd": 4000,
    "alignment": 4000,
    "regress": 1000,
}


def main():
    lines = []
    for name, size in SIZES.items():
        ours, title = {"kmjax": functools.partial(side_of, name, 0)}, JOBS[name].title
        small, large = (
            race(title.format(n), ours, tolerance=0, size=n).runs["kmjax"]
            for n in (size, 10 * size)
        )
        lines.append(
            f"| {title.format(size)} | {large.seconds / small.seconds:.2g} | "
            f"{small.working_mb:,.0f} MB | {large.working_mb:,.0f} MB |"
        )
    print(
        "\n| Job | Time grows by | Working | At ten times |", "|---|---|---|---|", *lines, sep="\n"
    )
