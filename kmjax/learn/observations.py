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
from kmjax.data.batches import as_batch, is_field
from kmjax.data.points import plain
from kmjax.params.domains import unwrap


def as_targets(y: Any) -> Any:
    """`y` as one field of a batch, for `targets` to read inside an operation."""
    expected = "y must be numbers of shape (n,) or (n, c), with no missing value"
    try:
        data = y.to_numpy() if hasattr(y, "to_numpy") else list(y) if type(y) is tuple else y
        field = as_batch(data)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{expected}. Encode classes one-hot. Got {y!r:.80}") from error
    if not (is_field(field) or isinstance(field, np.ndarray | jax.Array)):
        raise TypeError(f"{expected}, got {type(y).__name__}.")
    return field


def targets(field: Any, X: Any) -> Array:
    """The targets as floats of shape (n,) or (n, c), checked against the batch `X`."""
    y = floats(plain(field))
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
    noise = unwrap(noise)
    with jax.ensure_compile_time_eval():
        noise = rounded(noise)
        noise = noise[:, 0] if noise.shape[1:] == (1,) else noise
    known = concrete(noise) if noise.ndim else None
    return noise, 0 if known is None else int(np.sum(known == 0))
