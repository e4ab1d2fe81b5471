"""Points that lie on a threshold of a user's function, and must stay there when they are widened.

In a float32 program, data that was censored at 0.7 passes the test `y >= 0.7`, since both sides are
rounded alike. In float64 the same data is 0.69999999, and fails it. So a point that ties with a
threshold in its own type is moved onto it, which changes at most its last digit. Exact data is
likewise moved onto a threshold that the program has rounded.

A threshold of one part of a point is any value that does not depend on that part, and that meets it
on the way to a comparison. So is any value with which its entries are compared directly.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._runtime.checks import collect
from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type, rounded_to
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import detached
from kmjax._tracing.comparisons import Value, behind, comparisons, evaluate
from kmjax._tracing.float32_code import runs_in_float32
from kmjax._tracing.programs import equations
from kmjax.data.batches import Batch
from kmjax.data.fields import is_retyped, origins_of
from kmjax.data.points import Points, as_points, require_fits_float32

# The type to which each part was rounded. An exact part has None.
_Origins = dict[int, np.dtype | None]

# These steps may move the entries of an array and yet keep its shape. A search is a `jit` step.
_REORDERING = {"rev", "sort", "gather", "transpose", "concatenate", "pad", "scatter", "scan", "jit"}
# Each entry of a threshold up to this size is tried for each entry of a part.
_FEW_ENTRIES = 256
# Up to this many numbers, to try each in turn is quicker than a search.
_MOST_SCANNED = 64
# A float32 number that is a multiple of this, as 1.25 and all large ones are, was meant as it is.
_PLAIN_FRACTION = 2.0**-8
# One of these steps has the same result in every program. What else float32 computes, such as a
# quantile, varies with the library and the compiler by up to about the following share.
_ARITHMETIC = {"add", "sub", "mul", "neg", "abs", "max", "min", "convert_element_type"}
_SLACK = 5e-7


class _Threshold(NamedTuple):
    """Its magnitude in the working precision, and as float32 arithmetic would compute it."""

    exact: Array
    narrow: Array


def _thresholds(tests: list[Value], part: int) -> list[Value]:
    """The values that meet one input on the way to these comparisons."""
    is_part = lambda x: x.base.position == part
    values = behind(tests)
    # What only special functions use is none of the user's, and would take long to compile.
    used = {y.base for x in values if x.is_users for y in (*x.operands, *x.inside)}
    found = [x for x in values if x.base in used or not x.is_computed]
    found = [x for x in found if part not in x.parts and not x.is_copy]
    direct = [test for test in tests if any(map(is_part, test.operands))]
    found += [x for test in direct for x in test.operands if part in x.parts and not is_part(x)]
    return [x for x in dict.fromkeys(found) if x.is_real and x.is_known]


def _is_uncertain(value: Value) -> bool:
    """Whether another program may get other last digits for a value."""
    takes_one_step = not any(x.base.is_computed for x in value.operands)
    return value.is_computed and not (takes_one_step and value.is_made_by(_ARITHMETIC))


def _is_plain(x: Any) -> Any:
    return x % _PLAIN_FRACTION == 0


def _may_move(threshold: Value, part: int, origins: _Origins) -> bool:
    """Whether a part may tie with a threshold and yet differ from it, as far as is known now."""
    base, origin = threshold.base, origins[part]
    if base.position is not None:
        return origins.get(base.position) != origin
    if base.is_computed or isinstance(base.source, jax.core.Tracer):
        return origin is None or base.aval.dtype != origin
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.asarray(base.source, float)
        if origin is None:
            return bool(np.any((x.astype(np.float32) == x) & ~_is_plain(x)))
        return bool(np.any(x.astype(origin) != x))


def _alignments(shape: tuple[int, ...], among: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes in which many thresholds line up with some of the axes of a part."""
    if math.prod(shape) <= _FEW_ENTRIES:
        return []
    lengths = [length for length in shape if length != 1]
    return [
        tuple(length if axis in axes else 1 for axis, length in enumerate(among))
        for axes in itertools.combinations(range(len(among)), len(lengths))
        if [among[axis] for axis in axes] == lengths
    ]


