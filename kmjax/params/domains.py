"""Hyperparameters: marks, the domains that fields declare, and the checks on both."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.holding import Derived, Encoded, Function, Held, PyTree, hold
from kmjax._runtime.precision import as_leaf, callers_type
from kmjax._runtime.transforms import concrete, detached
from kmjax.data.fields import Unusable
from kmjax.data.labels import require_unlabelled
from kmjax.data.reading import to_array
from kmjax.params.printing import call

# The weights of a `Simplex` may miss a sum of 1 by this much, as they do after rounding to float32.
_SUM_SLACK = 1e-5


@dataclasses.dataclass(frozen=True)
class Domain:
    """Where a leaf may lie, whether it is trained, and whether it is kmjax's own bookkeeping.

    `positive` excludes 0: as a value, or for a `semidefinite` matrix as an eigenvalue.
    """

    lower: Any = -math.inf
    upper: Any = math.inf
    positive: bool = False
    semidefinite: bool = False
    simplex: bool = False
    trained: Literal["yes", "if marked", "never"] = "yes"
    is_internal: bool = False

    def within(self, outer: "Domain") -> "Domain":
        """This domain, for a leaf that also lies in `outer`."""
        return Domain(
            np.maximum(self.lower, outer.lower),
            np.minimum(self.upper, outer.upper),
            self.positive or outer.positive,
            self.semidefinite or outer.semidefinite,
            self.simplex or outer.simplex,
            "never" if outer.trained == "never" else self.trained,
            self.is_internal or outer.is_internal,
        )

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @property
    def is_joint(self) -> bool:
        """Whether the constraint ties entries together, and does not hold for each by itself."""
        return self.semidefinite or self.simplex

    def __str__(self) -> str:
        if self.semidefinite:
            return f"symmetric and positive {'definite' if self.positive else 'semi-definite'}"
        if self.simplex:
            return "non-negative with a sum of 1"
        if np.all(self.lower == 0) and np.all(self.upper == math.inf):
            return "positive" if self.positive else "non-negative"
        return f"between {self.lower} and {self.upper}" if self.bounded else "real"


REAL = Domain()
POSITIVE = Domain(lower=0.0, positive=True)
NON_NEGATIVE = Domain(lower=0.0)
SEMIDEFINITE = Domain(semidefinite=True)
REFERENCE = Domain(trained="never")
_INTERNAL = Domain(trained="never", is_internal=True)


class Mark(eqx.Module):
    """A value with a constraint. `.value` is in natural units."""

    value: Any

    @property
    def domain(self) -> Domain:
        raise NotImplementedError

    def __check_init__(self) -> None:
        check_concrete(self)

    def __repr__(self) -> str:
        return call(type(self).__name__, *(getattr(self, f.name) for f in dataclasses.fields(self)))


class Positive(Mark):
    """A number or array that stays above zero while it is trained."""

    def __init__(self, value: Any):
        self.value = _by_position(value)

    @property
    def domain(self) -> Domain:
        return POSITIVE


class Bounded(Mark):
    """A number or array that stays between `lower` and `upper` while it is trained."""

    lower: Any = eqx.field(static=True)
    upper: Any = eqx.field(static=True)

    def __init__(self, value: Any, lower: Any, upper: Any):
        if not np.all(np.less(lower, upper)):
            raise ValueError(f"Bounded needs lower < upper, got {lower} and {upper}.")
        self.value = _by_position(value)
        require_unlabelled(lower)
        require_unlabelled(upper)
        shape = self.value.shape
        if np.broadcast_shapes(shape, np.shape(lower), np.shape(upper)) != shape:
            raise ValueError(f"The bounds must be numbers or match the value's shape {shape}.")
        self.lower, self.upper = _hashable(lower), _hashable(upper)

    @property
    def domain(self) -> Domain:
        return Domain(np.asarray(self.lower), np.asarray(self.upper))


class Simplex(Mark):
    """Weights that stay non-negative and sum to 1 along their last axis.

    Scores and informations are taken along that constraint.
    """

    def __init__(self, value: Any):
        self.value = _by_position(value)

    @property
    def domain(self) -> Domain:
        return Domain(0.0, 1.0, simplex=True)


class PositiveDefinite(Mark):
    """A matrix, or a stack of them, that stays symmetric and positive definite.

    Scores and informations are taken along the symmetric matrices.
    """

    def __init__(self, value: Any):
        self.value = _by_position(value)

    @property
    def domain(self) -> Domain:
        return Domain(positive=True, semidefinite=True)


class Fixed(Mark):
    """A value, or a whole pytree, that is never trained and has zero gradient."""

    def __init__(self, value: Any):
        require_unlabelled(value)
        self.value = parameters(value)

    @property
    def domain(self) -> Domain:
        return REFERENCE


def _hashable(bound: Any) -> Any:
    return tuple(map(_hashable, np.asarray(bound))) if np.ndim(bound) else float(bound)


def _is_mark(x: Any) -> bool:
    return isinstance(x, Mark)


def unwrap(tree: PyTree) -> PyTree:
    """`tree` with each mark, such as `Positive` or `Fixed`, replaced by its natural value."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Fixed):
            return detached(unwrap(x.value))
        return x.value if isinstance(x, Mark) else x

    return jax.tree.map(leaf, tree, is_leaf=_is_mark)


