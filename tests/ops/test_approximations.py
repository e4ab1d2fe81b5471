"""Random features and Nystrom's approximation, against the kernels that they stand for."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import kmjax as km

X = np.random.default_rng(0).normal(size=(40, 2))
KEY = jax.random.key(0)


@pytest.mark.slow
def test_random_features_converge(float32):
    k = (2 * km.Matern([1.0, 2.0]) + 0.5) * (km.RBF(2.0) + km.Periodic(1.0, 3.0)) + km.Laplace()
    approximation = km.random_features(k, KEY, 100_001, dim=2)
    F = km.features(approximation, X)
    assert F.shape == (40, 100_001)
    assert_allclose(F @ F.T, km.gram(k, X), atol=0.12)


@pytest.mark.slow
def test_random_features_are_unbiased_at_any_number():
    k = 2 * km.RBF() + km.RBF(0.3)
    grams = jax.vmap(lambda key: km.gram(km.random_features(k, key, 5), X[:5]))
    assert_allclose(grams(jax.random.split(KEY, 20_000)).mean(0), km.gram(k, X[:5]), atol=0.05)


@pytest.mark.slow
def test_nystrom_improves_with_rank_and_stays_below(precision):
    K = km.gram(km.RBF(), X)
    gaps = [K - km.gram(km.nystrom(km.RBF(), X, rank), X) for rank in (10, 99)]
    assert np.linalg.eigvalsh(gaps[0]).min() > -1e-5
    assert 1e-2 < np.abs(gaps[0]).max() < 1
    assert np.abs(gaps[1]).max() < precision(1e-4, 1e-11)


def test_nystrom_past_the_rank_of_the_kernel(precision):
    found = km.gram(km.nystrom(km.Linear(), X, 10), 2 * X)
    assert_allclose(found, 4 * X @ X.T, atol=precision(1e-4, 1e-12))


@pytest.mark.slow
@pytest.mark.parametrize(
    "approximate", [lambda k: km.random_features(k, KEY, 8), lambda k: km.nystrom(k, X, 5)]
)
def test_gradients_reach_the_kernel(approximate):
    k = approximate(2.0 * km.RBF([1.0, 2.0]))
    entries = lambda inner: km.gram(jax.tree.unflatten(structure, inner + rest), X[:3])
    leaves, structure = jax.tree.flatten(k)
    rest = leaves[2:]
    check_grads(entries, (leaves[:2],), order=1, modes=["rev"])


@pytest.mark.slow
def test_random_features_of_powers_and_periodic_kernels_have_unbiased_gradients():
    def entry(lengthscale, approximate):
        return approximate(km.Periodic(lengthscale, 2.0) ** 2)(0.0, 0.4)

    found = jax.value_and_grad(entry)(1.0, lambda k: km.random_features(k, KEY, 100_000))
    assert_allclose(found, jax.value_and_grad(entry)(1.0, lambda k: k), atol=0.03)


def test_bad_input(float32):
    with pytest.raises(TypeError, match="nystrom"):
        km.random_features(km.RBF() + km.Linear(), KEY, 10, dim=2)
    with pytest.raises(ValueError, match="dim=3"):
        km.gram(km.random_features(km.RBF(), KEY, 10, dim=3), X)
    with pytest.raises(ValueError, match="x64"):
        km.gram(km.random_features(km.RBF(60), KEY, 10), [1.7e9, 1.7e9 + 60])
