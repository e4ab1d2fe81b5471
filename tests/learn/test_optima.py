"""`fit` and `mle` on unscaled real data, from plain starts, under default settings."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.nn import log_sigmoid
from jax.scipy.special import gammaln, log_ndtr
from jax.scipy.stats import gamma, norm, t
from scipy import optimize, stats
from sklearn import datasets
from statsmodels.miscmodels.ordinal_model import OrderedModel

import kmjax as km

pytestmark = [
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("ignore:::statsmodels"),
]
NEWTON = {"method": "newton", "maxiter": 200, "disp": False}


def design(name):
    """A statsmodels data set as a constant and all columns, and its response."""
    data = getattr(sm.datasets, name).load_pandas()
    return sm.add_constant(np.asarray(data.exog, float)), np.asarray(data.endog, float)


def logit(b, point):
    x, y = point
    return log_sigmoid((2 * y - 1) * (x @ b))


def probit(b, point):
    x, y = point
    return log_ndtr((2 * y - 1) * (x @ b))


def poisson(b, point):
    x, y = point
    return y * (x @ b) - jnp.exp(x @ b) - gammaln(y + 1)


def negative_binomial(theta, point):
    (b, alpha), (x, y) = theta, point
    r, eta = 1 / alpha, x @ b + jnp.log(alpha)
    choices = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
    return choices + y * log_sigmoid(eta) + r * log_sigmoid(-eta)


def zero_inflated(theta, point):
    counted = log_sigmoid(-theta[0]) + poisson(theta[1], point)
    return jnp.where(point[1] == 0, jnp.logaddexp(log_sigmoid(theta[0]), counted), counted)


def ordinal(theta, point):
    (b, cuts), (x, y) = theta, point
    edges = jnp.hstack([-1e3, jnp.cumsum(jnp.hstack([cuts[0], jnp.exp(cuts[1:])])), 1e3]) - x @ b
    return jnp.log(jax.nn.sigmoid(edges[y + 1]) - jax.nn.sigmoid(edges[y]))


def multinomial(B, point):
    return jax.nn.log_softmax(jnp.hstack([0, point[0] @ B]))[point[1]]


def linear(theta, point):
    return norm.logpdf(point[1], point[0] @ theta[0], theta[1])


def gamma_regression(theta, point):
    return gamma.logpdf(point[1], theta[1], scale=jnp.exp(point[0] @ theta[0]) / theta[1])


def by_newton(log_density, model, X, y):
    truth = model(y, X).fit(**NEWTON)
    return log_density, np.zeros(X.shape[1]), (X, y), -truth.llf, truth.params


def affairs():
    X, y = design("fair")
    return X, 1.0 * (y > 0)


def tumours():
    X, y = datasets.load_breast_cancer(return_X_y=True)
    return sm.add_constant(X[:, :10]), 1.0 * y


def visits(model):
    X, y = (part[::10] for part in design("randhie"))
    rough = model(y, X).fit(method="bfgs", maxiter=1000, disp=False)
    truth = model(y, X).fit(rough.params, **NEWTON)
    if model is sm.NegativeBinomial:
        return negative_binomial, (np.zeros(10), km.Positive(1.0)), (X, y), -truth.llf, truth.params
    return zero_inflated, (0.0, np.zeros(10)), (X, y), -truth.llf, truth.params


def party(ordered):
    X, y = design("anes96")
    y = y.astype(int)
    if not ordered:
        truth = sm.MNLogit(y, X).fit(**NEWTON)
        return multinomial, np.zeros((6, 6)), (X, y), -truth.llf, truth.params
    truth = OrderedModel(y, X[:, 1:], distr="logit").fit(**NEWTON)
    return ordinal, (np.zeros(5), np.zeros(6)), (X[:, 1:], y), -truth.llf, truth.params


def normal_errors(name):
    X, y = design(name)
    truth = sm.OLS(y, X).fit(method="qr")
    estimate = np.r_[truth.params, np.sqrt(truth.ssr / len(y))]
    return linear, (np.zeros(X.shape[1]), km.Positive(1.0)), (X, y), -truth.llf, estimate


def votes():
    X, y = design("scotland")
    truth = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-14)
    shape = stats.gamma.fit(y / truth.mu, floc=0)[0]
    loss = -stats.gamma.logpdf(y, shape, scale=truth.mu / shape).sum()
    start = np.zeros(X.shape[1]), km.Positive(1.0)
    return gamma_regression, start, (X, y), loss, np.r_[truth.params, shape]


def incomes():
    x = sm.datasets.engel.load_pandas().data.income.to_numpy()
    simplex = functools.partial(optimize.fmin, xtol=1e-9, ftol=1e-12, maxiter=9999, maxfun=9999)
    truth = stats.t.fit(x, 3, loc=900, scale=300, optimizer=simplex)
    start = km.Positive(1.0), 0.0, km.Positive(1.0)
    return (lambda p, x: t.logpdf(x, *p)), start, x, -stats.t.logpdf(x, *truth).sum(), truth


LIKELIHOODS = {
    "poisson, cpunish": lambda: by_newton(poisson, sm.Poisson, *design("cpunish")),
    "poisson, randhie": lambda: by_newton(poisson, sm.Poisson, *design("randhie")),
    "logit, spector": lambda: by_newton(logit, sm.Logit, *design("spector")),
    "logit, fair": lambda: by_newton(logit, sm.Logit, *affairs()),
    "logit, breast cancer": lambda: by_newton(logit, sm.Logit, *tumours()),
    "probit, fair": lambda: by_newton(probit, sm.Probit, *affairs()),
    "negative binomial, randhie": lambda: visits(sm.NegativeBinomial),
    "zero-inflated, randhie": lambda: visits(sm.ZeroInflatedPoisson),
    "ordinal, anes96": lambda: party(ordered=True),
    "multinomial, anes96": lambda: party(ordered=False),
    "normal, longley": lambda: normal_errors("longley"),
    "normal, engel": lambda: normal_errors("engel"),
    "gamma, scotland": votes,
    "student, engel": incomes,
}


def cases(names, quick):
    return [pytest.param(n, marks=[] if n == quick else pytest.mark.slow) for n in names]


def flat(params):
    return np.concatenate(jax.tree.leaves(params), axis=None)


@pytest.mark.parametrize("name", cases(LIKELIHOODS, "poisson, cpunish"))
def test_likelihoods(name):
    log_density, start, X, least, estimate = LIKELIHOODS[name]()
    result = km.mle(log_density, start, X)
    assert result.converged, result.reason
    assert result.loss == pytest.approx(least, rel=1e-9)
    np.testing.assert_allclose(flat(result.params), np.ravel(estimate), rtol=1e-4)


def ordinary(X, y):
    return (lambda b, xp: X @ b - y), np.zeros(X.shape[1]), sm.OLS(y, X).fit(method="qr").params


def trend(degree):
    data = sm.datasets.nile.load_pandas().data
    return ordinary(np.vander(data.year, degree + 1), data.volume.to_numpy())


def curve(residuals, start, near):
    tight = dict.fromkeys(["xtol", "ftol", "gtol"], 1e-15)
    truth = optimize.least_squares(residuals, near, "3-point", x_scale="jac", args=[np], **tight)
    return residuals, np.array(start), truth.x


def food():
    x, y = sm.datasets.engel.load_pandas().data.to_numpy().T
    return curve(lambda b, xp: b[0] * x / (b[1] + x) - y, [1.0, 1.0], [3e3, 4e3])


def growth():
    y = sm.datasets.macrodata.load_pandas().data.realgdp.to_numpy()
    x = np.arange(len(y)) / 4
    return curve(lambda b, xp: b[0] * xp.exp(b[1] * x) - y, [1.0, 0.0], [3e3, 0.03])


SQUARES = {
    "longley": lambda: ordinary(*design("longley")),
    "stackloss": lambda: ordinary(*design("stackloss")),
    "copper": lambda: ordinary(*design("copper")),
    "diabetes": lambda: ordinary(*datasets.load_diabetes(return_X_y=True, scaled=False)),
    "cubic in the year, nile": lambda: trend(3),
    "saturation, engel": food,
    "exponential, macrodata": growth,
}


@pytest.mark.parametrize("name", cases(SQUARES, "longley"))
def test_least_squares(name):
    residuals, start, estimate = SQUARES[name]()
    result = km.fit(lambda b: jnp.sum(residuals(b, jnp) ** 2), start)
    assert result.converged, result.reason
    assert result.loss == pytest.approx(np.sum(residuals(estimate, np) ** 2), rel=1e-9)
    np.testing.assert_allclose(result.params, estimate, rtol=1e-4)


@pytest.mark.slow
def test_an_autoregression():
    y = sm.datasets.nile.load_pandas().data.volume.to_numpy()

    def loss(p):
        mean, rho, sd = p
        first = norm.logpdf(y[0], mean, sd / jnp.sqrt(1 - rho**2))
        return -first - norm.logpdf(y[1:], mean + rho * (y[:-1] - mean), sd).sum()

    result = km.fit(loss, (0.0, km.Bounded(0.0, -1, 1), km.Positive(1.0)))
    assert result.converged
    assert result.loss == pytest.approx(-sm.tsa.ARIMA(y, order=(1, 0, 0)).fit().llf, abs=1e-3)
    assert result.params[0] == pytest.approx(919.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["engel", "stackloss"])
def test_least_absolute_deviations_end_on_a_kink(name):
    X, y = design(name)
    dual = optimize.linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=(-1, 1))
    result = km.fit(lambda b: jnp.abs(X @ b - y).sum(), np.zeros(X.shape[1]))
    assert result.converged, result.reason
    assert result.loss == pytest.approx(-dual.fun, rel=1e-7)


def test_a_frame_and_new_data_without_compiling_again(compilations):
    data = sm.datasets.cpunish.load_pandas()
    frame = sm.add_constant(data.exog)
    result = km.mle(poisson, np.zeros(7), (frame, data.endog))
    assert result.loss == pytest.approx(32.1255986, abs=1e-7)
    assert result.params[1] == pytest.approx(2.5666576e-4, rel=1e-6)
    with compilations() as found:
        assert km.mle(poisson, np.zeros(7), (frame, data.endog + 1)).converged
    assert not found

    far = km.mle(poisson, 2e-3 * np.eye(7)[1], (frame, data.endog))
    assert (far.converged, far.loss) == (True, pytest.approx(result.loss))

    for row, value, message in [
        (5, -1, "row 5: that point lies outside"),
        (3, np.nan, "row 3 .*NaN"),
    ]:
        y = np.where(np.arange(17) == row, value, data.endog)
        with pytest.raises(ValueError, match=message):
            km.mle(poisson, np.zeros(7), (frame, y))
    with pytest.raises(ValueError, match="no points"):
        km.mle(poisson, np.zeros(7), (np.zeros((0, 7)), np.zeros(0)))


@pytest.mark.slow
def test_sequences_and_marks():
    rng = np.random.default_rng(0)
    sequences = [np.exp(rng.normal(12, 3, size=n)) for n in (3, 9, 5)]

    def log_density(theta, x):
        each = norm.logpdf(jnp.log(x.values), theta["mean"], theta["sd"])
        return jnp.where(x.mask, each, 0).sum()

    start = {"mean": km.Fixed(11.1), "sd": km.Positive(1.0)}
    result = km.mle(log_density, start, km.pad(sequences))
    assert result.converged
    assert result.params["mean"].value is start["mean"].value
    expected = np.sqrt(np.mean((np.log(np.hstack(sequences)) - 11.1) ** 2))
    assert result.params["sd"].value == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", cases(["all", "one dummy", "the reference", "two pairs"], "all"))
def test_separated_classes_are_named(kind):
    rng = np.random.default_rng(1)
    group, age = np.arange(120) % 6, rng.uniform(20, 80, 120)
    X = np.c_[np.ones(120), age, pd.get_dummies(group, drop_first=True)]
    y = rng.random(120) < 0.5
    if kind == "two pairs":
        X[:, [2, 4]] += X[:, [3, 5]]
    y = {
        "all": age > 50,
        "one dummy": y | (group == 2),
        "the reference": y & (group != 0),
        "two pairs": (y | (group == 1)) & (group != 3),
    }[kind]
    result = km.mle(logit, np.zeros(7), (X, 1.0 * y))
    assert not result.converged
    assert "infinity" in result.reason
    assert kind != "one dummy" or " of theta[3] grows" in result.reason
