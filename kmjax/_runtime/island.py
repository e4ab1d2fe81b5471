"""A stretch of float64 work inside a float32 program, under every JAX transformation.

A plain `with jax.enable_x64(True)` fails under `grad` and `vmap(jit)`, because JAX applies their
rules after the block has ended. So the work is one primitive, whose rules each enter the block
again. Float64 arrays may pass from one island to another, as JAX moves them about unchanged, but
all arithmetic on them must happen inside one.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from kmjax._runtime.conversions import separate_precisions
from kmjax._runtime.transforms import usual_promotion

T = TypeVar("T")
Body = Callable[..., list[Array]]

# Part of the key of every `jit`, so that code traced in an island is never taken for other code.
on_island = jax.make_user_context(False)

separate_precisions()

_island_p = Primitive("float64")
_island_p.multiple_results = True


class _Outcome(NamedTuple):
    """The types of an island's results, and its ordered effects, which JAX must know about."""

    avals: tuple[Any, ...]
    effects: frozenset[Any]


@contextlib.contextmanager
def _inside() -> Iterator[None]:
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("highest"),
        on_island(True),
        usual_promotion(),
    ):
        yield


def island(work: Callable[[], T]) -> T:
    """`work()` with x64 on. It closes over its inputs, and gives a tree of arrays."""
    with _inside():
        traced, shapes = jax.make_jaxpr(work, return_shape=True)()
    # NumPy constants stay inside, as JAX would round them on their way in.
    inner = [None if isinstance(x, Array) else x for x in traced.consts]
    operands = [x for x in traced.consts if isinstance(x, Array)]
    # The constants become arguments, or the steps would keep tracers alive beyond their trace.
    steps = traced.jaxpr.replace(constvars=[], invars=traced.jaxpr.constvars)
    body = functools.partial(_run, steps, inner)
    ordered = frozenset(x for x in traced.effects if type(x).__name__.startswith("Ordered"))
    outcome = _Outcome(tuple(traced.out_avals), ordered)
    results = _island_p.bind(*operands, body=body, outcome=outcome)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(jaxpr: Any, inner: list[Any], *operands: Array) -> list[Array]:
    given = iter(operands)
    return jax.core.eval_jaxpr(jaxpr, [], *(next(given) if x is None else x for x in inner))


def _of_some(body: Body, operands: Sequence[Any], chosen: list[int], wanted: list[int]) -> Body:
    """The `wanted` results of `body`, as a function of the `chosen` operands."""

    def some(*values: Array) -> list[Array]:
        given = dict(zip(chosen, values, strict=True))
        results = body(*(given.get(i, x) for i, x in enumerate(operands)))
        return [results[i] for i in wanted]

    return some


def _evaluate(*operands: Array, body: Body, outcome: _Outcome) -> list[Array]:
    with _inside():
        return jax.jit(body)(*operands)


def _lower(context: Any, *operands: Any, body: Body, outcome: _Outcome) -> Any:
    if context.dim_var_values:
        # An exported program passes its symbolic sizes and its platform to every function, in the
        # default integer type. So those are widened here, and no function is shared with outside.
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        sizes = [stablehlo.convert(wide, x) for x in context.dim_var_values]
        module = context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
        context = context.replace(module_context=module, dim_var_values=tuple(sizes))
    # Without the `jit`, JAX 0.10 fails to lower a derivative rule that calls its own function with
    # a keyword, as that of `log_ndtr` does.
    with _inside():
        return mlir.lower_fun(jax.jit(body), multiple_results=True)(context, *operands)


def _jvp(
    primals: list[Array], tangents: list[Any], body: Body, outcome: _Outcome
) -> tuple[Any, Any]:
    """Two islands: the forward pass, and a linear one that reads what the first has saved."""
    avals = outcome.avals
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function = _of_some(body, primals, moving, list(range(len(avals))))
    real = [i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]

    def split(*values: Array) -> tuple[list[Array], list[Array]]:
        results = function(*values)
        return [results[i] for i in real], results

    def forward() -> Any:
        return jax.linearize(split, *(primals[i] for i in moving), has_aux=True)[1:]

    linear, results = island(forward)
    slopes = dict(zip(real, island(lambda: linear(*(tangents[i] for i in moving))), strict=True))
    return results, [slopes.get(i, ad.Zero(x.to_tangent_aval())) for i, x in enumerate(avals)]


def _transpose(cotangents: list[Any], *operands: Any, body: Body, outcome: _Outcome) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]

    def backward() -> tuple[Array, ...]:
        inputs = [ad.instantiate_zeros(ad.Zero(operands[i].aval)) for i in linear]
        pull = jax.linear_transpose(_of_some(body, operands, linear, used), *inputs)
        return pull([cotangents[i] for i in used])

    found = dict(zip(linear, island(backward), strict=True))
    return [found.get(i) for i in range(len(operands))]


def _batch(_: Any, operands: list[Array], axes: list[Any], body: Body, outcome: _Outcome) -> Any:
    if all(axis is None for axis in axes):
        return _island_p.bind(*operands, body=body, outcome=outcome), [None] * len(outcome.avals)
    return island(lambda: jax.vmap(body, tuple(axes))(*operands)), [0] * len(outcome.avals)


_island_p.def_impl(_evaluate)
_island_p.def_effectful_abstract_eval(lambda *operands, body, outcome: outcome)
mlir.register_lowering(_island_p, _lower)
ad.primitive_jvps[_island_p] = _jvp
ad.primitive_transposes[_island_p] = _transpose
batching.fancy_primitive_batchers[_island_p] = _batch
