"""Standard errors, influence and tests with nuisance parameters, against statsmodels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.special import expit

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = pytest.mark.slow
BINARY = km.Finite([0, 1])


def logit(beta, point):
    return jax.nn.log_sigmoid((2 * point[1] - 1) * (point[0] @ beta))


def probit(beta, point):
    return stats.norm.logcdf((2 * point[1] - 1) * (point[0] @ beta))


def poisson(beta, point):
    return stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta))


def negative_binomial(beta, point):
    return stats.nbinom.logpmf(point[1], 2, 2 / (2 + jnp.exp(point[0] @ beta)))


@functools.cache
def frame(name):
    data = getattr(sm.datasets, name).load_pandas()
    return sm.add_constant(data.exog), data.endog


@pytest.mark.parametrize(
    ("name", "log_density", "response", "family"),
    [
        ("spector", logit, BINARY, sm.families.Binomial()),
        pytest.param(
            "spector", probit, BINARY, sm.families.Binomial(sm.families.links.Probit()), marks=slow
        ),
        pytest.param("cpunish", poisson, km.Counts(), sm.families.Poisson(), marks=slow),
        pytest.param("randhie", poisson, km.Counts(), sm.families.Poisson(), marks=slow),
        pytest.param(
            "cpunish",
            negative_binomial,
            km.Counts(),
            sm.families.NegativeBinomial(alpha=0.5),
            marks=slow,
        ),
    ],
)
def test_generalised_linear_models(name, log_density, response, family):
    X, y = frame(name)
    theirs = sm.GLM(y, X, family).fit(tol=1e-13)
    beta = km.mle(log_density, np.zeros(X.shape[1]), (X, y)).params
    assert_allclose(beta, theirs.params, rtol=1e-4)
    errors = km.standard_errors(km.Fisher(log_density, beta, km.Conditional(X, response)), (X, y))
    assert errors.dtype == np.float32
    assert_allclose(errors, theirs.bse, rtol=1e-4)


@slow
def test_the_sandwich():
    X, y = frame("cpunish")
    theirs = sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13, cov_type="HC0")
    k = km.Fisher(poisson, theirs.params.to_numpy(), km.Conditional(X, km.Counts()))
    assert km.standard_errors(k, (X, y))[1] == pytest.approx(5.2240507e-5, 1e-6)
    robust = km.standard_errors(k, (X, y), robust=True)
    assert robust[1] == pytest.approx(3.2449475e-5, 1e-6)
    assert_allclose(robust, theirs.bse, rtol=1e-5)


def expected_errors(loglikeobs, params, outcomes):
    """From the mean of the outer product of statsmodels' own scores over these outcomes."""
    total = 0
    for y in outcomes:
        scores = sm.tools.numdiff.approx_fprime(
            params, functools.partial(loglikeobs, y), centered=True
        )
        total += scores.T * np.exp(loglikeobs(y, params)) @ scores
    return np.sqrt(np.diag(np.linalg.inv(total)))


@slow
def test_a_zero_inflated_poisson_model():
    X, y = (part[:400] for part in frame("randhie"))
    X = X[["const", "lncoins", "disea"]]
    theirs = sm.ZeroInflatedPoisson(y, X).fit(method="newton", disp=0)

    def log_density(theta, point):
        at_zero = jnp.where(point[1] == 0, theta["gate"], -jnp.inf)
        return jnp.logaddexp(at_zero, poisson(theta["slopes"], point)) - jax.nn.softplus(
            theta["gate"]
        )

    theta = km.mle(log_density, {"gate": 0, "slopes": np.zeros(3)}, (X, y)).params
    errors = km.standard_errors(
        km.Fisher(log_density, theta, km.Conditional(X, km.Counts())), (X, y)
    )
    logs = lambda y, params: sm.ZeroInflatedPoisson(np.full(400, y), X).loglikeobs(params)
    assert_allclose(np.hstack(jax.tree.leaves(theta)), theirs.params, rtol=1e-4)
    expected = expected_errors(logs, theirs.params.to_numpy(), range(50))
    assert_allclose(np.hstack(jax.tree.leaves(errors)), expected, rtol=1e-4)


@slow
def test_an_ordinal_model():
    from statsmodels.miscmodels.ordinal_model import OrderedModel

    data = sm.datasets.anes96.load_pandas().data
    X, y = data[["age", "educ", "income"]], data["PID"].astype(int)
    model = OrderedModel(y, X, distr="logit")
    theirs = model.fit(model.fit(method="bfgs", disp=0).params, method="newton", disp=0)

    def log_density(theta, point):
        cuts = jnp.cumsum(jnp.append(theta[3], jnp.exp(theta[4:])))
        below = jnp.concatenate(
            [jnp.zeros(1), jax.nn.sigmoid(cuts - point[0] @ theta[:3]), jnp.ones(1)]
        )
        return jnp.log(jnp.diff(below))[point[1]]

    theta = km.mle(log_density, np.zeros(9), (X, y)).params
    errors = km.standard_errors(
        km.Fisher(log_density, theta, km.Conditional(X, km.Finite(range(7)))), (X, y)
    )
    logs = lambda y, params: np.log(model.predict(params)[:, y])
    assert_allclose(theta, theirs.params, rtol=1e-4, atol=1e-6)
    assert_allclose(errors, expected_errors(logs, theirs.params.to_numpy(), range(7)), rtol=1e-4)


