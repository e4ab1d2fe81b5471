"""The score test of a likelihood against a kernel: does theta vary over the points?"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.cheap import Doubt
from kmjax._linalg.chi_squares import mixture_tail
from kmjax._runtime.checks import checked
from kmjax._runtime.holding import decode
from kmjax._runtime.host import float64_on_host, is_untransformed, to_host
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.density.closed_form import ClosedForm
from kmjax.density.model import Model
from kmjax.density.source import FromData, Measure
from kmjax.fisher.routes.direct import formula_rows
from kmjax.fisher.samples import over_tiles
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.given import Given
from kmjax.fisher.sources.sampled import Sampled
from kmjax.kernel import Kernel, as_kernel, on_float64_plans
from kmjax.ops.products import feature_count
from kmjax.plans.base import Plan
from kmjax.stats.score_testing import span_of, study_for_test
from kmjax.stats.studies import Study

# An eigenvalue below this share of the variance before the projection is round-off.
_ROUNDOFF = 1e-13
_FEWER_FEATURES = "Approximate the kernel with km.nystrom, or test fewer entries of theta."


class KernelScoreTest(NamedTuple):
    """The statistic, and its p-value."""

    statistic: float
    pvalue: float


@checked
def kernel_score_test(
    k: Kernel, X: Any, kernel: Kernel, Z: Any, tested: Any = None, *, weights: Any = None
) -> KernelScoreTest:
    """The test that theta is the same for all points of `X`, and no random function of `Z`.

    The statistic is the sum of `kernel(Z[i], Z[j])` times the Fisher kernel of the tested entries
    between points i and j, over the number of points. With a linear kernel on genotypes this is
    SKAT, and with `km.Brownian()` on time it is Nyblom's test of parameter stability. The p-value
    is the tail of a mixture of chi-squares, and allows for the estimation of theta.

    Args:
        k: a `km.Fisher` kernel at the estimate, with the full and undamped information. The
            variance of each score is the model's own, if the information is `Conditional`, a
            support or a sampler. Otherwise it comes from the scores themselves.
        X: the sample.
        kernel: the covariance of the random function. One with few features takes any number of
            points, and any other takes a few thousand.
        Z: its argument, with a row for each point of `X`.
        tested: the entries of theta that may vary, as for `score_test`. By default they are all
            that are not `Fixed`.
        weights: how many times each point occurs.

    Examples:
        >>> coin = lambda logit, x: jax.nn.log_sigmoid((2 * x - 1) * logit)
        >>> k, flips = km.Fisher(coin, 0.0, km.Finite([0, 1])), [0] * 20 + [1] * 20
        >>> km.kernel_score_test(k, flips, km.Brownian(), np.arange(40) / 40).pvalue < 1e-7
        True
    """
    if not is_untransformed():
        raise TypeError("kernel_score_test cannot run under jit, grad or vmap.")
    study, choice = study_for_test(k, X, weights, tested, "kernel_score_test")
    require_same_index(X=X, Z=Z)
    if count(Z := as_batch(Z)) != (n := count(study.X)):
        raise ValueError(f"Z needs one row for each of the {n} points, got {count(Z)}.")
    rows, inverse = study.sample(), study.inverse("kernel_score_test")
    model = study.problem.model
    sizes = [leaf.size for leaf in jax.tree.leaves(model.parameters)]
    is_fitted = np.repeat([x.trained for x in model.freedoms], sizes)
    is_tested, inverse = is_fitted if choice is None else choice.tested, to_host(inverse)
    varying, fitted = (_columns(span_of(inverse.value, x)) for x in (is_tested, is_fitted))
    if not (width := varying.shape[1]):
        raise ValueError("The tested entries of theta have no information.")
    (_, scores, counts), directions = to_host(rows.value), np.hstack([varying, fitted])
    basis, whitened = (
        inverse.value.metric.whitener @ directions,
        inverse.value.whiten(scores) @ directions,
    )
    nuisance, source = whitened[:, width:], study.problem.source
    require_memory((*whitened.shape, width), "The covariances", _FEWER_FEATURES, 3, "f8")
    precision = np.eye(fitted.shape[1]) / study.total
    if source.is_conditional:
        covariances = _conditional_covariances(study, basis, width)
    elif isinstance(source, FromData | Given):
        covariances = whitened[:, :width, None] * whitened[:, None]
        precision = np.linalg.pinv(counts * nuisance.T @ nuisance)
    else:
        covariances = varying.T @ directions
    covariances = covariances * counts[:, None, None]

    # Fitting theta takes from each tested score its regression on the sum of the fitted scores.
    features = _features(as_kernel(kernel), Z)
    require_memory((features.shape[1] * width,) * 2, "The covariance", _FEWER_FEATURES, 4, "f8")
    loadings = np.vstack([features.T @ covariances[:, a, width:] for a in range(width)])
    sums = (counts * whitened[:, :width].T @ features).ravel()
    sums -= loadings @ precision @ (counts @ nuisance)
    block = lambda a, b: covariances[:, a, b] * features.T @ features
    variance = np.block([[block(a, b) for b in range(width)] for a in range(width)])
    values = np.linalg.eigvalsh(variance - loadings @ precision @ loadings.T)
    if not (values := values[values > _ROUNDOFF * np.trace(variance)]).size:
        raise ValueError(
            "The fitted entries of theta explain all that the kernel could, so there is nothing "
            "to test. The kernel may be constant over Z, or linear in the model's own covariates."
        )
    return KernelScoreTest(float(sums @ sums / study.total), mixture_tail(values, sums @ sums))


def _columns(projection: Any) -> np.ndarray:
    """An orthonormal basis of what a projection keeps."""
    values, vectors = np.linalg.eigh(projection)
    return vectors[:, values > 0.5]


@on_float64_plans
def _features_or_gram(plan: Plan, Z: Batch) -> Wide[tuple[Any, Any]]:
    if feature_count(plan, A := plan.embed(Z)) <= count(Z):
        return Wide((plan.features(A), None))
    require_memory((count(Z),) * 2, "The Gram matrix of Z", _FEWER_FEATURES, copies=4)
    return Wide((None, plan.block(A, A)))


def _features(kernel: Kernel, Z: Batch) -> np.ndarray:
    """A root of the Gram matrix, with no more columns than it needs."""
    from scipy.linalg.lapack import dpstrf  # It is slow to import.

    features, gram = to_host(_features_or_gram(kernel, Z).value)
    sizes = np.diag(gram) if features is None else features.sum(axis=1)
    if not (finite := np.isfinite(sizes)).all():
        raise ValueError(f"The kernel is not finite at row {finite.argmin()} of Z.")
    if features is not None:
        return features
    lower, pivots, rank, _ = dpstrf(gram, lower=True)
    return np.tril(lower)[np.argsort(pivots), :rank]


def _conditional_covariances(study: Study, basis: Any, width: int) -> Any:
    """For each covariate, the first `width` rows of the covariance of its score along a `basis`."""
    source, model = study.problem.source, study.problem.model
    assert isinstance(source, Conditional)
    if isinstance(support := source.support, Sampled | ClosedForm):
        rows = (
            rows_per_tile(model.size * support.num_samples)
            if isinstance(support, Sampled)
            else formula_rows(model, support)
        )
        one = lambda X, _: _compiled_covariances(model, source.on(X), basis, width).value
        return np.concatenate(over_tiles(one, source.batch, Wide(np.ones(source.total)), rows))[
            : source.total
        ]
    with float64_on_host():
        with contextlib.suppress(Doubt):
            return np.concatenate(list(_on_host(model, source, basis, width, cheaply=True)))
        return np.concatenate(list(_on_host(model, source, basis, width, cheaply=False)))


def _on_host(
    model: Model, source: Conditional, basis: np.ndarray, width: int, cheaply: bool
) -> Iterator[Any]:
    portions = decode(source.on(source.batch)).portions(decode(model), cheaply)
    assert portions is not None
    for measure in portions.parts:
        assert measure.scored is not None
        yield _by_covariate(measure, measure.scored[1] @ basis, width)


@float64_operation
def _compiled_covariances(model: Model, source: Any, basis: Any, width: int) -> Wide[Array]:
    if isinstance(source.support, ClosedForm):
        axes = jnp.eye(model.size)
        each = lambda x: source.support.expectations(model, (x,), axes).information
        return Wide(basis[:, :width].T @ jax.vmap(each)(source._points(model)) @ basis)
    measure = source.measure(model, None)
    scores = model.scores(measure.tile(jnp.arange(measure.length))[0])[1]
    return Wide(_by_covariate(measure, scores @ basis, width))


def _by_covariate(measure: Measure, scores: Any, width: int) -> Any:
    rows: Any = np.arange(measure.length)
    weights = measure.tile(rows)[1].reshape(measure.groups, -1, 1)
    weights, scores = (
        weights / weights.sum(axis=1, keepdims=True),
        scores.reshape(*weights.shape[:2], -1),
    )
    scores = scores - (weights * scores).sum(axis=1, keepdims=True)
    return (weights * scores[:, :, :width]).mT @ scores
