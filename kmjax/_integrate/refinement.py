"""Adaptive refinement of panels until a density and two moments of a probe have converged.

Every magnitude is held relative to its own panel, so neither the normalisation of the
density nor the scale of a probe component matters. The best node seen so far always has a
relative error near one, so the same refinement also climbs to mass that no node has hit yet.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._integrate.panels import Dyadic, Geometric, Panel

_HALVED = 4
_BATCH = 2 * _HALVED
_SEARCH_ROUNDS = 300
_MAX_ROUNDS = 500


class Rule(NamedTuple):
    """Nodes and weights with `sum(exp(log_weights + log_f(nodes)) * g(nodes))` near `∫ f g`.

    Attributes:
        nodes: Points at which `log_f` and the probe are finite, if there are any.
        log_weights: `-inf` in unused slots, which repeat the heaviest node.
        log_mass: The logarithm of the integral of f; `-inf` if no mass was found.
        scales: The root mean square of each probe component.
        errors: The estimated error of the mass, then of the first two moments of each probe
            component, relative to the mass and to that component's second moment.
        truncation: The part of `errors` due to mass past the range of floating point: a tail
            that does not decay, or a singularity too strong to resolve.
        undefined: The share of the mass that was left out because the probe is not finite.
        atom: An end of the interval at which f holds a probability of its own, or NaN. Only a
            caller that knows f to be a model can tell, and sets it.
    """

    nodes: Array
    log_weights: Array
    log_mass: Array
    scales: Array
    errors: Array
    truncation: Array
    undefined: Array
    atom: Array | float = np.nan

    @property
    def error(self) -> Array:
        """The largest estimated relative error; infinite if no mass was found."""
        return jnp.maximum(self.errors.max(-1), self.undefined)


class _Survey(NamedTuple):
    """What the nodes of one panel showed, for the components (1, probe).

    Component j is in units of `exp(log_peak / 2 + log_scale[j])`, and its moments in the
    square of that.
    """

    nodes: Array
    log_weights: Array
    importance: Array
    log_peak: Array
    log_scale: Array
    moments: Array
    first_errors: Array
    second_errors: Array
    missed: Array
    log_undefined: Array
    suspect: Array


class _Slot(NamedTuple):
    """A panel and its survey; `surveyed` is 0 until the survey has been made."""

    panel: Panel
    survey: _Survey
    surveyed: Any


class _Totals(NamedTuple):
    """Each panel's squared unit and its errors by axis, as shares of the sums over all panels."""

    share: Array
    errors: Array
    log_mass: Array
    scales: Array


class _State(NamedTuple):
    table: Array
    queue: tuple[Any, Any]
    totals: _Totals
    rounds: Any


def negligible(dtype: jnp.dtype) -> float:
    """The share of a moment that may be dropped."""
    return 1e-3 * float(jnp.finfo(dtype).eps)


