"""A plan that computes in float64, for a kernel whose ordinary values come from huge ones."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.precision import float_type, in_float64, is_single, rounded_to
from kmjax.data.batches import Batch
from kmjax.plans.base import Embedding, Plan, Traits

T = TypeVar("T")


class _Halves(NamedTuple):
    """A float64 embedding as the sum of two that float32 holds, so that tiles can move it."""

    high: Embedding
    low: Embedding


def _split(A: Embedding) -> _Halves:
    is_real = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    high = jax.tree.map(lambda x: rounded_to(x, jnp.float32) if is_real(x) else x, A)
    lost = lambda x, y: jnp.where(jnp.isfinite(y), x - y, 0) if is_real(x) else x
    return _Halves(high, jax.lax.stop_gradient(jax.tree.map(lost, A, high)))


def _joined(A: _Halves) -> Embedding:
    return jax.tree.map(lambda x, y: x + y if x.dtype == float_type() else x, *A)


class _Widened(Plan):
    inner: Plan

    @property
    def traits(self) -> Traits:
        return Traits.inherited(self.inner.traits)

    def _run(self, method: Callable[..., T], *embeddings: _Halves) -> T:
        def call(plan: Plan, embeddings: Any) -> T:
            return method(plan, *map(_joined, embeddings))

        return in_float64(call)(self.inner, embeddings)

    def embed(self, X: Batch) -> _Halves:
        return in_float64(lambda plan, X: _split(plan.embed(X)))(self.inner, X)

    def block(self, A: _Halves, B: _Halves) -> Array:
        return self._run(type(self.inner).block, A, B)

    def features(self, A: _Halves) -> Array:
        return self._run(type(self.inner).features, A)

    def diagonal(self, A: _Halves) -> Array:
        return self._run(type(self.inner).diagonal, A)

    def log_block(self, A: _Halves, B: _Halves) -> Scaled:
        return self._run(lambda plan, A, B: plan.log_block(A, B).balanced(), A, B)

    def squared_distances(self, A: _Halves, B: _Halves) -> Array:
        return self._run(type(self.inner).squared_distances, A, B)


def widened(plan: Plan) -> Plan:
    """`plan`, computing in float64. Its results have the working precision."""
    return _Widened(plan) if is_single() else plan
