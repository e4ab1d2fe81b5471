"""An RBF Gram matrix times a vector, for n = 32,768 in float32, without holding the matrix."""

import jax.numpy as jnp

from bench.gram import points
from bench.harness import race

N = 32_768


def kmjax(dim):
    import kmjax as km

    k, X = km.RBF(dim**0.5), jnp.asarray(points(dim, N))
    return lambda: km.matvec(k, X, X[:, 0])


def keops(dim):
    from pykeops.numpy import LazyTensor

    X = points(dim, N)
    scaled, v = X / (2 * dim) ** 0.5, X[:, :1].copy()
    K = (-LazyTensor(scaled[:, None]).sqdist(LazyTensor(scaled[None]))).exp()
    return lambda: K @ v


def main():
    contenders = {"kmjax": kmjax, "KeOps": keops}
    return [race(f"matvec, d = {d}", contenders, tolerance=1e-4, dim=d) for d in (3, 32)]
