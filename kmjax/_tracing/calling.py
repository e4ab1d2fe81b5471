"""Calling a user's function on points, in types that keep its meaning."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.fingerprints import mentions
from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type, in_float32, in_working_precision
from kmjax._tracing.float32_code import SCOPE, needs_float32
from kmjax._tracing.meaning import is_same_work, may_wrap, negates_bits
from kmjax._tracing.widths import depends_on_width, hands_on
from kmjax.data.batches import Padded
from kmjax.data.fields import is_retyped, without_origins
from kmjax.data.points import Points

T = TypeVar("T")
Types = dict[int, np.dtype]  # the type in which to pass a leaf of the points, by its position
# Code that spells out none of these cannot tell one type from another.
_READING_TYPES = "dtype", "result_type", "issubdtype", "finfo", "iinfo", "itemsize", "typeof"


class _Trace(NamedTuple):
    """A call that has been traced, with the leaves of its points in these `types` as inputs.

    It `is_narrow` if floats have gone back to the type that they came in.
    """

    program: Any
    structure: Any
    inputs: list[Array]
    types: Types
    is_narrow: bool

    def run(self) -> Any:
        with jax.named_scope(SCOPE) if self.is_narrow else contextlib.nullcontext():
            results = jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts, *self.inputs)
        return jax.tree.unflatten(self.structure, results)


class _Call:
    """`fn(*given, *points)`, whose integers and booleans can be passed in other types.

    `parts` holds the positions of those leaves, grouped so that all points keep one type in a part.
    Floats are passed in the working precision, except those whose type is `kept`.
    """

    def __init__(self, fn: Callable[..., Any], given: tuple[Any, ...], points: Points, kept: Types):
        self.fn, self.given, self.kept = fn, given, kept
        points = without_origins(points)
        is_padded = lambda x: isinstance(x, Padded)
        with_flags = lambda x: Padded(x.values, x.mask.astype(bool)) if is_padded(x) else x
        points = jax.tree.map(with_flags, points, is_leaf=is_padded)
        no_mask = lambda x: Padded(x.values, np.zeros(())) if is_padded(x) else x
        values = jax.tree.leaves_with_path(jax.tree.map(no_mask, points, is_leaf=is_padded))
        self.leaves, self.structure = jax.tree.flatten(points)
        parts: dict[Any, list[int]] = {}
        for i, (path, leaf) in enumerate(values):
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                parts.setdefault(path[1:], []).append(i)
        self.parts = list(parts.values())

    def trace(self, types: Types) -> _Trace:
        own = lambda x: float_type() if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
        chosen = self.kept | types
        inputs = [jnp.asarray(x).astype(chosen.get(i, own(x))) for i, x in enumerate(self.leaves)]
        call = lambda *leaves: self.fn(*self.given, *jax.tree.unflatten(self.structure, leaves))
        try:
            program, shapes = jax.make_jaxpr(call, return_shape=True)(*inputs)
        except TypeError as error:
            if "string indexing" not in str(error):
                raise
            raise TypeError(
                f"{error} A function gets the row of a frame as a vector, in the order of the "
                "columns. To use names, pass {name: frame[name] for name in frame.columns}."
            ) from error
        return _Trace(program, jax.tree.structure(shapes), inputs, types, bool(self.kept))

    def attempt(self, types: Types) -> _Trace | None:
        """The trace, or None if `fn` refuses these types, in whichever way it does that."""
        try:
            # A constant may not fit a type that is only being tried.
            with np.errstate(over="ignore"):
                return self.trace(types)
        except Exception:
            return None


def _trace(fn: Callable[..., Any], given: tuple[Any, ...], points: Points) -> _Trace:
    """The call, with each part of the points passed in the type that suits `fn`."""
    leaves = jax.tree.leaves(points, is_leaf=is_retyped)
    origins = {i: leaf.origins for i, leaf in enumerate(leaves) if is_retyped(leaf)}
    is_float = lambda dtype: jnp.issubdtype(dtype, jnp.floating)
    widened = {i: own[0] for i, own in origins.items() if len(own) == 1 and is_float(own[0])}
    call = _Call(fn, given, points, {})
    try:
        best = _with_safe_integers(call)
    except Exception:
        # The function may be tied to the floats' own types. If not, it raises its own error.
        if widened:
            with contextlib.suppress(Exception):
                return _with_safe_integers(_Call(fn, given, points, widened))
        raise
    if not origins or not mentions((fn, given), _READING_TYPES):
        return best
    narrow = call.attempt(best.types | widened) if widened else None
    if narrow and (
        depends_on_width(narrow.program, best.program) or hands_on(narrow.program, widened.values())
    ):
        call = _Call(fn, given, points, widened)
        best = _with_safe_integers(call)
    for i in origins.keys() - widened.keys():
        _require_same_meaning(call, best, i, origins[i])
    return best


def _require_same_meaning(call: _Call, best: _Trace, leaf: int, types: Iterable[np.dtype]) -> None:
    """Fail if the function does other work with one leaf in `types`, to which it cannot return."""
    for dtype in types:
        own = call.attempt(best.types | {leaf: dtype})
        if own and depends_on_width(own.program, best.program):
            raise TypeError(
                f"The function depends on the type of its points, {dtype}. They cannot keep it if "
                "they are differentiated in, joined with points of another type, or too large for "
                "32 bits. Convert them first to the floats that the function expects."
            )


def _with_safe_integers(call: _Call) -> _Trace:
    """The call, with each part of integers or booleans passed in the type that suits it."""
    own = {i: call.leaves[i].dtype for part in call.parts for i in part}
    if not own:
        return call.trace(own)
    real, integer = float_type(), jax.dtypes.canonicalize_dtype(int)
    as_floats = call.attempt(dict.fromkeys(own, real))
    best = call.attempt(own)
    if as_floats and (best is None or is_same_work(best.program, as_floats.program)):
        return as_floats
    if best is None:
        # Some parts need floats and others do not. If no choice works, `fn` raises its own error.
        choices = itertools.chain(
            (own | dict.fromkeys(part, real) for part in call.parts),
            [{i: t if t == np.bool else real for i, t in own.items()}],
            [{i: real if t == np.bool else integer for i, t in own.items()}],
        )
        found = filter(None, map(call.attempt, choices))
        best = next(found, None) or call.trace(dict.fromkeys(own, integer))
    for part in call.parts:
        if best.types[part[0]] != real:
            only = len(call.parts) == 1
            floated = as_floats if only else call.attempt(best.types | dict.fromkeys(part, real))
            best = _settled(call, best, floated, part)
    return best


def _settled(call: _Call, best: _Trace, floated: _Trace | None, part: list[int]) -> _Trace:
    """The trace with one part in its safest type that leaves the work of the function the same.

    That is a float, which cannot wrap, or else the default integer. A function that does other work
    for other types gets the part as it is, and is refused if it may then wrap.
    """
    if floated and is_same_work(best.program, floated.program):
        return floated
    dtype, integer = best.types[part[0]], jax.dtypes.canonicalize_dtype(int)
    attempt = lambda other: call.attempt(best.types | dict.fromkeys(part, np.dtype(other)))
    wraps = may_wrap(best.program.jaxpr, part)
    if dtype == np.bool and not floated:
        # The function uses logic. Whole numbers do that too, and add without saturating.
        widens = wraps and not negates_bits(best.program.jaxpr, part)
        return (widens and attempt(integer)) or best
    # Int32 is widened in any case, as JAX takes its logarithm or its quotient in float32.
    if (
        dtype != integer
        and (wraps or dtype == np.int32)
        and not negates_bits(best.program.jaxpr, part)
    ):
        wide = attempt(integer)
        # JAX itself does other work for unsigned types, so those are compared among themselves.
        twin = attempt(np.uint16 if dtype == np.uint8 else np.uint8) if dtype.kind == "u" else wide
        if wide and twin and is_same_work(best.program, twin.program) and not (wraps and floated):
            return wide
    if wraps and (floated or dtype.itemsize < 4):
        raise TypeError(
            f"The function depends on the type of its points, {dtype}, and also computes in that "
            "type, where results wrap around. Convert before any arithmetic, as in x.astype(float)."
        )
    return best


def apply(
    fn: Callable[..., T], *points: Points, given: tuple[Any, ...] = (), sampler: bool = False
) -> T:
    """`fn(*given, *points)`, where `fn` and `given` are released.

    Inside float64 work in a float32 program, `fn` still runs in float32 if its code is tied to
    that type, calls back to Python, or does other work in float64. So it does if it draws random
    numbers, which depend on their type, unless it is a `sampler`, for which any draws will do.
    """
    if not on_island.value:
        return _trace(fn, given, points).run()
    in_single = lambda: _trace(*in_working_precision((fn, given, points), keep_16_bits=True))
    narrow = None
    if mentions((fn, given), _READING_TYPES):
        # A function that cannot take float32 at all has only one meaning.
        with in_float32(), contextlib.suppress(Exception):
            narrow = in_single()
    # An error that is not about float64 comes again below.
    with contextlib.suppress(TypeError):
        wide = _trace(fn, given, points)
        changes = narrow is not None and depends_on_width(narrow.program, wide.program)
        if not changes and not needs_float32(wide.program.jaxpr, sampler):
            return wide.run()
    with in_float32(), jax.named_scope(SCOPE):
        result = in_single().run()
    return in_working_precision(result)


def scalar(value: Any, what: str, remedy: str) -> Array:
    """The result of a user's function, checked to be one real number."""
    shapes = jax.tree.map(jnp.shape, value)
    if shapes != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{what} must return one real number, but returned shape {shapes}. {remedy}"
        )
    return jnp.asarray(value, float_type())
