"""kmjax kernels in scikit-learn.

Both classes compute in float64, as scikit-learn does, whatever JAX's precision setting. Worker
processes do not inherit that setting, and would otherwise give other numbers.
"""

import collections
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kmjax as km
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import unrounded
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch, as_batch, as_batches, match
from kmjax.data.labels import require_unlabelled
from kmjax.data.reading import column_names, to_array
from kmjax.extras import needs
from kmjax.kernel import as_kernel, traits_of
from kmjax.params.domains import Domain, Leaf, leaves, require_domains

with needs("sklearn"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.gaussian_process import kernels
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KernelFeatures", "SklearnKernel"]

# Without bounds of its own, a positive value stays within this factor of 1, as in scikit-learn's
# kernels.
_REACH = 1e5
# A value that is out of bounds by this share has only been rounded across them.
_ROUNDING = 2e-7


def _in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return call


def _within(value: np.ndarray, domain: Domain) -> np.ndarray:
    """`value` in float64, and back on its bound if rounding has taken it across."""
    value = np.asarray(value, float)
    clipped = np.clip(value, domain.lower, domain.upper)
    return np.where(np.isclose(value, clipped, _ROUNDING, 0), clipped, value)


def _on_host(kernel: Any) -> Any:
    """`kernel` with NumPy leaves that hold every digit that it was given.

    They keep those in a copy, and in a process that has x64 off.
    """

    def host(leaf: Leaf) -> Any:
        if not eqx.is_inexact_array(leaf.value):
            return leaf.value
        value = np.asarray(unrounded(leaf.value))
        return _within(value, leaf.domain) if leaf.domain.bounded else value

    return jax.tree.unflatten(jax.tree.structure(kernel), map(host, leaves(kernel)))


def _with_leaves(kernel: Any, changes: dict[int, Any]) -> Any:
    values, structure = jax.tree.flatten(kernel)
    return jax.tree.unflatten(structure, [changes.get(i, x) for i, x in enumerate(values)])


def _names(kernel: Any) -> dict[str, int]:
    """The position of each trained leaf, by a name such as `lengthscale` or `theta_mu`."""
    found = {
        i: "_".join(re.findall(r"[^\W_]+", leaf.name.partition(".")[2]))
        for i, leaf in enumerate(leaves(kernel))
        if leaf.trained
    }
    totals, seen = collections.Counter(found.values()), collections.Counter[str]()
    names = {}
    for i, name in found.items():
        seen[name] += 1
        names[name if totals[name] == 1 else f"{name}_{seen[name]}"] = i
    return names


@operation
def _check_domains(kernel: km.Kernel) -> None:
    require_domains(kernel)


class _HoldsKernel:
    """Shows the hyperparameters of `self.kernel` as parameters, for grid searches."""

    kernel: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments and, if `deep`, the kernel's hyperparameters by name."""
        params = super().get_params(deep=False)  # type: ignore[misc]
        if deep and isinstance(self.kernel, km.Kernel):
            values = jax.tree.leaves(_on_host(self.kernel))
            params |= {
                name: np.asarray(values[i]).tolist() for name, i in _names(self.kernel).items()
            }
        return params

    @_in_float64
    def set_params(self, **params: Any) -> Self:
        """Set what `get_params` names."""
        for name in self.get_params(deep=False).keys() & params.keys():
            setattr(self, name, params.pop(name))
        names, present, changes = _names(self.kernel), self.get_params(), {}
        for name, value in params.items():
            if name not in names:
                raise ValueError(f"Invalid parameter {name!r}. Choose from {[*present]}.")
            require_unlabelled(value)
            if not np.array_equal(value, present[name]):
                changes[names[name]] = np.asarray(value, float)
        if changes:
            _check_domains(kernel := _with_leaves(_on_host(self.kernel), changes))
            self.kernel = kernel
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernel": _on_host(self.kernel)}


class _Bounds(np.ndarray):
    """A finite box as an array, whose rows are the wider `limits` when it is iterated over.

    scikit-learn has one `bounds` for two jobs. It draws restarts from its columns, which must be
    finite. SciPy reads it row by row as the limits of the search, and a real value has none. No
    finite box serves for that: the first step of L-BFGS-B goes to its corner, and stalls there.
    """

    limits: np.ndarray | None = None

    @staticmethod
    def of(box: np.ndarray, limits: np.ndarray | None) -> "_Bounds":
        bounds = box.view(_Bounds)
        bounds.limits = limits
        return bounds

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self) if self.limits is None else self.limits)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is not np.vstack:
            return super().__array_function__(func, types, args, kwargs)
        # scikit-learn's sums and products of kernels stack the bounds of their parts.
        rows = [np.reshape(list(part), (-1, 2)) for part in args[0]]
        return _Bounds.of(np.vstack([np.asarray(part) for part in args[0]]), np.vstack(rows))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _Bounds.of, (np.asarray(self), self.limits)

    def __deepcopy__(self, memo: Any) -> "_Bounds":
        return _Bounds.of(np.array(self), self.limits)


