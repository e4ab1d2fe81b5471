"""Kernels with a weight on each point: a user's, or the one that makes the diagonal 1."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.algebra import Power, Product
from kmjax.core.holding import hold_function
from kmjax.core.kernel import FeatureKernel, Kernel, as_kernel, gaps_of, parts
from kmjax.core.points import vectors
from kmjax.core.printing import call
from kmjax.kernels.maps import Mapped, map_points
from kmjax.numerics.arithmetic import Gaps, Scaled
from kmjax.numerics.special import polar
from kmjax.numerics.tiling import take
from kmjax.numerics.transforms import any_mapped, safe_rsqrt


class Weighted(Kernel):
    """`w(s) kernel(s, t) w(t)`. A subclass defines `weights`."""

    kernel: Kernel

    def weights(self, X: Any, A: Any) -> Scaled:
        """The weight of each point of a batch `X`, whose embedding under `kernel` is `A`."""
        raise NotImplementedError

    @property
    def in_logs(self) -> bool:
        """Whether the kernel may leave the range of floats before the weights bring it back."""
        return any(part.log_scaled for part in parts(self.kernel))

    def embed(self, X: Any) -> tuple[Scaled, Any]:
        A = self.kernel.embed(X)
        return self.weights(X, A), A

    def block(self, A: Any, B: Any) -> Array:
        if self.in_logs:
            return self.log_block(A, B).value()
        return (A[0].value()[:, None] * B[0].value()) * self.kernel.block(A[1], B[1])

    def diagonal(self, A: Any) -> Array:
        if self.in_logs:
            return self.log_diagonal(A).value()
        return jnp.square(A[0].value()) * self.kernel.diagonal(A[1])

    def log_block(self, A: Any, B: Any) -> Scaled:
        weights = take(A[0].balanced(), (slice(None), None)) * B[0].balanced()
        return weights * self.kernel.log_block(A[1], B[1])

    def log_diagonal(self, A: Any) -> Scaled:
        return A[0].balanced() * A[0].balanced() * self.kernel.log_diagonal(A[1])

    def gaps(self, A: Any, B: Any) -> Array:
        def accurate() -> Array:
            a, b = A[0].value()[:, None], B[0].value()
            weighted = Gaps(a * a, b * b, jnp.square(a - b)) * gaps_of(self.kernel, A[1], B[1])
            return weighted.unless_far(self.block(A, B))

        if not self.in_logs:
            return accurate()
        sizes = jnp.concatenate([self.kernel.log_diagonal(side[1]).exponent for side in (A, B)])
        extreme = any_mapped((jnp.abs(sizes) > jnp.finfo(sizes.dtype).maxexp / 4).any())
        return jax.lax.cond(extreme, lambda: Kernel.gaps(self, A, B), accurate)

    @property
    def finite(self) -> bool:
        return self.kernel.finite and not self.in_logs

    def features(self, A: Any) -> Array:
        return A[0].value()[:, None] * self.kernel.features(A[1])


class Weight(Weighted):
    g: Any

    def __repr__(self) -> str:
        return call("weight", self.kernel, self.g)

    def weights(self, X: Any, A: Any) -> Scaled:
        values = vectors(map_points(self.g, X))
        if values.shape[1] != 1:
            raise ValueError(
                f"g must return one number for a point, but returned {values.shape[1]}. For a "
                "vector of weights, multiply by km.FeatureMap(g)."
            )
        return Scaled(values[:, 0], jnp.zeros(len(values)))


class Normalize(Weighted):
    def __repr__(self) -> str:
        return call("normalize", self.kernel)

    def prepare(self) -> Kernel:
        return _normalized(self.kernel.prepare())

    def weights(self, X: Any, A: Any) -> Scaled:
        if self.in_logs:
            size = self.kernel.log_diagonal(A)
            return Scaled(safe_rsqrt(size.mantissa), -size.exponent / 2)
        diagonal = self.kernel.diagonal(A)
        valid = (diagonal >= 0) & (diagonal < jnp.inf)
        return Scaled(safe_rsqrt(diagonal), jnp.where(valid, jnp.zeros(()), jnp.nan))

    def diagonal(self, A: Any) -> Array:
        return jnp.sign(A[0].mantissa) + 0 * A[0].exponent

    def gaps(self, A: Any, B: Any) -> Array:
        return Kernel.gaps(self, A, B) if self.finite else super().gaps(A, B)


class _UnitFeatures(FeatureKernel):
    kernel: Kernel

    def embed(self, X: Any) -> Array:
        return polar(self.kernel.embed(X))[1]


def _normalized(k: Kernel) -> Kernel:
    """A prepared kernel normalised, as far inside as that can be done: less then cancels."""
    if (own := k.unit_diagonal()) is not None:
        return own
    if isinstance(k, Product | Power):
        return eqx.tree_at(lambda k: k.kernels, k, tuple(map(_normalized, k.kernels)))
    if isinstance(k, Mapped):
        return eqx.tree_at(lambda k: k.kernel, k, _normalized(k.kernel))
    return _UnitFeatures(k) if isinstance(k, FeatureKernel) else Normalize(k)


def weight(k: Kernel, g: Callable[[Any], Any]) -> Kernel:
    """`g(s) k(s, t) g(t)`, where `g` maps a point to one number of either sign.

    Arrays inside `g`, such as the weights of an Equinox network, are hyperparameters.
    """
    return Weight(as_kernel(k), hold_function(g, "g"))


def normalize(k: Kernel) -> Kernel:
    """`k(s, t) / sqrt(k(s, s) k(t, t))`, and 0 at a point where `k(x, x)` is 0.

    It stays right where an exponential or a likelihood overflows or underflows.
    """
    return Normalize(as_kernel(k))
