"""What `mle` takes: weights, any number of points, and log-densities of any make."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.nn import log_sigmoid
from jax.scipy.stats import norm

import kmjax as km


def logit(b, point):
    x, y = point
    return jnp.where(y == 1, log_sigmoid(x @ b), log_sigmoid(-x @ b))


def sample(n, p=3):
    rng = np.random.default_rng(n)
    X = np.c_[np.ones(n), rng.normal(size=(n, p - 1))]
    return X, 1.0 * (rng.logistic(size=n) < X[:, 1])


def test_weights_repeat_rows(precision):
    (X, y), weights = sample(60), np.arange(60) % 4
    truth = sm.Logit(np.repeat(y, weights), np.repeat(X, weights, axis=0)).fit(disp=False)
    X[4], y[8] = np.inf, np.nan
    result = km.mle(logit, np.zeros(3), (X, pd.Series(y)), weights=pd.Series(weights))
    assert result.converged
    assert result.loss == pytest.approx(-truth.llf, rel=1e-12)
    np.testing.assert_allclose(result.params, truth.params, precision(1e-6, 1e-9))
    with pytest.raises(ValueError, match="weights is -1 at row 0"):
        km.mle(logit, np.zeros(3), (X, y), weights=weights - 1)


@pytest.mark.parametrize("row", [3, 2500])
def test_a_missing_outcome_is_never_taken_for_zero(row, float32):
    X, y = sample(3000)
    y[row] = np.nan
    with pytest.raises(ValueError, match=f"row {row} holds NaN"):
        km.mle(logit, np.zeros(3), (X, y))


@pytest.mark.slow
def test_a_stray_label_is_named_by_its_row_in_the_whole_sample(float32):
    labels = np.arange(3000) % 3
    labels[2500] = 3
    with pytest.raises(ValueError, match="row 2500 lies outside"):
        km.mle(lambda weights, x: jnp.log(weights[x]), km.Simplex([0.2, 0.3, 0.5]), labels)


def test_another_number_of_points_compiles_nothing(float32, compilations):
    km.mle(logit, np.zeros(3), sample(50))
    with compilations() as found:
        results = {n: km.mle(logit, np.zeros(3), sample(n)) for n in (51, 700, 1024, 1025, 5000)}
    assert not found
    for n, result in results.items():
        truth = sm.Logit(*sample(n)[::-1]).fit(disp=False)
        assert result.loss == pytest.approx(-truth.llf, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(40_000, 4), (3000, 70), (3000, 200)])
def test_long_and_wide_samples(n, p, float32):
    X, y = sample(n, p)
    result, truth = km.mle(logit, np.zeros(p), (X, y)), sm.Logit(y, X).fit(disp=False)
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params, truth.params, atol=1e-6)


@pytest.mark.slow
def test_more_parameters_than_a_hessian_can_hold(float32):
    X = np.random.default_rng(0).normal(size=(50, 1500)) * np.logspace(-1, 1, 1500)
    result = km.mle(lambda mean, x: norm.logpdf(x, mean).sum(), np.zeros(1500), X)
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params, X.mean(axis=0), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("series", [1, 7])
def test_a_long_series_is_one_point(series, float32):
    y = np.random.default_rng(0).normal(size=(series, 5000)).cumsum(axis=1)

    def log_density(theta, y):
        step = lambda before, now: (now, norm.logpdf(now, theta[0] * before, theta[1]))
        return jax.lax.scan(step, y[0], y[1:])[1].sum()

    result = km.mle(log_density, (0.5, km.Positive(3.0)), y)
    assert result.converged, result.reason
    assert result.params[0] == pytest.approx(np.sum(y[:, 1:] * y[:, :-1]) / np.sum(y[:, :-1] ** 2))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_simulated_likelihood_keeps_its_float32_draws(seed, float32):
    draw = lambda: jax.random.normal(jax.random.key(seed), (50,))
    x = np.random.default_rng(seed).normal(3, 2, 300)
    log_density = lambda p, x: norm.logpdf(x + draw().mean(), *p)
    result = km.mle(log_density, (0.0, km.Positive(1.0)), x)
    assert result.converged, result.reason
    expected = x.mean() + draw().mean(), x.std()
    np.testing.assert_allclose(km.unwrap(result.params), expected, atol=1e-3)


@jax.custom_jvp
def root_by_iteration(a):
    is_far = lambda r: jnp.abs(r * r - a) > 1e-14 * a
    return jax.lax.while_loop(is_far, lambda r: (r + a / r) / 2, a)


root_by_iteration.defjvp(lambda a, da: (r := root_by_iteration(*a), da[0] / (2 * r)))


@jax.custom_jvp
def root_on_the_host(a):
    return jax.pure_callback(np.sqrt, a, a, vmap_method="expand_dims")


@root_on_the_host.defjvp
def slope_on_the_host(a, da):
    slope = jax.pure_callback(lambda a: 0.5 / np.sqrt(a), *a, *a, vmap_method="expand_dims")
    return root_on_the_host(*a), slope * da[0]


@jax.custom_jvp
def root_without_a_second_derivative(a):
    return jnp.sqrt(a)


root_without_a_second_derivative.defjvp(
    lambda a, da: (jnp.sqrt(*a), da[0] * jax.lax.stop_gradient(0.5 / jnp.sqrt(*a)))
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "root", [root_by_iteration, root_on_the_host, root_without_a_second_derivative]
)
def test_loops_callbacks_and_rules_of_its_own(root):
    x = np.random.default_rng(0).normal(3, 2, 40)
    result = km.mle(lambda p, x: norm.logpdf(x, p[0], root(p[1])), (0.0, km.Positive(1.0)), x)
    assert result.converged, result.reason
    np.testing.assert_allclose(km.unwrap(result.params), [x.mean(), x.var()], rtol=1e-6)
