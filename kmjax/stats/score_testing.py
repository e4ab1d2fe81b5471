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
from kmjax._runtime.host import namespace
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide
from kmjax._runtime.small import small_operation
from kmjax.fisher.kernel import fisher_in, problem_of
from kmjax.fisher.problem import Problem
from kmjax.fisher.samples import Sample
from kmjax.fisher.sources.sampled import Sampled
from kmjax.kernel import Kernel
from kmjax.stats.studies import LEAST_PART, Inverse, Study, study_of

# With fewer draws than this for each parameter, the error in a sampled information shows in the
# level of the test.
_AMPLE_DRAWS = 100


class ScoreTest(NamedTuple):
    """The statistic, its degrees of freedom, and the p-value."""

    statistic: Array
    df: Array
    pvalue: Array


@checked
def score_test(
    k: Kernel, X: Any, df: int | None = None, *, tested: Any = None, weights: Any = None
) -> ScoreTest:
    """Rao's test that the sample `X` comes from the model of the Fisher kernel `k`, at its theta.

    With all of theta tested, the statistic is the sum of the Gram matrix over the number of points.

    Args:
        k: a `km.Fisher` kernel, frozen or not, with the full and undamped information.
        X: the sample. A `Conditional` information is taken at its covariates.
        df: the degrees of freedom, by default the number of directions that are tested.
        tested: a list of theta's top-level keys, or booleans shaped like theta. The other entries
            are nuisance, which should have been fitted to `X`, and are projected out of the score.
            A `Fixed` entry is taken as known, unless it is named here.
        weights: how many times each point occurs.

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
    study, choice = study_for_test(k, X, weights, tested, "score_test")
    problem = study.problem
    if df is not None and not all(x.trained for x in problem.model.freedoms):
        raise ValueError(
            "df does not say whether the Fixed entries of theta are known or are to be tested. "
            "Name the entries to test in tested=, from which df follows."
        )
    rows, inverse = study.sample(), study.inverse("score_test")
    draws = problem.source.num_points() if isinstance(problem.source.support, Sampled) else None
    few = draws if draws is not None and draws < _AMPLE_DRAWS * problem.model.size else None
    rows = Wide(rows.value._replace(points=None))
    statistic = _statistic(inverse, rows, df, choice, _inflation(problem, study.total))
    return _with_pvalue(statistic, few)


class Choice(NamedTuple):
    """Flags for the entries of theta that are tested, and for the `Fixed` ones that are not."""

    tested: Any
    known: Any


def study_for_test(
    k: Kernel, X: Any, weights: Any, tested: Any, who: str
) -> tuple[Study, Choice | None]:
    """The study in which the `tested` entries have scores, whether or not they are `Fixed`."""
    if tested is None:
        return study_of(k, X, weights, who), None
    model = problem_of(fisher_in(k, who)).model
    flags, sizes = (
        _as_flags(model.parameters, tested),
        [x.size for x in jax.tree.leaves(model.parameters)],
    )
    is_fixed = np.repeat([not x.trained for x in model.freedoms], sizes)
    leaves = [bool(part.any()) for part in np.split(flags, np.cumsum(sizes)[:-1])]
    return study_of(k, X, weights, who, leaves), Choice(flags, is_fixed & ~flags)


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
        is_like_mask = isinstance(tested, np.ndarray) and len(own) == 2 and set(keys) == {0, 1}
        if is_like_mask or len(set(keys)) < len(keys):
            raise ValueError(
                f"tested is {tested!r:.60}, which looks like a mask, but whole numbers are read as "
                "positions. Give booleans for a mask, or a list that has each position once."
            )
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


@small_operation
def _statistic(
    inverse: Wide[Inverse], rows: Wide[Sample], df: Any, choice: Choice | None, inflation: Array
) -> Wide[tuple[Array, Array, Array]]:
    """The statistic, its degrees of freedom, and the rank of the information."""
    weights, rank = rows.value.weights, inverse.value.rank.astype(int)
    total, directions = weights @ inverse.value.whiten(rows.value.scores), rank
    if choice is not None:
        projection, directions = _efficient(inverse.value, choice)
        total = projection @ total
    df = directions if df is None else namespace(total).asarray(df)
    require(df <= rank, "df is {}, but the information has rank {}.", df, rank)
    return Wide((total @ total / weights.sum() / inflation, df, rank))


@float64_operation
def _with_pvalue(found: Wide[tuple[Array, Array, Array]], draws: int | None) -> ScoreTest:
    statistic, df, rank = found.value
    if draws is None:
        return ScoreTest(statistic, df, chi2.sf(statistic, df))
    # With an information from few draws, the statistic has Hotelling's distribution.
    return ScoreTest(
        statistic, df, betainc((draws - rank + 1) / 2, df / 2, draws / (draws + statistic))
    )


def _efficient(inverse: Inverse, choice: Choice) -> tuple[Array, Array]:
    """Onto the part of a whitened score that the nuisance cannot explain, and its dimension."""
    unit, _, redundant = inverse.at_unit_diagonal()
    outer = _beyond_others(unit, redundant, choice.tested | choice.known)
    known = _beyond_others(unit, redundant, choice.known)
    dimension = (outer - known).trace().round().astype(int)
    require(dimension > 0, "The tested entries of theta are redundant beside the others.")
    return outer - known, dimension


def span_of(inverse: Inverse, entries: Any) -> Array:
    """The projection onto what the scores of these `entries` of theta span, once whitened."""
    unit, _, redundant = inverse.at_unit_diagonal()
    whole = _beyond_others(unit, redundant, entries | ~entries)
    return whole - _beyond_others(unit, redundant, ~entries)


def _beyond_others(unit: Array, redundant: Array, entries: Array) -> Array:
    """The projection onto what only these `entries` of theta explain of a whitened score.

    That is spanned by the whitener's rows for those combinations of them that the model identifies.
    """
    xp = namespace(unit)
    vectors, parts, _ = xp.linalg.svd(entries[:, None] * redundant)
    confounded = vectors * (parts > LEAST_PART)
    keep = xp.diag(entries) - confounded @ confounded.T
    # The lower block fills in the columns that are not kept, so that the matrix has full rank.
    basis = xp.linalg.qr(xp.vstack([unit.T @ keep, xp.eye(len(keep)) - keep]))[0][: len(keep)]
    return basis @ basis.T


def _inflation(problem: Problem, n: Any) -> Any:
    """How much the variance of the mean of n scores grows if their centre is a mean of draws."""
    if problem.normalized or not isinstance(sampled := problem.source.support, Sampled):
        return 1.0
    draws = sampled.num_samples
    return (draws + 1) / (draws - 1) if problem.centres_each_point else 1 + n / draws
