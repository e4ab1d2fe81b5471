"""The closure rules against plain NumPy."""

import collections
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import kmjax as km

rng = np.random.default_rng(0)
X = rng.normal(size=(6, 3))
SQUARES, DOTS = cdist(X, X, "sqeuclidean"), X @ X.T
W = rng.normal(size=(6, 6))


def tilt(x):
    return x[0] + 0.3


def gaps(K):
    return np.add.outer(np.diag(K), np.diag(K)) - 2 * K


def unit(K):
    return K / np.sqrt(np.outer(np.diag(K), np.diag(K)))


@pytest.mark.slow
def test_features_survive_the_rules():
    M = np.outer(X[0], X[0])
    k = km.polynomial(km.Linear(), [1, 0, 2, 0.5]) + km.weight(km.Linear(M), tilt) ** 2
    F = km.features(k, X)
    weighted = np.outer(tilt(X.T), tilt(X.T)) * (X @ M @ X.T)
    assert F.shape[1] == math.comb(6, 3) + 6
    assert_allclose(F @ F.T, 1 + 2 * DOTS**2 + DOTS**3 / 2 + weighted**2)

    k = km.tensor_product(km.Cosine(), km.direct_sum(km.select(km.Linear(), 1), km.Constant(2)))
    F = km.features(km.normalize(k), (X, (X, X)))
    assert_allclose(F @ F.T, np.cos(X[:, None] - X).prod(-1) * unit(np.outer(X[:, 1], X[:, 1]) + 2))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["features", "log_gram"])
def test_gradients_at_zero_scales_and_singular_matrices(float32, route):
    M = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 0]])
    k = km.Linear(M) + 0 * km.FeatureMap(jnp.sin) + km.polynomial(km.Linear(), [20, 0, 0])
    routes = {
        "features": lambda k, X: (F := km.features(k, X)) @ F.T,
        "log_gram": lambda k, X: jnp.exp(km.log_gram(k, X)),
    }
    slopes = jax.tree.leaves(jax.jit(jax.grad(lambda k: jnp.sum(W * routes[route](k, X))))(k))
    expected = [
        X.T @ (W + W.T) @ X / 2,
        np.sum(W * (np.sin(X) @ np.sin(X).T)),
        [np.sum(W * DOTS**n) for n in range(3)],
    ]
    for found, value in zip(slopes, expected, strict=True):
        assert_allclose(found, value, atol=1e-4)


def test_linear_is_exactly_symmetric_at_any_scale(float32):
    scales = np.logspace(-5, 5, 37)
    M, points = (
        np.cov(rng.normal(size=(37, 20))) * np.outer(scales, scales),
        rng.normal(size=(131, 37)) / scales,
    )
    K = km.gram(km.Linear(M), points)
    assert_array_equal(K, K.T)
    assert_allclose(K, points @ M @ points.T, atol=2e-4)


def test_multiple_outputs():
    B, task = np.array([[2, -1], [-1, 1]]), np.arange(6) % 2
    K = km.gram(km.tensor_product(km.RBF(), km.Linear(B)), (X, np.eye(2)[task]))
    assert_allclose(K, np.exp(-SQUARES / 2) * B[np.ix_(task, task)])


def test_operands():
    k = km.RBF()
    for scaled in km.Positive(2) * k, km.Fixed(2) * k, jnp.array(2.0) * k, np.int8(2) * k:
        assert km.unwrap(scaled).kernels[0].value == 2
    assert_allclose(km.gram((k / 4) ** 5.0 + k**0, X), np.exp(-2.5 * SQUARES) / 1024 + 1)


@pytest.mark.slow
def test_a_sum_of_a_thousand_kernels():
    scales = np.linspace(1, 2, 500)
    k = sum(km.RBF(c) for c in scales) + sum(km.Laplace(c) for c in scales)
    expected = np.exp(-SQUARES[..., None] / (2 * scales**2))
    expected += np.exp(-cdist(X, X, "cityblock")[..., None] / scales)
    assert_allclose(km.gram(k, X), expected.sum(-1))


@pytest.mark.slow
def test_long_chains_in_every_form():
    scales = np.linspace(5, 9, 18)
    k = math.prod(km.RBF(c) for c in scales) + sum(c * km.Linear() for c in scales)
    K = np.exp(-SQUARES * np.sum(0.5 / scales**2)) + scales.sum() * DOTS
    assert_allclose(km.distance(k, X) ** 2, gaps(K), atol=1e-10)
    assert_allclose(km.log_gram(km.freeze(k) + 1000, X), np.log(K + 1000))
    F = km.features(sum(k.kernels[1:]), X)
    assert_allclose(F @ F.T, scales.sum() * DOTS)


