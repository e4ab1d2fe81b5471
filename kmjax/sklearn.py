"""kmjax kernels in scikit-learn.

All classes compute in float64, as scikit-learn does, whatever JAX's precision setting. Worker
processes do not inherit that setting, and would otherwise give other numbers.
"""

import collections
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kmjax as km
from kmjax._runtime.operations import operation
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import tangent_only
from kmjax.data.batches import Batch, Padded, as_batch, as_batches, match
from kmjax.data.labels import require_same_index, require_unlabelled
from kmjax.data.reading import column_names, to_array
from kmjax.extras import needs
from kmjax.kernel import as_kernel, traits_of
from kmjax.params.charts import Chart, chart
from kmjax.params.domains import POSITIVE, REAL, Domain, Leaf, leaves, require_domains

with needs("sklearn"):
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClassNamePrefixFeaturesOutMixin,
        TransformerMixin,
    )
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.gaussian_process import kernels
    from sklearn.utils import assert_all_finite, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KernelClassifier", "KernelFeatures", "SklearnKernel"]

# Without bounds of its own, a positive value stays within this factor of 1, as in scikit-learn's
# kernels.
_REACH = 1e5
_LOG_REACH = np.log([1 / _REACH, _REACH])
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
    """`kernel` with NumPy leaves, which a process that has x64 off does not round."""

    def host(leaf: Leaf) -> Any:
        if not eqx.is_inexact_array(leaf.value):
            return leaf.value
        value = np.asarray(leaf.value)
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


class _RestartBox(np.ndarray):
    """The bounds of a kernel that has a real value: a finite box, or its `limits` if iterated over.

    scikit-learn has one `bounds` for two jobs. It draws restarts from its columns, which must be
    finite. SciPy reads it row by row as the limits of the search, and a real value has none. No
    finite box serves for that: the first step of L-BFGS-B goes to its corner, and stalls there.
    """

    limits: np.ndarray | None = None

    @staticmethod
    def of(box: np.ndarray, limits: np.ndarray | None) -> np.ndarray:
        if limits is None or np.array_equal(box, limits):
            return box
        bounds = box.view(_RestartBox)
        bounds.limits = limits
        return bounds

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self) if self.limits is None else self.limits)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is not np.vstack:
            return super().__array_function__(func, types, args, kwargs)
        # scikit-learn's sums and products of kernels stack the bounds of their parts.
        rows = [np.reshape(list(part), (-1, 2)) for part in args[0]]
        return _RestartBox.of(np.vstack([np.asarray(part) for part in args[0]]), np.vstack(rows))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _RestartBox.of, (np.asarray(self), self.limits)

    def __deepcopy__(self, memo: Any) -> Any:
        return _RestartBox.of(np.array(self), self.limits)


def _is_log(domain: Domain) -> bool:
    """Whether scikit-learn's `theta` holds the log of each entry of such a value."""
    above_zero = (domain.lower > 0) | (domain.lower == 0) & np.isinf(domain.upper)
    return not domain.is_joint and (domain.positive or bool(np.all(above_zero)))


def _chart(leaf: Leaf) -> Chart:
    """The coordinates of a leaf in `theta`. The optimiser itself keeps its bounds."""
    domain = leaf.domain if leaf.domain.is_joint else POSITIVE if _is_log(leaf.domain) else REAL
    return chart(leaf._replace(value=jnp.asarray(leaf.value, float), domain=domain))


def _coordinates(leaf: Leaf) -> np.ndarray:
    return np.ravel(_chart(leaf).free(1 / _REACH))


def _value_at(leaf: Leaf, theta: Any) -> Array:
    return (own := _chart(leaf)).natural(theta.reshape(own.shape))


