"""The whole P x P information, and which of its directions are kept.

At unit diagonal, each direction has a length and a round-off. One that is all round-off is
redundant, and is dropped. One that stands well clear of its round-off is kept. Any other cannot be
resolved, which is an error.
"""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.whitening import Spectrum, column_norms, reciprocal, stacked_root
from kmjax._runtime.checks import Check
from kmjax._runtime.host import namespace
from kmjax._runtime.island import on_island
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import epsilon
from kmjax._runtime.transforms import tangent_only
from kmjax._storage.forms import Form
from kmjax.density.model import Model
from kmjax.fisher.routes.base import REDUNDANT, Builder, Metric, Summary
from kmjax.fisher.rows import Probe, Rows, ScoreForm, Tile

# A direction is resolved if round-off is at most this share of it.
RESOLVED = 1e-3
# Factoring the scores moves each direction by up to this many roundings of the longest.
_FACTORING_ERROR = 32
# Forming I squares the condition number. It keeps three digits of an eigenvalue above this share
# of the largest in float32. In float64 it keeps what a float32 result needs, or else ten digits.
_STRONG_IN_FLOAT32, _STRONG_FOR_FLOAT32, _STRONG_FOR_FLOAT64 = 1.5e-4, 1e-9, 3e-6
# Forming I can vouch for this many redundant directions.
_MOST_REDUNDANT = 8

UNRESOLVED = (
    "A direction of the information cannot be resolved: the scores of some parameters are so "
    "nearly redundant that they differ by {:.2g} of their size, or less. Centre and scale the "
    "covariates, reparameterise, or add damping."
)
_FAILED = "The scores are too large or too small to be factored. Change the units of theta."


class Full(Metric):
    """The matrix and its whitener. `spectrum` is there only until the derivatives are attached."""

    information: Array
    whitener: Array
    spectrum: Spectrum | None = None

    def whiten(self, S: Array) -> Array:
        return S @ self.whitener

    def matrix(self, model: Model) -> Array:
        return self.information

    def settled(self) -> Metric:
        return Full(self.information, self.whitener)


FULL = Form(
    Full,
    lambda metric: {"matrix": metric.information, "inverse_root": metric.whitener},
    lambda stored, _: Full(stored["matrix"], stored["inverse_root"]),
)


def _is_resolved(spectrum: Spectrum, noise: Array, kept: Array, probe: Probe) -> Check:
    """The check that each direction that is `kept` is resolved, and that the rest are redundant.

    Powers of an uncentred covariate give directions that shrink by a steady factor. Near a theta
    where the rank falls, they shrink by its square too, and the weakest turn as theta moves. If
    the next of such a run would lie under the `noise`, a direction that was dropped may be real.
    """
    xp = namespace(kept)
    values = xp.concatenate([xp.ones(2), xp.sort(xp.where(kept, spectrum.values, 0))[::-1]])
    last, before = values[kept.sum() + 1], values[kept.sum()]
    factor, floor = last / before, xp.max(noise * ~kept) / REDUNDANT
    is_deficient = kept.sum() < xp.sum(spectrum.scales > 0)
    if probe.drift is not None and (xp is jnp or is_deficient):
        turns = xp.max(column_norms(probe.drift() @ spectrum.directions) * ~kept) > floor
        factor = xp.where(turns, factor**2, factor)
    fades = is_deficient & (last * factor < floor)
    is_clear = noise <= RESOLVED * spectrum.values
    return Check(xp.all(is_clear | ~kept) & ~fades, UNRESOLVED, (last,))


def _finish(
    sums: Array, spectrum: Spectrum, probe: Probe, damping: Array, means: Array, doubtful: Array
) -> tuple[Metric, Summary]:
    """The metric from the `spectrum` of these `sums`, which are the matrix or its root."""
    xp = namespace(sums)
    is_factored = xp.isfinite(sums).all() & xp.isfinite(spectrum.values).all()
    floor = _FACTORING_ERROR * epsilon() * spectrum.values[0]
    noise = xp.maximum(column_norms(probe.noise @ spectrum.directions), floor)
    shares = noise * reciprocal(spectrum.values)
    kept = (spectrum.values > 0) & (shares < REDUNDANT)
    check = _is_resolved(spectrum, noise, kept, probe)
    root, spectrum = spectrum.root, spectrum.keeping(kept)
    metric = Full(root.T @ root, spectrum.whitener, spectrum)
    return metric, Summary(
        variances=xp.maximum(spectrum.scales**2 - damping, 0),
        mean_squares=xp.sum(metric.whiten(means) ** 2, axis=1),
        rank=kept.sum(),
        degrees=xp.maximum(kept.sum() - damping * xp.sum(metric.whitener**2), 0),
        roundoff=xp.max(shares * kept),
        is_white=xp.array(True),
        checks=(Check(is_factored, _FAILED), check),
        doubtful=doubtful,
    )


class _FullBuilder(Builder):
    damped: bool = eqx.field(static=True)

    def moving(self, metric: Full, rows: Rows, damping: Array) -> Metric:
        assert metric.spectrum is not None
        rows, basis = rows._replace(form="plain"), metric.spectrum.basis

        def in_basis(tile: Tile) -> tuple[Array, Array]:
            S = tile.scores.matrix()
            return (tile.weights[:, None] * (S @ basis)).T @ S, tile.weights @ S**2

        def whole(tile: Tile) -> Array:
            S = tile.scores.matrix()
            return tile.weights * S.T @ S

        products, diagonal = rows.sum(in_basis, (basis, basis[0]))
        whitener = metric.spectrum.moving_whitener(products + damping * basis.T, diagonal + damping)
        # This is a pass of its own, which is dropped unless the matrix itself is differentiated.
        information = rows.sum(whole, basis) + damping * jnp.eye(len(basis))
        return Full(metric.information + tangent_only(information), whitener)


