"""The plan of a kernel whose embedding is its list of features."""

import jax.numpy as jnp
from jax import Array

from kmjax._linalg.products import row_products
from kmjax._linalg.special import polar
from kmjax.data.batches import Batch
from kmjax.plans.base import FEATURES, Plan, Traits


class Features(Plan):
    """A block is one matmul. A subclass defines `embed`, which gives an (n, width) matrix."""

    @property
    def traits(self) -> Traits:
        return FEATURES

    def block(self, A: Array, B: Array) -> Array:
        if A.shape[1] != B.shape[1]:
            raise ValueError(f"The two batches have {A.shape[1]} and {B.shape[1]} features.")
        return row_products(A, B)

    def diagonal(self, A: Array) -> Array:
        return jnp.sum(A * A, axis=1)

    def features(self, A: Array) -> Array:
        return A

    def normalized(self) -> Plan:
        return _Directions(self)


class _Directions(Features):
    inner: Features

    @property
    def traits(self) -> Traits:
        return Traits.inherited(self.inner.traits)

    def embed(self, X: Batch) -> Array:
        return polar(self.inner.embed(X))[1]
