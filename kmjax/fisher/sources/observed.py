"""The observed information, and the search for kinks that would make it meaningless."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import Check
from kmjax._runtime.host import namespace, tile_size
from kmjax._runtime.operations import float64_operation, repeated
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.small import small_operation
from kmjax._runtime.tiling import count, sum_tiles, take
from kmjax._runtime.transforms import concrete, detached
from kmjax._tracing.programs import equations
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.matrices import KINK, Moments, information_of, summed
from kmjax.fisher.rows import hashed_noise
from kmjax.fisher.samples import Sample, Weights, centres, over_tiles, shares_of, without_data
from kmjax.fisher.sources.empirical import Empirical
from kmjax.fisher.summing import Information

# The Hessian explains the change in the mean score if it misses less than this share of it.
_EXPLAINED = 0.01
# A jump of the score stays as its interval is halved, and ends up as many times the whole change.
_HALVINGS, _JUMP = 24, 30


class Observed(Empirical):
    """Minus the mean Hessian of the log-density over the points `X`: the observed information.

    It needs no support, no sampler and no model of the censoring. theta must be at or near a
    maximum of the likelihood. `weights` says how many times each point occurs.

    Examples:
        >>> poisson = lambda mean, y: y * jnp.log(mean) - mean
        >>> round(float(km.information(km.Fisher(poisson, 4.0, km.Observed([2, 6])))[0, 0]), 4)
        0.25
    """

    def on(self, batch: Batch, weights: Weights = None) -> "Observed":
        return Observed(batch, weights)

    @property
    def is_random(self) -> bool:
        return False  # One point, such as a whole series, may have a Hessian of full rank.


def observed_information(problem: Problem, sample: Wide[Sample]) -> Wide[Information]:
    """The observed information of a sample, whatever the source of the problem."""
    size, plain = problem.model.size, without_data(problem)
    point = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), sample.value.points)
    points, shares = sample.value.points, shares_of(Wide(sample.value.weights))
    most = tile_size(count(points), 1)
    rows, together, _ = jax.eval_shape(lambda: _tile_shape(plain.model, Wide(point), most)).shape
    # Without a normaliser, each tile would repeat the work and the draws for the mean score.
    rows = rows if problem.normalized else count(points)

    def moments(
        plain: Problem, sample: Wide[Sample], basis: Wide[Array], step: Wide[Array]
    ) -> Wide[Moments]:
        part = repeated(_curvature, plain, basis, step, rows, together)
        return summed(over_tiles(part, Wide(sample.value.points), shares, rows))

    here, axes = Wide(to_device(np.zeros(size))), Wide(to_device(np.eye(size)))
    first = _with_squares(moments(plain, sample, axes, here), sample, None)
    plain, sample, shares = detached((plain, sample, shares))
    along = lambda basis: _with_squares(moments(plain, sample, basis, here), sample, basis)
    # The scores of distinct points sum to 0, so it takes more of them than parameters to span all.
    spans = _has_more_points(sample, size)
    found, whitener = information_of(problem, first, along, spans)
    halve = lambda x: _halved(x, moments(plain, sample, axes, Wide(x.value.step)))
    search = _begin(whitener, detached(first), sample, spans)
    while concrete(search.value.is_open):
        search = halve(search)
    if concrete(search.value.is_open) is None:
        search = jax.lax.while_loop(lambda search: search.value.is_open, halve, search)
    findings = found.value.findings
    checks = (*findings.checks, Check(search.value.is_smooth, KINK))
    return Wide(found.value._replace(findings=findings._replace(checks=checks)))


@float64_operation
def _tile_shape(model: Model, X: Wide[Points], most_rows: int) -> Array:
    """An empty array whose shape says how many points, and how many directions, to take at a time.

    They follow from the size of all that the log-density computes for one point and for two.
    """

    def numbers(rows: int) -> int:
        program = jax.make_jaxpr(model.log_probs)(take(X.value, np.zeros(rows, int)))
        results = (x.aval for step in equations(program.jaxpr) for x in step.outvars)
        return sum(math.prod(getattr(x, "shape", ())) for x in results)

    one, room = numbers(1), 4 * policy().tile_entries
    each = numbers(2) - one + model.size
    rows = min(max(room // each, 1), most_rows)
    return jnp.zeros((rows, min(max(4 * room // (one + rows * each), 1), model.size), 0))


@small_operation
def _has_more_points(sample: Wide[Sample], size: int) -> Array:
    return (sample.value.weights > 0).sum() > size


@small_operation
def _with_squares(
    moments: Wide[Moments], sample: Wide[Sample], basis: Wide[Array] | None
) -> Wide[Moments]:
    """The moments, with the mean square of the scores along the same basis, if any."""
    _, scores, weights = sample.value
    scores = scores if basis is None else scores @ basis.value
    return Wide(moments.value._replace(squares=weights * scores.T @ scores / weights.sum()))


@float64_operation
def _curvature(
    problem: Problem,
    basis: Wide[Array],
    step: Wide[Array],
    rows: int,
    together: int,
    X: Wide[Points],
    shares: Wide[Array],
) -> Wide[Moments]:
    """Some points' part of the mean Hessian and score along a `basis`, a `step` away from theta."""
    model, B = problem.model, basis.value
    theta, unravel = model.flat()

    def part(indices: Array, real: Array) -> tuple[Array, Array]:
        points, weights = take(X.value, indices), shares.value[indices] * real

        def mean_score(x: Array) -> Array:
            slope = jax.grad(lambda x: weights @ model.log_probs(points, unravel(x)))(x)
            moved = dataclasses.replace(problem, model=model.at(unravel(x)))
            return slope - (weights[:, None] * centres(moved, points)).sum(axis=0)

        if together == len(B):
            along = lambda column: jax.jvp(mean_score, (theta + step.value,), (column,))
            return jax.vmap(along, out_axes=(None, 0))(B.T)
        slope, change = jax.linearize(mean_score, theta + step.value)
        return slope, jax.lax.map(change, B.T, batch_size=together)

    slope, changes = sum_tiles(part, (theta, B), count(X), rows)
    return Wide(Moments(-changes @ B, slope @ B, jnp.zeros(()), jnp.zeros(())))


