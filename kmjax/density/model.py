"""A user's log-density at one theta, and its scores."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._runtime.checks import checked, require_rows
from kmjax._runtime.holding import Held, PyTree, decode, pin_function, release
from kmjax._runtime.nodes import Node
from kmjax._runtime.operations import operation_in
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Keeps16Bits, as_leaf, epsilon, floats, is_16_bit
from kmjax._runtime.slots import is_code
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import any_mapped, detached, nan_unless
from kmjax._tracing.calling import apply, points_for, scalar
from kmjax._tracing.labels import require_in_range
from kmjax._tracing.programs import rows_per_pass
from kmjax.data.batches import Batch, Padded, as_batch, is_padded
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, holds_nan
from kmjax.params.domains import parameters, require_domains, unwrap
from kmjax.params.tangents import Freedom, freedoms, on_constraints

# Up to this many parameters, plain scores in float64 are quickest to compile and quick to run.
SMALL = 1024
# A network's score errs by about this many roundings, and by this share in a 16-bit type.
_SCORE_ROUNDINGS, _SCORE_ERROR_IN_16_BITS = 4, 2.0**-8


T = TypeVar("T")
LogDensity = Callable[[Any, Any], Array]
_CONTRACT = "The contract is log_density(theta, x) for one observation x"


def pin_log_density(log_density: LogDensity) -> Held:
    """`log_density`, pinned, and refused if its argument names show that they are swapped."""
    held = pin_function(log_density, "log_density")
    names = list(inspect.signature(log_density).parameters)[:2]
    if len(names) == 2 and names[1].lower() in ("theta", "params", "parameters"):
        raise TypeError(f"{_CONTRACT}, but it takes ({', '.join(names)}). Swap its arguments.")
    return held


def hold_theta(theta: Any) -> Held:
    """`theta`, held. If it has a 16-bit matrix it is a network, whose weights keep their types."""
    if not any(is_16_bit(x) and x.ndim > 1 for x in jax.tree.leaves(theta)):
        return parameters(theta)
    return parameters(theta, lambda x: jnp.asarray(x) if is_16_bit(x) else as_leaf(x))


class Model(Node, Keeps16Bits):
    """A held log-density and a held theta without their marks, and the `freedoms` of those."""

    log_density: Held
    theta: Held
    freedoms: tuple[Freedom, ...] = eqx.field(static=True, default=())

    @property
    def parameters(self) -> PyTree:
        """theta, with None in place of all that is not a float array."""
        return eqx.filter(release(self.theta), eqx.is_inexact_array, is_leaf=is_code)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.parameters))

    @property
    def is_16_bit(self) -> bool:
        return any(map(is_16_bit, jax.tree.leaves(decode(self))))

    @property
    def score_error(self) -> float:
        """The relative round-off in a score."""
        return _SCORE_ERROR_IN_16_BITS if self.is_16_bit else _SCORE_ROUNDINGS * epsilon()

    def flat(self) -> tuple[Array, Callable[[Array], PyTree]]:
        """The parameters as one vector in the working precision, and the way back."""
        vector, unravel = ravel_pytree(jax.tree.map(floats, self.parameters))
        in_own_types = lambda tree: jax.tree.map(
            lambda x, y: x.astype(y.dtype), tree, self.parameters
        )
        return vector, lambda vector: in_own_types(unravel(vector))

    def at(self, parameters: PyTree) -> "Model":
        """The model with these `parameters` put into theta."""
        floats, rest = eqx.partition(self.theta, eqx.is_inexact_array, is_leaf=is_code)
        moved = jax.tree.unflatten(jax.tree.structure(floats), jax.tree.leaves(parameters))
        return Model(self.log_density, eqx.combine(moved, rest, is_leaf=is_code), self.freedoms)

    def log_prob(self, x: Points, parameters: PyTree = None) -> Array:
        """The log-density of one point, at theta or with other `parameters` put into it."""
        parameters = self.parameters if parameters is None else parameters
        parameters = on_constraints(self.freedoms, parameters, self.parameters)
        return _log_prob(self.log_density, self.theta, parameters, x)

    def log_probs(self, X: Points, parameters: PyTree = None) -> Array:
        """The log-density of each point of a plain batch."""
        return jax.vmap(lambda x: self.log_prob(x, parameters))(X)

    def score_tree(self, X: Points, gain: Array | float = 1.0) -> tuple[Array, PyTree]:
        """The log-densities and the theta-shaped scores of a plain batch.

        The backward pass is seeded with `gain`, which changes only how the scores are rounded.
        """

        def one(x: Points) -> tuple[Array, PyTree]:
            value, pull = jax.vjp(lambda p: self.log_prob(x, p), self.parameters)
            (gradient,) = pull(jnp.asarray(gain, value.dtype))
            return value, jax.tree.map(lambda leaf: floats(leaf) / gain, gradient)

        return jax.vmap(one)(X)

    def scores(self, X: Points, gain: Array | float = 1.0) -> tuple[Array, Array]:
        """The log-densities and the (n, P) scores of a plain batch, in `ravel_pytree` order."""
        values, tree = self.score_tree(X, gain)
        columns = [x.reshape(len(x), math.prod(x.shape[1:])) for x in jax.tree.leaves(tree)]
        return values, jnp.concatenate(columns, axis=1)

    def rows_per_pass(self, X: Points, entries: int) -> int:
        """How many points like those of `X` to score at a time, if each keeps so many `entries`."""
        point = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), X)
        return rows_per_pass(jax.make_jaxpr(self.log_prob)(point), entries)

    def points(self, X: Batch) -> Points:
        """The batch as the log-density will see it, checked."""
        X = self._with_safe_padding(points_for(detached(self).log_prob, X))
        require_in_range(detached(self).log_prob, X, "the model's support")
        return X

    def _takes_as_indices(self, X: Points) -> bool:
        """Whether all padded values are whole numbers that the log-density refuses as floats."""
        sequences = filter(is_padded, jax.tree.leaves(X, is_leaf=is_padded))
        if any(map(eqx.is_inexact_array, jax.tree.leaves([x.values for x in sequences]))):
            return False
        real = lambda x: Padded(jax.tree.map(floats, x.values), x.mask) if is_padded(x) else x
        point = jax.tree.map(real, take(X, 0), is_leaf=is_padded)
        return not _runs(lambda: jax.eval_shape(self.log_prob, point))

    def _with_safe_padding(self, X: Points) -> Points:
        """A plain batch, with padding that cannot spoil a score.

        A masked-out item still sends NaN into the gradient if it is NaN or lies outside the
        support. NaN becomes 0 and, if the model cannot take 0, padding repeats a real item.
        """
        sequences = [x for x in jax.tree.leaves(X, is_leaf=is_padded) if is_padded(x)]
        if not sequences or not count(X):
            return X

        def refill(repeat: Array | bool) -> Any:
            fill = lambda x: _refill(x, repeat) if is_padded(x) else x
            return jax.tree.map(fill, X, is_leaf=is_padded)

        # The trial would cost a pass through a large network, and 0 is an index like any other.
        if self.size > SMALL and self._takes_as_indices(X):
            return refill(False)
        real = sum(x.mask.reshape(count(X), -1).sum(axis=1) for x in sequences)
        shortest = jnp.argmin(jnp.where(real > 0, real, jnp.max(real) + 1))
        trial = detached(self.scores(take(refill(False), shortest[None])))
        return refill(any_mapped(~(jnp.isfinite(trial[0]).all() & jnp.isfinite(trial[1]).all())))


def _log_prob(log_density: Held, theta: Held, parameters: PyTree, x: Points) -> Array:
    theta = eqx.combine(parameters, release(theta), is_leaf=is_code)
    try:
        value = apply(log_density, x, given=(theta,))
    except (TypeError, IndexError, KeyError, ValueError) as error:
        runs = lambda *given: _runs(lambda: apply(log_density, given=without_origins(given)))
        if runs(x, theta) and not runs(theta, x):
            raise TypeError(f"{_CONTRACT}, but it runs only with them swapped.") from error
        raise
    if getattr(without_origins(x), "shape", None) == getattr(value, "shape", None) == (1,):
        value = value[0]  # scikit-learn passes scalar points as a batch of one column.
    return scalar(value, "log_density", f"{_CONTRACT}: sum over its coordinates.")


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


def require_support(X: Points, log_probs: Array, finite: Array) -> Array:
    """Fail at a point whose log-density or score is not `finite`, unless the point holds NaN.

    Gives a factor for each row: 1, or NaN for a bad one.
    """
    good = jnp.isfinite(log_probs) & finite
    require_rows(good | holds_nan(X), _unsupported, log_probs)
    return nan_unless(good)


def _unsupported(row: int, log_prob: float) -> str:
    if jnp.isfinite(log_prob):
        return (
            f"The score is not finite at row {row}, though the log-density is {log_prob:.6g}. The "
            "point may lie on the edge of the support, or a jnp.where may hide a NaN or an "
            "infinity, which still reaches the gradient."
        )
    integral = " If it is a km.marginal, call it on that point to see if its integral fails."
    return (
        f"The log-density is {log_prob} at row {row}: that point lies outside the model's "
        "support, or theta is not valid. Drop the point or mend the model."
    ) + (integral if math.isnan(log_prob) else "")


def build_model(log_density: Held, theta: Held) -> Model:
    """The model of a held log-density and theta, which must have something to differentiate."""
    require_domains(theta)
    model = Model(unwrap(log_density), unwrap(theta), freedoms(theta))
    if not model.size:
        raise TypeError("theta holds no numbers. The order is (log_density, theta, ...).")
    return model


@checked
def score(log_density: LogDensity, theta: Any, X: Any) -> PyTree:
    """The gradient of `log_density(theta, x)` in theta at each point: theta-shaped, a row each."""
    model = build_model(pin_log_density(log_density), hold_theta(theta))
    return operation_in(model.size <= SMALL, _scores)(model, as_batch(X))


def _scores(model: Model, X: Batch) -> PyTree:
    X = model.points(X)
    log_probs, tree = map_tiles(model.score_tree, X, rows_per_tile(model.size))
    finite = [jnp.isfinite(x).all(axis=range(1, x.ndim)) for x in jax.tree.leaves(tree)]
    factor = require_support(X, log_probs, jnp.stack(finite).all(axis=0))
    return jax.tree.map(lambda x: x * factor.reshape(-1, *[1] * (x.ndim - 1)), tree)