def _limits(leaf: Leaf) -> np.ndarray:
    """The (size, 2) bounds on the coordinates of a leaf. Those of a log are always finite."""
    theta, domain = _coordinates(leaf), leaf.domain
    if domain.is_joint:
        return np.tile([-np.inf, np.inf], (len(theta), 1))
    own = np.stack(np.broadcast_arrays(domain.lower, domain.upper, leaf.value)[:2], axis=-1)
    if not _is_log(domain):
        return own.reshape(-1, 2)
    with np.errstate(divide="ignore"):
        logs = np.log(own.reshape(-1, 2))
    centres = np.where(np.abs(theta) > _LOG_REACH[1] + 1e-6, theta, 0)
    return np.where(np.isfinite(logs), logs, centres[:, None] + _LOG_REACH)


@eqx.filter_jit
def _jacobian(kernel: km.Kernel, X: Batch, thetas: dict[int, np.ndarray]) -> Array:
    """The derivatives of the Gram matrix in the coordinates of the leaves at some positions."""
    found = list(leaves(kernel))

    def gram(thetas: dict[int, Array]) -> Array:
        move = lambda leaf, theta: leaf.value + tangent_only(_value_at(leaf, theta))
        return km.gram(_with_leaves(kernel, {i: move(found[i], x) for i, x in thetas.items()}), X)

    return jnp.concatenate(jax.tree.leaves(jax.jacfwd(gram)(thetas)), axis=-1)


class SklearnKernel(_HoldsKernel, kernels.Kernel):
    """The Gram matrices of `kernel`, as the `kernel` argument of a scikit-learn estimator.

    It serves `SVC`, `KernelRidge`, `KernelPCA`, `Nystroem` and `GaussianProcessRegressor`, whose
    optimiser gets its gradients from JAX. `get_params()` lists the names for a grid search, and
    each is an attribute too.
    """

    kernel: Any = None
    # Once an optimiser has set `theta`, the bounds of its search. They do not follow `theta`.
    _searched: np.ndarray | None = None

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

    def _trained(self) -> dict[int, Leaf]:
        """The leaves that make up `theta`, by their positions."""
        found = leaves(_on_host(as_kernel(self.kernel)))
        return {i: leaf for i, leaf in enumerate(found) if leaf.trained}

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
            if self._searched is None:
                raise
            K = np.full((count(X), count(X)), np.nan)
        if self._searched is not None and not np.isfinite(K).all():
            # The optimiser counts a matrix that it cannot factor as an evidence of -inf. If it
            # ends on such a theta, the estimator's call without a gradient raises the error.
            return np.full_like(K, -np.inf), np.zeros((*K.shape, self.n_dims))
        if not (thetas := {i: _coordinates(leaf) for i, leaf in self._trained().items()}):
            return K, np.empty((*K.shape, 0))
        return K, np.array(_jacobian(kernel, X, thetas))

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
        return np.concatenate([np.zeros(0), *map(_coordinates, self._trained().values())])

    @theta.setter
    @_in_float64
    def theta(self, theta: np.ndarray) -> None:
        if len(theta) != len(present := self.theta):
            raise ValueError(f"theta must have {len(present)} entries, got {len(theta)}.")
        changes, rest = {}, np.asarray(theta, float)
        for i, leaf in self._trained().items():
            own, rest = np.split(rest, [len(old := _coordinates(leaf))])
            # A value that has not moved keeps every digit.
            if not np.array_equal(own, old):
                value = np.asarray(_value_at(leaf, own))
                changes[i] = value if leaf.domain.is_joint else _within(value, leaf.domain)
        self.kernel, self._searched = _with_leaves(_on_host(self.kernel), changes), self.bounds

    @property
    @_in_float64
    def bounds(self) -> np.ndarray:
        """Those of `theta`: a mark's, or else 1e-5 to 1e5 for a positive value.

        A real value may move any distance. Its bounds only say where restarts are drawn: within
        11.5 times its size at the start, or within 11.5 if that is more.
        """
        if self._searched is not None:
            return self._searched
        limits = np.vstack([np.zeros((0, 2)), *map(_limits, self._trained().values())])
        start = self.theta[:, None]
        box = start + _LOG_REACH * np.maximum(np.abs(start), 1)
        return _RestartBox.of(np.where(np.isfinite(limits), limits, box), limits)

    @property
    @_in_float64
    def hyperparameters(self) -> list[kernels.Hyperparameter]:
        """The trained hyperparameters, in the order of `theta`."""
        found, rest = [], np.asarray(self.bounds)
        for name, leaf in zip(_names(self.kernel), self._trained().values(), strict=True):
            own, rest = np.split(rest, [len(_coordinates(leaf))])
            bounds = np.exp(own) if _is_log(leaf.domain) else own
            found.append(kernels.Hyperparameter(name, "numeric", bounds, len(own)))
        return found

    def __sklearn_clone__(self) -> Self:
        return type(self)(self.kernel)

    @_in_float64
    def __eq__(self, other: object) -> bool:
        return isinstance(other, SklearnKernel) and bool(
            eqx.tree_equal(_on_host(self.kernel), _on_host(other.kernel))
        )

    def __repr__(self) -> str:
        return f"SklearnKernel({self.kernel})"


