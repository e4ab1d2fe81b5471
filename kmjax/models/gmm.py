"""Gaussian mixtures with diagonal covariances, and their Fisher vectors.

theta is a dict of unconstrained arrays. With K components and D coordinates:

    "logits"      (K,)     logits of the weights
    "means"       (K, D)
    "log_scales"  (K, D)   logs of standard deviations

`fit` and `from_sklearn` give NumPy float64 arrays, whose digits `fisher_vectors` keeps for data far
from the origin.
"""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require, require_rows
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import USE_X64, epsilon, float_type, floats, is_single
from kmjax._runtime.tiling import map_tiles, take
from kmjax._runtime.transforms import any_mapped, is_traced, safe_rsqrt, safe_sqrt, usual_promotion
from kmjax.data.batches import Padded
from kmjax.data.reading import to_array, to_arrays
from kmjax.models.clustering import cluster
from kmjax.params.domains import unwrap

__all__ = ["fisher_vectors", "fit", "from_sklearn", "information", "log_density", "sample"]

T = TypeVar("T")
Theta = dict[str, Any]
_Total = Callable[[Theta, Array, Array], Array]
_NAMES = ("logits", "means", "log_scales")
_LONGEST = 1024  # a longer bag is cut into pieces, whose scores add up
# Rounding, in standard deviations: above the first, work moves to float64 where it can, and above
# the second it is refused.
_NOTICEABLE, _HARMFUL = 1e-4, 1e-2


def _checked(theta: Any) -> Theta:
    if not isinstance(theta, dict):
        raise TypeError(
            f"theta must be a dict of {_NAMES}, got {type(theta).__name__}. gmm.fit and "
            "gmm.from_sklearn make one."
        )
    theta = {name: floats(value) for name, value in unwrap(theta).items()}
    shapes = {name: value.shape for name, value in theta.items()}
    both = shapes.get("means", ())
    if len(both) != 2 or shapes != dict(zip(_NAMES, (both[:1], both, both), strict=True)):
        raise ValueError(
            f"A mixture's theta needs 'logits' (K,), 'means' and 'log_scales' (K, D), not {shapes}."
        )
    return theta


def _descriptors(bag: Any, dim: int) -> Any:
    if (bag.shape[1:] or (1,)) != (dim,) and bag.shape != (0,):
        raise ValueError(
            f"A bag has shape (number of descriptors, {dim}) for this mixture, got {bag.shape}. "
            "fisher_vectors takes a list of bags, even if there is one."
        )
    return bag.reshape(len(bag), dim)


@usual_promotion()
def log_density(theta: Theta, x: Any) -> Array:
    """The log-density of one descriptor of shape (D,), or its sum over a bag.

    A bag has shape (T, D), or is one point of `km.pad(bags)`.
    """
    theta = _checked(theta)
    dim = theta["means"].shape[1]
    if isinstance(x, Padded):
        return _total(
            theta, _descriptors(floats(to_array(x.values)), dim), jnp.asarray(x.mask, bool)
        )
    if (x := floats(to_array(x))).ndim > 1:
        return _total(theta, _descriptors(x, dim), jnp.ones(len(x), bool))
    if x.size != dim:
        raise ValueError(f"The mixture has {dim} coordinate(s), but the point has {x.size}.")
    return jax.nn.logsumexp(_joint(theta, x.reshape(1, dim)))


def _log_peaks(theta: Theta) -> Array:
    widths = theta["log_scales"] + math.log(2 * math.pi) / 2
    return jax.nn.log_softmax(theta["logits"]) - widths.sum(axis=1)


def _joint(theta: Theta, X: Array) -> Array:
    """The (K, T) log-probabilities of each component with each descriptor."""
    z = (X - theta["means"][:, None]) * jnp.exp(-theta["log_scales"])[:, None]
    return _log_peaks(theta)[:, None] - jnp.sum(z * z, axis=2) / 2


def _centre(theta: Theta) -> Array:
    precisions = jnp.exp(-2 * theta["log_scales"])
    return jax.lax.stop_gradient((precisions * theta["means"]).sum(0) / precisions.sum(0))


