"""Rao's score test against SciPy and statsmodels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km


def softmax(logits, x):
    return jax.nn.log_softmax(logits)[x]


def test_pearsons_statistic():
    observed, ratio = np.array([315, 108, 101, 32]), np.array([9, 3, 3, 1])
    k = km.Fisher(softmax, np.log(ratio), km.Finite(range(4)))
    result = km.score_test(km.freeze(k), np.repeat(np.arange(4), observed))
    expected = scipy.stats.chisquare(observed, observed.sum() * ratio / 16)
    assert_allclose(result, (expected.statistic, 3, expected.pvalue), rtol=1e-10)


def binary(probit, beta, point):
    margin = (2 * point[1] - 1) * (point[0] @ beta)
    return jnp.where(probit, stats.norm.logcdf(margin), jax.nn.log_sigmoid(margin))


def poisson(beta, point):
    return stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta))


def nested(dataset, family, kept, added):
    """The data, theta fitted with the added covariates held at zero, and statsmodels' test."""
    data = dataset.load_pandas()
    X, y = sm.add_constant(data.exog[kept + added]).to_numpy(), data.endog.to_numpy()
    fit = sm.GLM(y, X[:, : -len(added)], family).fit(tol=1e-14)
    expected = fit.score_test(exog_extra=X[:, -len(added) :], observed=False)
    return X, y, np.r_[fit.params, np.zeros(len(added))], np.hstack(expected[:2])


@pytest.mark.slow
@pytest.mark.parametrize(("link", "statistic"), [("Logit", 6.459621219), ("Probit", 6.878789771)])
def test_added_covariates_in_a_binary_regression(link, statistic):
    family = sm.families.Binomial(getattr(sm.families.links, link)())
    X, y, theta, expected = nested(sm.datasets.spector, family, ["GPA"], ["TUCE", "PSI"])
    log_density = functools.partial(binary, np.bool(link == "Probit"))
    result = km.score_test(
        km.Fisher(log_density, theta, km.Conditional(X, km.Finite([0, 1]))), (X, y), 2
    )
    assert_allclose((result.statistic, result.pvalue), expected, rtol=1e-7)
    assert_allclose(result.statistic, statistic, rtol=1e-7)
    if link == "Probit":
        empirical = km.score_test(km.Fisher(log_density, theta, km.Empirical((X, y))), (X, y), 2)
        assert_allclose(empirical.statistic, 9.311894, rtol=1e-6)


@pytest.mark.slow
def test_poisson_regression_on_unscaled_covariates(precision):
    X, y, theta, expected = nested(
        sm.datasets.cpunish, sm.families.Poisson(), ["INCOME"], ["SOUTH"]
    )
    result = km.score_test(km.Fisher(poisson, theta, km.Conditional(X, km.Counts())), (X, y), df=1)
    assert_allclose([result.statistic, expected[0]], 43.0410408008, rtol=precision(1e-4, 1e-9))


@pytest.mark.parametrize(
    ("options", "X", "df", "message"),
    [
        ({"damping": 0.1}, [0.0], None, "full information"),
        ({}, [], None, "at least one"),
        ({}, [0.0], 0, "positive"),
        ({}, [0.0], 2, "rank 1"),
    ],
)
def test_a_statistic_that_is_not_chi_squared_is_refused(options, X, df, message):
    k = km.Fisher(lambda mu, x: stats.norm.logpdf(x, mu), 0.0, km.Known(1.0), **options)
    with pytest.raises(ValueError, match=message):
        km.score_test(k, X, df)
