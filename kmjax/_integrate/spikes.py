"""Narrow spikes of a scalar density, which the nodes of a rule for its bulk step over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.host import namespace

# The scan has this many points, evenly spaced in the logit of the quantile up to this far out.
# In the middle of a Normal density they are 4e-4 standard deviations apart.
_POINTS, _REACH = 2**15, 11.0
# A spike bends the log-density this much more than it bends this many points to one side.
_LEAST_BEND, _ASIDE = 1e-6, 64
MOST_SPIKES = 16


def sharp_bends(log_f: Callable[[Any], Any], nodes: Any, shares: Any) -> tuple[Any, Any]:
    """A scan over the quantiles of sorted `nodes`, and how sharply each of its points bends.

    That figure is above 0 where `log_f` bends far more sharply than nearby.
    """
    xp = namespace(nodes)
    levels = 1 / (1 + xp.exp(xp.linspace(_REACH, -_REACH, _POINTS)))
    x = xp.interp(levels, xp.cumsum(shares) - shares / 2, nodes)
    y = log_f(x)
    chord = y[:-2] + (y[2:] - y[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2])
    # The top of a spike bends down, and its feet bend up. Either is a good place to cut a panel.
    bend = xp.nan_to_num(xp.abs(y[1:-1] - chord), posinf=0)
    nearby = xp.minimum(xp.roll(bend, _ASIDE), xp.roll(bend, -_ASIDE))
    is_top = (bend > xp.roll(bend, 1)) & (bend >= xp.roll(bend, -1))
    return x[1:-1], xp.where(is_top, bend - 2 * nearby, 0) - _LEAST_BEND


def find_spikes(log_f: Callable[[Array], Array], rule: Rule) -> Array:
    """The points of the sharpest bends, most first, filled up with NaN."""
    order = jnp.argsort(rule.nodes)
    nodes = rule.nodes[order]
    shares = jax.nn.softmax(rule.log_weights[order] + jax.vmap(log_f)(nodes))
    x, excess = sharp_bends(jax.vmap(log_f), nodes, shares)
    most, where = jax.lax.top_k(excess.astype(jnp.float32), MOST_SPIKES)
    return jnp.where(most > 0, x[where], jnp.nan)
