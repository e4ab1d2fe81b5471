"""The pieces of an adaptive rule: where a panel's nodes lie, and how it is halved.

Both schemes use closed rules with positive weights. A closed rule sees a jump anywhere in
its panel, and positive weights keep an integral of outer products positive semi-definite.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import legendre

TAIL_SPAN = 10.0
"""What lies past the last node is taken to be this many e-folds of the integrand there."""


class Panel(NamedTuple):
    """The box from `origin + start` to `origin + stop`; each field has one entry per axis.

    `start` and `stop` have one sign, and `start` is the nearer to zero. `start_tail` and
    `stop_tail` are zero unless that face is the end of the covered range. There they give the
    e-folds of integrand that count as missed.
    """

    origin: Array
    start: Array
    stop: Array
    start_tail: Array
    stop_tail: Array


class Grid(NamedTuple):
    """A panel's rule along each axis.

    Applied to weighted values, the rows of `null` estimate the error that halving would
    reduce, and `missed` the error that it would not.
    """

    nodes: Array
    log_weights: Array
    null: Array
    missed: Array


def _lobatto(order: int) -> tuple[np.ndarray, np.ndarray]:
    polynomial = legendre.Legendre.basis(order - 1)
    inner = np.sort(polynomial.deriv().roots().real)
    nodes = np.concatenate([[-1.0], inner, [1.0]])
    return (nodes + 1) / 2, 1 / (order * (order - 1) * polynomial(nodes) ** 2)


def _null_rules(nodes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The two highest polynomials that are orthonormal under a rule on [0, 1], at its nodes."""
    root = np.sqrt(weights / weights.sum())[:, None]
    basis, _ = np.linalg.qr(root * legendre.legvander(2 * nodes - 1, len(nodes) - 1))
    return (basis / root)[:, -2:].T


