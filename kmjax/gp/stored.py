"""The stored form of a posterior."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import Held
from kmjax._runtime.precision import Wide, in_working_precision, to_device, with_all_digits
from kmjax._runtime.tiling import take
from kmjax._storage.archive import Archive, mismatch
from kmjax._storage.forms import Form, Get, Put, Quantities, get_form, put_form
from kmjax._storage.points import as_json, get_points, put_points
from kmjax._storage.probes import note_probe, require_same_probe
from kmjax.data.batches import Batch, as_batch
from kmjax.gp.inducing import Summary
from kmjax.gp.labels import Classes
from kmjax.gp.likelihoods import Categorical, FromFunction, Likelihood
from kmjax.gp.methods import KrylovPredictor, by_method
from kmjax.gp.moments import Fitted
from kmjax.gp.observations import prior_means
from kmjax.gp.predictors import DensePredictor, FeaturePredictor, Gain
from kmjax.gp.regression import EXAMPLES, Posterior, posterior_of
from kmjax.kernel import Kernel, on_float64_plans
from kmjax.kernels.stored import probe_of
from kmjax.ops.solving import Iterative, MatrixFree
from kmjax.params.domains import unwrap
from kmjax.plans.base import Plan

# A loaded function may differ from the saved one by this share of its size, as float32 allows.
_SAME_FUNCTION = 2e-3
_PARTS = {"first_gram": "kernel", "first_means": "mean", "first_likelihoods": "likelihood"}


def _krylov(q: Quantities, plan: Plan, X: Batch, method: Iterative) -> KrylovPredictor:
    C = MatrixFree.build(plan, plan.embed(X), q["noise"], method)
    return KrylovPredictor(q["weights"], C.points, C.noise, C.preconditioner, method)


SOLUTIONS = {
    "cholesky": Form(
        DensePredictor,
        lambda p: {"weights": p.weights, "cholesky": p.gain.factor[0]},
        lambda q, plan, X, _: DensePredictor(
            q["weights"], Gain(q["cholesky"][None]), plan.embed(X)
        ),
    ),
    "gain": Form(
        DensePredictor,
        lambda p: {"weights": p.weights, **vars(p.gain)},
        lambda q, plan, X, _: DensePredictor(q.pop("weights"), Gain(**q), plan.embed(X)),
    ),
    "features": Form(
        FeaturePredictor,
        lambda p: {"weights": p.weights, "covariance_root": p.root},
        lambda q, *_: FeaturePredictor(q["weights"], q["covariance_root"]),
    ),
    "iterative": Form(KrylovPredictor, lambda p: {"weights": p.weights, "noise": p.noise}, _krylov),
}


@on_float64_plans
def _first_values(
    plan: Plan, mean: Held, likelihood: Likelihood | None, X: Batch, y: Batch | None, c: int
) -> dict[str, Array]:
    """The functions at the first points, which tell whether `like` has the same ones."""
    A = plan.embed(X := take(X, slice(EXAMPLES)))
    values, means = {"first_gram": plan.block(A, A)}, prior_means(mean, X, c)
    if callable(mean):
        values["first_means"] = means
    if isinstance(likelihood, FromFunction) and likelihood.function is not None:
        points = likelihood.observations(y, means)
        at = lambda shift: jax.vmap(likelihood.log_density)(means + shift, points)
        values["first_likelihoods"] = jnp.nan_to_num(jax.vmap(at)(jnp.array([0, 0.5])), neginf=0)
    return values


def store_posterior(archive: Archive, name: str, posterior: Posterior, put: Put) -> None:
    """Store a posterior. `put` stores its kernel, and the arrays inside its functions."""
    k, mean, method = posterior.kernel.value, posterior.prior_mean.value, posterior.method
    fitted, likelihood = posterior.fitted.value, posterior.likelihood.value
    predictor = fitted.predictor
    put(archive, f"{name}/kernel", k)
    if predictor.weights.ndim != 2:
        raise ValueError("km.save takes one posterior at a time, not a batch of them from vmap.")
    settings = None if method is None else dataclasses.asdict(method)
    archive.note(name, type="Posterior", one_target=fitted.one_target, iterative=settings)
    is_scaled = isinstance(predictor, DensePredictor) and predictor.gain.scale is not None
    unused = "cholesky" if is_scaled else "gain"
    forms = {kind: form for kind, form in SOLUTIONS.items() if kind != unused}
    put_form(archive, f"{name}/solution", forms, predictor)
    put_points(archive, f"{name}/points", fitted.points)
    note_probe(archive, name, probe_of(k, fitted.points))
    if fitted.summary is not None:
        put_points(archive, f"{name}/inducing_points", fitted.summary.points)
        archive.put(f"{name}/whitener", fitted.summary.whitener)
    if mean is not None:
        archive.note(name, mean="function" if callable(mean) else "number")
        put(archive, f"{name}/mean", unwrap(mean))
    if isinstance(likelihood, Categorical):
        labels = np.asarray(likelihood.classes.labels)
        archive.note(name, classes=as_json(labels.tolist()), class_type=labels.dtype.str)
    elif isinstance(likelihood, FromFunction):
        archive.note(name, outputs=likelihood.outputs)
        put(archive, f"{name}/likelihood", likelihood.function)
        put_points(archive, f"{name}/observations", fitted.observations)
    elif np.isfinite(noise := np.asarray(fitted.noise)):
        archive.note(name, noise=float(noise))
    X, y, c = fitted.points, fitted.observations, predictor.weights.shape[1]
    for key, value in _first_values(k, mean, likelihood, X, y, c).items():
        archive.put(f"{name}/{key}", value)


def _restored_mean(archive: Archive, name: str, like: Any, get: Get) -> Held:
    if (kind := archive.facts(name).get("mean")) != "function":
        return kind and archive.get(f"{name}/mean")
    if not isinstance(like, Posterior) or not callable(like.prior_mean.value):
        raise ValueError(
            f"The prior mean of {name} is a function, which a file cannot hold. Load it with a "
            "posterior that has that mean as like: one on a few points will do."
        )
    return get(archive, f"{name}/mean", like.prior_mean.value)


def _restored_likelihood(archive: Archive, name: str, like: Any, get: Get) -> Likelihood | None:
    if "classes" in (facts := archive.facts(name)):
        names = (tuple(x) if isinstance(x, list) else x for x in facts["classes"])
        return Categorical(Classes(tuple(names), facts["class_type"]))
    if "outputs" not in facts:
        return None
    own = like.likelihood.value if isinstance(like, Posterior) else None
    if isinstance(own, FromFunction) and own.function is not None:
        return FromFunction(get(archive, f"{name}/likelihood", own.function), facts["outputs"])
    # Only `log_density` needs the function, and it says so.
    unused = f"{name}/likelihood", f"{name}/first_likelihoods"
    archive.unread -= {key for key in archive.unread if key.startswith(unused)}
    return FromFunction(None, facts["outputs"])


def restore_posterior(archive: Archive, name: str, like: Any, get: Get) -> Posterior:
    """The stored posterior. `like` is a posterior with its functions, or only its kernel."""
    if not isinstance(k := like.kernel.value if isinstance(like, Posterior) else like, Kernel):
        mismatch(f"{name} is a posterior in the file, but like has {type(like).__name__}")
    facts, k = archive.facts(name), jax.tree.map(with_all_digits, get(archive, f"{name}/kernel", k))
    mean = _restored_mean(archive, name, like, get)
    likelihood = _restored_likelihood(archive, name, like, get)
    batch = lambda key: get_points(archive, f"{name}/{key}", as_batch)
    X, y = batch("points"), batch("observations") if "outputs" in facts else None
    form, quantities = get_form(archive, f"{name}/solution", SOLUTIONS)
    c = quantities["weights"].shape[1]
    for key, value in _first_values(k, mean, likelihood, X, y, c).items():
        saved = archive.get(f"{name}/{key}")
        if not np.abs(np.asarray(value) - saved).max() <= _SAME_FUNCTION * np.abs(saved).max():
            mismatch(
                f"the {_PARTS[key]} of {name} has other values, so one of its functions has changed"
            )
    require_same_probe(archive, name, lambda: probe_of(k, X))
    summary = None
    if f"{name}/whitener" in archive.arrays:
        summary = Summary(batch("inducing_points"), to_device(archive.get(f"{name}/whitener")))
    method = None if facts["iterative"] is None else Iterative(**facts["iterative"])
    predictor = _predictor(k, X, Wide(quantities), form.restore, method).value
    noise = to_device(np.float64(facts.get("noise", np.inf)))
    fitted = Fitted(predictor, X, y, summary, noise, facts["one_target"])
    return posterior_of(k, mean, likelihood, Wide(jax.tree.map(to_device, fitted)), method)


@by_method
def _predictor(
    plan: Plan,
    X: Batch,
    quantities: Wide[Quantities],
    restore: Callable[..., Any],
    method: Iterative | None,
) -> Wide[Any]:
    return Wide(restore(in_working_precision(quantities.value), plan, X, method))