def by_parts(theta, point):
    return logit(jnp.hstack([theta["a"], theta["b"]]), point)


@pytest.mark.slow
def test_theta_shaped_results():
    X, y = (part.to_numpy() for part in frame("spector"))
    restricted = sm.GLM(y, X[:, :2], sm.families.Binomial()).fit(tol=1e-13)
    theta = {"a": restricted.params, "b": np.zeros(2)}
    k = km.freeze(km.Fisher(by_parts, theta, km.Conditional(X, BINARY)))
    for tested in ["b"], {"a": False, "b": [True, True]}:
        assert_allclose(km.score_test(k, (X, y), tested=tested)[:2], [6.459621219, 2], rtol=1e-6)

    p = expit(X[:, :2] @ theta["a"])
    expected = (y - p)[:, None] * X @ np.linalg.inv(X.T * p * (1 - p) @ X)
    found = km.influence(k, (X, y))
    assert_allclose(np.hstack([found["a"], found["b"]]), expected, rtol=1e-5)

    # Away from the restricted estimate, the nuisance score is not 0 and must be projected out.
    total, V = X.T @ (y - p), np.linalg.inv(X.T * p * (1 - p) @ X)
    one = km.score_test(k, (X, y), tested={"a": False, "b": np.array([False, True])})
    assert_allclose(one[:2], [(V @ total)[3] ** 2 / V[3, 3], 1], rtol=1e-5)
    for tested, message in (
        (["c"], "keys of theta"),
        ({"a": False, "b": False}, "no entry"),
        ({"a": True}, "does not fit"),
    ):
        with pytest.raises(ValueError, match=message):
            km.score_test(k, (X, y), tested=tested)


@slow
def test_what_is_not_identified():
    X, y = (part.to_numpy() for part in frame("spector"))
    trap = np.c_[X, 1 - X[:, 3]]
    theirs = sm.GLM(y, X, sm.families.Binomial()).fit(tol=1e-13)
    k = km.Fisher(logit, np.r_[theirs.params, 0], km.Conditional(trap, BINARY))
    errors = km.standard_errors(k, (trap, y))
    assert_allclose(errors, [np.inf, *theirs.bse[1:3], np.inf, np.inf], rtol=1e-5)
    assert km.score_test(k, (trap, y), tested=[2, 3, 4]).df == 2
    with pytest.raises(ValueError, match="redundant beside"):
        km.score_test(k, (trap, y), tested=[4])


@slow
@pytest.mark.parametrize("options", [{"damping": 0.1}, {"damping": 0.1, "structure": "diagonal"}])
def test_the_influence_in_a_large_model(options):
    X = np.random.default_rng(0).normal(size=(7, 1030))
    k = km.Fisher(jnp.dot, np.zeros(1030), km.Empirical(X), **options)
    matrix = X.T @ X / 7 if len(options) == 1 else np.diag(np.mean(X**2, axis=0))
    expected = np.linalg.solve(matrix + 0.1 * np.eye(1030), X[:3].T + 1).T / 3
    assert_allclose(km.influence(k, X[:3] + 1), expected, atol=1e-4)
    with pytest.raises(ValueError, match="full information"):
        km.standard_errors(k, X)


def rejections(pvalue, number=300):
    rng = np.random.default_rng(0)
    return np.mean([pvalue(rng, jax.random.key(seed)) < 0.05 for seed in range(number)])


def draw_label(key, beta, x):
    return jax.random.bernoulli(key, jax.nn.sigmoid(x @ beta)).astype(int)


@slow
@pytest.mark.parametrize("sampled", [False, True])
def test_the_level_on_a_subgroup_with_nuisance_parameters(sampled):
    X = np.c_[np.ones(400), np.random.default_rng(1).normal(size=(400, 2))]
    subgroup = X[np.argsort(np.abs(X[:, 2]))[-150:]]

    def pvalue(rng, key):
        y = rng.uniform(size=150) < expit(subgroup @ [0.5, -1, 0])
        beta = np.r_[sm.Logit(y, subgroup[:, :2]).fit(disp=0).params, 0]
        source = km.Conditional(X, km.Sampled(draw_label, key, 20) if sampled else BINARY)
        return km.score_test(km.Fisher(logit, beta, source), (subgroup, y), tested=[2]).pvalue

    assert 0.02 < rejections(pvalue) < 0.085


def energy(theta, y):
    return theta[0] * y - theta[1] * y * y / 2


def draw_normal(key, theta, x=None):
    return theta[0] / theta[1] + jax.random.normal(key) * theta[1] ** -0.5


def conditional_energy(theta, point):
    return energy(theta, point[1])


@slow
@pytest.mark.parametrize("conditional", [False, True])
def test_the_level_where_draws_stand_in_for_the_normaliser(conditional):
    def pvalue(rng, key):
        y = rng.normal(size=200 if conditional else 20_000)
        if not conditional:
            return km.score_test(
                km.Fisher(energy, [0, 1], km.Sampled(draw_normal, key), normalized=False), y
            ).pvalue
        source = km.Conditional(np.ones(200), km.Sampled(draw_normal, key, 100))
        k = km.Fisher(conditional_energy, [0, 1], source, normalized=False)
        return km.score_test(k, (np.ones(200), y)).pvalue

    assert 0.02 < rejections(pvalue) < 0.085
