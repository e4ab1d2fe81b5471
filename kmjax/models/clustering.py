"""The starting point of the mixture and hidden Markov models: clusters of the data, by k-means."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

_MAX_ITEMS = 20_000  # the centres are found on at most this many items
_STARTS, _STEPS = 4, 15


class Clusters(NamedTuple):
    """Each item's cluster, and each cluster's mean and standard deviations."""

    labels: np.ndarray
    means: np.ndarray
    scales: np.ndarray


def generator(key: Array) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key: set-up work on the host needs no compilation."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r:.60}.")
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _nearest(X: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return np.argmin(np.sum(centres**2, axis=1) - 2 * X @ centres.T, axis=1)


def _means(X: np.ndarray, labels: np.ndarray, prior: np.ndarray, weight: float) -> np.ndarray:
    """Each cluster's mean of `X`, with `prior` counted as `weight` items."""
    totals = np.stack([np.bincount(labels, column, len(prior)) for column in X.T], axis=1)
    return (totals + weight * prior) / (np.bincount(labels, minlength=len(prior)) + weight)[:, None]


def _centres(rng: np.random.Generator, X: np.ndarray, number: int) -> np.ndarray:
    """Greedy k-means++ seeds, moved by Lloyd's steps."""
    norms, gaps, seeds = np.sum(X**2, axis=1), np.full(len(X), np.inf), []
    for _ in range(number):
        odds = gaps / gaps.sum() if 0 < gaps.sum() < np.inf else None
        candidates = rng.choice(len(X), 4, p=odds)
        trials = np.clip(norms[candidates, None] + norms - 2 * X[candidates] @ X.T, 0, gaps)
        best = trials.sum(axis=1).argmin()
        seeds.append(X[candidates[best]])
        gaps = trials[best]
    centres = np.stack(seeds)
    for _ in range(_STEPS):
        centres = _means(X, _nearest(X, centres), centres, 1e-9)
    return centres


def cluster(key: Array, items: np.ndarray, number: int) -> Clusters:
    """`number` clusters of the rows of `items`, none with a spread of zero."""
    if not 1 <= number <= len(items):
        raise ValueError(f"Cannot make {number} states or components from {len(items)} items.")
    if not np.isfinite(items).all():
        raise ValueError(f"The data hold {items[~np.isfinite(items)][0]}. Drop or fill it.")
    rng, origin = generator(key), items.mean(axis=0, dtype=float)
    X = items - origin
    some = X[rng.permutation(len(X))[:_MAX_ITEMS]]
    starts = (_centres(rng, some, number) for _ in range(_STARTS))
    centres = min(starts, key=lambda c: np.sum((some - c[_nearest(some, c)]) ** 2))
    labels = _nearest(X, centres)
    squares = (X - centres[labels]) ** 2
    pooled = squares.mean(axis=0)
    pooled = np.where(pooled > 1e-12 * X.var(axis=0), pooled, X.var(axis=0))
    prior = np.broadcast_to(np.where(pooled > 0, pooled, 1), centres.shape)
    return Clusters(labels, centres + origin, np.sqrt(_means(squares, labels, prior, 1)))
