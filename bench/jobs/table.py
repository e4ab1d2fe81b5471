"""The table of jobs, and the data that they share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Job(NamedTuple):
    """A job's small and large size. Without a `tolerance`, the two results differ by design."""

    build: Callable
    title: str
    peer: str
    sizes: tuple[int, int]
    tolerance: float | None


JOBS: dict[str, Job] = {}


def job(title, peer, sizes, tolerance=1e-4):
    def register(build):
        JOBS[build.__name__] = Job(build, title, peer, sizes, tolerance)
        return build

    return register


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def regression(n, d):
    """Points, and a noisy smooth function of their first coordinates."""
    X = normal(n, d)
    return X, np.sin(X[:, 0]) + 0.5 * X[:, 1] + 0.1 * normal(n, seed=1)


def design(n, p):
    """Covariates with an intercept, and their linear predictor."""
    X = np.c_[np.ones(n), normal(n, p - 1)]
    return X, X @ normal(p, seed=1) / p**0.5
