"""Fisher kernels of NumPyro distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy.special import digamma, polygamma
from scipy.stats import binom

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
def test_other_vectors_are_sampled():
    build = lambda mean: dist.MultivariateStudentT(6, mean, jnp.diag(jnp.array([1, 2, 0.5, 1])))
    with pytest.raises(ValueError, match="needs a key"):
        from_distribution(build, np.zeros(4))
    k = from_distribution(build, np.zeros(4), jax.random.key(0), structure="diagonal")
    assert_allclose(km.information(k), np.diag([1, 0.25, 4, 1]) * 10 / 12, rtol=0.05)


@pytest.mark.slow
def test_a_key_samples_an_array_that_has_a_formula():
    build = lambda mean: dist.Normal(mean, 2.0)
    exact = km.information(from_distribution(build, np.zeros(2)))
    sampled = km.information(from_distribution(build, np.zeros(2), jax.random.key(0)))
    assert_allclose(exact, np.eye(2) / 4, atol=1e-12)
    assert 1e-5 < np.abs(sampled - exact).max() < 0.02


SCALES = np.array([0.2, 0.5, 0.9])


@pytest.mark.slow
@pytest.mark.parametrize(
    "scalar",
    [
        lambda t, s: dist.Normal(t[0] * s, t[1] + s),
        lambda t, s: dist.LogNormal(t[0] * s, t[1] + s),
        lambda t, s: dist.Laplace(t[0] * s, t[1] + s),
        lambda t, s: dist.Gamma(t[0] + s, t[1] * s),
        lambda t, s: dist.Beta(t[0] + s, t[1] / s),
        lambda t, s: dist.Exponential(t[0] + t[1] * s),
        lambda t, s: dist.Binomial(7, logits=t[0] - t[1] * s),
        lambda t, s: dist.Bernoulli(s ** t[0] / t[1]),
        lambda t, s: dist.Categorical(logits=jnp.stack([t[0] * s, t[1] + 0 * s, s], axis=-1)),
        lambda t, s: dist.StudentT(t[0], s, t[1] * s),
        lambda t, s: dist.Weibull(t[0] * s, t[1] * s),
        lambda t, s: dist.NegativeBinomial2(30 * t[0] * s, t[1]),
    ],
)
def test_a_batch_has_the_sum_of_the_informations_of_its_scalars(scalar):
    theta = np.array([1.5, 2.5])
    found = km.information(from_distribution(lambda t: scalar(t, SCALES), theta))
    expected = 3 * km.information(from_distribution(scalar, theta, covariates=SCALES))
    assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
def test_a_masked_poisson_image(float32):
    squares = np.add.outer(*[np.linspace(-3, 3, 1000) ** 2] * 2)
    rate = lambda t: t[0] + t[1] * jnp.exp(-squares)
    k = from_distribution(lambda t: dist.Poisson(rate(t)).mask(squares < 8).to_event(2), [2, 50])
    seen = np.exp(-squares[squares < 8])
    slopes = np.stack([np.ones_like(seen), seen])
    assert_allclose(km.information(k), slopes / (2 + 50 * seen) @ slopes.T, rtol=1e-6)
    with pytest.raises(ValueError, match="not valid"):
        km.information(from_distribution(lambda t: dist.Poisson(t).expand([3]), -1.0))


@pytest.mark.slow
def test_multivariate_normals(float32, tmp_path):
    theta = {"W": np.random.default_rng(0).normal(size=(6, 2)), "noise": np.linspace(1, 2, 6)}
    full = lambda t: dist.MultivariateNormal(
        t["noise"] ** 2, t["W"] @ t["W"].T + jnp.diag(t["noise"])
    )
    low = lambda t: dist.LowRankMultivariateNormal(t["noise"] ** 2, t["W"], t["noise"])
    expected = km.information(km.Fisher(lambda t, y: full(t).log_prob(y), theta, km.Gaussian(6)))
    for build, copies in (full, 1), (low, 1), (lambda t: full(t).expand([3]), 3):
        km.save(tmp_path / "k.npz", km.freeze(k := from_distribution(build, theta)))
        assert_allclose(
            km.information(km.load(tmp_path / "k.npz", k)), copies * expected, atol=1e-5
        )
        assert km.diagnose(k).rank == 17  # A rotation of the factors changes nothing.


@pytest.mark.slow
def test_shares_and_their_counts(float32):
    a = np.array([0.5, 3, 4])
    expected = np.diag(polygamma(1, a)) - polygamma(1, a.sum())
    assert_allclose(km.information(from_distribution(dist.Dirichlet, a)), expected, rtol=1e-6)
    build, p = lambda logits, n: dist.Multinomial(n, logits=logits, total_count_max=9), a / a.sum()
    k = from_distribution(build, np.log(a), covariates=np.array([3, 9]))
    assert_allclose(km.information(k), 6 * (np.diag(p) - np.outer(p, p)), rtol=1e-6)
    pearson = np.sum((np.array([2, 3, 4]) - 9 * p) ** 2 / (6 * p))
    assert_allclose(km.diag(k, ([9], [[2, 3, 4]])), [pearson], rtol=1e-5)


@pytest.mark.slow
def test_the_derivative_of_a_summed_batch():
    total = lambda p: km.information(from_distribution(lambda p: dist.Geometric(p).expand([4]), p))
    assert_allclose(
        jax.jacrev(total)(0.3), [[jax.grad(lambda p: 4 / p**2 / (1 - p))(0.3)]], rtol=1e-5
    )


def mixed(*parts):
    return dist.MixtureGeneral(
        dist.Categorical(jnp.array([0.3, 0.7])), parts, support=dist.constraints.real
    )


@pytest.mark.slow
def test_mixtures_of_unlike_parts(float32):
    k = from_distribution(lambda m: mixed(dist.Delta(0.0), dist.Normal(m, 1)), 0.5)
    assert_allclose([km.information(k)[0, 0], km.diagnose(k).mass], [0.7, 1], rtol=1e-5)

    y = np.arange(11)
    parts = np.array([[0.3], [0.7]]) * binom.pmf(y, [[3], [10]], 0.4)
    slopes = parts * (y - 0.4 * np.array([[3], [10]])) / 0.24
    k = from_distribution(lambda p: mixed(dist.Binomial(3, p), dist.Binomial(10, p)), 0.4)
    assert_allclose(km.information(k), [[np.sum(slopes.sum(0) ** 2 / parts.sum(0))]], rtol=1e-5)

    shares = dist.Categorical(jnp.array([0.3, 0.7]))
    same = lambda x: dist.MixtureSameFamily(shares, dist.Bernoulli(logits=x * jnp.array([1, 2])))
    coins = lambda x: mixed(dist.Bernoulli(logits=x), dist.Bernoulli(logits=2 * x))
    for build in same, coins:
        assert_allclose(km.information(from_distribution(build, 0.0)), [[1.7**2 / 4]], rtol=1e-6)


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