class ByQR(_FullBuilder):
    """Factors the scores, which resolves directions down to 1e-11 of the longest."""

    def tile_rows(self, rows: Rows) -> int:
        return max(rows.tile_rows, rows.model.size)

    def init(self, rows: Rows, earlier: None) -> Array:
        return rows.xp.zeros((rows.model.size,) * 2)

    def update(self, state: Array, tile: Tile, rows: Rows) -> Array:
        """The rows are reduced in short blocks first.

        Over many equal rows, as categories give, the round-off of one long QR grows until it
        passes for a direction with information.
        """
        S, size, xp = tile.weighted, len(state), rows.xp
        if len(S) > (block := max(policy().qr_rows, 8 * size)):
            whole = len(S) - len(S) % block
            roots = stacked_root(xp.zeros_like(state), S[:whole].reshape(-1, block, size))
            S = xp.vstack([roots.reshape(-1, size), S[whole:]])
        return stacked_root(state, S)

    def trace(self, state: Array) -> Array:
        return (state**2).sum()

    def finish(
        self, state: Array, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        xp = rows.xp
        if self.damped:
            state = stacked_root(state, xp.sqrt(damping) * xp.eye(len(state)))
        probe, scales = rows.probe(drift=True), column_norms(state)
        scales = xp.where(column_norms(probe.noise) < REDUNDANT * scales, scales, 0)
        spectrum = Spectrum.of_root(state, scales)
        return _finish(state, spectrum, probe, damping, means, xp.array(False))


class _Sums(NamedTuple):
    upper: Array  # The upper triangle of I so far.
    suspects: Array  # Columns that are the weakest directions of a probe.
    is_absent: Array  # Whether each of them is redundant in that probe, in float64.
    leaks: Array  # The squared length of each of them so far, over all rows.
    noise: Array


class ByProducts(_FullBuilder):
    """Forms I by matmuls, several times faster than `ByQR`, and in float32 if `single`.

    That serves only if each direction is either strong or provably redundant. The proof is that a
    probe of the scores lacks it in float64, and that no other row has a part in it.
    """

    single: bool = eqx.field(static=True)

    @property
    def fallback(self) -> Builder:
        return ByQR(self.damped)

    @property
    def form(self) -> ScoreForm:
        return "float32" if self.single and on_island.value else "plain"

    def init(self, rows: Rows, earlier: None) -> _Sums:
        size = rows.model.size
        S, noise, _ = rows.probe(least=0 if self.damped else 2 * size)
        suspects = jnp.zeros((size, 1)) if self.damped else _weakest_directions(S)
        is_absent = suspects.any(axis=0) & (
            column_norms(S @ suspects) < _FACTORING_ERROR * epsilon()
        )
        return _Sums(jnp.zeros((size, size)), suspects, is_absent, jnp.zeros(len(is_absent)), noise)

    def update(self, state: _Sums, tile: Tile, rows: Rows) -> _Sums:
        S, upper = tile.weighted, state.upper
        # Three strips of the upper triangle take two thirds of the work of the whole.
        for start, stop in itertools.pairwise(len(upper) * i // 3 for i in range(4)):
            upper = upper.at[start:stop, start:].add(S[:, start:stop].T @ S[:, start:])
        leaks = jnp.sum((S @ state.suspects.astype(S.dtype)) ** 2, axis=0)
        return state._replace(upper=upper, leaks=state.leaks + leaks)

    def trace(self, state: _Sums) -> Array:
        return jnp.trace(state.upper)

    def finish(
        self, state: _Sums, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        ridge = damping * jnp.eye(rows.model.size)
        spectrum = Spectrum.of_matrix(jnp.triu(state.upper) + jnp.triu(state.upper, 1).T + ridge)
        if rows.form == "float32":
            least, rounding = _STRONG_IN_FLOAT32, float(np.finfo(np.float32).eps)
        else:
            least, rounding = (
                _STRONG_FOR_FLOAT32 if on_island.value else _STRONG_FOR_FLOAT64,
                epsilon(),
            )
        strong = spectrum.values**2 > least * spectrum.values[0] ** 2
        redundant = state.is_absent & (jnp.sqrt(state.leaks) < _FACTORING_ERROR * rounding)
        is_explained = strong.sum() + redundant.sum() == jnp.sum(spectrum.scales > 0)
        spectrum = spectrum.keeping(strong)
        is_clean = jnp.all(column_norms(state.noise @ spectrum.basis) < RESOLVED / 10)
        # What was dropped has been proved redundant, whatever the round-off in float32.
        exact = Probe(*jnp.zeros((2, 1, rows.model.size)))
        is_sound = is_explained & is_clean & jnp.isfinite(state.upper).all()
        return _finish(state.upper, spectrum, exact, damping, means, ~is_sound)


def _weakest_directions(S: Array) -> Array:
    """The directions in which the rows of `S` are shortest, as columns in the parameters' units."""
    square = S.T @ S
    is_unused = jnp.diag(square) == 0
    spectrum = Spectrum.of_matrix(square + jnp.diag(is_unused))
    weakest = spectrum.directions[:, -_MOST_REDUNDANT:]
    # One step of refinement against the rows themselves undoes the round-off of squaring them.
    basis = spectrum.keeping(spectrum.values**2 > _STRONG_FOR_FLOAT32).basis
    is_weak = ~basis[:, -_MOST_REDUNDANT:].any(axis=0)
    return (weakest - basis @ (basis.T @ (S.T @ (S @ weakest)))) * is_weak
