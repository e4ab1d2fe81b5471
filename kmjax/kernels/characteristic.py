"""Kernels that are a characteristic function of `s - t`, the user's own among them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.distances import Coordinates, difference, reduce_coordinates
from kmjax._linalg.near import uncancelled
from kmjax._linalg.special import magnitude
from kmjax._runtime.holding import Held, hold_function, release
from kmjax._runtime.operations import operation
from kmjax._runtime.tiling import pairwise
from kmjax._runtime.transforms import detached
from kmjax._tracing.calling import apply, scalar
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel
from kmjax.kernels.criteria import is_smooth, require_characteristic, require_polya
from kmjax.params.domains import POSITIVE, hyperparameter, unwrap
from kmjax.plans.base import Cusps, Plan, Traits
from kmjax.plans.stationary import PositiveStationary, Separable, Stationary


class Laplace(Kernel):
    """`exp(-sum(abs(s - t) / lengthscale))`. For the Euclidean norm use `Matern(nu=0.5)`."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)

    def _plan(self) -> Plan:
        return _Laplace(self.lengthscale)


class _Laplace(PositiveStationary):
    lengthscale: Array

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, smooth=False, spectrum=self.waves)

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        term = lambda u, scale: magnitude(u) * scale
        return -reduce_coordinates(term, A, B, 1 / self.lengthscale)

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.cauchy(key, shape, jnp.float32) / self.lengthscale


def _one_number(held: Held, what: str, remedy: str) -> Callable[[Array], Array]:
    fn = release(held)
    return lambda u: scalar(jnp.squeeze(jnp.asarray(apply(fn, u))), what, remedy)


class Bochner(Kernel):
    """`psi((s - t) / lengthscale)`, for a real characteristic function `psi` of a vector.

    Each call checks numerically that `psi` is 1 at 0, even, and positive semi-definite on probe
    points in the data's dimension. That is evidence, not proof.
    """

    psi: Held
    lengthscale: Array = hyperparameter(POSITIVE)

    def __init__(self, psi: Callable[[Array], Array], lengthscale: Any = 1.0):
        self.psi = hold_function(psi, "psi")
        self.lengthscale = lengthscale

    def _plan(self) -> Plan:
        return _Bochner(self.psi, self.lengthscale)


class _Bochner(Stationary):
    psi: Held
    lengthscale: Array

    def _function(self) -> Callable[[Array], Array]:
        remedy = "It takes a vector u: reduce over the coordinates, as in jnp.prod(jnp.cos(u))."
        return _one_number(self.psi, "psi", remedy)

    def embed(self, X: Batch) -> Any:
        A, psi = super().embed(X), detached(self)._function()
        n, dim = A.high.shape
        require_characteristic(psi, dim)
        return A, Cusps(jnp.broadcast_to(~is_smooth(psi, dim), n).astype(A.high.dtype))

    def diagonal(self, A: Any) -> Array:
        return super().diagonal(A[0])

    def _value(self, u: Array, cusps: Cusps) -> Array:
        # Of u and -u, psi always sees the same one, so its roundings are symmetric too.
        u = jnp.where(u[jnp.argmax(u != 0)] < 0, -u, u) / self.lengthscale
        at_cusp = (cusps.found > 0) & jnp.all(u == 0)
        return jnp.where(at_cusp, 1, self._function()(jnp.where(at_cusp, 1, u)))

    def block(self, A: Any, B: Any) -> Array:
        return pairwise(lambda a, b: self._value(difference(a[0], b[0]), a[1]), A, B)

    def squared_distances(self, A: Any, B: Any) -> Array:
        def entry(a: Any, b: Any) -> Array:
            u = difference(a[0], b[0])
            # psi(0) need only be 1 up to the rounding of its own constants.
            peak = self._value(jnp.zeros_like(u), a[1])
            squares = lambda stretch: 2 * (peak - self._value(stretch * u, a[1]))
            return uncancelled(squares, peak, jnp.any(u != 0))

        return pairwise(entry, A, B)


class Polya(Kernel):
    """`g(abs(s - t) / lengthscale)`, multiplied over the coordinates.

    By Polya's criterion this is a kernel if `g(0) = 1` and, from 0 on, `g` is continuous,
    non-negative, decreasing and convex. Each condition is checked numerically.
    """

    g: Held
    lengthscale: Array = hyperparameter(POSITIVE)

    def __init__(self, g: Callable[[Array], Array], lengthscale: Any = 1.0):
        self.g = hold_function(g, "g")
        self.lengthscale = lengthscale
        _check_polya(unwrap(self.g))

    def _plan(self) -> Plan:
        _check_polya(self.g)
        return _Polya(self.g, self.lengthscale)


class _Polya(Separable):
    g: Held
    lengthscale: Array

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, smooth=False)

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        return A, B, self.lengthscale

    def factor(self, u: Array, *params: Array) -> Array:
        t = jnp.where(u == 0, 1, jnp.abs(u)) / params[0]
        return jnp.where(u == 0, 1, jnp.where(jnp.isnan(u), jnp.nan, _profile(self.g)(t)))

    def drop(self, u: Array, *params: Array) -> Array:
        peak = jax.lax.stop_gradient(_profile(self.g)(jnp.zeros(())))
        peak = jnp.where(jnp.isfinite(peak), peak, 1)

        def one(u: Array, lengthscale: Array) -> Array:
            drop = lambda stretch: jnp.where(
                u == 0, 0, peak - self.factor(stretch * u, lengthscale)
            )
            return uncancelled(drop, peak, u != 0)

        return jnp.vectorize(one)(u, *params)


def _profile(g: Held) -> Callable[[Array], Array]:
    return jnp.vectorize(_one_number(g, "g", "It takes one non-negative number."))


@operation
def _check_polya(g: Held) -> None:
    require_polya(_profile(detached(g)))
