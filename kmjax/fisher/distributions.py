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
from kmjax.density.arrays import FAMILIES, Build, Elementwise, Formula
from kmjax.density.composite import as_support, is_atom
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Counts, Finite
from kmjax.density.distributions import (
    Distribution,
    components,
    is_hurdle,
    kind_of,
    log_probs,
    unwrapped,
)
from kmjax.density.model import LogDensity
from kmjax.density.source import Source
from kmjax.density.support import Support
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.sampled import Sampled
from kmjax.params.domains import parameters, unwrap

# A longer run of integers is summed as counts.
_MOST_VALUES = 2**16
_DRAWS, _DRAWS_PER_COVARIATE = 10_000, 100


def _is_censored(distribution: Distribution) -> bool:
    return kind_of(distribution) in ("LeftCensoredDistribution", "RightCensoredDistribution")


def _log_prob(
    build: Build, support: Any, is_regression: bool, theta: PyTree, point: Points
) -> Array:
    *covariate, y = point if is_regression else (point,)
    distribution = copy.copy(build(theta, *covariate))
    if jnp.size(y) != math.prod(distribution.shape()):
        raise ValueError(
            f"A point has shape {jnp.shape(y)}, but a draw has shape {distribution.shape()}."
        )
    y = jnp.reshape(y, distribution.shape())
    if support is not None and _is_censored(distribution):
        distribution.censored = is_atom(as_support(support) or as_support(support(*covariate)), y)
    return log_probs(distribution, y).sum()


def _sample(build: Build, key: Array, theta: PyTree, *covariate: Points) -> Array:
    return build(theta, *covariate).sample(key)


def _bounds(distribution: Distribution) -> list[Any]:
    """The least and the greatest value of a distribution, apart from the `Delta`s of a mixture."""
    from numpyro.distributions import constraints

    def of(support: Any) -> tuple[Any, Any]:
        if isinstance(support, type(constraints.boolean)):
            return 0, 1
        return getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)

    ends = [of(x.support) for x in components(distribution) if kind_of(x) != "Delta"]
    if len(ends) == 1 and not any(map(np.ndim, ends[0])):
        return list(ends[0])
    xp = lambda bounds: jnp if is_traced(bounds) else np
    lower, upper = (
        xp(x).hstack(list(map(xp(x).ravel, x))) for x in zip(*ends or [(0, 0)], strict=True)
    )
    return [lower.min(), upper.max()]


def _scalar_support(distribution: Distribution, usable: tuple[bool, ...]) -> Support:
    """The support between those bounds that are `usable`. The mask sees to the others."""
    parts = components(distribution)
    atoms = [x.v for x in parts if kind_of(x) == "Delta"] + [0] * any(map(is_hurdle, parts))
    kinds = {x.support.is_discrete for x in parts if kind_of(x) != "Delta"}
    if len(kinds) != 1 or is_traced(atoms):
        raise ValueError(
            "The support of this mixture cannot be read from it. Give it as a union, such as "
            "support=km.Continuous() + km.Finite([0]). Its atoms must not depend on theta."
        )
    ends = zip(_bounds(distribution), usable, (-math.inf, math.inf), strict=True)
    lower, upper = (bound if ok else default for bound, ok, default in ends)
    if kinds == {False}:
        support: Any = Continuous(lower, upper)
    elif not is_traced((lower, upper)) and float(upper) - float(lower) < _MOST_VALUES:
        support = Finite(range(int(lower), int(upper) + 1))
    else:
        support = Counts()
    return support + Finite(np.unique(np.hstack(atoms))) if atoms else support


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
                    "For a model with numpyro.sample statements, use km.from_numpyro, or return "
                    "the distribution of its observed site. For a log-density, use km.Fisher."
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


def _for_arrays(build: Build, distribution: Distribution) -> Support | None:
    """The exact information of draws that are arrays, if there is one."""
    base = unwrapped(distribution)[0]
    facts = build, kind_of(base), tuple(distribution.shape()), base.support.is_discrete
    if kind_of(base) in FAMILIES:
        return Formula(*facts)
    return None if base.event_shape else Elementwise(*facts)


@operation
def _first_row(X: Any) -> Points:
    return take(without_origins(as_points(X)), 0)


def read_distribution(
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
        values = in_working_precision(unwrap(parameters(theta)))
        response = _response(build, values, x)
        if response is None and key is None and num_samples is None:
            read = functools.partial(_for_arrays, build)
            response = _inspect(build, read, values, x, abstract_x=True)
    if response is None:
        if key is None:
            raise ValueError(
                "The information of these draws is sampled, which needs a key: "
                "Fisher.from_distribution(build, theta, key=jax.random.key(0))."
            )
        default = _DRAWS_PER_COVARIATE if is_regression else _DRAWS
        response = Sampled(functools.partial(_sample, build), key, num_samples or default)
    return log_density, Conditional(covariates, response) if is_regression else response
