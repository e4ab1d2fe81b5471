"""A NumPyro distribution as a log-density and a source of information."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import PyTree, release, require_function
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import in_working_precision
from kmjax._runtime.tiling import take
from kmjax._runtime.transforms import is_traced
from kmjax.data.batches import as_batch
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, as_points
from kmjax.density.composite import as_support, is_atom
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Counts, Finite
from kmjax.density.model import LogDensity
from kmjax.density.source import Source
from kmjax.density.support import Support
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.sampled import Sampled
from kmjax.params.domains import parameters, unwrap

Distribution = Any
Build = Callable[..., Distribution]
# A longer run of integers is summed as counts.
_MOST_VALUES = 2**16
# Shares that were rounded for display still sum to 1 within this.
_SIMPLEX_SLACK = 1e-2
_DRAWS, _DRAWS_PER_COVARIATE = 10_000, 100


def _is_hurdle(distribution: Distribution) -> bool:
    """Whether a continuous distribution has an atom at 0. NumPyro's support leaves that out."""
    names = {cls.__name__ for cls in type(distribution).__mro__}
    return "HurdleProbs" in names and not distribution.support.is_discrete


def _is_censored(distribution: Distribution) -> bool:
    return type(distribution).__name__ in ("LeftCensoredDistribution", "RightCensoredDistribution")


def _off_zero(distribution: Distribution) -> Distribution:
    """The distribution with any logit of exactly 0 moved aside by a negligible amount.

    NumPyro's formulas for logits have two kinks there that cancel, and their derivative is wrong.
    """
    distribution, fields = copy.copy(distribution), vars(distribution)
    if "base_dist" in fields:
        distribution.base_dist = _off_zero(distribution.base_dist)
    if "logits" in fields and type(distribution).__name__.endswith("Logits"):
        distribution.logits = fields["logits"] + jnp.where(fields["logits"] == 0, 1e-30, 0)
    return distribution


def _log_prob(
    build: Build, support: Any, is_regression: bool, theta: PyTree, point: Points
) -> Array:
    from numpyro.distributions import constraints

    *covariate, y = point if is_regression else (point,)
    distribution = _off_zero(build(theta, *covariate))
    if jnp.size(y) != math.prod(distribution.shape()):
        raise ValueError(
            f"A point has shape {jnp.shape(y)}, but a draw has shape {distribution.shape()}."
        )
    y = jnp.reshape(y, distribution.shape())
    if support is not None and _is_censored(distribution):
        distribution.censored = is_atom(as_support(support) or as_support(support(*covariate)), y)
    constraint = distribution.support
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if isinstance(constraint, type(constraints.simplex)):
        total = y.sum(axis=-1, keepdims=True)
        y, inside = y / total, (y >= 0) & (jnp.abs(total - 1) < _SIMPLEX_SLACK)
    elif constraint.event_dim:
        inside = jnp.array(True)  # The checks on a matrix would reject rounded points.
    else:
        inside = constraint(y) | (_is_hurdle(distribution) & (y == 0))
    return jnp.where(jnp.all(inside), distribution.log_prob(y).sum(), -jnp.inf)


def _sample(build: Build, key: Array, theta: PyTree, *covariate: Points) -> Array:
    return build(theta, *covariate).sample(key)


def _bounds(distribution: Distribution) -> list[Any]:
    defaults = {"lower_bound": -math.inf, "upper_bound": math.inf}
    return [getattr(distribution.support, name, default) for name, default in defaults.items()]


def _scalar_support(distribution: Distribution, usable: tuple[bool, ...]) -> Support:
    """The support between those bounds that are `usable`. The mask sees to the others."""
    from numpyro.distributions import constraints

    if isinstance(distribution.support, type(constraints.boolean)):
        return Finite([0, 1])
    ends = zip(_bounds(distribution), usable, (-math.inf, math.inf), strict=True)
    lower, upper = (bound if ok else default for bound, ok, default in ends)
    if not distribution.support.is_discrete:
        interval = Continuous(lower, upper)
        return interval + Finite([0]) if _is_hurdle(distribution) else interval
    is_short = not is_traced((lower, upper)) and float(upper) - float(lower) < _MOST_VALUES
    return Finite(range(int(lower), int(upper) + 1)) if is_short else Counts()


def _row_support(build: Build, usable: tuple[bool, ...], theta: PyTree, x: Points) -> Support:
    return _scalar_support(build(theta, x), usable)


def _inspect(
    build: Build, read: Callable[[Distribution], Any], theta: PyTree, x: Any, abstract_x: bool
) -> Any:
    """`read(distribution)` with theta abstract, so that what depends on it is traced."""
    from numpyro import distributions, handlers

    found = []

    def inspect(theta: PyTree, traced_x: Any) -> None:
        with jax.ensure_compile_time_eval():
            distribution = handlers.seed(build, 0)(release(theta), *(traced_x if abstract_x else x))
            if not isinstance(distribution, distributions.Distribution):
                raise TypeError(
                    f"build must return a NumPyro distribution, got {type(distribution).__name__}. "
                    "In place of a model with numpyro.sample statements, return the distribution "
                    "of its observed site. For a log-density, use km.Fisher itself."
                )
            found.append(read(distribution))

    jax.eval_shape(inspect, theta, x)
    return found[0]


def _response(build: Build, theta: PyTree, x: tuple[Points, ...]) -> Any:
    """The support of a scalar outcome, or a function of the covariate for it, or else None."""

    def concrete_bounds(distribution: Distribution) -> tuple[bool, ...] | None:
        flags = getattr(distribution, "censored", False)
        if (_is_censored(distribution) and (is_traced(flags) or np.any(flags))) or hasattr(
            distribution, "left_censored"
        ):
            raise ValueError(
                "A censored NumPyro distribution says whether a point is censored, but not where "
                "the others would have been, on which the information depends. For left or right "
                "censoring give support=km.Continuous(0, limit) + km.Finite([limit]), or a "
                "function of the covariate that gives it."
            )
        return (
            None if distribution.shape() else tuple(not is_traced(b) for b in _bounds(distribution))
        )

    if (shared := _inspect(build, concrete_bounds, theta, x, abstract_x=True)) is None:
        return None
    own = _inspect(build, concrete_bounds, theta, x, abstract_x=False) if x else shared
    if own != shared and not _inspect(build, lambda d: d.support.is_discrete, theta, x, False):
        return functools.partial(_row_support, build, own, theta)
    return _inspect(build, lambda d: _scalar_support(d, shared), theta, x, abstract_x=True)


@operation
def _first_row(X: Any) -> Points:
    return take(without_origins(as_points(X)), 0)


def from_numpyro(
    build: Build,
    theta: Any,
    key: Array | None,
    covariates: Any,
    support: Any,
    num_samples: int | None,
) -> tuple[LogDensity, Source]:
    """The log-density of `build(theta)` or `build(theta, x)`, and the best source for it."""
    is_regression = covariates is not None
    log_density = functools.partial(
        _log_prob, require_function(build, "build"), support, is_regression
    )
    x = (_first_row(take(as_batch(covariates), slice(1))),) if is_regression else ()
    response = support
    if response is None:
        response = _response(build, in_working_precision(unwrap(parameters(theta))), x)
    if response is None:
        if key is None:
            raise ValueError(
                "A draw is no scalar, so the information is sampled, which needs a key: "
                "Fisher.from_distribution(build, theta, key=jax.random.key(0))."
            )
        default = _DRAWS_PER_COVARIATE if is_regression else _DRAWS
        response = Sampled(functools.partial(_sample, build), key, num_samples or default)
    return log_density, Conditional(covariates, response) if is_regression else response
