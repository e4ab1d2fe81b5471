"""Jobs that start from a model: its information, or its estimate."""

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from jax.scipy import stats
from scipy import integrate, linalg, special

import kmjax as km
from bench.jobs.table import design, job, normal


@job("`information` of a `Gaussian` of {:,} coordinates", "SciPy, by formula", (50, 500))
def gaussian(n):
    gaps, theta = abs(np.subtract.outer(*2 * [np.arange(n)])), np.array([2.0, 5.0, 0.5])

    def log_density(theta, y):
        covariance = theta[0] * jnp.exp(-gaps / theta[1]) + theta[2] * jnp.eye(n)
        return stats.multivariate_normal.logpdf(y, jnp.zeros(n), covariance)

    def by_hand():
        K = np.exp(-gaps / theta[1])
        inverse = linalg.inv(theta[0] * K + theta[2] * np.eye(n))
        parts = [inverse @ K, inverse @ (K * gaps * theta[0] / theta[1] ** 2), inverse]
        return np.array([[np.sum(a * b.T) / 2 for a in parts] for b in parts])

    return lambda: km.information(km.Fisher(log_density, theta, km.Gaussian(n))), by_hand


@job("`information` of a Student regression, {:,} covariates", "SciPy's `quad_vec`", (20, 2000))
def integral(n):
    X, beta = design(n, 3)[0], np.array([0.5, 0.2, -0.1])
    log_density = lambda beta, point: stats.t.logpdf(point[1], 5, scale=jnp.exp(point[0] @ beta))

    def by_hand():
        def weighted_squares(y):
            z = y / scales
            density = (1 + z**2 / 5) ** -3 / (5**0.5 * special.beta(0.5, 2.5) * scales)
            return density * (6 * z**2 / (5 + z**2) - 1) ** 2

        scales = np.exp(X @ beta)
        return integrate.quad_vec(weighted_squares, -np.inf, np.inf)[0] * X.T @ X / n

    source = lambda: km.Conditional(X, km.Continuous())
    return lambda: km.information(km.Fisher(log_density, beta, source())), by_hand


@job("`gram` of `from_distribution`, a Dirichlet of 20, {:,} points", "SciPy", (200, 4000), 1e-3)
def distribution(n):
    from numpyro.distributions import Dirichlet

    alpha = np.linspace(1, 5, 20)
    X = np.random.default_rng(0).dirichlet(alpha, n)

    def by_hand():
        S = np.log(X) - special.digamma(alpha) + special.digamma(alpha.sum())
        information = np.diag(special.polygamma(1, alpha)) - special.polygamma(1, alpha.sum())
        return S @ linalg.solve(information, S.T)

    build = lambda alpha: Dirichlet(alpha)
    return lambda: km.gram(km.Fisher.from_distribution(build, alpha), X), by_hand


@job("`mle` of `from_numpyro`, a Poisson regression, {:,} x 8", "statsmodels", (500, 200_000))
def numpyro_model(n):
    import numpyro
    from numpyro.distributions import Normal, Poisson

    X, predictor = design(n, 8)
    y = np.random.default_rng(2).poisson(np.exp(predictor))

    def model(x, y):
        beta = numpyro.sample("beta", Normal(0, 1).expand([8]).to_event(1))
        numpyro.sample("y", Poisson(jnp.exp(x @ beta)), obs=y)

    def ours():
        estimate = km.mle(km.from_numpyro(model), {"beta": np.zeros(8)}, {"x": X, "y": y})
        return estimate.params["beta"]

    return ours, lambda: sm.Poisson(y, X).fit(disp=0).params


@job("`ksd` of {:,} x 5", "NumPy", (200, 3000), 1e-3)
def ksd(n):
    X = normal(n, 5) + 0.3
    k = km.Stein(km.RBF(2.0), lambda mean, x: -jnp.sum((x - mean) ** 2) / 2, 0.0)

    def by_hand():
        products, norms = X @ X.T, np.sum(X**2, axis=1)
        squares = norms[:, None] + norms - 2 * products
        K = np.exp(-squares / 8) * (products - squares * 5 / 16 + 5 / 4)
        return (K.sum() - np.trace(K)) / (n * (n - 1))

    return lambda: km.ksd(k, X), by_hand


@job("`project` from 2,000 features to 256, {:,} points", "scikit-learn", (200, 10_000), None)
def project(n):
    from sklearn.random_projection import GaussianRandomProjection

    X = normal(n, 2000)
    ours = lambda: km.features(km.project(km.Linear(), jax.random.key(0), 256), X)
    return ours, lambda: GaussianRandomProjection(256).fit_transform(X)
