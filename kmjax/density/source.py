"""What every source of information gives."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import Held, pin
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, as_batch, match
from kmjax.data.points import Points
from kmjax.data.streams import Stream, survey
from kmjax.data.weights import weighted_batch
from kmjax.density.model import Model
from kmjax.params.domains import reference

# What `Source.locate` has found, which only the same source reads, or None if it took no search.
Located = Wide[Any] | None


class Measure(NamedTuple):
    """`length` points with weights that sum to 1. `tile(indices)` gives some of both.

    Attributes:
        kind: whether the mean over them is the model's expectation, an estimate of it, or neither.
        groups: the points come in this many runs of equal length, one for each covariate.
        log_mass: that of an exact measure before it was normalised.
        rule: the figures of the adaptive rule that placed the points, if one did.
        support: that of an exact measure, at its first covariate if it has any.
        first: for one batch of a stream, the number of rows before its own.
        share: for part of a stream, its length over that of the whole.
        frequencies: a factor on the weights of each group, which `weighted` applies.
        draws: how many independent points a random measure is worth, if not its whole length.
    """

    length: int
    tile: Callable[[Array], tuple[Points, Array]]
    kind: Literal["exact", "sampled", "data"]
    groups: int = 1
    log_mass: Array | None = None
    rule: Rule | None = None
    support: Any = None
    first: Array | int = 0
    share: float = 1.0
    frequencies: Array | None = None
    draws: Array | None = None

    def weighted(self, indices: Array) -> tuple[Points, Array]:
        """`tile`, with each group counted as often as it occurs."""
        X, weights = self.tile(indices)
        if self.frequencies is None:
            return X, weights
        return X, weights * self.frequencies[indices // self.group_size]

    @property
    def whole_length(self) -> int:
        return round(self.length / self.share)

    @property
    def group_size(self) -> int:
        return self.length // self.groups

    def leading(self, most: int) -> int:
        """How many first points a check may read, near `most`. It takes exact groups whole."""
        each = self.group_size if self.kind == "exact" else 1
        return min(self.length, max(most // each, 1) * each)


class Source(eqx.Module):
    """The base of every choice of `information`."""

    def locate(self, model: Model) -> Located:
        """The nodes of the measure, if they take a search. It runs as a program of its own."""
        return None

    def measure(self, model: Model, located: Located) -> Measure:
        """The points over which the information is a mean, differentiable in theta."""
        raise NotImplementedError

    def length(self, located: Located) -> int:
        """The length of the measure."""
        return self.num_points() or 0

    def num_points(self) -> int | None:
        """The length of the measure, or None if that takes a search."""
        return None

    @property
    def is_random(self) -> bool:
        """Whether the points are draws or data, so that too few leave the information singular."""
        return False

    @property
    def support(self) -> "Source":
        """The source of the part of a point that the model describes."""
        return self

    def example(self) -> Batch | None:
        """A batch of the source's own points, whose layout other points must match."""
        return None

    def accept(self, X: Batch) -> Batch:
        """A batch of a user's points, checked to have the layout of the source's own."""
        example = self.example()
        return X if example is None else match(X, example)

    def excludes(self, X: Points) -> Array:
        """For each point, whether the source declares that it cannot occur."""
        return jnp.zeros(count(X), bool)

    def snap(self, model: Model, X: Points) -> Points:
        """The points, with each that is a rounded atom of the support moved onto that atom."""
        return X

    def support_of(self, point: Points) -> "Source":
        """The support in which one point must lie, to name it in an error."""
        return self


class Streamed(NamedTuple):
    """A stream, and how many points it has."""

    stream: Stream
    total: int


def reference_points(X: Any, name: str) -> Held:
    """A non-empty batch, pinned."""
    if not count(batch := as_batch(X)):
        raise ValueError(f"{name} needs at least one point.")
    return pin(batch)


def read_data(X: Any, weights: Any, name: str) -> tuple[Held, Held, Streamed | None]:
    """`reference_points` of a batch or of a sample of a stream, and their weights, pinned."""
    if not isinstance(X, Stream):
        X, weights = weighted_batch(X, weights)
        return reference_points(X, name), pin(weights), None
    if weights is not None:
        raise TypeError(f"{name} takes weights only with arrays, not with a km.Stream.")
    total, sample = survey(X)
    return pin(sample), None, Streamed(X, total)


class FromData(Source):
    """A source with a batch of the user's. Of a stream it holds a sample, for checks and shapes."""

    streamed: Streamed | None = eqx.field(static=True)
    weights: Held = reference()

    @property
    def batch(self) -> Batch:
        raise NotImplementedError

    @property
    def total(self) -> int:
        """The number of the user's points."""
        return count(self.batch) if self.streamed is None else self.streamed.total

    def on(self, batch: Batch, weights: Any = None) -> "FromData":
        """The same source with another batch, and its weights."""
        raise NotImplementedError

    def measure_after(self, model: Model, located: Located, before: Array) -> Measure:
        """`measure`, for a batch that follows so many points of a stream."""
        return self.measure(model, located)
