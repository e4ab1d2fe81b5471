"""What a Fisher kernel says about theta on a sample: standard errors and influence."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.checks import checked
from kmjax._runtime.holding import PyTree
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation, operation_in
from kmjax._runtime.precision import floats, in_working_precision
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import detached, is_traced, nan_unless
from kmjax.data.batches import Batch, as_batch
from kmjax.fisher.kernel import ReadyFisher, fisher_in, problem_of, ready
from kmjax.fisher.routes.dense import Full
from kmjax.fisher.routes.whitened import Whitened
from kmjax.fisher.sources.conditional import Conditional
from kmjax.kernel import Kernel, plan_of

# A parameter takes part in a redundant direction if its share of it is above this.
LEAST_PART = 1e-6


def on_sample(k: Kernel, X: Any, who: str, exact: bool = True) -> tuple[ReadyFisher, Batch]:
    """The Fisher kernel `k` for the sample `X`, whose own covariates a conditional one takes.

    With `exact`, the kernel must have the full and undamped information.
    """
    problem = problem_of(fisher := fisher_in(k, who))
    if not count(X := as_batch(X)):
        raise ValueError(f"{who} needs at least one point.")
    if exact and (problem.damped or problem.structure != "full"):
        raise ValueError(
            f"{who} is right only with the full information. Build the kernel without damping or "
            "another structure."
        )
    if isinstance(source := problem.source, Conditional):
        covariates = source.accept_covariates(X)
        if source.streamed is not None or not _are_same(covariates, source.batch):
            source = source.on(covariates)
            return ReadyFisher.of(dataclasses.replace(problem, source=source)), X
    return ready(fisher), X


def _are_same(first: Batch, second: Batch) -> bool:
    layouts = {jax.tree.structure(batch) for batch in (first, second)}
    if is_traced((first, second)) or len(layouts) > 1:
        return False
    return all(map(np.array_equal, jax.tree.leaves(first), jax.tree.leaves(second)))


def unit_whitener(k: ReadyFisher) -> tuple[Array, Array, Array]:
    """The whitener at unit diagonal, the scales of the parameters, and the redundant directions.

    The last are orthonormal columns, filled up with zeros. Call this inside float64 work.
    """
    model, (metric, _, findings) = in_working_precision(
        (k.problem.value.model, k.information.value)
    )
    scales = jnp.sqrt(jnp.diag(metric.matrix(model)))
    whitener = metric.whitener if isinstance(metric, Full) else metric.whiten(jnp.eye(model.size))
    unit = scales[:, None] * whitener
    redundant = jnp.linalg.svd(detached(unit))[0] * (jnp.arange(model.size) >= findings.rank)
    return unit, scales, redundant


def whitened_scores(k: ReadyFisher, X: Batch) -> Array:
    """The features of a sample, with a centre from draws of its own for each covariate."""
    return Whitened(k.problem, k.information, same_draws=False).embed(X)


@checked
def standard_errors(k: Kernel, X: Any, robust: bool = False) -> PyTree:
    """The standard error of each entry of theta, as an estimate from the sample `X`.

    The result is shaped like theta, and is `inf` for an entry that the model does not identify.

    Args:
        k: a `km.Fisher` kernel at the estimate, with the full and undamped information.
        X: the sample. A `Conditional` information is taken at its covariates.
        robust: whether to use the sandwich (HC0), which holds if the model is wrong.

    Examples:
        >>> coin = lambda logit, x: jax.nn.log_sigmoid((2 * x - 1) * logit)
        >>> k = km.Fisher(coin, 0.0, km.Finite([0, 1]))
        >>> round(float(km.standard_errors(k, [0, 1] * 50)), 4)
        0.2
    """
    return _standard_errors(*on_sample(k, X, "standard_errors"), bool(robust))


@float64_operation
def _standard_errors(k: ReadyFisher, X: Batch, robust: bool) -> PyTree:
    unit, scales, redundant = unit_whitener(k)
    features, n = whitened_scores(k, X), count(X)
    if robust:
        variances = jnp.mean((features @ unit.T) ** 2, axis=0)
    else:
        variances = jnp.sum(unit**2, axis=1) * nan_unless(jnp.isfinite(features).all())
    is_identified = jnp.linalg.norm(redundant, axis=1) < LEAST_PART
    errors = jnp.sqrt(jnp.where(is_identified, variances, 1) / n) * reciprocal(scales)
    return _like_theta(k, jnp.where(is_identified, errors, jnp.inf))


@checked
def influence(k: Kernel, X: Any) -> PyTree:
    """Each point's pull on the estimate, `I^+ score / n`: shaped like theta, with a row per point.

    Dropping a point moves the estimate by about minus its row. A `Conditional` information is
    taken at the covariates of `X`. The kernel's structure and damping apply.
    """
    problem = problem_of(fisher_in(k, "influence"))
    shape = count(X := as_batch(X)), problem.model.size
    require_memory(shape, "The influence", "Score fewer parameters, or use km.gram.", copies=4)
    compiled = operation_in(not problem.is_large, _influence)
    return compiled(*on_sample(k, X, "influence", exact=False))


def _influence(k: ReadyFisher, X: Batch) -> PyTree:
    plan: Any = plan_of(k)
    return jax.vmap(lambda row: _like_theta(k, row))(plan.solved(plan.embed(X)) / count(X))


def _like_theta(k: ReadyFisher, vector: Array) -> PyTree:
    return ravel_pytree(jax.tree.map(floats, k.problem.value.model.parameters))[1](vector)
