"""An RBF Gram matrix, 4096 x 4096 on a CPU, against the peers and a bare matmul of that shape."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np

from bench.devices import sized, to_torch
from bench.harness import race


def points(dim, n=None):
    n = n or sized(4096, 16_384)
    dtype = jax.dtypes.canonicalize_dtype(float)
    return np.random.default_rng(0).normal(size=(n, dim)).astype(dtype)


def kmjax(dim):
    import kmjax as km

    k, X = km.RBF(dim**0.5), jnp.asarray(points(dim))
    return lambda: km.gram(k, X)


def gpjax(dim):
    import gpjax

    k, X = gpjax.kernels.RBF(lengthscale=dim**0.5), jnp.asarray(points(dim))
    gram = jax.jit(lambda X: k.cross_covariance(X, X).astype(X.dtype))
    return lambda: gram(X)


def tinygp(dim):
    from tinygp import kernels

    k, X = kernels.ExpSquared(dim**0.5), jnp.asarray(points(dim))
    gram = jax.jit(lambda X: k(X, X))
    return lambda: gram(X)


def sklearn(dim):
    from sklearn.metrics.pairwise import rbf_kernel

    X = points(dim)
    return lambda: rbf_kernel(X, gamma=0.5 / dim)


def gpytorch(dim):
    import gpytorch

    X = to_torch(points(dim))
    k = gpytorch.kernels.RBFKernel().to(X).requires_grad_(False)
    k.lengthscale = X.new_tensor(dim**0.5)
    return lambda: k(X).to_dense()


def matmul(dim):
    X, product = jnp.asarray(points(dim)), jax.jit(lambda X: jnp.dot(X, X.T, precision="highest"))
    return lambda: product(X)


def main():
    peers = {"GPJax": gpjax, "tinygp": tinygp, "scikit-learn": sklearn, "GPyTorch": gpytorch}
    rows = [
        race(
            f"gram, d = {dim}, float{bits}",
            {"kmjax": kmjax, **peers, "matmul": matmul},
            tolerance=1e-5 if bits == 32 else 1e-11,
            x64=bits == 64,
            unchecked=("matmul",),
            dim=dim,
        )
        for bits in (32, 64)
        for dim in (3, 16, 64, 784)
    ]
    print("\nGeometric means")
    for name in peers:
        if all(name in row.runs for row in rows):
            gains = (row.runs[name].seconds / row.runs["kmjax"].seconds for row in rows)
            print(f"  {name:<14} {statistics.geometric_mean(gains):.2f}x")
    return rows
