"""The starting point of the mixture and hidden Markov models: clusters of the data, by k-means."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist

from kmjax._runtime.holding import require_key

_MAX_ITEMS = 20_000  # the centres are found on at most this many items
_STARTS, _STEPS = 4, 15
# A squared distance below this share of a squared norm keeps under six digits in a matmul.
_CANCELS = 1e-9
# A spread below this share of the data's size is the rounding of float64.
_ROUNDING = 1e-15
# A cluster of this many items shows its own spread, which the others may then at most double.
_ENOUGH = 5


class Clusters(NamedTuple):
    """Each item's cluster, and each cluster's mean and standard deviations."""

    labels: np.ndarray
    means: np.ndarray
    scales: np.ndarray


def generator(key: Array) -> np.random.Generator:
    """A NumPy generator seeded by a JAX key: set-up work on the host needs no compilation."""
    return np.random.default_rng(np.asarray(jax.random.key_data(require_key(key))))


def _squares(X: np.ndarray, norms: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The squared distances to the centres: by a matmul, or directly where that cancels."""
    squares = X @ (-2 * centres.T)
    squares += np.sum(centres**2, axis=1)
    squares += norms[:, None]
    close = squares.min(axis=1) < _CANCELS * norms
    squares[close] = cdist(X[close], centres, "sqeuclidean")
    return squares


def _nearest(X: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return _squares(X, np.einsum("ij,ij->i", X, X), centres).argmin(axis=1)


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
        trials = np.minimum(_squares(X, norms, X[candidates]).T, gaps)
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
    zeros = np.zeros_like(centres)
    centres += _means(X - centres[labels], labels, zeros, 1e-9)
    squares = (X - centres[labels]) ** 2
    rounding = (_ROUNDING * np.abs(items).max(axis=0).astype(float)) ** 2
    pooled = squares.mean(axis=0)
    pooled = np.where(pooled > rounding, pooled, X.var(axis=0))
    prior = np.broadcast_to(np.where(pooled > rounding, pooled, 1), centres.shape)
    own, sizes = _means(squares, labels, zeros, 1e-9), np.bincount(labels, minlength=number)
    shown = (own > rounding) & (sizes[:, None] >= _ENOUGH)
    prior = np.where(shown, np.minimum(prior, 3 * sizes[:, None] * own), prior)
    return Clusters(labels, centres + origin, np.sqrt(_means(squares, labels, prior, 1)))