class _Entry(NamedTuple):
    """One hyperparameter as a stretch of scikit-learn's `theta`.

    That holds the log of a positive value, the triangular factor of a semi-definite matrix, and
    any other value as it is. scikit-learn's optimiser keeps the bounds, so it can leave one too.
    """

    name: str
    position: int
    value: np.ndarray
    domain: Domain

    @property
    def is_log(self) -> bool:
        lower, upper = self.domain.lower, self.domain.upper
        return self.domain.positive or bool(np.all((lower > 0) | (lower == 0) & np.isinf(upper)))

    @property
    def theta(self) -> np.ndarray:
        if self.domain.semidefinite:
            return np.asarray(km.unconstrain(km.Linear(jnp.asarray(self.value)))[0])
        flat = self.value.ravel()
        return np.log(np.where(flat == 0, 1 / _REACH, flat)) if self.is_log else flat

    @property
    def bounds(self) -> _Bounds:
        """Those of `theta`. A real value has no limits, and a box around it for restarts."""
        limits = np.broadcast_arrays(self.domain.lower, self.domain.upper, self.value)[:2]
        theta, own = self.theta, np.stack(limits, axis=-1).reshape(-1, 2)
        reach = np.log(_REACH) * np.array([-1, 1])
        if self.is_log:
            with np.errstate(divide="ignore"):
                own = np.log(own)
            default = np.where(np.abs(theta) > reach[1] + 1e-6, theta, 0)[:, None] + reach
        else:
            own, centre = own[: len(theta)], np.where(np.isfinite(theta), theta, 0)[:, None]
            default = centre + reach * np.maximum(np.abs(centre), 1)
        box = np.where(np.isfinite(own), own, default)
        return _Bounds.of(box, box if self.is_log else own)

    def at(self, theta: np.ndarray) -> np.ndarray:
        """The value that `theta` stands for. An entry that has not moved keeps every digit."""
        if self.domain.semidefinite:
            factor = self._factor(theta)
            return factor @ factor.T
        moved = np.exp(theta) if self.is_log else theta
        flat = np.where(theta == self.theta, self.value.ravel(), moved)
        return _within(flat.reshape(self.value.shape), self.domain)

    def _factor(self, theta: np.ndarray) -> np.ndarray:
        factor = np.zeros_like(self.value)
        factor[np.tril_indices(len(factor))] = theta
        return factor

    def directions(self) -> np.ndarray:
        """The derivative of the flat value in `theta`: its diagonal, unless it is a factor."""
        if not self.domain.semidefinite:
            return self.value.ravel() if self.is_log else np.ones(self.value.size)
        factor = self._factor(theta := self.theta)
        halves = [self._factor(unit) @ factor.T for unit in np.eye(len(theta))]
        return np.stack([(half + half.T).ravel() for half in halves], axis=1)


@eqx.filter_jit
def _jacobian(kernel: km.Kernel, X: Batch, directions: dict[int, np.ndarray]) -> Array:
    """The derivatives of the Gram matrix along the `directions` of the leaves at some positions."""
    values = jax.tree.leaves(kernel)

    def gram(steps: dict[int, Array]) -> Array:
        moves = {i: d * steps[i] if d.ndim == 1 else d @ steps[i] for i, d in directions.items()}
        moved = {i: values[i] + move.reshape(values[i].shape) for i, move in moves.items()}
        return km.gram(_with_leaves(kernel, moved), X)

    slopes = jax.jacfwd(gram)({i: jnp.zeros(d.shape[-1]) for i, d in directions.items()})
    return jnp.concatenate(jax.tree.leaves(slopes), axis=-1)


