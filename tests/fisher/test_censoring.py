"""Unions and products of supports, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = pytest.mark.slow
HALF_LINE = km.Continuous(0) + km.Finite([0])


def tobit(theta, y):
    mean, sd = theta
    return jnp.where(y > 0, stats.norm.logpdf(y, mean, sd), stats.norm.logcdf(-mean / sd))


def tobit_information(mean, sd):
    """Amemiya's formula, for censoring from below at 0."""
    z = mean / sd
    f, F = scipy.stats.norm.pdf(z), scipy.stats.norm.cdf(z)
    odds = f * f / (1 - F)
    cross = z * z * f + f - z * odds
    return (
        np.array([[F - z * f + odds, cross], [cross, 2 * F - z**3 * f - z * f + z * z * odds]])
        / sd**2
    )


def test_tobit():
    kernel = lambda *theta: km.Fisher(tobit, list(theta), HALF_LINE)
    expected = [[0.041489246, 0.033106908], [0.033106908, 0.055120646]]
    assert_allclose(km.information(kernel(-2, 4)), expected, rtol=1e-6)
    for theta in (3, 0.5), (-3, 1), (1e4, 2e4):
        assert_allclose(
            km.information(kernel(*theta)), tobit_information(*theta), rtol=1e-5, atol=1e-12
        )
    assert km.diagnose(kernel(-2, 4)).mass == pytest.approx(1)
    support = r"Continuous\(lower=0, upper=inf\) \+ Finite\(values=\[0\]\)"
    with pytest.raises(ValueError, match=rf"row 1 lies outside the support {support}"):
        km.gram(kernel(-2, 4), [0.0, -1.0, 2.0])


@slow
def test_the_derivatives_of_tobit_in_theta(precision):
    entry = lambda theta: km.information(km.Fisher(tobit, theta, HALF_LINE))[0, 1]
    at = np.array([-2.0, 4.0])
    slopes = [
        (tobit_information(*at + h) - tobit_information(*at - h))[0, 1] / 2e-5
        for h in 1e-5 * np.eye(2)
    ]
    assert_allclose(jax.jit(jax.grad(entry))(at), slopes, rtol=precision(1e-5, 1e-7))


def hurdle(shape, y):
    return jnp.where(
        y > 0, jnp.log(0.7) + stats.gamma.logpdf(jnp.where(y > 0, y, 1), shape), jnp.log(0.3)
    )


@slow
@pytest.mark.parametrize(
    ("log_density", "theta", "normalized"),
    [(tobit, [-2, 4], True), (tobit, [-2, 4], False), (hurdle, 2, True)],
)
def test_an_atom_that_was_not_declared_names_the_union(log_density, theta, normalized):
    with pytest.raises(ValueError, match=r"jumps at 0.*union.*Finite\(\[0\]\)"):
        km.gram(km.Fisher(log_density, theta, km.Continuous(0), normalized=normalized), [0.0, 1.0])


def censored_at(limit):
    return lambda rate, t: jnp.where(t < limit, jnp.log(rate), 0) - rate * t


@slow
def test_fixed_censoring_and_a_limit_that_float32_rounds():
    kernel = lambda limit: km.Fisher(
        censored_at(limit), 0.5, km.Continuous(0, limit) + km.Finite([limit])
    )
    assert_allclose(km.information(kernel(2)), [[2.528482235]], rtol=1e-6)
    expected = 0.7**2 / (4 * -np.expm1(-0.35))
    assert_allclose(km.diag(kernel(0.7), np.float32([0.7])), expected, rtol=1e-6)


def competing(rates, point):
    return jnp.log(rates[point["cause"]]) - rates.sum() * point["time"]


@slow
def test_competing_risks_and_random_censoring():
    rates = np.array([0.5, 1.5, 1.0])
    k = km.Fisher(competing, rates, {"time": km.Continuous(0), "cause": km.Finite(range(3))})
    assert_allclose(km.information(k), np.diag(1 / (3 * rates)), atol=1e-6)
    S = np.eye(3)[[0, 2]] / rates - np.array([[1.0], [0.2]])
    assert_allclose(
        km.gram(k, {"time": [1.0, 0.2], "cause": [0, 2]}), S * 3 * rates @ S.T, rtol=1e-5
    )
    with pytest.raises(ValueError, match="must have its parts"):
        km.gram(k, [1.0])


def survival(beta, point):
    x, (time, event) = point
    return event * (x[:2] @ beta) - jnp.exp(x[:2] @ beta) * time


def until_own_limit(x):
    observed = km.Continuous(0, x[2]), km.Finite([1])
    return km.Finite((x[2:], [0])) + observed


@slow
def test_a_censoring_time_for_each_row():
    X = np.c_[np.ones(5), np.linspace(-1, 1, 5), [0.5, 1, 2, 4, np.inf]]
    beta = np.array([-0.3, 0.8])
    information = lambda beta: (
        X[:, :2].T * -jnp.expm1(-jnp.exp(X[:, :2] @ beta) * np.fmin(X[:, 2], 1e3)) @ X[:, :2] / 5
    )
    kernel = lambda beta: km.Fisher(survival, beta, km.Conditional(X, until_own_limit))
    assert_allclose(km.information(kernel(beta)), information(beta), rtol=1e-5)
    slopes = (
        jax.grad(lambda b, f=f: f(b)[0, 1])(beta)
        for f in (information, lambda b: km.information(kernel(b)))
    )
    assert_allclose(*slopes, rtol=1e-4)
    with pytest.raises(ValueError, match=r"row 1 lies outside the support.*upper=1\)"):
        km.diag(kernel(beta), (X[:2], ([0.5, 1.5], [0, 1])))


def zero_inflated(theta, y):
    gate, rate = theta
    return jnp.logaddexp(
        jnp.where(y == 0, jnp.log(gate), -jnp.inf), jnp.log1p(-gate) + stats.poisson.logpmf(y, rate)
    )


@slow
def test_a_point_in_two_parts_of_a_union_counts_once():
    found, expected = (
        km.information(km.Fisher(zero_inflated, [0.3, 2], support))
        for support in (km.Finite([0]) + km.Counts(), km.Finite(range(40)))
    )
    assert_allclose(found, expected, rtol=1e-6)


@slow
def test_a_product_of_counts_and_reals():
    log_density = lambda t, y: (
        stats.poisson.logpmf(y[0], t[0]) + stats.norm.logpdf(y[1], t[1] * y[0])
    )
    kernel = lambda rate: km.Fisher(log_density, [rate, 0.5], (km.Counts(), km.Continuous()))
    assert_allclose(km.information(kernel(3)), np.diag([1 / 3, 12]), atol=1e-5)
    with pytest.raises(ValueError, match="only up to 255"):
        km.information(kernel(300))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.Continuous() + 1, "joins supports"),
        (lambda: km.Finite(range(10**10)), "km.Counts"),
        (
            lambda: km.Fisher(tobit, [0, 1], (km.Continuous(), km.Identity())),
            "information cannot be",
        ),
        (lambda: km.Conditional([1.0], km.Counts), "must be a support"),
        (
            lambda: km.information(km.Fisher(tobit, [0, 1], km.Conditional([1.0], jnp.sin))),
            "must give",
        ),
    ],
)
def test_bad_supports(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
