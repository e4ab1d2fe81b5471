"""Narrow spikes of a scalar density, which the nodes of a rule for its bulk step over."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._integrate.refinement import Rule

# The scan has this many points, evenly spaced in the logit of the quantile up to this far out.
# In the middle of a Normal density they are 4e-4 standard deviations apart.
_POINTS, _REACH = 2**15, 11.0
# A spike bends the log-density this much more than it bends this many points to one side.
_LEAST_BEND, _ASIDE = 1e-6, 64
MOST_SPIKES = 16


def find_spikes(log_f: Callable[[Array], Array], rule: Rule) -> Array:
    """Points where `log_f` bends far more sharply than nearby, most first, filled up with NaN."""
    order = jnp.argsort(rule.nodes)
    nodes = rule.nodes[order]
    shares = jax.nn.softmax(rule.log_weights[order] + jax.vmap(log_f)(nodes))
    levels = jax.nn.sigmoid(jnp.linspace(-_REACH, _REACH, _POINTS))
    x = jnp.interp(levels, jnp.cumsum(shares) - shares / 2, nodes)
    y = jax.vmap(log_f)(x)
    chord = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    # The top of a spike bends down, and its feet bend up. Either is a good place to cut a panel.
    bend = jnp.nan_to_num(jnp.abs(y[1:-1] - chord), posinf=0)
    nearby = jnp.minimum(jnp.roll(bend, _ASIDE), jnp.roll(bend, -_ASIDE))
    is_top = (bend > jnp.roll(bend, 1)) & (bend >= jnp.roll(bend, -1))
    excess = jnp.where(is_top, bend - 2 * nearby, 0).astype(jnp.float32)
    most, where = jax.lax.top_k(excess, MOST_SPIKES)
    return jnp.where(most > _LEAST_BEND, x[1:-1][where], jnp.nan)
