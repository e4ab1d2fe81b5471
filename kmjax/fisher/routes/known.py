"""The metric of an information that the user gives."""

import dataclasses
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.whitening import reciprocal, whiten_matrix
from kmjax._runtime.checks import Check, require
from kmjax._runtime.host import namespace
from kmjax._runtime.operations import operation_in
from kmjax._runtime.precision import Wide, epsilon, rounded_to
from kmjax._runtime.transforms import detached
from kmjax._storage.forms import Form
from kmjax.fisher.checks import Findings
from kmjax.fisher.problem import Problem, theta_alone
from kmjax.fisher.routes.base import Metric
from kmjax.fisher.routes.dense import FULL, RESOLVED, UNRESOLVED, Full
from kmjax.fisher.routes.diagonal import Diagonal
from kmjax.fisher.sources.given import Given
from kmjax.fisher.summing import Information
from kmjax.params.domains import require_semidefinite

# A score has a part in a direction if that is more than this share of it, and so no round-off.
_LEAST_PART = 1e-11


class KnownFull(Full):
    """A given matrix, whose rounding may hide a real direction that only the scores can show.

    Attributes:
        dropped: columns that are the directions left out, at unit diagonal, or are 0.
        hidden: the longest that a direction could be and yet be left out.
    """

    dropped: Array | None = None
    hidden: Array | None = None

    def squared_parts(self, S: Array) -> Array:
        """For each row, its squared length at unit diagonal, and that in the dropped directions."""
        assert self.dropped is not None
        xp = namespace(S)
        unit = detached(S * reciprocal(xp.sqrt(xp.diag(self.information))))
        return xp.stack([xp.sum(x**2, axis=1) for x in (unit, unit @ self.dropped)], axis=1)

    def require_visible(self, squared_parts: Array) -> None:
        """Fail if the scores have a small part in the dropped directions.

        With none, those are redundant. With a large one, the matrix is singular on purpose.
        """
        assert self.hidden is not None
        xp = namespace(squared_parts)
        whole, part = xp.sqrt(xp.nansum(squared_parts, axis=0))
        require(
            (part <= _LEAST_PART * whole) | (part > 10 * self.hidden * whole),
            "A direction of the Known information cannot be resolved: the scores have a share of "
            "{:.2g} in it, which the rounding of the matrix hides. Give the matrix in float64, or "
            "centre and scale the covariates.",
            part / whole,
        )


KNOWN = Form(
    KnownFull,
    lambda metric: (
        FULL.quantities(metric) | {"null_space": metric.dropped, "resolution": metric.hidden}
    ),
    lambda q, _: KnownFull(q["matrix"], q["inverse_root"], None, q["null_space"], q["resolution"]),
)


def given_information(problem: Problem) -> Wide[Information]:
    """The information of a problem whose source is `Given`."""
    source, model = cast(Given, problem.source), theta_alone(problem.model)
    float64 = not problem.is_large or source.is_matrix(model)
    return operation_in(float64, _given)(dataclasses.replace(problem, model=model))


def _given(problem: Problem) -> Wide[Information]:
    source, size = cast(Given, problem.source), problem.model.size
    value = source.resolve(problem.model)
    trace = lambda: jnp.trace(value) if value.ndim == 2 else size * value.mean()
    metric, rank, checks = known_metric(
        value, size, problem.structure, problem.resolved(trace).damping, source.has_all_digits
    )
    return Wide(Information(metric, None, Findings(rank.astype(float), checks=checks)))


def known_metric(
    value: Array, size: int, structure: str, damping: Array, has_all_digits: bool
) -> tuple[Metric, Array, tuple[Check, ...]]:
    """The metric of a matrix, a diagonal or one number; its rank; and the checks on it."""
    if value.ndim == 2:
        require_semidefinite(value, "The Known information")
        if structure == "kronecker":
            raise ValueError(
                "Kronecker factors are summed over points, which a Known matrix lacks. Use another "
                "structure, or km.Empirical, km.Sampled or a support."
            )
        if structure == "full":
            return _full(value, damping, has_all_digits)
        value = jnp.diag(value)
    if value.ndim:
        valid = jnp.isfinite(value) & (value >= 0)
        require(valid, "The Known diagonal must be non-negative, got {}.", value[valid.argmin()])
    return Diagonal(value + damping), jnp.sum(value + damping > 0) * (size // value.size), ()


def _full(
    value: Array, damping: Array, has_all_digits: bool
) -> tuple[Metric, Array, tuple[Check, ...]]:
    # Of unknown origin, a matrix whose entries all fit float32 has most likely been rounded to it.
    was_single = jnp.all(value == rounded_to(value, jnp.float32)) & (not has_all_digits)
    rounding = jnp.where(was_single, float(np.finfo(np.float32).eps), epsilon())

    def unseen(largest: Array) -> Array:
        """The longest direction that the rounding of the entries, or of an eigenvalue, hides."""
        return jnp.sqrt(max(len(value), 10) * jnp.maximum(rounding, epsilon() * largest**2 / 2))

    information = value + damping * jnp.eye(len(value))
    whitener, spectrum = whiten_matrix(information, unseen)
    hidden = unseen(spectrum.values[0])
    kept = spectrum.values > hidden
    least = jnp.min(jnp.where(kept, spectrum.values, 1))
    check = Check(rounding < 4 * RESOLVED * least**2, UNRESOLVED, (least,))
    metric = KnownFull(information, whitener, None, spectrum.vectors * ~kept, hidden)
    return metric, kept.sum(), (check,)