def _total_by_differences(theta: Theta, X: Array, mask: Array) -> Array:
    joint = _joint(theta, jnp.where(mask[:, None], X, _centre(theta)))
    return jnp.sum(jnp.where(mask, jax.nn.logsumexp(joint, axis=0), 0))


def _total_by_matmul(theta: Theta, X: Array, mask: Array) -> Array:
    precisions, centre = jnp.exp(-2 * theta["log_scales"]), _centre(theta)
    X, means = jnp.where(mask[:, None], X - centre, 0), theta["means"] - centre
    weights = jnp.hstack([means * precisions, -precisions / 2])
    joint = jnp.matmul(jnp.hstack([X, X * X]), weights.T, precision="highest")
    joint += _log_peaks(theta) - jnp.sum(means**2 * precisions, axis=1) / 2
    return jnp.sum(jnp.where(mask, jax.nn.logsumexp(joint, axis=1), 0))


def _with_total(theta: Theta, work: Callable[[_Total], T]) -> T:
    """`work(total)`, where `total(theta, X, mask)` is the log-density of a bag.

    That takes a matmul, unless the components lie so far apart that it cancels.
    """
    squares = (theta["means"] - _centre(theta)) ** 2 * jnp.exp(-2 * theta["log_scales"])
    roundoff = epsilon() * jnp.maximum(squares.max(), squares.sum(axis=1).max() / 10)
    return jax.lax.cond(
        any_mapped(roundoff > (1e-4 if is_single() else 1e-11)),
        lambda: work(jax.checkpoint(_total_by_differences)),
        lambda: work(_total_by_matmul),
    )


def _total(theta: Theta, X: Array, mask: Array) -> Array:
    return _with_total(theta, lambda total: total(theta, X, mask))


@usual_promotion()
def sample(key: Array, theta: Theta) -> Array:
    """One descriptor from the mixture. This is a sampler for `km.Sampled`."""
    theta, (first, second) = _checked(theta), jax.random.split(key)
    k = jax.random.categorical(first, theta["logits"])
    noise = jax.random.normal(second, theta["means"].shape[1:])
    return theta["means"][k] + jnp.exp(theta["log_scales"][k]) * noise


@usual_promotion()
def information(theta: Theta) -> Theta:
    """The closed-form diagonal information of one descriptor, as Fisher vectors use it.

    It neglects the overlap of the components. Use it as `km.Known(gmm.information)`.
    """
    theta = _checked(theta)
    weights = jax.nn.softmax(theta["logits"])
    return {
        "logits": weights,
        "means": weights[:, None] * jnp.exp(-2 * theta["log_scales"]),
        "log_scales": jnp.broadcast_to(2 * weights[:, None], theta["means"].shape),
    }


class _Pieces(NamedTuple):
    """Bags cut into padded pieces of one length, each piece's bag, and each bag's size.

    Every bag has at least one piece.
    """

    pieces: Padded
    owners: Any
    sizes: Any


