"""The Gram matrix of RBF * Matern 3/2 + Matern 5/2 + Matern 1/2, on 16 coordinates."""

import jax
import jax.numpy as jnp

from bench.devices import to_torch
from bench.gram import points
from bench.harness import race


def expression(rbf, matern):
    return rbf(4.0) * matern(5.0, 1.5) + matern(3.0, 2.5) + matern(6.0, 0.5)


def kmjax():
    import kmjax as km

    k, X = expression(km.RBF, km.Matern), jnp.asarray(points(16))
    return lambda: km.gram(k, X)


def gpjax():
    from gpjax import kernels

    by_nu = {0.5: kernels.Matern12, 1.5: kernels.Matern32, 2.5: kernels.Matern52}
    k = expression(lambda s: kernels.RBF(lengthscale=s), lambda s, nu: by_nu[nu](lengthscale=s))
    X, gram = jnp.asarray(points(16)), jax.jit(lambda X: k.cross_covariance(X, X).astype(X.dtype))
    return lambda: gram(X)


def tinygp():
    from tinygp import kernels

    by_nu = {0.5: kernels.Exp, 1.5: kernels.Matern32, 2.5: kernels.Matern52}
    k = expression(kernels.ExpSquared, lambda s, nu: by_nu[nu](s, kernels.L2Distance()))
    X, gram = jnp.asarray(points(16)), jax.jit(lambda X: k(X, X))
    return lambda: gram(X)


def sklearn():
    from sklearn.gaussian_process.kernels import RBF, Matern

    k, X = expression(RBF, lambda s, nu: Matern(s, nu=nu)), points(16)
    return lambda: k(X)


def gpytorch():
    from gpytorch.kernels import MaternKernel, RBFKernel

    X = to_torch(points(16))
    scaled = lambda k, s: k.to(X).initialize(lengthscale=X.new_tensor(s))
    k = expression(lambda s: scaled(RBFKernel(), s), lambda s, nu: scaled(MaternKernel(nu), s))
    k.requires_grad_(False)
    return lambda: k(X).to_dense()


def main():
    contenders = {
        "kmjax": kmjax,
        "GPJax": gpjax,
        "tinygp": tinygp,
        "scikit-learn": sklearn,
        "GPyTorch": gpytorch,
    }
    return [
        race(f"composite, float{bits}", contenders, tolerance=tolerance, x64=bits == 64)
        for bits, tolerance in ((32, 1e-3), (64, 1e-7))
    ]
