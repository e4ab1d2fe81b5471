"""Fisher kernels of NumPyro distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.special import digamma, polygamma

import kmjax as km

from_distribution = km.Fisher.from_distribution


@pytest.mark.parametrize(
    ("build", "support"),
    [
        (dist.Normal, km.Continuous()),
        (dist.Gamma, km.Continuous(0)),
        (lambda t: dist.Beta(t, t), km.Continuous(0, 1)),
        (lambda t: dist.Pareto(2.0, t), km.Continuous(2)),
        (lambda t: dist.TruncatedNormal(t, low=-1, high=3), km.Continuous(-1, 3)),
        (lambda t: dist.Uniform(0, t), km.Continuous(0)),
        (dist.Poisson, km.Counts()),
        (dist.Bernoulli, km.Finite([0, 1])),
        (lambda t: dist.Binomial(7, t), km.Finite(range(8))),
    ],
)
def test_the_support_is_read_from_the_distribution(build, support):
    found = from_distribution(build, km.Positive(0.5)).information
    assert jax.tree.structure(found) == jax.tree.structure(support)
    assert_allclose(found.example(), support.example())


@pytest.mark.slow
def test_scalar_supports_are_exact():
    k = from_distribution(lambda t: dist.Exponential(t["rate"]), {"rate": km.Positive(2)})
    assert_allclose(k(1.0, 3.0), 5, rtol=1e-12)
    k = from_distribution(lambda t: dist.Categorical(logits=t), np.zeros(3))
    assert_allclose(km.gram(k, [0, 1, 2]), 3 * np.eye(3) - 1)


@pytest.mark.slow
def test_vectors_are_sampled():
    build = lambda mean: dist.Normal(mean, jnp.array([1, 2, 0.5, 1])).to_event(1)
    with pytest.raises(ValueError, match="needs a key"):
        from_distribution(build, np.zeros(4))
    k = from_distribution(build, np.zeros(4), jax.random.key(0), structure="diagonal")
    assert_allclose(km.information(k), np.diag([1, 0.25, 4, 1]), rtol=0.05)


def test_build_must_give_a_distribution():
    with pytest.raises(TypeError, match="NumPyro distribution"):
        from_distribution(lambda t: t, 1.0)


@pytest.mark.slow
def test_a_hurdle_keeps_its_atom(float32):
    k = from_distribution(lambda a: dist.HurdleGamma(0.3, a, 1.0), 2.0)
    assert_allclose(
        km.diag(k, [1.0, 0.0]), [digamma(2) ** 2 / (0.7 * polygamma(1, 2)), 0], atol=1e-6
    )


@pytest.mark.slow
def test_a_censored_distribution_needs_its_limit(float32):
    build = lambda rate: dist.RightCensoredDistribution(dist.Exponential(rate), True)
    with pytest.raises(ValueError, match="support="):
        from_distribution(build, 0.5)
    k = from_distribution(build, 0.5, support=km.Continuous(0, 2) + km.Finite([2]))
    assert_allclose(km.information(k), [[2.528482235]], rtol=1e-6)


COVARIATES = np.c_[np.ones(6), np.linspace(0.5, 2, 6)]


def test_a_regression(float32):
    k = from_distribution(lambda b, x: dist.Bernoulli(logits=x @ b), [0, 0], covariates=COVARIATES)
    assert_allclose(km.information(k), COVARIATES.T @ COVARIATES / 24, rtol=1e-6)


@pytest.mark.slow
def test_a_regression_whose_support_depends_on_the_row(float32):
    k = from_distribution(lambda a, x: dist.Pareto(x[1], a), 3.0, covariates=COVARIATES)
    assert_allclose(km.information(k), [[1 / 9]], rtol=1e-6)
    with pytest.raises(ValueError, match=r"row 5 lies outside the support Continuous\(lower=2"):
        km.diag(k, (COVARIATES, np.full(6, 1.9)))


@pytest.mark.slow
def test_vectors_are_checked_against_their_support_with_room_for_rounding(float32):
    build = lambda rate: dist.Exponential(rate, validate_args=False).to_event(1)
    with pytest.raises(ValueError, match="row 0"):
        km.diag(from_distribution(build, [1, 1], jax.random.key(0)), [[-1.0, 2.0]])
    k = from_distribution(dist.Dirichlet, [2, 3, 4], jax.random.key(0))
    assert_allclose(*km.diag(k, [[0.3333] * 3, [1 / 3] * 3]), rtol=1e-5)


def test_a_model_with_sample_statements_names_the_remedy():
    with pytest.raises(TypeError, match="observed site"):
        from_distribution(lambda mean: numpyro.sample("y", dist.Normal(mean)), 1.0)
