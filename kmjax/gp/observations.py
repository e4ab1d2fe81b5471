"""Reading the targets and the noise of a supervised problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.precision import floats, rounded
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import concrete
from kmjax.data.batches import Batch, as_batch
from kmjax.data.fields import is_field, without_origins
from kmjax.data.labels import require_same_index
from kmjax.data.points import as_points
from kmjax.data.reading import to_array
from kmjax.params.domains import unwrap


def as_targets(y: Any) -> Any:
    """`y` as one field of a batch, for `targets` to read inside an operation."""
    expected = "y must be numbers of shape (n,) or (n, c), with no missing value"
    try:
        return y if is_field(y) else as_batch(to_array(y))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{expected}. Encode classes one-hot. {error}") from error


def targets(field: Any, X: Any) -> Array:
    """The targets as floats of shape (n,) or (n, c), checked against the batch `X`."""
    y = floats(without_origins(as_points(field)))
    if y.ndim > 2 or len(y) != count(X) or not y.size:
        raise ValueError(
            f"y has shape {y.shape}, and X has {count(X)} points. y needs one row per point, "
            "of shape (n,) or (n, c), and there must be at least one."
        )
    finite = jnp.isfinite(columns(y)).all(axis=1)
    require(finite, "y is NaN or infinite in row {}. Drop or fill it.", jnp.argmin(finite))
    return y


def columns(y: Array) -> Array:
    """`y` with shape (n, c)."""
    return y.reshape(len(y), -1)


def as_noise(noise: Any) -> tuple[Array, int]:
    """The noise as a bare array and, if it is per point, how many are known to have none."""
    if noise is None:
        raise TypeError("noise is the variance of the observation noise: pass 0 for none.")
    noise = to_array(unwrap(noise))
    with jax.ensure_compile_time_eval():
        noise = rounded(noise[:, 0] if noise.shape[1:] == (1,) else noise)
    if (known := concrete(noise)) is None:
        return noise, 0
    if np.isposinf(known).any():
        raise ValueError("noise is infinite. To ignore a point, leave its row out of X and y.")
    return noise, int(np.sum(known == 0)) if noise.ndim else 0


def as_observations(X: Any, y: Any, noise: Any) -> tuple[Batch, Any, Array, int]:
    """The batch, `as_targets` and `as_noise`, checked to label their rows alike."""
    require_same_index(X=X, y=y, noise=noise)
    return as_batch(X), as_targets(y), *as_noise(noise)
