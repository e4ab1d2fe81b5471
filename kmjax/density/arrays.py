"""The exact information of NumPyro distributions whose draws are arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import polygamma

from kmjax._integrate.sums import dynamic_sum
from kmjax._runtime.holding import Held, PyTree, pin_function, release
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import policy
from kmjax._runtime.transforms import detached, nan_unless, safe_rsqrt, safe_sqrt
from kmjax._tracing.calling import apply
from kmjax.data.points import Points
from kmjax.density.closed_form import ClosedForm, Expectations, along_columns
from kmjax.density.distributions import Distribution, kind_of, log_probs, unwrapped
from kmjax.density.model import Model
from kmjax.params.domains import reference
from kmjax.params.printing import call
from kmjax.params.tangents import on_constraints

Build = Callable[..., Distribution]
# A batch of counts is summed up to this count, and until all but this much of each mass is found.
_MOST_COUNTS, _MASS_LEFT = 2**17, 1e-9
# A batch of reals takes this many nodes, stretched this far, and each mass must be this close to 1.
_NODES, _STRETCH, _MASS_SLACK = 512, 16, 1e-6
# This many draws say where each real's mass lies.
_DRAWS = 9


def _dirichlet(a: Array, change: Array) -> Array:
    roots = polygamma(1, a) ** -0.5
    share = polygamma(1, a.sum(axis=-1, keepdims=True)) * jnp.sum(roots**2, -1, keepdims=True)
    mean = change.sum(axis=-1, keepdims=True) / jnp.sum(roots**2, -1, keepdims=True)
    return change / roots - (1 - jnp.sqrt(1 - share)) * mean * roots


def _multivariate_normal(_: Array, lower: Array, mean: Array, change: Array) -> list[Array]:
    lower = jnp.broadcast_to(lower, (*mean.shape, mean.shape[-1]))
    columns = jnp.concatenate([mean[..., None], jnp.broadcast_to(change, lower.shape)], axis=-1)
    white = solve_triangular(lower, columns, lower=True)
    return [white[..., 0], (white[..., 1:] + white[..., 1:].mT) / 2**0.5]


def _gamma(a: Array, rate: Array, da: Array, drate: Array) -> list[Array]:
    return [jnp.sqrt(a) * (drate / rate - da / a), jnp.sqrt(polygamma(1, a) - 1 / a) * da]


# For each family: the parameters to read, and a function of them and then of a change in each. The
# information of that change is the sum of the squares of its results.
_NORMAL = ("loc", "scale"), lambda _, s, dm, ds: [dm / s, 2**0.5 * ds / s]
_MULTIVARIATE = ("loc", "scale_tril"), _multivariate_normal
_BY_PROBS = ("probs",), lambda p, dp: [dp * safe_rsqrt(p * (1 - p))]
_BY_LOGITS = ("logits",), lambda x, dx: [dx * safe_sqrt(jax.nn.sigmoid(x) * jax.nn.sigmoid(-x))]
_SHARES = ("probs",), lambda p, dp: [dp * safe_rsqrt(p)]
FAMILIES: dict[str, tuple[tuple[str, ...], Callable[..., list[Array]]]] = {
    **dict.fromkeys(("Normal", "LogNormal"), _NORMAL),
    **dict.fromkeys(("MultivariateNormal", "LowRankMultivariateNormal"), _MULTIVARIATE),
    **dict.fromkeys(("BernoulliProbs", "BinomialProbs"), _BY_PROBS),
    **dict.fromkeys(("BernoulliLogits", "BinomialLogits"), _BY_LOGITS),
    **dict.fromkeys(("CategoricalProbs", "CategoricalLogits"), _SHARES),
    **dict.fromkeys(("MultinomialProbs", "MultinomialLogits"), _SHARES),
    "Poisson": (("rate",), lambda rate, change: [change * safe_rsqrt(rate)]),
    "Exponential": (("rate",), lambda rate, change: [change / rate]),
    "Laplace": (("loc", "scale"), lambda _, s, dm, ds: [dm / s, ds / s]),
    "Gamma": (("concentration", "rate"), _gamma),
    "Dirichlet": (("concentration",), lambda a, change: [_dirichlet(a, change)]),
    "Beta": (
        ("concentration1", "concentration0"),
        lambda a, b, da, db: [_dirichlet(jnp.stack([a, b], -1), jnp.stack([da, db], -1))],
    ),
}


class _OfArrays(ClosedForm):
    """Draws of this `shape` from `build(theta)`, or from `build(theta, x)`."""

    family: str = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    is_discrete: bool = eqx.field(static=True)
    function: Held = reference()

    def __repr__(self) -> str:
        return call(self.family, shape=self.shape)

    @property
    def size(self) -> int:
        is_matrix = FAMILIES.get(self.family) is _MULTIVARIATE
        return math.prod(self.shape) * (self.shape[-1] if is_matrix else 1)

    def example(self) -> Array:
        return jnp.zeros((1, *self.shape), int if self.is_discrete else float)

    def _ask(
        self, fn: Held, model: Model, x: Any, theta: Array, *given: Any, **options: Any
    ) -> Any:
        """`fn(*given, theta, *x)`, for a flat theta that is taken along its constraints."""
        parameters = on_constraints(model.freedoms, model.flat()[1](theta), model.parameters)
        given = *given, release(model.at(parameters).theta)
        return apply(release(fn), *x, given=given, **options)

    def _require_room(self, directions: int) -> None:
        remedy = "Score fewer parameters, or pass key and num_samples to sample the information."
        require_memory((directions, self.size), "The derivative of the distribution", remedy, 4)


def _parameters(build: Build, theta: PyTree, *x: Points) -> tuple[list[Array], Array]:
    """The parameters that a family's formula takes, and how often each of its draws counts."""
    distribution = build(theta, *x)
    base, mask = unwrapped(distribution)
    batch = distribution.shape()[: len(distribution.shape()) - base.event_dim]
    arrays = []
    for name in FAMILIES[kind_of(base)][0]:
        value = 1.0 * jnp.asarray(getattr(base, name))
        axes = base.event_dim or int(kind_of(base).startswith("Categorical"))
        shape = (*batch, *value.shape[value.ndim - axes :])
        value = value if name == "scale_tril" else jnp.broadcast_to(value, shape)
        # The log-density has no meaning at such a value, though a formula may.
        if name not in ("loc", "logits", "scale_tril"):
            value *= nan_unless((value >= 0) & ((value <= 1) | (name != "probs")))
        arrays.append(value)
    return arrays, jnp.broadcast_to(1.0 * mask * getattr(base, "total_count", 1), batch)


class Formula(_OfArrays):
    """For one of the `FAMILIES`: its information in its own parameters, and the chain rule."""

    def __init__(self, build: Build, family: str, shape: tuple[int, ...], is_discrete: bool):
        self.family, self.shape, self.is_discrete = family, shape, is_discrete
        self.function = pin_function(functools.partial(_parameters, build), "build")

    @property
    def complaint(self) -> str:
        return f"A parameter of the {self.family} distribution is not valid at this theta."

    def expectations(
        self, model: Model, covariate: tuple[Points, ...], basis: Array
    ) -> Expectations:
        self._require_room(len(basis))
        read, theta = functools.partial(self._ask, self.function, model, covariate), model.flat()[0]
        parameters, counts = read(theta)

        def roots(theta: Array) -> Array:
            parts = FAMILIES[self.family][1](*parameters, *read(theta)[0])
            scaled = (x.reshape(counts.size, -1) * safe_sqrt(counts).reshape(-1, 1) for x in parts)
            return jnp.concatenate([x.ravel() for x in scaled])

        rows = along_columns(roots, theta, basis, self.size)
        is_valid = jnp.array([~jnp.isnan(x).any() for x in parameters]).all()
        return Expectations(rows @ rows.T, jnp.zeros(len(basis)), is_valid)


def _log_probs(build: Build, y: Array, theta: PyTree, *x: Points) -> tuple[Array, Array]:
    base, mask = unwrapped(build(theta, *x))
    return log_probs(base, y), jnp.broadcast_to(mask, y.shape)


def _real_nodes(build: Build, places: Array, theta: PyTree, *x: Points) -> tuple[Array, Array]:
    """Nodes on the support, and their log-volumes, for `places` in the unbounded coordinates."""
    from numpyro.distributions import biject_to

    transform = biject_to(unwrapped(build(theta, *x))[0].support)
    return (y := transform(places)), transform.log_abs_det_jacobian(places, y)


