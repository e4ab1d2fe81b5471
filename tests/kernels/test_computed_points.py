"""Points that are computed in the same compiled program as their kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import kmjax as km

# Whether XLA fuses a product with a subtraction depends on the size, the version and the CPU.
SIZES = [8, *(pytest.param(n, marks=pytest.mark.slow) for n in (32, 64))]


def points(n):
    return np.random.default_rng(0).normal(size=(n, 2))


class Guarded(km.Kernel):
    """The exponential kernel, with the usual guard for the gradient of a square root."""

    def evaluate(self, s, t):
        square = (s[0] - t[0]) ** 2 + (s[1] - t[1]) ** 2
        return jnp.exp(-jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0))


@pytest.mark.parametrize("n", SIZES)
def test_gradient_of_arc_cosine(precision, n):
    X, W = points(n), np.random.default_rng(1).normal(size=(n, n))
    unit = X / (norms := np.linalg.norm(X, axis=1, keepdims=True))
    angles = 2 * np.arctan2(cdist(unit, unit), cdist(unit, -unit))
    both = (W + W.T) / np.pi
    expected = (both * (np.pi - angles)) @ X + (both * np.sin(angles)) @ norms * unit
    found = jax.jit(jax.grad(lambda X, W: (km.gram(km.ArcCosine(1), X) * W).sum()))(X, W)
    assert_allclose(found, expected, atol=precision(5e-3, 1e-9))


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(("k", "nu"), [(km.Matern(1.0, 0.3), 0.3), (Guarded(), 0.5)])
def test_scaled_points_are_at_no_distance_from_themselves(precision, k, nu, n):
    X = points(n)
    r = np.sqrt(2 * nu) * 1.7 * cdist(X, X) + 1e-100
    expected = 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)
    warped = km.gram(km.warp(k, lambda x: 1.7 * x), X)
    for K in warped, jax.jit(lambda X: km.gram(k, 1.7 * X))(X):
        assert_allclose(K, expected, atol=precision(2e-5, 1e-9))


@pytest.mark.parametrize("n", SIZES)
def test_gradient_of_terms_that_share_a_distance(precision, n):
    X, W = points(n), np.random.default_rng(1).normal(size=(n, n))
    k = km.Matern(1.0, 0.5) * km.Matern(2.0, 0.5) + km.Laplace()
    u, r = 1.7 * (X[:, None] - X), 1.7 * cdist(X, X)[..., None]
    slopes = 1.5 * np.exp(-1.5 * r) * u / (r + (r == 0))
    slopes += np.exp(-np.abs(u).sum(axis=2, keepdims=True)) * np.sign(u)
    found = jax.jit(jax.grad(lambda X, W: (km.gram(k, 1.7 * X) * W).sum()))(X, W)
    expected = -1.7 * np.einsum("ij,ijd->id", W + W.T, slopes)
    assert_allclose(found, expected, atol=precision(2e-4, 1e-9))


@pytest.mark.parametrize("n", SIZES)
def test_features_are_at_no_distance_from_themselves(precision, n):
    distances = jax.jit(lambda X: km.distance(km.FeatureMap(lambda x: 1.7 * x), X, X))(points(n))
    assert_array_equal(np.diag(distances), 0)


@pytest.mark.parametrize("n", SIZES)
def test_wendland_is_zero_at_its_lengthscale(precision, n):
    angles = np.random.default_rng(2).uniform(0, 2 * np.pi, 8 * n)
    circle = 0.7 * np.column_stack([np.cos(angles), np.sin(angles)])
    for order in 0, 1:
        K = lambda scale, order=order: km.gram(km.Wendland(scale, order), circle, np.zeros((n, 2)))
        assert_allclose(jax.jit(jax.jvp, static_argnums=0)(K, (0.7,), (1.0,)), 0, atol=1e-5)
