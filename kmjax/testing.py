"""A conformance check for kernels, such as a user's own."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.precision import Wide, epsilon, float_type, in_working_precision
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import as_batch
from kmjax.data.fields import is_field, without_origins
from kmjax.kernel import Kernel, as_kernel, replace_all, traits_of
from kmjax.ops.dense import diag, distance, features, gram
from kmjax.params.domains import Leaf, leaves

__all__ = ["check_kernel"]


def check_kernel(k: Kernel, X: Any, *, gradients: bool = True) -> None:
    """Raise `AssertionError`, naming the property, unless `k` behaves as a kernel on the batch `X`.

    The Gram matrix must be finite, symmetric and positive semi-definite. The pointwise, diagonal,
    rectangular, distance and feature forms must agree with it, as must `jit` and `vmap`. Gradients
    in the hyperparameters and in the points must agree with finite differences.

    A few tens of points suffice. Tolerances follow the precision, so float64 is the sharper test.
    Turn off `gradients` for `Sampled` information, whose gradient agrees only to sampling error.
    """
    # The points are checked in the working precision, as the user's own `jit` would pass them.
    k, X = as_kernel(k), replace_all(as_batch(X), Wide, lambda x: in_working_precision(x.value))
    if count(X) < 2:
        raise ValueError(f"check_kernel needs at least 2 points, got {count(X)}.")
    K = np.asarray(gram(k, X), float)
    if not np.isfinite(K).all():
        raise AssertionError(f"The Gram matrix is not finite at {_place(~np.isfinite(K))}.")
    size = np.sqrt(np.abs(np.diag(K)))
    size = np.where(size > 0, size, size.max() or 1)
    scale, tolerance = np.outer(size, size), 1000 * epsilon()

    def agree(found: Any, expected: Any, scale: Any, complaint: str) -> None:
        wrong = ~(np.abs(np.asarray(found) - expected) <= tolerance * scale)
        if wrong.any():
            at = _place(wrong)
            raise AssertionError(f"{complaint}: {found[at]:.9g} for {expected[at]:.9g} at {at}.")

    agree(K.T, K, scale, "The kernel is not symmetric")
    if (least := np.linalg.eigvalsh(K / scale)[0]) < -tolerance * len(K) ** 0.5:
        raise AssertionError(
            "The kernel is not positive semi-definite: at unit diagonal its Gram matrix has the "
            f"eigenvalue {least:.3g}."
        )
    agree(diag(k, X), np.diag(K), size**2, "diag differs from the Gram matrix")
    rows = gram(k, take(X, slice(1, None)), X)
    agree(rows, K[1:], scale[1:], "gram(k, X, Y) differs from gram(k, X)")
    squares = np.add.outer(np.diag(K), np.diag(K)) - 2 * K
    found = np.square(distance(k, X))
    agree(found, squares, np.add.outer(size**2, size**2), "distance differs from the Gram matrix")
    if traits_of(k).use_features:
        F = np.asarray(features(k, X), float)
        agree(F @ F.T, K, scale, "The features differ from the Gram matrix")

    if any(map(is_field, jax.tree.leaves(without_origins(X), is_leaf=is_field))):
        # The row of a data frame exists only as a batch of one.
        one = lambda x: jax.tree.map(lambda leaf: leaf[None], x)
        entry: Any = lambda k, s, t: gram(k, one(s), one(t))[0, 0]
    else:
        entry = Kernel.__call__
    pairs = jax.vmap(jax.vmap(entry, (None, None, 0)), (None, 0, None))
    found = eqx.filter_jit(pairs)(k, X, X)
    agree(found, K, scale, "k(s, t) under jit and vmap differs from the Gram matrix")
    if gradients:
        _check_gradients(k, X, scale)


def _place(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argwhere(flags)[0].tolist())


def _path(leaf: Leaf, rng: np.random.Generator) -> Callable[[Array], Array]:
    """A smooth random path through the value of `leaf`, which stays in its domain."""
    value, domain = np.asarray(leaf.value, float_type()), leaf.domain
    direction = rng.uniform(0.5, 1, value.shape) * rng.choice([-1, 1], value.shape)
    if domain.semidefinite:
        turn = lambda step: jnp.eye(value.shape[-1]) + step * direction
        return lambda step: turn(step) @ value @ turn(step).mT
    if domain.simplex:
        tilted = lambda step: value * jnp.exp(step * direction)
        return lambda step: tilted(step) / tilted(step).sum(axis=-1, keepdims=True)
    room = np.minimum(value - domain.lower, domain.upper - value)
    direction *= np.minimum(room, np.where(value == 0, 1, np.abs(value)))
    return lambda step: value + step * direction.astype(value.dtype)


def _check_gradients(k: Kernel, X: Any, scale: np.ndarray) -> None:
    rng = np.random.default_rng(0)
    found, structure = list(leaves(k)), jax.tree.structure(k)
    paths = {i: _path(leaf, rng) for i, leaf in enumerate(found) if leaf.trained}
    weights = rng.normal(size=scale.shape) / scale

    def moved(steps: Array) -> Array:
        values = [leaf.value for leaf in found]
        for step, (i, path) in zip(steps, paths.items(), strict=False):
            values[i] = path(step)
        # Equal coordinates stay equal, and whole numbers stay whole.
        slide = lambda x: x + steps[-1] * jnp.sin(jnp.pi * (x % 1)) if x.dtype.kind == "f" else x
        return gram(jax.tree.unflatten(structure, values), jax.tree.map(slide, X))

    start = np.zeros(len(paths) + 1)
    probe = jax.jit(jax.value_and_grad(lambda steps: jnp.sum(moved(steps) * weights)))
    slopes = np.asarray(probe(start)[1])
    names = [f"{found[i].name} (k{found[i].path})" for i in paths] + ["the points"]
    step = epsilon() ** (1 / 3)
    for name, slope, axis in zip(names, slopes, np.eye(len(start)), strict=True):
        at = lambda h, axis=axis: float(probe(h * axis)[0])
        coarse, fine = ((at(h) - at(-h)) / (2 * h) for h in (step, step / 2))
        allowed = 2 * abs(coarse - fine) + step * abs(fine) + 30 * epsilon() * len(scale) / step
        if not abs(slope - fine) <= allowed:
            raise AssertionError(
                f"The gradient in {name} differs from finite differences: {slope:.6g} for "
                f"{fine:.6g}. A square root or a jnp.where at s == t is a common cause."
            )
