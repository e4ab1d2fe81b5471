"""The Fisher kernel of a large model with a diagonal information, without the n x P scores."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.core.kernel import Kernel
from kmjax.density.model import Model, require_support
from kmjax.density.sources import Source
from kmjax.numerics.distances import Coordinates, squared_distances
from kmjax.numerics.outer_products import Outer, find_outer_products
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile

Split = tuple[Array, list[Array], dict[int, Outer]]
_HELD = 2**25  # the most scores that are held in full at one time


class Scores(NamedTuple):
    """The scaled scores of a batch. Leaves of theta are numbered in `ravel_pytree` order."""

    points: Any
    outers: dict[int, Outer]  # the leaves that are kept as two factors
    rest: Array | None  # the other leaves side by side, or None to make them again tile by tile
    squares: Array  # each point's squared norm; NaN for a bad point


def rows_held(width: int) -> int:
    """How many rows of `width` scores to hold at a time, where more rows save repeated work."""
    return max(_HELD // max(width, 1), 4)


def split_scores(model: Model, X: Any) -> Split:
    """The log-densities of a plain batch, each leaf's flat scores, and the factors of some."""

    def one(x: Any) -> Split:
        fn = jax.value_and_grad(lambda parameters: model.log_prob(x, parameters))
        (value, tree), (_, *outers) = find_outer_products(lambda: fn(model.parameters))
        found = {i: outer for i, outer in enumerate(outers) if outer}
        return value, [leaf.ravel() for leaf in jax.tree.leaves(tree)], found

    return jax.vmap(one)(X)


class Structured(Kernel):
    """The features `(score(x) - centre) * factor`, for one factor or one per parameter.

    With one factor and no centre, a leaf whose score is an outer product adds the elementwise
    product of two small Gram matrices. All other leaves are multiplied out in tiles.
    """

    model: Model
    factor: Array
    centre: Array | None
    source: Source  # an outline, which checks the points

    def prepare(self) -> Kernel:
        return self

    @property
    def finite(self) -> bool:
        return True

    def embed(self, X: Any) -> Scores:
        X = self.model.points(self.source.accept(X))
        log_probs, A = self.scores(X)
        log_probs = jnp.where(self.source.excludes(X), -jnp.inf, log_probs)
        factor = require_support(X, log_probs, jnp.isfinite(A.squares))
        return A._replace(squares=A.squares * factor)

    def scores(self, X: Any) -> tuple[Array, Scores]:
        """The log-densities and the scores of a plain batch, unchecked."""
        found = jax.eval_shape(lambda: self._split(X)[2])
        factored = set(found) if self.factor.ndim == 0 else set()
        width = self._width(factored)

        def tile(X: Any) -> tuple[Array, dict[int, Outer], Array | None, Array]:
            log_probs, leaves, outers = self._split(X)
            squares = jnp.sum(jnp.square(self._join(leaves, outers)), axis=1)
            for i, outer in outers.items():
                squares += outer.squares(self._part(self.factor, i) ** 2)
            rest = self._join(leaves, factored) if total <= rows_held(width) else None
            return log_probs, {i: outers[i] for i in factored}, rest, squares

        total = count(X)
        log_probs, outers, rest, squares = map_tiles(tile, X, rows_per_tile(width))
        return log_probs, Scores(X, outers, rest, squares)

    def block(self, A: Scores, B: Scores) -> Array:
        return self._pairs(A, B, Outer.products, jnp.inner)

    def diagonal(self, A: Scores) -> Array:
        return A.squares

    def gaps(self, A: Scores, B: Scores) -> Array:
        gaps = lambda F, G: squared_distances(Coordinates(F), Coordinates(G), jnp.ones(()))
        return self._pairs(A, B, Outer.gaps, gaps)

    def features(self, A: Scores, linear: Callable[[Array], Array] = lambda F: F) -> Array:
        """The features, or a `linear` map of their rows, applied tile by tile."""
        tile = lambda A: linear(self._rest(A)) + 0 * A.squares[:, None]
        return map_tiles(tile, _keep(A, ()), rows_per_tile(self.model.size))

    def _split(self, X: Any) -> Split:
        log_probs, leaves, outers = split_scores(self.model, X)
        return log_probs, leaves, outers if self.centre is None else {}

    @property
    def _sizes(self) -> list[int]:
        return [leaf.size for leaf in jax.tree.leaves(self.model.parameters)]

    def _width(self, without: Collection[int]) -> int:
        return sum(size for i, size in enumerate(self._sizes) if i not in without)

    def _part(self, vector: Array, i: int) -> Array:
        """Leaf `i` of one number per parameter, or the one number that stands for all."""
        start, stop = np.cumsum([0, *self._sizes])[i : i + 2]
        return vector[start:stop] if vector.ndim else vector

    def _join(self, leaves: list[Array], without: Collection[int]) -> Array:
        centre = jnp.zeros(()) if self.centre is None else self.centre
        columns = [
            (leaf - self._part(centre, i)) * self._part(self.factor, i)
            for i, leaf in enumerate(leaves)
            if i not in without
        ]
        return jnp.concatenate(columns or [leaves[0][:, :0]], axis=1)

    def _rest(self, A: Scores) -> Array:
        return self._join(self._split(A.points)[1], A.outers) if A.rest is None else A.rest

    def _pairs(self, A: Scores, B: Scores, of_outers: Any, of_rows: Any) -> Array:
        """The sum over the leaves of a symmetric function of two batches of scores."""
        # Sequences padded to another length may be traced differently.
        shared = [i for i in A.outers if i in B.outers and A.outers[i].layout == B.outers[i].layout]
        A, B = _keep(A, shared), _keep(B, shared)
        if A.rest is not None and B.rest is None:
            return self._pairs(B, A, of_outers, of_rows).T
        limit = rows_held(width := self._width(shared))

        def rows(A: Scores) -> Array:
            total = 0 * A.squares[:, None] + 0 * B.squares
            for i in shared:
                total += self.factor**2 * of_outers(A.outers[i], B.outers[i])
            if not width:
                return total
            F = self._rest(A)
            if B.rest is not None:
                return total + of_rows(F, B.rest)
            return total + map_tiles(lambda B: of_rows(self._rest(B), F), B, limit).T

        return map_tiles(rows, A, min(limit, max(rows_per_tile(4 * count(B)), 256)))


def _keep(A: Scores, leaves: Collection[int]) -> Scores:
    """`A` with only these leaves in factors."""
    if len(leaves) == len(A.outers):
        return A
    return A._replace(outers={i: A.outers[i] for i in leaves}, rest=None)