def is_numbers(x: Any) -> bool:
    """Whether `x` is a Python or NumPy number, or nested lists of them."""
    if isinstance(x, list):
        return bool(x) and all(map(is_numbers, x))
    return isinstance(x, numbers.Real)


def numeric(tree: PyTree, convert: Callable[[Any], Any] = as_leaf) -> PyTree:
    """`tree` with its numbers, arrays and lists of numbers as float arrays. Modules are kept."""

    def leaf(x: Any) -> Any:
        if isinstance(x, eqx.Module | bool):
            return x
        is_array = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.number)
        x = to_array(x) if is_array and np.ma.is_masked(x) else x
        return convert(x) if is_array or is_numbers(x) else x

    return jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, eqx.Module) or is_numbers(x))


def parameters(tree: PyTree, convert: Callable[[Any], Any] = as_leaf) -> Held:
    """A user's pytree of parameters, held: integers and lists of numbers become float arrays."""
    return hold(numeric(tree, convert), convert)


def number(x: Any) -> Any:
    """One hyperparameter as a float array. A mark is kept, and so is None."""
    if x is None or isinstance(x, Mark):
        return x
    return as_leaf(to_array(x) if hasattr(x, "shape") else x)


def _by_position(x: Any) -> Any:
    """`number` for a value whose entries stand for coordinates."""
    require_unlabelled(x)
    return number(x)


def hyperparameter(domain: Domain, **options: Any) -> Any:
    """A dataclass field for a number or array in `domain`, which takes marks too."""
    options.setdefault("converter", _by_position)
    return eqx.field(metadata={"domain": domain}, **options)


def reference(**options: Any) -> Any:
    """A dataclass field for data that is never trained. Give it what `holding.pin` makes."""
    return eqx.field(metadata={"domain": REFERENCE}, **options)


class Leaf(NamedTuple):
    """A leaf of a tree, with its path, a short name such as `RBF.lengthscale`, and its domain."""

    path: str
    name: str
    value: Any
    domain: Domain

    @property
    def is_float(self) -> bool:
        return isinstance(self.value, float) or eqx.is_inexact_array(self.value)

    @property
    def trained(self) -> bool:
        return self.is_float and self.domain.trained == "yes"


def _children(node: Any, domain: Domain) -> Iterator[tuple[Any, Any, Domain]]:
    if isinstance(node, Mark):
        yield "", node.value, node.domain.within(domain)
        return
    if isinstance(node, Function):
        yield "", node._traces, _INTERNAL
        yield "", node.value, domain
        return
    declared = {}
    if isinstance(node, Encoded | Unusable | Derived):
        domain = _INTERNAL
    elif isinstance(node, eqx.Module):
        declared = {f.name: f.metadata.get("domain") for f in dataclasses.fields(node)}
    for (key,), child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
        own = declared.get(getattr(key, "name", ""))
        yield key, child, own.within(domain) if own else domain


def leaves(tree: Any, path: str = "", name: str = "", domain: Domain = REAL) -> Iterator[Leaf]:
    """The leaves of `tree` in `jax.tree.leaves` order, each with the domain that applies to it."""
    if jax.tree_util.all_leaves([tree]):
        yield Leaf(path, name, tree, domain)
        return
    if isinstance(tree, eqx.Module) and not (name and isinstance(tree, Mark | Function)):
        name = type(tree).__name__
    for key, child, inner in _children(tree, domain):
        yield from leaves(child, f"{path}{key}", f"{name}{key}", inner)


def _inside(xp: Any, value: Any, lower: Any, upper: Any, positive: Any) -> Any:
    """Whether each entry is in range, judged in the caller's type, to which it may be rounded."""
    value = value.astype(callers_type())
    lower, upper = (np.asarray(bound, value.dtype) for bound in (lower, upper))
    return xp.isfinite(value) & (value >= lower) & (value <= upper) & ((value > 0) | ~positive)


