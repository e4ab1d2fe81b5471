"""Points that lie on a threshold of a user's function, and must stay there when they are widened.

In a float32 program, data that was censored at 0.7 passes the test `y >= 0.7`, since both sides are
rounded alike. In float64 the same data is 0.69999999, and fails it. So a point that ties with a
threshold in its own type is moved onto it, by less than its own rounding. Exact data is likewise
moved onto a threshold that the program has rounded.

A threshold of one part of a point is any value that does not depend on that part, and that meets it
on the way to a comparison. So is any value with which its entries are compared directly.
"""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params
from jax.flatten_util import ravel_pytree

from kmjax._runtime.checks import collect
from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type
from kmjax._runtime.programs import CALLS, JAX_FOLDER, KMJAX_FOLDER, LAYERS, bind, file_of, opened
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import fixed
from kmjax.data.batches import Batch
from kmjax.data.fields import is_retyped, origins_of
from kmjax.data.points import Points, plain

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "sign"}
# These steps give no numbers but those of their operand.
_COPIES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient"}
_VIEWS = _COPIES | {"slice", "dynamic_slice", "gather", "transpose"}
# Special functions compare their arguments to choose between formulas that agree where they meet.
_SPECIAL = tuple(
    os.path.join(JAX_FOLDER, "_src", x) for x in ("scipy/special", "ops/special", "third_party")
)
# A threshold is computed in up to this many steps. One with more entries than the second number is
# compared with the entries of a point that it lines up with, or else must be a list, as of edges.
_MOST_STEPS, _MOST_ENTRIES = 32, 256
# Up to this many numbers, to try each in turn is quicker than a search.
_MOST_SCANNED = 64
# A float32 number that is a multiple of this, as 1.25 and all large ones are, was meant as it is.
_PLAIN_FRACTION = 2.0**-8


class _Threshold(NamedTuple):
    """Its magnitude in the working precision, and as float32 arithmetic would compute it."""

    exact: Array
    narrow: Array


@dataclasses.dataclass(eq=False)
class _Value:
    """A value of a traced program.

    Attributes:
        source: a constant, the position of an input, or the step that computes it from `operands`.
        parts: the inputs on which it depends.
        steps: how many steps in a row compute it. Infinite if it is not to be computed here.
    """

    aval: Any
    source: Any
    operands: Sequence["_Value"] = ()
    parts: frozenset[int] = frozenset()
    steps: float = 0

    @classmethod
    def of(cls, aval: Any, step: JaxprEqn | None, operands: Sequence["_Value"]) -> "_Value":
        parts = frozenset[int]().union(*(x.parts for x in operands))
        steps = math.inf if step is None else 1 + max((x.steps for x in operands), default=0)
        return cls(aval, step, operands, parts, steps)

    @property
    def is_computed(self) -> bool:
        return isinstance(self.source, JaxprEqn)

    def is_made_by(self, names: set[str]) -> bool:
        return self.is_computed and self.source.primitive.name in names

    def is_view_of(self, part: int) -> bool:
        """Whether it holds nothing but entries of one input."""
        if self.is_made_by(_VIEWS):
            return self.operands[0].is_view_of(part)
        return self.parts == {part} and isinstance(self.source, int)


def _evaluator(inputs: Sequence[Array], cast: Callable[..., Array]) -> Callable[[_Value], Array]:
    """What each value is for these inputs, with `cast` applied to all on the way."""

    @functools.cache
    def evaluate(value: _Value) -> Array:
        if value.is_computed:
            return cast(bind(value.source, list(map(evaluate, value.operands)))[0])
        given = inputs[value.source] if value.parts else fixed(value.source)
        return cast(jnp.asarray(given, value.aval.dtype))

    return evaluate


def _is_users(step: JaxprEqn) -> bool:
    """Whether a step is asked for by other code than kmjax and JAX's special functions."""
    traceback = step.source_info.traceback
    frames: list[Any] = traceback.raw_frames()[0] if traceback else []
    called = [file_of(step)] if step.primitive.name == "jit" else []
    for file in itertools.chain(called, (code.co_filename for code in frames)):
        if file.startswith((KMJAX_FOLDER, *_SPECIAL)):
            return False
        if not file.startswith(JAX_FOLDER):
            break
    return True


