"""Kernels of the Euclidean distance."""

import math
import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates, squared_distances
from kmjax._linalg.special import horner, log1p_minus, with_slope
from kmjax._runtime.transforms import detached, safe_sqrt, tangent_only
from kmjax.kernel import Kernel
from kmjax.kernels.matern_function import CLOSED_FORMS, log_matern, matern_table
from kmjax.params.domains import POSITIVE, Domain, hyperparameter, number, unwrap
from kmjax.plans.base import Plan, Traits
from kmjax.plans.stationary import Radial, Stationary


def require_single(k: Kernel, name: str) -> None:
    """Raise unless the field `name` of `k` holds one number."""
    if shape := np.shape(unwrap(getattr(k, name))):
        raise ValueError(f"{type(k).__name__}.{name} must be one number, got shape {shape}.")


def require_order(order: Any, highest: int, name: str) -> int:
    """`order`, checked to be a whole number from 0 to `highest`."""
    if order not in range(highest + 1):
        raise ValueError(f"{name} must be one of {list(range(highest + 1))}, got {order!r}.")
    return int(order)


def _gamma_mixture(key: Array, shape: tuple[int, int], order: Any, power: float) -> Array:
    """Normal vectors, each times a power of a gamma variable of this order and of mean 1."""
    first, second = jax.random.split(key)
    order = jnp.asarray(order, jnp.float32)
    log_gamma = jax.random.loggamma(second, order, (shape[0], 1), jnp.float32) - jnp.log(order)
    return jax.random.normal(first, shape, jnp.float32) * jnp.exp(
        jnp.minimum(power * log_gamma, 40)
    )


class RBF(Kernel):
    """`exp(-r^2 / 2)` with `r = norm((s - t) / lengthscale)`.

    `lengthscale` is one number or one per coordinate.
    """

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)

    def _plan(self) -> Plan:
        return _Gaussian(self.lengthscale)


class _Gaussian(Radial):
    def log_profile(self, r2: Array) -> Array:
        return -0.5 * r2

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.normal(key, shape, jnp.float32) / self.lengthscale


