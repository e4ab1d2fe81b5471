"""The prepared Fisher kernel: scores times the inverse root of the information."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import match
from kmjax.core.holding import hold, release
from kmjax.core.kernel import FeatureKernel, Kernel
from kmjax.core.parameters import require_semidefinite
from kmjax.density.model import Model, require_support
from kmjax.density.sources import Identity, Known, Measure, Source
from kmjax.numerics.checks import require
from kmjax.numerics.tiling import map_tiles, rows_per_tile, take
from kmjax.numerics.transforms import epsilon, safe_rsqrt
from kmjax.numerics.whitening import Rows, Whitener, whiten_diagonal, whiten_matrix, whiten_rows


class Options(NamedTuple):
    """How the information is used. `damping` is None for none."""

    diagonal: bool
    damping: Array | None
    normalized: bool


class Whitened(FeatureKernel):
    """The features `(score(x) - centre) @ factor`.

    `factor` and `information` are both matrices, both diagonals, or both multiples of the identity.
    """

    model: Model
    factor: Array
    information: Array
    centre: Array | None = None
    example: Any = None

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Array:
        def tile(X: Any) -> tuple[Array, Array, Array]:
            log_probs, S = self.model.scores(X)
            finite = jnp.isfinite(S).all(axis=1)
            S = S if self.centre is None else S - self.centre
            return S @ self.factor if self.factor.ndim == 2 else S * self.factor, log_probs, finite

        X = self.model.points(X if self.example is None else match(X, release(self.example)))
        F, log_probs, finite = map_tiles(tile, X, rows_per_tile(self.model.size))
        return F * require_support(X, log_probs, finite)[:, None]


def whitened(model: Model, source: Source, options: Options) -> Whitened:
    """The Fisher kernel of `model`, with the information computed, checked and factored."""
    damping = 0.0 if options.damping is None else options.damping
    if isinstance(source, Identity):
        information = jnp.ones(()) + damping
        return Whitened(model, jax.lax.rsqrt(information), information)
    if isinstance(source, Known):
        return _from_value(model, source.resolve(model), options.diagonal, damping)

    measure = source.measure(model)
    rows = score_rows(model, measure)
    centre = None
    if not options.normalized:
        centre = rows.sum(lambda S, w: w @ S, (model.size,))
        rows = score_rows(model, measure, centre)
    whitener = (whiten_diagonal if options.diagonal else whiten_rows)(rows, damping)
    _require_sound(whitener, measure)
    example = hold(take(source.example(), slice(1)))
    return Whitened(model, whitener.factor, whitener.information, centre, example)


def score_rows(model: Model, measure: Measure, centre: Array | None = None) -> Rows:
    """The scores and weights of a measure's points. An impossible point gets a NaN weight."""

    def tile(indices: Array, gain: Array | float) -> tuple[Array, Array]:
        X, weights = measure.tile(indices)
        log_probs, S = model.scores(X, gain)
        weights = jnp.where(jnp.isfinite(log_probs), weights, jnp.nan)
        return S if centre is None else S - centre, weights

    return Rows(measure.length, model.size, tile)


def _from_value(model: Model, value: Array, diagonal: bool, damping: Array | float) -> Whitened:
    if value.ndim == 2:
        require_semidefinite(value, "The Known information")
        if not diagonal:
            information = value + damping * jnp.eye(len(value))
            return Whitened(model, whiten_matrix(information)[0], information)
        value = jnp.diag(value)
    valid = jnp.isfinite(value) & (value >= 0)
    require(valid, "The Known diagonal must be non-negative, got {}.", value[jnp.argmin(valid)])
    return Whitened(model, safe_rsqrt(value + damping), value + damping)


def _require_sound(whitener: Whitener, measure: Measure) -> None:
    what = {"exact": "the support", "sampled": "the sampler's draws", "data": "the Empirical data"}
    require(
        whitener.bad_row == measure.length,
        f"The log-density or its score is not finite at row {{}} of {what[measure.kind]}. That "
        "point lies outside the model's support or holds NaN, or theta is not valid.",
        whitener.bad_row,
    )
    if measure.kind == "data":
        return
    # The score has mean zero under the model. The size of its whitened mean is scale-free, and
    # over N draws N times its square is chi-squared.
    mean, factor = whitener.mean, whitener.factor
    square = jnp.sum(jnp.square(mean @ factor if factor.ndim == 2 else mean * factor))
    limit = epsilon() ** 0.5
    if measure.kind == "sampled":
        spread = 1 if factor.ndim == 2 else whitener.rank
        limit += (
            whitener.rank + 10 * jnp.sqrt(whitener.rank * spread) + 25 * spread
        ) / measure.length
    require(
        square <= limit,
        "The mean score is {:.3g} standard deviations from 0, so this is not the information of "
        "a regular model. The log-density may lack a normaliser that depends on theta (then "
        f"pass normalized=False), its support may depend on theta, or {what[measure.kind]} may "
        "not be the model's.",
        jnp.sqrt(square),
    )
