"""Kernels on labels and on sets."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence, Sized
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates, reduce_coordinates
from kmjax._linalg.monomials import outer
from kmjax._runtime.checks import require_rows
from kmjax._runtime.island import on_island
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import rounded_to
from kmjax.data.batches import Batch
from kmjax.data.points import vectors
from kmjax.kernel import Kernel
from kmjax.kernels.series import Exponential
from kmjax.plans.base import Embedding, Plan, Traits
from kmjax.plans.features import Features
from kmjax.plans.stationary import Stationary

# Rounding an ordinary float64 number to float32 moves it by less than this.
_ROUNDING = 1e-6


class Delta(Kernel):
    """1 where `s == t`, and 0 elsewhere. Repeated points are equal, so this is not noise."""

    def _plan(self) -> Plan:
        return _Delta()


class _Delta(Stationary):
    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, smooth=False)

    def embed(self, X: Batch) -> Coordinates:
        """The same number is equal in float32 and in float64, but large labels keep all digits."""
        high, low = super().embed(X)
        if on_island.value:
            single = rounded_to(high, jnp.float32)
            high, low = single, high - single
        return Coordinates(
            high, None if low is None else jnp.where(jnp.abs(low) > _ROUNDING, low, 0)
        )

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        equal = lambda u: jnp.where(jnp.isnan(u), jnp.nan, (u == 0).astype(u.dtype))
        return reduce_coordinates(equal, A, B, product=True)


class Subset(Kernel):
    """`2^|A & B|`, the number of subsets that two sets share, on vectors from `indicators`.

    It has a feature for each subset. Large overlaps overflow: use `log_gram` or `normalize`.
    """

    def _plan(self) -> Plan:
        return _Subsets((_Overlap(),), math.log(2))


class _Overlap(Features):
    """The number of items that two indicator vectors share."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(smooth=False)

    def embed(self, X: Batch) -> Array:
        X = vectors(X)
        bad = (X != 0) & (X != 1)
        require_rows(
            ~bad.any(axis=1) | jnp.isnan(X).any(axis=1),
            "Subset takes vectors of 0 and 1, but row {} holds {:.6g}. Make them from sets with "
            "km.indicators.",
            jnp.max(jnp.where(bad, X, -jnp.inf), axis=1, initial=-jnp.inf),
        )
        return jnp.where(bad, jnp.nan, X)


class _Subsets(Exponential):
    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_features=True)

    def combine(self, values: Sequence[Array]) -> Array:
        return 2.0 ** values[0]

    def features(self, A: Embedding) -> Array:
        choices = jnp.stack([jnp.ones_like(A[0].T), A[0].T], axis=2)
        return functools.reduce(outer, choices, jnp.ones((len(A[0]), 1)))


def indicators(sets: Iterable[Iterable[Hashable]], universe: Iterable[Any] | None = None) -> Array:
    """The boolean matrix with a row for each set and a column for each item of `universe`.

    `universe` defaults to all the items, sorted. Batches that will meet need the same one.
    """
    members = [set(items.tolist() if hasattr(items, "tolist") else items) for items in sets]
    items: Any = set().union(*members) if universe is None else universe
    if isinstance(items, Sized):
        # Each item of the universe also takes about 100 bytes while it is given its column.
        shape, remedy = (len(members) + 100, len(items)), "Leave out the items that no set holds."
        require_memory(shape, "The table of indicators", remedy, dtype=bool)
    if isinstance(items, set | frozenset):
        try:
            items = sorted(items)
        except TypeError:
            items = sorted(items, key=repr)
    items = items.tolist() if hasattr(items, "tolist") else list(items)
    columns = {item: column for column, item in enumerate(items)}
    if len(columns) < len(items):
        repeated = next(item for i, item in enumerate(items) if columns[item] != i)
        raise ValueError(f"The universe lists {repeated!r} more than once.")
    matrix = np.zeros((len(members), len(columns)), bool)
    for row, own in enumerate(members):
        if unknown := own - columns.keys():
            raise ValueError(f"Set {row} holds {unknown.pop()!r}, which is not in the universe.")
        matrix[row, [columns[item] for item in own]] = True
    return jnp.asarray(matrix)
