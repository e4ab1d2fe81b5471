"""The information of models of y given x, against the closed forms of regression."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kmjax as km

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = np.c_[np.ones(20), RNG.normal(size=20)]
BETA = np.array([0.5, -1.0])
LABELS = RNG.integers(0, 2, 20)


def energy(theta, point):
    x, y = point
    return -(((y - x @ theta["beta"]) / theta["sigma"]) ** 2) / 2


def linear(theta, point):
    return energy(theta, point) - jnp.log(theta["sigma"])


def draw(key, theta, x):
    return x @ theta["beta"] + theta["sigma"] * jax.random.normal(key)


def linear_gram(theta, y):
    z = (y - X @ theta["beta"]) / theta["sigma"]
    leverage = X @ np.linalg.solve(X.T @ X / len(X), X.T)
    return leverage * jnp.outer(z, z) + jnp.outer(z * z - 1, z * z - 1) / 2


def logit_energy(beta, point):
    return point[1] * (point[0] @ beta)


def logit_gram(beta):
    p = jax.nn.sigmoid(X @ beta)
    scores = X * (LABELS - p)[:, None]
    return scores @ jnp.linalg.solve(X.T * p * (1 - p) @ X / len(X), scores.T)


@pytest.mark.parametrize(("log_density", "normalized"), [(linear, True), (energy, False)])
@pytest.mark.slow
def test_continuous_response_far_from_zero(float32, log_density, normalized):
    theta = {"beta": 300 * BETA, "sigma": 2.0}
    y = X @ theta["beta"] + np.linspace(-3, 3, 20)
    k = km.Fisher(log_density, theta, km.Conditional(X, km.Continuous()), normalized=normalized)
    assert_allclose(km.gram(k, (X, y)), linear_gram(theta, y), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("log_density", "normalized"), [(linear, True), (energy, False)])
def test_sampled_response(log_density, normalized):
    theta, y = {"beta": BETA, "sigma": 2.0}, X @ BETA + np.linspace(-2, 2, 20)
    source = km.Conditional(X, km.Sampled(draw, KEY, 20_000))
    k = km.Fisher(log_density, theta, source, normalized=normalized)
    K = km.gram(k, (np.r_[X, X], np.r_[y, y]))
    assert_allclose(K[:20, :20], linear_gram(theta, y), atol=0.06, rtol=0.03)
    assert_allclose(K[20:, 20:], K[:20, :20])


@pytest.mark.slow
def test_unnormalised_classifier_and_its_gradient():
    def total(beta):
        source = km.Conditional(X, km.Finite([0, 1]))
        return km.gram(km.Fisher(logit_energy, beta, source, normalized=False), (X, LABELS)).sum()

    found = jax.value_and_grad(total)(BETA)
    expected = jax.jit(jax.value_and_grad(lambda beta: logit_gram(beta).sum()))(BETA)
    assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-10)


@pytest.mark.slow
def test_a_missing_normaliser_that_cancels_over_the_covariates():
    k = km.Fisher(logit_energy, [0.0], km.Conditional([[-1.0], [1.0]], km.Finite([0, 1])))
    with pytest.raises(ValueError, match=r"mean score.*normalized=False"):
        km.information(k)


def test_diagonal_and_damping():
    source = km.Conditional(X, km.Finite([False, True]))
    k = km.Fisher(logit, BETA, source, structure="diagonal", damping=0.1)
    p = expit(X @ BETA)
    assert_allclose(km.information(k), np.diag(p * (1 - p) @ X**2 / 20 + 0.1))
    with pytest.raises(ValueError, match=r"tuple \(X, y\)"):
        km.gram(k, X)


def test_bad_responses():
    with pytest.raises(TypeError, match=r"Empirical\(\(X, y\)\)"):
        km.Conditional(X, km.Empirical(LABELS))
    with pytest.raises(ValueError, match="at least 100"):
        km.Fisher(energy, BETA, km.Conditional(X, km.Sampled(draw, KEY, 1)), normalized=False)


def logit(beta, point):
    return logit_energy(beta, point) - jax.nn.softplus(point[0] @ beta)


@pytest.mark.parametrize(
    ("conditional", "normalized", "padding"),
    [
        (True, True, 0),
        (False, True, 0),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(True, False, 0), (False, False, 0), (True, True, 1100)]
        ),
    ],
)
def test_weights_give_the_kernel_of_repeated_rows(float32, conditional, normalized, padding):
    counts = np.arange(20) % 4
    wide = np.c_[X, np.zeros((20, padding))]
    spoiled = np.where(counts[:, None] > 0, wide, np.nan)

    def gram(x, y, weights=None):
        if conditional:
            source = km.Conditional(x, km.Finite([0, 1]), weights)
        else:
            source = km.Empirical((x, y), weights)
        options = {"normalized": normalized, "damping": 0.1 if padding else 0}
        return km.gram(
            km.Fisher(logit, np.r_[BETA, [0] * padding], source, **options), (wide, LABELS)
        )

    repeated = gram(np.repeat(wide, counts, axis=0), np.repeat(LABELS, counts))
    assert_allclose(gram(spoiled, LABELS, counts), repeated, atol=1e-4)


@pytest.mark.slow
def test_counts_at_very_many_weighted_covariates():
    rng = np.random.default_rng(0)
    X, weights, beta = rng.normal(size=(20_001, 2)), rng.integers(3, size=20_001), [0.3, -0.2]
    log_density = lambda beta, p: jax.scipy.stats.poisson.logpmf(p[1], jnp.exp(p[0] @ beta))
    k = km.Fisher(log_density, np.array(beta), km.Conditional(X, km.Counts(), weights=weights))
    expected = X.T * (weights * np.exp(X @ beta)) @ X / weights.sum()
    assert_allclose(km.information(k), expected, rtol=1e-7)
