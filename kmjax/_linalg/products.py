"""Inner products of long vectors."""

import jax.numpy as jnp
from jax import Array

# With fewer rows than this on a side, XLA may add the terms of a product one after another, which
# loses three digits of float32 in a million terms. So they are added in blocks of this many.
_FEW_ROWS, _BLOCK = 8, 2**12


def row_products(A: Array, B: Array) -> Array:
    """`A @ B.T`, which stays accurate and quick however long the rows are."""
    if (length := A.shape[1]) <= 4 * _BLOCK:
        return A @ B.T
    if min(len(A), len(B)) >= _FEW_ROWS:
        # The second operand is repacked, which takes most of the time unless it is the smaller.
        return jnp.inner(A, B) if len(A) >= len(B) else jnp.inner(B, A).T
    blocks = -(-length // _BLOCK)
    A, B = (
        jnp.pad(x, [(0, 0), (0, -length % _BLOCK)]).reshape(len(x), blocks, _BLOCK) for x in (A, B)
    )
    return jnp.einsum("nbk,mbk->bnm", A, B).sum(axis=0)
