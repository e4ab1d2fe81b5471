"""A sum whose length is known only when it runs, with derivatives of every order in both modes."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def dynamic_sum(term: Callable[[Array], T], number: Array) -> T:
    """The sum of `term(i)` for i below `number`, differentiable in all that `term` closes over."""
    program, shapes = jax.make_jaxpr(term, return_shape=True)(number)
    call = lambda i, constants: jax.core.eval_jaxpr(program.jaxpr, constants, i)
    sums = _sum(call, number, list(program.consts))
    return jax.tree.unflatten(jax.tree.structure(shapes), sums)


def _sum(term: Callable[[Array, Any], Any], number: Array, operands: Any) -> Any:
    """A loop of unknown length has no reverse mode, so each derivative is a sum of its own."""
    each = jax.jit(term)
    shapes = each.eval_shape(number, operands)
    is_scalar = [x.shape for x in jax.tree.leaves(shapes)] == [()]

    @jax.custom_jvp
    def total(number: Array, operands: Any) -> Any:
        add = lambda i, sums: jax.tree.map(jnp.add, sums, each(i, operands))
        return jax.lax.fori_loop(
            jnp.zeros_like(number), number, add, jax.tree.map(jnp.zeros_like, shapes)
        )

    def rule(primals: tuple[Array, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
        moves = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents[1])
        steps = jax.tree.leaves(eqx.filter(tangents[1], moves))

        def with_derivatives(i: Array, operands: Any) -> tuple[Any, Any]:
            moving, still = eqx.partition(operands, moves)
            twice = lambda moving: (each(i, eqx.combine(moving, still)),) * 2
            return (jax.jacrev if is_scalar else jax.jacfwd)(twice, has_aux=True)(moving)

        def contracted(_: Array, derivatives: Any) -> Any:
            pairs = zip(jax.tree.leaves(derivatives), steps, strict=True)
            return sum(jnp.tensordot(x, step, step.ndim) for x, step in pairs)

        derivatives, value = _sum(with_derivatives, *primals)
        return value, jax.tree.map(contracted, value, derivatives)

    total.defjvp(rule, symbolic_zeros=True)
    return total(number, operands)
