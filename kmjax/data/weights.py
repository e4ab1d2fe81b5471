"""Frequency weights, which say how many times each row of a sample occurs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.precision import to_device
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import concrete, is_traced
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.data.reading import is_container, labelled, to_array


def frequency_weights(weights: Any, X: Any) -> np.ndarray | Array | None:
    """One checked weight for each point of `X`, in NumPy float64, or None if there are none.

    Pass `X` as the user gave it, so that pandas indexes can be compared. Traced weights stay
    traced, and under `jit` a bad one becomes NaN.
    """
    if weights is None:
        return None
    try:
        values = to_array(weights)
    except TypeError as error:
        raise TypeError(f"weights must be numbers, one for each point. {error}") from None
    if values.shape != (rows := count(as_batch(X)),):
        raise ValueError(
            f"weights needs one number for each of the {rows} points, got shape {values.shape}."
        )
    require_same_index(X=X, weights=weights)
    if (known := concrete(values)) is not None:
        _require_counts(known)
    if is_traced(values):
        return jnp.where(jnp.isfinite(values) & (values >= 0), values, jnp.nan)
    return np.asarray(values, np.float64)


def _require_counts(weights: np.ndarray) -> None:
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        row = bad.argmax()
        raise ValueError(
            f"weights is {weights[row]} at row {row}. A weight says how often its row occurs, so "
            "it must be finite and at least 0."
        )
    if weights.size and not weights.any():
        raise ValueError("All weights are 0, which leaves no points.")


def weighted_batch(X: Any, weights: Any) -> tuple[Batch, np.ndarray | Array | None]:
    """`as_batch(X)` and its `frequency_weights`, with a present point in each row of weight 0.

    Such a row then adds nothing to a weighted sum, even if it held NaN or lay outside a model's
    support, and the other rows keep their numbers for error messages.
    """
    weights = frequency_weights(weights, X)
    if weights is None or (isinstance(weights, np.ndarray) and weights.all()):
        return as_batch(X), weights
    xp = np if isinstance(weights, np.ndarray) else jnp
    rows = xp.where(weights > 0, np.arange(len(weights)), xp.argmax(weights > 0))

    def in_frame(part: Any) -> Any:
        frame = labelled(part)
        return part if frame is None else frame[rows].to_native()

    def in_array(x: Any) -> Array:
        return to_device(x)[rows] if is_traced((x, rows)) else to_device(np.asarray(x)[rows])

    # Reading a frame refuses its missing values, so its rows are replaced before that.
    if isinstance(rows, np.ndarray):
        X = jax.tree.map(in_frame, X, is_leaf=is_container)
    return jax.tree.map(in_array, as_batch(X)), weights
