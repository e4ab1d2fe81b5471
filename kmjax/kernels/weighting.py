"""Kernels with a weight on each point: a user's, or the one that makes the diagonal 1."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.holding import Held, hold_function
from kmjax.data.batches import Batch
from kmjax.data.points import vectors
from kmjax.kernel import Kernel, as_kernel
from kmjax.kernels.maps import map_points
from kmjax.params.printing import call
from kmjax.plans import weighted
from kmjax.plans.base import Embedding, Plan


class Weight(Kernel):
    kernel: Kernel
    g: Held

    def __repr__(self) -> str:
        return call("weight", self.kernel, self.g)

    def _plan(self) -> Plan:
        return _ByFunction(self.kernel._plan(), self.g)


class _ByFunction(weighted.Weighted):
    g: Held

    def weights(self, X: Batch, A: Embedding) -> Scaled:
        values = vectors(map_points(self.g, X))
        if values.shape[1] != 1:
            raise ValueError(
                f"g must return one number for a point, but returned {values.shape[1]}. For a "
                "vector of weights, multiply by km.FeatureMap(g)."
            )
        return Scaled(values[:, 0], jnp.zeros(len(values)))


class Normalize(Kernel):
    kernel: Kernel

    def __repr__(self) -> str:
        return call("normalize", self.kernel)

    def _plan(self) -> Plan:
        return weighted.normalize(self.kernel._plan())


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
