"""Time and peak memory on 100,000 points, where the Gram matrix would take 40 GB in float32."""

import jax
import numpy as np

import kmjax as km
from bench.gram import points
from bench.harness import race


def problem(n):
    X = points(3, n)
    y = np.sin(X).sum(axis=1) + 0.3 * np.random.default_rng(1).normal(size=n)
    return km.RBF(1.5), X, y.astype(X.dtype)


def gradient(n):
    k, X, y = problem(n)
    step = jax.jit(jax.value_and_grad(lambda k, X, v: v @ km.matvec(k, X, v), (0, 1, 2)))
    return lambda: tuple(jax.tree.leaves(step(k, X, y)))


def predictions(n, method):
    k, X, y = problem(n)
    return lambda: km.regress(k, X, y, noise=0.1, method=method).mean(X[:500] / 2)


def iterative(n):
    return predictions(n, "iterative")


def cholesky(n):
    return predictions(n, "direct")


def main():
    for n in 50_000, 100_000:
        race(f"matvec and its gradient, n = {n}", {"kmjax": gradient}, tolerance=0, n=n)
    both = {"iterative": iterative, "Cholesky": cholesky}
    race("regression, n = 8000, float64", both, tolerance=1e-8, x64=True, n=8000)
    race("regression, n = 100000, float32", {"iterative": iterative}, tolerance=0, n=10**5)
