"""The pivoted Cholesky factor of a Gram matrix, which takes the least explained point next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import epsilon
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import detached, safe_rsqrt
from kmjax.plans.base import Embedding, Plan

# Beyond so many points, each pass over all of them takes a block of pivots, from a shortlist of one
# point in so many.
_FEW_POINTS, _BLOCK, _POINTS_PER_CANDIDATE = 4096, 32, 64


class Pivoted(NamedTuple):
    """L with `L' L` near the matrix, its pivots, and the diagonal that is left, after `done` rows.

    Once the matrix is used up, further rows are zero. A pivot has minus infinity left.
    """

    factor: Array
    pivots: Array
    left: Array
    done: Array


def _extend(
    plan: Plan,
    A: Embedding,
    diagonal: Array,
    state: Pivoted,
    end: Array | int,
    least: Array | float,
) -> Pivoted:
    """Add rows one by one, up to the `end` or until no point has at `least` so much left."""

    def step(now: Pivoted) -> Pivoted:
        factor, pivots, left, i = now
        pivot = jnp.argmax(left)
        row = plan.block(take(A, pivot[None]), A)[0] - jnp.sum(factor[:, pivot, None] * factor, 0)
        is_alive = left[pivot] > 16 * epsilon() * diagonal[pivot]
        row = row.at[pivot].set(left[pivot]) * safe_rsqrt(jnp.where(is_alive, left[pivot], 0))
        left = (left - row**2).at[pivot].set(-jnp.inf)
        return Pivoted(factor.at[i].set(row), pivots.at[i].set(pivot), left, i + 1)

    return jax.lax.while_loop(lambda now: (now.done < end) & ~(now.left.max() < least), step, state)


def _extend_by_block(
    plan: Plan, A: Embedding, diagonal: Array, state: Pivoted, end: int
) -> Pivoted:
    """Add rows with one matmul over all points, where one by one each would read the whole factor.

    What is left of a point only falls. So a pivot among the shortlisted points is the true one, as
    long as it has more left than any other point had.
    """
    factor, pivots, left, start = state
    # A selection is quick only in float32. It must hold the next pivot, whatever the rounding.
    keys = ((left - left.max()) * reciprocal(abs(left.max()))).astype(jnp.float32)
    keys = keys.at[jnp.argmax(left)].set(jnp.inf)
    shortlist = jnp.sort(jax.lax.top_k(keys, len(left) // _POINTS_PER_CANDIDATE)[1])
    rival = left.at[shortlist].set(-jnp.inf).max()
    short = Pivoted(factor[:, shortlist], pivots, left[shortlist], start)
    stop = jnp.minimum(start + _BLOCK, end)
    short = _extend(plan, take(A, shortlist), diagonal[shortlist], short, stop, rival)

    block = lambda rows: jax.lax.dynamic_slice_in_dim(rows, start, _BLOCK)
    is_new = jnp.arange(_BLOCK) < short.done - start
    places = jnp.where(is_new, block(short.pivots), 0)
    new, corner = shortlist[places], jnp.triu(block(short.factor)[:, places])
    is_alive = is_new & (jnp.diagonal(corner) > 0)
    corner = jnp.where(is_alive & is_alive[:, None], corner, jnp.eye(_BLOCK))
    inverse = solve_triangular(corner, jnp.diag(jnp.where(is_alive, 1.0, 0.0)), trans=1)
    rows = inverse @ (plan.block(take(A, new), A) - factor[:, new].T @ factor)
    left = (left - jnp.sum(rows**2, axis=0)).at[new].min(jnp.where(is_new, -jnp.inf, jnp.inf))
    put = lambda whole, part: jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0)
    return Pivoted(put(factor, rows), put(pivots, new.astype(int)), left, short.done)


def factor_greedily(
    plan: Plan, A: Embedding, rank: int, noise: Array | float = 0.0
) -> tuple[Array, Array, Array]:
    """The (rank, n) factor, its pivots and the diagonal that is left. There are no derivatives.

    The `noise` is added to the diagonal.
    """
    rank = min(rank, n := count(A))
    # The factor, and the copy and the basis of its singular value decomposition.
    require_memory((rank, n), "The low-rank factor", "Lower the rank.", copies=3)
    plan, A, noise = detached((plan, A, noise))
    diagonal, rows = plan.diagonal(A) + noise, rank if n <= _FEW_POINTS else rank + _BLOCK
    state = Pivoted(jnp.zeros((rows, n)), jnp.zeros(rows, int), diagonal, jnp.zeros((), int))
    if n <= _FEW_POINTS:
        state = _extend(plan, A, diagonal, state, rank, -jnp.inf)
    else:
        extend = lambda now: _extend_by_block(plan, A, diagonal, now, rank)
        state = jax.lax.while_loop(lambda now: now.done < rank, extend, state)
    return state.factor[:rank], state.pivots[:rank], jnp.maximum(state.left, 0)
