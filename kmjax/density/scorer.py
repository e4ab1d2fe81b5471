"""The one compiled copy of a log-density that all direct calls share."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, jaxprs_in_params

from kmjax._runtime.host import float64_on_host, host_tiles, map_on_host, tile_size, to_host
from kmjax._runtime.operations import float64_operation, operation_in, repeated
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, is_16_bit
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import detached
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model

T = TypeVar("T")

# Rows that only fill a tile up may cost about this many operations.
_SPARE_WORK = 2**20


class Scorer:
    """A concrete `Model` on the host. Its methods take and give NumPy arrays, in float64.

    They call one program for a tile of points, from a Python loop. theta is an argument of that
    program, so neither another theta nor another number of points compiles anything.

    Args:
        model: one without tracers.
        rows: about how many points the job will score at a time, which sets the size of a tile.
    """

    def __init__(self, model: Model, rows: int):
        self.model, self.rows, self._score_tile = model, rows, repeated(_score_tile, model)
        leaves = jax.tree.leaves(model.parameters)
        self.theta = np.concatenate([np.asarray(x, np.float64).ravel() for x in leaves])
        self.size, self.is_16_bit = len(self.theta), any(map(is_16_bit, leaves))

    def flat(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """`Model.flat`. Here the parameters are the vector itself."""
        return self.theta, lambda vector: vector

    def at(self, parameters: np.ndarray) -> "Scorer":
        moved = copy.copy(self)
        moved.theta = parameters
        return moved

    def for_job(self, rows: int) -> "Scorer":
        sized = copy.copy(self)
        sized.rows = rows
        return sized

    def scores(self, X: Points, gain: Any = 1.0) -> tuple[Any, Any]:
        """The log-densities and the (n, P) scores of a plain batch. See `Model.scores`."""
        gain = np.array(gain, float)
        one = lambda tile, real: self._score_tile(self.theta, gain, tile, np.int32(real))
        with float64_on_host():
            return map_on_host(one, X, self._tile_size(X))

    def log_probs(self, X: Points, parameters: Any = None) -> Any:
        """The log-density of each point of a plain batch."""
        return (self if parameters is None else self.at(parameters)).scores(X)[0]

    def points(self, X: Batch) -> Points:
        """A batch that is not empty as the log-density will see it, checked."""
        return self.by_tiles(repeated(operation_in(True, Model.points), self.model), X)

    def by_tiles(self, fn: Callable[[Batch], T], X: Batch) -> T:
        """`fn(X)` in float64, for a `repeated` operation that treats each point alone."""
        with float64_on_host():
            with contextlib.suppress(ValueError):
                return map_on_host(lambda tile, _: fn(tile), X, self._tile_size(X))
            # An error must count its row in the whole batch.
            return fn(to_host(X))

    def _tile_size(self, X: Batch) -> int:
        return tile_size(self.rows, self.size + _entries(X))


def _entries(X: Batch) -> int:
    return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(X))


@float64_operation
def _score_tile(model: Model, theta: Any, gain: Any, X: Points, real: Any) -> tuple[Array, Array]:
    """A costly log-density takes its tile in blocks, and stops after the `real` rows."""
    model, rows = model.at(model.flat()[1](theta)), count(X)
    if (block := rows_per_block(model, X)) >= min(rows, 2**10):
        return model.scores(X, gain)

    def add_block(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        points = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, i * block, block), X)
        put = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, i * block, 0)
        return jax.tree.map(put, found, model.scores(points, gain))

    blank = jnp.zeros(rows), jnp.zeros((rows, model.size))
    return jax.lax.fori_loop(0, (real + block - 1) // block, add_block, blank)


def moving_scores(model: Model, X: Points) -> Wide[tuple[Array, Array]]:
    """`Scorer.scores` under `grad`, from one more program that all points share."""
    block = len(jax.eval_shape(lambda: _block_shape(detached(model), take(X, slice(1)))))
    # A costly log-density is not padded, and takes all its points at once.
    size = count(X) if block < 2**10 else tile_size(count(X), model.size + _entries(X))
    return _joined([_moving_tile(model, tile) for tile, _ in host_tiles(X, size)], count(X))


@float64_operation
def _block_shape(model: Model, X: Points) -> Array:
    return jnp.zeros((rows_per_block(model, X), 0))


@float64_operation
def _moving_tile(model: Model, X: Points) -> Wide[tuple[Array, Array]]:
    return Wide(map_tiles(model.scores, X, rows_per_tile(model.size)))


@float64_operation
def _joined(tiles: list[Wide[T]], total: int) -> Wide[T]:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[:total], *tiles)


def rows_per_block(model: Model, X: Points) -> int:
    """How many points like those of `X` are cheap enough to score for nothing: a power of two."""
    return max(
        _SPARE_WORK >> _work(jax.make_jaxpr(model.log_prob)(take(X, 0)).jaxpr).bit_length(), 1
    )


def _work(program: Jaxpr) -> int:
    """About how many numbers a traced program computes."""
    return sum(
        math.prod(getattr(step.outvars[0].aval, "shape", ()))
        + step.params.get("length", 1) * sum(map(_work, jaxprs_in_params(step.params)))
        for step in program.eqns
        if step.outvars
    )
