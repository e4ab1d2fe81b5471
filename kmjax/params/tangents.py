"""The directions in which the marks of theta let it move, for scores and for standard errors."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kmjax._runtime.holding import Held, PyTree
from kmjax.params.domains import leaves


class Freedom(NamedTuple):
    """What its marks say about one float leaf of theta, kept after `unwrap` has removed them.

    A kernel has a score for every leaf. The errors of an estimate leave out the `Fixed` ones.
    """

    trained: bool
    simplex: bool
    symmetric: bool
    scored: bool = True

    def project(self, step: Any) -> Any:
        """The part of a step of the leaf that keeps its sum or its symmetry."""
        if self.simplex:
            return step - step.mean(axis=-1, keepdims=True)
        return (step + step.mT) / 2 if self.symmetric else step


def freedoms(theta: Held) -> tuple[Freedom, ...]:
    """The freedom of each float leaf of a marked theta, in order."""
    return tuple(
        Freedom(leaf.trained, leaf.domain.simplex, leaf.domain.semidefinite)
        for leaf in leaves(theta)
        if leaf.is_float and not leaf.domain.is_internal
    )


def on_constraints(kept: tuple[Freedom, ...], parameters: PyTree, origin: PyTree) -> PyTree:
    """`parameters`, projected onto the sums and symmetries that the nearby `origin` has.

    The projection is linear, so a function of the result is exactly constant across the
    constraints, and its derivatives of every order lie along them.
    """
    if not any(x.simplex or x.symmetric or not x.scored for x in kept):
        return parameters

    def leaf(freedom: Freedom, value: Array, start: Array) -> Array:
        if not freedom.scored:
            return jax.lax.stop_gradient(value)
        if not freedom.simplex:
            return freedom.project(value)
        # Rounding is mended by a division, as a subtraction would swamp a tiny weight.
        start = jax.lax.stop_gradient(start)
        return start / start.sum(axis=-1, keepdims=True) + freedom.project(value - start)

    values, structure = jax.tree.flatten(parameters)
    rows = zip(kept, values, jax.tree.leaves(origin), strict=True)
    return jax.tree.unflatten(structure, [leaf(*row) for row in rows])


def _basis(freedom: Freedom, shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape)
    if not freedom.trained:
        return np.zeros((size, 0))
    if freedom.simplex:
        # Helmert's contrasts compare each weight with those before it.
        ones = np.triu(np.ones((shape[-1], shape[-1] - 1)))
        block = ones - np.eye(*ones.shape, -1) * ones.sum(axis=0)
    elif freedom.symmetric:
        units = np.eye(shape[-1] ** 2).reshape(-1, *shape[-2:])
        block = freedom.project(units)[:, *np.tril_indices(shape[-1])]
    else:
        return np.eye(size)
    return np.kron(np.eye(size // len(block)), block / np.linalg.norm(block, axis=0))


def free_directions(kept: tuple[Freedom, ...], parameters: PyTree) -> np.ndarray:
    """Orthonormal columns that span the moves which a fit may make, in `ravel_pytree` order.

    The row of a `Fixed` entry is 0. With T for the result, the covariance of an estimate whose
    information is I is `T (T' I T)^-1 T'`.
    """
    arrays = filter(eqx.is_inexact_array, jax.tree.leaves(parameters))
    blocks = [_basis(freedom, x.shape) for freedom, x in zip(kept, arrays, strict=True)]
    from scipy.linalg import block_diag  # It is slow to import.

    return block_diag(*blocks)
