"""The stored form of an information."""

import jax
import numpy as np
from jax import Array

from kmjax._runtime.holding import decode
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import (
    Wide,
    is_single,
    to_device,
)
from kmjax._runtime.tiling import count
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Form, Quantities, get_form, put_form
from kmjax._tracing.thresholds import points_for
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.checks import Findings
from kmjax.fisher.routes.base import Metric
from kmjax.fisher.routes.dense import Full
from kmjax.fisher.routes.diagonal import Diagonal
from kmjax.fisher.routes.iterative import Iterated, Reference
from kmjax.fisher.routes.known import KnownFull
from kmjax.fisher.routes.kronecker import Kronecker
from kmjax.fisher.routes.woodbury import Woodbury, of_points
from kmjax.fisher.scores.blocks import Block, Rotation
from kmjax.fisher.scores.layouts import ROLES, Layout
from kmjax.fisher.scores.scorer import Scorer, plain_blocks
from kmjax.fisher.summing import Information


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
    put_form(archive, f"{name}/metric", METRICS, found.metric)
    archive.put(f"{name}/centre", found.centre)
    for figure in _FINDINGS:
        archive.put(f"{name}/diagnosis/{figure}", getattr(found.findings, figure))


def get_information(archive: Archive, name: str, model: Model) -> Wide[Information]:
    form, quantities = get_form(archive, f"{name}/metric", METRICS)
    figures: Quantities = jax.tree.map(to_device, archive.under(f"{name}/diagnosis"))
    centre = to_device(archive.get(key)) if (key := f"{name}/centre") in archive.arrays else None
    return Wide(Information(form.restore(quantities, model), centre, Findings(**figures)))
