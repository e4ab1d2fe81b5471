"""Reading a supervised problem: the targets, their noise or likelihood, and the prior mean."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.holding import Held, hold_function
from kmjax._runtime.precision import as_leaf, floats
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import concrete
from kmjax.data.batches import Batch, as_batch
from kmjax.data.fields import is_field, without_origins
from kmjax.data.labels import require_same_index
from kmjax.data.points import as_points, vectors
from kmjax.data.reading import to_array
from kmjax.gp.likelihoods import Likelihood, as_likelihood
from kmjax.kernels.maps import map_points
from kmjax.ops.solving import checked_noise
from kmjax.params.domains import number, require_domains, unwrap


class Observations(NamedTuple):
    """The arguments that describe the data. There is either a `noise` or a `likelihood`.

    `noiseless` is the number of points that are known to have no noise, if that is per point.
    """

    X: Batch
    y: Batch
    mean: Held
    likelihood: Likelihood | None = None
    noise: Any = None
    noiseless: int = 0


def as_observations(
    X: Any, y: Any, noise: Any, mean: Any = None, likelihood: Any = None, outputs: Any = None
) -> Observations:
    """The arguments of an objective, checked to label their rows alike."""
    require_same_index(X=X, y=y, noise=noise)
    is_function = callable(unwrap(mean))
    mean = hold_function(unwrap(mean), "mean") if is_function else number(mean)
    if likelihood is not None:
        if noise is not None:
            raise TypeError("Give either noise or likelihood: a likelihood holds its own noise.")
        likelihood = as_likelihood(likelihood, y, outputs)
        return Observations(as_batch(X), likelihood.read(y), mean, likelihood)
    if noise is None:
        raise TypeError(
            "noise is the variance of the observation noise: pass 0 for none, or a likelihood."
        )
    if outputs is not None:
        raise TypeError("outputs belongs to a likelihood. With noise, y has a column for each.")
    noise = as_noise(noise)
    known = concrete(noise) if noise.ndim else None
    noiseless = 0 if known is None else int(np.sum(known == 0))
    return Observations(as_batch(X), as_targets(y), mean, None, noise, noiseless)


def as_noise(noise: Any) -> Array:
    """The noise as a bare array."""
    noise = to_array(unwrap(noise))
    with jax.ensure_compile_time_eval():
        return as_leaf(noise[:, 0] if noise.shape[1:] == (1,) else noise)


def as_targets(y: Any) -> Any:
    """`y` as one field of a batch, for `targets` to read inside an operation."""
    expected = "y must be numbers of shape (n,) or (n, c), with no missing value"
    try:
        return y if is_field(y) else as_batch(to_array(y))
    except (TypeError, ValueError) as error:
        remedy = 'For classes, use km.classify or likelihood="categorical", or encode them one-hot.'
        raise type(error)(f"{expected}. {remedy} {error}") from error


def require_rows_match(y: Batch, X: Batch) -> None:
    """Raise unless there is an observation for each point, and at least one."""
    if count(y) != count(X) or not count(X):
        raise ValueError(
            f"y has {count(y)} rows, and X has {count(X)} points. y needs one row per point, and "
            "there must be at least one."
        )


def targets(field: Any, X: Batch) -> Array:
    """The targets as floats of shape (n,) or (n, c), checked against the batch `X`."""
    require_rows_match(field, X)
    y = floats(without_origins(as_points(field)))
    if y.ndim > 2 or not y.size:
        raise ValueError(f"y must have shape (n,) or (n, c), one row per point, got {y.shape}.")
    finite = jnp.isfinite(columns(y)).all(axis=1)
    require(finite, "y is NaN or infinite in row {}. Drop or fill it.", jnp.argmin(finite))
    return y


def columns(y: Array) -> Array:
    """`y` with shape (n, c)."""
    return y.reshape(len(y), -1)


def prior_means(mean: Held, X: Batch, c: int) -> Array:
    """The (n, c) prior means of c functions."""
    if mean is None:
        return jnp.zeros((count(X), c))
    require_domains(mean)
    mean = unwrap(mean)
    values = vectors(map_points(mean, X)) if callable(mean) else jnp.atleast_1d(mean)[None]
    if values.shape[1:] not in ((1,), (c,)):
        raise ValueError(
            f"mean must be one number or one for each of the {c} output(s), or a function of one "
            f"point that returns those, but it has shape {values.shape[1:]}."
        )
    return jnp.broadcast_to(values, (count(X), c))


def finite_means(mean: Held, X: Batch, c: int) -> Array:
    """`prior_means` at the data, where they must be finite."""
    require_finite(values := prior_means(mean, X, c), "The prior mean")
    return values


def with_masks_applied(data: Observations) -> Observations:
    """`data` with its noise checked. A masked row may hold NaN, so a kept row takes its place."""
    require_rows_match(data.y, data.X)
    if data.likelihood is not None:
        return data
    data = data._replace(noise=checked_noise(data.noise, count(data.X)))
    if not data.noise.ndim:
        return data
    kept = jnp.isfinite(data.noise)
    X, y = take((data.X, data.y), jnp.where(kept, jnp.arange(len(kept)), jnp.argmax(kept)))
    return data._replace(X=X, y=y)


def residuals(data: Observations) -> Array:
    """The (n, c) targets less the prior mean, and 0 at the masked points."""
    y = columns(targets(data.y, data.X))
    kept = jnp.isfinite(data.noise).reshape(-1, 1)
    return jnp.where(kept, y - finite_means(data.mean, data.X, y.shape[1]), 0)
