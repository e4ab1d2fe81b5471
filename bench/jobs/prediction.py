"""Jobs that learn a kernel and predict with it."""

import jax.numpy as jnp
import numpy as np
from scipy import linalg
from sklearn import gaussian_process as gp

import kmjax as km
from bench.jobs.table import job, normal, regression


@job("A whole GP fit, {:,} x 4, a lengthscale for each", "scikit-learn", (100, 600), 1e-3)
def gp_fit(n):
    X, y = regression(n, 4)
    start = {"kernel": 1.0 * km.RBF(np.ones(4)), "noise": km.Positive(0.1)}
    loss = lambda p: -km.log_marginal_likelihood(p["kernel"], X, y, noise=p["noise"])
    kernel = 1.0 * gp.kernels.RBF(np.ones(4)) + gp.kernels.WhiteKernel(0.1)
    theirs = lambda: -gp.GaussianProcessRegressor(kernel).fit(X, y).log_marginal_likelihood_value_
    return lambda: km.fit(loss, start).loss, theirs


@job("`regress` on {:,} x 4, with means and variances", "scikit-learn", (200, 3000))
def regress(n):
    (X, y), new = regression(n, 4), normal(n // 2, 4, seed=2)

    def ours():
        posterior = km.regress(km.RBF(2.0), X, y, 0.01)
        return posterior.mean(new), posterior.variance(new)

    def theirs():
        model = gp.GaussianProcessRegressor(gp.kernels.RBF(2.0), alpha=0.01, optimizer=None)
        mean, sd = model.fit(X, y).predict(new, return_std=True)
        return mean, sd**2

    return ours, theirs


@job("`classify` on {:,} x 4, with probabilities", "scikit-learn", (200, 2000), 2e-3)
def classify(n):
    (X, y), new = regression(n, 4), normal(n // 2, 4, seed=2)
    model = gp.GaussianProcessClassifier(gp.kernels.RBF(2.0), optimizer=None)
    ours = lambda: km.classify(km.RBF(2.0), X, y > 0).probabilities(new)
    return ours, lambda: model.fit(X, y > 0).predict_proba(new)


@job("`classify` of 4 classes on {:,} x 4", "scikit-learn, one against the rest", (200, 1000), None)
def softmax(n):
    (X, y), new = regression(n, 4), normal(n // 2, 4, seed=2)
    labels = np.digitize(y, [-0.6, 0, 0.6])
    model = gp.GaussianProcessClassifier(gp.kernels.RBF(2.0), optimizer=None)
    ours = lambda: km.classify(km.RBF(2.0), X, labels).probabilities(new)
    return ours, lambda: model.fit(X, labels).predict_proba(new)


@job("`regress` with your own Poisson `likelihood`, {:,} x 4", "SciPy", (200, 2000))
def counts(n):
    X, latent = regression(n, 4)
    y = np.random.default_rng(2).poisson(np.exp(latent))
    poisson = lambda f, y: y * f - jnp.exp(f)

    def by_newton():
        K, f, change = gp.kernels.RBF(2.0)(X), np.log(y + 0.5), 1
        while change > 1e-6:
            rates = np.exp(f)
            factor = linalg.cho_factor(K + np.diag(1 / rates))
            moved = K @ linalg.cho_solve(factor, f + y / rates - 1)
            f, change = moved, abs(moved - f).max()
        return f

    return lambda: km.regress(km.RBF(2.0), X, y, likelihood=poisson).mean(X), by_newton


@job("`regress` on 100 inducing points, {:,} x 4", "SciPy", (1000, 100_000), 1e-3)
def inducing(n):
    X, y = regression(n, 4)
    Z, kernel = X[:100], gp.kernels.RBF(1.0)

    def by_hand():
        between = kernel(Z, X)
        weights = linalg.solve(0.01 * kernel(Z) + between @ between.T, between @ y, assume_a="pos")
        return kernel(X[:500], Z) @ weights

    return lambda: km.regress(km.RBF(), X, y, 0.01, method=km.Inducing(Z)).mean(X[:500]), by_hand


@job("`leave_one_out`, {:,} x 4", "SciPy", (200, 3000))
def leave_one_out(n):
    X, y = regression(n, 4)

    def by_hand():
        inverse = linalg.inv(gp.kernels.RBF(2.0)(X) + 0.01 * np.eye(n))
        return np.mean((inverse @ y / np.diag(inverse)) ** 2)

    return lambda: km.leave_one_out(km.RBF(2.0), X, y, 0.01), by_hand


@job("`alignment`, {:,} x 4", "NumPy", (200, 4000))
def alignment(n):
    X, y = regression(n, 4)

    def by_hand():
        K, centred = gp.kernels.RBF(2.0)(X), y - y.mean()
        K += K.mean() - K.mean(axis=0) - K.mean(axis=1)[:, None]
        return centred @ K @ centred / (np.linalg.norm(K) * centred @ centred)

    return lambda: km.alignment(km.RBF(2.0), X, y), by_hand