class _KernelEstimator(_HoldsKernel, BaseEstimator):
    """An estimator whose points are whatever its kernel takes."""

    def _read(self, X: Any, reset: bool) -> Any:
        if isinstance(X, tuple | dict | Padded):
            batch = as_batch(X)
        else:
            # A frame goes on whole: kmjax reads it by column name, and ignores unused columns.
            is_whole = column_names(X) is not None
            X = X if is_whole or not np.ma.is_masked(X) else to_array(X)
            batch = as_batch(validate_data(self, X, reset=reset, skip_check_array=is_whole))
        if reset:
            self._example = jax.tree.map(np.asarray, take(batch, slice(1)))
        return match(batch, self._example)


class KernelFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _KernelEstimator):
    """The features of `kernel`, as a transformer for pipelines.

    Args:
        kernel: any kernel. `fit` freezes it, so a Fisher information is computed once.
        rank: for a kernel without finitely many features, the number of Nystrom features, with
            their points chosen from the training data.
    """

    def __init__(self, kernel: km.Kernel, rank: int = 100):
        self.kernel = kernel
        self.rank = rank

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


class KernelClassifier(ClassifierMixin, _KernelEstimator):
    """`km.classify`, with the hyperparameters that maximise the evidence of the training data.

    After `fit` it has the learned `kernel_`, its `evidence_`, and the `posterior_`.

    Args:
        kernel: the start of the search. Give it a scale to learn, as in `1.0 * km.RBF()`.
        method: "direct", or `km.Inducing` points for many rows. Given points are trained too.
        steps: the most steps of `km.fit`. With 0 the kernel stays as it is.
        average: whether `predict_proba` averages over the posterior. Its mode is better calibrated
            where the classes are nearly separable.
    """

    def __init__(
        self,
        kernel: km.Kernel,
        method: Any = "direct",
        steps: int | None = None,
        average: bool = True,
    ):
        self.kernel = kernel
        self.method = method
        self.steps = steps
        self.average = average

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Learn the hyperparameters, and condition on the data."""
        require_same_index(X=X, y=y)
        X, y = self._read(X, reset=True), column_or_1d(y, warn=True)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        evidence = lambda kernel, method: km.log_marginal_likelihood(
            kernel, X, y, likelihood="categorical", method=method
        )
        model = _on_host(as_kernel(self.kernel)), self.method
        if self.steps != 0 and any(leaf.trained for leaf in leaves(model)):
            result = km.fit(
                lambda model: -evidence(*model), model, steps=self.steps, progress=False
            )
            if not result.converged:
                warnings.warn(result.reason, ConvergenceWarning, stacklevel=3)
            model = result.params
        self.kernel_, self.evidence_ = _on_host(model[0]), float(evidence(*model))
        self.posterior_ = km.classify(self.kernel_, X, y, method=model[1])
        self.classes_ = self.posterior_.classes
        return self

    @_in_float64
    def predict_proba(self, X: Any) -> np.ndarray:
        """The (n, c) probabilities of `classes_`."""
        check_is_fitted(self)
        X = self._read(X, reset=False)
        return np.array(self.posterior_.probabilities(X, average=self.average))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each point."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
