"""The log-density of a model with a latent variable, which is integrated out for each point."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.around_modes import log_integral
from kmjax._runtime.checks import require
from kmjax._runtime.holding import Held, pin_function, release
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.tiling import take
from kmjax._runtime.transforms import detached, is_traced, tangent_only
from kmjax._tracing.calling import apply, scalar
from kmjax.data.batches import Batch, single
from kmjax.data.points import as_points
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Finite
from kmjax.density.gaussian import Gaussian, Normal
from kmjax.density.model import LogDensity
from kmjax.params.domains import unwrap
from kmjax.params.printing import call

Joint = Callable[[Any, Any, Any], Array]
Latent = Continuous | Finite | Gaussian
Function = Callable[[Any], Array]

_UNSOUND = (
    "The integral over the latent variable did not converge. The joint log-density must be smooth "
    "in it, hold its own density, and have one mode or a few that lie close together. Check too "
    "that theta is valid, and that {} is the latent variable's support."
)


def marginal(joint: Joint, latent: Latent) -> LogDensity:
    """The log-density `(theta, x)` that is left when z is integrated out of `joint(theta, z, x)`.

    Each point has a z of its own, so in a mixed model a point is a whole group. The result has true
    derivatives of every order. Where the integral cannot be trusted, a direct call is an error and
    any other gives NaN.

    Args:
        joint: the log-density of z and x together.
        latent: the support of z. `Continuous`, of up to 3 coordinates, is integrated around each
            point's own mode until it has converged. `Finite` is summed. `Gaussian`, of any size, is
            exact, and needs a joint that is quadratic in z.

    Examples:
        >>> from jax.scipy.stats import norm
        >>> joint = lambda sd, z, x: norm.logpdf(z, 0, sd) + norm.logpdf(x, z, 4)
        >>> round(float(km.marginal(joint, km.Continuous())(3.0, 5.0)), 4)  # Normal(0, 5) at 5
        -3.0284
    """
    if not isinstance(latent, Latent):
        raise TypeError(
            "marginal(joint, latent): latent must be km.Continuous(...) of up to 3 coordinates, "
            f"km.Finite(values) or km.Gaussian(shape), got {latent!r:.60}."
        )
    if is_traced(latent):
        raise TypeError("The support of a latent variable cannot be traced. Rescale z in joint.")
    return Marginal(pin_function(joint, "joint"), latent)


class Marginal(eqx.Module):
    """What `marginal` gives."""

    joint: Held
    latent: Latent = eqx.field(static=True)

    def __repr__(self) -> str:
        return call("marginal", self.joint, self.latent)

    def __call__(self, theta: Any, x: Any) -> Array:
        return _marginal(self.joint, self.latent, unwrap(theta), single(x))


@float64_operation
def _marginal(joint: Held, latent: Latent, theta: Any, X: Batch) -> Array:
    x = take(as_points(X), 0)

    def log_f(z: Any) -> Array:
        value = apply(release(joint), x, given=(theta, z))
        return scalar(value, "joint", "Sum over the rows of a group and the coordinates of z.")

    return integrated(log_f, latent)


def integrated(log_f: Function, latent: Latent) -> Array:
    """The log of the integral or the sum of `exp(log_f)`. Call it inside an operation."""
    if isinstance(latent, Finite):
        return _log_sum(log_f, latent.points())
    if isinstance(latent, Gaussian):
        flat = lambda z: log_f(z.reshape(latent.shape))
        normal = Normal.of(flat, math.prod(latent.shape))
        require(normal.is_quadratic, _NOT_QUADRATIC)
        log_volume = normal.used.sum() * math.log(2 * math.pi) / 2
        return flat(normal.mean) + log_volume - jnp.log(jnp.diag(normal.precision_root)).sum()
    unbounded = functools.partial(_on_real_line, log_f, latent)
    value, is_sound = log_integral(unbounded, latent.dimension)
    require(is_sound, _UNSOUND.format(latent))
    return value


_NOT_QUADRATIC = (
    "A km.Gaussian latent variable needs a joint log-density that is quadratic in it, with a "
    "positive definite covariance, and this one is not. Use km.Continuous, for up to 3 coordinates."
)


def _log_sum(log_f: Function, values: Any) -> Array:
    # An impossible value has no derivative, and even at zero weight would put NaN in the gradient.
    logs = detached(jax.vmap(log_f)(values))
    possible = logs != -jnp.inf
    values = take(values, jnp.where(possible, jnp.arange(len(logs)), jnp.argmax(logs)))
    return jax.nn.logsumexp(logs + jnp.where(possible, tangent_only(jax.vmap(log_f)(values)), 0))


def _on_real_line(log_f: Function, support: Continuous, u: Array) -> Array:
    """The log-integrand in coordinates without bounds: logs for one bound, and logits for two."""
    coordinates, log_volume = [], jnp.zeros(())
    for x, lower, upper in zip(u, *support.coordinate_bounds(), strict=True):
        if np.isfinite(lower) and np.isfinite(upper):
            log_volume += math.log(upper - lower) + jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)
            x = lower + (upper - lower) * jax.nn.sigmoid(x)
        elif np.isfinite(lower) or np.isfinite(upper):
            log_volume += x
            x = lower + jnp.exp(x) if np.isfinite(lower) else upper - jnp.exp(x)
        coordinates.append(x)
    return log_f(jnp.stack(coordinates).reshape(support.shape)) + log_volume
