"""The choices for an accelerator, run on this device, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import kmjax as km
from kmjax._runtime import policy

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def accelerator(monkeypatch, float32):
    """The shapes here are used nowhere else, so no code that was compiled for a CPU serves them."""
    monkeypatch.setattr(policy, "CPU", policy.ACCELERATOR)


@pytest.mark.parametrize("dim", [3, 17, 523])
def test_gram_and_matvec_of_tight_clusters(dim):
    X = 100 * RNG.normal(size=(7, dim))[np.arange(1031) % 7] + RNG.normal(size=(1031, dim))
    K, k = np.exp(-cdist(X, X, "sqeuclidean") / (2 * dim)), km.RBF(dim**0.5)
    assert_allclose(km.gram(k, X), K, atol=1e-5)
    assert_allclose(km.matvec(k, X, np.ones(1031)), K.sum(axis=1), rtol=1e-5)


def test_an_information_of_many_rows():
    X = np.c_[np.ones(70_001), RNG.normal(size=(70_001, 2))]
    k = km.Fisher(jnp.dot, np.zeros(3), km.Empirical(X))
    assert_allclose(km.information(k), X.T @ X / len(X), atol=1e-6)


@pytest.mark.parametrize("normalized", [True, False])
def test_integrals_of_many_covariates_side_by_side(normalized):
    X = np.c_[np.ones(301), RNG.normal(size=301)]

    def log_density(beta, point):
        log_rate = point[0] @ beta
        return normalized * log_rate - jnp.exp(log_rate) * point[1]

    def trace(beta):
        source = km.Conditional(X, km.Continuous(0))
        return jnp.trace(
            km.information(km.Fisher(log_density, beta, source, normalized=normalized))
        )

    # The information of an exponential regression is X'X / n, whatever the coefficients.
    value, slope = jax.value_and_grad(trace)(jnp.array([0.3, -0.2]))
    assert_allclose(value, np.sum(X**2) / len(X), rtol=1e-6)
    assert_allclose(slope, 0, atol=1e-5)


def test_censoring_times_and_counts_side_by_side():
    ends = RNG.uniform(0.5, 2, 263)
    censored = lambda rate, z: jnp.where(z[1] < z[0], jnp.log(rate), 0) - rate * z[1]
    support = km.Conditional(ends, lambda end: km.Continuous(0, end) + km.Finite([end]))
    found = km.information(km.Fisher(censored, 1.0, support))
    assert_allclose(found, [[np.mean(-np.expm1(-ends))]], rtol=1e-5)

    poisson = lambda b, z: jax.scipy.stats.poisson.logpmf(z[1], jnp.exp(b * z[0]))
    found = km.information(km.Fisher(poisson, 1.0, km.Conditional(ends, km.Counts())))
    assert_allclose(found, [[np.mean(ends**2 * np.exp(ends))]], rtol=1e-5)


def test_kernel_tests_with_rows_side_by_side():
    X, key = RNG.normal(size=271), jax.random.key(0)
    result = km.hsic_test(km.RBF(), km.RBF(), X, X**2, key, 19)
    assert_allclose(result, [km.hsic(km.RBF(), km.RBF(), X, X**2), 0.05], rtol=1e-5)
    stein = km.Stein(km.RBF(), lambda mean, x: -((x - mean) ** 2) / 2, 1.0)
    assert_allclose(km.stein_test(stein, X, key, 19), [km.ksd(stein, X), 0.05], rtol=1e-5)


def test_draws_are_the_same_whether_or_not_they_are_kept(monkeypatch):
    def information():
        draws = km.Sampled(lambda key, mean: mean + jax.random.normal(key), jax.random.key(0))
        return km.information(km.Fisher(lambda mean, x: -((x - mean) ** 2) / 2, 0.5, draws))

    kept = information()
    monkeypatch.setattr(policy, "CPU", policy.ACCELERATOR._replace(drawn_entries=0))
    assert_allclose(information(), kept, rtol=1e-6)
    assert_allclose(kept, [[1]], atol=0.05)