class _Search(NamedTuple):
    """A search along a line through theta for a jump of the mean score.

    Automatic differentiation misses such a jump, so the Hessian then fails to explain how the
    score changes. Of two neighbouring intervals, the one that it explains worse is halved. What
    is missed shrinks quickly if the score is smooth, and not at all at a jump.

    Attributes:
        direction: a step of one standard error.
        whitener: takes a score to units in which the Hessian at theta makes each entry change by 1.
        places: the ends and the middle of the interval, in units of `direction`.
        nodes: the whitened score at each place, and its slope.
        pending: which of the places is to be evaluated next, at `step` from theta.
    """

    direction: Array
    whitener: Array
    places: Array
    nodes: Array
    pending: Array
    step: Array
    turns: Array
    is_open: Array
    is_smooth: Array


def _node(whitener: Array, direction: Array, moments: Moments) -> Array:
    parts = [moments.mean_score, -moments.information @ direction]
    return namespace(whitener).stack(parts) @ whitener


@small_operation
def _begin(
    whitener: Wide[Array], moments: Wide[Moments], sample: Wide[Sample], has_spread: Array
) -> Wide[_Search]:
    W, xp, size = whitener.value, namespace(whitener.value), len(whitener.value)
    # The spread of the scores sets the error of an objective that is not scaled as a likelihood is.
    spread = xp.where(has_spread, xp.sum(W * (moments.value.squares @ W)) / size, 1)
    length = xp.sqrt(xp.maximum(spread, 1e-12) / (sample.value.weights.sum() * size))
    direction = length * W @ xp.sign(hashed_noise(xp.arange(size)))
    nodes = xp.stack([_node(W / length, direction, moments.value)] * 3)
    places, first, yes = xp.array([-1.0, 0, 1]), xp.zeros((), int), xp.array(True)
    return Wide(_Search(direction, W / length, places, nodes, first, -direction, first, yes, yes))


@small_operation
def _halved(wide: Wide[_Search], moments: Wide[Moments]) -> Wide[_Search]:
    """The search, once it has the `moments` at its pending place."""
    search, xp = wide.value, namespace(wide.value.places)
    node, is_new = (
        _node(search.whitener, search.direction, moments.value),
        np.arange(3) == search.pending,
    )
    places, nodes = search.places, xp.where(is_new[:, None, None], node, search.nodes)
    slopes = xp.diff(nodes[:, 0], axis=0) / xp.diff(places)[:, None]
    missed = xp.abs(slopes - (nodes[1:, 1] + nodes[:-1, 1]) / 2).max(axis=1)
    worse = xp.argmax(missed)
    halves = xp.array([0, 0, 1]) + worse
    # An end that lies outside theta's domain is drawn in, and the left end comes before the right.
    is_outside = ~xp.isfinite(node).all()
    is_ready = ~is_outside & (search.pending != 0)
    places = xp.where(is_outside & is_new, places / 4, places)
    places = xp.where(is_ready, (places[halves] + places[xp.array([0, 1, 1]) + worse]) / 2, places)
    pending = xp.where(is_outside, search.pending, xp.where(is_ready, 1, 2))
    is_done = (search.turns >= _HALVINGS) | (is_ready & (missed[worse] < _EXPLAINED))
    return Wide(
        search._replace(
            places=places,
            nodes=xp.where(is_ready, nodes[halves], nodes),
            pending=pending,
            step=places[pending] * search.direction,
            turns=search.turns + 1,
            is_open=~is_done,
            is_smooth=~(is_ready & (missed[worse] > _JUMP)),
        )
    )
