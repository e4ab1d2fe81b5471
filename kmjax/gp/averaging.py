"""The means of likelihoods over Normal latent values, which give predictive probabilities.

Each function takes the (n, c) means and the (n, c, c) covariances at n points. All rules have
fixed nodes, so a result is the same on every call and has derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfc, logsumexp
from scipy import special

from kmjax._linalg.roots import symmetric_root
from kmjax._runtime.checks import require
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import detached
from kmjax.data.points import Points

_SOFTMAX_NODES = 2048
# A rule of the first size moves to the integrand in so many rounds. One of the second integrates.
_SEARCH_NODES, _ROUNDS, _NODES = 512, 12, 4096
# The two halves of that rule may differ by this much in the log-density.
_AGREEMENT = 0.1


@functools.cache
def _sobol(number: int, dim: int) -> np.ndarray:
    from scipy.stats import qmc  # Importing this is slow.

    return qmc.Sobol(dim, rng=0).random(number) + 2.0**-31


def _root(covariance: Array) -> Array:
    return symmetric_root(covariance, jnp.diagonal(covariance).max())


def logistic_means(means: Array, covariances: Array) -> Array:
    """The (n, 2) means of the logistic function at minus and at plus one latent value.

    A logistic variable is a Normal one whose deviation is twice a Kolmogorov variable. So the mean
    is a mixture of probits, for which one rule serves at any variance.
    """
    scales = np.geomspace(0.2, 8, 32)
    k = np.arange(1, 30)[:, None]
    weights = np.sum((-1.0) ** (k + 1) * (k * scales) ** 2 * np.exp(-2 * (k * scales) ** 2), axis=0)

    def tile(moments: tuple[Array, Array]) -> Array:
        mean, variance = moments
        sign = jnp.where(mean > 0, 1.0, -1.0)
        arguments = sign * mean * jax.lax.rsqrt(2 * variance[:, 0] + 8 * scales[None] ** 2)
        lesser = (erfc(arguments) @ (weights / weights.sum() / 2))[:, None]
        return jnp.where(sign * np.array([[-1.0, 1.0]]) > 0, 1 - lesser, lesser)

    return map_tiles(tile, (means, covariances), rows_per_tile(len(scales)))


def softmax_means(means: Array, covariances: Array) -> Array:
    """The (n, c) means of the softmax, by quasi-Monte Carlo."""
    c = means.shape[1]
    half = special.ndtri(_sobol(_SOFTMAX_NODES // 2, c))
    nodes = np.concatenate([half, -half]).T
    # A shift that all classes share changes nothing, and would only add to the error.
    centring = jnp.eye(c) - 1 / c

    def one(mean: Array, covariance: Array) -> Array:
        latent = mean[:, None] + _root(centring @ covariance @ centring) @ nodes
        return jax.nn.softmax(latent, axis=0).mean(axis=1)

    tile = lambda moments: jax.vmap(one)(*moments)
    return map_tiles(tile, (means, covariances), rows_per_tile(nodes.size))


def _rule(number: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes with long tails around 0, and their log-weights. Each half is a rule of its own."""
    if dim == 1:
        steps, spacing = np.linspace(-5.5, 5.5, number, retstep=True)
        steps = np.concatenate([steps[::2], steps[1::2]])
        return np.sinh(steps)[:, None], np.log(spacing * np.cosh(steps))
    uniform, width = _sobol(number, dim), 0.7
    log_densities = np.log(uniform * (1 - uniform) / width).sum(axis=1)
    return width * special.logit(uniform), -log_densities - math.log(number)


def _log_expectation(log_density: Callable[[Array], Array], dim: int) -> tuple[Array, Array]:
    """The log of the mean of `exp(log_density(z))` for a standard Normal z, and its error.

    The density may be far narrower than the Normal, or far out in its tail. So the rule first takes
    on the mean and the covariance of the integrand.
    """
    moving = eqx.filter_closure_convert(lambda z: log_density(z), jnp.zeros(dim))
    still = detached(moving)

    def place(number: int, centre: Array, spread: Array) -> tuple[Array, Array, Array]:
        """The nodes, their log-weights under the Normal, and the log of each term."""
        nodes, log_weights = _rule(number, dim)
        factor = jnp.linalg.cholesky(spread) if dim > 1 else jnp.sqrt(spread)
        z = centre[None] + nodes @ factor.T
        log_normal = -0.5 * jnp.sum(z**2 + math.log(2 * math.pi), axis=1)
        logs = log_weights + jnp.log(jnp.diagonal(factor)).sum() + log_normal
        terms = logs + jax.vmap(still)(z)
        # The far nodes may overflow the density, or leave its domain.
        return z, logs, jnp.where(jnp.isfinite(terms), terms, -jnp.inf)

    def adapt(_: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        z, _, terms = place(_SEARCH_NODES, *state)
        shares = jnp.nan_to_num(jax.nn.softmax(terms))
        centre = shares @ z
        offsets, move = z - centre[None], centre - state[0]
        # The last two terms keep the rule from collapsing on one node before it has arrived.
        spread = (shares[None] * offsets.T) @ offsets + jnp.outer(move, move) / 4 + state[1] / 25
        return centre, spread

    z, logs, terms = place(
        _NODES, *jax.lax.fori_loop(0, _ROUNDS, adapt, (jnp.zeros(dim), jnp.eye(dim)))
    )
    first, second = logsumexp(terms.reshape(2, -1), axis=1)
    # Nodes that add nothing must not spoil the derivatives.
    counts = terms > terms.max() - 50
    values = jax.vmap(moving)(jnp.where(counts[:, None], z, z[terms.argmax()][None]))
    total = logsumexp(jnp.where(counts, logs + values, -jnp.inf))
    return total, jnp.where(first == second, 0, jnp.abs(first - second))


def log_expected_density(
    log_density: Callable[[Array, Points], Array], means: Array, covariances: Array, y: Points
) -> Array:
    """For each point, the log of the mean of `exp(log_density(latent, y))`."""

    def one(mean: Array, covariance: Array, y: Points) -> tuple[Array, Array]:
        root = _root(covariance)
        return _log_expectation(lambda z: log_density(mean + root @ z, y), len(mean))

    limit = rows_per_tile(_NODES * means.shape[1])
    values, errors = map_tiles(lambda rows: jax.vmap(one)(*rows), (means, covariances, y), limit)
    if count(errors):
        require(
            errors <= _AGREEMENT,
            "The likelihood of row {} cannot be integrated accurately over the posterior: it has "
            "sharp ridges or several narrow peaks there. Average it over posterior.sample.",
            jnp.argmax(errors),
        )
    return jnp.where(jnp.isnan(means.sum(axis=1)), jnp.nan, values)