def _aligned_zeros(size: int) -> np.ndarray:
    """Zeros that start at a multiple of 64 bytes, which JAX on a CPU takes without a copy."""
    buffer = np.zeros(size + 16, float_type())
    return buffer[-buffer.ctypes.data % 64 // buffer.itemsize :][:size]


def _cut(bags: Any, origin: Any) -> _Pieces:
    """The bags less `origin`. On the host that comes before rounding, and padding stays small."""
    dim = len(origin)
    if is_traced(bags):
        if isinstance(bags, Padded):
            values, mask = bags
        else:
            sizes = np.array([len(bag) for bag in bags])
            mask = np.arange(sizes.max()) < sizes[:, None]
            items = jnp.concatenate(to_arrays(bags))
            values = jnp.zeros(mask.shape + items.shape[1:]).at[mask].set(items)
        values, mask = jax.vmap(lambda bag: _descriptors(bag, dim))(values), mask.astype(bool)
        return _Pieces(Padded(values - origin, mask), jnp.arange(len(mask)), mask.sum(axis=1))
    if isinstance(bags, Padded):
        bags = map(operator.getitem, np.asarray(to_array(bags.values)), np.asarray(bags.mask, bool))
    bags = [_descriptors(np.atleast_1d(np.asarray(bag)), dim) for bag in to_arrays(bags)]
    sizes = np.array([len(bag) for bag in bags], int)
    # A power of two, so that bags of many sizes share one compilation.
    length = min(2 ** math.ceil(math.log2(max(sizes.sum() / max(len(bags), 1), 1))), _LONGEST)
    owners = np.repeat(np.arange(len(bags)), np.maximum(-(-sizes // length), 1))
    values = _aligned_zeros(len(owners) * length * dim).reshape(-1, dim)
    mask = np.zeros(len(values), bool)
    for bag, start in zip(bags, length * np.searchsorted(owners, range(len(bags))), strict=True):
        np.subtract(bag, origin, out=values[start : start + len(bag)], casting="unsafe")
        mask[start : start + len(bag)] = True
    return _Pieces(Padded(values.reshape(-1, length, dim), mask.reshape(-1, length)), owners, sizes)


def _flat(tree: Theta) -> Array:
    return jnp.concatenate([tree[name].ravel() for name in _NAMES])


def _mean_scores(theta: Theta, bags: _Pieces, factor: Array) -> tuple[Array, Array]:
    """For each bag, the log-density and the flat score times `factor`, per descriptor."""

    sizes = jnp.maximum(bags.sizes[bags.owners], 1)
    limit = max(2 * policy().tile_rows // max(bags.pieces.mask.shape[1], 1), 1)

    def over_pieces(total: _Total) -> tuple[Array, Array]:
        def one(piece: Padded, size: Array) -> tuple[Array, Array]:
            value, score = jax.value_and_grad(total)(theta, *piece)
            return value / size, _flat(score) * (factor / size)

        # Tiles of indices spare the copy of all pieces that filling the last tile would make.
        tile = lambda indices: jax.vmap(one)(*take((bags.pieces, sizes), indices))
        return map_tiles(tile, jnp.arange(len(sizes)), limit)

    means = _with_total(theta, over_pieces)
    if len(sizes) == len(bags.sizes):
        return means
    return jax.tree.map(lambda x: jax.ops.segment_sum(x, bags.owners, len(bags.sizes)), means)


@usual_promotion()
def fisher_vectors(theta: Theta, bags: Any, improved: bool = False) -> Array:
    """Each bag's mean score over the root of `information`: an array of shape (n, K + 2 K D).

    The columns are the weights, then the means, then the standard deviations, as in scikit-image.
    That library negates the last block; here it has the sign of the true score.

    Args:
        theta: the mixture.
        bags: a list of (T, D) arrays of any lengths T, one (n, T, D) array, or `km.pad(bags)`.
            An empty bag gives zeros.
        improved: take signed square roots, then scale each row to unit length.
    """
    checked, dtype = _checked(theta), float_type()
    if hasattr(bags, "shape") and not isinstance(bags, Padded):
        bags = to_array(bags)
    if is_traced(theta):
        origin = np.zeros(checked["means"].shape[1], dtype)
        return _fisher_vectors(checked, _cut(bags, origin), bool(improved))
    theta = {name: np.asarray(value, float) for name, value in unwrap(theta).items()}
    origin = theta["means"].mean(axis=0).astype(dtype)
    theta["means"] = theta["means"] - origin
    with _precision_for(theta, can_widen=not is_traced(bags)):
        vectors = _fisher_vectors(_checked(theta), _cut(bags, origin), bool(improved))
        return vectors.astype(dtype)


def _precision_for(theta: Theta, can_widen: bool = True) -> AbstractContextManager[None]:
    """Float64, if the components of a centred mixture lie too far apart for float32."""
    reach = np.max(np.abs(theta["means"]) * np.exp(-theta["log_scales"]), initial=0)
    return jax.enable_x64(not is_single() or bool(can_widen and epsilon() * reach > _NOTICEABLE))


@operation
def _fisher_vectors(theta: Theta, bags: _Pieces, improved: bool) -> Array:
    reach = jnp.max(jnp.abs(theta["means"]) * jnp.exp(-theta["log_scales"]), initial=0)
    require(
        ~(epsilon() * reach > _HARMFUL),
        "A component lies {:.2g} standard deviations out, where rounding blurs it. Call "
        "fisher_vectors outside jit and grad" + (f", or: {USE_X64}." if is_single() else "."),
        reach,
    )
    log_probs, V = _mean_scores(theta, bags, safe_rsqrt(_flat(information(theta))))
    require_rows(
        jnp.isfinite(log_probs),
        "The log-density of bag {} is {}: a descriptor or theta holds NaN or an infinity.",
        log_probs,
    )
    if improved:
        V = jnp.sign(V) * safe_sqrt(jnp.abs(V)) * safe_rsqrt(jnp.abs(V).sum(axis=1, keepdims=True))
    return V


@usual_promotion()
def fit(
    key: Array, X: Any, num_components: int, *, steps: int = 100, tolerance: float = 1e-4
) -> Theta:
    """The mixture that EM fits to the descriptors `X`, one per row, from a k-means start.

    It ends after `steps`, or once the mean log-density gains less than `tolerance`. No standard
    deviation falls below a thousandth of its start, or of the typical start if that is smaller.
    """
    try:
        X = np.asarray(to_array(X), float)
    except ValueError as error:
        raise ValueError(
            f"fit takes one descriptor per row. Join bags by np.concatenate. {error}"
        ) from error
    X = X.reshape(-1, X.shape[-1] if X.ndim > 1 else 1)
    labels, means, scales = cluster(key, X, num_components)
    origin = means.mean(axis=0)
    logits = np.log(np.bincount(labels, minlength=num_components) + 1.0)
    theta = {"logits": logits, "means": means - origin, "log_scales": np.log(scales)}
    floor, previous = 1e-3 * np.minimum(scales, np.median(scales, axis=0)), -math.inf
    with _precision_for(theta):
        theta, bags = _checked(theta), jax.device_put(_cut([X], origin))
        for _ in range(steps):
            value, theta = _em_step(theta, bags, floor)
            if float(value) - previous < tolerance:
                break
            previous = float(value)
    theta = {name: np.asarray(value, float) for name, value in theta.items()}
    return {**theta, "means": theta["means"] + origin}


@operation
def _em_step(theta: Theta, bags: _Pieces, floor: Array) -> tuple[Array, Theta]:
    """The mean log-density, and the next theta. The score holds all the moments that EM needs."""
    (value,), (score,) = _mean_scores(theta, bags, jnp.ones_like(_flat(theta)))
    of_logits, of_rest = jnp.split(score, [len(theta["logits"])])
    of_means, of_scales = of_rest.reshape(2, *theta["means"].shape)
    old, scales = jax.nn.softmax(theta["logits"]), jnp.exp(theta["log_scales"])
    weights = jnp.maximum(old + of_logits, jnp.maximum(1e-3 * old, 1e-20))
    shifts = of_means * scales / weights[:, None]
    growth = safe_sqrt(1 + of_scales / weights[:, None] - shifts**2)
    return value, {
        "logits": jnp.log(weights),
        "means": theta["means"] + shifts * scales,
        "log_scales": jnp.log(jnp.maximum(scales * growth, floor)),
    }


def from_sklearn(mixture: Any) -> Theta:
    """The theta of a fitted scikit-learn `GaussianMixture`, diagonal or spherical."""
    if not hasattr(mixture, "covariances_"):
        raise ValueError(f"Expected a fitted GaussianMixture, got {mixture!r:.60}. Call its fit.")
    if mixture.covariance_type not in ("diag", "spherical"):
        raise ValueError(
            f"The mixture has covariance_type={mixture.covariance_type!r}, and this model's "
            'covariances are diagonal. Fit it with covariance_type="diag".'
        )
    means = np.array(mixture.means_, float)
    variances = np.asarray(mixture.covariances_, float).reshape(len(means), -1)
    return {
        "logits": np.log(np.asarray(mixture.weights_, float)),
        "means": means,
        "log_scales": np.log(variances) / 2 + np.zeros_like(means),
    }
