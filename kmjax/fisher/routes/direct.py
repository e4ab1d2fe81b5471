"""The information of a source that has no weighted points: the observed one, or a formula."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import Check
from kmjax._runtime.holding import release
from kmjax._runtime.host import namespace
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.small import small_operation
from kmjax._runtime.tiling import count, sum_tiles, take
from kmjax._runtime.transforms import detached, is_traced
from kmjax.data.batches import Batch
from kmjax.data.streams import gather
from kmjax.density.closed_form import ClosedForm, Expectations
from kmjax.density.model import Model
from kmjax.density.source import FromData, Source
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.matrices import Moments, information_of, summed
from kmjax.fisher.samples import Weights, over_tiles, scored, shares_of, weights_of
from kmjax.fisher.sources.observed import Observed, observed_information
from kmjax.fisher.summing import Information

# Finding and resolving the directions takes this many P x P arrays.
_COPIES = 24
# The mean score under a formula may lie this many standard deviations from 0.
_MEAN_FLOOR = 1e-4


def is_direct(source: Source) -> bool:
    return isinstance(source.support, Observed | ClosedForm)


def data_of(source: FromData) -> tuple[Batch, Weights]:
    """All the points of a source, and their weights."""
    if source.streamed is not None:
        return gather(source.streamed.stream), None
    weights = release(source.weights)
    return source.batch, weights if weights is None or is_traced(weights) else np.asarray(weights)


def direct_information(problem: Problem) -> Wide[Information]:
    """The information of such a source. Its findings hold the checks, which have not been read."""
    source, size = problem.source, problem.model.size
    remedy = "Score fewer parameters, or use km.Empirical or km.Sampled."
    require_memory((size, size), "The information", remedy, _COPIES, np.float64)
    if not problem.normalized and isinstance(source, FromData):
        raise ValueError(
            f"normalized=False needs the model's mean score at each point, which "
            f"{type(source.support).__name__} does not give. Add the normaliser to the log-density."
        )
    if isinstance(source, Observed):
        return observed_information(problem, scored(problem, *data_of(source)))
    return _by_formula(problem)


def _by_formula(problem: Problem) -> Wide[Information]:
    source, support = problem.source, problem.source.support
    assert isinstance(support, ClosedForm)

    def moments(basis: Wide[Array], model: Model, source: Any) -> Wide[Moments]:
        if source is support or not isinstance(source, FromData):
            return _alone(model, source, basis)
        X, weights = data_of(source)
        part = lambda X, shares: _over_covariates(model, source.on(X), shares, basis)
        # A formula is costly, so few covariates get a small tile.
        rows = min(formula_rows(model, support), 16 ** int(np.log2(count(X)) / 4))
        return summed(over_tiles(part, X, shares_of(Wide(weights_of(X, weights))), rows))

    first = moments(Wide(to_device(np.eye(problem.model.size))), problem.model, source)
    along = lambda basis: moments(basis, *detached((problem.model, source)))
    found, whitener = information_of(problem, first, along)
    holds, distance, is_centred = _verdict(detached(first), whitener)
    checks = Check(holds, support.complaint), *found.value.findings.checks
    if problem.normalized:
        checks += (Check(is_centred, _NOT_CENTRED, (distance,)),)
    findings = found.value.findings._replace(checks=checks)
    centre = None if problem.normalized else to_device(first.value.mean_score)
    return Wide(Information(found.value.metric, centre, findings))


_NOT_CENTRED = (
    "The mean score is {:.3g} standard deviations from 0, so this is not the information of a "
    "regular model. The log-density may lack a normaliser that depends on theta, such as the "
    "log-determinant, or may be multiplied by a weight: pass that as weights= instead."
)


def formula_rows(model: Model, support: ClosedForm) -> int:
    """How many covariates to take at a time."""
    size = support.size * model.size
    return 1 if rows_per_tile(size) <= 8 else rows_per_tile(size)


def _as_moments(found: Expectations) -> Moments:
    squares = jnp.outer(found.mean_score, found.mean_score)
    return Moments(found.information, found.mean_score, squares, 1.0 - found.holds)


@float64_operation
def _alone(model: Model, support: ClosedForm, basis: Wide[Array]) -> Wide[Moments]:
    return Wide(_as_moments(support.expectations(model, (), basis.value)))


@float64_operation
def _over_covariates(
    model: Model, source: Any, weights: Wide[Array], basis: Wide[Array]
) -> Wide[Moments]:
    X, B = source._points(model), basis.value
    each = jax.vmap(lambda x: _as_moments(source.support.expectations(model, (x,), B)))

    def part(indices: Array, real: Array) -> Moments:
        shares = weights.value[indices] * real
        return jax.tree.map(lambda x: jnp.tensordot(shares, x, 1), each(take(X, indices)))

    like = Moments(B, B[0], B, B[0, 0])
    return Wide(sum_tiles(part, like, count(X), formula_rows(model, source.support)))


@small_operation
def _verdict(moments: Wide[Moments], whitener: Wide[Array]) -> tuple[Array, Array, Array]:
    """Whether the formula held, the root mean square of the mean scores, and whether that is 0."""
    xp = namespace(whitener.value)
    W = whitener.value
    distance = xp.sqrt(xp.abs(xp.sum(W * (moments.value.squares @ W))))
    return moments.value.failures == 0, distance, distance < _MEAN_FLOOR * len(W) ** 0.5
