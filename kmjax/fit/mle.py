"""Maximum likelihood for a log-density and a sample."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import Held, hold
from kmjax._runtime.host import host_tiles, tile_size
from kmjax._runtime.operations import operation_in
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import usual_promotion
from kmjax._tracing.programs import equations
from kmjax._tracing.traces import runs_in_float32
from kmjax.data.batches import Batch
from kmjax.data.points import Points, holds_nan
from kmjax.data.weights import weighted_batch
from kmjax.density.model import LogDensity, Model, pin_log_density
from kmjax.density.scorer import rows_per_block
from kmjax.fit.curvature import FEW
from kmjax.fit.fitting import Fit, generator, minimise, starting_points
from kmjax.fit.free import to_natural, unravel
from kmjax.fit.objective import Objective, Point, Space
from kmjax.params.domains import unwrap

# One pass over the sample gives up to this many rows of the Hessian.
_TOGETHER = 32
# A Hessian of up to this many passes is cheaper than the BFGS steps that it saves.
_CHEAP_PASSES = 4

_UNSUPPORTED = (
    "The log-density is {} at row {}: that point lies outside the model's support at this theta, "
    "or theta is so far from the data that the density underflows, as {} of the {} rows fail. Try "
    "a start nearer to the data, mark the constraints of theta, and work in logs."
)
_MARGINAL = (
    " If it is a km.marginal, its integral may have failed: call it on that point to see why."
)
_NO_SCORE = (
    "The score is not finite at row {}, though the log-density is {:.6g}. Try another start. The "
    "point may also lie on the edge of the support, or a jnp.where may hide a NaN, which still "
    "reaches the gradient."
)


@usual_promotion()
def mle(
    log_density: LogDensity,
    theta: Any,
    X: Any,
    *,
    weights: Any = None,
    steps: int | None = None,
    starts: int | Sequence[Any] = 1,
    key: Array | None = None,
    progress: bool = True,
) -> Fit:
    """The theta that maximises the sum of `log_density(theta, x)` over the points of `X`.

    `theta` is the start, and its marks are kept. The result is that of `fit`, whose options these
    are: `params` is the estimate, and `loss` the negated log-likelihood. With frequency
    `weights`, one for each point, it is the result for rows that are repeated so often.

    Examples:
        >>> estimate = km.mle(lambda mean, x: -((x - mean) ** 2) / 2, 0.0, [1, 2, 6])
        >>> round(float(estimate.params), 4)
        3.0
    """
    held, (batch, weights) = pin_log_density(log_density), weighted_batch(X, weights)
    if not count(batch):
        raise ValueError("X holds no points, so there is nothing to estimate from.")
    weights = np.ones(count(batch)) if weights is None else np.asarray(weights)
    objective = _Likelihood(held, Space(theta, "theta"), batch, weights)
    origins = starting_points(objective, starts, generator(key))
    return minimise(objective, origins, steps, progress, "mle")


class _Family(eqx.Module):
    """A held log-density, and theta as `arrays` and the `rest`."""

    log_density: Held
    arrays: Any
    rest: Any

    def model(self, x: Array | None = None) -> Model:
        """The model at the free vector `x`, or else at theta as it was given."""
        arrays = self.arrays if x is None else to_natural(self.arrays, unravel(self.arrays, x))
        return Model(unwrap(self.log_density), unwrap(hold(eqx.combine(arrays, self.rest))))


class _Traits(NamedTuple):
    """What the trace of a log-density says about it.

    Attributes:
        is_light: whether a point takes little work and no loop. Second derivatives are then quicker
            than differences of the scores, to compile and to run.
        is_single: whether it runs in float32 inside float64 work.
    """

    is_light: bool
    is_single: bool


def _points(family: _Family, X: Batch) -> Wide[tuple[Points, Array, _Traits]]:
    model = family.model()
    points = model.points(X)
    steps = list(equations(jax.make_jaxpr(model.log_prob)(take(points, 0)).jaxpr))
    has_loop = any(step.primitive.name in ("scan", "while") for step in steps)
    is_light = rows_per_block(model, points) >= 2**8 and not has_loop
    return Wide((points, holds_nan(points), _Traits(is_light, runs_in_float32(steps))))


def _tile_sums(family: _Family, rows: Array, points: Points, weights: Array) -> Wide[Array]:
    """The derivatives of the loss over one tile, at the position `rows[0]`.

    The first row of the result is the loss and its gradient. For each further one of the `rows`
    it has a 0, and the Hessian times that row. A costly log-density takes its tile in
    blocks, and stops after the last weight.
    """
    x, directions = rows[0], rows[1:]
    block = rows_per_block(family.model(), points)

    def sums(points: Points, weights: Array) -> Array:
        loss = lambda x: -weights @ family.model(x).log_probs(points)
        if not len(directions):
            return jnp.hstack(jax.value_and_grad(loss)(x))[None]
        gradient = lambda x: jax.value_and_grad(loss)(x)[::-1]
        along = lambda direction: jax.jvp(gradient, (x,), (direction,), has_aux=True)
        slope, changes, value = jax.vmap(along, out_axes=(None, 0, None))(directions)
        return jnp.vstack([jnp.hstack([value, slope]), jnp.pad(changes, [(0, 0), (1, 0)])])

    if block >= min(len(weights), 2**10):
        return Wide(sums(points, weights))

    def add_block(i: Array, total: Array) -> Array:
        cut = lambda column: jax.lax.dynamic_slice_in_dim(column, i * block, block)
        return total + sums(*jax.tree.map(cut, (points, weights)))

    blocks = (len(weights) - jnp.argmax(weights[::-1] > 0) + block - 1) // block
    return Wide(jax.lax.fori_loop(0, blocks, add_block, jnp.zeros((len(rows), 1 + len(x)))))


def _log_probs(family: _Family, x: Array, points: Points) -> Wide[tuple[Array, Array]]:
    """The log-density of each point, and whether its score is finite."""
    model = family.model(x)

    def one(point: Points) -> tuple[Array, Array]:
        value, score = jax.value_and_grad(lambda x: family.model(x).log_prob(point))(x)
        return value, jnp.isfinite(score).all()

    return Wide(jax.lax.map(one, points, batch_size=rows_per_tile(model.size)))


class _Likelihood(Objective):
    """The negated log-likelihood, summed over tiles by a loop on the host.

    The tiles have one of two sizes, so another number of points compiles nothing.
    """

    def __init__(self, log_density: Held, space: Space, X: Batch, weights: np.ndarray):
        self.log_density, self.weights = log_density, weights
        super().__init__(space, in_float64=space.size <= FEW)
        self.tiles, traits = self._checked_tiles(X)
        self.has_exact_hessian = self.in_float64 and bool(traits.is_light)
        if traits.is_single:
            self.epsilon = float(np.finfo(np.float32).eps)

    def start_from(self, arrays: Any) -> None:
        super().start_from(arrays)
        self._tile_sums = self.program(_tile_sums, self.family)
        self._latest: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def has_cheap_hessian(self) -> bool:
        return self.has_exact_hessian and self.space.size <= _CHEAP_PASSES * _TOGETHER

    @property
    def family(self) -> _Family:
        return _Family(self.log_density, self.operands, self.space.rest)

    def _checked_tiles(self, X: Batch) -> tuple[list[tuple[Points, Array]], _Traits]:
        """The points and the weights of each tile, and the traits of the log-density.

        Rows that only fill a tile up have weight 0.
        """
        width = sum(leaf.size for leaf in jax.tree.leaves(X)) // count(X)
        size = tile_size(count(X), width + min(self.space.size, _TOGETHER))
        whole = operation_in(self.in_float64, _points)
        # In float32 work, the tiles may hold float64 data, which `program` does not take.
        read = (
            self.program(_points, self.family)
            if self.in_float64
            else lambda tile: whole(self.family, jax.tree.map(to_device, tile))
        )
        tiles: list[tuple[Points, Array]] = []
        for (tile, weights), real in host_tiles((X, self.weights), size):
            try:
                points, has_nan, traits = read(tile).value
            except ValueError:
                # The error must count its row in the whole sample.
                whole(self.family, X)
                raise
            if (bad := np.asarray(has_nan) & (weights > 0)).any():
                raise ValueError(
                    f"The point at row {len(tiles) * size + bad.argmax()} holds NaN. Drop it, or "
                    "fill it in. A model of missing values needs a mask beside the filled values."
                )
            tiles.append((points, self.on_device(np.where(np.arange(size) < real, weights, 0))))
        return tiles, traits

    def _sums(self, x: np.ndarray, directions: np.ndarray) -> np.ndarray:
        rows = np.vstack([x, directions]).astype(self.dtype)
        try:
            parts = [self._tile_sums(rows, *tile).value for tile in self.tiles]
        except (TypeError, ValueError, NotImplementedError):
            if not len(directions):
                raise
            # JAX cannot differentiate this gradient again, as when it calls back to Python.
            self.has_exact_hessian = False
            return self._sums(x, directions[:0])
        return np.sum([np.asarray(part, float) for part in parts], axis=0)

    def evaluate(self, x: np.ndarray) -> Point:
        # Nearly every trial is taken, so a small Hessian comes with it, from the same program.
        with_hessian = self.has_exact_hessian and len(x) <= _TOGETHER
        x = x.astype(self.dtype).astype(float)
        sums = self._sums(x, np.eye(len(x) * with_hessian, len(x)))
        self._latest = (x, sums[1:, 1:]) if len(sums) > 1 else None
        return Point(x, float(sums[0, 0]), sums[0, 1:])

    def hessian(self, x: np.ndarray) -> np.ndarray | None:
        if not self.has_exact_hessian:
            return None
        if self._latest is not None and np.array_equal(self._latest[0], x):
            return self._latest[1]
        together = min(len(x), _TOGETHER)
        blocks = (np.eye(together, len(x), start) for start in range(0, len(x), together))
        hessian = np.vstack([self._sums(x, block)[1:, 1:] for block in blocks])[: len(x)]
        return hessian if self.has_exact_hessian else None

    def complaint(self, x: np.ndarray) -> str:
        program = operation_in(self.in_float64, _log_probs)
        parts = [program(self.family, self.on_device(x), tile).value for tile, _ in self.tiles]
        columns = (
            np.concatenate(column)[: len(self.weights)] for column in zip(*parts, strict=True)
        )
        values, has_score = columns
        if (bad := ~np.isfinite(values) & (self.weights > 0)).any():
            value = values[bad][0]
            return _UNSUPPORTED.format(value, bad.argmax(), bad.sum(), len(bad)) + (
                _MARGINAL if np.isnan(value) else ""
            )
        if (bad := ~has_score & (self.weights > 0)).any():
            return _NO_SCORE.format(bad.argmax(), values[bad][0])
        return ""
