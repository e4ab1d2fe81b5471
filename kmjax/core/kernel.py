"""The base class of every kernel, and the one path by which all are evaluated."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import match, single
from kmjax.core.holding import Static
from kmjax.core.parameters import POSITIVE, check_concrete, hyperparameter, require_domains, unwrap
from kmjax.core.points import apply, plain, scalar
from kmjax.core.printing import construction
from kmjax.numerics.arithmetic import Gaps, Scaled
from kmjax.numerics.checks import operation
from kmjax.numerics.distances import Coordinates, squared_distances
from kmjax.numerics.tiling import pairwise


class Kernel(eqx.Module):
    """A positive semi-definite function `k(s, t)` of two points, and an immutable pytree.

    A subclass declares its hyperparameters as fields and defines `evaluate(self, s, t)`. Fields
    may hold numbers, arrays, marks, functions, kernels and Equinox modules; `positive_field`
    declares one that stays above zero. For more speed a subclass may define the three stages
    instead: `prepare` runs once per call, `embed` once per point, and `block` once per tile.
    """

    # NumPy numbers on the left of an operator defer to the kernel.
    __array_ufunc__ = None
    # By identity, which lets `jax.jit(k)` cache on a kernel that holds arrays.
    __hash__ = object.__hash__

    def __check_init__(self) -> None:
        cls = type(self)
        if cls.evaluate is Kernel.evaluate and cls.block is Kernel.block:
            if cls.prepare is Kernel.prepare:
                raise TypeError(f"{cls.__name__} must define evaluate(self, s, t).")
        elif cls.evaluate is not Kernel.evaluate and cls.block is not Kernel.block:
            raise TypeError(
                f"{cls.__name__} defines evaluate, which the block method that it has would "
                "bypass. Subclass km.Kernel, and hold other kernels in fields."
            )
        if cls.evaluate is not Kernel.evaluate:
            _hide_functions(self)
        check_concrete(self)

    def __repr__(self) -> str:
        return construction(self)

    def __call__(self, s: Any, t: Any) -> Array:
        first = single(s)
        return _entry(self, first, match(single(t), first))

    def evaluate(self, s: Any, t: Any) -> Array:
        """The kernel at two points. Marked hyperparameters arrive as bare arrays."""
        return self(s, t)

    def prepare(self) -> "Kernel":
        """An equal kernel with its set-up work done, on which the other stages are called."""
        is_child = lambda x: isinstance(x, Kernel) and x is not self
        return jax.tree.map(lambda x: x.prepare() if is_child(x) else x, self, is_leaf=is_child)

    def embed(self, X: Any) -> Any:
        """What `block` needs of each point of a batch, as a pytree with one row per point."""
        return plain(X)

    def block(self, A: Any, B: Any) -> Array:
        """The matrix of the kernel between two embedded batches."""
        return pairwise(self._evaluate, A, B)

    def diagonal(self, A: Any) -> Array:
        """`k(x, x)` for each point of an embedded batch."""
        one = lambda a: jax.tree.map(lambda leaf: leaf[None], a)
        return jax.vmap(lambda a: self.block(one(a), one(a))[0, 0])(A)

    def log_block(self, A: Any, B: Any) -> Scaled:
        """`block` in a form that neither underflows nor overflows."""
        return Scaled.of(self.block(A, B))

    def log_diagonal(self, A: Any) -> Scaled:
        """`diagonal` in a form that neither underflows nor overflows."""
        return Scaled.of(self.diagonal(A))

    @property
    def log_scaled(self) -> bool:
        """Whether this kernel itself takes its diagonal out of range on ordinary points."""
        return False

    def unit_diagonal(self) -> "Kernel | None":
        """This prepared kernel normalised, if it has a better way than dividing."""
        return None

    @property
    def has_cusp(self) -> Array | bool:
        """Whether this kernel itself lacks a second derivative where `s == t`."""
        return False

    def gaps(self, A: Any, B: Any) -> Array:
        """The squared distances between the feature vectors of two embedded batches."""
        if self.finite:
            F, G = Coordinates(self.features(A)), Coordinates(self.features(B))
            return squared_distances(F, G, jnp.ones(()))
        return (self.diagonal(A)[:, None] + self.diagonal(B)) - 2 * self.block(A, B)

    @property
    def finite(self) -> bool:
        """Whether `features` is a sound way to compute with the kernel."""
        return False

    def features(self, A: Any) -> Array:
        """The (n, m) features of an embedded batch."""
        raise TypeError(
            f"{type(self).__name__} has no finite list of features. Approximate the kernel with "
            "km.nystrom or km.random_features."
        )

    @property
    def isotropic(self) -> bool:
        """Whether the kernel is a function of Euclidean distance, which `radial` then gives."""
        return False

    def radial(self, squared_distance: Array) -> Array:
        """The kernel at these squared distances."""
        raise NotImplementedError

    def _evaluate(self, s: Any, t: Any) -> Array:
        what = f"{type(self).__name__}.evaluate"
        return scalar(apply(self.evaluate, s, t), what, "Sum over the coordinates of a point.")

    def __add__(self, other: Any) -> "Kernel":
        return _algebra().add(self, other)

    def __radd__(self, other: Any) -> "Kernel":
        return self if type(other) is int and other == 0 else _algebra().add(other, self)

    def __mul__(self, other: Any) -> "Kernel":
        return _algebra().multiply(self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return _algebra().multiply(other, self)

    def __truediv__(self, other: Any) -> "Kernel":
        return _algebra().divide(self, other)

    def __rtruediv__(self, other: Any) -> "Kernel":
        return _algebra().divide(other, self)

    def __pow__(self, exponent: Any) -> "Kernel":
        return _algebra().power(self, exponent)

    def __sub__(self, other: Any = None) -> NoReturn:
        raise ValueError(
            "Kernels cannot be subtracted or negated: the result need not be positive "
            "semi-definite. Add them with non-negative weights, or subtract Gram matrices."
        )

    __rsub__ = __neg__ = __sub__


def positive_field(**options: Any) -> Any:
    """A field of a `Kernel` subclass for a number or array that must stay above zero.

    It is checked, `fit` keeps it positive, and it takes marks. `options` are those of
    `dataclasses.field`, as in `width: jax.Array = km.positive_field(default=1.0)`.
    """
    return hyperparameter(POSITIVE, **options)


def _hide_functions(k: Kernel) -> None:
    """Take the functions in a user's fields out of the leaves, where `jax.jit` refuses them."""
    for field in dataclasses.fields(k):
        value = getattr(k, field.name)
        if not field.metadata.get("static") and any(map(callable, jax.tree.leaves(value))):
            hidden = jax.tree.map(lambda x: Static(x) if callable(x) else x, value)
            object.__setattr__(k, field.name, hidden)