class RationalQuadratic(Kernel):
    """`(1 + r^2 / (2 alpha))^-alpha` with `r = norm((s - t) / lengthscale)`."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)
    alpha: Array = hyperparameter(POSITIVE, default=1.0)

    def __check_init__(self) -> None:
        require_single(self, "alpha")

    def _plan(self) -> Plan:
        return _Rational(self.lengthscale, self.alpha)


class _Rational(Radial):
    alpha: Array

    def log_profile(self, r2: Array) -> Array:
        return -self.alpha * jnp.log1p(r2 * (0.5 / self.alpha))

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return _gamma_mixture(key, shape, self.alpha, 0.5) / self.lengthscale


@jax.tree_util.register_static
class _Closed(float):
    """An order with a closed form. It is no leaf, so that compiled code knows it."""


def _order(nu: Any) -> Any:
    return (
        _Closed(nu)
        if isinstance(nu, numbers.Real) and nu in (*CLOSED_FORMS, math.inf)
        else number(nu)
    )


class Matern(Kernel):
    """`2^(1 - nu) / gamma(nu) x^nu K_nu(x)` with `x = sqrt(2 nu) norm((s - t) / lengthscale)`.

    `nu` is any positive number, and is trained only if it is marked, as in `nu=Positive(1.5)`.
    Given as a plain number, 1/2, 3/2, 5/2 and infinity take their closed forms, which are faster.
    """

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)
    nu: Any = eqx.field(
        default=1.5,
        converter=_order,
        metadata={"domain": Domain(lower=0.0, positive=True, trained="if marked")},
    )

    def __check_init__(self) -> None:
        require_single(self, "nu")

    def _plan(self) -> Plan:
        if not isinstance(self.nu, _Closed):
            return _TabulatedMatern(self.lengthscale, self.nu, matern_table(self.nu))
        if self.nu == math.inf:
            return _Gaussian(self.lengthscale)
        return _ClosedMatern(self.lengthscale, self.nu)


class _Matern(Radial):
    nu: Any

    @property
    def traits(self) -> Traits:
        return super().traits._replace(smooth=self.nu > 1)

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return _gamma_mixture(key, shape, 1.0 * self.nu, -0.5) / self.lengthscale


class _ClosedMatern(_Matern):
    def profile(self, r2: Array) -> Array:
        return CLOSED_FORMS[self.nu].value(r2, jnp.sqrt(detached(r2)))

    def unscaled_profile(self, squares: Array) -> Array:
        # The root comes before the scale, so that XLA takes one for all terms of a sum.
        r = jnp.sqrt(detached(squares)) * detached(1 / self.lengthscale)
        return CLOSED_FORMS[self.nu].value(squares * self.lengthscale**-2, r)

    def log_profile(self, r2: Array) -> Array:
        return CLOSED_FORMS[self.nu].log(r2)


class _TabulatedMatern(_Matern):
    table: Array

    def log_profile(self, r2: Array) -> Array:
        return log_matern(self.table, self.nu, r2)


class Wendland(Kernel):
    """Wendland's piecewise polynomial in `r = norm((s - t) / lengthscale)`, 0 from `r = 1` on.

    With `order` 0, 1, 2 or 3 it has `2 * order` continuous derivatives. It is the polynomial of
    least degree that is valid in the points' own dimension.
    """

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)
    order: int = eqx.field(
        default=1, static=True, converter=lambda order: require_order(order, 3, "Wendland.order")
    )

    def _plan(self) -> Plan:
        return _Wendland(self.lengthscale, self.order)


class _Wendland(Stationary):
    lengthscale: Array
    order: int = eqx.field(static=True)

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, smooth=self.order > 0)

    def _parts(self, A: Coordinates, B: Coordinates) -> tuple[Array, int]:
        base = A.high.shape[1] // 2 + self.order + 1
        return squared_distances(A, B, 1 / self.lengthscale), base

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return _wendland(*self._parts(A, B), self.order)

    def squared_distances(self, A: Coordinates, B: Coordinates) -> Array:
        r2, base = self._parts(A, B)
        near = jnp.minimum(safe_sqrt(r2), 0.5)
        # The linear terms of the two factors' logarithms cancel, unless the order is 0.
        log = (base + self.order) * (log1p_minus(-near) if self.order else jnp.log1p(-near))
        if self.order:
            curved = near**2 * horner([*_wendland_factor(base, self.order)[2:], 0], near)
            log += log1p_minus((base + self.order) * near + curved) + curved
        drop = 1 - _wendland(r2, base, self.order)
        value = jnp.where(r2 < 0.2, -jnp.expm1(log), drop)
        # The derivatives at 0 are those of `drop`: the square root above spoils them.
        return 2 * (jax.lax.stop_gradient(value) + tangent_only(drop))


def _wendland_factor(base: int, order: int) -> list[float]:
    """The coefficients of the polynomial that multiplies `(1 - r)^(base + order)`."""
    a, b, c, d = base + 1, base + 2, base + 3, base + 5
    cubic = [1, c, (2 * c * c - 3) / 5, a * c * d / 15]
    return ([1.0], [1.0, a], [1, b, a * c / 3], cubic)[order]


def _wendland(r2: Array, base: int, order: int) -> Array:
    def value(r2: Array) -> Array:
        # XLA may repeat r2 with other round-off, so that only a test of its root is consistent.
        outside = (r := safe_sqrt(r2)) >= 1
        r = jnp.where(outside, 0, r)
        fall = jnp.exp((base + order) * jnp.log1p(-r))
        return jnp.where(outside, 0, fall * horner(_wendland_factor(base, order), r))

    if not order:
        return value(r2)
    rate = (base + 2 * order - 1) * (base + 2 * order) / (4 * order - 2)
    return with_slope(value, lambda r2: -rate * _wendland(r2, base, order - 1))(r2)
