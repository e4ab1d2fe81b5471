"""What set-up work and regression leave, to and from the named quantities that are stored.

These names are part of the format. They stay as they are when the classes behind them change.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.holding import decode
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import (
    Wide,
    in_working_precision,
    is_single,
    to_device,
    with_all_digits,
)
from kmjax._runtime.tiling import count, take
from kmjax._tracing.thresholds import points_for
from kmjax.data.batches import Batch, as_batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.checks import Findings
from kmjax.fisher.metrics.base import Metric
from kmjax.fisher.metrics.dense import Full
from kmjax.fisher.metrics.diagonal import Diagonal
from kmjax.fisher.metrics.iterative import Iterated, Reference
from kmjax.fisher.metrics.known import KnownFull
from kmjax.fisher.metrics.kronecker import Kronecker
from kmjax.fisher.metrics.woodbury import Woodbury, of_points
from kmjax.fisher.scores.blocks import Block, Rotation
from kmjax.fisher.scores.layouts import ROLES, Layout
from kmjax.fisher.scores.scorer import Scorer, plain_blocks
from kmjax.fisher.summing import Information
from kmjax.gp.methods import KrylovPredictor, by_method
from kmjax.gp.regression import EXAMPLES, Fitted, Posterior
from kmjax.gp.systems import DensePredictor, FeaturePredictor
from kmjax.io.archive import Archive, mismatch, too_new
from kmjax.io.points import get_points, put_points
from kmjax.kernel import Kernel, on_float64_plans
from kmjax.likelihood.priors import Placed, Quadrature, _Grid, _Window
from kmjax.ops.solving import Iterative, MatrixFree
from kmjax.plans.base import Plan

# Arrays by name. "points" is a batch, and a quantity that is None is not stored.
Quantities = dict[str, Any]

# The loaded kernel may differ from the saved one by this share of its size: float32 allows as much.
_SAME_KERNEL = 2e-3


class Form(NamedTuple):
    """How one class is stored: its quantities, and the way back from them and some context."""

    cls: type
    quantities: Callable[[Any], Quantities]
    restore: Callable[..., Any]


def _put(archive: Archive, name: str, forms: dict[str, Form], part: Any) -> None:
    (kind,) = (kind for kind, form in forms.items() if type(part) is form.cls)
    archive.note(name, kind=kind)
    for key, value in forms[kind].quantities(part).items():
        if key == "points":
            put_points(archive, f"{name}/{key}", value)
        else:
            archive.put(f"{name}/{key}", value)


def _get(archive: Archive, name: str, forms: dict[str, Form]) -> tuple[Form, Quantities]:
    if (kind := archive.facts(name)["kind"]) not in forms:
        too_new(f"The file's {name} is of the unknown kind {kind!r}")
    quantities = {key: to_device(value) for key, value in archive.under(name).items()}
    if "points" in quantities or archive.facts(f"{name}/points"):
        quantities["points"] = get_points(archive, f"{name}/points", as_batch)
    return forms[kind], quantities


def _as_saved(model: Model, X: Batch) -> Points:
    """Stored points as the log-density saw them, though it may now run in a wider type."""
    return points_for(model.log_prob, X)


def _of_woodbury(metric: Woodbury) -> Quantities:
    reference, roots, lower, damping = metric.factor.value
    figures = {"root_weights": roots, "cholesky": lower, "damping": damping}
    return {"points": reference.points, "centre": metric.centre, **figures}


@operation
def _woodbury(q: Quantities, model: Model, lower: Array | None) -> Metric:
    """A float64 factor is right only for the very scores that it came from, so it is made again."""
    scorer = Scorer(model, plain_blocks(model), q.get("centre"))
    return of_points(scorer, _as_saved(model, q["points"]), q["root_weights"], q["damping"], lower)


def _load_woodbury(q: Quantities, model: Model) -> Metric:
    lower = q.pop("cholesky")
    return _woodbury(q, model, lower if lower.dtype == np.float32 and is_single() else None)


def _of_kronecker(metric: Kronecker) -> Quantities:
    quantities: Quantities = {}
    for i, block in enumerate(metric.blocks):
        quantities[f"{i}_eigenvalues"] = block.values
        if (rotation := block.rotation) is not None:
            axes = [(ROLES.index(role), length) for role, length in rotation.layout.axes]
            quantities |= {f"{i}_left": rotation.left, f"{i}_right": rotation.right}
            quantities[f"{i}_axes"] = np.array(axes, int).reshape(-1, 2)
    return quantities


def _kronecker(q: Quantities, model: Model) -> Kronecker:
    def block(i: int) -> Block:
        if f"{i}_axes" not in q:
            return Block(q[f"{i}_eigenvalues"])
        layout = Layout(tuple((ROLES[role], n) for role, n in np.asarray(q[f"{i}_axes"]).tolist()))
        return Block(
            q[f"{i}_eigenvalues"], Rotation(q.get(f"{i}_left"), q.get(f"{i}_right"), layout)
        )

    return Kronecker(tuple(map(block, range(len(jax.tree.leaves(model.parameters))))))


def _of_iterated(metric: Iterated) -> Quantities:
    quantities = _of_kronecker(metric.preconditioner)
    if (reference := metric.reference) is not None:
        quantities |= {
            "points": (reference.points, reference.covariates),
            "weights": reference.weights,
        }
    return quantities | {"damping": metric.damping, "centre": metric.centre}


@operation
def _reference(q: Quantities, model: Model) -> Reference:
    (points, covariates), weights = q["points"], q["weights"]
    if covariates is None:
        return Reference(_as_saved(model, points), weights)
    runs = jax.tree.map(lambda y: y.reshape(count(covariates), -1, *y.shape[1:]), points)
    X, runs = jax.vmap(lambda y: _as_saved(model, (covariates, y)), in_axes=1, out_axes=1)(runs)
    outcomes = jax.tree.map(lambda y: y.reshape(len(weights), *y.shape[2:]), runs)
    return Reference(outcomes, weights, jax.tree.map(lambda x: x[:, 0], X))


def _iterated(q: Quantities, model: Model) -> Metric:
    reference = _reference(q, model) if "points" in q else None
    return Iterated(_kronecker(q, model), reference, q["damping"], q.get("centre"))


# A new metric needs one entry here, and a row in docs/saving.md.
METRICS = {
    "diagonal": Form(
        Diagonal, lambda m: {"diagonal": m.values}, lambda q, _: Diagonal(q["diagonal"])
    ),
    "full": Form(
        Full,
        lambda m: {"matrix": m.information, "inverse_root": m.whitener},
        lambda q, _: Full(q["matrix"], q["inverse_root"]),
    ),
    "known": Form(
        KnownFull,
        lambda m: {
            "matrix": m.information,
            "inverse_root": m.whitener,
            "null_space": m.dropped,
            "resolution": m.hidden,
        },
        lambda q, _: KnownFull(
            q["matrix"], q["inverse_root"], None, q["null_space"], q["resolution"]
        ),
    ),
    "woodbury": Form(Woodbury, _of_woodbury, _load_woodbury),
    "kronecker": Form(Kronecker, _of_kronecker, _kronecker),
    "iterated": Form(Iterated, _of_iterated, _iterated),
}
_FINDINGS = "rank", "log_mass", "mean_score", "error"


def put_information(archive: Archive, name: str, information: Wide[Information]) -> None:
    found = decode(information.value)
    _put(archive, f"{name}/metric", METRICS, found.metric)
    archive.put(f"{name}/centre", found.centre)
    for figure in _FINDINGS:
        archive.put(f"{name}/diagnosis/{figure}", getattr(found.findings, figure))


def get_information(archive: Archive, name: str, model: Model) -> Wide[Information]:
    form, quantities = _get(archive, f"{name}/metric", METRICS)
    figures: Quantities = jax.tree.map(to_device, archive.under(f"{name}/diagnosis"))
    centre = to_device(archive.get(key)) if (key := f"{name}/centre") in archive.arrays else None
    return Wide(Information(form.restore(quantities, model), centre, Findings(**figures)))


def _nodes(rule: Quadrature, **more: Any) -> Quantities:
    possible, logs = np.asarray(rule.weights.mantissa) > 0, np.asarray(rule.weights.exponent)
    return {"points": rule.thetas, "log_weights": np.where(possible, logs, -np.inf), **more}


def _weighted(q: Quantities) -> tuple[Batch, Scaled]:
    logs = np.asarray(q["log_weights"])
    possible = logs > -np.inf
    weights = possible.astype(logs.dtype), np.where(possible, logs, logs.max())
    return q["points"], Scaled(*map(to_device, weights))


PRIORS = {
    "nodes": Form(Quadrature, _nodes, lambda q: Quadrature(*_weighted(q))),
    "grid": Form(
        _Grid,
        lambda rule: _nodes(rule, tolerance=rule.allowed, dimension=rule.dim),
        lambda q: _Grid(*_weighted(q), q["tolerance"].item(), q["dimension"].item()),
    ),
    "counts": Form(
        _Window,
        lambda rule: _nodes(rule, tolerance=rule.allowed, edge=rule.edge),
        lambda q: _Window(*_weighted(q), q["tolerance"].item(), q["edge"]),
    ),
}


def put_prior(archive: Archive, name: str, prior: Placed) -> None:
    _put(archive, name, PRIORS, decode(prior.nodes.value))


def get_prior(archive: Archive, name: str) -> Placed:
    form, quantities = _get(archive, name, PRIORS)
    return Placed(Wide(form.restore(quantities)))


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
    _put(archive, f"{name}/solution", SOLUTIONS, fitted.predictor)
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
    form, quantities = _get(archive, f"{name}/solution", SOLUTIONS)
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
