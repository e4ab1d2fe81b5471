"""What every source of information gives."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import Held, pin, release
from kmjax._runtime.host import is_local, to_host
from kmjax._runtime.nodes import Node
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import concrete
from kmjax.data.batches import Batch, as_batch, match
from kmjax.data.points import Points
from kmjax.data.streams import Stream, survey
from kmjax.data.weights import weighted_batch
from kmjax.density.model import Model
from kmjax.density.scorer import Scorer
from kmjax.params.domains import REFERENCE

# What `Source.locate` has found, which only the same source reads, or None if it took no search.
Located = Wide[Any] | None
# A portion on the host has up to this many rows, and this many scores.
_PORTION_ROWS, _PORTION_SCORES = 2**15, 2**21


def rows_per_portion(model: Model) -> int:
    return min(_PORTION_ROWS, _PORTION_SCORES // model.size)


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
        scored: for a measure on the host, the log-density and the scores at all its points.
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
    frequencies: Any = None
    draws: Array | None = None
    scored: tuple[Any, Any] | None = None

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


class Portions(NamedTuple):
    """A measure on the host, in parts that each fit in memory.

    Attributes:
        scorer: the model on the host.
        sample: a part from all over, for the checks. Its weights sum to 1.
        parts: the parts of the whole, which are made as they are read.
    """

    scorer: Scorer
    sample: Measure
    parts: Iterable[Measure]


class Source(Node):
    """The base of every choice of `information`."""

    def locate(self, model: Model) -> Located:
        """The nodes of the measure, if they take a search. It runs as a program of its own."""
        return None

    def measure(self, model: Model, located: Located) -> Measure:
        """The points over which the information is a mean, differentiable in theta."""
        raise NotImplementedError

    def portions(self, model: Model, cheaply: bool) -> Portions | None:
        """The measure of a concrete model on the host, or None if this source has none.

        With `cheaply` it takes a cheap rule, and it or its parts may raise `Doubt`.
        """
        return None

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

    @property
    def is_conditional(self) -> bool:
        """Whether a point is a pair of a covariate and an outcome."""
        return False

    def stand_in(self) -> "Source":
        """A source that treats a user's points as this one does, without its bulk data."""
        return self

    def rounded_up(self) -> "Source":
        """An equal source with one of 16 lengths to an octave, so that few programs serve."""
        return self

    def num_present(self) -> int:
        """`num_points` without those of weight 0, or 0 if that takes a search."""
        return self.num_points() or 0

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

    def snap(self, X: Points) -> Points:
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
    weights: Held = eqx.field(metadata={"domain": REFERENCE})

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

    def stand_in(self) -> Source:
        return self.on(take(to_host(self.batch), slice(1)))

    def num_present(self) -> int:
        weights = None if self.weights is None else concrete(release(self.weights))
        present = self.total if weights is None else np.count_nonzero(weights)
        return super().num_present() // self.total * int(present)

    def rounded_up(self) -> Source:
        total = self.total
        more = -total % (1 << max(total.bit_length() - 5, 0))
        if not more or self.streamed is not None or not is_local(self.batch):
            return self
        counts = np.ones(total) if self.weights is None else to_host(release(self.weights))
        filled = jax.tree.map(lambda x: np.concatenate([x, x[:more]]), to_host(self.batch))
        with jax.enable_x64(True):
            filled = jax.device_put(filled)
        # The rows that fill up are sound already, so they need not pass through `weighted_batch`.
        source = self.on(filled)
        object.__setattr__(source, "weights", pin(np.append(counts, np.zeros(more))))
        return source

    def in_portions(
        self, measure_of: Callable[[np.ndarray], Measure], each: int
    ) -> tuple[Measure, Iterator[Measure]]:
        """The sample and the parts, from the measure of up to `each` of the user's points."""
        total, counts = self.total, to_host(release(self.weights))

        def part(start: int) -> Measure:
            measure = measure_of(rows := np.arange(start, min(start + each, total)))
            share = len(rows) / total
            factors = (
                np.full(len(rows), share)
                if counts is None
                else share * counts[rows] / counts.mean()
            )
            return measure._replace(
                first=start * measure.group_size, share=share, frequencies=factors
            )

        if total <= each:
            return (whole := part(0)), iter([whole])
        rows = np.linspace(0, total - 1, max(each // 4, 1)).astype(int)
        sample = measure_of(rows)._replace(share=len(rows) / total)
        return sample, map(part, range(0, total, each))

    def measure_after(self, model: Model, located: Located, before: Array | int) -> Measure:
        """`measure`, for a batch that follows so many points of a stream."""
        return self.measure(model, located)
