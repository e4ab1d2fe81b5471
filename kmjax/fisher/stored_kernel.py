"""The stored form of a Fisher kernel whose information has been worked out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.operations import operation, operation_in
from kmjax._runtime.precision import Wide, with_all_digits
from kmjax._runtime.tiling import count, map_each, take
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Get, OwnForm, Put, get_each, put_each
from kmjax._storage.points import get_points, put_points
from kmjax._storage.probes import note_probe, require_same_probe
from kmjax.data.batches import Batch, as_batch
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, as_points
from kmjax.density.model import Model
from kmjax.density.source import Source
from kmjax.density.support import Support
from kmjax.fisher.kernel import Fisher, ReadyFisher, problem_of
from kmjax.fisher.problem import Problem
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.sampled import Sampled
from kmjax.fisher.stored import get_information, put_information

# The log-density is probed at these steps from a point of the support, or at as many other points.
_STEPS = np.array([0, 0.37, -0.23, 1.3, -2.1, 3.7, 11.3, 47.1])


def _parts(problem: Problem) -> dict[str, Any]:
    return {
        "theta": problem.model.theta,
        "information": problem.source,
        "log_density": problem.model.log_density,
        "damping": problem.given_damping,
    }


def _facts(problem: Problem) -> dict[str, Any]:
    return {"type": "Fisher", "structure": problem.structure, "normalized": problem.normalized}


def _put(archive: Archive, name: str, k: ReadyFisher, put: Put) -> None:
    problem = k.problem.value
    archive.note(name, **_facts(problem))
    put_each(archive, name, _parts(problem), put)
    put_information(archive, name, k.information)
    if (X := _probed_points(problem.source, problem.model)) is not None:
        put_points(archive, f"{name}/probed_points", X)
        note_probe(archive, name, _probe(problem, X))


def _get(archive: Archive, name: str, like: Fisher | ReadyFisher, get: Get) -> ReadyFisher:
    problem = problem_of(like)
    archive.require_facts(name, **_facts(problem))
    theta, source, log_density, damping = get_each(archive, name, _parts(problem), get)
    model = dataclasses.replace(problem.model, log_density=log_density, theta=theta)
    problem = dataclasses.replace(problem, model=model, source=source, given_damping=damping)
    problem = problem if problem.is_large else jax.tree.map(with_all_digits, problem)
    probe = lambda: _probe(problem, get_points(archive, f"{name}/probed_points", as_batch))
    require_same_probe(archive, name, probe, 8 * problem.model.score_error)
    return ReadyFisher(Wide(problem), get_information(archive, name, problem.model))


READY_FISHER = OwnForm(
    ReadyFisher,
    _put,
    _get,
    lambda archive, name, like: (
        isinstance(like, Fisher | ReadyFisher) and f"{name}/metric" in archive.parts
    ),
)


@operation
def _probed_points(source: Source, model: Model) -> Batch | None:
    """A few points at which the information may have used the log-density."""
    indices = jnp.arange(len(_STEPS))
    spaced = lambda X: take(X, np.linspace(0, count(X) - 1, len(_STEPS)).astype(int))
    if isinstance(source, Sampled | Support):
        return jax.vmap(lambda i: _outcome(source, model, i))(indices)
    if isinstance(source, Conditional):
        given = lambda i, x: _outcome(source.support_of((x, None)), model, i, x)
        X = spaced(source.batch)
        return X, jax.vmap(given)(indices, as_points(X))
    return None if (example := source.example()) is None else spaced(example)


def _outcome(source: Source, model: Model, index: Array, *covariate: Points) -> Points:
    """A draw, or a point of a support with each part moved by a step, if that stays inside."""
    if isinstance(source, Sampled):
        return source.draw(model, index, *covariate)
    listed = without_origins(as_points(source.example()))
    parts, structure = jax.tree.flatten(take(listed, index[None] % count(listed)))
    for i, part in enumerate(parts):
        moved = [*parts[:i], part + jnp.asarray(_STEPS)[index].astype(part.dtype), *parts[i + 1 :]]
        parts[i] = jnp.where(
            source.excludes(jax.tree.unflatten(structure, moved))[0], part, moved[i]
        )
    return take(jax.tree.unflatten(structure, parts), 0)


def _probe(problem: Problem, X: Batch) -> Array:
    return operation_in(not problem.is_large, _log_densities)(problem.model, X)


def _log_densities(model: Model, X: Batch) -> Array:
    """The log-density of each point, at theta and beside it, where a factor of 0 hides nothing."""
    points = model.points(X)

    def at(shift: Array) -> Array:
        moved = jax.tree.map(lambda x: (x + shift * (1 + x)).astype(x.dtype), model.parameters)
        return map_each(lambda x: model.log_prob(x, moved), points, 1)

    return jax.lax.map(at, jnp.array([0, 0.02, 0.4]))