def _unbounded_draws(build: Build, theta: PyTree, *x: Points) -> Array:
    from numpyro.distributions import biject_to

    distribution = build(theta, *x)
    draws = distribution.sample(jax.random.key(0), (_DRAWS,))
    return biject_to(unwrapped(distribution)[0].support).inv(draws)


class Elementwise(_OfArrays):
    """For any other batch of scalars: a sum or an integral for each, all of them side by side."""

    nodes: Held = reference()
    draws: Held = reference()

    def __init__(self, build: Build, family: str, shape: tuple[int, ...], is_discrete: bool):
        self.family, self.shape, self.is_discrete = family, shape, is_discrete
        self.function, self.nodes, self.draws = (
            pin_function(functools.partial(fn, build), "build")
            for fn in (_log_probs, _real_nodes, _unbounded_draws)
        )

    @property
    def complaint(self) -> str:
        return (
            f"The mass of some entry of this {self.family} distribution was not found to be 1. It "
            "may have a kink, an atom or very large counts, or theta may not be valid. To sample "
            "the information instead, pass key=jax.random.key(0)."
        )

    def expectations(
        self, model: Model, covariate: tuple[Points, ...], basis: Array
    ) -> Expectations:
        self._require_room(len(basis))
        ask = lambda fn, *args, **options: self._ask(fn, model, covariate, *args, **options)
        theta, room = model.flat()[0], policy().tile_entries // (self.size * len(basis))
        together = 2 ** min(max(room, 1).bit_length() - 1, 6)
        steps = lambda i: (i * together + np.arange(together)).reshape(-1, *[1] * len(self.shape))
        if not self.is_discrete:
            draws = jnp.sort(detached(ask(self.draws, theta, sampler=True)), axis=0)
            centre, scale = draws[_DRAWS // 2], (draws[-2] - draws[1]) / 2

        def block(i: Array) -> tuple[Array, Array]:
            """Nodes, and their probabilities. A node with none gives way to a harmless one."""
            if self.is_discrete:
                y = jnp.broadcast_to(steps(i), (together, *self.shape))
                log_volumes, harmless = jnp.zeros(()), 0
            else:
                t = (steps(i) - (_NODES - 1) / 2) * (spacing := 2 * _STRETCH / _NODES)
                places = centre + 2 * scale * jnp.sinh(t)
                y, log_volumes = ask(self.nodes, theta, jnp.concatenate([centre[None], places]))
                y, harmless = y[1:], y[0]
                log_volumes = log_volumes[1:] + jnp.log(2 * scale * jnp.cosh(t) * spacing)
            logs = detached(ask(self.function, theta, y)[0] + log_volumes)
            counts = jnp.isfinite(logs) & (logs > -100)
            y, log_volumes = jnp.where(counts, y, harmless), jnp.where(counts, log_volumes, 0)
            return y, jnp.exp(
                jnp.where(counts, ask(self.function, theta, y)[0] + log_volumes, -jnp.inf)
            )

        def moments(i: Array) -> tuple[Array, Array, Array]:
            y, shares = block(i)
            mask = ask(self.function, theta, y)[1]
            scores = along_columns(lambda x: ask(self.function, x, y)[0], theta, basis, y.size)
            scores = jnp.where(mask & (shares > 0), scores, 0).reshape(len(basis), -1)
            weighted = scores * shares.ravel()
            return weighted @ scores.T, weighted.sum(axis=1), shares.sum(axis=0)

        is_masked = ~ask(self.function, theta, self.example())[1][0]
        number = jnp.asarray(_NODES // together)
        if self.is_discrete:
            has_more = lambda x: (x[1].min() < 1 - _MASS_LEFT) & (x[0] < _MOST_COUNTS // together)
            advance = lambda x: (x[0] + 1, x[1] + detached(block(x[0])[1]).sum(axis=0))
            number = jax.lax.while_loop(has_more, advance, (0 * number, 1.0 * is_masked))[0]
        information, mean_score, masses = dynamic_sum(moments, number)
        holds = jnp.all(is_masked | (jnp.abs(masses - 1) < _MASS_SLACK))
        return Expectations(information, mean_score, holds)
