"""The plan of a kernel on the images of the points under a map."""

import dataclasses

from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax.data.batches import Batch
from kmjax.plans.base import Embedding, Plan, RowMap, Term, Traits
from kmjax.plans.weighted import normalize


class Mapped(Plan):
    """`inner(image(s), image(t))`. A subclass defines `images`."""

    inner: Plan

    def images(self, X: Batch) -> Batch:
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits
        traits = Traits.inherited(inner)
        if (spectrum := inner.spectrum) is None:
            return traits
        return traits._replace(spectrum=lambda key, n, X: spectrum(key, n, self.images(X)))

    def embed(self, X: Batch) -> Embedding:
        return self.inner.embed(self.images(X))

    def block(self, A: Embedding, B: Embedding) -> Array:
        return self.inner.block(A, B)

    def features(self, A: Embedding) -> Array:
        return self.inner.features(A)

    def diagonal(self, A: Embedding) -> Array:
        return self.inner.diagonal(A)

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        return self.inner.log_block(A, B)

    def log_diagonal(self, A: Embedding) -> Scaled:
        return self.inner.log_diagonal(A)

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        return self.inner.squared_distances(A, B)

    def mapped_features(self, A: Embedding, linear: RowMap) -> Array:
        return self.inner.mapped_features(A, linear)

    def terms(self, A: Embedding, B: Embedding) -> list[Term] | None:
        return self.inner.terms(A, B)

    def normalized(self) -> Plan:
        return dataclasses.replace(self, inner=normalize(self.inner))
