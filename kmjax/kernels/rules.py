"""Rules that make a kernel from a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.algebra import Elementwise
from kmjax.core.batches import as_batch
from kmjax.core.holding import hold_function, release
from kmjax.core.kernel import Kernel, as_kernel, finite_features
from kmjax.core.points import apply, plain
from kmjax.numerics.transforms import safe_rsqrt


def map_points(phi: Any, X: Any) -> Any:
    """The batch of `phi(x)`, for a held function or for a prepared kernel's features."""
    if isinstance(phi, Kernel):
        return finite_features(phi, X)
    fn = release(phi)
    is_list = lambda x: isinstance(x, list)
    point = lambda x: jax.tree.map(jnp.asarray, apply(fn, x), is_leaf=is_list)
    return as_batch(jax.vmap(point)(plain(X)))


class Exp(Elementwise):
    def combine(self, values: Sequence[Array]) -> Array:
        return jnp.exp(values[0])


class Warp(Kernel):
    kernel: Kernel
    phi: Any

    def embed(self, X: Any) -> Any:
        return self.kernel.embed(map_points(self.phi, X))

    def block(self, A: Any, B: Any) -> Array:
        return self.kernel.block(A, B)

    def diagonal(self, A: Any) -> Array:
        return self.kernel.diagonal(A)

    def gaps(self, A: Any, B: Any) -> Array:
        return self.kernel.gaps(A, B)

    @property
    def finite(self) -> bool:
        return self.kernel.finite

    def features(self, A: Any) -> Array:
        return self.kernel.features(A)


class Normalize(Kernel):
    kernel: Kernel

    def embed(self, X: Any) -> tuple[Array, Any]:
        A = self.kernel.embed(X)
        return safe_rsqrt(self.kernel.diagonal(A)), A

    def block(self, A: Any, B: Any) -> Array:
        return (A[0][:, None] * B[0]) * self.kernel.block(A[1], B[1])

    def diagonal(self, A: Any) -> Array:
        return jnp.sign(A[0])

    @property
    def finite(self) -> bool:
        return self.kernel.finite

    def features(self, A: Any) -> Array:
        return A[0][:, None] * self.kernel.features(A[1])


def exp(k: Kernel) -> Kernel:
    """`exp(k(s, t))`."""
    return Exp((as_kernel(k),))


def warp(k: Kernel, phi: Callable[[Any], Any] | Kernel) -> Kernel:
    """`k(phi(s), phi(t))`. A finite-feature kernel as `phi` stands for its features."""
    return Warp(as_kernel(k), phi if isinstance(phi, Kernel) else hold_function(phi, "phi"))


def normalize(k: Kernel) -> Kernel:
    """`k(s, t) / sqrt(k(s, s) k(t, t))`, and 0 at a point where `k(x, x)` is 0."""
    return Normalize(as_kernel(k))
