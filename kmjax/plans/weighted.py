"""The plan of a kernel with a weight on each point, such as the one that makes its diagonal 1."""

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled, Separation
from kmjax._runtime.checks import require, require_rows
from kmjax._runtime.precision import USE_X64, is_single
from kmjax._runtime.tiling import take
from kmjax._runtime.transforms import any_mapped, nan_unless, safe_rsqrt
from kmjax.data.batches import Batch
from kmjax.plans.base import Embedding, Plan, Traits, Waves, separation
from kmjax.plans.widened import widened

WithWeights = tuple[Scaled, Embedding]
# Float64 rounds a logarithm of this size by 2e-5.
_LARGEST_LOG = 1e11


class Weighted(Plan):
    """`w(s) inner(s, t) w(t)`. A subclass defines `weights`."""

    inner: Plan

    def weights(self, X: Batch, A: Embedding) -> Scaled:
        """The weight of each point of a batch `X`, whose embedding under `inner` is `A`."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits

        def spectrum(key: Array, number: int, X: Batch) -> Waves:
            assert inner.spectrum
            amplitudes, angles = inner.spectrum(key, number, X)
            return Waves(self.embed(X)[0].value()[:, None] * amplitudes, angles)

        return Traits.inherited(inner)._replace(
            use_features=inner.use_features and not inner.leaves_range,
            stationary=False,
            spectrum=spectrum if inner.spectrum else None,
        )

    @property
    def in_logs(self) -> bool:
        """Whether `inner` may leave the range of floats before the weights bring it back."""
        return self.inner.traits.leaves_range

    def embed(self, X: Batch) -> WithWeights:
        A = self.inner.embed(X)
        return self.weights(X, A), A

    def block(self, A: WithWeights, B: WithWeights) -> Array:
        if self.in_logs:
            return self.log_block(A, B).value()
        return (A[0].value()[:, None] * B[0].value()) * self.inner.block(A[1], B[1])

    def features(self, A: WithWeights) -> Array:
        return A[0].value()[:, None] * self.inner.features(A[1])

    def diagonal(self, A: WithWeights) -> Array:
        if self.in_logs:
            return self.log_diagonal(A).value()
        return jnp.square(A[0].value()) * self.inner.diagonal(A[1])

    def log_block(self, A: WithWeights, B: WithWeights) -> Scaled:
        weights = take(A[0].balanced(), (slice(None), None)) * B[0].balanced()
        return weights * self.inner.log_block(A[1], B[1])

    def log_diagonal(self, A: WithWeights) -> Scaled:
        return A[0].balanced() * A[0].balanced() * self.inner.log_diagonal(A[1])

    def squared_distances(self, A: WithWeights, B: WithWeights) -> Array:
        def accurate() -> Array:
            a, b = A[0].value()[:, None], B[0].value()
            weights = Separation(a * a, b * b, jnp.square(a - b))
            return (weights * separation(self.inner, A[1], B[1])).unless_far(self.block(A, B))

        if not self.in_logs:
            return accurate()
        sizes = jnp.concatenate([self.inner.log_diagonal(side[1]).exponent for side in (A, B)])
        extreme = any_mapped((jnp.abs(sizes) > jnp.finfo(sizes.dtype).maxexp / 4).any())
        return jax.lax.cond(extreme, lambda: Plan.squared_distances(self, A, B), accurate)


class Normalized(Weighted):
    @property
    def traits(self) -> Traits:
        return super().traits._replace(stationary=self.inner.traits.stationary)

    def weights(self, X: Batch, A: Embedding) -> Scaled:
        if self.in_logs:
            weights = self._weighed_again(A)[0]
            logs = jnp.where(jnp.isfinite(weights.exponent), 2 * jnp.abs(weights.exponent), 0)
            require(
                logs < _LARGEST_LOG,
                "normalize meets a kernel whose diagonal has a logarithm of size {:.2g}, where "
                "rounding swamps the result. Scale or centre the points.",
                logs.max(initial=0),
            )
            return weights
        diagonal = self.inner.diagonal(A)
        require_rows(
            diagonal != jnp.inf,
            "normalize meets a kernel whose diagonal overflows at row {}. Scale the points."
            + (f" {USE_X64} for a wider range." if is_single() else ""),
        )
        valid = (diagonal >= 0) & (diagonal < jnp.inf)
        return Scaled(safe_rsqrt(diagonal), jnp.where(valid, jnp.zeros(()), jnp.nan))

    def _weighed_again(self, A: Embedding) -> WithWeights:
        size = self.inner.log_diagonal(A)
        return Scaled(safe_rsqrt(size.mantissa), -size.exponent / 2), A

    def log_block(self, A: WithWeights, B: WithWeights) -> Scaled:
        if self.in_logs:
            # Huge logarithms, and their derivatives, then cancel before anything is rounded.
            A, B = self._weighed_again(A[1]), self._weighed_again(B[1])
        return super().log_block(A, B)

    def diagonal(self, A: WithWeights) -> Array:
        return jnp.sign(A[0].mantissa) * nan_unless(jnp.isfinite(A[0].exponent))

    def squared_distances(self, A: WithWeights, B: WithWeights) -> Array:
        if self.traits.use_features:
            return Plan.squared_distances(self, A, B)
        return super().squared_distances(A, B)


def normalize(plan: Plan) -> Plan:
    """The plan of the normalised kernel.

    Products and maps hand the work on to their parts, many of which are normalised exactly.
    """
    if (own := plan.normalized()) is not None:
        return own
    # The logarithms of a huge value and of its weights cancel, which float32 does not survive.
    return widened(Normalized(plan)) if plan.traits.leaves_range else Normalized(plan)
