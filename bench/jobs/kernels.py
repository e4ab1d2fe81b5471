"""Jobs on Gram matrices, their approximations, and the tests that they give."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from scipy import linalg, special
from scipy.spatial import distance
from sklearn import kernel_approximation, neighbors
from sklearn.metrics import pairwise

import kmjax as km
from bench.jobs.table import job, normal


def _rbf(X, Y=None, lengthscale=3.0):
    return pairwise.rbf_kernel(X, Y, gamma=0.5 / lengthscale**2)


def _gamma(theta, x):
    return stats.gamma.logpdf(x, theta[0], scale=theta[1])


@job("`gram` of an RBF, {:,} x 10", "scikit-learn", (200, 4000))
def gram(n):
    X = normal(n, 10)
    return lambda: km.gram(km.RBF(3.0), X), lambda: _rbf(X)


@job("`gram` of `Laplace`, {:,} x 50", "scikit-learn", (200, 3000))
def laplace(n):
    X = normal(n, 50)
    return lambda: km.gram(km.Laplace(50.0), X), lambda: pairwise.laplacian_kernel(X, gamma=1 / 50)


@job("`gram` of your own `evaluate`, {:,} x 4", "the formula under `jit`", (200, 3000))
def evaluate(n):
    class Cauchy(km.Kernel):
        def evaluate(self, s, t):
            return 1 / (1 + jnp.sum((s - t) ** 2))

    X, k = normal(n, 4), Cauchy()
    by_hand = jax.jit(jax.vmap(jax.vmap(k.evaluate, (None, 0)), (0, None)))
    return lambda: km.gram(k, X), lambda: by_hand(X, X)


@job("`gram` of a `warp`, {:,} x 10", "scikit-learn", (200, 4000))
def warp(n):
    X, k = normal(n, 10), km.warp(km.RBF(3.0), jnp.tanh)
    return lambda: km.gram(k, X), lambda: _rbf(np.tanh(X))


@job(
    "`gram` of a new `Empirical` Fisher kernel, {:,} points",
    "the formula under `jit`",
    (200, 4000),
    1e-3,
)
def empirical(n):
    X, theta = np.random.default_rng(0).gamma(3, 2, n), np.array([3.0, 2.0])
    k = km.Fisher(_gamma, theta, km.Empirical(X))

    @jax.jit
    def by_hand(theta, X):
        S = jax.vmap(jax.grad(_gamma), (None, 0))(theta, X)
        return S @ jnp.linalg.solve(S.T @ S / len(S), S.T)

    # A copy has other leaves, as after a step of training, so its information is worked out again.
    return lambda: km.gram(jax.tree.map(np.copy, k), X), lambda: by_hand(theta, X)


@job("`score` of a Gamma, {:,} points", "the formula under `jit`", (200, 1_000_000))
def score(n):
    X, theta = np.random.default_rng(0).gamma(3, 2, n), np.array([3.0, 2.0])
    by_hand = jax.jit(jax.vmap(jax.grad(_gamma), (None, 0)))
    return lambda: km.score(_gamma, theta, X), lambda: by_hand(theta, X)


@job("`gram` of a `Likelihood` on 500 nodes, {:,} points", "SciPy", (200, 4000))
def likelihood(n):
    X, nodes = normal(n), normal(500, seed=1)
    k = km.Likelihood(lambda mean, x: -((x - mean) ** 2) / 2, km.Nodes(nodes))

    def by_hand():
        L = np.exp(-((X[:, None] - nodes) ** 2) / 2)
        return L @ L.T / len(nodes)

    return lambda: km.gram(k, X), by_hand


@job("`gram` of a `mean_embedding`, {:,} bags of 20 x 5", "scikit-learn", (20, 300))
def mean_embedding(n):
    items, k = normal(n, 20, 5), km.mean_embedding(km.RBF(3.0))
    bags = km.pad(items)
    by_hand = lambda: _rbf(items.reshape(-1, 5)).reshape(n, 20, n, 20).mean(axis=(1, 3))
    return lambda: km.gram(k, bags), by_hand


@job("`log_gram` of an RBF, {:,} x 10", "scikit-learn", (200, 4000))
def log_gram(n):
    X = normal(n, 10)
    by_hand = lambda: pairwise.euclidean_distances(X, squared=True) / -18
    return lambda: km.log_gram(km.RBF(3.0), X), by_hand


@job("`distance` under an RBF, {:,} x 10", "scikit-learn", (200, 4000))
def kernel_distance(n):
    X = normal(n, 10)
    return lambda: km.distance(km.RBF(3.0), X), lambda: np.sqrt(2 - 2 * _rbf(X))


@job("`gradient_gram` of an RBF, {:,} x 4", "NumPy", (50, 1000))
def gradient_gram(n):
    X = normal(n, 4)

    def by_hand():
        U = (X[:, None] - X) / 9
        blocks = (np.eye(4) / 9 - U[..., None] * U[..., None, :]) * _rbf(X)[..., None, None]
        return blocks.transpose(0, 2, 1, 3)

    return lambda: km.gradient_gram(km.RBF(3.0), X), by_hand


@job("`matvec`, {:,} x 10", "scikit-learn", (500, 10_000))
def matvec(n):
    X, v = normal(n, 10), normal(n, seed=1)
    return lambda: km.matvec(km.RBF(3.0), X, v), lambda: _rbf(X) @ v


@job("`solve`, {:,} x 3", "SciPy", (300, 6000), 1e-2)
def solve(n):
    X, b = normal(n, 3), normal(n, seed=1)
    by_hand = lambda: linalg.solve(_rbf(X) + 0.1 * np.eye(n), b, assume_a="pos")
    return lambda: km.solve(km.RBF(3.0), X, b, 0.1), by_hand


@job("`nearest`, 500 queries in {:,} x 64", "scikit-learn", (2000, 100_000))
def nearest(n):
    X, queries = normal(n, 64), normal(500, 64, seed=1)

    def brute_force():
        lengths = neighbors.NearestNeighbors(algorithm="brute").fit(X).kneighbors(queries, 10)[0]
        return np.exp(-(lengths**2) / 128)

    return lambda: km.nearest(km.RBF(8.0), queries, X).values, brute_force


@job("`nystrom` of rank 300 and its features, {:,} x 10", "scikit-learn", (1000, 50_000), None)
def nystrom(n):
    X, at_random = normal(n, 10), kernel_approximation.Nystroem(gamma=1 / 18, n_components=300)
    return lambda: km.features(km.nystrom(km.RBF(3.0), X, 300), X), lambda: at_random.fit_transform(
        X
    )


@job("500 `random_features`, {:,} x 10", "scikit-learn", (1000, 50_000), None)
def random_features(n):
    X, sampler = normal(n, 10), kernel_approximation.RBFSampler(gamma=1 / 18, n_components=500)
    ours = lambda: km.features(km.random_features(km.RBF(3.0), jax.random.key(0), 500), X)
    return ours, lambda: sampler.fit_transform(X)


@job("`choose` 50 of {:,} x 10", "NumPy", (1000, 100_000), None)
def choose(n):
    X = normal(n, 10)

    def by_hand():
        L, rest, chosen = np.zeros((50, n)), np.ones(n), []
        for i in range(50):
            chosen.append(pivot := rest.argmax())
            L[i] = (_rbf(X[[pivot]], X)[0] - L[:i, pivot] @ L[:i]) / np.sqrt(rest[pivot])
            rest -= L[i] ** 2
        return np.array(chosen)

    return lambda: km.choose(km.RBF(3.0), X, 50), by_hand


@job("`median_distance`, {:,} x 10", "SciPy", (200, 5000), 2e-2)
def median_distance(n):
    X = normal(n, 10)
    return lambda: km.median_distance(X), lambda: np.median(distance.pdist(X))


@job("`mmd` of two samples of {:,} x 10", "scikit-learn", (200, 4000), 1e-3)
def mmd(n):
    X, Y = normal(n, 10), normal(n, 10, seed=1) + 0.5
    within = lambda X: (_rbf(X).sum() - n) / (n * (n - 1))
    by_hand = lambda: within(X) + within(Y) - 2 * _rbf(X, Y).mean()
    return lambda: km.mmd(km.RBF(3.0), X, Y), by_hand


@job("`hsic` of {:,} pairs", "scikit-learn", (200, 4000), 1e-3)
def hsic(n):
    X = normal(n, 3)
    Y, k = special.expit(X) + 0.1 * normal(n, 3, seed=1), km.RBF(3.0)

    def by_hand():
        K, L = _rbf(X) - np.eye(n), _rbf(Y) - np.eye(n)
        cross, totals = K.sum(axis=0) @ L.sum(axis=0), K.sum() * L.sum()
        return (np.vdot(K, L) + totals / (n - 1) / (n - 2) - 2 * cross / (n - 2)) / (n * (n - 3))

    return lambda: km.hsic(k, k, X, Y), by_hand