class SklearnKernel(_HoldsKernel, kernels.Kernel):
    """The Gram matrices of `kernel`, as the `kernel` argument of a scikit-learn estimator.

    It serves `SVC`, `KernelRidge`, `KernelPCA`, `Nystroem` and `GaussianProcessRegressor`, whose
    optimiser gets its gradients from JAX. `get_params()` lists the names for a grid search, and
    each is an attribute too.
    """

    kernel: Any = None
    # Once an optimiser has set `theta`, the bounds of its search. They do not follow `theta`.
    _searched: list[_Bounds] | None = None

    def __init__(self, kernel: km.Kernel):
        self.kernel = kernel

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _names(self.kernel):
            # A property that has raised an AttributeError of its own raises it again here.
            return object.__getattribute__(self, name)
        return self.get_params()[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(type(self), name) and name in _names(self.kernel):
            self.set_params(**{name: value})
        else:
            super().__setattr__(name, value)
        if name == "kernel":
            self._searched = None

    def _bounds(self) -> list[_Bounds]:
        return self._searched or [entry.bounds for entry in self._entries()]

    def _entries(self) -> list[_Entry]:
        found = list(leaves(_on_host(as_kernel(self.kernel))))
        return [
            _Entry(name, i, np.asarray(found[i].value, float), found[i].domain)
            for name, i in _names(self.kernel).items()
        ]

    @_in_float64
    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """The Gram matrix and, if `eval_gradient`, its (n, n, p) derivatives in `theta`.

        Estimators pass their training data as `Y`, so its columns set the order for both frames.
        """
        kernel = _on_host(self.kernel)
        if Y is not None:
            if eval_gradient:
                raise ValueError("The gradient can be evaluated only when Y is None.")
            Y, X = as_batches(Y, X)
            return np.array(km.gram(kernel, Y) if X is None else km.gram(kernel, X, Y))
        X = as_batch(X)
        if not eval_gradient:
            return np.array(km.gram(kernel, X))
        try:
            K = np.array(km.gram(kernel, X))
        except ValueError:
            if not self._searched:
                raise
            K = np.full((count(X), count(X)), np.nan)
        if self._searched and not np.isfinite(K).all():
            # The optimiser counts a matrix that it cannot factor as an evidence of -inf. If it
            # ends on such a theta, the estimator's call without a gradient raises the error.
            return np.full_like(K, -np.inf), np.zeros((*K.shape, self.n_dims))
        if not (directions := {entry.position: entry.directions() for entry in self._entries()}):
            return K, np.empty((*K.shape, 0))
        return K, np.array(_jacobian(kernel, X, directions))

    @_in_float64
    def diag(self, X: Any) -> np.ndarray:
        """The diagonal of the Gram matrix."""
        return np.array(km.diag(_on_host(self.kernel), X))

    def is_stationary(self) -> bool:
        """Whether the kernel is known to depend only on the difference of two points."""
        return traits_of(self.kernel).stationary

    @property
    @_in_float64
    def theta(self) -> np.ndarray:
        """The trained hyperparameters in one vector: logs, where they are positive."""
        return np.concatenate([np.zeros(0), *(entry.theta for entry in self._entries())])

    @theta.setter
    @_in_float64
    def theta(self, theta: np.ndarray) -> None:
        entries = self._entries()
        ends = np.cumsum([0, *(len(entry.theta) for entry in entries)])
        if len(theta) != ends[-1]:
            raise ValueError(f"theta must have {ends[-1]} entries, got {len(theta)}.")
        parts = np.split(np.asarray(theta, float), ends[1:])
        changes = {x.position: x.at(part) for x, part in zip(entries, parts, strict=False)}
        self.kernel, self._searched = _with_leaves(_on_host(self.kernel), changes), self._bounds()

    @property
    @_in_float64
    def bounds(self) -> np.ndarray:
        """Those of `theta`: a mark's, or else 1e-5 to 1e5 for a positive value.

        A real value may move any distance. Its bounds only say where restarts are drawn: within
        11.5 times its size at the start, or within 11.5 if that is more.
        """
        return np.vstack([np.zeros((0, 2)), *self._bounds()])

    @property
    @_in_float64
    def hyperparameters(self) -> list[kernels.Hyperparameter]:
        """The trained hyperparameters, in the order of `theta`."""
        return [
            kernels.Hyperparameter(x.name, "numeric", np.exp(b) if x.is_log else b, len(x.theta))
            for x, b in zip(self._entries(), map(np.asarray, self._bounds()), strict=True)
        ]

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.kernel)

    @_in_float64
    def __eq__(self, other: object) -> bool:
        return isinstance(other, SklearnKernel) and bool(
            eqx.tree_equal(_on_host(self.kernel), _on_host(other.kernel))
        )

    def __repr__(self) -> str:
        return f"SklearnKernel({self.kernel})"


class KernelFeatures(
    _HoldsKernel, ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator
):
    """The features of `kernel`, as a transformer for pipelines.

    Args:
        kernel: any kernel. `fit` freezes it, so a Fisher information is computed once.
        rank: for a kernel without finitely many features, the number of Nystrom features, with
            their points chosen from the training data.
    """

    def __init__(self, kernel: km.Kernel, rank: int = 100):
        self.kernel = kernel
        self.rank = rank

    def __sklearn_clone__(self) -> Self:
        # The clone shares the kernel, which is immutable: a deep copy would lose its digits.
        stand_in = copy.copy(self)
        stand_in.kernel = None
        clone = BaseEstimator.__sklearn_clone__(stand_in)
        clone.kernel = self.kernel
        return clone

    def _read(self, X: Any, reset: bool) -> Any:
        if isinstance(X, tuple | dict):
            batch = as_batch(X)
        else:
            # A frame goes on whole: kmjax reads it by column name, and ignores unused columns.
            is_whole = column_names(X) is not None
            X = X if is_whole or not np.ma.is_masked(X) else to_array(X)
            batch = as_batch(validate_data(self, X, reset=reset, skip_check_array=is_whole))
        if reset:
            self._example = jax.tree.map(np.asarray, take(batch, slice(1)))
        return match(batch, self._example)

    @_in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Do the kernel's set-up work."""
        X, kernel = self._read(X, reset=True), _on_host(as_kernel(self.kernel))
        if not traits_of(kernel).use_features:
            kernel = km.nystrom(kernel, X, self.rank)
        self.kernel_ = _on_host(km.freeze(kernel))
        self._n_features_out = km.features(self.kernel_, self._example).shape[1]
        return self

    @_in_float64
    def transform(self, X: Any) -> np.ndarray:
        """The (n, m) features."""
        check_is_fitted(self)
        return np.array(km.features(self.kernel_, self._read(X, reset=False)))