def _with_lookouts(
    nodes: np.ndarray, weights: np.ndarray, null: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add a weightless node past each end, so that a peak at an end shows as a local maximum."""
    return (
        np.pad(nodes, 1, mode="reflect", reflect_type="odd"),
        np.pad(weights, 1),
        np.pad(null, [(0, 0), (1, 1)]),
    )


def _resolution(panel: Panel) -> Array:
    """A few rounding errors of a coordinate in the panel."""
    return 16 * jnp.finfo(panel.stop.dtype).eps * (jnp.abs(panel.origin) + jnp.abs(panel.stop))


def _cut(panel: Panel, along: Array, middle: Array) -> tuple[Panel, Panel]:
    return (
        panel._replace(
            stop=jnp.where(along, middle, panel.stop),
            stop_tail=jnp.where(along, 0, panel.stop_tail),
        ),
        panel._replace(
            start=jnp.where(along, middle, panel.start),
            start_tail=jnp.where(along, 0, panel.start_tail),
        ),
    )


@dataclasses.dataclass(frozen=True)
class Geometric:
    """Gauss-Lobatto nodes in the logarithm of the distance from the panel's origin.

    Powers of that distance become exponentials, so one scheme serves heavy tails and
    singular ends, and a narrow panel is in effect linear.
    """

    order: int
    lookouts: bool

    def place(self, panel: Panel) -> Grid:
        """The rule on one panel."""
        unit, weights = _lobatto(self.order)
        null = _null_rules(unit, weights)
        if self.lookouts:
            unit, weights, null = _with_lookouts(unit, weights, null)
        origin, start, stop, start_tail, stop_tail = (field[:, None] for field in panel)
        table = functools.partial(jnp.asarray, dtype=start.dtype)
        first, last = table(unit == 0)[None], table(unit == 1)[None]
        width = stop - start
        span = jnp.log1p(width / start)
        offset = jnp.where(last > 0, stop, start + start * jnp.expm1(span * table(unit)[None]))
        # End nodes step inside, so that a jump exactly on a face needs no refinement.
        step = jnp.minimum(
            jnp.finfo(start.dtype).eps ** 0.5 * jnp.abs(width),
            16 * jnp.finfo(start.dtype).eps * (jnp.abs(origin) + jnp.abs(offset)),
        )
        step = jnp.sign(width) * jnp.minimum(step, jnp.abs(offset) / 1024)
        return Grid(
            nodes=origin + (offset + (first - last) * step),
            log_weights=jnp.log(table(weights)[None] * jnp.abs(span * offset)),
            null=jnp.broadcast_to(table(null), (len(start), *null.shape)),
            missed=(first * start_tail + last * stop_tail)
            / (span * table(weights[unit == 0])[None]),
        )

    def divisible(self, panel: Panel) -> Array:
        """For each axis, whether floating point can tell the nodes of the halves apart."""
        return jnp.abs(panel.stop - panel.start) > _resolution(panel)

    def split(self, panel: Panel, along: Array) -> tuple[Panel, Panel]:
        """The two halves of a panel along the marked axis."""
        size = jnp.sqrt(jnp.abs(panel.start)) * jnp.sqrt(jnp.abs(panel.stop))
        return _cut(panel, along, jnp.sign(panel.start) * size)


_ORDER = 16
_LEVELS = 63


@functools.cache
def _integer_rules() -> tuple[np.ndarray, ...]:
    """For each k, a rule on integers that sums polynomials over 0, ..., 2^k - 1 exactly."""
    rules = []
    degree = np.arange(1.0, _ORDER)
    for level in range(_LEVELS):
        count = max(2.0**level, _ORDER)
        # The recurrence of the polynomials that are orthonormal on equally spaced points.
        step = degree * np.sqrt((1 - (degree / count) ** 2) / (4 * degree**2 - 1))
        gauss = np.linalg.eigvalsh(np.diag(step, 1), UPLO="U")
        nodes = np.round((gauss / gauss[-1] + 1) / 2 * (count - 1))
        centred = (2 * nodes + 1) / count - 1
        basis = [np.ones(_ORDER), centred / step[0]]
        for k in range(1, _ORDER - 1):
            basis.append((centred * basis[k] - step[k - 1] * basis[k - 1]) / step[k])
        weights = np.linalg.solve(np.array(basis), count * np.eye(_ORDER)[0])
        rules.append(_with_lookouts(nodes, weights, _null_rules(nodes / (count - 1), weights)))
    return tuple(np.array(part) for part in zip(*rules, strict=True))


class Dyadic:
    """Runs of 2^k integers from `start` up to but without `stop`.

    A run of 16 is summed term by term, and a longer one by interpolation through 16 of its
    terms. Splitting the last run appends the next octave, so the range grows on demand.
    """

    def place(self, panel: Panel) -> Grid:
        """The rule on one run."""
        level = jnp.round(jnp.log2(panel.stop - panel.start)).astype(int)
        offsets, weights, null = (
            jnp.asarray(table, panel.start.dtype)[level] for table in _integer_rules()
        )
        # A complete sum has only the round-off of its terms, which grows like that of a
        # log-factorial. Roughness counts as error only where round-off could explain it.
        round_off = 20 * jnp.finfo(weights.dtype).eps * panel.stop * jnp.log(panel.stop)
        is_complete = panel.stop - panel.start <= _ORDER
        null *= jnp.where(is_complete, jnp.minimum(round_off, 1) ** 2, 1)[:, None, None]
        tail = jnp.zeros_like(weights).at[:, -2].set(panel.stop_tail * panel.stop / weights[:, -2])
        return Grid(
            nodes=jnp.maximum(panel.start[:, None] + offsets, 0),
            log_weights=jnp.log(weights),
            null=jnp.concatenate([null, tail[:, None]], axis=1),
            missed=jnp.zeros_like(weights),
        )

    def divisible(self, panel: Panel) -> Array:
        """Whether the run can be halved or, if it is the last, extended."""
        halves = panel.stop - panel.start > jnp.maximum(_ORDER, _resolution(panel))
        fits_integer = panel.stop < 2.0 ** (jnp.finfo(panel.stop.dtype).bits - 2)
        return jnp.where(panel.stop_tail > 0, fits_integer, halves)

    def split(self, panel: Panel, along: Array) -> tuple[Panel, Panel]:
        """The two halves of a run, or the last run and the octave after it."""
        is_last = panel.stop_tail > 0
        middle = jnp.where(is_last, panel.stop, (panel.start + panel.stop) / 2)
        return _cut(panel._replace(stop=jnp.where(is_last, 2, 1) * panel.stop), along, middle)