@pytest.mark.slow
def test_distance_of_near_points_in_composites(float32):
    points = (X[0] + np.array([0, 1e-4, 1e-3, 1])[:, None] * X[1]).astype(np.float32)
    shared = 3 * km.RBF(2) * km.Matern() + km.Matern(nu=2.5) + 5
    k = km.normalize(km.weight(shared, tilt) + km.exp(km.Sinc())) + km.polynomial(shared, [1, 2, 3])
    found = km.distance(k, points)
    with jax.enable_x64(True):
        assert_allclose(found, np.sqrt(gaps(np.asarray(km.gram(k, points)))), rtol=1e-4)


@pytest.mark.slow
def test_logs_and_normalize_beyond_the_range_of_floats(float32):
    points = (100 + X).astype(np.float32)
    exact = points.astype(float)
    squares = cdist(exact, exact, "sqeuclidean")
    growing = km.exp(km.Linear())
    assert_allclose(km.gram(km.normalize(2 * growing), points), np.exp(-squares / 2), atol=1e-6)
    assert_allclose(km.gram(km.normalize(growing + 1), points), np.exp(-squares / 2), atol=5e-3)
    assert_allclose(km.log_gram(growing**2, points), 2 * exact @ exact.T, rtol=1e-6)
    K = km.gram(km.normalize(km.polynomial(km.Linear(), np.ones(12))), points)
    assert_allclose(K, unit(sum((exact @ exact.T) ** n for n in range(12))), rtol=5e-5)
    assert_allclose(km.gram(km.normalize(km.Linear()), 1e-25 * X), unit(DOTS), atol=1e-6)

    k = 3 * km.RBF() * km.Matern(nu=0.5) + km.RBF(0.5) + km.Delta()
    assert_allclose(km.log_gram(k, [0.0], [0.0, 100.0])[0], [np.log(5), np.log(3) - 5100])


@pytest.mark.slow
def test_trainable_networks():
    g, phi = (eqx.nn.MLP(3, size, 4, 1, jnp.tanh, key=jax.random.key(size)) for size in (1, 2))

    def expected(nets):
        w, Z = (jax.vmap(net)(X) for net in nets)
        return jnp.sum(W * w * w.T * jnp.exp(-jnp.square(Z[:, None] - Z).sum(-1) / 2))

    k = km.weight(km.warp(km.RBF(), phi), g)
    found = jax.jit(jax.grad(lambda k: jnp.sum(W * km.gram(k, X))))(k)
    slopes = eqx.filter_jit(eqx.filter_grad(expected))((g, phi))
    pairs = map(jax.tree.leaves, ((found.g, found.kernel.phi), slopes))
    for a, b in zip(*pairs, strict=True):
        assert_allclose(a, b, atol=1e-12)


Record = collections.namedtuple("Record", "a b")
FRAME = pd.DataFrame({"a": X[:, 0], "name": list("uvwxyz"), "b": X[:, 1], "c": X[:, 2]})


@pytest.mark.parametrize(
    ("points", "key", "columns"),
    [
        (X, -1, [2]),
        (X, np.array([2, 0]), [2, 0]),
        (X, slice(1, None), [1, 2]),
        (X[:, 0], 0, [0]),
        ({"a": X[:, 0], "b": X[:, 1:]}, "b", [1, 2]),
        ({"a": X[:, 0], "b": X[:, 1]}, ["b", "a"], [1, 0]),
        (Record(X[:, 0], X[:, 1]), "b", [1]),
        ((X[:, :2], X[:, 2]), 0, [0, 1]),
        (FRAME, ["c", "a"], [2, 0]),
        (FRAME, "b", [1]),
        (FRAME, slice(2, 4), [1, 2]),
    ],
)
def test_select(points, key, columns):
    scales = 1.0 + np.arange(len(columns))
    part = X[:, columns] / scales
    K = km.gram(km.select(km.RBF(scales), key), points)
    assert_allclose(K, np.exp(-cdist(part, part, "sqeuclidean") / 2))


def test_select_keeps_fine_digits(float32):
    points = np.array([[1.7e9, 0], [1.7e9 + 60, 1]])
    assert_allclose(km.gram(km.select(km.RBF(60), 0), points)[0, 1], np.exp(-0.5), rtol=1e-6)


