"""The observed information, and the search for kinks that would make it meaningless."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import Check
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.tiling import count, sum_tiles, take
from kmjax._runtime.transforms import concrete, detached
from kmjax.data.batches import Batch
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.matrices import KINK, Moments, information_of, summed
from kmjax.fisher.rows import hashed_noise
from kmjax.fisher.samples import (
    Tile,
    Weights,
    centres,
    numbers_computed,
    rows_per_call,
    total_weight,
    without_data,
)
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


def observed_information(
    problem: Problem, tiles: list[Wide[Tile]], X: Batch, weights: Weights
) -> Wide[Information]:
    """The observed information of a sample, whatever the source of the problem, from its tiles."""
    size, total, plain = problem.model.size, total_weight(X, weights), without_data(problem)
    # The scores of distinct points sum to 0, so it takes more of them than parameters to span all.
    distinct = count(X) if weights is None else (weights > 0).sum()

    def moments(
        basis: Wide[Array], step: Wide[Array], plain: Problem, tiles: list[Wide[Tile]]
    ) -> Wide[Moments]:
        return summed(_moments(plain, tile, basis, step, total) for tile in tiles)

    here, identity = Wide(to_device(np.zeros(size))), Wide(to_device(np.eye(size)))
    first = moments(identity, here, plain, tiles)
    plain, tiles = detached((plain, tiles))
    found, whitener = information_of(
        problem,
        first,
        lambda basis: moments(basis, here, plain, tiles),
        np.bool(True) & (distinct > size),
    )
    at = functools.partial(moments, identity, plain=plain, tiles=tiles)

    def halve(search: Wide[_Search]) -> Wide[_Search]:
        return _halved(search, at(Wide(search.value.step)))

    search = _begin(whitener, detached(first), detached(total), distinct > size)
    while concrete(search.value.is_open):
        search = halve(search)
    if concrete(search.value.is_open) is None:
        search = jax.lax.while_loop(lambda search: search.value.is_open, halve, search)
    findings = found.value.findings
    checks = (*findings.checks, Check(search.value.is_smooth, KINK))
    return Wide(found.value._replace(findings=findings._replace(checks=checks)))


@float64_operation
def _moments(
    problem: Problem, tile: Wide[Tile], basis: Wide[Array], step: Wide[Array], total: Array
) -> Wide[Moments]:
    """A tile's part of the moments along a `basis`, with the Hessian a `step` away from theta."""
    model, (X, scores, weights), B = problem.model, tile.value, basis.value
    theta, unravel = model.flat()
    weights = weights / total

    def part(indices: Array, real: Array) -> tuple[Array, Array]:
        points, shares = take(X, indices), weights[indices] * real

        def mean_score(x: Array) -> Array:
            slope = jax.grad(lambda x: shares @ model.log_probs(points, unravel(x)))(x)
            moved = dataclasses.replace(problem, model=model.at(unravel(x)))
            return slope - (shares[:, None] * centres(moved, points)).sum(axis=0)

        slope, change = jax.linearize(mean_score, theta + step.value)
        work = numbers_computed(model.log_probs, points)
        together = min(max(16 * policy().tile_entries // work, 1), len(B))
        return slope, jax.lax.map(change, B.T, batch_size=together)

    rows = rows_per_call(model, X) if problem.normalized else count(X)
    slope, changes = sum_tiles(part, (theta, B), count(X), rows)
    along = scores @ B
    return Wide(Moments(-changes @ B, slope @ B, weights * along.T @ along, jnp.zeros(())))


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
    return jnp.stack([moments.mean_score, -moments.information @ direction]) @ whitener


@float64_operation
def _begin(
    whitener: Wide[Array], moments: Wide[Moments], total: Array, has_spread: bool
) -> Wide[_Search]:
    W, size = whitener.value, len(whitener.value)
    # The spread of the scores sets the error of an objective that is not scaled as a likelihood is.
    spread = jnp.where(has_spread, jnp.sum(W * (moments.value.squares @ W)) / size, 1)
    length = jnp.sqrt(jnp.maximum(spread, 1e-12) / (total * size))
    direction = length * W @ jnp.sign(hashed_noise(jnp.arange(size)))
    nodes = jnp.stack([_node(W / length, direction, moments.value)] * 3)
    places, first, yes = jnp.array([-1.0, 0, 1]), jnp.zeros((), int), jnp.array(True)
    return Wide(_Search(direction, W / length, places, nodes, first, -direction, first, yes, yes))


@float64_operation
def _halved(wide: Wide[_Search], moments: Wide[Moments]) -> Wide[_Search]:
    """The search, once it has the `moments` at its pending place."""
    search = wide.value
    node = _node(search.whitener, search.direction, moments.value)
    places, nodes = search.places, search.nodes.at[search.pending].set(node)
    slopes = jnp.diff(nodes[:, 0], axis=0) / jnp.diff(places)[:, None]
    missed = jnp.abs(slopes - (nodes[1:, 1] + nodes[:-1, 1]) / 2).max(axis=1)
    worse = jnp.argmax(missed)
    halves = jnp.array([0, 0, 1]) + worse
    # An end that lies outside theta's domain is drawn in, and the left end comes before the right.
    is_outside = ~jnp.isfinite(node).all()
    is_ready = ~is_outside & (search.pending != 0)
    places = jnp.where(is_outside, places.at[search.pending].multiply(0.25), places)
    places = jnp.where(is_ready, places[halves].at[1].set(places[halves[1:]].mean()), places)
    pending = jnp.where(is_outside, search.pending, jnp.where(is_ready, 1, 2))
    is_done = (search.turns >= _HALVINGS) | (is_ready & (missed[worse] < _EXPLAINED))
    return Wide(
        search._replace(
            places=places,
            nodes=jnp.where(is_ready, nodes[halves], nodes),
            pending=pending,
            step=places[pending] * search.direction,
            turns=search.turns + 1,
            is_open=~is_done,
            is_smooth=~(is_ready & (missed[worse] > _JUMP)),
        )
    )
