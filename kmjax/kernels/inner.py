"""Kernels that are an inner product of finitely many features."""

from collections.abc import Callable
from typing import Any

from jax import Array

from kmjax.core.holding import hold_function
from kmjax.core.kernel import FeatureKernel
from kmjax.core.points import vectors
from kmjax.kernels.rules import map_points


class FeatureMap(FeatureKernel):
    """`<phi(s), phi(t)>`, where `phi` maps a point to a number, an array or a pytree of them."""

    phi: Any

    def __init__(self, phi: Callable[[Any], Any]):
        self.phi = hold_function(phi, "phi")

    def embed(self, X: Any) -> Array:
        return vectors(map_points(self.phi, X))


class Linear(FeatureKernel):
    """`s' t`."""

    def embed(self, X: Any) -> Array:
        return vectors(X)
