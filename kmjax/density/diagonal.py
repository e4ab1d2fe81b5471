"""The diagonal information of a large model, summed from the factors of its scores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.density.model import Model
from kmjax.density.soundness import examine
from kmjax.density.sources import Measure, Source
from kmjax.density.structured import Structured, split_scores
from kmjax.density.whitened import score_rows
from kmjax.numerics.checks import require
from kmjax.numerics.tiling import fold_tiles, rows_per_tile
from kmjax.numerics.transforms import safe_rsqrt
from kmjax.numerics.whitening import Rows, Whitener, whiten_diagonal


def diagonal(model: Model, source: Source, damping: Array | None) -> Structured:
    """The Fisher kernel of a normalised model with the diagonal of its information, checked."""
    measure = source.measure(model)
    mean, total, bad_row = _moments(model, measure)
    total += 0 if damping is None else damping
    # With the whole information as their damping, a few rows show which scores are only round-off.
    probe = whiten_diagonal(_some_rows(model, measure), jax.lax.stop_gradient(total))
    factor = safe_rsqrt(jnp.where(probe.factor > 0, total, 0))
    whitener = Whitener(factor, total, probe.rank, mean, bad_row, probe.roundoff)
    for verdict in examine(model, source, measure, whitener, True, damping is not None).verdicts:
        require(verdict.ok, verdict.message, *verdict.values)
    return Structured(model, factor, None, source.outline())


def _moments(model: Model, measure: Measure) -> tuple[Array, Array, Array]:
    """The mean and the mean square of each score, and the first row that is not finite."""

    def step(state: Any, indices: Array, real: Array) -> Any:
        X, weights = measure.tile(indices)
        checks, leaves, outers = split_scores(model, X)
        weights, terms = jnp.where(real, weights, 0), []
        for i, S in enumerate(leaves):
            outer = outers.get(i)
            terms.append([outer.moment(weights, p) if outer else weights @ S**p for p in (1, 2)])
            checks += outer.squares(jnp.ones(())) if outer else jnp.sum(S * S, axis=1)
        bad_row = jnp.where(jnp.isfinite(checks + weights), measure.length, indices).min()
        return jax.tree.map(jnp.add, state[0], terms), jnp.minimum(state[1], bad_row)

    sizes = [leaf.size for leaf in jax.tree.leaves(model.parameters)]
    found = jax.eval_shape(lambda: split_scores(model, measure.tile(jnp.arange(1))[0])[2])
    limit = rows_per_tile(model.size - sum(sizes[i] for i in found))
    state = [[jnp.zeros(size)] * 2 for size in sizes], jnp.asarray(measure.length, int)
    terms, bad_row = fold_tiles(step, state, measure.length, limit)
    mean, square = map(jnp.concatenate, zip(*terms, strict=True))
    return mean, square, bad_row


def _some_rows(model: Model, measure: Measure) -> Rows:
    """One tile of a measure's scores, drawn at random and weighted to stand for all."""
    rows, number = score_rows(model, measure), min(measure.length, rows_per_tile(model.size))
    chosen = jnp.asarray(np.random.default_rng(0).choice(measure.length, number, replace=False))

    def tile(indices: Array, gain: Array | float) -> tuple[Array, Array]:
        S, weights = rows.tile(chosen[indices], gain)
        return S, weights * (measure.length / number)

    return Rows(number, model.size, tile)
