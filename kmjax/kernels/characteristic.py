"""Kernels that are a characteristic function of `s - t`, the user's own among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.holding import hold_function, release
from kmjax.core.parameters import POSITIVE, hyperparameter, unwrap
from kmjax.core.points import scalar
from kmjax.core.radial import PositiveStationary, Stationary
from kmjax.numerics.checks import operation
from kmjax.numerics.criteria import is_smooth, require_characteristic, require_polya
from kmjax.numerics.distances import Coordinates, difference, reduce_coordinates
from kmjax.numerics.special import magnitude
from kmjax.numerics.tiling import pairwise


class Separable(Stationary):
    """A product over the coordinates of `1 - drop`, where `drop` is right near 0."""

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        """The two batches whose differences `drop` takes, then its per-coordinate parameters."""
        raise NotImplementedError

    def drop(self, u: Array, *params: Array) -> Array:
        raise NotImplementedError

    def factor(self, u: Array, *params: Array) -> Array:
        return 1 - self.drop(u, *params)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return reduce_coordinates(self.factor, *self.operands(A, B), product=True)

    def gaps(self, A: Coordinates, B: Coordinates) -> Array:
        term = lambda *args: jnp.log1p(-jnp.minimum(self.drop(*args), 0.5))
        log = reduce_coordinates(term, *self.operands(A, B))
        return 2 * jnp.where(log > -0.5, -jnp.expm1(log), 1 - self.block(A, B))


class Laplace(PositiveStationary):
    """`exp(-sum(abs(s - t) / lengthscale))`. For the Euclidean norm use `Matern(nu=0.5)`."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        return -reduce_coordinates(
            lambda u, scale: magnitude(u) * scale, A, B, 1 / self.lengthscale
        )

    @property
    def has_cusp(self) -> bool:
        return True

    def frequencies(self, key: Array, number: int, dim: int) -> Array:
        """Draws from the kernel's spectral measure."""
        return jax.random.cauchy(key, (number, dim)) / self.lengthscale


def _one_number(held: Any, what: str, remedy: str) -> Callable[[Array], Array]:
    fn = release(held)
    return lambda u: scalar(jnp.squeeze(jnp.asarray(fn(u))), what, remedy)


class Cusps(NamedTuple):
    """Part of an embedding: 1 for each point if the kernel has a cusp in their dimension."""

    found: Array


class Bochner(Stationary):
    """`psi((s - t) / lengthscale)`, for a real characteristic function `psi` of a vector.

    Each call checks numerically that `psi` is 1 at 0, even, and positive semi-definite on probe
    points in the data's dimension. That is evidence, not proof.
    """

    psi: Any
    lengthscale: Array = hyperparameter(POSITIVE)

    def __init__(self, psi: Callable[[Array], Array], lengthscale: Any = 1.0):
        self.psi = hold_function(psi, "psi")
        self.lengthscale = lengthscale

    def _function(self) -> Callable[[Array], Array]:
        remedy = "It takes a vector u: reduce over the coordinates, as in jnp.prod(jnp.cos(u))."
        return _one_number(self.psi, "psi", remedy)

    def embed(self, X: Any) -> Any:
        A, psi = super().embed(X), jax.lax.stop_gradient(self)._function()
        n, dim = A.high.shape
        require_characteristic(psi, dim)
        return A, Cusps(jnp.broadcast_to(~is_smooth(psi, dim), n).astype(A.high.dtype))

    def diagonal(self, A: Any) -> Array:
        return super().diagonal(A[0])

    def block(self, A: Any, B: Any) -> Array:
        psi = self._function()

        def entry(a: Any, b: Any) -> Array:
            u = difference(a[0], b[0]) / self.lengthscale
            # Of u and -u, psi always sees the same one, so its roundings are symmetric too.
            u = jnp.where(u[jnp.argmax(u != 0)] < 0, -u, u)
            at_cusp = (a[1].found > 0) & jnp.all(u == 0)
            return jnp.where(at_cusp, 1, psi(jnp.where(at_cusp, 1, u)))

        return pairwise(entry, A, B)


class Polya(Separable):
    """`g(abs(s - t) / lengthscale)`, multiplied over the coordinates.

    By Polya's criterion this is a kernel if `g(0) = 1` and, from 0 on, `g` is continuous,
    non-negative, decreasing and convex. Each condition is checked numerically.
    """

    g: Any
    lengthscale: Array = hyperparameter(POSITIVE)

    def __init__(self, g: Callable[[Array], Array], lengthscale: Any = 1.0):
        self.g = hold_function(g, "g")
        self.lengthscale = lengthscale
        _check_polya(unwrap(self.g))

    def prepare(self) -> "Polya":
        require_polya(_profile(jax.lax.stop_gradient(self.g)))
        return self

    @property
    def has_cusp(self) -> bool:
        return True

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        return A, B, self.lengthscale

    def factor(self, u: Array, *params: Array) -> Array:
        t = jnp.where(u == 0, 1, jnp.abs(u)) / params[0]
        return jnp.where(u == 0, 1, jnp.where(jnp.isnan(u), jnp.nan, _profile(self.g)(t)))

    def drop(self, u: Array, *params: Array) -> Array:
        return 1 - self.factor(u, *params)


def _profile(g: Any) -> Callable[[Array], Array]:
    return jnp.vectorize(_one_number(g, "g", "It takes one non-negative number."))


@operation
def _check_polya(g: Any) -> None:
    require_polya(_profile(jax.lax.stop_gradient(g)))
