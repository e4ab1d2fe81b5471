"""Laplace's evidence for two classes, and the sparse bound, each with its gradient, in float64."""

import numpy as np

from bench.devices import sized, to_torch
from bench.harness import race

SCALE, NOISE = 1.5, 0.1


def _problem(n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.3 * rng.normal(size=n)
    return X, y, np.linspace(1.5, 3.0, d)


def evidence_kmjax(n, d):
    import jax
    import jax.numpy as jnp

    import kmjax as km

    X, y, lengthscales = _problem(n, d)
    logs = np.log(np.r_[SCALE, lengthscales])

    @jax.jit
    @jax.value_and_grad
    def step(logs, X):
        k = jnp.exp(logs[0]) * km.RBF(jnp.exp(logs[1:]))
        return km.log_marginal_likelihood(k, X, y > 0, likelihood="categorical")

    return lambda: step(logs, X)


def evidence_sklearn(n, d):
    from sklearn.gaussian_process import GaussianProcessClassifier
    from sklearn.gaussian_process.kernels import RBF

    X, y, lengthscales = _problem(n, d)
    kernel = SCALE * RBF(lengthscales)
    model = GaussianProcessClassifier(kernel, optimizer=None).fit(X, y > 0)
    return lambda: model.log_marginal_likelihood(kernel.theta, True, clone_kernel=False)


def bound_kmjax(n, d, m):
    import jax
    import jax.numpy as jnp

    import kmjax as km

    X, y, lengthscales = map(jnp.asarray, _problem(n, d))
    logs, Z = jnp.log(jnp.r_[SCALE, lengthscales, NOISE]), X[:m]

    def bound(logs, Z, X, y):
        values = jnp.exp(logs)
        k = values[0] * km.RBF(values[1:-1])
        return km.log_marginal_likelihood(k, X, y, values[-1], method=km.Inducing(Z))

    step = jax.jit(jax.value_and_grad(bound, (0, 1)))
    return lambda: tuple(jax.tree.leaves(step(logs, Z, X, y)))


def _sgpr(n, d, m):
    """GPyTorch's model, its bound as a function, and its parameters in the order of kmjax's."""
    import gpytorch as gpt
    import torch

    X, y, lengthscales = map(to_torch, _problem(n, d))
    in_logs = lambda: gpt.constraints.Positive(torch.exp, torch.log)
    rbf = gpt.kernels.RBFKernel(ard_num_dims=d, lengthscale_constraint=in_logs())
    scaled = gpt.kernels.ScaleKernel(rbf, outputscale_constraint=in_logs())
    likelihood = gpt.likelihoods.GaussianLikelihood(noise_constraint=in_logs())

    class Sparse(gpt.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, likelihood)
            self.kernel = gpt.kernels.InducingPointKernel(scaled, X[:m].clone(), likelihood)

        def forward(self, X):
            return gpt.distributions.MultivariateNormal(X.new_zeros(len(X)), self.kernel(X))

    model = Sparse().to(X)
    rbf.lengthscale = lengthscales
    scaled.outputscale, likelihood.noise = X.new_tensor([SCALE, NOISE])
    mean_bound = gpt.mlls.ExactMarginalLogLikelihood(likelihood, model)
    logs = scaled.raw_outputscale, rbf.raw_lengthscale, likelihood.raw_noise
    return model, lambda: n * mean_bound(model(X), y), (*logs, model.kernel.inducing_points)


def bound_gpytorch(n, d, m):
    import torch

    _, bound, parameters = _sgpr(n, d, m)

    def work():
        *logs, points = torch.autograd.grad(value := bound(), parameters)
        return value.item(), torch.cat([g.ravel() for g in logs]), points

    return work


def _error(predict, d):
    X, y, _ = _problem(5000, d, seed=1)
    return np.sqrt(np.mean((np.asarray(predict(X)) - y) ** 2))


def trained_kmjax(n, d, m, steps):
    import optax

    import kmjax as km

    X, y, lengthscales = _problem(n, d)
    start = {
        "k": SCALE * km.RBF(lengthscales),
        "noise": km.Positive(NOISE),
        "Z": km.Inducing(X[:m]),
    }
    loss = lambda p: -km.log_marginal_likelihood(p["k"], X, y, p["noise"], method=p["Z"]) / n

    def work():
        p = km.fit(loss, start, optax.adam(0.1), steps, progress=False).params
        return _error(km.regress(p["k"], X, y, p["noise"], method=p["Z"]).mean, d)

    return work


def trained_gpytorch(n, d, m, steps):
    import torch

    def work():
        model, bound, parameters = _sgpr(n, d, m)
        optimizer = torch.optim.Adam(parameters, 0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            (-bound() / n).backward()
            optimizer.step()
        with torch.no_grad():
            return _error(lambda X: model.eval()(to_torch(X)).mean.cpu(), d)

    return work


def evidence():
    n = sized(2000, 8000)
    contenders = {"kmjax": evidence_kmjax, "scikit-learn": evidence_sklearn}
    case = f"evidence of two classes and its gradient, n = {n}, d = 8, float64"
    return [race(case, contenders, tolerance=1e-6, x64=True, n=n, d=8)]


def bound():
    n = sized(50_000, 500_000)
    contenders = {"kmjax": bound_kmjax, "GPyTorch": bound_gpytorch}
    case = f"sparse bound and its gradient, n = {n}, d = 8, 100 inducing points, float64"
    return [race(case, contenders, tolerance=1e-5, x64=True, n=n, d=8, m=100)]


def trained():
    """The result that is compared is the RMSE on new points, where the noise alone gives 0.3."""
    n = sized(50_000, 500_000)
    contenders = {"kmjax": trained_kmjax, "GPyTorch": trained_gpytorch}
    case = f"40 steps of Adam on that bound, then the test RMSE, n = {n}, float64"
    row = race(case, contenders, tolerance=0.01, x64=True, n=n, d=8, m=100, steps=40)
    for name, run in row.runs.items():
        print(f"  {name:<14} RMSE {run.sample[0][0]:.4f}")
    return [row]


def main():
    return [*evidence(), *bound(), *trained()]
