"""The prepared Fisher kernel: scores times the inverse root of the information."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import FeatureKernel, Kernel
from kmjax.core.parameters import require_semidefinite
from kmjax.core.printing import call
from kmjax.density.conditional import Conditional
from kmjax.density.model import Model, require_support
from kmjax.density.soundness import Findings, Verdict, converged, examine, relevance
from kmjax.density.sources import Finite, Identity, Known, Measure, Source, group_means
from kmjax.density.supports import Adaptive, Continuous, Counts
from kmjax.numerics.checks import require, require_rows
from kmjax.numerics.devices import require_memory
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile
from kmjax.numerics.transforms import safe_rsqrt, tangent_only
from kmjax.numerics.whitening import Rows, whiten_diagonal, whiten_matrix, whiten_rows

TOO_LARGE = (
    'Use structure="diagonal", or damping > 0 with an information from fewer points than '
    "parameters, which needs no such matrix; km.project shortens the features of either."
)
_OUTSIDE = (
    "The point at row {} lies outside the support that was given as the information. Drop the "
    "point or widen the support."
)


class Options(NamedTuple):
    """How the information is used. `damping` is None for none."""

    diagonal: bool
    damping: Array | None
    normalized: bool


class Whitened(FeatureKernel):
    """The features `(score(x) - centre) @ factor`.

    `factor` and `information` are both matrices, both diagonals, or both multiples of the identity.
    `source` is an outline that checks the points. With `conditional_centre`, it also gives each
    point the mean score at its own covariate as the centre.
    """

    model: Model
    factor: Array
    information: Array
    centre: Array | None = None
    source: Source = Identity()
    rank: Array | None = None
    approximate: bool = eqx.field(static=True, default=False)  # damped or cut to its diagonal
    conditional_centre: bool = eqx.field(static=True, default=False)

    def __repr__(self) -> str:
        return call("Fisher", self.model.log_density, self.model.theta, ...)

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Array:
        def tile(batch: tuple[Any, Array | None]) -> tuple[Array, Array, Array]:
            log_probs, S = self.model.scores(batch[0])
            finite = jnp.isfinite(S).all(axis=1)
            centre = batch[1] if self.conditional_centre else self.centre
            S = S if centre is None else S - centre
            return S @ self.factor if self.factor.ndim == 2 else S * self.factor, log_probs, finite

        X = self.model.points(self.source.accept(X))
        centres = self._centres(X[0]) if self.conditional_centre else None
        F, log_probs, finite = map_tiles(tile, (X, centres), rows_per_tile(self.model.size))
        factor = require_support(X, log_probs, finite)
        outside = self.source.excludes(X)
        require_rows(~outside, _OUTSIDE)
        return F * jnp.where(outside, jnp.nan, factor)[:, None]

    def _centres(self, covariates: Any) -> Array:
        assert isinstance(self.source, Conditional)
        if not count(covariates):
            return jnp.zeros((0, self.model.size))
        measure = self.source.measure_at(self.model, covariates, same_keys=True)
        if measure.rule is not None and isinstance(self.source.response, Adaptive):
            weights = relevance(measure.rule, self.factor, self.information)
            _enforce(converged(measure.rule, self.source.response, weights)[1])
        return group_means(self.model, measure, jnp.arange(measure.groups))[1]


def whitened(model: Model, source: Source, options: Options) -> Whitened:
    """The Fisher kernel of `model`, with the information computed, checked and factored."""
    kernel, findings = examined(model, source, options)
    _enforce(findings.verdicts)
    return kernel


def examined(model: Model, source: Source, options: Options) -> tuple[Whitened, Findings]:
    """The Fisher kernel of `model`, and the findings on whether it is sound."""
    damping = 0.0 if options.damping is None else options.damping
    approximate = options.diagonal or options.damping is not None
    if isinstance(source, Identity | Known):
        value = source.resolve(model) if isinstance(source, Known) else jnp.ones(())
        factor, information, rank = _from_value(value, model.size, options.diagonal, damping)
        return Whitened(model, factor, information, rank=rank, approximate=approximate), Findings()

    if not options.diagonal:
        require_memory((model.size, model.size), "The full information", TOO_LARGE, copies=12)
    measure, centres = source.measure(model), None
    if not options.normalized:
        measure, centres = _self_normalized(model, measure)
    rows = score_rows(model, measure, centres)
    whitener = (whiten_diagonal if options.diagonal else whiten_rows)(rows, damping)

    centre = None
    if centres is not None and not isinstance(source, Conditional):
        centre = centres[0]
    elif isinstance(source, Counts | Finite) or (isinstance(source, Continuous) and source.scalar):
        # The mean score stays 0 as theta moves. Holding it there cancels any error in the
        # second derivatives of the normaliser, such as those of `betaln(a, a)`.
        centre = tangent_only(rows.sum(lambda S, w: w @ S, (model.size,)))
    kernel = Whitened(
        model,
        whitener.factor,
        whitener.information,
        centre,
        source.outline(),
        whitener.rank.astype(float),
        approximate,
        conditional_centre=isinstance(source, Conditional) and not options.normalized,
    )
    damped = options.damping is not None
    return kernel, examine(model, source, measure, whitener, options.normalized, damped)


def score_rows(model: Model, measure: Measure, centres: Array | None = None) -> Rows:
    """The scores and weights of a measure's points, less the centre of each one's group.

    An impossible point gets a NaN weight.
    """

    def tile(indices: Array, gain: Array | float) -> tuple[Array, Array]:
        X, weights = measure.tile(indices)
        log_probs, S = model.scores(X, gain)
        weights = jnp.where(jnp.isfinite(log_probs), weights, jnp.nan)
        return S if centres is None else S - centres[measure.group_of(indices)], weights

    return Rows(measure.length, model.size, tile)


def _self_normalized(model: Model, measure: Measure) -> tuple[Measure, Array]:
    """The measure with each group's weight held fixed as theta moves, and their mean scores."""
    totals, centres = group_means(model, measure, jnp.arange(measure.groups))

    def tile(indices: Array) -> tuple[Any, Array]:
        X, weights = measure.tile(indices)
        return X, weights / (measure.groups * totals[measure.group_of(indices)])

    return measure._replace(tile=tile), centres


def _from_value(
    value: Array, size: int, diagonal: bool, damping: Array | float
) -> tuple[Array, Array, Array]:
    """The factor, the information and its rank, from a matrix, a diagonal or one number."""
    if value.ndim == 2:
        require_semidefinite(value, "The Known information")
        if not diagonal:
            information = value + damping * jnp.eye(size)
            factor, rank = whiten_matrix(information)
            return factor, information, rank.astype(float)
        value = jnp.diag(value)
    if value.ndim:
        valid = jnp.isfinite(value) & (value >= 0)
        require(valid, "The Known diagonal must be non-negative, got {}.", value[valid.argmin()])
    value += damping
    return safe_rsqrt(value), value, jnp.broadcast_to(value > 0, size).sum(dtype=float)


def _enforce(verdicts: Iterable[Verdict]) -> None:
    for verdict in verdicts:
        require(verdict.ok, verdict.message, *verdict.values)
