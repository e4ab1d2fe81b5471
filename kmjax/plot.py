"""Pictures of kernels. Each function draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import jax
import numpy as np
from jax import Array

import kmjax as km
from kmjax._runtime.precision import epsilon
from kmjax.data.labels import require_same_index
from kmjax.extras import needs
from kmjax.fit.fitting import Fit
from kmjax.gp.regression import Posterior

with needs("plot"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

__all__ = ["draws", "embedding", "gram", "history", "posterior", "profile", "spectrum"]


def _axes(ax: Axes | None, **labels: str) -> Axes:
    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(**labels)
    return ax


def _matrix(k: km.Kernel, X: Any) -> np.ndarray:
    K = np.asarray(km.gram(k, X), float)
    if not K.size or not np.isfinite(K).all():
        raise ValueError("There is nothing to draw: X is empty, or the kernel is not finite on it.")
    return K


def _classes(labels: Any, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and the position of each point's among them."""
    if np.shape(labels) != (n,):
        raise ValueError(
            f"labels must have one entry for each of {n} points, got {np.shape(labels)}."
        )
    return np.unique(np.asarray(labels), return_inverse=True)


def _grid(x: Any) -> np.ndarray:
    x = np.linspace(-4, 4, 401) if x is None else np.asarray(x)
    if x.shape[1:] not in ((), (1,)):
        raise ValueError(f"x must be scalar points for the horizontal axis, got shape {x.shape}.")
    return np.sort(x, axis=0)


def gram(k: km.Kernel, X: Any, labels: Any = None, *, ax: Axes | None = None) -> Axes:
    """The Gram matrix as a heat map, with the points sorted by `labels` if given."""
    require_same_index(X=X, labels=labels)
    K = _matrix(k, X)
    if labels is not None:
        names, classes = _classes(labels, len(K))
        order = np.argsort(classes, kind="stable")
        K = K[np.ix_(order, order)]
    # A few large entries, as on a Fisher kernel's diagonal, would wash out all others.
    limit = np.quantile(np.abs(K), 0.99) or np.abs(K).max() or 1
    colours: Any = (
        {"cmap": "RdBu_r", "vmin": -limit} if K.min() < 0 else {"cmap": "Reds", "vmin": 0}
    )
    ax = _axes(ax)
    image = ax.imshow(K, vmax=limit, **colours)
    ax.figure.colorbar(
        image, ax=ax, label="k(s, t)", extend="max" if K.max() > limit else "neither"
    )
    if labels is not None:
        sizes = np.bincount(classes)
        ends = np.cumsum(sizes) - 0.5
        for axis, line in (ax.xaxis, ax.axvline), (ax.yaxis, ax.axhline):
            axis.set_ticks(ends - sizes / 2, [str(name) for name in names])
            for end in ends[:-1]:
                line(end, color="0.3", linewidth=0.5)
    return ax


def profile(
    k: km.Kernel, x: Any = None, at: float = 0.0, *, ax: Axes | None = None, **style: Any
) -> Axes:
    """`k(x, at)` against the scalar points `x`, by default -4 to 4. `style` goes to `ax.plot`."""
    x = _grid(x)
    values = km.gram(k, x, np.full((1, *x.shape[1:]), at))
    ax = _axes(ax, xlabel="x", ylabel=f"k(x, {at:g})")
    ax.plot(x, values, **style)
    return ax


def draws(
    k: km.Kernel,
    x: Any = None,
    key: Array | None = None,
    number: int = 5,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Functions drawn from the Gaussian process with covariance `k`, at the scalar points `x`."""
    x = _grid(x)
    values, vectors = np.linalg.eigh(_matrix(k, x))
    noise = jax.random.normal(jax.random.key(0) if key is None else key, (len(x), number))
    ax = _axes(ax, xlabel="x", ylabel="f(x)")
    ax.plot(x, vectors * np.sqrt(_resolved(values)) @ np.asarray(noise), linewidth=1)
    return ax


def posterior(
    posterior: Posterior,
    x: Any = None,
    key: Array | None = None,
    number: int = 3,
    *,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """The mean of a result of `km.regress` at the scalar points `x`, in a 95% band without noise.

    With a `key`, `number` functions are drawn from it too. `style` goes to the mean's `ax.plot`.
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"Expected the result of km.regress, got {type(posterior).__name__}.")
    x = _grid(x)
    means = np.asarray(posterior.mean(x)).reshape(len(x), -1)
    variances = np.asarray(posterior.variance(x)).reshape(len(x), -1)
    reaches = np.broadcast_to(1.96 * np.sqrt(variances), means.shape)
    functions = np.empty((0, *means.shape)) if key is None else posterior.sample(key, x, number)
    functions = np.asarray(functions).reshape(len(functions), *means.shape)
    ax = _axes(ax, xlabel="x", ylabel="f(x)")
    for mean, reach, drawn in zip(means.T, reaches.T, functions.T, strict=True):
        colour = ax.plot(x, mean, **style)[0].get_color()
        ax.fill_between(x.ravel(), mean - reach, mean + reach, color=colour, alpha=0.2, linewidth=0)
        ax.plot(x, drawn, color=colour, linewidth=0.5)
    return ax


def _resolved(eigenvalues: np.ndarray) -> np.ndarray:
    """The eigenvalues, with 0 for those that are round-off."""
    return np.where(eigenvalues > 2 * epsilon() * eigenvalues.max(), eigenvalues, 0)


def spectrum(k: km.Kernel, X: Any, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The eigenvalues of the Gram matrix, largest first, down to round-off."""
    values = _resolved(np.linalg.eigvalsh(_matrix(k, X)))[::-1]
    values = values[values > 0]
    ax = _axes(ax, xlabel="rank", ylabel="eigenvalue")
    ax.semilogy(np.arange(len(values)) + 1, values, **({"marker": "."} | style))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def embedding(k: km.Kernel, X: Any, labels: Any = None, *, ax: Axes | None = None) -> Axes:
    """The points on their first two kernel principal components, coloured by `labels` if given."""
    require_same_index(X=X, labels=labels)
    K = _matrix(k, X)
    if len(K) < 2:
        raise ValueError("An embedding needs at least two points.")
    values, vectors = np.linalg.eigh(K - K.mean(axis=0) - K.mean(axis=1)[:, None] + K.mean())
    x, y = (vectors * np.sqrt(_resolved(values))).T[[-1, -2]]
    names, classes = _classes(np.zeros(len(K)) if labels is None else labels, len(K))
    ax = _axes(ax, xlabel="first component", ylabel="second component")
    if len(names) > 10 and np.issubdtype(names.dtype, np.number):
        ax.figure.colorbar(ax.scatter(x, y, c=names[classes], s=14), ax=ax)
        return ax
    for i, name in enumerate(names):
        ax.scatter(
            x[classes == i], y[classes == i], s=14, marker="os^D"[i // 10 % 4], label=str(name)
        )
    if labels is not None:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def history(result: Fit, *, ax: Axes | None = None, **style: Any) -> Axes:
    """The loss at each step of the result of `km.fit`."""
    ax = _axes(ax, xlabel="step", ylabel="loss")
    ax.plot(result.history, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax
