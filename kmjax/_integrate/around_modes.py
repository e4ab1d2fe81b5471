"""Integrals over up to 3 reals, each by nodes around its own mode, as many as it needs.

Newton's method finds the mode and the curvature. A ladder of rules is then climbed until two in a
row agree: first Gauss-Hermite's, and then trapezoids that are stretched far into the tails. An
integral does not depend on where its nodes lie, so its derivatives are sums over the same nodes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.sums import dynamic_sum
from kmjax._runtime.transforms import detached, tangent_only

Function = Callable[[Array], Array]

# By dimension: the nodes on each axis of the Gauss-Hermite rules, and of the trapezoids after them.
_HERMITE = {1: (12, 24, 48), 2: (8, 12, 20, 32), 3: (6, 9, 14, 21, 30)}
_TRAPEZOIDS = {1: tuple(96 * 2**i for i in range(8)), 2: (64, 96, 144, 216, 324), 3: (48, 72, 96)}
# By dimension: how many nodes are taken at a time, and the first rung if there are two modes.
_BLOCK, _FINE_RUNG = {1: 12, 2: 72, 3: 243}, {1: 7, 2: 7, 3: 6}
# Two rules agree if the logs of their integrals, and their first two moments, are this close. The
# finer rule is then right to about a hundredth of that.
_AGREEMENT, _AGREEMENT_OF_MOMENTS = 1e-5, 5e-4
# Another mode is looked for this many standard deviations from the first, along each axis.
_LOOKOUTS = 4 * 2.0 ** np.arange(8)
# Newton's method ends when the square of its step, in standard deviations, is below the first.
_NEAR_MODE, _MOST_STEPS = 1e-3, 100
# A node with a log share of the integral below this is left out of the derivatives.
_NEGLIGIBLE = -50


class _Frame(NamedTuple):
    """The mode, and rows that are steps of one standard deviation."""

    mode: Array
    axes: Array
    log_volume: Array


def _axes(precision: Array) -> tuple[Array, Array]:
    """Rows A with `A precision A'` the identity, and the log of their volume.

    The size of each pivot is taken, so that a step along them goes uphill everywhere.
    """
    rows, signs, log_volume = list[Any](), list[Array](), jnp.zeros(())
    for unit in np.eye(len(precision)):
        pairs = zip(rows, signs, strict=True)
        row = unit - sum(sign * jnp.sum(x * precision * unit[:, None]) * x for x, sign in pairs)
        pivot = jnp.sum(row * precision * row[:, None])
        size = jnp.where(jnp.isfinite(pivot) & (pivot != 0), jnp.abs(pivot), 1)
        rows, signs = [*rows, row / jnp.sqrt(size)], [*signs, jnp.sign(pivot)]
        log_volume -= jnp.log(size) / 2
    return jnp.stack(rows), log_volume


def _times(rows: Array, matrix: Array) -> Any:
    """A product with a tiny matrix, in a form that fuses with its neighbours."""
    return sum(rows[..., i, None] * matrix[i] for i in range(len(matrix)))


def _locate(log_f: Function, size: int) -> tuple[_Frame, Array]:
    """The frame at the mode that Newton's method reaches from 0, and the value there."""

    class State(NamedTuple):
        frame: _Frame
        value: Array
        step: Array
        gain: Array
        length: Array
        turns: Array

    def advance(old: State) -> State:
        at = old.frame.mode + old.length * old.step
        along = lambda unit: jax.jvp(jax.value_and_grad(log_f), (at,), (unit,))
        (value, slope), (_, hessian) = jax.vmap(along, out_axes=(None, 0))(jnp.eye(size))
        axes, log_volume = _axes(-hessian)
        white = _times(slope, axes.T)
        step, gain = _times(white, axes), jnp.sum(white**2)
        # On the steep side of an exponential, each full step leaves a third of the slope.
        length = jnp.where(jnp.sum(slope * old.step) > 0.1 * old.gain, 2 * old.length, 1)
        new = State(_Frame(at, axes, log_volume), value, step, gain, length, old.turns + 1)
        old = old._replace(length=old.length / 4, turns=old.turns + 1)
        is_better = (value > old.value) & jnp.isfinite(value + gain)
        return jax.tree.map(functools.partial(jnp.where, is_better), new, old)

    zero, one = jnp.zeros(size), jnp.ones(())
    start = State(_Frame(zero, jnp.eye(size), 0 * one), -jnp.inf * one, zero, one, one, 0 * one)
    is_open = lambda x: (x.gain * jnp.minimum(x.length, 1) > _NEAR_MODE) & (x.turns < _MOST_STEPS)
    return jax.lax.while_loop(is_open, advance, start)[:2]


