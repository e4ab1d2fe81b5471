"""An RBF Gram matrix times a vector, in float32, without holding the matrix."""

import jax.numpy as jnp

from bench.devices import sized, to_torch
from bench.gram import points
from bench.harness import race


def kmjax(dim, n):
    import kmjax as km

    k, X = km.RBF(dim**0.5), jnp.asarray(points(dim, n))
    return lambda: km.matvec(k, X, X[:, 0])


def keops(dim, n):
    from pykeops.torch import LazyTensor

    X = to_torch(points(dim, n))
    scaled, v = X / (2 * dim) ** 0.5, X[:, :1].contiguous()
    K = (-LazyTensor(scaled[:, None]).sqdist(LazyTensor(scaled[None]))).exp()
    return lambda: K @ v


def main():
    contenders = {"kmjax": kmjax, "KeOps": keops}
    n = sized(32_768, 524_288)
    return [
        race(f"matvec, n = {n}, d = {d}", contenders, tolerance=1e-4, dim=d, n=n) for d in (3, 32)
    ]
