"""`nearest` gives the order of the exact values, also where floats cannot hold those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import kmjax as km

RNG = np.random.default_rng(0)
EMBEDDINGS, PLACES = RNG.normal(size=(303, 384)), 50 + 1e-3 * RNG.normal(size=(303, 2))
SCALES = RNG.uniform(0.5, 2, 384)
closeness = lambda Q, X: -cdist(Q, X, "sqeuclidean")
city_blocks = lambda Q, X: -cdist(Q, X, "cityblock")
first = lambda k: km.select(k, 0)
second = lambda k: km.select(k, 1)


class Gaussian(km.Kernel):
    def evaluate(self, s, t):
        return jnp.exp(-jnp.sum((s - t) ** 2) / 2)


def two_terms(Q, X):
    gaps = (Q[:, None] - X) ** 2
    return np.expm1(-gaps[..., 0] / 2) + 3 * np.expm1(-gaps[..., 1] / 2)


def signed_logs(Q, X):
    """In the order of `s[0] * t[0] * RBF(s, t)`, whose logarithm is between -1000 and 0."""
    products = np.outer(Q[:, 0], X[:, 0])
    return np.sign(products) * (1000 + np.log(np.abs(products)) + closeness(Q, X) / 2)


# Each case is a kernel, its points, and a function that is in the order of its values.
CASES = {
    "underflow": (km.RBF(), EMBEDDINGS, closeness),
    "saturation": (2.0 * km.Matern() + km.RBF(3.0) + 1.0, PLACES, closeness),
    "overflow": (km.exp(km.Linear()), 3 * EMBEDDINGS, lambda Q, X: Q @ X.T),
    "scales": (3.0 * km.RBF(SCALES), EMBEDDINGS, lambda Q, X: closeness(Q / SCALES, X / SCALES)),
    "laplace": (km.Laplace() + 1.0, EMBEDDINGS, city_blocks),
    "warp": (km.warp(km.RBF(), lambda x: 2 * x), EMBEDDINGS, closeness),
    "series": (km.exp(km.RBF()), EMBEDDINGS, closeness),
    "product": (first(km.RBF()) * second(km.RBF()), PLACES, closeness),
    "sum": (first(km.RBF()) + 3.0 * second(km.RBF()), PLACES, two_terms),
    "wendland": (km.Wendland(30.0), PLACES, closeness),
    "normalized": (km.normalize(km.exp(km.Linear())), EMBEDDINGS, closeness),
    "signs": (first(km.Linear()) * km.RBF(), EMBEDDINGS, signed_logs),
    "own underflow": (Gaussian(), EMBEDDINGS, closeness),
    "own saturation": (Gaussian(), PLACES - 50, closeness),
}


@pytest.mark.parametrize(
    "name", [x if x == "underflow" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_the_order_is_that_of_the_exact_values(name, float32):
    k, points, order = CASES[name]
    Q, X = points[:3], points[3:]
    for sign in 1, -1:
        found = km.nearest(k, Q, X, top=4, largest=sign == 1)
        assert_array_equal(found.indices, np.argsort(-sign * order(Q, X))[:, :4])
        values = np.take_along_axis(np.asarray(km.gram(k, Q, X)), found.indices, axis=1)
        assert_allclose(found.values, values, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("k", [km.Cosine(3.0), km.Linear() * km.RBF(2.0), km.Delta() + 2.0])
def test_values_of_either_sign_with_ties_and_gradients(k, precision):
    Q, X = RNG.normal(size=5), np.tile(RNG.normal(size=100), 7)
    K = np.asarray(km.gram(k, Q, X))
    for sign in 1, -1:
        found = km.nearest(k, Q, X, top=9, largest=sign == 1)
        order = np.argsort(-sign * K, stable=True)[:, :9]
        assert_allclose(found.values, np.take_along_axis(K, order, 1), precision(1e-5, 1e-12))
        assert_array_equal(found.indices, order)
    slopes = jax.grad(lambda Q: km.nearest(k, Q, X[:100], 100).values.sum())(Q)
    assert_allclose(slopes, jax.grad(lambda Q: km.gram(k, Q, X[:100]).sum())(Q), 1e-3, 1e-4)


@pytest.mark.slow
def test_an_order_that_is_lost_is_an_error(float32):
    with pytest.raises(ValueError, match="overflows at query 1"):
        km.nearest(km.Linear(), [1.0, 1e20], [1e20, 2e20], top=1)
    X = np.where(np.arange(900) == 777, np.nan, np.arange(900.0))
    with pytest.raises(ValueError, match="query 0 and point 777"):
        km.nearest(km.RBF(), [0.0], X)


@pytest.mark.slow
def test_the_most_harmful_examples_from_a_stream_of_small_batches(float32):
    X = RNG.normal(size=(20, 2))
    k = km.Fisher(lambda mean, x: -jnp.sum((x - mean) ** 2) / 2, np.zeros(2), km.Empirical(X))
    K = X[:3] @ np.linalg.solve(X.T @ X / 20, X.T)
    for points in X, km.Stream(np.split(X, 5)):
        found = km.nearest(k, X[:3], points, top=20, largest=False)
        assert_array_equal(found.indices, np.argsort(K))
        assert_allclose(found.values, np.sort(K), atol=1e-5)
    assert km.nearest(km.RBF(), X[:0], X, top=2).indices.shape == (0, 2)
