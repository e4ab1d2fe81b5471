"""The marginal likelihood and its gradient: a per-coordinate RBF, d = 8, float64.

Each contender gives the value and the gradient in the logs of the scale, lengthscales and noise.
"""

import numpy as np

from bench.devices import sized, to_torch
from bench.harness import race

SCALE, NOISE = 1.5, 0.1


def _problem(n, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.normal(size=n)
    return X, y, np.linspace(1.5, 3.0, d)


def _with_jax(likelihood, n, d):
    """The work for `likelihood(scale, lengthscales, noise, X, y)`."""
    import jax
    import jax.numpy as jnp

    X, y, lengthscales = map(jnp.asarray, _problem(n, d))
    logs = jnp.log(jnp.r_[SCALE, lengthscales, NOISE])

    @jax.jit
    @jax.value_and_grad
    def step(logs, X, y):
        values = jnp.exp(logs)
        return likelihood(values[0], values[1:-1], values[-1], X, y)

    return lambda: step(logs, X, y)


def kmjax(n, d):
    import kmjax as km

    def likelihood(scale, lengthscales, noise, X, y):
        return km.log_marginal_likelihood(scale * km.RBF(lengthscales), X, y, noise=noise)

    return _with_jax(likelihood, n, d)


def tinygp(n, d):
    from tinygp import GaussianProcess, kernels, transforms

    def likelihood(scale, lengthscales, noise, X, y):
        kernel = scale * transforms.Linear(1 / lengthscales, kernels.ExpSquared())
        return GaussianProcess(kernel, X, diag=noise).log_probability(y)

    return _with_jax(likelihood, n, d)


def gpjax(n, d):
    import gpjax as gpx

    def likelihood(scale, lengthscales, noise, X, y):
        kernel = gpx.kernels.RBF(lengthscale=lengthscales, variance=scale, n_dims=d)
        prior = gpx.gps.Prior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
        posterior = prior * gpx.likelihoods.Gaussian(obs_stddev=noise**0.5)
        return gpx.objectives.conjugate_mll(posterior, gpx.Dataset(X, y[:, None]))

    return _with_jax(likelihood, n, d)


def sklearn(n, d):
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import RBF, WhiteKernel

    X, y, lengthscales = _problem(n, d)
    kernel = SCALE * RBF(lengthscales) + WhiteKernel(NOISE)
    model = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, y)
    return lambda: model.log_marginal_likelihood(kernel.theta, True, clone_kernel=False)


def gpytorch(n, d):
    import gpytorch as gpt
    import torch

    X, y, lengthscales = map(to_torch, _problem(n, d))
    in_logs = lambda: gpt.constraints.Positive(torch.exp, torch.log)
    rbf = gpt.kernels.RBFKernel(ard_num_dims=d, lengthscale_constraint=in_logs())
    kernel = gpt.kernels.ScaleKernel(rbf, outputscale_constraint=in_logs()).to(X)
    likelihood = gpt.likelihoods.GaussianLikelihood(noise_constraint=in_logs()).to(X)
    rbf.lengthscale = lengthscales
    kernel.outputscale, likelihood.noise = X.new_tensor([SCALE, NOISE])
    logs = kernel.raw_outputscale, rbf.raw_lengthscale, likelihood.raw_noise

    def work():
        # Cholesky, as the others use: the default at this size is a stochastic estimate.
        with gpt.settings.max_cholesky_size(n):
            prior = gpt.distributions.MultivariateNormal(torch.zeros_like(y), kernel(X))
            value = likelihood(prior).log_prob(y)
            gradients = torch.autograd.grad(value, logs)
        return value.item(), torch.cat([g.ravel() for g in gradients])

    return work


def lapack(n, d):
    """The floor: potrf and potri of a matrix that is already there."""
    from scipy.linalg.lapack import dpotrf, dpotri
    from scipy.spatial.distance import cdist

    X, _, lengthscales = _problem(n, d)
    squares = cdist(X / lengthscales, X / lengthscales, "sqeuclidean")
    matrix = np.asfortranarray(SCALE * np.exp(-squares / 2) + NOISE * np.eye(n))
    return lambda: dpotri(dpotrf(matrix, lower=True)[0], lower=True, overwrite_c=True)[0]


def main():
    contenders = {
        "kmjax": kmjax,
        "GPJax": gpjax,
        "tinygp": tinygp,
        "scikit-learn": sklearn,
        "GPyTorch": gpytorch,
        "LAPACK": lapack,
    }
    n = sized(3000, 12_000)
    case = f"likelihood and gradient, per-coordinate RBF, n = {n}, d = 8, float64"
    # GPJax adds a jitter of 1e-6 to the noise.
    return [race(case, contenders, tolerance=1e-4, x64=True, unchecked=("LAPACK",), n=n, d=8)]
