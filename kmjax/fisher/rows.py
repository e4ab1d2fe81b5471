"""The weighted scores behind `I = sum(weight * outer(score, score))`, made tile by tile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.whitening import column_norms
from kmjax._runtime.devices import device_count
from kmjax._runtime.host import namespace
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.precision import in_float32, in_working_precision
from kmjax._runtime.tiling import fold_tiles, map_each, sum_tiles, take
from kmjax._runtime.transforms import detached
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.source import Measure
from kmjax.fisher.scores.records import Dense, Record, Scores
from kmjax.fisher.scores.tracing import factored_scores

T = TypeVar("T")
# How scores are made: as a matrix, in the working precision or in float32 inside float64 work; or
# as factors where they have them, with or without those that are longer than their product.
ScoreForm = Literal["plain", "float32", "factors", "short factors"]

# A tile of a small model holds this many scores, so that all nodes of a rule fit in one.
_SMALL_TILE = 2**15
# Seeds of the backward pass that are no powers of two, so that each rounds the scores its own way.
_GAINS = (0.7371, 0.5843)
# A relative change in theta that is far above round-off, and too small to leave its domain.
_DRIFT = 1e-6


def hashed_noise(indices: Array) -> Array:
    """Numbers that look random, of mean 0 and variance 1. They compile far sooner than draws."""
    bits = indices.astype(np.uint32) + np.uint32(0x9E3779B1)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return (bits.astype(float) / 2.0**31 - 1) * 3**0.5


class Tile(NamedTuple):
    """Some rows. One that only fills the tile up has no weight, and an index past the end."""

    indices: Array
    points: Points
    scores: Scores
    weights: Array
    uncentred: Scores

    @property
    def weighted(self) -> Array:
        """The matrix of scores, each row times the root of its weight."""
        S = self.scores.matrix()
        return S * namespace(S).sqrt(self.weights).astype(S.dtype)[:, None]


class Probe(NamedTuple):
    """Some weighted scores from all over, scaled up to stand for all.

    Attributes:
        noise: their round-off, which is what changes when they are computed another way. It tells
            a parameter whose score cancels from one in tiny units.
        drift: gives what changes in them at a theta close by, if that was asked for.
    """

    scores: Array
    noise: Array
    drift: Callable[[], Array] | None = None


class Rows(NamedTuple):
    """The scores of a measure's points. An impossible point gets a weight of NaN.

    Attributes:
        model: a `Model`, or its `Scorer` for a measure on the host.
        centres: the vector to take from the scores of each group, if any.
        has_roundoff: false to take the scores as exact, where damping outweighs their round-off.
        whole: the one tile of all the rows, if `held` has made it.
    """

    model: Model
    measure: Measure
    centres: Array | None = None
    form: ScoreForm = "plain"
    has_roundoff: bool = True
    whole: Tile | None = None

    @property
    def xp(self) -> Any:
        """NumPy for rows on the host, and otherwise `jax.numpy`."""
        return jnp if self.measure.scored is None else np

    @property
    def is_factored(self) -> bool:
        return self.form in ("factors", "short factors")

    @property
    def plain(self) -> "Rows":
        return self._replace(form="plain")

    @property
    def tile_rows(self) -> int:
        if not self.is_factored:
            return max(rows_per_tile(self.model.size), _SMALL_TILE // self.model.size)
        one = jax.eval_shape(lambda: self.tile(jnp.arange(1)))
        return self.model.rows_per_pass(one.points, one.scores.entries)

    def _scores(self, X: Points, indices: Array, gain: Array | None) -> tuple[Array, Scores]:
        if self.is_factored:
            return factored_scores(self.model, X, gain, self.form == "short factors")
        if self.form == "float32":
            with in_float32():
                model, points = in_working_precision((self.model, X))
                log_probs, S = model.scores(points)
        elif gain is None and self.measure.scored is not None:
            log_probs, S = take(self.measure.scored, indices)
        else:
            log_probs, S = self.model.scores(X, 1.0 if gain is None else gain)
        return log_probs, Scores((Dense(S),))

    def tile(self, indices: Array, real: Array | bool = True, gain: Array | None = None) -> Tile:
        xp, (X, weights) = self.xp, self.measure.weighted(indices)
        log_probs, uncentred = self._scores(X, indices, gain)
        scores = uncentred
        if self.centres is not None:
            centres = self.centres.astype(log_probs.dtype)
            groups = self.measure.groups
            scores = scores.less(centres[0 if groups == 1 else indices // self.measure.group_size])
        weights = xp.where(real, xp.where(xp.isfinite(log_probs), weights, xp.nan), 0)
        return Tile(xp.where(real, indices, self.measure.length), X, scores, weights, uncentred)

    def held(self) -> "Rows":
        """The rows for several sums, which share one copy of plain scores that fit one tile."""
        if self.form != "plain" or device_count() > 1 or self.measure.length > self.tile_rows:
            return self
        return self._replace(whole=self.tile(jnp.arange(self.measure.length)))

    def fold(self, step: Callable[[T, Array, Any], T], state: T, length: int, limit: int) -> T:
        """`tiling.fold_tiles` over the first rows. On the host they are one tile."""
        if self.xp is np:
            return step(state, self.xp.arange(length), True)
        return fold_tiles(step, state, length, limit)

    def sum(self, fn: Callable[[Tile], T], like: T) -> T:
        """The sum of `fn` over the tiles, shaped like `like`, differentiable in bounded memory."""
        if self.whole is not None:
            return fn(self.whole)
        term = lambda indices, real: fn(self.tile(indices, real))
        return sum_tiles(term, like, self.measure.length, self.tile_rows)

    def mean_score(self) -> Array:
        term = lambda tile: tile.scores.sums(tile.weights[None])[0]
        return self.sum(term, jnp.zeros(self.model.size))

    def _spread_indices(self, least: int) -> Array:
        """Those of some rows from all over: at least so many, if there are that many."""
        length, size, xp = self.measure.length, self.model.size, self.xp
        # Most slots of an adaptive rule have no weight, so a small model is probed more densely.
        number = min(length, max(min(512, rows_per_tile(size)), _SMALL_TILE // size, least))
        indices = xp.arange(number)
        if number == length:
            return indices
        # The jitter keeps the stride from falling in step with the rows.
        jitter = 0.5 + hashed_noise(indices) / 12**0.5
        return xp.minimum(((indices + jitter) * (length / number)).astype(int), length - 1)

    def roundoff(
        self, view: Callable[[Scores], Sequence[Record]] = lambda scores: scores.records
    ) -> list[Array]:
        """The root mean square round-off in each entry of each record of a `view` of the scores."""
        if not self.has_roundoff:
            return [jnp.zeros(self.model.size)]
        if not self.is_factored:
            return [column_norms(self.probe().noise)]
        indices = self._spread_indices(0)
        weights = jnp.nan_to_num(self.measure.weighted(indices)[1])
        weights *= self.measure.length / len(indices)
        seeded = lambda gain: view(self.tile(indices, gain=gain).scores)
        scores: Any
        scores, noises = detached(jax.vmap(seeded)(jnp.array([1, *_GAINS]))), []
        for record in scores:
            first, second = (take(record, 0).minus(take(record, i)) for i in (1, 2))
            squares = first.second_moment(weights) + second.second_moment(weights)
            noises.append(jnp.sqrt(jnp.nan_to_num(squares, posinf=0)) / 2)
        return noises

    def probe(self, least: int = 0, drift: bool = False) -> Probe:
        """A probe of at least so many rows, if there are that many."""
        length, size, indices = self.measure.length, self.model.size, self._spread_indices(least)
        xp = self.xp
        if not self.has_roundoff:
            return Probe(*xp.zeros((2, 1, size)))

        def weighted(rows: Rows, gain: Any = None, change: Any = None) -> Array:
            if change is not None:
                theta, unravel = rows.model.flat()
                moved = unravel(theta * (1 + change * hashed_noise(xp.arange(size))))
                rows = rows._replace(model=rows.model.at(moved))
            S = detached(rows.tile(indices, gain=gain)).weighted * (length / len(indices)) ** 0.5
            return xp.where(xp.isfinite(S), S, 0)

        plain = functools.partial(weighted, self.plain)
        if self.form == "float32":
            return Probe(S := plain(), weighted(self) - S)
        if xp is np:
            S, first, second = map(plain, (None, *_GAINS))
            moved = lambda: plain(1.0, _DRIFT)
        else:
            # Under `vmap` they all share one copy of the log-density.
            gains = jnp.array([1, *_GAINS, 1] if drift else [1, *_GAINS])
            changes = jnp.zeros_like(gains).at[-1].set(_DRIFT) if drift else None
            S, first, second, *rest = jax.vmap(plain)(gains, changes)
            moved = lambda: rest[0]
        noise = xp.concatenate([first - S, second - S]) / 2
        return Probe(S, noise, (lambda: moved() - S) if drift else None)

    def group_means(self) -> tuple[Array, Array]:
        """The total weight and the mean score of each group."""
        each = self.measure.group_size

        def one(group: Array) -> tuple[Array, Array]:
            def mean(centre: Array, _: None) -> tuple[Array, Array]:
                def term(indices: Array, real: Array) -> tuple[Array, Array]:
                    X, weights = self.measure.tile(group * each + indices)
                    weights = jnp.where(real, weights, 0)
                    return weights.sum(), weights @ (self.model.scores(X)[1] - centre)

                limit = self.plain.tile_rows
                total, moment = sum_tiles(term, (jnp.zeros(()), centre), each, limit)
                return centre + moment / total, total

            # The second pass makes a constant score cancel exactly, so that it is no feature.
            centre, totals = jax.lax.scan(mean, jnp.zeros(self.model.size), length=2)
            return totals[-1], centre

        together = min(policy().side_by_side, max(rows_per_tile(self.model.size) // each, 1))
        return map_each(one, jnp.arange(self.measure.groups), together)

    def centred(self) -> "Rows":
        """The rows of a model that lacks its normaliser: each group less its own mean score.

        The weight of each group also stays the same as theta moves.
        """
        totals, centres = self.group_means()
        measure = self.measure

        def tile(indices: Array) -> tuple[Points, Array]:
            X, weights = measure.tile(indices)
            return X, weights / (measure.groups * totals[indices // measure.group_size])

        return self._replace(measure=measure._replace(tile=tile), centres=centres)

    def multipliers(self, indices: Array) -> list[Array]:
        """The factors on the weights in each mean score that must be 0 for a regular model.

        The first mean is the plain one. An exact mean is 0 for each covariate too, and so whatever
        the factor of each. Random factors show a fault that cancels over the covariates.
        """
        ones, measure = self.xp.ones(len(indices)), self.measure
        if measure.kind != "exact" or measure.whole_length == measure.group_size:
            return [ones]
        groups = measure.whole_length // measure.group_size
        return [ones, hashed_noise((measure.first + indices) // measure.group_size) * groups**0.5]
