"""Maximum likelihood for a log-density and a sample."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require_rows
from kmjax._runtime.holding import Held, hold
from kmjax._runtime.operations import operation_in
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, map_tiles, stack_tiles
from kmjax.data.batches import Batch, as_batch
from kmjax.data.points import Points, holds_nan
from kmjax.density.model import LogDensity, Model, pin_log_density, require_support
from kmjax.fit.curvature import FEW
from kmjax.fit.fitting import Fit, generator, minimise, starting_points
from kmjax.fit.free import to_natural, unravel
from kmjax.fit.problem import Problem, Space
from kmjax.fit.search import Point
from kmjax.params.domains import unwrap

# The most positions that share one pass over the sample. Their products with it are then one
# matmul, and terms without theta are computed once.
_TOGETHER = 32


def mle(
    log_density: LogDensity,
    theta: Any,
    X: Any,
    *,
    steps: int | None = None,
    starts: int | Sequence[Any] = 1,
    key: Array | None = None,
    progress: bool = True,
) -> Fit:
    """The theta that maximises the sum of `log_density(theta, x)` over the points of `X`.

    `theta` is the start, and its marks are kept. The result is that of `fit`, whose options these
    are: `params` is the estimate, and `loss` the negated log-likelihood.

    Examples:
        >>> estimate = km.mle(lambda mean, x: -((x - mean) ** 2) / 2, 0.0, [1, 2, 6])
        >>> round(float(estimate.params), 4)
        3.0
    """
    held, batch = pin_log_density(log_density), as_batch(X)
    if not count(batch):
        raise ValueError("X holds no points, so there is nothing to estimate from.")
    problem = _Likelihood(held, Space(theta, "theta"), batch)
    origins = starting_points(problem, starts, generator(key))
    return minimise(problem, origins, steps, progress, "mle")


class _Family(eqx.Module):
    """A held log-density, and theta as `arrays` and the `rest`."""

    log_density: Held
    arrays: Any
    rest: Any

    def model(self, x: Array | None = None) -> Model:
        """The model at the free vector `x`, or else at theta as it was given."""
        arrays = self.arrays if x is None else to_natural(self.arrays, unravel(self.arrays, x))
        return Model(unwrap(self.log_density), unwrap(hold(eqx.combine(arrays, self.rest))))


def _tiles(family: _Family, X: Batch) -> Wide[tuple[Points, Array]]:
    points = family.model().points(X)
    width = sum(leaf.size for leaf in jax.tree.leaves(points)) // count(points)
    return Wide(stack_tiles(points, rows_per_tile(_TOGETHER * width)))


def _losses(family: _Family, xs: Array, tiles: tuple[Points, Array]) -> Wide[tuple[Array, Array]]:
    """The loss and its gradient at each row of `xs`."""

    def add(total: Any, tile: tuple[Points, Array]) -> tuple[Any, None]:
        points, real = tile
        loss = lambda x: -jnp.where(real, family.model(x).log_probs(points), 0).sum()
        return jax.tree.map(jnp.add, total, jax.vmap(jax.value_and_grad(loss))(xs)), None

    return Wide(jax.lax.scan(add, (jnp.zeros(len(xs), xs.dtype), jnp.zeros_like(xs)), tiles)[0])


def _check(family: _Family, x: Array, X: Batch) -> None:
    """Fail at the first point whose log-density or score is not finite."""
    model = family.model(x)

    def tile(points: Points) -> tuple[Array, Array]:
        log_probs, scores = model.scores(points)
        return log_probs, jnp.isfinite(scores).all(axis=1)

    points = model.points(X)
    log_probs, finite = map_tiles(tile, points, rows_per_tile(model.size))
    require_support(points, log_probs, finite)
    usable = (jnp.isfinite(log_probs) & finite) | ~holds_nan(points)
    require_rows(usable, "The point at row {} holds NaN. Drop it, or fill it in.")


class _Likelihood(Problem):
    """The negated log-likelihood. Its programs are operations, which later calls find compiled."""

    surveyed_at_once = 8 * _TOGETHER

    def __init__(self, log_density: Held, space: Space, X: Batch):
        super().__init__(space, in_float64=space.size <= FEW)
        self.log_density, self.X = log_density, X
        self.tiles = operation_in(self.in_float64, _tiles)(self.family, X).value
        # Over a single tile, one more program would take longer to compile than it could save.
        self.together = min(space.size, _TOGETHER) if len(self.tiles[1]) > 1 else 1

    @property
    def family(self) -> _Family:
        return _Family(self.log_density, self.operands, self.space.rest)

    def _one_pass(self, xs: Sequence[np.ndarray], rows: int) -> list[Point]:
        at = self.on_device(np.resize(xs, (rows, self.space.size)))
        found = operation_in(self.in_float64, _losses)(self.family, at, self.tiles).value
        columns = (np.asarray(part, float)[: len(xs)] for part in (at, *found))
        return [Point(x, float(loss), gradient) for x, loss, gradient in zip(*columns, strict=True)]

    def evaluate(self, x: np.ndarray) -> Point:
        return self._one_pass([x], 1)[0]

    def evaluate_all(self, xs: Sequence[np.ndarray]) -> list[Point]:
        if not self.in_float64 or 4 * len(xs) < self.together:
            return super().evaluate_all(xs)
        groups = (xs[i : i + self.together] for i in range(0, len(xs), self.together))
        return [point for group in groups for point in self._one_pass(group, self.together)]

    def complaint(self, x: np.ndarray) -> str:
        try:
            operation_in(self.in_float64, _check)(self.family, self.on_device(x), self.X)
        except ValueError as error:
            return str(error)
        return ""
