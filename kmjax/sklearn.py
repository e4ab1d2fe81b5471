"""kmjax kernels in scikit-learn.

Both classes compute in float64, as scikit-learn does, whatever JAX's precision setting. Worker
processes do not inherit that setting, and would otherwise give other numbers.
"""

import collections
import copy
import functools
import re
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

import kmjax as km
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import floats, unrounded
from kmjax._runtime.tiling import take
from kmjax.data.batches import as_batch
from kmjax.extras import needs
from kmjax.kernel import as_kernel, traits_of
from kmjax.learn.free import split, to_free
from kmjax.params.domains import leaves, require_domains

with needs("sklearn"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.gaussian_process import kernels
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["KernelFeatures", "SklearnKernel"]


def _in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return call


def _on_host(kernel: Any) -> Any:
    """`kernel` with NumPy leaves, which keep their digits in a process that has x64 off."""
    return jax.tree.map(
        lambda x: np.asarray(unrounded(x)) if eqx.is_inexact_array(x) else x, kernel
    )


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
        values = jax.tree.leaves(self.kernel)
        if deep and isinstance(self.kernel, km.Kernel):
            params |= {name: np.asarray(values[i])[()] for name, i in _names(self.kernel).items()}
        return params

    @_in_float64
    def set_params(self, **params: Any) -> Self:
        """Set what `get_params` names."""
        for name in self.get_params(deep=False).keys() & params.keys():
            setattr(self, name, params.pop(name))
        values, structure = jax.tree.flatten(self.kernel)
        names = _names(self.kernel)
        for name, value in params.items():
            if name not in names:
                raise ValueError(f"Invalid parameter {name!r}. Choose from {[*self.get_params()]}.")
            values[names[name]] = np.asarray(value, float)
        if any(not np.array_equal(value, self.get_params()[n]) for n, value in params.items()):
            _check_domains(kernel := jax.tree.unflatten(structure, values))
            self.kernel = kernel
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernel": _on_host(self.kernel)}


@eqx.filter_jit
def _jacobian(kernel: km.Kernel, X: Any) -> Array:
    vector, constrain = km.unconstrain(kernel)
    return jax.jacfwd(lambda vector: km.gram(constrain(vector), X))(vector)


class SklearnKernel(_HoldsKernel, kernels.Kernel):
    """The Gram matrices of `kernel`, as the `kernel` argument of a scikit-learn estimator.

    It serves `SVC`, `KernelRidge`, `KernelPCA`, `Nystroem` and `GaussianProcessRegressor`, whose
    optimiser gets its gradients from JAX. `get_params()` lists the names for a grid search.
    """

    def __init__(self, kernel: km.Kernel):
        self.kernel = kernel

    @_in_float64
    def __call__(self, X: Any, Y: Any = None, eval_gradient: bool = False) -> Any:
        """The Gram matrix and, if `eval_gradient`, its (n, n, p) derivatives in `theta`."""
        K = np.array(km.gram(self.kernel, X, Y))
        if not eval_gradient:
            return K
        if Y is not None:
            raise ValueError("The gradient can be evaluated only when Y is None.")
        if not self.n_dims:
            return K, np.empty((*K.shape, 0))
        return K, np.array(_jacobian(self.kernel, as_batch(X)))

    @_in_float64
    def diag(self, X: Any) -> np.ndarray:
        """The diagonal of the Gram matrix."""
        return np.array(km.diag(self.kernel, X))

    def is_stationary(self) -> bool:
        """Whether the kernel is known to depend only on the difference of two points."""
        return traits_of(self.kernel).stationary

    @property
    @_in_float64
    def theta(self) -> np.ndarray:
        """The trained hyperparameters as `km.unconstrain` gives them: logs, where positive."""
        return np.array(km.unconstrain(self.kernel)[0])

    @theta.setter
    @_in_float64
    def theta(self, theta: np.ndarray) -> None:
        self.kernel = _on_host(km.unconstrain(self.kernel)[1](floats(theta)))

    @property
    @_in_float64
    def bounds(self) -> np.ndarray:
        """Those of `theta`: a positive value stays within 1e-5 to 1e5, or near its start."""
        arrays = split(self.kernel)[0]
        limits = [np.log(1e5) if leaf.domain.bounded else np.inf for leaf in leaves(arrays)]
        reach = np.repeat(limits, [free.size for free in jax.tree.leaves(to_free(arrays))])
        far = np.abs(self.theta) > reach + 1e-6
        return np.where(far, self.theta, 0)[:, None] + np.outer(reach, [-1, 1])

    @property
    def hyperparameters(self) -> list[kernels.Hyperparameter]:
        """`theta` as one entry, in scikit-learn's description."""
        size = self.n_dims
        return [kernels.Hyperparameter("theta", "numeric", np.exp(self.bounds), size)] * bool(size)

    def __sklearn_clone__(self) -> Self:
        return copy.copy(self)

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

    def _read(self, X: Any, reset: bool) -> Any:
        if isinstance(X, tuple | dict):
            return X
        # A frame goes on whole: kmjax reads it by column name, and ignores unused columns.
        return validate_data(self, X, reset=reset, skip_check_array=hasattr(X, "columns"))

    @_in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Do the kernel's set-up work."""
        X, kernel = self._read(X, reset=True), as_kernel(self.kernel)
        if not traits_of(kernel).use_features:
            kernel = km.nystrom(kernel, X, self.rank)
        self.kernel_ = _on_host(km.freeze(kernel))
        self._n_features_out = km.features(self.kernel_, take(as_batch(X), slice(1))).shape[1]
        return self

    @_in_float64
    def transform(self, X: Any) -> np.ndarray:
        """The (n, m) features."""
        check_is_fitted(self)
        return np.array(km.features(self.kernel_, self._read(X, reset=False)))
