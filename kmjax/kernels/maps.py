"""Kernels on mapped points: warps, parts of a point, and product spaces."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.checks import require
from kmjax._runtime.holding import Held, decode, hold_function
from kmjax._runtime.precision import Wide, in_float64, is_wide
from kmjax._runtime.transforms import nan_unless, safe_sqrt, tangent_only
from kmjax._tracing.calling import apply, points_for
from kmjax._tracing.labels import has_integers, require_in_range
from kmjax.algebra import Product, Sum
from kmjax.data.batches import Batch, as_batch
from kmjax.data.fields import Retyped, Table, Unusable
from kmjax.data.points import needs_float64
from kmjax.kernel import Kernel, as_kernel
from kmjax.params.printing import call
from kmjax.plans.base import Embedding, Plan, Traits
from kmjax.plans.mapped import Mapped

T = TypeVar("T")

# A function with more weights than this is bulk work, which stays in the working precision.
_MOST_WIDE_WEIGHTS = 1024


def map_points(phi: Held, X: Batch) -> Batch:
    """The batch of `phi(x)`. Float64 points keep their digits, unless `phi` is a large network."""
    size = sum(leaf.size for leaf in jax.tree.leaves(decode(phi.value)))
    if not needs_float64(X) or size > _MOST_WIDE_WEIGHTS:
        return as_batch(_images(phi, X))
    return as_batch(in_float64(lambda X: jax.tree.map(_kept, _images(phi, X)))(X))


def _kept(x: Array) -> Any:
    """An image on its way out of float64 work, where integers have 64 bits."""
    if x.dtype == np.int64 and x.size:
        fits = (x == x.astype(np.int32)).all(axis=range(1, x.ndim))
        message = "The function's result overflows at row {}. Convert it, as in x.astype(float)."
        require(fits, message, fits.argmin())
    return Wide(x) if x.dtype == np.float64 else x


def _images(phi: Held, X: Batch) -> Any:
    is_list = lambda x: isinstance(x, list)
    point = lambda x: jax.tree.map(jnp.asarray, apply(phi, x), is_leaf=is_list)
    if has_integers(points := points_for(point, X)):
        require_in_range(point, points, "the function's domain")
    return jax.vmap(point)(points)


class Warp(Kernel):
    kernel: Kernel
    phi: Held | Kernel

    def __repr__(self) -> str:
        return call("warp", self.kernel, self.phi)

    def _plan(self) -> Plan:
        if not isinstance(self.phi, Kernel):
            return _OnImages(self.kernel._plan(), self.phi)
        inner, source = self.kernel._plan(), self.phi._plan()
        if source.traits.has_features:
            return _OnFeatures(inner, source)
        if not inner.traits.profile:
            raise TypeError(
                "warp by a kernel without finitely many features needs a function of the distance "
                "alone, such as RBF, Matern or RationalQuadratic with one lengthscale. For any "
                "other, approximate phi with km.nystrom or km.random_features."
            )
        return _OnDistances(inner, source)


class _OnImages(Mapped):
    phi: Held

    @property
    def traits(self) -> Traits:
        return super().traits._replace(stationary=False)

    def images(self, X: Batch) -> Batch:
        return map_points(self.phi, X)


class _OnFeatures(Mapped):
    source: Plan

    @property
    def traits(self) -> Traits:
        smooth = Traits.inherited(self.inner.traits, self.source.traits).smooth
        return super().traits._replace(stationary=False, smooth=smooth)

    def images(self, X: Batch) -> Batch:
        features = lambda source, X: source.features(source.embed(X))
        if any(map(is_wide, jax.tree.leaves(X, is_wide))):
            # The features of float64 points keep their digits, as the points themselves would.
            return in_float64(lambda *args: Wide(features(*args)))(self.source, X)
        return features(self.source, X)


class _OnDistances(Plan):
    """An `isotropic` plan at the distance between the feature vectors of `source`."""

    isotropic: Plan
    source: Plan

    @property
    def traits(self) -> Traits:
        both = Traits.inherited(self.isotropic.traits, self.source.traits)
        return Traits(stationary=both.stationary, smooth=both.smooth)

    def _profile(self, squares: Array) -> Array:
        profile = self.isotropic.traits.profile
        assert profile
        return profile(squares)

    def _on_line(self, method: Callable[[Any, Any], T], A: Embedding, B: Embedding) -> T:
        """A `method` of the isotropic plan, between 0 and a number at each of the distances."""
        distances = safe_sqrt(self.source.squared_distances(A, B))
        values = method(*map(self.isotropic.embed, (distances.ravel(), jnp.zeros(1))))
        return jax.tree.map(lambda x: x.reshape(distances.shape), values)

    def embed(self, X: Batch) -> Embedding:
        return self.source.embed(X)

    def block(self, A: Embedding, B: Embedding) -> Array:
        squares = self.source.squared_distances(A, B)
        # Round-off may leave a square below 0. At 0 itself, `maximum` would halve its derivatives.
        return self._profile(jnp.where(squares < 0, 0, squares))

    def diagonal(self, A: Embedding) -> Array:
        return self._profile(jnp.zeros(1)) * nan_unless(jnp.isfinite(self.source.diagonal(A)))

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        return self._on_line(self.isotropic.log_block, A, B)

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        exact = jax.lax.stop_gradient(self._on_line(self.isotropic.squared_distances, A, B))
        return exact + tangent_only(super().squared_distances(A, B))


@dataclasses.dataclass(frozen=True)
class _Slice:
    """A slice that can be hashed."""

    start: int | None
    stop: int | None
    step: int | None


class Select(Kernel):
    """`key` is a name, a position, a tuple of them, or a slice."""

    kernel: Kernel
    key: Any = eqx.field(static=True)

    def __repr__(self) -> str:
        return call("select", self.kernel, _as_given(self.key))

    def _plan(self) -> Plan:
        return _OnPart(self.kernel._plan(), self.key)


def _as_given(key: Any) -> Any:
    if isinstance(key, _Slice):
        return slice(key.start, key.stop, key.step)
    return list(key) if isinstance(key, tuple) else key


class _OnPart(Mapped):
    key: Any = eqx.field(static=True)

    def images(self, X: Batch) -> Batch:
        key = _as_given(self.key)
        if isinstance(X, Unusable):
            return X
        if isinstance(X, Table):
            by_number = any(isinstance(name, int) for name in X.names)
            names = _labels(key, X.names, by_name=by_number, strict=False)
            return X.pick(names) if isinstance(names, list) else X.pick([names]).columns[0]
        if isinstance(X, Wide | Retyped) or eqx.is_array(X):
            X = jax.tree.map(lambda x: x[:, None] if x.ndim == 1 else x, X)
            columns = _labels(key, tuple(range(jax.tree.leaves(X)[0].shape[1])))
            return jax.tree.map(lambda x: x[:, np.asarray(columns)], X)
        if dataclasses.is_dataclass(X):
            X = {field.name: getattr(X, field.name) for field in dataclasses.fields(X)}
        if not isinstance(X, dict):
            X = dict(zip(getattr(X, "_fields", range(len(X))), X, strict=True))
            names = _labels(key, tuple(X))
        else:
            names = _labels(key, tuple(X), by_name=True)
        return tuple(X[name] for name in names) if isinstance(names, list) else X[names]


def _labels(key: Any, labels: tuple[Any, ...], by_name: bool = False, strict: bool = True) -> Any:
    """The label, or the list of them, that `key` picks. Integers are positions unless `by_name`."""
    if isinstance(key, list):
        return [_labels(item, labels, by_name, strict) for item in key]
    if isinstance(key, slice):
        ends = (end for end in (key.start, key.stop) if end is not None)
        if labels[key] and all(abs(end) <= len(labels) for end in ends):
            return list(labels[key])
    elif isinstance(key, int) and not by_name:
        if -len(labels) <= key < len(labels):
            return labels[key]
    elif key in labels or not strict:
        return key
    numbered = labels == tuple(range(len(labels)))
    have = f"{len(labels)} column(s) or part(s), without names" if numbered else list(labels)
    raise ValueError(f"select asks for {key!r}, which is out of range: a point has {have}.")


class _Factor(Kernel):
    """A kernel on one factor of a product space."""

    kernel: Kernel
    index: int = eqx.field(static=True)
    total: int = eqx.field(static=True)

    def _plan(self) -> Plan:
        return _OnFactor(self.kernel._plan(), self.index, self.total)


class _OnFactor(Mapped):
    index: int = eqx.field(static=True)
    total: int = eqx.field(static=True)

    def images(self, X: Batch) -> Batch:
        if not isinstance(X, tuple) or len(X) != self.total:
            got = f"{len(X)} parts" if isinstance(X, tuple) else "no tuple"
            raise ValueError(
                f"A product space of {self.total} kernels takes points that are tuples of "
                f"{self.total} parts, such as (X1, X2), got {got}. For columns or fields, combine "
                "kernels made by km.select."
            )
        return X[self.index]


class DirectSum(Sum):
    def __repr__(self) -> str:
        return call("direct_sum", *(getattr(k, "kernel", k) for k in self.kernels))


class TensorProduct(Product):
    def __repr__(self) -> str:
        return call("tensor_product", *(getattr(k, "kernel", k) for k in self.kernels))


def _factors(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    if not kernels:
        raise ValueError("A product space needs at least one kernel.")
    return tuple(_Factor(as_kernel(k), i, len(kernels)) for i, k in enumerate(kernels))


def warp(k: Kernel, phi: Callable[[Any], Any] | Kernel) -> Kernel:
    """`k(phi(s), phi(t))`. A kernel as `phi` stands for its features.

    If it has no finite list of them, `k` must be isotropic, and is taken at `distance(phi, s, t)`.
    Arrays inside `phi`, such as the weights of an Equinox network, are hyperparameters.
    """
    return Warp(as_kernel(k), phi if isinstance(phi, Kernel) else hold_function(phi, "phi"))


def select(k: Kernel, key: Any) -> Kernel:
    """`k(s[key], t[key])`: `k` on part of each point.

    `key` is a column, a position in a tuple, or the name of a field or of a data frame's column.
    A list of these or a slice takes several, in its own order.
    """
    if isinstance(key, slice):
        return Select(as_kernel(k), _Slice(key.start, key.stop, key.step))
    bare = lambda x: x.tolist() if hasattr(x, "tolist") else x
    several = isinstance(key := bare(key), list | tuple | range)
    items = tuple(map(bare, key)) if several else (key,)
    if not items or not all(type(item) is int or isinstance(item, str) for item in items):
        raise ValueError(
            f"select needs one or more whole numbers or names, got {key!r}. For a boolean mask, "
            "pass np.flatnonzero(mask)."
        )
    return Select(as_kernel(k), items if several else key)


def direct_sum(*kernels: Kernel) -> Kernel:
    """`k1(s[0], t[0]) + k2(s[1], t[1]) + ...`, on points that are tuples."""
    return DirectSum(_factors(kernels))


def tensor_product(*kernels: Kernel) -> Kernel:
    """`k1(s[0], t[0]) * k2(s[1], t[1]) * ...`, on points that are tuples."""
    return TensorProduct(_factors(kernels))
