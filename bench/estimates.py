"""A statistician's whole job for a Poisson regression: estimates and standard errors."""

import numpy as np

from bench.harness import race


def _problem(n, p):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=(n, p - 1))]
    return X, rng.poisson(np.exp(X @ np.r_[0.5, rng.normal(size=p - 1) / 15]))


def kmjax(n, p):
    import jax.numpy as jnp
    from jax.scipy import stats

    import kmjax as km

    def log_density(beta, point):
        return stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta))

    X, y = _problem(n, p)

    def work():
        beta = km.mle(log_density, np.zeros(p), (X, y)).params
        k = km.freeze(km.Fisher(log_density, beta, km.Conditional(X, km.Counts())))
        return beta, km.standard_errors(k, (X, y)), km.standard_errors(k, (X, y), robust=True)

    return work


def statsmodels(n, p):
    import statsmodels.api as sm

    X, y = _problem(n, p)

    def work():
        result = sm.GLM(y, X, sm.families.Poisson()).fit()
        scores, covariance = result.model.score_obs(result.params), result.cov_params()
        return result.params, result.bse, np.linalg.norm(scores @ covariance, axis=0)

    return work


def main():
    case = "Poisson regression, 100,000 x 20: estimates, and plain and robust standard errors"
    return [
        race(case, {"kmjax": kmjax, "statsmodels": statsmodels}, tolerance=1e-5, n=100_000, p=20)
    ]
