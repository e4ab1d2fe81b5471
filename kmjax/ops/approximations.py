"""Finite-feature approximations of kernels: random Fourier features, and Nystrom's."""

import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.algebra import Constant, Power, Product, Sum
from kmjax.core.batches import USE_X64, as_batch, match
from kmjax.core.holding import hold, hold_key, release
from kmjax.core.kernel import FeatureKernel, Kernel, as_kernel, ready
from kmjax.core.parameters import reference
from kmjax.core.points import vectors
from kmjax.core.printing import call
from kmjax.numerics.checks import operation, require, require_finite
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, take
from kmjax.numerics.transforms import epsilon, safe_sqrt
from kmjax.numerics.whitening import whiten_matrix
from kmjax.ops.solving import factor_greedily


def positive_integer(value: int, name: str) -> int:
    """`value`, checked to be an integer of at least 1."""
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}.")
    return int(value)


class RandomFeatures(FeatureKernel):
    kernel: Kernel
    num_features: int = eqx.field(static=True)
    dim: int | None = eqx.field(static=True)
    key: Any = reference()

    def __repr__(self) -> str:
        return call("random_features", self.kernel, self.key, self.num_features)

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Array:
        X = vectors(X)
        if self.dim not in (None, X.shape[1]):
            raise ValueError(f"The features are for dim={self.dim}, but points have {X.shape[1]}.")
        pairs, odd = divmod(self.num_features, 2)
        draw, shift = jax.random.split(release(self.key))
        weights, frequencies = _spectrum(self.kernel, draw, pairs + odd, X.shape[1])
        angles = X @ frequencies.T
        typical = jnp.max(
            jnp.nan_to_num(jnp.abs(X)) @ jnp.median(jnp.abs(frequencies), 0), initial=0
        )
        require(
            typical * epsilon() < 1e-2,
            "The points lie {:.2g} lengthscales from the origin, where rounding scrambles the "
            f"phases of random features. {USE_X64}, or subtract an offset from the data.",
            typical,
        )
        # An odd feature out has no partner, and a random phase in its place.
        last = math.sqrt(2) * jnp.cos(angles[:, pairs:] + 2 * math.pi * jax.random.uniform(shift))
        waves = jnp.hstack([jnp.cos(angles[:, :pairs]), last, jnp.sin(angles[:, :pairs])])
        amplitudes = safe_sqrt(weights / len(weights))
        return waves * jnp.concatenate([amplitudes, amplitudes[:pairs]])


def _spectrum(k: Kernel, key: Array, number: int, dim: int) -> tuple[Array, Array]:
    """Weights and frequencies, each pair with `k(s, t)` as the mean of `w cos(f @ (s - t))`."""
    if isinstance(k, Constant):
        return jnp.full(number, k.value), jnp.zeros((number, dim))
    if hasattr(k, "frequencies"):
        weights = getattr(k, "frequency_weights", lambda *_: jnp.ones(number))(key, number, dim)
        return weights, k.frequencies(key, number, dim)
    if isinstance(k, Power):
        k = Product(k.kernels * k.exponent)
    if not isinstance(k, Sum | Product):
        raise TypeError(
            "random_features takes stationary kernels and their sums, products and scalings, not "
            f"{type(k).__name__}. km.nystrom approximates any kernel."
        )
    own, *keys = jax.random.split(key, len(k.kernels) + 1)
    parts = [_spectrum(part, key, number, dim) for part, key in zip(k.kernels, keys, strict=True)]
    weights, frequencies = map(jnp.stack, zip(*parts, strict=True))
    if isinstance(k, Product):
        return weights.prod(axis=0), frequencies.sum(axis=0)
    # Each term gets a fixed share of the draws, so its scale enters smoothly, as a weight.
    if number < len(parts):
        raise ValueError(f"A sum of {len(parts)} kernels needs {2 * len(parts)} or more features.")
    term = jax.random.permutation(own, jnp.arange(number) % len(parts))
    share = jnp.bincount(term, length=len(parts))[term] / number
    return weights[term, jnp.arange(number)] / share, frequencies[term, jnp.arange(number)]


def random_features(k: Kernel, key: Array, num_features: int, dim: int | None = None) -> Kernel:
    """An unbiased estimate of a stationary kernel by `num_features` random Fourier features.

    `k` may be built from sums, products and scalings, and its hyperparameters stay trainable.
    `dim`, if given, is the number of coordinates that points must have.
    """
    number = positive_integer(num_features, "num_features")
    approximation = RandomFeatures(as_kernel(k), number, dim, hold_key(key))
    if dim is not None:
        jax.eval_shape(_probe, approximation, jnp.zeros((1, positive_integer(dim, "dim"))))
    return approximation


@operation
def _probe(k: Kernel, X: Array) -> Array:
    return ready(k).embed(X)


class Nystrom(Kernel):
    kernel: Kernel
    landmarks: Any = reference()

    def __repr__(self) -> str:
        return call("nystrom", self.kernel, rank=count(self.landmarks))

    @property
    def finite(self) -> bool:
        return True

    def prepare(self) -> Kernel:
        k, landmarks = self.kernel.prepare(), release(self.landmarks)
        Z = k.embed(landmarks)
        return _Projected(
            k, hold(Z), whiten_matrix(k.block(Z, Z))[0], hold(take(landmarks, slice(1)))
        )


class _Projected(FeatureKernel):
    kernel: Kernel
    landmarks: Any
    factor: Array
    example: Any

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Array:
        A = self.kernel.embed(match(X, release(self.example)))
        tile = lambda A: self.kernel.block(A, release(self.landmarks)) @ self.factor
        return map_tiles(tile, A, rows_per_tile(len(self.factor)))


def nystrom(k: Kernel, X: Any, rank: int) -> Kernel:
    """`k(s, Z) k(Z, Z)^+ k(Z, t)`, with up to `rank` points Z of `X` chosen by pivoted Cholesky.

    The points are chosen once, here. The hyperparameters of `k` stay trainable.
    """
    if not count(X := as_batch(X)):
        raise ValueError("nystrom needs at least one point.")
    return Nystrom(k, hold(_landmarks(as_kernel(k), X, positive_integer(rank, "rank"))))


@operation
def _landmarks(k: Kernel, X: Any, rank: int) -> Any:
    k = ready(k)
    A = k.embed(X)
    require_finite(k.diagonal(A), "The kernel")
    return take(X, factor_greedily(k, A, rank)[1])
