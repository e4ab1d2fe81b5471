"""Hidden Markov models with Gaussian or categorical emissions.

theta is a dict of unconstrained arrays. With K states, D coordinates and V symbols:

    "initial"      (K,)     logits of the first state; -inf forbids one
    "transitions"  (K, K)   logits of the next state, a row for each present state; a row of
                            -inf is a dead end, where a sequence can only stop
    "emissions"    (K, V)   logits of the symbols 0 to V - 1; or else, for Gaussian emissions,
    "means"        (K, D)
    "log_scales"   (K, D)   logs of standard deviations; an axis of length 1 is shared
    "shears"       (K, D (D - 1) / 2), optional: the strict lower triangle of a unit triangular
                            L, such that `L (x - mean)` has independent coordinates
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import checked, require
from kmjax._runtime.precision import epsilon, floats
from kmjax._runtime.transforms import concrete, usual_promotion
from kmjax.data.batches import Padded, pad
from kmjax.data.reading import to_array
from kmjax.models.clustering import cluster, generator
from kmjax.params.domains import unwrap

__all__ = ["from_hmmlearn", "initialize", "log_density", "sample", "sampler"]

Theta = dict[str, Array]
# Stands for log(0): a sum over nothing but -inf would put NaN in the score.
_NEVER = -1e30


@usual_promotion()
def log_density(theta: Theta, sequence: Any) -> Array:
    """The log-probability of one sequence, by the forward algorithm.

    `sequence` is one point of `km.pad(sequences)`, or an array with its items along axis 0.
    Masked items are skipped, whatever they hold.
    """
    theta = _checked(theta)
    values, mask = sequence if isinstance(sequence, Padded) else (sequence, None)
    values = jnp.atleast_1d(floats(to_array(values)))
    mask = jnp.ones(len(values), bool) if mask is None else jnp.asarray(mask, bool)
    width = 1 if "emissions" in theta else theta["means"].shape[1]
    if mask.shape != values.shape[:1] or (values.shape[1:] or (1,)) != (width,):
        raise ValueError(
            f"The model takes one sequence of shape (length, {width}), got shape {values.shape}. "
            "For many sequences, use km.pad(sequences) and jax.vmap."
        )
    items = jnp.where(mask[:, None], values.reshape(len(values), width), 0)
    emitted = _symbols(theta, items[:, 0]) if "emissions" in theta else _gaussians(theta, items)
    return _forward(theta["initial"], theta["transitions"], emitted, mask)


def _checked(theta: Any) -> Theta:
    theta = {name: floats(value) for name, value in unwrap(theta).items()}
    rows = ("emissions",) if "emissions" in theta else ("means", "log_scales")
    shapes = {name: value.shape for name, value in theta.items()}
    states = shapes.get("initial", ())
    if (
        shapes.get("transitions") != states * 2
        or any(len(shapes.get(name, ())) != 2 for name in rows)
        or shapes[rows[0]][:1] != states
    ):
        raise ValueError(
            "An HMM's theta needs 'initial' (K,), 'transitions' (K, K), and 'emissions' (K, V) or "
            f"'means' and 'log_scales' (K, D), but has {shapes}. hmm.initialize makes one."
        )
    return theta


def _is_dead(logits: Array) -> Array:
    """For each row of logits, whether it allows nothing."""
    return jnp.all(logits == -jnp.inf, axis=-1)


def _log_softmax(logits: Array) -> Array:
    dead = _is_dead(logits)[..., None]
    logs = jax.nn.log_softmax(jnp.where(dead, 0, logits))
    return jnp.where(dead, _NEVER, jnp.maximum(logs, _NEVER))


def _log_sum(terms: Array) -> Array:
    top = jax.lax.stop_gradient(terms.max(axis=0))
    return top + jnp.log(jnp.exp(terms - top).sum(axis=0))


@jax.jit
def _forward(initial: Array, transitions: Array, emitted: Array, mask: Array) -> Array:
    """Works in logs, shifted at each step so that a long sequence loses no digits."""
    logs = _log_softmax(jnp.vstack([initial, transitions]))
    initial, transitions = logs[0], logs[1:]

    def step(state: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
        emission, real, first = item
        joint = jnp.where(first, initial, _log_sum(state[:, None] + transitions)) + emission
        shift = jax.lax.stop_gradient(joint.max())
        return jnp.where(real, jnp.maximum(joint - shift, _NEVER), state), jnp.where(real, shift, 0)

    start = jnp.full_like(initial, -math.log(len(initial)))
    state, shifts = jax.lax.scan(step, start, (emitted, mask, jnp.cumsum(mask) == 1))
    total = shifts.sum() + _log_sum(state)
    return jnp.where(total < _NEVER / 2, -jnp.inf, total)


def _is_symbol(values: Any, number: int) -> Any:
    return (values >= 0) & (values < number) & (values % 1 == 0)


def _require_symbols(values: np.ndarray | None, number: int) -> None:
    if values is not None and not (valid := _is_symbol(values, number)).all():
        raise ValueError(
            f"The symbol {values[~valid][0]:g} is out of range: the model has the symbols 0 to "
            f"{number - 1}. Encode the alphabet as those integers."
        )


def _symbols(theta: Theta, values: Array) -> Array:
    table = _log_softmax(theta["emissions"]).T
    _require_symbols(concrete(values), len(table))
    valid = _is_symbol(values, len(table))
    return table[values.astype(int)] * jnp.where(valid, 1, jnp.nan)[:, None]


def _unit_triangles(theta: Theta) -> Array:
    states, dim = theta["means"].shape
    identity = jnp.broadcast_to(jnp.eye(dim), (states, dim, dim))
    return identity.at[:, *np.tril_indices(dim, -1)].set(theta["shears"])


def _gaussians(theta: Theta, items: Array) -> Array:
    offsets, log_scales = items[:, None] - theta["means"], theta["log_scales"]
    if "shears" in theta:
        offsets = jnp.einsum("kij,tkj->tki", _unit_triangles(theta), offsets, precision="highest")
    squares = jnp.square(offsets * jnp.exp(-log_scales)) + math.log(2 * math.pi)
    return -jnp.sum(squares / 2 + log_scales, axis=2)


def _choose(logits: Array, uniform: Array) -> Array:
    """A draw from each row of logits, by inverting the distribution function."""
    totals = jnp.cumsum(jax.nn.softmax(logits), axis=-1)
    return jnp.sum(totals[..., :-1] <= uniform[..., None] * totals[..., -1:], axis=-1)


@checked
def sample(key: Array, theta: Theta, length: int) -> Array:
    """One sequence from the model: `length` symbols, or an array of shape (length, D)."""
    values, _, stuck = _sample(key, _checked(theta), length)
    require(
        ~stuck,
        "The sequence reached a dead end: a state with no transition or no symbol. Give that "
        "state's row of theta a finite logit.",
    )
    return values


@functools.partial(jax.jit, static_argnums=2)
def _sample(key: Array, theta: Theta, length: int) -> tuple[Array, Array, Array]:
    """A sequence, a spare uniform number, and for each item whether it lies beyond a dead end.

    Such items are NaN, or the symbol -1. The key is used once, as each use compiles slowly.
    """
    width = 1 if "emissions" in theta else theta["means"].shape[1]
    uniform = jax.random.uniform(key, (length + 1, width + 1))
    # The state before the first is an extra one, whose transitions are the initial logits.
    logits = jnp.vstack([theta["transitions"], theta["initial"]])
    successors = _choose(logits, uniform[1:, :1])
    start = jnp.asarray(len(logits) - 1, successors.dtype)
    _, states = jax.lax.scan(lambda state, row: (row[state], row[state]), start, successors)
    dead = _is_dead(logits)[jnp.append(start, states)[:-1]]
    values = _emit(theta, states, uniform[1:, 1:])
    if "emissions" in theta:
        stuck = jnp.cumsum(dead | _is_dead(theta["emissions"])[states]) > 0
        return jnp.where(stuck, -1, values), uniform[0, 0], stuck
    stuck = jnp.cumsum(dead) > 0
    return jnp.where(stuck[:, None], jnp.nan, values), uniform[0, 0], stuck


def _emit(theta: Theta, states: Array, uniform: Array) -> Array:
    if "emissions" in theta:
        return _choose(theta["emissions"][states], uniform[:, 0])
    means = theta["means"]
    scales = jnp.broadcast_to(jnp.exp(theta["log_scales"]), means.shape)[states]
    noise = scales * math.sqrt(2) * jax.lax.erf_inv(2 * uniform - (1 - epsilon()))
    if "shears" in theta:
        roots = jnp.linalg.inv(_unit_triangles(theta))[states]
        noise = jnp.einsum("tij,tj->ti", roots, noise, precision="highest")
    return means[states] + noise


def _padded(sequences: Any) -> Padded:
    values, mask = sequences if isinstance(sequences, Padded) else pad(sequences)
    return Padded(np.asarray(to_array(values)), np.asarray(mask, bool))


def sampler(sequences: Any) -> Callable[[Array, Theta], Padded]:
    """The `sampler(key, theta)` for `km.Sampled`, whose draws have the lengths of `sequences`.

    `sequences` is a list of sequences or `km.pad` of one.
    """
    lengths = _padded(sequences).mask.sum(axis=1)
    return functools.partial(_draw, lengths.astype(np.int32), int(lengths.max()))


@usual_promotion()
def _draw(lengths: Array, longest: int, key: Array, theta: Theta) -> Padded:
    values, uniform, _ = _sample(key, _checked(theta), longest)
    length = jnp.asarray(lengths)[(uniform * len(lengths)).astype(int)]
    return Padded(values, jnp.arange(longest) < length)


def initialize(
    key: Array, sequences: Any, num_states: int, *, num_symbols: int | None = None
) -> Theta:
    """A theta from which to fit the model to `sequences`, a list or `km.pad` of one.

    Gaussian states start as k-means clusters of the items, with the transitions counted between
    them. With `num_symbols` the emissions are categorical, and start as random tilts of the
    symbols' frequencies.
    """
    values, mask = _padded(sequences)
    items = values[mask].reshape(mask.sum(), math.prod(values.shape[2:])).astype(float)
    if num_symbols is not None:
        _require_symbols(items, num_symbols)
        seen = np.bincount(items.ravel().astype(int), minlength=num_symbols) + 1
        tilts = generator(key).normal(size=(num_states, num_symbols)) / 2
        theta = {
            "initial": np.zeros(num_states),
            "transitions": np.eye(num_states),
            "emissions": np.log(seen / seen.sum()) + tilts,
        }
        return _checked(theta)
    labels, means, scales = cluster(key, items, num_states)
    previous = np.where((np.cumsum(mask, axis=1) == 1)[mask], num_states, np.roll(labels, 1))
    counts = np.ones((num_states + 1, num_states))
    np.add.at(counts, (previous, labels), 1)
    logits = np.log(counts / counts.sum(axis=1, keepdims=True))
    chain = {"initial": logits[-1], "transitions": logits[:-1]}
    return _checked({**chain, "means": means, "log_scales": np.log(scales)})


def from_hmmlearn(model: Any) -> Theta:
    """The theta of a fitted hmmlearn `GaussianHMM`, of any covariance type, or `CategoricalHMM`."""
    kinds = {cls.__name__ for cls in type(model).__mro__} & {"GaussianHMM", "CategoricalHMM"}
    if not kinds:
        raise TypeError(f"Expected a GaussianHMM or a CategoricalHMM, got {type(model).__name__}.")
    if not hasattr(model, "transmat_"):
        raise ValueError(f"This {type(model).__name__} is not fitted. Call its fit method first.")
    with np.errstate(divide="ignore"):
        theta = {"initial": np.log(model.startprob_), "transitions": np.log(model.transmat_)}
        if "CategoricalHMM" in kinds:
            return _checked({**theta, "emissions": np.log(model.emissionprob_)})
    states, dim = np.shape(model.means_)
    model = copy.copy(model)
    model.n_features = dim  # hmmlearn sets it only once the model has seen data
    # For a spherical model that it has fitted, hmmlearn repeats each state's matrix D times.
    covariances = np.reshape(model.covars_, (states, -1, dim, dim))[:, 0]
    roots = np.linalg.cholesky(covariances[: 1 if model.covariance_type == "tied" else None])
    scales = np.diagonal(roots, axis1=1, axis2=2)
    if model.covariance_type in ("full", "tied"):
        theta["shears"] = np.linalg.inv(roots / scales[:, None])[:, *np.tril_indices(dim, -1)]
    scales = scales[:, :1] if model.covariance_type == "spherical" else scales
    return _checked({**theta, "means": model.means_, "log_scales": np.log(scales)})