@pytest.mark.usefixtures("usual_promotion")
def test_gradient_gram():
    k, Y = km.RBF([1, 2, 3]) * (km.Linear() + 1), X[:2] + 1
    plain = lambda s, t: jnp.exp(-jnp.square((s - t) / jnp.arange(1, 4)).sum() / 2) * (s @ t + 1)
    second = jax.vmap(jax.vmap(jax.jacfwd(jax.grad(plain), 1), (None, 0), 1), (0, None))
    assert_allclose(km.gradient_gram(k, X, Y), jax.jit(second)(X, Y))
    k = km.direct_sum(km.Linear(), 2 * km.RBF())
    assert_allclose(km.gradient_gram(k, ([7], [[1, 2]]))[0, :, 0], np.diag([1, 2, 2]))


def test_the_rules_take_fisher_kernels():
    fisher = km.Fisher(lambda mean, x: -jnp.square(x - mean).sum() / 2, np.zeros(3), km.Identity())
    k = km.weight(km.polynomial(fisher, [1, 1, 1]), tilt) + km.normalize(km.exp(fisher))
    expected = np.outer(tilt(X.T), tilt(X.T)) * (1 + DOTS + DOTS**2) + np.exp(-SQUARES / 2)
    assert_allclose(km.gram(k, X), expected)
    assert_allclose(km.gradient_gram(fisher, X)[0, :, 1], np.eye(3))


@pytest.mark.parametrize(
    "text",
    [
        "2 * RBF(lengthscale=[1.5, 2]) * (Linear() + 1) ** 2 + Matern(lengthscale=1, nu=2.5)",
        "Positive(3) * (Delta() + Subset()) * Cosine(frequency=Bounded(0.5, 0, 1))",
        "normalize(exp(polynomial(select(Linear(), ['a', 'b']), [Fixed(1), 0.5])))",
        "tensor_product(weight(Brownian(), tilt), direct_sum(ArcCosine(order=1), Linear()))",
        "warp(change_point(Linear(), Brownian(), 3, 0.5), partial(tilt, [1, 2]))",
    ],
)
def test_a_kernel_prints_as_the_expression_that_built_it(text):
    assert str(eval(text, {**vars(km), "tilt": tilt, "partial": functools.partial})) == text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: k - k, "subtracted"),
        (lambda k: 1 - k, "subtracted"),
        (lambda k: -k, "negated"),
        (lambda k: k / k, "divided by a kernel"),
        (lambda k: 1 / k, "divided by a kernel"),
        (lambda k: k / 0, "divisor must be positive"),
        (lambda k: k**-1, "whole number, got -1"),
        (lambda k: k**0.5, "whole number, got 0.5"),
        (lambda k: k + km.RBF, "Call a kernel class"),
        (lambda k: km.polynomial(k, [1, -1]), "coefficients must be non-negative"),
        (lambda k: km.polynomial(k, []), "constant term first"),
        (lambda k: km.Linear([[1, 2], [-2, 1]]), "symmetric and positive semi-definite"),
        (lambda k: km.gram(km.Linear(np.eye(2)), X), "3 coordinate"),
        (lambda k: km.gram(km.weight(k, jnp.sin), X), "one number"),
        (lambda k: km.gram(km.select(k, [0, 3]), X), "3, which is out of range"),
        (lambda k: km.gram(km.select(k, slice(1, 5)), X), "out of range"),
        (lambda k: km.gram(km.select(k, "c"), {"a": X}), r"has \['a'\]"),
        (lambda k: km.gram(km.select(k, "d"), FRAME), "no column 'd'"),
        (lambda k: km.gram(km.select(k, "name"), FRAME), "Column 'name'"),
        (lambda k: km.select(k, [True, False]), "flatnonzero"),
        (lambda k: km.gram(km.direct_sum(k, k), (X, X, X)), "got 3 parts"),
        (lambda k: km.log_gram(km.Linear(), X), "needs a positive kernel"),
        (lambda k: km.features(km.Linear() ** 20, np.ones((1, 100))), "too many to list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(km.RBF())


def test_a_warp_by_features_keeps_the_digits_of_unix_times(float32):
    t = 1.7e9 + np.array([0.0, 0.5, 2.0])
    squares = np.subtract.outer(t, t) ** 2
    total = lambda k: km.gram(k, t).sum()
    value, gradient = jax.value_and_grad(total)(km.warp(km.RBF(), km.Linear()))
    assert_allclose(value, np.exp(-squares / 2).sum(), 1e-5)
    assert_allclose(gradient.kernel.lengthscale, np.sum(squares * np.exp(-squares / 2)), 1e-4)
