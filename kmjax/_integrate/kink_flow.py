"""The part of an integral's derivative that comes from a moving kink.

Where a log-density has a kink, as the Laplace's does, the score jumps. If theta moves the
kink, mass passes from one side of the jump to the other, which no fixed node sees.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_REACHES = (0.0, 4.0, 16.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def kink_flow(
    log_f: Callable[[Any, Array], Array], params: Any, nodes: Array, log_densities: Array
) -> Array:
    """Zeros to add to the weights of scalar `nodes`, whose derivative carries mass across kinks.

    Args:
        log_f: `log_f(params, x)`, the log-density up to a constant.
        params: what `log_f` depends on.
        nodes: the nodes of an adaptive rule, which close in on each jump of the score.
        log_densities: the normalised log-density at the nodes, differentiable in `params`.
    """
    # Zeros made from the argument are batched whenever their derivative is, as `vmap` needs.
    return jnp.where(False, log_densities, 0)


@kink_flow.defjvp
def _kink_flow_jvp(
    log_f: Callable[[Any, Array], Array], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    params, nodes, log_densities = jax.lax.stop_gradient(primals)
    order = jnp.argsort(nodes)
    left, right = order[:-1], order[1:]
    gap = nodes[right] - nodes[left]
    reach = jnp.array(_REACHES)[:, None] * gap[None]
    slope = jnp.vectorize(jax.grad(functools.partial(log_f, params)))
    before, after = slope(jnp.stack([nodes[left][None] - reach, nodes[right][None] + reach]))
    jumps = after - before
    # The change in a smooth slope grows with the distance over which it is taken.
    is_kink = (jnp.abs(jumps / jumps[:1] - 1.5) < 0.7).all(0) & (jnp.abs(jumps[0] * gap) < 0.05)
    is_kink &= jnp.abs(jumps[0]) > 0.01 * jnp.abs(before[0])
    density = jnp.exp((log_densities[left] + log_densities[right]) / 2)
    # The log-density stays continuous at the kink, and that fixes the kink's velocity.
    flow = jnp.where(is_kink, density / jumps[0], 0) * (tangents[2][left] - tangents[2][right])
    return kink_flow(log_f, *primals), jnp.zeros_like(nodes).at[left].add(flow).at[right].add(-flow)
