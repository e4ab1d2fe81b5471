"""The stored form of a posterior."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from kmjax._runtime.precision import (
    Wide,
    in_working_precision,
    with_all_digits,
)
from kmjax._runtime.tiling import take
from kmjax._storage.archive import Archive, mismatch
from kmjax._storage.forms import Form, Quantities, get_form, put_form
from kmjax._storage.points import get_points, put_points
from kmjax.data.batches import Batch, as_batch
from kmjax.gp.methods import KrylovPredictor, by_method
from kmjax.gp.regression import EXAMPLES, Fitted, Posterior
from kmjax.gp.systems import DensePredictor, FeaturePredictor
from kmjax.kernel import Kernel, on_float64_plans
from kmjax.ops.solving import Iterative, MatrixFree
from kmjax.plans.base import Plan

# The loaded kernel may differ from the saved one by this share of its size: float32 allows as much.
_SAME_KERNEL = 2e-3


def _krylov(q: Quantities, plan: Plan, X: Batch, method: Iterative) -> KrylovPredictor:
    C = MatrixFree.build(plan, plan.embed(X), q["noise"], method)
    return KrylovPredictor(q["weights"], C.points, C.noise, C.preconditioner, method)


SOLUTIONS = {
    "cholesky": Form(
        DensePredictor,
        lambda p: {"weights": p.weights, "cholesky": p.factor},
        lambda q, plan, X, _: DensePredictor(q["weights"], q["cholesky"], plan.embed(X)),
    ),
    "features": Form(
        FeaturePredictor,
        lambda p: {"weights": p.weights, "covariance_root": p.root},
        lambda q, *_: FeaturePredictor(q["weights"], q["covariance_root"]),
    ),
    "iterative": Form(KrylovPredictor, lambda p: {"weights": p.weights, "noise": p.noise}, _krylov),
}


@on_float64_plans
def _first_values(plan: Plan, X: Batch) -> Array:
    """The Gram matrix of the first points, which tells whether `like` has the same functions."""
    A = plan.embed(take(X, slice(EXAMPLES)))
    return plan.block(A, A)


def put_fit(archive: Archive, name: str, posterior: Posterior) -> None:
    """Store all of a posterior but its kernel."""
    fitted, method = posterior.fitted.value, posterior.method
    settings = None if method is None else dataclasses.asdict(method)
    archive.note(name, type="Posterior", one_target=fitted.one_target, iterative=settings)
    put_form(archive, f"{name}/solution", SOLUTIONS, fitted.predictor)
    put_points(archive, f"{name}/points", fitted.points)
    if fitted.predictor.weights.ndim != 2:
        raise ValueError("km.save takes one posterior at a time, not a batch of them from vmap.")
    archive.put(f"{name}/first_gram", _first_values(posterior.kernel.value, fitted.points))


def get_posterior(archive: Archive, name: str, k: Kernel) -> Posterior:
    """The posterior around the loaded kernel `k`."""
    facts, k = archive.facts(name), jax.tree.map(with_all_digits, k)
    X, saved = get_points(archive, f"{name}/points", as_batch), archive.get(f"{name}/first_gram")
    if not np.abs(np.asarray(_first_values(k, X)) - saved).max() <= _SAME_KERNEL * saved.max():
        mismatch(f"the kernel of {name} has other values, so one of its functions has changed")
    method = None if facts["iterative"] is None else Iterative(**facts["iterative"])
    form, quantities = get_form(archive, f"{name}/solution", SOLUTIONS)
    fitted = _fitted(k, X, Wide(quantities), form.restore, facts["one_target"], method)
    return Posterior(Wide(k), fitted, method)


@by_method
def _fitted(
    plan: Plan,
    X: Batch,
    quantities: Wide[Quantities],
    restore: Callable[..., Any],
    one_target: bool,
    method: Iterative | None,
) -> Wide[Fitted]:
    predictor = restore(in_working_precision(quantities.value), plan, X, method)
    return Wide(Fitted(predictor, X, one_target))