@functools.cache
def _ladder(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The number of nodes on an axis at each rung, and Hermite's nodes and log-weights."""
    table = np.zeros((2, len(_HERMITE[size]), max(_HERMITE[size])))
    for rung, number in enumerate(_HERMITE[size]):
        nodes, weights = np.polynomial.hermite_e.hermegauss(number)
        table[:, rung, :number] = nodes, np.log(weights) + nodes**2 / 2
    return np.array(_HERMITE[size] + _TRAPEZOIDS[size]), table[0], table[1]


def _blocks(size: int, rung: Array) -> Array:
    return jnp.asarray(-(-(_ladder(size)[0] ** size) // _BLOCK[size]))[rung]


def _block(size: int, rung: Array, index: Array) -> tuple[Array, Array]:
    """Some nodes of a rule, in standard deviations, and their log-weights: `-inf` past its end."""
    numbers, nodes, log_weights = map(jnp.asarray, _ladder(size))
    number, flat = numbers[rung], index * _BLOCK[size] + jnp.arange(_BLOCK[size])
    digits = flat[:, None]
    if size > 1:
        digits = jax.lax.rem(jax.lax.div(digits, number ** np.arange(size)[None]), number)
    # Each trapezoid reaches farther than the last, so that two agree only if the tails are spent.
    beyond = rung - len(nodes)
    spacing = (8 + beyond) / number
    growth = jnp.exp((digits - (number - 1) / 2) * spacing)
    stretched = 1.5 * (growth - 1 / growth), jnp.log(1.5 * (growth + 1 / growth) * spacing)
    tabled = (x.at[rung, digits].get(mode="clip") for x in (nodes, log_weights))
    u, logs = (jnp.where(beyond < 0, x, y) for x, y in zip(tabled, stretched, strict=True))
    return u, jnp.where(flat < number**size, logs.sum(axis=1), -jnp.inf)


def _has_another_mode(log_f: Function, frame: _Frame) -> Array:
    """Whether the integrand rises again somewhere along an axis."""
    steps = jnp.concatenate([frame.axes, -frame.axes])[:, None] * _LOOKOUTS[:, None]
    rise = lambda step: jax.jvp(log_f, (frame.mode + step,), (step,))
    values, slopes = jax.vmap(rise)(steps.reshape(-1, len(frame.mode)))
    return jnp.any((slopes > 0) & jnp.isfinite(values))


class _Rule(NamedTuple):
    """A whole rule, with its log-integral and two moments, and whether the one before agrees."""

    rung: Array
    blocks: Array
    found: Array
    agrees: Array


def _climb(log_f: Function, frame: _Frame) -> _Rule:
    """The first rule that agrees with the one before, or else the last."""
    size = len(frame.mode)

    class State(NamedTuple):
        rung: Array
        block: Array
        peak: Array
        sums: Array  # The mass and the first two moments so far, over `exp(peak)`.
        last: _Rule

    def advance(state: State) -> State:
        u, log_weights = _block(size, state.rung, state.block)
        logs = jax.vmap(log_f)(frame.mode + _times(u, frame.axes)) + log_weights
        logs = jnp.where(jnp.isfinite(logs), logs, -jnp.inf)
        peak, u = jnp.maximum(state.peak, logs.max()), jnp.clip(u, -10, 10)
        terms = jnp.stack([jnp.ones_like(logs), u.mean(axis=1), jnp.mean(u**2, axis=1)])
        sums = state.sums * jnp.exp(state.peak - peak) + jnp.sum(terms * jnp.exp(logs - peak), 1)
        found = jnp.where(np.arange(3) == 0, peak + jnp.log(sums[0]), sums / sums[0])
        slack = np.array([_AGREEMENT, _AGREEMENT_OF_MOMENTS, _AGREEMENT_OF_MOMENTS])
        agrees = jnp.all(jnp.abs(found - state.last.found) < slack + 1e-14 * jnp.abs(peak))
        partial = state._replace(block=state.block + 1, peak=peak, sums=sums)
        whole = start._replace(
            rung=state.rung + 1, last=_Rule(state.rung, partial.block, found, agrees)
        )
        is_whole = partial.block == _blocks(size, state.rung)
        return jax.tree.map(functools.partial(jnp.where, is_whole), whole, partial)

    first = jnp.where(_has_another_mode(log_f, frame), _FINE_RUNG[size], zero := jnp.zeros((), int))
    lowest = jnp.asarray(jnp.finfo(frame.mode.dtype).min)
    none = _Rule(zero, zero, jnp.full(3, jnp.nan, float), jnp.array(False))
    start = State(first, zero, lowest, jnp.zeros(3), none)
    # Once a trapezoid has found no mass at all, none of the finer ones is tried.
    is_empty = lambda x: (x.last.found[0] == -jnp.inf) & (x.rung > len(_HERMITE[size]))
    is_open = lambda x: ~x.last.agrees & (x.rung < len(_ladder(size)[0])) & ~is_empty(x)
    return jax.lax.while_loop(is_open, advance, start).last


def log_integral(log_f: Function, size: int) -> tuple[Array, Array]:
    """The log of the integral of `exp(log_f)` over vectors of this `size`, and whether it is sound.

    It has true derivatives of every order in all that `log_f` closes over.
    """
    program = jax.make_jaxpr(log_f)(jnp.zeros(size))
    call = lambda constants, z: jax.core.eval_jaxpr(program.jaxpr, constants, z)[0]
    moving, still = (functools.partial(call, x) for x in (program.consts, detached(program.consts)))
    frame, height = _locate(still, size)
    rung, blocks, (value, _, _), agrees = _climb(still, frame)

    def shares(index: Array) -> Array:
        u, log_weights = _block(size, rung, index)
        logs = lambda fn, u: jax.vmap(fn)(frame.mode + _times(u, frame.axes)) + log_weights - value
        # Far out, a derivative may be NaN, which no weight would cancel. The mode stands in there.
        counts = jnp.isfinite(first := logs(still, u)) & (first > _NEGLIGIBLE)
        return jnp.exp(jnp.where(counts, logs(moving, u * counts[:, None]), -jnp.inf)).sum()

    # The check on a point's labels looks into no loop, so the result also rests on this one call.
    again = still(frame.mode)
    total = value + frame.log_volume + jnp.where(jnp.isfinite(height), again - height, 0)
    is_impossible = (value == -jnp.inf) & (again == -jnp.inf)
    return total + tangent_only(jnp.log(dynamic_sum(shares, blocks))), agrees | is_impossible
