"""An information whose points come from a stream: the host makes each pass, batch by batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.operations import operation, operation_in
from kmjax._runtime.precision import Wide, in_working_precision
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import is_traced
from kmjax.data.points import Points
from kmjax.data.streams import as_long_as
from kmjax.density.model import Model
from kmjax.density.source import FromData, Located, Measure
from kmjax.fisher import summing
from kmjax.fisher.checks import require_convergence
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes import iterative
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.routes.iterative import Iterated, Reference, Vectors
from kmjax.fisher.rows import Rows
from kmjax.fisher.summing import Information, Sums

T = TypeVar("T")
# The mean score of all the data, if it is to be taken from every score.
Centre = Wide[Array] | None


def require_concrete(tree: Any) -> None:
    """Refuse to read a stream under a transformation, which would keep all its batches."""
    if is_traced((tree, jax.lax.iota(np.int32, 1))):
        raise TypeError(
            "A km.Stream cannot be read under jit, grad or vmap. Make the call outside them, or "
            "km.freeze the kernel first if only its information reads the stream."
        )


def _value(wide: Wide[T] | None) -> T | None:
    return None if wide is None else wide.value


class _Portion(NamedTuple):
    """The problem of one batch, whose first `length` points follow `start` of `total` others."""

    problem: Problem
    located: Located
    start: Array
    length: Array
    total: int

    def measure(self) -> Measure:
        """The measure of the batch alone."""
        source = self.problem.source
        assert isinstance(source, FromData)
        measure = source.measure_after(self.problem.model, self.located, self.start)
        require_convergence(measure)
        return measure

    def in_whole(self, measure: Measure) -> Measure:
        """That measure with the weights that it has in the whole stream."""
        source = self.problem.source
        assert isinstance(source, FromData)
        each, share = measure.length // source.total, source.total / self.total

        def tile(indices: Array) -> tuple[Points, Array]:
            X, weights = measure.tile(indices)
            return X, jnp.where(indices < self.length * each, weights * share, 0)

        return measure._replace(tile=tile, first=self.start * each, share=share)

    def rows(self, centre: Centre) -> Rows:
        rows = summing.rows_of(self.problem, self.measure(), _value(centre))
        return rows._replace(measure=self.in_whole(rows.measure))


def _fold(step: Callable[[_Portion, T], T], state: T, problem: Problem, label: str) -> T:
    """One pass over the stream of a problem."""
    source = problem.source
    assert isinstance(source, FromData) and source.streamed is not None
    for part in source.streamed.stream.parts(label):
        own = dataclasses.replace(problem, source=source.on(as_long_as(part.batch, source.batch)))
        with part.named_in_errors():
            place: Any = np.int32(part.start), np.int32(part.length), source.total
            # Waiting keeps the host from reading batches faster than they are used.
            portion = _Portion(own, own.source.locate(own.model), *place)
            state = jax.block_until_ready(step(portion, state))
    return state


def examine(
    float64: bool, problem: Problem, located: Located, builder: Builder
) -> tuple[Wide[Information], Array]:
    """`pipeline._examine`. The steps before and after a pass see the source's sample."""
    source, compiled = problem.source, lambda fn: operation_in(float64, fn)
    assert isinstance(source, FromData)
    sample = dataclasses.replace(problem, source=source.on(source.batch))
    centre, sums = None, None
    if not (problem.normalized or problem.centres_each_point):
        centre = _fold(compiled(_add_to_mean), None, problem, "mean score")
    fixtures = sample, located, source.total, centre
    for stage in summing.passes(builder):
        sums = compiled(_begin)(fixtures, stage, sums)
        step = lambda portion, sums, stage=stage: compiled(_add)(portion, centre, stage, sums)
        sums = _fold(step, sums, problem, "information")
    return compiled(_conclude)(fixtures, builder, sums)


def _sample_rows(sample: Problem, located: Located, total: int, centre: Centre) -> Rows:
    assert isinstance(sample.source, FromData)
    measure = sample.source.measure(sample.model, located)
    share = count(sample.source.batch) / total
    return summing.rows_of(sample, measure._replace(share=share), _value(centre))


def _begin(fixtures: Any, builder: Builder, earlier: Wide[Sums] | None) -> Wide[Sums]:
    return Wide(summing.begin(builder, _sample_rows(*fixtures), _value(earlier)))


def _add(portion: _Portion, centre: Centre, builder: Builder, sums: Wide[Sums]) -> Wide[Sums]:
    return Wide(summing.add(builder, portion.rows(centre), sums.value))


def _conclude(fixtures: Any, builder: Builder, sums: Wide[Sums]) -> tuple[Wide[Information], Array]:
    return summing.conclude(fixtures[0], builder, _sample_rows(*fixtures), sums.value)


def _add_to_mean(portion: _Portion, mean: Centre) -> Centre:
    rows = Rows(portion.problem.model, portion.in_whole(portion.measure()))
    term = lambda tile: tile.scores.sums(tile.weights[None])[0]
    own = rows.sum(term, jnp.zeros(rows.model.size))
    return Wide(own if mean is None else mean.value + own)


def solve(problem: Problem, metric: Wide[Iterated], B: Vectors) -> tuple[Vectors, Array]:
    """`iterative.solve`, with a pass over the stream for each product."""
    reference = operation_in(problem.source.num_points() is None, _reference)

    def times(V: Vectors) -> Vectors:
        step = lambda portion, sums: _add_product(
            reference(portion), problem.model, metric, V, sums
        )
        return _fold(step, _damped(metric, V), problem, "solving")

    state = _on_metric(iterative.begin, metric, B)
    while state.goes_on:
        state = _on_metric(iterative.advance, metric, state, times(state.direction))
    return state.solution, _on_metric(iterative.errors, metric, B, state, times(state.solution))


def _reference(portion: _Portion) -> Reference:
    return Reference.of(portion.in_whole(portion.measure()))


@operation
def _on_metric(fn: Callable[..., T], metric: Wide[Iterated], *arguments: Any) -> T:
    return fn(in_working_precision(metric.value), *arguments)


@operation
def _damped(metric: Wide[Iterated], V: Vectors) -> Vectors:
    return [in_working_precision(metric.value.damping) * x for x in V]


@operation
def _add_product(
    reference: Reference, model: Model, metric: Wide[Iterated], V: Vectors, sums: Vectors
) -> Vectors:
    scorer = in_working_precision(metric.value).scorer(model)
    return jax.tree.map(jnp.add, sums, reference.times(scorer, V))