def _semidefinite(xp: Any, matrix: Any, definite: bool) -> Any:
    """Whether `matrix` is so, up to rounding in the caller's type. `xp` is NumPy or its twin."""
    size = xp.sqrt(xp.abs(xp.diagonal(matrix, axis1=-2, axis2=-1)))
    size = xp.where(size > 0, size, 1)
    unit = xp.nan_to_num(matrix / size[..., None] / size[..., None, :], nan=-1.0)
    slack = 10 * float(np.finfo(callers_type()).eps) * matrix.shape[-1]
    symmetric = xp.all(xp.abs(unit - xp.swapaxes(unit, -1, -2)) <= slack)
    return symmetric & xp.all(xp.linalg.eigvalsh(unit) >= (slack / 20 if definite else -slack))


def _holds(xp: Any, domain: Domain, value: Any) -> Any:
    """Whether the whole of `value` lies in `domain`."""
    if domain.semidefinite:
        return xp.isfinite(value).all() & _semidefinite(xp, value, domain.positive)
    inside = _inside(xp, value, domain.lower, domain.upper, np.bool(domain.positive)).all()
    return inside & xp.all(abs(value.sum(axis=-1) - 1) <= _SUM_SLACK) if domain.simplex else inside


def _complaint(name: str, domain: Domain, value: Any) -> str:
    demand = str(domain) if np.isfinite(value).all() else f"{domain} and finite"
    return f"{name} must be {demand}, got {value}."


def check_concrete(node: eqx.Module) -> None:
    """Raise if a concrete value in one of the fields that `node` constrains is out of domain."""
    if isinstance(node, Mark):
        own = [] if isinstance(node, Fixed) else list(leaves(node))
    else:
        own = [
            leaf
            for f in dataclasses.fields(node)
            if (domain := f.metadata.get("domain", REFERENCE)) is not REFERENCE
            for leaf in leaves(getattr(node, f.name), "", f"{type(node).__name__}.{f.name}", domain)
        ]
    for _, name, leaf, domain in own:
        if (value := concrete(leaf)) is not None:
            _check_value(name, domain, value)


def _check_value(name: str, domain: Domain, value: np.ndarray, remedy: str = "") -> None:
    if domain.semidefinite and (value.ndim < 2 or value.shape[-2] != value.shape[-1]):
        raise ValueError(f"{name} must be a square matrix, got shape {value.shape}.")
    if domain.simplex and not value.ndim:
        raise ValueError(f"{name} must be a vector of weights, got the one number {value}.")
    if not _holds(np, domain, value):
        raise ValueError(_complaint(name, domain, value) + remedy)


def _require_in(domain: Domain, value: Array, name: str, remedy: str = "") -> None:
    describe = lambda value: _complaint(name, domain, value) + remedy
    require(_holds(jnp, domain, jax.lax.stop_gradient(value)), describe, value)


def require_semidefinite(matrix: Array, name: str) -> None:
    """Fail the running operation unless `matrix` is symmetric and positive semi-definite."""
    _require_in(SEMIDEFINITE, matrix, name)


def require_domains(tree: PyTree) -> None:
    """Fail the running operation if an update has pushed a leaf of `tree` out of its domain."""
    remedy = " Train with km.fit or km.constrained(optimizer), which keep the constraints."
    traced = []
    for leaf in leaves(tree):
        if not (leaf.domain.bounded or leaf.domain.semidefinite):
            continue
        if (value := concrete(leaf.value)) is not None:
            _check_value(leaf.name, leaf.domain, value, remedy)
        elif leaf.domain.is_joint:
            _require_in(leaf.domain, leaf.value, leaf.name, remedy)
        elif leaf.value.size:
            traced.append(leaf)
    if not traced:
        return
    # All leaves share one check, since a sum of a thousand kernels would compile a thousand slowly.
    spread = lambda key: [np.broadcast_to(getattr(x.domain, key), x.value.shape) for x in traced]
    limits = (np.concatenate(spread(key), axis=None) for key in ("lower", "upper", "positive"))
    values = jnp.concatenate([leaf.value.ravel() for leaf in traced])
    inside = _inside(jnp, values, *limits)
    labels = [(leaf.name, leaf.domain) for leaf in traced]
    ends = np.cumsum([leaf.value.size for leaf in traced])
    describe = lambda i, value: (
        _complaint(*labels[np.searchsorted(ends, i, "right")], value) + remedy
    )
    first = jnp.argmin(inside)
    require(inside, describe, first, values[first])


def per_coordinate(value: Array, dim: int, name: str) -> Array:
    """`value`, checked to be one number or one for each of `dim` coordinates."""
    if value.shape not in ((), (dim,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but the points have {dim} coordinate(s). "
            "Give one number, or one per coordinate."
        )
    return value
