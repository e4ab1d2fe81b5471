"""An information whose points come from a stream: the host makes each pass, batch by batch."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.operations import operation_in
from kmjax._runtime.precision import Wide
from kmjax._runtime.transforms import is_traced
from kmjax.data.points import Points
from kmjax.data.streams import Part, as_long_as
from kmjax.density.source import FromData, Located, Measure
from kmjax.fisher import summing
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.rows import Rows
from kmjax.fisher.summing import Information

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


class Portion(NamedTuple):
    """The problem of one batch, whose first `length` points follow `start` of `total` others.

    The sample of a stream has no `length`, and stands for the whole.
    """

    problem: Problem
    located: Located
    total: int
    start: Array | int = 0
    length: Array | None = None

    @property
    def source(self) -> FromData:
        return cast(FromData, self.problem.source)

    def measure(self) -> Measure:
        """The measure of the batch alone."""
        return self.source.measure_after(self.problem.model, self.located, self.start)

    def in_whole(self, measure: Measure) -> Measure:
        """That measure with the weights that it has in the whole stream."""
        each, share = measure.length // self.source.total, self.source.total / self.total
        if (length := self.length) is None:
            return measure._replace(share=share)

        def tile(indices: Array) -> tuple[Points, Array]:
            X, weights = measure.tile(indices)
            return X, jnp.where(indices < length * each, weights * share, 0)

        return measure._replace(tile=tile, first=self.start * each, share=share)


def _portions(problem: Problem, label: str) -> Iterator[Portion]:
    source = problem.source
    assert isinstance(source, FromData) and source.streamed is not None
    for batch, start, length in source.streamed.stream.parts(label):
        own = dataclasses.replace(problem, source=source.on(as_long_as(batch, source.batch)))
        place: Any = np.int32(start), np.int32(length)
        with Part(None, start, length).named_in_errors():
            located = own.source.locate(own.model)
        yield Portion(own, located, source.total, *place)


def _on_portion(step: Callable[..., T], portion: Portion, *arguments: Any) -> T:
    with Part(None, int(portion.start), 0).named_in_errors():
        # Waiting keeps the host from reading batches faster than they are used.
        return jax.block_until_ready(step(portion, *arguments))


def fold(step: Callable[[Portion, T], T], state: T, problem: Problem, label: str) -> T:
    """One pass over the stream of a problem."""
    for portion in _portions(problem, label):
        state = _on_portion(step, portion, state)
    return state


def examine(
    float64: bool, problem: Problem, located: Located, builder: Builder
) -> tuple[Wide[Information], Array]:
    """`summing.sum_and_check` for a stream, with a program for each step."""
    source, centre = cast(FromData, problem.source), None
    if not (problem.normalized or problem.centres_each_point):
        centre = fold(operation_in(float64, _add_to_mean), None, problem, "mean score")
    sample = Portion(
        dataclasses.replace(problem, source=source.on(source.batch)), located, source.total
    )
    run = lambda step, portion, *rest: _on_portion(
        operation_in(float64, _step), portion, centre, step, *rest
    )
    return summing.sum_and_check(builder, sample, lambda: _portions(problem, "information"), run)


def _step(portion: Portion, centre: Centre, step: Callable[..., T], *arguments: Any) -> T:
    rows = summing.rows_of(
        portion.problem, portion.measure(), None if centre is None else centre.value
    )
    return step(portion.problem, rows._replace(measure=portion.in_whole(rows.measure)), *arguments)


def _add_to_mean(portion: Portion, mean: Centre) -> Centre:
    own = Rows(portion.problem.model, portion.in_whole(portion.measure())).mean_score()
    return Wide(own if mean is None else mean.value + own)
