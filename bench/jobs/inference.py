"""A statistician's jobs: estimates, their errors, and tests."""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax.scipy import stats
from scipy import integrate
from scipy.special import expit

import kmjax as km
from bench.jobs.table import design, job, normal


def _binary(n):
    X, predictor = design(n, 5 if n < 10_000 else 12)
    return X, (np.random.default_rng(2).uniform(size=n) < expit(predictor)).astype(float)


def _logit(beta, point):
    x, y = point
    return jax.nn.log_sigmoid((2 * y - 1) * (x @ beta))


def _fitted_logit(X, y):
    beta = km.mle(_logit, np.zeros(X.shape[1]), (X, y)).params
    return beta, km.Fisher(_logit, beta, km.Conditional(X, km.Finite([0, 1])))


@job("Logit, {:,} rows of 5 or 12: `mle` and errors", "statsmodels", (500, 200_000))
def logit(n):
    X, y = _binary(n)

    def ours():
        beta, k = _fitted_logit(X, y)
        return beta, km.standard_errors(k, (X, y))

    def theirs():
        result = sm.Logit(y, X).fit(disp=0)
        return result.params, result.bse

    return ours, theirs


@job("Logit, {:,} rows: `mle` and clustered errors", "statsmodels", (500, 200_000))
def clustered(n):
    (X, y), groups = _binary(n), np.arange(n) // 10

    def ours():
        beta = km.mle(_logit, np.zeros(X.shape[1]), (X, y)).params
        k = km.Fisher(_logit, beta, km.Observed((X, y)))
        return km.standard_errors(k, (X, y), groups=groups)

    options = {"cov_type": "cluster", "cov_kwds": {"groups": groups, "use_correction": False}}
    return ours, lambda: sm.Logit(y, X).fit(disp=0, **options).bse


@job("Logit, {:,} rows: `influence`, given the estimate", "statsmodels", (500, 200_000))
def influence(n):
    X, y = _binary(n)
    model = sm.Logit(y, X)
    beta = model.fit(disp=0).params
    ours = lambda: km.influence(km.Fisher(_logit, beta, km.Observed((X, y))), (X, y))
    return ours, lambda: model.score_obs(beta) @ np.linalg.inv(-model.hessian(beta))


@job("Logit, {:,} rows: `score_test`, given the estimate", "statsmodels", (500, 200_000))
def score_test(n):
    X, y = _binary(n)
    null = sm.GLM(y, X[:, :-1], sm.families.Binomial()).fit()
    beta, last = np.append(null.params, 0), np.arange(X.shape[1]) == X.shape[1] - 1

    def ours():
        k = km.Fisher(_logit, beta, km.Conditional(X, km.Finite([0, 1])))
        return km.score_test(k, (X, y), tested=last).statistic

    return ours, lambda: null.score_test(exog_extra=X[:, -1:])[0]


@job(
    "Gamma regression, {:,} x 6: `mle`, and errors by integration", "statsmodels", (500, 5000), 5e-2
)
def gamma(n):
    X, predictor = design(n, 6)
    y = np.random.default_rng(2).gamma(3, np.exp(predictor) / 3)

    def log_density(theta, point):
        mean = jnp.exp(point[0] @ theta["beta"])
        return stats.gamma.logpdf(point[1], theta["shape"], scale=mean / theta["shape"])

    def ours():
        theta = km.mle(log_density, {"beta": np.zeros(6), "shape": km.Positive(1)}, (X, y)).params
        k = km.Fisher(log_density, theta, km.Conditional(X, km.Continuous(0)))
        return theta["beta"], km.standard_errors(k, (X, y))["beta"]

    def theirs():
        # It takes the shape from the moments, so its errors differ by a few percent.
        result = sm.GLM(y, X, sm.families.Gamma(sm.families.links.Log())).fit()
        return result.params, result.bse

    return ours, theirs


@job("Least squares, {:,} x 6: `mle` and Newey-West errors", "statsmodels", (500, 200_000))
def lags(n):
    X, predictor = design(n, 6)
    y = predictor + np.convolve(normal(n, seed=2), np.ones(5), "same")
    squares = lambda beta, point: -((point[1] - point[0] @ beta) ** 2) / 2

    def ours():
        k = km.Fisher(squares, km.mle(squares, np.zeros(6), (X, y)).params, km.Observed((X, y)))
        return km.standard_errors(k, (X, y), lags=20)

    return ours, lambda: sm.OLS(y, X).fit(cov_type="HAC", cov_kwds={"maxlags": 20}).bse


@job("Logit, {:,} rows: `kernel_score_test` of 50 variants", "NumPy and SciPy", (500, 50_000), 1e-3)
def kernel_score_test(n):
    X, y = _binary(n)
    beta = sm.Logit(y, X).fit(disp=0).params
    G = np.random.default_rng(3).binomial(2, 0.1, (n, 50)).astype(float)

    def ours():
        k = km.Fisher(_logit, beta, km.Conditional(X, km.Finite([0, 1])))
        return km.kernel_score_test(k, (X, y), km.Linear(), G, tested=[0]).pvalue

    def by_imhof():
        mean = expit(X @ beta)
        weights, sums = mean * (1 - mean), (y - mean) @ G
        cross = weights * X.T @ G
        variance = weights * G.T @ G - cross.T @ np.linalg.solve(weights * X.T @ X, cross)
        values = np.linalg.eigvalsh(variance) / (sums @ sums)
        angle = lambda u: (np.arctan(values * u).sum() - u) / 2
        integrand = lambda u: np.sin(angle(u)) / (u * np.prod(1 + (values * u) ** 2) ** 0.25)
        return 0.5 + integrate.quad(integrand, 0, np.inf)[0] / np.pi

    return ours, by_imhof