def _finite_or_zero(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _mesh(per_axis: Array) -> Array:
    return jnp.stack(jnp.meshgrid(*per_axis, indexing="ij"), -1).reshape(-1, len(per_axis))


def _survey(
    evaluate: Callable[[Array], tuple[Array, Array]],
    scheme: Geometric | Dyadic,
    suspect: Callable[[Panel, Array], Array],
    panel: Panel,
) -> _Survey:
    grid = scheme.place(panel)
    dim, order = grid.nodes.shape
    nodes, log_weights = _mesh(grid.nodes), _mesh(grid.log_weights).sum(1)
    log_f, probe = jax.lax.stop_gradient(jax.vmap(evaluate)(nodes))
    log_f = jnp.where(jnp.isfinite(log_f), log_f, -jnp.inf).astype(nodes.dtype)
    defined = jnp.isfinite(probe).all(1)
    log_terms = jnp.where(defined, log_weights + log_f, -jnp.inf)
    log_peak = log_terms.max()
    root = jnp.exp((log_terms - _finite_or_zero(log_peak)) / 2)[:, None]
    columns = jnp.concatenate([root, root * _finite_or_zero(probe).astype(root.dtype)], axis=1)
    scale = jnp.abs(columns).max(0, keepdims=True)
    columns = _finite_or_zero(columns / scale)
    squares = columns**2

    values = jnp.concatenate([root * columns, squares], axis=1).reshape((order,) * dim + (-1,))
    marginals = jnp.stack([values.sum([a for a in range(dim) if a != i]) for i in range(dim)])
    residuals = (grid.null[..., None] * marginals[:, None]).sum(2)
    first_errors, second_errors = jnp.split(jnp.linalg.norm(residuals, axis=1), 2, axis=1)
    return _Survey(
        nodes=nodes,
        log_weights=log_weights,
        importance=squares.max(1),
        log_peak=log_peak,
        log_scale=jnp.log(scale[0]),
        moments=squares.sum(0),
        first_errors=first_errors,
        second_errors=second_errors,
        missed=(grid.missed[..., None] * jnp.split(marginals, 2, axis=2)[1]).sum((0, 1)),
        log_undefined=jax.nn.logsumexp(log_weights + log_f, where=~defined),
        suspect=suspect(panel, log_f).astype(log_f.dtype),
    )


def _total(surveys: _Survey) -> _Totals:
    log_peak = jnp.where(surveys.moments[:, 0] > 0, surveys.log_peak, -jnp.inf)
    log_unit = log_peak[:, None] / 2 + surveys.log_scale
    log_largest = _finite_or_zero(log_unit.max(0, keepdims=True))
    unit = jnp.exp(log_unit - log_largest)
    sums = (unit**2 * surveys.moments).sum(0, keepdims=True)
    unit = _finite_or_zero(unit / jnp.sqrt(sums))[:, None]
    errors = unit * jnp.maximum(unit * surveys.second_errors, unit[..., :1] * surveys.first_errors)
    scales = jnp.exp(log_largest[0, 1:] - log_largest[0, 0]) * jnp.sqrt(sums[0, 1:] / sums[0, 0])
    return _Totals(unit[:, 0] ** 2, errors, 2 * log_largest[0, 0] + jnp.log(sums[0, 0]), scales)


def _unstack(stacked: Any) -> Panel:
    return Panel(*(stacked[:, field] for field in range(len(Panel._fields))))


def _may_leak(panels: Panel, share: Array, target: float) -> Array:
    """The axes along which a seemingly empty box is much wider than a neighbour that has mass.

    A thin ridge can pass from the neighbour into such a box between the nodes of its face.
    """
    ends = panels.origin + panels.start, panels.origin + panels.stop
    low, high = jnp.minimum(*ends).T[:, :, None], jnp.maximum(*ends).T[:, :, None]
    overlap = jnp.minimum(high, high.mT) - jnp.maximum(low, low.mT)
    slack = 1e-3 * (high - low).mT
    cliff = (share[None] > target) & (share[:, None] < 1e-4 * share[None])
    coarse = (overlap > slack) & (high - low > 4 * (high - low).mT)
    touching = functools.reduce(jnp.logical_and, overlap >= -slack)
    return (coarse & (cliff & touching)[None]).any(2).T


def _plan(
    slots: _Slot, totals: _Totals, scheme: Geometric | Dyadic, target: float, rounds: Array
) -> tuple[Array, Array]:
    """The panels to survey next, stacked, and their slots; an index past the end means none.

    Waiting panels come first. After that the worst are halved, and the new halves take
    slots that are free or negligible.
    """
    size, dim = slots.panel.start.shape
    divisible = jax.vmap(scheme.divisible)(slots.panel)
    errors = jnp.where(divisible[..., None], totals.errors, 0)
    overall = jnp.linalg.norm(errors, axis=(0, 1), keepdims=True)
    # Ranking by share of a component's error keeps a component that is only round-off,
    # whose error is spread thinly, from starving the others.
    urgency = jnp.where(overall > target, errors / overall, 0).max(2)
    share, suspect = totals.share.max(1), slots.survey.suspect > 0
    if dim > 1:
        suspect |= _may_leak(slots.panel, share, target)
    urgency = jnp.where(suspect & divisible & (rounds < _SEARCH_ROUNDS), urgency + 1, urgency)
    is_waiting = (slots.panel.start != slots.panel.stop).all(1) & (slots.surveyed == 0)
    worst = jnp.where(is_waiting, jnp.inf, urgency.max(1)).astype(jnp.float32)
    most, chosen = jax.lax.top_k(worst, _BATCH)
    bar = 0.2 * jnp.minimum(most[0], 1)
    worth = jnp.where(worst > bar, jnp.inf, jnp.where(slots.surveyed == 0, -1, share))
    least, spare = jax.lax.top_k(-worth.astype(jnp.float32), _HALVED)

    panels = jnp.stack(slots.panel, 1)[chosen]
    along = jnp.arange(dim)[None] == urgency[chosen[:_HALVED]].argmax(1)[:, None]
    pair = jax.vmap(scheme.split)(_unstack(panels[:_HALVED]), along)
    halves = jnp.concatenate([jnp.stack(half, 1) for half in pair])
    fits = (most[:_HALVED] > bar) & (-least < negligible(share.dtype))
    homes = jnp.where(jnp.tile(fits, 2), jnp.concatenate([chosen[:_HALVED], spare]), size)
    waits = jnp.isinf(most)
    return (
        jnp.where(waits[0], panels, halves),
        jnp.where(waits[0], jnp.where(waits, chosen, size), homes),
    )


def _collect(slots: _Slot, totals: _Totals) -> Rule:
    surveys = slots.survey
    importance = (totals.share.max(1, keepdims=True) * surveys.importance).ravel()
    nodes = surveys.nodes.reshape(len(importance), -1)
    used = importance > negligible(importance.dtype)
    truncation = (totals.share * surveys.missed).sum(0)
    # The errors of separate panels are mostly round-off, and add as independent errors do.
    errors = jnp.linalg.norm(totals.errors, axis=(0, 1)) + truncation
    undefined = jax.nn.logsumexp(surveys.log_undefined, where=slots.surveyed > 0)
    return Rule(
        nodes=jnp.where(used[:, None], nodes, nodes[importance.argmax()][None]),
        log_weights=jnp.where(used, surveys.log_weights.ravel(), -jnp.inf),
        log_mass=totals.log_mass,
        scales=totals.scales,
        errors=jnp.where(jnp.isfinite(totals.log_mass), errors, jnp.inf),
        truncation=truncation,
        undefined=jnp.nan_to_num(jax.nn.sigmoid(undefined - totals.log_mass)),
    )


def refine(
    evaluate: Callable[[Array], tuple[Array, Array]],
    scheme: Geometric | Dyadic,
    panels: Panel,
    suspect: Callable[[Panel, Array], Array],
    *,
    size: int,
    target: float,
) -> Rule:
    """A rule made by halving the worst of at most `size` panels until the errors meet `target`.

    Args:
        evaluate: Maps a point of shape `(d,)` to its log-density and its probe vector.
        scheme: Places the nodes of a panel and halves it.
        panels: The first partition, stacked along axis 0. Empty panels are skipped.
        suspect: Given a panel and the log-density at its nodes, marks the axes along which
            it must be halved whatever its error, because it may hide a peak.
        size: The number of panels that can be held.
        target: The relative error at which to stop.
    """
    survey = jax.jit(jax.vmap(functools.partial(_survey, evaluate, scheme, suspect)))
    first = jax.lax.stop_gradient(jnp.stack(panels, 1))
    size, dtype = max(size, len(first)), first.dtype
    idle = np.zeros((_BATCH, *first.shape[1:]), dtype), np.full(_BATCH, size, np.int32)
    shapes = _Slot(_unstack(idle[0]), survey.eval_shape(_unstack(idle[0])), idle[0][:, 0, 0])
    blank = jax.tree.map(lambda a: np.zeros(a.shape[1:], dtype), shapes)

    # One table in place of many arrays compiles to far fewer kernels.
    row, unravel = ravel_pytree(blank)
    pack, unpack = jax.vmap(lambda slot: ravel_pytree(slot)[0]), jax.vmap(unravel)
    first = first.reshape(len(first), -1)
    table = jnp.pad(first, [(0, size - len(first)), (0, len(row) - first.shape[1])])

    def advance(state: _State) -> _State:
        panels, homes = _unstack(state.queue[0]), state.queue[1]
        found = _Slot(panels, survey(panels), jnp.ones(_BATCH, dtype))
        table = state.table.at[homes].set(pack(found), mode="drop")
        slots = unpack(table)
        totals = _total(slots.survey)
        return _State(
            table, _plan(slots, totals, scheme, target, state.rounds), totals, state.rounds + 1
        )

    def is_busy(state: _State) -> Array:
        return ((state.queue[1] < size).any() | (state.rounds == 0)) & (state.rounds < _MAX_ROUNDS)

    totals = jax.eval_shape(lambda table: _total(unpack(table).survey), table)
    totals = jax.tree.map(lambda a: np.zeros(a.shape, dtype), totals)
    state = jax.lax.while_loop(is_busy, advance, _State(table, idle, totals, 0))
    return _collect(unpack(state.table), state.totals)