def _is_entrywise(tests: list[Value], shape: tuple[int, ...]) -> bool:
    """Whether an entry of a part meets only the entry of each large array that it lines up with."""
    large = [x for x in behind(tests) if x.aval.size > _FEW_ENTRIES]
    is_in_order = lambda x: x.source is not None and not x.is_made_by(_REORDERING)
    return all(is_in_order(x) and _alignments(x.aval.shape, shape) for x in large)


def _listed(thresholds: list[_Threshold]) -> _Threshold:
    """The entries of all these thresholds, as one."""
    return _Threshold(*(ravel_pytree([x[side] for x in thresholds])[0] for side in range(2)))


def _neighbours(size: Array, listed: _Threshold) -> Iterator[_Threshold]:
    """For each entry of `size`, the next threshold below and above it, in either arithmetic."""
    # XLA takes seconds to sort constants while it compiles.
    for side in jax.lax.optimization_barrier(listed):
        order = jnp.argsort(side)
        above = jnp.searchsorted(side[order], size).clip(1, len(side) - 1)
        yield from (take(listed, order[above - 1]), take(listed, order[above]))


def _ties(size: Array, threshold: _Threshold, origin: np.dtype | None, is_loose: bool) -> Array:
    """Where the entries of a part, rounded to `origin` or exact, stand for a threshold."""
    exact, narrow = threshold
    if origin is None:
        ties = (size == exact) | ((rounded_to(size, np.float32) == exact) & ~_is_plain(exact))
    else:
        ties = (size == rounded_to(exact, origin)) | (size == rounded_to(narrow, origin))
        if is_loose:
            ties |= (jnp.abs(size - narrow) < _SLACK * narrow) & ~_is_plain(size)
    # A whole number may be a count or a label, and so stays whole.
    return ties & ((size % 1 != 0) | (exact % 1 == 0))


def _nearest(
    size: Array,
    ties: Callable[[_Threshold], Array],
    tried: list[_Threshold],
    searched: list[_Threshold],
) -> Array:
    """For each entry of `size` the nearest threshold that it ties with, or else infinity.

    Of a large threshold that is `tried`, only the entries that line up count. They come first,
    since one of the many that are `searched` may tie by chance.
    """

    def nearer(best: Array, threshold: _Threshold) -> Array:
        is_nearer = jnp.abs(threshold.exact - size) < jnp.abs(best - size)
        return jnp.where(ties(threshold) & is_nearer, threshold.exact, best)

    best = none = jnp.full_like(size, jnp.inf)
    for threshold in tried:
        for shape in _alignments(threshold.exact.shape, size.shape):
            best = nearer(best, _Threshold(*(side.reshape(shape) for side in threshold)))
    if count(listed := _listed([y for y in tried if y.exact.size <= _FEW_ENTRIES])):
        best = jax.lax.scan(lambda *args: (nearer(*args), None), best, listed, unroll=8)[0]
    if not searched:
        return best
    found = functools.reduce(nearer, _neighbours(size, _listed(searched)), none)
    return jnp.where(jnp.isfinite(best), best, found)


