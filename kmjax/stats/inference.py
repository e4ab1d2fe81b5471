"""What a Fisher kernel says about theta on a sample: its covariance, and each point's influence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.checks import checked, require
from kmjax._runtime.holding import Held, PyTree, pin_function, release
from kmjax._runtime.host import namespace
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation, operation_in
from kmjax._runtime.precision import Wide, floats, with_all_digits
from kmjax._runtime.small import small_operation
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import nan_unless
from kmjax._tracing.calling import apply
from kmjax.data.batches import Batch
from kmjax.data.points import as_points
from kmjax.density.model import Model
from kmjax.fisher.kernel import ReadyFisher
from kmjax.fisher.problem import theta_alone
from kmjax.fisher.samples import require_whole
from kmjax.kernel import Kernel, plan_of
from kmjax.params.tangents import free_directions
from kmjax.stats.sandwich import group_codes, sandwich
from kmjax.stats.studies import LEAST_PART, Inverse, study_of

Function = Callable[[PyTree], PyTree]


class Spread(NamedTuple):
    """Estimates, whose covariance is `loadings @ middle @ loadings.T` if they are identified."""

    estimates: PyTree
    loadings: Array
    middle: Array
    is_identified: Array


def spread_of(
    who: str, k: Kernel, X: Any, robust: bool, groups: Any, lags: Any, weights: Any, of: Any
) -> Wide[Spread]:
    """The work behind `covariance`, `standard_errors` and `summary`, of which `who` names one."""
    if not isinstance(robust, bool | np.bool):
        raise TypeError(
            f"robust must be True or False, got {robust!r:.60}. For clustered errors pass "
            "groups=labels, and for Newey-West's pass lags=number."
        )
    function = None if of is None else pin_function(of, "of")
    study = study_of(k, X, weights, who)
    if robust or groups is not None or lags is not None:
        codes = None if groups is None else group_codes(groups, X, count(study.X))
        inverse, squares = sandwich(study, codes, lags)
    else:
        if not study.is_own_sample:
            study.sample()  # This checks the points.
        inverse, squares = study.inverse(who), None
    model = study.problem.model
    free = free_directions(model.freedoms, model.parameters)
    values: Wide[tuple[PyTree, Any]] = Wide(
        (jax.tree.map(with_all_digits, model.parameters), np.eye(model.size))
    )
    if function is not None:
        values = _delta(theta_alone(model), function)
    return _spread(values, free, inverse, squares, study.total)


@float64_operation
def _delta(model: Model, of: Held) -> Wide[tuple[PyTree, Array]]:
    """`of(theta)`, and its derivative."""
    vector, unravel = model.flat()

    def values(vector: Array) -> tuple[Array, PyTree]:
        theta = release(model.at(unravel(vector)).theta)
        tree = jax.tree.map(floats, apply(release(of), given=(theta,)))
        return ravel_pytree(tree)[0], tree

    jacobian, estimates = jax.jacfwd(values, has_aux=True)(vector)
    is_finite = jnp.isfinite(ravel_pytree(estimates)[0])
    return Wide((estimates, jacobian * nan_unless(is_finite)[:, None]))


@small_operation
def _spread(
    values: Wide[tuple[PyTree, Any]],
    free: Any,
    inverse: Wide[Inverse],
    squares: Wide[Array] | None,
    total: Array,
) -> Wide[Spread]:
    """The spread of some `values` with their derivative, where theta moves along `free` alone."""
    (estimates, jacobian), xp = values.value, namespace(free)
    jacobian = xp.where(free.any(axis=1), jacobian, 0) @ (free @ free.T)
    require(
        xp.isfinite(jacobian).all(),
        "of(theta) or its derivative is not finite, so the delta method gives no error for it.",
    )
    unit, scales, redundant = inverse.value.at_unit_diagonal()
    rows = jacobian * reciprocal(scales)
    norm = lambda x: xp.linalg.norm(x, axis=1)
    is_identified = norm(rows @ redundant) <= LEAST_PART * norm(rows)
    is_identified &= ~xp.any((jacobian != 0) & (scales == 0), axis=1)
    middle = xp.eye(len(unit)) if squares is None else squares.value / total
    return Wide(Spread(estimates, rows @ unit, middle / total, is_identified))


@checked
def covariance(
    k: Kernel,
    X: Any,
    robust: bool = False,
    *,
    groups: Any = None,
    lags: int | None = None,
    weights: Any = None,
    of: Function | None = None,
) -> Array:
    """The covariance matrix of theta as an estimate from the sample `X`, in `ravel_pytree` order.

    A `Fixed` entry has zeros. An entry that the model does not identify has a variance of `inf`,
    and covariances of NaN. No small-sample factor is applied.

    Args:
        k: a `km.Fisher` kernel at the estimate, with the full and undamped information.
        X: the sample. A `Conditional` information is taken at its covariates.
        robust: whether to use the sandwich (HC0), which holds if the model is wrong. Its bread is
            the observed Hessian, whatever the kernel's information.
        groups: a label for each point. The sandwich then allows any dependence within a group.
        lags: the sandwich then allows dependence between points up to so many rows apart, with
            Newey and West's weights.
        weights: how many times each point occurs.
        of: a function of theta. The result is then that of its value, by the delta method.
    """
    return _covariance(spread_of("covariance", k, X, robust, groups, lags, weights, of))


@small_operation
def _covariance(spread: Wide[Spread]) -> Array:
    xp = namespace(spread.value.middle)
    _, loadings, middle, is_identified = spread.value
    matrix = loadings @ middle @ loadings.T
    unknown = xp.where(xp.eye(len(matrix), dtype=bool), xp.inf, xp.nan)
    return xp.where(is_identified & is_identified[:, None], (matrix + matrix.T) / 2, unknown)


@checked
def standard_errors(
    k: Kernel,
    X: Any,
    robust: bool = False,
    *,
    groups: Any = None,
    lags: int | None = None,
    weights: Any = None,
    of: Function | None = None,
) -> PyTree:
    """The standard error of each entry of theta, or of `of(theta)`, and shaped like it.

    The arguments are those of `covariance`. The error of a `Fixed` entry is 0, and that of an
    entry which the model does not identify is `inf`.

    Examples:
        >>> coin = lambda logit, x: jax.nn.log_sigmoid((2 * x - 1) * logit)
        >>> k = km.Fisher(coin, 0.0, km.Finite([0, 1]))
        >>> round(float(km.standard_errors(k, [0, 1] * 50)), 4)
        0.2
    """
    return _shaped_errors(spread_of("standard_errors", k, X, robust, groups, lags, weights, of))


def errors_of(spread: Spread) -> Any:
    """The standard errors, as a vector. Call this inside float64 work."""
    xp = namespace(spread.loadings)
    variances = xp.sum(spread.loadings @ spread.middle * spread.loadings, axis=1)
    errors = xp.where(variances <= 0, 0, xp.sqrt(xp.where(variances <= 0, 1, variances)))
    return xp.where(spread.is_identified, errors, xp.inf)


@small_operation
def _shaped_errors(spread: Wide[Spread]) -> PyTree:
    (leaves, structure), errors = jax.tree.flatten(spread.value.estimates), errors_of(spread.value)
    parts = namespace(errors).split(errors, np.cumsum([x.size for x in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
    )


@checked
def influence(k: Kernel, X: Any, *, weights: Any = None) -> PyTree:
    """Each point's pull on the estimate, `I^+ score / n`: shaped like theta, with a row per point.

    Dropping a point, or one copy of a point with `weights`, moves the estimate by about minus its
    row. A `Fixed` entry does not move. A `Conditional` information is taken at the covariates of
    `X`. The kernel's structure and damping apply.
    """
    study = study_of(k, X, weights, "influence")
    shape = count(study.X), study.problem.model.size
    require_memory(shape, "The influence", "Score fewer parameters, or use km.gram.", copies=4)
    compiled = operation_in(not study.problem.is_large, _influence)
    return compiled(study.ready(), study.X, study.weights)


def _influence(k: ReadyFisher, X: Batch, weights: Array | None) -> PyTree:
    plan: Any = plan_of(k)
    model = k.problem.value.model
    weights = jnp.ones(count(X)) if weights is None else weights
    factors = require_whole(as_points(X)) * (weights > 0) / weights.sum()
    unravel = ravel_pytree(jax.tree.map(floats, model.parameters))[1]

    def shaped(row: Array) -> PyTree:
        leaves, structure = jax.tree.flatten(unravel(row))
        pairs = zip(model.freedoms, leaves, strict=True)
        return jax.tree.unflatten(structure, [x.project(leaf) * x.scored for x, leaf in pairs])

    return jax.vmap(shaped)(plan.solved(plan.embed(X)) * factors[:, None])