def _compares(step: JaxprEqn) -> bool:
    """Whether a step compares numbers, other than to test that they are finite."""
    if step.primitive.name == "jit":
        # JAX 0.12 does not show the comparisons inside a search.
        return step.params["name"] == "searchsorted"
    if step.primitive.name not in _COMPARISONS:
        return False
    is_infinite = lambda x: isinstance(x, Literal) and np.isinf(x.val).all()
    is_same = len(step.invars) == 2 and step.invars[0] is step.invars[1]
    return not (is_same or any(map(is_infinite, step.invars)))


def _read(
    program: Any, arguments: Sequence[_Value], outcomes: list[_Value], caller: JaxprEqn | None
) -> list[_Value]:
    """The results of a program. Those of the user's comparisons are added to `outcomes`.

    A cached trace of JAX's names whichever place called it first, so its `caller` stands for it.
    """
    jaxpr, constants = opened(program)
    values = {var: _Value(var.aval, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, arguments, strict=True))
    read = lambda x: _Value(x.aval, x.val) if isinstance(x, Literal) else values[x]
    for step in jaxpr.eqns:
        name, operands = step.primitive.name, list(map(read, step.invars))
        if name in CALLS:
            is_from_jax = name == "jit" and file_of(step).startswith(JAX_FOLDER)
            inner_caller = caller or (step if is_from_jax else None)
            results = _read(step.params[CALLS[name]], operands, outcomes, inner_caller)
        else:
            bodies = list(jaxprs_in_params(step.params))
            # A loop or a branch may pass any operand to any of its inputs.
            anything = _Value.of(None, None, operands)
            for body in bodies:
                operands = operands + _read(body, [anything] * len(body.invars), outcomes, caller)
            is_simple = not bodies and not step.primitive.multiple_results and name not in LAYERS
            reaching = () if name in LAYERS else operands
            source = step if is_simple else None
            results = [_Value.of(x.aval, source, reaching) for x in step.outvars]
        if _compares(step) and _is_users(caller or step):
            outcomes += results
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _thresholds(outcomes: list[_Value], part: int) -> list[_Value]:
    """The values that meet one input on the way to a comparison."""
    pending = [x for x in outcomes if part in x.parts]
    direct = [x for x in pending if any(operand.is_view_of(part) for operand in x.operands)]
    found = [y for x in direct for y in x.operands if part in y.parts and not y.is_view_of(part)]
    seen = set(pending)
    while pending:
        value = pending.pop()
        pending += (new := [x for x in dict.fromkeys(value.operands) if x not in seen])
        seen.update(new)
        if part not in value.parts and not value.is_made_by(_COPIES):
            found.append(value)
    return [
        x for x in found if x.steps <= _MOST_STEPS and jnp.issubdtype(x.aval.dtype, jnp.floating)
    ]


def _rounded(x: Array, dtype: Any) -> Array:
    return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def _is_plain(x: Any) -> Any:
    return x % _PLAIN_FRACTION == 0


def _may_move(threshold: _Value, origin: np.dtype | None) -> bool:
    """Whether a part may tie with a threshold and yet differ from it, as far as is known now."""
    if threshold.parts or threshold.is_computed or isinstance(threshold.source, jax.core.Tracer):
        return True
    with np.errstate(over="ignore", invalid="ignore"):
        x = np.asarray(threshold.source, float)
        if origin is None:
            return bool(np.any((x.astype(np.float32) == x) & ~_is_plain(x)))
        return bool(np.any(x.astype(origin) != x))


def _in_float32(x: Array) -> Array:
    """A float as the user's program has it. The barrier keeps XLA from computing with it early."""
    is_real = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.lax.optimization_barrier(x.astype(jnp.float32)) if is_real else x


