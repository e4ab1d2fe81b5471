"""The matmul route to distances, on data where it cancels, against float64 differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import kmjax as km


def clouds(n, d):
    rng = np.random.default_rng(d)
    X = rng.normal(size=(n, d)) / np.sqrt(d)
    twins = np.r_[X[: n // 2], X[: n - n // 2] + 1e-4 * rng.normal(size=(n - n // 2, d))]
    twins[-1] = twins[0]
    clusters = X + 1e4 * (np.arange(n) % 2)[:, None]
    return [points.astype("f4") for points in (X, X + 1e4, 30 * X, twins, clusters)]


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(20, 3), (451, 3), (301, 17), (131, 784)])
def test_gram_is_accurate_and_symmetric(precision, n, d):
    for X in clouds(n, d):
        K = km.gram(km.RBF(0.7), X)
        assert_allclose(K, np.exp(-cdist(X, X, "sqeuclidean") / 0.98), atol=precision(1e-5, 1e-12))
        assert_array_equal(K, K.T)
        assert_array_equal(np.diag(K), 1)
        assert_allclose(km.distance(km.Linear(), X), cdist(X, X), rtol=precision(1e-5, 1e-12))


@pytest.mark.slow
def test_mirrored_tiles(float32):
    X = clouds(1100, 512)[3]
    K = km.gram(km.Matern(nu=0.5), X)
    assert_allclose(K[::9], np.exp(-cdist(X[::9], X)), atol=1e-5)
    assert_array_equal(K, K.T)


@pytest.mark.slow
@pytest.mark.parametrize("d", [3, 17])
def test_gradients_under_jit(float32, d):
    scales = np.linspace(0.5, 1.5, d)
    gradient = jax.jit(jax.grad(lambda k, X: km.gram(k, X).sum(), (0, 1)))
    for X in clouds(451, d):
        U = (X[:, None].astype(float) - X) / scales
        K = np.exp(-0.5 * (U * U).sum(-1))[:, :, None]
        by_kernel, by_points = gradient(km.RBF(scales), X)
        expected = (K * U * U).sum((0, 1)) / scales
        assert_allclose(by_kernel.lengthscale, expected, rtol=1e-4, atol=1e-6)
        assert_allclose(by_points, -2 * (K * U).sum(1) / scales, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_vmap_and_one_nan_point(float32):
    batch = np.stack(clouds(301, 17))
    batch[:, 5, 2] = np.nan
    for K, X in zip(jax.vmap(km.gram, (None, 0))(km.RBF(), batch), batch, strict=True):
        assert_allclose(K, np.exp(-cdist(X, X, "sqeuclidean") / 2), atol=1e-5)


@pytest.mark.slow
def test_gradient_never_holds_all_differences(float32):
    n, d = 1000, 200
    loss = lambda scale, X: km.gram(km.RBF(scale), X).sum()
    gradient = jax.jit(jax.vmap(jax.grad(loss, (0, 1)), (0, None)))
    compiled = gradient.lower(jnp.ones((2, d)), jnp.ones((n, d))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * n * n * d / 8


@pytest.mark.slow
@pytest.mark.parametrize("dim", [9, 37])
def test_sums_and_products_over_many_coordinates_of_many_points(dim, precision):
    rng = np.random.default_rng(0)
    X, Y, scales = rng.normal(size=(901, dim)), rng.normal(size=(333, dim)), np.arange(20, 20 + dim)
    gaps = (X[:, None] - Y) / scales
    K, tolerance = np.exp(-np.abs(gaps).sum(axis=2)), precision(1e-5, 1e-12)
    np.testing.assert_allclose(km.gram(km.Laplace(scales), X, Y), K, tolerance)
    slopes = jax.grad(lambda k: km.gram(k, X, Y).sum())(km.Laplace(scales)).lengthscale
    np.testing.assert_allclose(slopes, np.einsum("nm,nmd->d", K, np.abs(gaps)) / scales, 1e-4)
    assert (km.gram(km.Delta(), X, X[:333]) == np.eye(901, 333)).all()


@pytest.mark.slow
@pytest.mark.parametrize("d", [3, 12])
def test_kernel_distances_of_many_points_are_symmetric(precision, d):
    X = np.random.default_rng(d).normal(size=(1500, d))
    found = np.asarray(km.distance(km.RBF(2.0), X))
    truth = np.sqrt(-2 * np.expm1(-cdist(X, X, "sqeuclidean") / 8))
    assert_allclose(found, truth, rtol=precision(1e-6, 1e-11))
    assert_array_equal(found, found.T)
