"""A Fisher kernel at an estimate, beside the sample from which that was made."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.host import namespace
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import detached, is_traced
from kmjax.data.batches import Batch, as_batch
from kmjax.data.weights import weighted_batch
from kmjax.density.model import Model
from kmjax.density.source import FromData
from kmjax.fisher.kernel import Fisher, ReadyFisher, fisher_in, problem_of, ready
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.dense import Full
from kmjax.fisher.routes.direct import data_of
from kmjax.fisher.samples import Sample, Weights, scored, weights_of
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.given import Identity
from kmjax.fisher.summing import Information
from kmjax.kernel import Kernel

# A parameter takes part in a redundant direction if its share of it is above this.
LEAST_PART = 1e-6


class Inverse(NamedTuple):
    """An information, ready to be inverted. `centre` is the round-off that all scores share."""

    metric: Full
    rank: Array
    centre: Array

    def at_unit_diagonal(self) -> tuple[Array, Array, Array]:
        """The whitener, the scales of the parameters, and the redundant directions.

        The last are orthonormal columns, filled up with zeros.
        """
        xp = namespace(self.metric.whitener)
        scales = xp.sqrt(xp.diag(self.metric.information))
        unit = scales[:, None] * self.metric.whitener
        redundant = xp.linalg.svd(detached(unit))[0] * (xp.arange(len(unit)) >= self.rank)
        return unit, scales, redundant

    def whiten(self, scores: Array) -> Array:
        self.metric.require_visible(self.metric.squared_parts(scores))
        return self.metric.whiten(scores - self.centre)


class Study(NamedTuple):
    """A kernel's problem and its sample. `kernel` is the user's, if the problem is still its own.

    `is_own_sample` says that the sample is the data of the information, which has checked it.
    """

    problem: Problem
    X: Batch
    weights: Weights
    kernel: Fisher | ReadyFisher | None
    is_own_sample: bool

    @property
    def total(self) -> Any:
        return weights_of(self.X, self.weights).sum()

    def ready(self) -> ReadyFisher:
        return ReadyFisher.of(self.problem) if self.kernel is None else ready(self.kernel)

    def sample(self) -> Wide[Sample]:
        return scored(self.problem, self.X, self.weights)

    def inverse(self, who: str) -> Wide[Inverse]:
        """The kernel's information, which `who` needs to be that of the model."""
        problem = self.problem
        if problem.damped or problem.structure != "full":
            raise ValueError(
                f"{who} is right only with the full information. Build the kernel without damping "
                "or another structure."
            )
        if isinstance(problem.source, Identity):
            raise ValueError(
                f"{who} needs the model's information, which km.Identity() is not. Use "
                "km.Observed(X), or a support such as km.Continuous()."
            )
        return inverse_of(problem, self.ready().information)


def inverse_of(problem: Problem, information: Wide[Information]) -> Wide[Inverse]:
    metric, centre, findings = information.value
    if not isinstance(metric, Full):
        metric = _as_full(problem.model, Wide(metric)).value
    if centre is None or not problem.normalized:
        centre = to_device(np.zeros(problem.model.size))
    return Wide(Inverse(metric, findings.rank, centre))


@float64_operation
def _as_full(model: Model, metric: Wide[Any]) -> Wide[Full]:
    return Wide(Full(metric.value.matrix(model), metric.value.whiten(jnp.eye(model.size))))


def study_of(k: Kernel, X: Any, weights: Any, who: str, tested: Sequence[bool] = ()) -> Study:
    """The Fisher kernel `k` for the sample `X`, with no scores for the `Fixed` leaves of theta.

    `tested` flags the leaves that keep their scores even so. A `Conditional` information moves to
    the covariates of the sample, and any other keeps its points.
    """
    problem = problem_of(fisher := fisher_in(k, who))
    model, source, is_own = problem.model, problem.source, False
    if weights is None and getattr(source, "weights", None) is None:
        X = as_batch(X)  # No row will be replaced, so the points are read only once.
    if isinstance(source, FromData):
        weights, is_own = _shared_weights(source, X, weights, who)
    X, weights = weighted_batch(X, weights)
    if not count(X):
        raise ValueError(f"{who} needs at least one point.")
    if isinstance(source, FromData) and not (is_own and _are_same(weights, data_of(source)[1])):
        if isinstance(source, Conditional):
            source = source.on(source.accept_covariates(X), weights)
        elif is_own:
            source = source.on(X, weights)
    pairs = zip(model.freedoms, tested or [False] * len(model.freedoms), strict=True)
    freedoms = tuple(x._replace(scored=x.trained or bool(flag)) for x, flag in pairs)
    if not any(x.scored for x in freedoms):
        raise ValueError(f"{who} needs an entry of theta that is not Fixed, or is named in tested.")
    is_same = source is problem.source and freedoms == model.freedoms
    model = dataclasses.replace(model, freedoms=freedoms)
    problem = dataclasses.replace(problem, model=model, source=source)
    kernel = fisher if is_same else None
    return Study(problem, X, weights, kernel, is_own and not isinstance(source, Conditional))


def _shared_weights(source: FromData, X: Any, weights: Any, who: str) -> tuple[Any, bool]:
    """The weights of a sample, and whether its points are those of the source.

    If they are, weights that were given to either apply to both.
    """
    if source.streamed is not None or count(source.batch) != count(as_batch(X)):
        return weights, False
    own, own_weights = data_of(source)
    shared = own_weights if weights is None else weights
    # Rows of weight 0 may hold anything, so both batches are read with the same weights.
    X, known = weighted_batch(X, None if is_traced(shared) else shared)
    is_conditional = isinstance(source, Conditional)
    X = source.accept_covariates(X) if isinstance(source, Conditional) else source.accept(X)
    is_same = _are_same(X, weighted_batch(own, known)[0])
    is_missed = own_weights is None and not is_conditional
    if is_same is None and shared is not None and (weights is None or is_missed):
        raise ValueError(
            f"Under a transformation, {who} cannot tell whether X holds the points of "
            f"{type(source).__name__}. Pass weights= to both."
        )
    return shared if is_same else weights, bool(is_same)


def _are_same(first: Any, second: Any) -> bool | None:
    """Whether two batches are equal, or None if that is not known."""
    if len({jax.tree.structure(first), jax.tree.structure(second)}) > 1:
        return False
    if is_traced((first, second)):
        return None
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))