def _algebra() -> Any:
    from kmjax.core import algebra  # its classes derive from Kernel

    return algebra


class FeatureKernel(Kernel):
    """A kernel whose embedding is its (n, m) features, so that a block is one matmul."""

    def block(self, A: Array, B: Array) -> Array:
        if A.shape[1] != B.shape[1]:
            raise ValueError(f"The two batches have {A.shape[1]} and {B.shape[1]} features.")
        return A @ B.T

    def diagonal(self, A: Array) -> Array:
        return jnp.sum(A * A, axis=1)

    @property
    def finite(self) -> bool:
        return True

    def features(self, A: Array) -> Array:
        return A


def as_kernel(k: Any) -> Kernel:
    """`k`, checked to be a kernel."""
    if isinstance(k, Kernel):
        return k
    if isinstance(k, type) and issubclass(k, Kernel):
        raise TypeError(f"Expected a kernel, got the class. Call it: {k.__name__}(...).")
    raise TypeError(
        f"Expected a kernel, got {type(k).__name__}. The kernel is the first argument; to make "
        "one of your own, subclass km.Kernel."
    )


def ready(k: Kernel) -> Kernel:
    """`k` checked, stripped of its marks and prepared: the first step of every operation."""
    require_domains(k)
    return unwrap(k).prepare()


def embed_pair(k: Kernel, X: Any, Y: Any) -> tuple[Any, Any]:
    """The embeddings of two batches under a prepared kernel. `Y` is None for `X` again."""
    A = k.embed(X)
    return A, A if Y is None else k.embed(Y)


def finite_features(k: Kernel, X: Any) -> Array:
    """The features of a batch under a prepared kernel, which must have finitely many."""
    return k.features(k.embed(X))


def parts(k: Kernel) -> Iterator[Kernel]:
    """`k` and every kernel inside it."""
    yield k
    for leaf in jax.tree.leaves(k, is_leaf=lambda x: isinstance(x, Kernel) and x is not k):
        if isinstance(leaf, Kernel):
            yield from parts(leaf)


def gaps_of(k: Kernel, A: Any, B: Any) -> Gaps:
    """The block of a prepared kernel, held by its diagonals and distances."""
    return Gaps(k.diagonal(A)[:, None], k.diagonal(B), k.gaps(A, B))


@operation
def _entry(k: Kernel, X: Any, Y: Any) -> Array:
    k = ready(k)
    return k.block(*embed_pair(k, X, Y))[0, 0]
