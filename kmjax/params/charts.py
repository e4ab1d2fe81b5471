"""For each kind of constraint, the way from a value to unconstrained real numbers, and back."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.precision import callers_type
from kmjax.params.domains import Leaf


class Chart(abc.ABC):
    """The free coordinates of one leaf. Any real values of them keep its constraint."""

    def __init__(self, leaf: Leaf):
        self.value, self.domain = leaf.value, leaf.domain
        # Float64 work may have widened the leaf, but its values must fit the caller's type.
        self.kept_type = min(leaf.value.dtype, callers_type(), key=lambda dtype: dtype.itemsize)
        self.largest = float(jnp.finfo(self.kept_type).max)

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds of the entries in the type in which they are kept, rounded inwards."""
        low, high = np.broadcast_arrays(self.domain.lower, self.domain.upper)
        lower, upper = low.astype(self.kept_type), high.astype(self.kept_type)
        return (
            np.where(lower < low, np.nextafter(lower, upper), lower),
            np.where(upper > high, np.nextafter(upper, lower), upper),
        )

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether minus infinity, and whether plus infinity, stands for a bound of the constraint.

        A coordinate with such an end is a log or a logit.
        """
        return np.isfinite(self.bounds[0]), np.isfinite(self.bounds[1])

    @property
    def reach(self) -> np.ndarray:
        """The size of the coordinates beyond which their values would underflow or overflow."""
        return np.where(np.logical_or(*self.ends), 0.9 * np.log(self.largest), self.largest**0.9)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the coordinates."""

    @abc.abstractmethod
    def free(self, margin: float) -> Array:
        """The coordinates of the leaf, from a share `margin` inside if it is on a bound."""

    @abc.abstractmethod
    def natural(self, u: Array) -> Array:
        """The value that the coordinates `u` stand for."""

    def kept(self, value: Array) -> Array:
        """A value of float64 work, such that it keeps its constraint in the caller's type."""
        return value


class _Entries(Chart):
    """An entry with one bound is the log of its distance from it, and one with two is a logit.

    An infinite entry stays as it is.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    def free(self, margin: float) -> Array:
        x = self.value
        if not self.domain.bounded:
            return jnp.where(jnp.isinf(x), 0, x)
        lower, upper = (bound.astype(x.dtype) for bound in self.bounds)

        def log_gap(gap: Array, bound: np.ndarray) -> Array:
            inset = margin * np.minimum(upper - lower, np.where(bound == 0, 1, np.abs(bound)))
            return jnp.log(jnp.where(np.isinf(bound), 1, jnp.where(gap <= 0, inset, gap)))

        open_ended = np.isinf(lower) & np.isinf(upper)
        return jnp.where(open_ended, x, log_gap(x - lower, lower) - log_gap(upper - x, upper))

    def natural(self, u: Array) -> Array:
        if not self.domain.bounded:
            return jnp.where(jnp.isinf(self.value), self.value, u)
        lower, upper = (bound.astype(self.value.dtype) for bound in self.bounds)
        below, above = self.ends
        low, high = np.where(below, lower, 0), np.where(above, upper, 0)
        if below.all() and not above.any():
            return jnp.exp(u) + low
        gap = lambda v: jnp.where(below & above, (high - low) * jax.nn.sigmoid(v), jnp.exp(v))
        from_below = below & (~above | (u < 0))
        v = jnp.where(below | above, u, 0)
        return jnp.where(below | above, jnp.where(from_below, low + gap(v), high - gap(-v)), u)


class _Sticks(Chart):
    """Each weight but the last is the logit of its share of what the earlier ones have left.

    A weight that goes to 0 then moves one coordinate alone.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.value.shape[:-1], self.value.shape[-1] - 1)

    def free(self, margin: float) -> Array:
        weights = jnp.where(self.value > 0, self.value, margin / self.value.shape[-1])
        later = jax.lax.cumsum(weights[..., 1:], weights.ndim - 1, reverse=True)
        return jnp.log(weights[..., :-1]) - jnp.log(later)

    def natural(self, u: Array) -> Array:
        zero = jnp.zeros((*u.shape[:-1], 1), u.dtype)
        log_left = jnp.concatenate([zero, jax.nn.log_sigmoid(-u).cumsum(axis=-1)], axis=-1)
        return jnp.exp(log_left + jnp.concatenate([jax.nn.log_sigmoid(u), zero], axis=-1))


class _Factor(Chart):
    """A matrix is the lower triangle of its Cholesky factor, row by row.

    A definite matrix has logs on the diagonal of that factor. Its own diagonal is raised by a few
    roundings, so that it stays definite however small those become.
    """

    def __init__(self, leaf: Leaf):
        super().__init__(leaf)
        size = self.value.shape[-1]
        self.rows, self.columns = np.tril_indices(size)
        self.is_log = (self.rows == self.columns) & self.domain.positive
        self.identity = np.eye(size, dtype=self.value.dtype)
        self.rounding = size * float(jnp.finfo(self.kept_type).eps)
        self.lift = (
            1 + self.identity * 2 * size * jnp.finfo(self.value.dtype).eps * self.domain.positive
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.value.shape[:-2], len(self.rows))

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        return self.is_log, np.zeros_like(self.is_log)

    @property
    def reach(self) -> np.ndarray:
        return np.where(self.is_log, 0.4 * np.log(self.largest), self.largest**0.4)

    def _at_unit_diagonal(self, M: Array) -> tuple[Array, Array, Array]:
        """The roots of the diagonal, `M` divided by them, and its least eigenvalue."""
        diagonal = jnp.diagonal(M, axis1=-2, axis2=-1)
        size = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.where(M.any(), diagonal.max(), 1)))
        unit = M / size[..., None] / size[..., None, :]
        return size[..., None], unit, jnp.linalg.eigvalsh(unit)[..., :1, None]

    def free(self, margin: float) -> Array:
        size, unit, least = self._at_unit_diagonal(self.value / self.lift)
        slack = 20 * self.rounding
        shift = jnp.where(least > slack, 0, max(margin, slack)) * self.identity
        entries = (size * jnp.linalg.cholesky(unit + shift))[..., self.rows, self.columns]
        return jnp.where(self.is_log, jnp.log(jnp.where(self.is_log, entries, 1)), entries)

    def natural(self, u: Array) -> Array:
        entries = jnp.where(self.is_log, jnp.exp(jnp.where(self.is_log, u, 0)), u)
        factor = jnp.zeros_like(self.value).at[..., self.rows, self.columns].set(entries)
        M = jnp.matmul(factor, factor.mT, precision="highest")
        return (M + M.mT) / 2 * self.lift

    def kept(self, value: Array) -> Array:
        if not self.domain.positive:
            return value
        lacking = jnp.maximum(2 * self.rounding - self._at_unit_diagonal(value)[2], 0)
        return value * (1 + lacking * self.identity)


def chart(leaf: Leaf) -> Chart:
    """The chart of a trained leaf."""
    if leaf.domain.semidefinite:
        return _Factor(leaf)
    return _Sticks(leaf) if leaf.domain.simplex else _Entries(leaf)
