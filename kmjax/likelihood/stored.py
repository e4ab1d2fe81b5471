"""The stored form of a prior whose nodes have been placed."""

from typing import Any

import numpy as np

from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.holding import decode
from kmjax._runtime.precision import (
    Wide,
    to_device,
)
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Form, Get, OwnForm, Put, Quantities, get_form, put_form
from kmjax.data.batches import Batch
from kmjax.likelihood.priors import Density, Placed, Quadrature, _Grid, _Window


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


def _put(archive: Archive, name: str, prior: Placed, _: Put) -> None:
    archive.note(name, placed=True)
    put_form(archive, name, PRIORS, decode(prior.nodes.value))


def _get(archive: Archive, name: str, _like: Density | Placed, _: Get) -> Placed:
    form, quantities = get_form(archive, name, PRIORS)
    return Placed(Wide(form.restore(quantities)))


PLACED = OwnForm(
    Placed,
    _put,
    _get,
    lambda archive, name, like: (
        "placed" in archive.facts(name) and isinstance(like, Density | Placed)
    ),
)
