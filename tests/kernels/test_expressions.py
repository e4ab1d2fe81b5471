"""Seeded random expressions over every rule and base kernel, against a plain NumPy evaluation.

A case is a kernel on points of three coordinates, and a function of two batches for its matrix.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import expit, gamma, kv

import kmjax as km
from kmjax.testing import check_kernel

X, Y = np.random.default_rng(0).normal(size=(2, 6, 3))
Y = Y[:4]


class Cauchy(km.Kernel):
    width: jax.Array = km.positive_field()

    def evaluate(self, s, t):
        return 1 / (1 + jnp.sum(jnp.square((s - t) / self.width)))


def gaussian(u):
    return jnp.exp(-u @ u / 2)


def triangle(t):
    return jnp.maximum(1 - t, 0)


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def is_positive(x):
    return x > 0


def tilt(x):
    return x[0] + 0.3


def halves(x):
    return x, -x[::-1]


def of_difference(factor):
    return lambda A, B: factor(A[:, None] - B).prod(axis=-1)


def matern(nu, r):
    x = np.sqrt(2 * nu) * np.maximum(r, 1e-30)
    return 2 ** (1 - nu) / gamma(nu) * x**nu * kv(nu, x)


def wendland(r):
    return np.maximum(1 - r, 0) ** 4 * (4 * r + 1)


def arc_cosine(A, B):
    norms = np.outer(np.linalg.norm(A, axis=1), np.linalg.norm(B, axis=1))
    angle = np.arccos(np.clip(A @ B.T / norms, -1, 1))
    return norms * (np.sin(angle) + (np.pi - angle) * np.cos(angle)) / np.pi


def brownian(A, B):
    s, t = A[:, None], B
    return ((s * t > 0) * np.minimum(np.abs(s), np.abs(t))).prod(axis=-1)


def bases(rng):
    c, scales, M = rng.uniform(0.7, 1.5), rng.uniform(1, 2, 3), np.cov(rng.normal(size=(3, 2))) / 4
    nodes = rng.normal(size=(5, 3)) / 2
    logs = lambda A: -cdist(A, nodes, "sqeuclidean") / 2
    centred = lambda A: logs(A) - logs(A).mean(axis=1, keepdims=True)
    wave = lambda u: np.exp(-u * u / 2) * np.cos(c * u)
    return [
        (km.RBF(c), lambda A, B: np.exp(-cdist(A, B, "sqeuclidean") / (2 * c * c))),
        (km.RBF(scales), of_difference(lambda u: np.exp(-((u / scales) ** 2) / 2))),
        (km.Matern(c, 0.5), lambda A, B: np.exp(-cdist(A, B) / c)),
        (km.Matern(c, 1.5), lambda A, B: matern(1.5, cdist(A, B) / c)),
        (km.Matern(c, 2.5), lambda A, B: matern(2.5, cdist(A, B) / c)),
        (km.Matern(c, 1.7), lambda A, B: matern(1.7, cdist(A, B) / c)),
        (km.RationalQuadratic(1, c), lambda A, B: (1 + cdist(A, B) ** 2 / (2 * c)) ** -c),
        (km.Wendland(4 * c), lambda A, B: wendland(cdist(A, B) / (4 * c))),
        (km.Laplace(c), of_difference(lambda u: np.exp(-np.abs(u) / c))),
        (km.Periodic(2, c), of_difference(lambda u: np.exp(-(np.sin(np.pi * u / c) ** 2) / 2))),
        (km.Cosine(c), of_difference(lambda u: np.cos(c * u))),
        (km.Sinc(c), of_difference(lambda u: np.sinc(c * u / np.pi))),
        (km.spectral_mixture([1.0], [c], [1.0]), of_difference(wave)),
        (km.Bochner(gaussian, c), of_difference(lambda u: np.exp(-((u / c) ** 2) / 2))),
        (km.Polya(triangle, 4), of_difference(lambda u: np.maximum(1 - np.abs(u) / 4, 0))),
        (km.Delta(), of_difference(lambda u: 1.0 * (u == 0))),
        (km.Constant(c), lambda A, B: np.full((len(A), len(B)), c)),
        (km.Brownian(), brownian),
        (km.ArcCosine(), arc_cosine),
        (km.warp(km.Subset(), is_positive), lambda A, B: 2.0 ** ((1 * (A > 0)) @ (B > 0).T)),
        (km.Linear(), lambda A, B: A @ B.T),
        (km.Linear(M), lambda A, B: A @ M @ B.T),
        (km.FeatureMap(jnp.sin), lambda A, B: np.sin(A) @ np.sin(B).T),
        (Cauchy(c), lambda A, B: 1 / (1 + (cdist(A, B) / c) ** 2)),
        (
            km.Fisher(location, nodes[0], km.Known(np.diag(scales))),
            lambda A, B: (A - nodes[0]) / scales @ (B - nodes[0]).T,
        ),
        (
            km.Likelihood(location, km.Nodes(nodes)),
            lambda A, B: np.exp(logs(A)) @ np.exp(logs(B)).T / 5,
        ),
        (km.LogLikelihood(location, km.Nodes(nodes)), lambda A, B: centred(A) @ centred(B).T / 5),
    ]


def weighted(g, f):
    return lambda A, B: np.outer(g(A), g(B)) * f(A, B)


def rules(c, first, second):
    (k, f), (j, g) = first, second
    mirrored = lambda A, B: g(-A[:, ::-1], -B[:, ::-1])
    gate = lambda sign: lambda A: expit(sign * (A[:, 1] - 0.2) / c)
    before, after = weighted(gate(-1), f), weighted(gate(1), g)
    cosine = weighted(lambda A: np.diag(f(A, A)) ** -0.5, f)
    return [
        (k + j, lambda A, B: f(A, B) + g(A, B)),
        (k * j, lambda A, B: f(A, B) * g(A, B)),
        (c * k + j / c + c, lambda A, B: c * f(A, B) + g(A, B) / c + c),
        (k**2 + j, lambda A, B: f(A, B) ** 2 + g(A, B)),
        (km.polynomial(k, [c, 0, 0.1]) * j, lambda A, B: (c + 0.1 * f(A, B) ** 2) * g(A, B)),
        (km.exp(0.01 * k) + j, lambda A, B: np.exp(0.01 * f(A, B)) + g(A, B)),
        (km.weight(k + j, tilt), weighted(lambda A: tilt(A.T), lambda A, B: f(A, B) + g(A, B))),
        (km.warp(k, jnp.tanh) + j, lambda A, B: f(np.tanh(A), np.tanh(B)) + g(A, B)),
        (km.select(k, [2, 0, 0]) * j, lambda A, B: f(A[:, [2, 0, 0]], B[:, [2, 0, 0]]) * g(A, B)),
        (km.normalize(k) + j, lambda A, B: cosine(A, B) + g(A, B)),
        (km.warp(km.direct_sum(k, j), halves), lambda A, B: f(A, B) + mirrored(A, B)),
        (km.warp(km.tensor_product(k, j), halves), lambda A, B: f(A, B) * mirrored(A, B)),
        (km.change_point(k, j, 0.2, c, column=1), lambda A, B: before(A, B) + after(A, B)),
        (km.freeze(k) * j, lambda A, B: f(A, B) * g(A, B)),
        (km.tie(scaled, (c, k)) + j, lambda A, B: c * f(A, B) + g(A, B)),
    ]


def scaled(params):
    return params[0] * params[1]


def expression(seed):
    """Three rules on four base kernels. Seven seeds in a row use each of both at least once."""
    order = np.random.default_rng(seed // 7)
    leaves, used = order.permutation(28)[4 * (seed % 7) :], order.permutation(21)[3 * (seed % 7) :]
    rng = np.random.default_rng(seed)
    options = bases(rng)
    a, b, c, d = (options[i % len(options)] for i in leaves[:4])
    apply = lambda i, *operands: rules(rng.uniform(0.5, 1.5), *operands)[used[i] % 15]
    return apply(0, apply(1, a, b), apply(2, c, d))


def seeds(quick, total):
    return [pytest.param(s, marks=[] if s < quick else [pytest.mark.slow]) for s in range(total)]


@pytest.mark.parametrize("seed", seeds(7, 28))
def test_the_gram_matrix(seed):
    k, formula = expression(seed)
    K = formula(X, Y)
    assert_allclose(km.gram(k, X, Y), K, atol=1e-9 * np.abs(formula(X, X)).max())


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 14))
def test_every_other_operation_in_float32(float32, seed):
    k, formula = expression(seed)
    K = formula(X, X)
    close = lambda found, wanted: assert_allclose(found, wanted, atol=5e-5 * np.abs(K).max())
    close(km.gram(k, X), K)
    close(km.diag(k, X), np.diag(K))
    close(km.matvec(k, X, np.eye(6)[0]), K[0])
    close(km.distance(k, X) ** 2, np.add.outer(np.diag(K), np.diag(K)) - 2 * K)
    close(np.exp(km.log_gram(k + 2 * K.max(), X)), K + 2 * K.max())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7))
def test_gradients_and_transformations(seed):
    check_kernel(expression(seed)[0], X)
