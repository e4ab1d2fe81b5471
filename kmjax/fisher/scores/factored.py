"""Inner products of the scores of a large model, without the n x P matrix of them."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import nan_unless
from kmjax.data.points import Points
from kmjax.fisher.model import Model
from kmjax.fisher.scores.records import Dense, Outer, Scores
from kmjax.fisher.scores.tracing import find_outer_products


def factored_scores(model: Model, X: Points) -> tuple[Array, Scores]:
    """The log-densities of a plain batch and its scores, as factors wherever they have them."""

    def one(x: Points) -> tuple[Array, Scores]:
        fn = jax.value_and_grad(lambda parameters: model.log_prob(x, parameters))
        (value, tree), (_, *outers) = find_outer_products(lambda: fn(model.parameters))
        leaves = zip(outers, jax.tree.leaves(tree), strict=True)
        return value, Scores(tuple(outer or Dense(leaf.ravel()) for outer, leaf in leaves))

    return jax.vmap(one)(X)


class Kept(NamedTuple):
    """What is kept of the scores of a batch. Leaves of theta are numbered in their own order."""

    points: Points
    factors: dict[int, Outer]  # These leaves are kept as factors.
    rest: Array | None  # The other leaves side by side, or None to make them again tile by tile.
    squares: Array  # Each point's squared norm, or NaN for a bad point.


class Scorer(eqx.Module):
    """The features `(score(x) - centre) * scale`, for one scale or one per parameter.

    With one scale and no centre, a leaf whose score is an outer product adds the elementwise
    product of two small Gram matrices. All other leaves are multiplied out in tiles.
    """

    model: Model
    scale: Array
    centre: Array | None

    def scores(self, X: Points) -> tuple[Array, Scores]:
        log_probs, scores = factored_scores(self.model, X)
        return log_probs, scores if self.centre is None else scores.less(self.centre)

    def keep(self, X: Points, scores: Scores, total: int) -> Kept:
        """What to keep of one tile of a batch of `total` points."""
        factors = self._factors(scores)
        is_held = total <= rows_held(self._width(factors))
        rest = self._multiplied_out(scores, factors) if is_held else None
        return Kept(X, factors, rest, scores.squares(self.scale**2))

    def embed(self, X: Points) -> tuple[Array, Kept]:
        """The log-densities of a plain batch, and what to keep of its scores."""
        total = count(X)

        def tile(X: Points) -> tuple[Array, Kept]:
            log_probs, scores = self.scores(X)
            return log_probs, self.keep(None, scores, total)

        width = self._width(jax.eval_shape(lambda: self._factors(self.scores(X)[1])))
        log_probs, kept = map_tiles(tile, X, rows_per_tile(width))
        return log_probs, kept._replace(points=X)

    def products(self, A: Kept, B: Kept) -> Array:
        return self._pairs(A, B, lambda a, b: a.products(b))

    def squared_distances(self, A: Kept, B: Kept) -> Array:
        return self._pairs(A, B, lambda a, b: a.squared_distances(b))

    def features(self, A: Kept, linear: Callable[[Array], Array] = lambda F: F) -> Array:
        """The features, or a `linear` map of their rows, applied tile by tile."""
        tile = lambda A: linear(self._rest(A)) * _good(A)[:, None]
        return map_tiles(tile, _with_factors(A, ()), rows_per_tile(self.model.size))

    def _factors(self, scores: Scores) -> dict[int, Outer]:
        if self.scale.ndim:
            return {}
        return {i: x for i, x in enumerate(scores.records) if isinstance(x, Outer)}

    def _width(self, without: Collection[int]) -> int:
        leaves = jax.tree.leaves(self.model.parameters)
        return sum(leaf.size for i, leaf in enumerate(leaves) if i not in without)

    def _multiplied_out(self, scores: Scores, without: Collection[int]) -> Array:
        parts = enumerate(zip(scores.records, scores.split(self.scale), strict=True))
        columns = [record.matrix() * scale for i, (record, scale) in parts if i not in without]
        return jnp.concatenate(columns or [jnp.zeros((count(scores), 0))], axis=1)

    def _rest(self, A: Kept) -> Array:
        if A.rest is not None:
            return A.rest
        return self._multiplied_out(self.scores(A.points)[1], A.factors)

    def _pairs(self, A: Kept, B: Kept, of_records: Callable[[Any, Any], Array]) -> Array:
        """The sum over the leaves of a symmetric function of two records."""
        # Sequences padded to another length may be traced differently.
        both = A.factors.keys() & B.factors.keys()
        shared = sorted(i for i in both if A.factors[i].layout == B.factors[i].layout)
        A, B = _with_factors(A, shared), _with_factors(B, shared)
        if A.rest is not None and B.rest is None:
            return self._pairs(B, A, of_records).T
        limit = rows_held(width := self._width(shared))

        def rows(A: Kept) -> Array:
            total = sum(self.scale**2 * of_records(A.factors[i], B.factors[i]) for i in shared)
            if width and B.rest is not None:
                total += of_records(Dense(self._rest(A)), Dense(B.rest))
            elif width:
                rest = Dense(self._rest(A))
                total += map_tiles(lambda B: of_records(Dense(self._rest(B)), rest), B, limit).T
            return total * (_good(A)[:, None] * _good(B))

        return map_tiles(rows, A, min(limit, max(rows_per_tile(4 * count(B)), 256)))


def _good(A: Kept) -> Array:
    return nan_unless(jnp.isfinite(A.squares))


def _with_factors(A: Kept, leaves: Collection[int]) -> Kept:
    """`A` with only these leaves as factors."""
    if len(leaves) == len(A.factors):
        return A
    return A._replace(factors={i: A.factors[i] for i in leaves}, rest=None)
