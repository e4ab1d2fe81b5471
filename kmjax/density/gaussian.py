"""Jointly Normal points, whose mean and precision are read from the log-density's derivatives."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax._runtime.limits import positive_integer, require_memory
from kmjax._runtime.transforms import detached
from kmjax.data.points import Points
from kmjax.density.closed_form import ClosedForm, Expectations, along_columns
from kmjax.density.model import Model

# The log-density is tried this many standard deviations from its mean, in random directions.
_PROBES = 0.25, -0.5, 1, -2, 3, -5, 8, -8
# It may depart from a quadratic by this share there, which is the round-off of a poor conditioning.
_TOLERANCE = 1e-3
# Reading and differentiating the precision takes about this many matrices of its size.
_COPIES = 16


class Normal(NamedTuple):
    """The Normal distribution to which `exp(log_f)` is proportional, if `is_quadratic`.

    A coordinate that `log_f` ignores is not `used`, and gets a mean of 0 and a variance of 1.
    """

    mean: Array
    precision_root: Array
    used: Array
    is_quadratic: Array

    @staticmethod
    def of(log_f: Callable[[Array], Array], size: int) -> "Normal":
        """That of a function of vectors of this `size`, differentiable in all that it reads."""
        slope, change = jax.linearize(jax.grad(log_f), jnp.zeros(size))
        precision = -jax.vmap(change)(jnp.eye(size))
        used = jnp.diag(precision) != 0
        root = jnp.linalg.cholesky(precision + jnp.diag(~used))
        mean = cho_solve((root, True), slope)
        return Normal(mean, root, used, _is_quadratic(log_f, *detached((mean, root)), used))


def _is_quadratic(log_f: Callable[[Array], Array], mean: Array, root: Array, used: Array) -> Array:
    reach = np.array([0, *_PROBES])
    steps = np.random.default_rng(0).uniform(0.5, 1.5, (len(mean), len(reach))) * reach
    steps[:, :-2] *= np.random.default_rng(1).choice([-1, 1], (len(mean), len(reach) - 2))
    points = mean + solve_triangular(root, steps, lower=True, trans="T").T
    values, slopes = detached(jax.vmap(jax.value_and_grad(log_f))(points))
    steps = steps * used[:, None]
    missed = jnp.abs(solve_triangular(root, slopes.T, lower=True) + steps)
    fall, slack = jnp.sum(steps**2, axis=0) / 2, _TOLERANCE * (1 + np.abs(reach))
    has_slopes = jnp.all(missed <= slack * used[:, None])
    return has_slopes & jnp.all(jnp.abs(values[0] - values - fall) <= slack * (1 + jnp.sqrt(fall)))


class Gaussian(ClosedForm):
    """Points of this `shape`, or of so many coordinates, that are jointly Normal under the model.

    The mean and the covariance may depend on theta in any way, and the information is exact. A
    coordinate that the log-density ignores, as it does padding, drops out.

    Examples:
        >>> normal = lambda sd, x: jnp.sum(-((x / sd) ** 2) / 2 - jnp.log(sd))
        >>> round(float(km.information(km.Fisher(normal, 2.0, km.Gaussian(10)))[0, 0]), 4)
        5.0
    """

    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, shape: int | tuple[int, ...]):
        lengths = shape if isinstance(shape, tuple | list) else (operator.index(shape),)
        self.shape = tuple(positive_integer(x, "Each length of a Gaussian") for x in lengths)

    @property
    def size(self) -> int:
        return math.prod(self.shape) ** 2

    @property
    def complaint(self) -> str:
        return (
            f"{self!r} needs a log-density that is quadratic in the point, with a positive "
            "definite covariance, and this one is not. Otherwise use km.Sampled or km.Observed."
        )

    def example(self) -> Array:
        return jnp.zeros((1, *self.shape))

    def expectations(
        self, model: Model, covariate: tuple[Points, ...], basis: Array
    ) -> Expectations:
        """With C the covariance, `m_i' C^-1 m_j + trace(C^-1 C_i C^-1 C_j) / 2`."""
        (theta, unravel), size = model.flat(), math.prod(self.shape)
        remedy = "Split it into independent parts, or use km.Observed."
        require_memory((size, size), "The precision of a point", remedy, _COPIES + 2 * len(basis))

        def log_f(theta: Array, y: Array) -> Array:
            y = y.reshape(self.shape)
            return model.log_prob((*covariate, y) if covariate else y, unravel(theta))

        normal = Normal.of(lambda y: log_f(theta, y), size)
        covariance = cho_solve((normal.precision_root, True), jnp.eye(size))

        def at_mean(theta: Array) -> tuple[Array, Array, Array]:
            """The value, the slope, and the Hessian times the covariance that theta now has."""
            (value, slope), change = jax.linearize(
                jax.value_and_grad(lambda y: log_f(theta, y)), normal.mean
            )
            return value, slope, jax.vmap(change)(covariance)[1]

        values, slopes, curvatures = along_columns(at_mean, theta, basis, self.size)
        information = slopes @ covariance @ slopes.T
        information += jnp.einsum("iab,jba->ij", curvatures, curvatures) / 2
        mean_score = values + jnp.trace(curvatures, axis1=1, axis2=2) / 2
        return Expectations(information, mean_score, normal.is_quadratic)
