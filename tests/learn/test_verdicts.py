"""How `fit` and `mle` end where there is no plain minimum, and what they leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import bernoulli, multivariate_normal, nbinom, norm, poisson, t
from scipy import optimize, stats

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")


def negative_binomial(theta, y):
    return nbinom.logpmf(y, theta["r"], theta["r"] / (theta["r"] + theta["mu"]))


def best_dispersion(y):
    """The least loss of the negative binomial and its r, which is infinite for a Poisson."""
    if y.var() <= y.mean():
        return -stats.poisson.logpmf(y, y.mean()).sum(), np.inf
    loss = lambda u: -stats.nbinom.logpmf(y, np.exp(u), 1 / (1 + y.mean() / np.exp(u))).sum()
    found = optimize.minimize_scalar(loss, bounds=(0, 12), options={"xatol": 1e-8})
    return found.fun, np.exp(found.x)


@pytest.mark.slow
@pytest.mark.parametrize("mark", [km.Positive, float])
@pytest.mark.parametrize("method", ["mle", "fit"])
def test_a_dispersion_runs_away_only_where_the_data_have_none(mark, method):
    for seed in range(20) if method == "mle" else (0, 14):
        y, start = np.random.default_rng(seed).poisson(4, 100), {"r": mark(1.0), "mu": mark(1.0)}
        if method == "mle":
            result = km.mle(negative_binomial, start, y)
        else:
            result = km.fit(lambda p, y: -negative_binomial(p, y).sum(), start, data=y)
        least, r = best_dispersion(y)
        found = km.unwrap(result.params)
        assert result.loss == pytest.approx(least, abs=1e-3), seed
        assert found["mu"] == pytest.approx(y.mean(), rel=1e-4)
        assert np.all(np.diff(result.history) <= 0)
        if np.isinf(r):
            assert (result.converged, result.verdict) == (False, km.Verdict.RUNAWAY), seed
            assert "['r'] grows unbounded" in result.reason
            assert "'mu'" not in result.reason
        else:
            assert result.converged, (seed, result.reason)
            assert found["r"] == pytest.approx(r, rel=1e-2)


@pytest.mark.slow
def test_degrees_of_freedom_run_away_and_leave_the_normal_estimates():
    x = np.random.default_rng(0).uniform(3, 9, 200)
    result = km.mle(lambda p, x: t.logpdf(x, *p), (km.Positive(3.0), 0.0, km.Positive(1.0)), x)
    assert result.verdict is km.Verdict.RUNAWAY
    assert "of theta[0] grows" in result.reason
    np.testing.assert_allclose(km.unwrap(result.params)[1:], [x.mean(), x.std()], rtol=1e-4)


@pytest.mark.slow
def test_a_likelihood_of_one_on_a_bound_is_a_maximum():
    coin = km.mle(lambda p, x: bernoulli.logpmf(x, p), km.Bounded(0.5, 0, 1), [1, 1, 1])
    assert (coin.converged, coin.params.value) == (True, pytest.approx(1))
    count = km.mle(lambda rate, x: poisson.logpmf(x, rate), km.Positive(1.0), [0, 0, 0])
    assert (count.converged, count.params.value) == (True, pytest.approx(0))


@pytest.mark.slow
@pytest.mark.parametrize("units", [1, 1e6])
def test_a_covariance_that_collapses_is_no_maximum(units):
    X = np.random.default_rng(0).normal(size=(30, 1)) * [units, 2 * units]
    density = lambda C, x: multivariate_normal.logpdf(x, jnp.zeros(2), C)
    result = km.mle(density, km.PositiveDefinite(np.eye(2)), X)
    assert not result.converged
    km.PositiveDefinite(result.params.value.astype(np.float32))


@pytest.mark.slow
def test_a_singular_covariance_may_be_the_minimum():
    target = np.array([[1.0, 2], [2, 1]])
    result = km.fit(lambda C: jnp.sum((C - target) ** 2), km.PositiveDefinite(np.eye(2)))
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params.value, 1.5, rtol=1e-5)
    assert np.isfinite(jnp.linalg.cholesky(result.params.value)).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", [jnp.negative, lambda x: -(x**2)], ids=["straight", "concave"])
def test_a_loss_that_falls_for_ever_is_unbounded(loss):
    assert km.fit(loss, 0.0).verdict is km.Verdict.UNBOUNDED


@pytest.mark.slow
def test_a_start_whose_loss_is_huge_is_no_runaway():
    x = np.linspace(1, 10, 20)
    y = 2 * np.exp(0.3 * x)
    result = km.fit(lambda b: jnp.sum((b[0] * jnp.exp(b[1] * x) - y) ** 2), np.array([1.0, 3.0]))
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params, [2, 0.3])


def test_a_jump_is_never_climbed():
    result = km.fit(lambda x: (x - 2) ** 2 + 5.0 * (x > 1), 0.0)
    assert result.loss == pytest.approx(1)
    assert np.all(np.diff(result.history) <= 0)
    assert (result.converged, result.verdict) == (False, km.Verdict.STALLED)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "fit"])
def test_unused_entries_keep_their_start(method):
    X = np.random.default_rng(0).normal(size=(200, 3)) @ [[2, 1, 0], [0, 1, 1], [0, 0, 0.5]]
    density = lambda L, x: multivariate_normal.logpdf(x, jnp.zeros(3), jnp.tril(L) @ jnp.tril(L).T)
    start = np.eye(3) + np.triu(np.arange(9.0).reshape(3, 3) - 1, 1)
    if method == "mle":
        result = km.mle(density, start, X)
    else:
        result = km.fit(lambda L: -density(L, X).sum(), start)
    assert result.converged
    assert "flat in" in result.reason
    np.testing.assert_array_equal(np.triu(result.params, 1), np.triu(start, 1))
    L = np.tril(result.params)
    np.testing.assert_allclose(L @ L.T, X.T @ X / len(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mle", "fit"])
def test_a_redundant_direction_is_left_alone(method):
    x = np.repeat([0, 1, 2], [10, 30, 60])
    density = lambda logits, x: jax.nn.log_softmax(logits)[x]
    if method == "mle":
        result = km.mle(density, np.zeros(3), x)
    else:
        result = km.fit(lambda logits: -density(logits, x).sum(), np.zeros(3))
    assert result.converged, result.reason
    np.testing.assert_allclose(jax.nn.softmax(result.params), [0.1, 0.3, 0.6], rtol=1e-6)
    assert np.abs(result.params).max() < 2


def test_a_start_that_underflows_is_blamed():
    density = lambda mean, x: jnp.log((norm.pdf(x, mean) + norm.pdf(x, -mean)) / 2)
    with pytest.raises(
        ValueError, match=r"row 0.*underflows, as 3 of the 3 rows fail. Try a start"
    ):
        km.mle(density, 0.0, [100.0, 101, 105])


@pytest.mark.slow
@pytest.mark.parametrize("start", [-30.0, 30.0, 300.0])
def test_a_start_far_out_on_an_exponential(start):
    result = km.mle(lambda eta, y: y * eta - jnp.exp(eta), start, [1, 2, 6])
    assert result.converged, result.reason
    assert result.params == pytest.approx(np.log(3))
    assert len(result.history) < 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: jnp.sum(x**2),
        lambda x: jnp.sum(x**4),
        lambda x: jnp.abs(x).sum(),
        lambda x: jnp.abs(x - 0.3).max(),
        lambda x: jnp.sum(jnp.maximum(x + 1, 0) ** 2),
        lambda x: jnp.maximum(x + 1, 0).sum(),
        lambda x: (x[0] * x[1] - 3) ** 2,
    ],
    ids=["square", "quartic", "absolute", "largest", "squared hinge", "hinge", "product"],
)
def test_a_loss_that_reaches_zero_has_converged(loss):
    result = km.fit(loss, np.array([1.0, 2.0, -0.7]))
    assert result.converged, result.reason
    assert result.loss < 1e-9
    assert np.abs(result.params).max() < 100


@pytest.mark.slow
def test_the_lasso_ends_on_its_kinks():
    from sklearn.datasets import load_diabetes
    from sklearn.linear_model import Lasso

    X, y = load_diabetes(return_X_y=True)
    y = y - y.mean()
    truth = Lasso(0.3, fit_intercept=False, tol=1e-13, max_iter=10**5).fit(X, y).coef_
    loss = lambda b: jnp.mean((X @ b - y) ** 2) / 2 + 0.3 * jnp.abs(b).sum()
    result = km.fit(loss, np.zeros(10))
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params, truth, atol=0.02)


@pytest.mark.slow
def test_a_laplace_regression_ends_on_its_kinks():
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(300), rng.normal(size=(300, 4)) * [1, 10, 100, 0.1]]
    y = X @ rng.normal(size=5) + rng.laplace(size=300)
    least = -optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(5), bounds=(-1, 1)).fun
    density = lambda p, row: -jnp.abs(row[1] - row[0] @ p[0]) / p[1] - jnp.log(p[1])
    result = km.mle(density, (np.zeros(5), km.Positive(1.0)), (X, y))
    assert result.converged, result.reason
    assert result.loss == pytest.approx(300 + 300 * np.log(least / 300), rel=1e-8)
