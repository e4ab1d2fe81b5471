"""Direct calls, which share one compiled copy of the log-density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km
from kmjax.data.batches import as_batch
from kmjax.density.model import build_model, hold_theta, pin_log_density
from kmjax.density.scorer import Scorer


def normal(mean, x):
    return -((x - mean) ** 2) / 2


def costly(mean, x):
    return jnp.mean(normal(mean, x) + jnp.zeros(5000))


@pytest.mark.parametrize("log_density", [normal, costly])
def test_the_scorer_takes_any_number_of_points(precision, log_density):
    scorer = Scorer(build_model(pin_log_density(log_density), hold_theta(0.1)), 100)
    for n in 1, 1024, 2500:
        x = np.linspace(-1, 2, n)
        log_probs, scores = scorer.scores(scorer.points(as_batch(x)))
        assert_allclose(log_probs, normal(0.1, x), atol=1e-13)
        assert_allclose(scores[:, 0], x - 0.1, atol=1e-13)


def test_an_error_counts_its_row_in_the_whole_batch():
    model = build_model(
        pin_log_density(lambda t, y: jax.nn.log_softmax(t)[y]), hold_theta(np.ones(2))
    )
    with pytest.raises(ValueError, match="row 2000 lies outside"):
        Scorer(model, 100).points(as_batch(np.r_[[0] * 2000, 2]))


def poisson(beta, point):
    return stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta))


def gamma(beta, point):
    return stats.gamma.logpdf(point[1], 2.0, scale=jnp.exp(point[0] @ beta))


def design(n):
    return np.c_[np.ones(n), np.linspace(-2, 2, n)]


BETA = np.array([0.5, 0.8])


def test_another_number_of_points_compiles_nothing(float32, compilations):
    def features(n):
        k = km.Fisher(poisson, BETA + 1 / n, km.Conditional(design(n), km.Counts()))
        return km.features(k, (design(n), np.arange(n) % 5)), km.information(k)

    features(30)
    with compilations() as compiled:
        for n in 31, 47, 150:
            found, information = features(n)
    assert compiled == []
    x, rates = design(150), np.exp(design(150) @ (BETA + 1 / 150))
    assert_allclose(information, x.T * rates @ x / 150, rtol=1e-6)
    assert found.shape == (150, 2)


@pytest.mark.parametrize("n", [3, 1500])
@pytest.mark.parametrize(
    ("log_density", "response", "variance"),
    [(gamma, km.Continuous(0), lambda eta: 2 + 0 * eta), (poisson, km.Counts(), np.exp)],
)
def test_regressions_in_one_portion_and_in_many(log_density, response, variance, n):
    x, weights = design(n), 1 + np.arange(n) % 3
    k = km.Fisher(log_density, BETA, km.Conditional(x, response, weights))
    expected = x.T * weights * variance(x @ BETA) @ x / weights.sum()
    assert_allclose(km.information(k), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_a_kink_takes_the_adaptive_rule_in_portions():
    laplace = lambda beta, point: stats.laplace.logpdf(point[1], point[0] @ beta)
    for n in 5, 50:
        k = km.Fisher(laplace, BETA, km.Conditional(x := design(n), km.Continuous()))
        assert_allclose(km.information(k), x.T @ x / n, atol=1e-8)


@pytest.mark.slow
def test_a_fault_at_one_covariate_of_many_is_found():
    def log_density(beta, point):
        return jnp.where(point[0][1] == 7, point[1] * beta[0], gamma(beta, point))

    x = design(41)
    x[18, 1] = 7
    k = km.Fisher(log_density, BETA, km.Conditional(x, km.Continuous(0)))
    assert "not converged" in km.diagnose(k).problem


@pytest.mark.slow
def test_a_spike_at_some_covariates_is_not_taken_for_a_dropped_constant():
    def log_density(mean, point):
        share, y = point
        bulk, spike = -((y - mean) ** 2) / 2, jnp.log(1e3) - ((y - 0.7) / 1e-3) ** 2 / 2
        return jnp.logaddexp(jnp.log1p(-share) + bulk, jnp.log(share) + spike)

    for shares in [0.0, 0.5], [0.5, 0.5]:
        k = km.Fisher(log_density, 0.0, km.Conditional(shares, km.Continuous()))
        assert_allclose(km.information(k), 1 - np.mean(shares), atol=2e-3)


def test_a_kernel_that_is_kept_follows_the_precision_and_its_leaves():
    k = km.Fisher(lambda rate, x: stats.poisson.logpmf(x, rate), 3.0, km.Counts())
    k = jax.tree.map(lambda x: np.array(x, float), k)
    with jax.enable_x64(False):
        assert km.information(k).dtype == np.float32
    assert_allclose(km.information(k), 1 / 3, rtol=1e-13)
    k.theta[...] = 4
    assert_allclose(km.information(k), 1 / 4, rtol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("empirical", [False, True])
def test_gradients_of_a_weighted_and_damped_regression(precision, empirical):
    x, y, weights = design(7), np.arange(7) % 3, np.arange(7.0)

    def total(beta, share):
        source = (
            km.Empirical((x, y), weights) if empirical else km.Conditional(x, km.Counts(), weights)
        )
        k = km.Fisher(poisson, beta, source, damping=km.Relative(share))
        return km.gram(k, (x, y))[0].sum() + km.diag(k, (x, y))[3]

    def truth(beta, share):
        rates = jnp.exp(x @ beta)
        S = x * (y - rates)[:, None]
        matrix = x.T * weights * ((y - rates) ** 2 if empirical else rates) @ x / weights.sum()
        K = S @ jnp.linalg.solve(matrix + share * jnp.trace(matrix) / 2 * jnp.eye(2), S.T)
        return K[0].sum() + K[3, 3]

    found, expected = (jax.grad(f, (0, 1))(jnp.asarray(BETA), 0.1) for f in (total, truth))
    assert_allclose(np.hstack(found), np.hstack(expected), rtol=precision(1e-4, 1e-10))


@pytest.mark.slow
def test_nearby_numbers_of_points_share_the_programs_of_other_structures(float32, compilations):
    def information(n):
        source = km.Conditional(design(n), km.Counts(), np.arange(n) % 3)
        return km.information(km.Fisher(poisson, BETA, source, structure="diagonal"))

    information(201)
    with compilations() as compiled:
        found = information(206)
    x, weights = design(206), np.arange(206) % 3
    assert compiled == []
    assert_allclose(np.diag(found), weights * np.exp(x @ BETA) @ x**2 / weights.sum(), rtol=1e-6)


@pytest.mark.slow
def test_a_gradient_in_theta_beside_a_value_that_the_log_density_closes_over(precision):
    def entry(logit, gain):
        coin = lambda logit, y: jax.nn.log_sigmoid((2 * y - 1) * gain * logit)
        return km.gram(km.Fisher(coin, logit, km.Finite([0, 1])), [1])[0, 0]

    odds, gains = np.exp(-0.6), jnp.array([2.0, 2.0])
    assert_allclose(jax.grad(entry, (0, 1))(0.3, 2.0), [-2 * odds, -0.3 * odds], rtol=1e-5)
    assert_allclose(jax.grad(entry, 1)(0.3, 2.0), -0.3 * odds, rtol=1e-5)
    assert_allclose(jax.vmap(jax.grad(entry), (None, 0))(0.3, gains), -2 * odds, rtol=1e-5)


def test_rows_of_weight_zero_are_not_counted_as_points():
    source = km.Empirical((design(5), np.arange(5)), weights=[0, 0, 1, 0, 0])
    with pytest.raises(ValueError, match="1 points for 2 parameters"):
        km.information(km.Fisher(poisson, BETA, source))