def _alignments(shape: tuple[int, ...], among: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes in which many thresholds line up with the first or the last axes of a part."""
    ones = (1,) * (len(among) - len(shape))
    if math.prod(shape) <= _MOST_ENTRIES or len(shape) > len(among):
        return []
    fits = lambda own: all(length in (1, other) for length, other in zip(own, among, strict=True))
    return list(filter(fits, dict.fromkeys([shape + ones, ones + shape])))


def _listed(thresholds: list[_Threshold]) -> _Threshold:
    """The entries of all these thresholds, as one."""
    return _Threshold(*(ravel_pytree([x[side] for x in thresholds])[0] for side in range(2)))


def _neighbours(size: Array, listed: _Threshold) -> Iterator[_Threshold]:
    """For each entry of `size`, the next threshold below and above it, in either arithmetic."""
    for side in listed:
        ordered = take(listed, jnp.argsort(side))
        above = jnp.searchsorted(jnp.sort(side), size).clip(1, len(side) - 1)
        yield from (take(ordered, above - 1), take(ordered, above))


def _moved(
    x: Array, origin: np.dtype | None, shared: list[_Threshold], own: list[_Threshold]
) -> Array:
    """`x`, each entry on the nearest threshold that it ties with. Only magnitudes are compared.

    The `shared` thresholds are the same for all points, so that many are best sorted and searched.
    """
    size = jnp.abs(fixed(x))

    def nearer(best: Array, threshold: _Threshold) -> Array:
        exact, narrow = threshold
        if origin is None:
            ties = (size == exact) | ((_rounded(size, np.float32) == exact) & ~_is_plain(exact))
        else:
            ties = (size == _rounded(exact, origin)) | (size == _rounded(narrow, origin))
        # A whole number may be a count or a label, and so stays whole.
        ties &= (size % 1 != 0) | (exact % 1 == 0)
        return jnp.where(ties & (jnp.abs(exact - size) < jnp.abs(best - size)), exact, best)

    best = searched = jnp.full_like(size, jnp.inf)
    for threshold in shared + own:
        for shape in _alignments(threshold.exact.shape, x.shape):
            best = nearer(best, _Threshold(*(side.reshape(shape) for side in threshold)))
    is_small = lambda y: y.exact.size <= _MOST_ENTRIES
    is_list = lambda y: y.exact.ndim == 1 and not _alignments(y.exact.shape, x.shape)
    shared = [y for y in shared if is_small(y) or is_list(y)]
    if count(listed := _listed(shared)) > _MOST_SCANNED:
        searched, shared = functools.reduce(nearer, _neighbours(size, listed), searched), []
    if count(listed := _listed([*shared, *filter(is_small, own)])):
        best = jax.lax.scan(lambda *args: (nearer(*args), None), best, listed, unroll=8)[0]
    # Among many numbers one may tie by chance, and so a point's own threshold comes first.
    best = jnp.where(jnp.isfinite(best), best, searched)
    return x + jnp.where(jnp.isfinite(best), jnp.sign(fixed(x)) * (best - size), 0)


def _movable(X: Batch) -> dict[int, np.dtype | None]:
    """The leaves that work in a wider type than the user's, and the type each was rounded to."""
    found: dict[int, np.dtype | None] = {}
    for i, leaf in enumerate(jax.tree.leaves(X, is_leaf=is_retyped)):
        if jax.tree.leaves(leaf)[0].dtype != float_type():
            continue
        real = [x for x in origins_of(leaf) if jnp.issubdtype(x, jnp.floating)]
        if narrow := [x for x in real if x.itemsize < float_type().itemsize]:
            found[i] = min(narrow, key=lambda x: x.itemsize)
        elif on_island.value:
            found[i] = None
    return found


def on_thresholds(fn: Callable[..., Any], X: Batch, *varying: Any) -> Batch:
    """`X`, with what ties with a threshold of `fn(X, *varying)` moved onto it.

    Nothing that depends on `varying` is a threshold.
    """
    if not (origins := _movable(X)):
        return X
    leaves, structure = jax.tree.flatten(X)
    program = jax.make_jaxpr(lambda *args: collect(lambda: fn(*args)))(X, *varying)
    outcomes: list[_Value] = []
    arguments = [
        _Value(aval, i, parts=frozenset([i]), steps=0 if i < len(leaves) else math.inf)
        for i, aval in enumerate(program.in_avals)
    ]
    _read(program, arguments, outcomes, None)
    exact, narrow = (_evaluator(fixed(list(leaves)), cast) for cast in (lambda x: x, _in_float32))
    sizes = lambda x: _Threshold(*(jnp.abs(of(x)).astype(float_type()) for of in (exact, narrow)))
    for part, origin in origins.items():
        thresholds = _thresholds(outcomes, part)
        if origin is None:
            # If another part was rounded, it is that one which moves.
            thresholds = [x for x in thresholds if not x.parts]
        if any(_may_move(x, origin) for x in thresholds):
            shared = [sizes(x) for x in thresholds if not x.parts]
            own = [sizes(x) for x in thresholds if x.parts]
            leaves[part] = _moved(leaves[part], origin, shared, own)
    return jax.tree.unflatten(structure, leaves)


def points_for(fn: Callable[[Points], Any], X: Batch) -> Points:
    """`plain(X)` for a function of one point, with each point kept on its thresholds."""
    if not count(X) or not _movable(X):
        return plain(X)
    of_row = lambda row: fn(take(plain(take(row, None)), 0))
    return plain(jax.vmap(lambda row: on_thresholds(of_row, row))(X))
