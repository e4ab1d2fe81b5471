"""Kernel tests with 999 resamples: beside hyppo's permutation tests, and alone on more points.

hyppo reports a correlation between U-centred matrices. Its contenders scale that back to the
statistic, by norms that they work out before the clock starts.
"""

import jax
import numpy as np
from scipy.spatial.distance import cdist

from bench.harness import race

DIM, LENGTHSCALE, RESAMPLES = 10, 3.0, 999
GAMMA = 0.5 / LENGTHSCALE**2


def two_samples(n):
    X, Y = np.random.default_rng(0).normal(size=(2, n // 2, DIM))
    return X, Y + 0.2


def pairs(n):
    X, noise = np.random.default_rng(0).normal(size=(2, n, DIM))
    return X, 0.4 * X + noise


def kmjax_mmd(n):
    import kmjax as km

    k, (X, Y) = km.RBF(LENGTHSCALE), two_samples(n)
    return lambda: km.mmd_test(k, X, Y, jax.random.key(0), RESAMPLES)


def kmjax_hsic(n):
    import kmjax as km

    k, (X, Y) = km.RBF(LENGTHSCALE), pairs(n)
    return lambda: km.hsic_test(k, k, X, Y, jax.random.key(0), RESAMPLES)


def kmjax_stein(n):
    import kmjax as km

    k, X = (
        km.Stein(km.RBF(LENGTHSCALE), lambda mean, x: -(x - mean) @ (x - mean) / 2, 0.1),
        pairs(n)[0],
    )
    return lambda: km.stein_test(k, X, jax.random.key(0), RESAMPLES)


def centred_norm(X):
    """The Frobenius norm of the U-centred Gram matrix."""
    n, K = len(X), np.exp(-GAMMA * cdist(X, X, "sqeuclidean")) - np.eye(len(X))
    rows = K.sum(axis=0) / (n - 2)
    K += K.sum() / ((n - 1) * (n - 2)) - rows - rows[:, None]
    return np.linalg.norm(K - np.diag(np.diag(K)))


def hyppo_test(X, Y, scale):
    from hyppo.independence import Hsic

    build = lambda: Hsic(compute_kernel="rbf", gamma=GAMMA)

    def work():
        # The statistic that `test` returns counts the diagonal in its centring, so it is biased.
        pvalue = build().test(X, Y, reps=RESAMPLES, auto=False).pvalue
        return build().statistic(X, Y) * scale, pvalue

    return work


def hyppo_mmd(n):
    """hyppo's MMD test is its HSIC test between the points and their labels."""
    Z, labels, half = np.vstack(two_samples(n)), np.repeat([[0.0], [1.0]], n // 2, axis=0), n // 2
    share = (1 / (half * (half - 1)) + 1 / half**2) / -np.expm1(-GAMMA)
    return hyppo_test(Z, labels, centred_norm(Z) * centred_norm(labels) * share)


def hyppo_hsic(n):
    X, Y = pairs(n)
    return hyppo_test(X, Y, centred_norm(X) * centred_norm(Y) / (n * (n - 3)))


def main(small=500, medium=2000, large=20_000):
    cases = [
        ("mmd_test", small, {"kmjax": kmjax_mmd, "hyppo": hyppo_mmd}),
        ("hsic_test", small, {"kmjax": kmjax_hsic, "hyppo": hyppo_hsic}),
        ("hsic_test", medium, {"kmjax": kmjax_hsic}),
        ("mmd_test", large, {"kmjax": kmjax_mmd}),
        ("stein_test", large, {"kmjax": kmjax_stein}),
    ]
    return [race(f"{name}, n = {n:,}", own, tolerance=1e-4, n=n) for name, n, own in cases]
