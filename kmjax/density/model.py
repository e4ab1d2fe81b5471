"""A user's log-density at one theta, and its scores."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import Padded, as_batch
from kmjax.core.holding import hold_function, release
from kmjax.core.parameters import parameters, require_domains, unwrap
from kmjax.core.points import apply, plain, scalar
from kmjax.density.indices import require_in_range
from kmjax.numerics.checks import operation, require_rows
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, take
from kmjax.numerics.transforms import any_mapped

LogDensity = Callable[[Any, Any], Array]
_CONTRACT = "The contract is log_density(theta, x) for one observation x"


def hold_log_density(log_density: LogDensity) -> Any:
    """`log_density`, held, and refused if its argument names show that they are swapped."""
    held = hold_function(log_density, "log_density")
    names = list(inspect.signature(log_density).parameters)[:2]
    if len(names) == 2 and names[1].lower() in ("theta", "params", "parameters"):
        raise TypeError(f"{_CONTRACT}, but it takes ({', '.join(names)}). Swap its arguments.")
    return held


class Model(eqx.Module):
    """A held log-density and a held theta, both without marks."""

    log_density: Any
    theta: Any

    @property
    def parameters(self) -> Any:
        """theta, with None in place of all that is not a float array."""
        return eqx.filter(release(self.theta), eqx.is_inexact_array)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.parameters))

    def log_prob(self, x: Any, parameters: Any = None) -> Array:
        """The log-density of one point, at theta or with other `parameters` put into it."""
        fn, theta = release(self.log_density), release(self.theta)
        if parameters is not None:
            theta = eqx.combine(parameters, theta)
        try:
            value = apply(lambda x: fn(theta, x), x)
        except (TypeError, IndexError, KeyError, ValueError) as error:
            if _runs(lambda: fn(x, theta)):
                raise TypeError(f"{_CONTRACT}, but it runs only with them swapped.") from error
            raise
        if getattr(x, "shape", None) == getattr(value, "shape", None) == (1,):
            value = value[0]  # a scalar model on a batch of one column, as scikit-learn passes
        return scalar(value, "log_density", f"{_CONTRACT}: sum over its coordinates.")

    def log_probs(self, X: Any) -> Array:
        """The log-density of each point of a plain batch."""
        return jax.vmap(self.log_prob)(X)

    def score_tree(self, X: Any, gain: Array | float = 1.0) -> tuple[Array, Any]:
        """The log-densities and the theta-shaped scores of a plain batch.

        The backward pass is seeded with `gain`, which changes only how the scores are rounded.
        """

        def one(x: Any) -> tuple[Array, Any]:
            value, pull = jax.vjp(lambda p: self.log_prob(x, p), self.parameters)
            (gradient,) = pull(jnp.asarray(gain, value.dtype))
            return value, jax.tree.map(lambda leaf: leaf / gain, gradient)

        return jax.vmap(one)(X)

    def scores(self, X: Any, gain: Array | float = 1.0) -> tuple[Array, Array]:
        """The log-densities and the (n, P) scores of a plain batch, in `ravel_pytree` order."""
        values, tree = self.score_tree(X, gain)
        columns = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(tree)]
        return values, jnp.concatenate(columns, axis=1)

    def points(self, X: Any) -> Any:
        """The batch as the log-density will see it, checked."""
        X = self._with_safe_padding(plain(X))
        fn, theta = release(self.log_density), release(jax.lax.stop_gradient(self.theta))
        require_in_range(lambda x: fn(theta, x), X)
        return X

    def _with_safe_padding(self, X: Any) -> Any:
        """A plain batch, with padding that cannot spoil a score.

        A masked-out item still sends NaN into the gradient if it is NaN or lies outside the
        support. NaN becomes 0 and, if the model cannot take 0, padding repeats a real item.
        """
        is_padded = lambda x: isinstance(x, Padded)
        sequences = [x for x in jax.tree.leaves(X, is_leaf=is_padded) if is_padded(x)]
        if not sequences or not count(X):
            return X

        def refill(repeat: Array | bool) -> Any:
            fill = lambda x: _refill(x, repeat) if is_padded(x) else x
            return jax.tree.map(fill, X, is_leaf=is_padded)

        real = sum(x.mask.reshape(count(X), -1).sum(axis=1) for x in sequences)
        shortest = jnp.argmin(jnp.where(real > 0, real, jnp.max(real) + 1))
        trial = jax.lax.stop_gradient(self.scores(take(refill(False), shortest[None])))
        return refill(any_mapped(~(jnp.isfinite(trial[0]).all() & jnp.isfinite(trial[1]).all())))


def _runs(call: Callable[[], Any]) -> bool:
    try:
        return jnp.shape(call()) == ()
    except Exception:
        return False


def _refill(batch: Padded, repeat: Array | bool) -> Padded:
    real = batch.mask.astype(bool)

    def fill(values: Array) -> Array:
        mask = real.reshape(real.shape + (1,) * (values.ndim - real.ndim))
        item = values[jnp.unravel_index(real.argmax(), real.shape)]
        padding = jnp.where(repeat, item, jnp.where(jnp.isfinite(values), values, 0))
        return jnp.where(mask, values, padding.astype(values.dtype))

    return Padded(jax.tree.map(fill, batch.values), batch.mask) if real.size else batch


def require_support(X: Any, log_probs: Array, finite: Array) -> Array:
    """Fail at a point whose log-density or score is not `finite`, unless the point holds NaN.

    Gives a factor for each row: 1, or NaN for a bad one.
    """
    good = jnp.isfinite(log_probs) & finite
    missing = sum(jnp.isnan(x).any(axis=range(1, x.ndim)) for x in jax.tree.leaves(X)) > 0
    require_rows(good | missing, _unsupported, log_probs)
    return jnp.where(good, 1, jnp.nan)


def _unsupported(row: int, log_prob: float) -> str:
    if jnp.isfinite(log_prob):
        return (
            f"The score is not finite at row {row}, though the log-density is {log_prob:.6g}. The "
            "point may lie on the edge of the support, or a jnp.where may hide a NaN or an "
            "infinity, which still reaches the gradient."
        )
    return (
        f"The log-density is {log_prob} at row {row}: that point lies outside the model's "
        "support, or theta is not valid. Drop the point or mend the model."
    )


def build_model(log_density: Any, theta: Any) -> Model:
    """The model of a held log-density and theta, which must have something to differentiate."""
    model = Model(unwrap(log_density), unwrap(theta))
    if not model.size:
        raise TypeError("theta holds no numbers. The order is (log_density, theta, ...).")
    return model


def score(log_density: LogDensity, theta: Any, X: Any) -> Any:
    """The gradient of `log_density(theta, x)` in theta at each point: theta-shaped, a row each."""
    return _score(hold_log_density(log_density), parameters(theta), as_batch(X))


@operation
def _score(log_density: Any, theta: Any, X: Any) -> Any:
    require_domains(theta)
    model = build_model(log_density, theta)
    X = model.points(X)
    log_probs, tree = map_tiles(model.score_tree, X, rows_per_tile(model.size))
    finite = [jnp.isfinite(x).all(axis=range(1, x.ndim)) for x in jax.tree.leaves(tree)]
    factor = require_support(X, log_probs, jnp.stack(finite).all(axis=0))
    return jax.tree.map(lambda x: x * factor.reshape(-1, *[1] * (x.ndim - 1)), tree)
