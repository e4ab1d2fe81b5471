"""Rao's score test."""

import numbers
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc
from jax.scipy.stats import chi2

from kmjax._runtime.checks import checked, require
from kmjax._runtime.holding import PyTree
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch
from kmjax.fisher.kernel import ReadyFisher, fisher_in, problem_of
from kmjax.fisher.problem import Problem
from kmjax.fisher.sources.sampled import Sampled
from kmjax.kernel import Kernel
from kmjax.stats.inference import LEAST_PART, on_sample, unit_whitener, whitened_scores

# With fewer draws than this for each parameter, the error in a sampled information shows in the
# level of the test.
_AMPLE_DRAWS = 100


class ScoreTest(NamedTuple):
    """The statistic, its degrees of freedom, and the p-value."""

    statistic: Array
    df: Array
    pvalue: Array


@checked
def score_test(k: Kernel, X: Any, df: int | None = None, *, tested: Any = None) -> ScoreTest:
    """Rao's test that the sample `X` comes from the model of the Fisher kernel `k`, at its theta.

    With all of theta tested, the statistic is the sum of the Gram matrix over the number of points.

    Args:
        k: a `km.Fisher` kernel, frozen or not, with the full and undamped information.
        X: the sample. A `Conditional` information is taken at its covariates.
        df: the degrees of freedom, by default the number of directions that are tested.
        tested: a list of theta's top-level keys, or booleans shaped like theta. The other entries
            are nuisance, which should have been fitted to `X`, and are projected out of the score.

    Examples:
        >>> coin = lambda logit, x: jax.nn.log_sigmoid((2 * x - 1) * logit)
        >>> test = km.score_test(km.Fisher(coin, 0.0, km.Finite([0, 1])), [1] * 60 + [0] * 40)
        >>> round(float(test.statistic), 4), round(float(test.pvalue), 4)
        (4.0, 0.0455)
    """
    if df is not None and not (isinstance(df, numbers.Real | Array) and df > 0):
        raise ValueError(f"df must be a positive number, got {df!r}.")
    if df is not None and tested is not None:
        raise ValueError("Give tested or df, not both: df follows from tested.")
    theta = problem_of(fisher_in(k, "score_test")).model.parameters
    chosen = None if tested is None else jnp.asarray(_as_flags(theta, tested))
    return _score_test(
        *on_sample(k, X, "score_test"), None if df is None else jnp.asarray(df), chosen
    )


def _children(tree: PyTree) -> dict[Any, PyTree]:
    """The top-level parts of a pytree by key, by name or by position."""
    if eqx.is_array(tree):
        return dict(enumerate(tree)) if tree.ndim else {}
    parts = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    label = lambda key: next(
        getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)
    )
    return {label(key): part for (key,), part in parts}


def _is_flag(x: Any) -> bool:
    return isinstance(x, bool) or (getattr(x, "dtype", None) == np.bool and not x.ndim)


def _as_flags(theta: PyTree, tested: Any) -> np.ndarray:
    """`tested` as one boolean for each parameter, in `ravel_pytree` order."""
    tested = [tested] if isinstance(tested, str) else tested
    keys = list(tested) if isinstance(tested, list | tuple | set | range | np.ndarray) else []
    if keys and all(isinstance(key, str | numbers.Integral) and not _is_flag(key) for key in keys):
        own = list(_children(theta))
        if unknown := [key for key in keys if key not in own]:
            raise ValueError(f"tested names {unknown[0]!r}, but the keys of theta are {own}.")
        flags = [np.full(_size(part), key in keys) for key, part in _children(theta).items()]
    else:
        flags = [_spread(theta, tested)]
    if not (joined := np.concatenate(flags)).any():
        raise ValueError("tested chooses no entry of theta.")
    return joined


def _size(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _spread(theta: PyTree, flags: Any) -> np.ndarray:
    """Booleans shaped like theta, as a vector. One boolean stands for a whole part."""
    if _is_flag(flags) or not _size(theta):
        return np.full(_size(theta), bool(_size(theta) and flags))
    if eqx.is_array(theta):
        array = np.asarray(flags)
        if array.dtype == bool and array.shape == theta.shape:
            return array.ravel()
    elif (
        not jax.tree_util.all_leaves([flags]) and _children(flags).keys() == _children(theta).keys()
    ):
        given = _children(flags)
        return np.concatenate([_spread(part, given[key]) for key, part in _children(theta).items()])
    raise ValueError(
        "tested must be a list of theta's top-level keys, or booleans shaped like theta, but "
        f"{flags!r:.60} does not fit the part shaped {jax.tree.map(jnp.shape, theta)}."
    )


@float64_operation
def _score_test(k: ReadyFisher, X: Batch, df: Array | None, tested: Array | None) -> ScoreTest:
    problem, rank = k.problem.value, k.information.value.findings.rank.astype(int)
    total, directions = whitened_scores(k, X).sum(axis=0), rank
    if tested is not None:
        total, directions = _efficient(k, total, tested)
        require(directions > 0, "The tested entries of theta are redundant beside the others.")
    df = directions if df is None else df
    require(df <= rank, "df is {}, but the information has rank {}.", df, rank)
    statistic = jnp.sum(total**2) / count(X) / _inflation(problem, count(X))
    draws = problem.source.num_points() or 0
    if (
        not isinstance(problem.source.support, Sampled)
        or draws >= _AMPLE_DRAWS * problem.model.size
    ):
        return ScoreTest(statistic, df, chi2.sf(statistic, df))
    # With an information from few draws, the statistic has Hotelling's distribution.
    return ScoreTest(
        statistic, df, betainc((draws - rank + 1) / 2, df / 2, draws / (draws + statistic))
    )


def _efficient(k: ReadyFisher, total: Array, tested: Array) -> tuple[Array, Array]:
    """The part of a whitened score that the nuisance cannot explain, and its dimension.

    That part is spanned by the whitener's rows for the combinations of tested entries that the
    model identifies.
    """
    unit, _, redundant = unit_whitener(k)
    vectors, parts, _ = jnp.linalg.svd(tested[:, None] * redundant)
    confounded = vectors * (parts > LEAST_PART)
    keep = jnp.diag(tested) - confounded @ confounded.T
    # The lower block fills in the columns that are not kept, so that the matrix has full rank.
    basis = jnp.linalg.qr(jnp.vstack([unit.T @ keep, jnp.eye(len(keep)) - keep]))[0]
    return total @ basis[: len(keep)], jnp.round(jnp.trace(keep)).astype(int)


def _inflation(problem: Problem, n: int) -> float:
    """How much the variance of the mean of n scores grows if their centre is a mean of draws."""
    if problem.normalized or not isinstance(sampled := problem.source.support, Sampled):
        return 1.0
    draws = sampled.num_samples
    return (draws + 1) / (draws - 1) if problem.centres_each_point else 1 + n / draws