def _moved(tests: list[Value], part: int, origins: _Origins, leaves: list[Array]) -> Array | None:
    """One of the `leaves` on its thresholds, or None if none of its entries can move.

    Only magnitudes are compared, and a point's own thresholds come first.
    """
    tests = [test for test in tests if part in test.parts]
    x, origin, values = leaves[part], origins[part], _thresholds(tests, part)
    if origin is None:
        # If another part was rounded, it is that one which moves.
        values = [y for y in values if not y.parts]
    if not (moving := {y for y in values if _may_move(y, part, origins)}):
        return None
    sides = (evaluate(values, leaves, in_float32) for in_float32 in (False, True))
    sizes = {
        y: _Threshold(*(jnp.abs(side).astype(x.dtype) for side in both))
        for y, *both in zip(values, *sides, strict=True)
    }
    compared = {y.base for test in tests for y in test.operands}
    # Only a shared threshold gets slack. A point's own is often its mean, and so truly close.
    is_loose = lambda y: y.base in compared and _is_uncertain(y.base)
    own = [y for y in values if y.parts]
    loose = [y for y in values if not y.parts and is_loose(y)]
    rest = [y for y in values if not y.parts and not is_loose(y)]
    is_entrywise = _is_entrywise(tests, x.shape)
    size = jnp.abs(detached(x))
    best = jnp.full_like(size, jnp.inf)
    for group in own, loose, rest:
        few = [y for y in group if y.aval.size <= _FEW_ENTRIES]
        large = [y for y in group if y.aval.size > _FEW_ENTRIES]
        searched = [] if is_entrywise else [y for y in large if y in moving]
        # Under `vmap`, shared thresholds are sorted once for all points.
        if group is not own and sum(y.aval.size for y in few) > _MOST_SCANNED:
            searched, few = searched + few, []
        ties = functools.partial(_ties, size, origin=origin, is_loose=group is loose)
        found = _nearest(size, ties, [sizes[y] for y in few + large], [sizes[y] for y in searched])
        best = jnp.where(jnp.isfinite(best), best, found)
    return x + jnp.where(jnp.isfinite(best), jnp.sign(detached(x)) * (best - size), 0)


def _movable(X: Batch) -> _Origins:
    """The leaves that work in a wider type than the user's, and the type each was rounded to."""
    found: _Origins = {}
    for i, leaf in enumerate(jax.tree.leaves(X, is_leaf=is_retyped)):
        if jax.tree.leaves(leaf)[0].dtype != float_type():
            continue
        real = [x for x in origins_of(leaf) if jnp.issubdtype(x, jnp.floating)]
        if narrow := [x for x in real if x.itemsize < float_type().itemsize]:
            found[i] = min(narrow, key=lambda x: x.itemsize)
        elif on_island.value:
            found[i] = None
    return found


def _trace(fn: Callable[..., Any], *args: Any) -> Any:
    return jax.make_jaxpr(lambda *args: collect(lambda: fn(*args)))(*args)


def _moves(program: Any, X: Batch) -> dict[int, Array]:
    """`moved_leaves` for a function that has been traced."""
    leaves, origins = jax.tree.leaves(X), _movable(X)
    tests = comparisons(program, len(leaves))
    moved = {part: _moved(tests, part, origins, leaves) for part in origins}
    return {part: x for part, x in moved.items() if x is not None}


def moved_leaves(fn: Callable[..., Any], X: Batch, *varying: Any) -> dict[int, Array]:
    """The leaves of `X` that may tie with a threshold of `fn(X, *varying)`, moved onto it.

    Nothing that depends on `varying` is a threshold.
    """
    return _moves(_trace(fn, X, *varying), X) if _movable(X) else {}


def with_leaves(X: Batch, moved: dict[int, Array]) -> Batch:
    """`X` with some of its leaves replaced."""
    leaves, structure = jax.tree.flatten(X)
    return jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)])


def on_thresholds(fn: Callable[[Batch], Any], X: Batch) -> Batch:
    """`X`, with what ties with a threshold of `fn(X)` moved onto it."""
    return with_leaves(X, moved_leaves(fn, X))


def points_for(fn: Callable[[Points], Any], X: Batch) -> Points:
    """`as_points(X)` for a function of one point, with each point kept on its thresholds."""
    if not count(X) or not _movable(X):
        return as_points(X)
    program = _trace(lambda row: fn(take(as_points(take(row, None)), 0)), take(X, 0))
    if on_island.value and runs_in_float32(equations(program.jaxpr)):
        require_fits_float32(X)
    return as_points(jax.vmap(lambda row: with_leaves(row, _moves(program, row)))(X))
