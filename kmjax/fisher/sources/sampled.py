"""The information as a mean over draws from the model."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.holding import Held, pin, pin_function, release, require_key
from kmjax._runtime.limits import require_size
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.tiling import map_tiles, sum_tiles, take
from kmjax._runtime.transforms import detached, tangent_only
from kmjax._tracing.calling import apply
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.source import Located, Measure, Source
from kmjax.params.domains import reference

# A draw is made from its index, which is a 32-bit integer.
MOST_DRAWS = 2**31 - 1


class Sampled(Source):
    """The mean over `num_samples` draws `sampler(key, theta)`, made tile by tile.

    The gradient in theta weights the draws by their likelihood ratio, so the sampler need not be
    differentiable.
    """

    num_samples: int = eqx.field(static=True)
    sampler: Held = reference()
    key: Held = reference()

    def __init__(self, sampler: Callable[..., Any], key: Array, num_samples: int = 10_000):
        self.sampler = pin_function(sampler, "sampler")
        self.key = pin(require_key(key))
        if num_samples == int(num_samples):
            num_samples = int(num_samples)
        self.num_samples = operator.index(num_samples)
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, got {num_samples:,}.")
        require_size(self.num_samples, MOST_DRAWS, "num_samples", "Take fewer draws.")

    def num_points(self) -> int:
        return self.num_samples

    @property
    def is_random(self) -> bool:
        return True

    def draw(self, model: Model, index: Array, *covariate: Points) -> Points:
        """Draw number `index`. A conditional sampler also takes its covariate."""
        key = jax.random.fold_in(release(self.key), index)
        given = key, release(detached(model.theta))
        return apply(self.sampler, *covariate, given=given, sampler=True)

    def measure(self, model: Model, located: Located) -> Measure:
        return sampled_measure(model, lambda i: self.draw(model, i), self.num_samples)


def sampled_measure(model: Model, draw: Callable[[Array], Points], number: int) -> Measure:
    """Equal weights on `draw(0)`, ..., `draw(number - 1)`, moving as likelihood ratios do."""
    points: Any = jax.vmap(jax.jit(lambda index: detached(draw(index))))
    entries = sum(x.size for x in jax.tree.leaves(jax.eval_shape(points, jnp.arange(1))))
    if number * entries <= policy().drawn_entries:
        # The sum and each check would otherwise compile a copy of the sampler.
        points = functools.partial(
            take, map_tiles(points, jnp.arange(number), rows_per_tile(entries))
        )

    def draws(indices: Array) -> tuple[Points, Array]:
        X = points(indices)
        return X, jnp.exp(tangent_only(model.log_probs(X)))

    ratios = lambda indices, real: jnp.sum(draws(indices)[1] * real)
    limit = rows_per_tile(model.size)
    total = number + tangent_only(sum_tiles(ratios, jnp.zeros(()), number, limit))

    def tile(indices: Array) -> tuple[Points, Array]:
        X, ratio = draws(indices)
        return X, ratio / total

    return Measure(number, tile, "sampled")
