"""Rao's score test."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import chi2

from kmjax._runtime.checks import checked, require
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, as_batch
from kmjax.fisher.kernel import ReadyFisher, fisher_in, problem_of, ready
from kmjax.kernel import Kernel, plan_of


class ScoreTest(NamedTuple):
    """The statistic, its degrees of freedom, and the chi-squared p-value."""

    statistic: Array
    df: Array
    pvalue: Array


@checked
def score_test(k: Kernel, X: Any, df: int | None = None) -> ScoreTest:
    """Rao's test that the sample `X` comes from the model of the Fisher kernel `k`, at its theta.

    The statistic is the sum of the Gram matrix over the number of points.

    Args:
        k: a `km.Fisher` kernel, frozen or not, with the full and undamped information. If that
            is `Conditional`, its covariates should be those of `X`.
        X: the sample.
        df: the degrees of freedom, by default the rank of the information. If part of theta was
            fitted to `X`, pass the number of parameters that were not.
    """
    if df is not None and not (isinstance(df, numbers.Real | Array) and df > 0):
        raise ValueError(f"df must be a positive number, got {df!r}.")
    if not count(batch := as_batch(X)):
        raise ValueError("score_test needs at least one point.")
    problem = problem_of(fisher := fisher_in(k, "score_test"))
    if problem.damped or problem.structure != "full":
        raise ValueError(
            "The statistic is chi-squared only with the full information. Build the kernel "
            'without damping or structure="diagonal".'
        )
    return _score_test(ready(fisher), batch, None if df is None else jnp.asarray(df))


@float64_operation
def _score_test(k: ReadyFisher, X: Batch, df: Array | None) -> ScoreTest:
    plan, rank = plan_of(k), k.information.value.findings.rank.astype(int)
    df = rank if df is None else df
    require(df <= rank, "df is {}, but the information has rank {}.", df, rank)
    statistic = jnp.sum(plan.features(plan.embed(X)).sum(axis=0) ** 2) / count(X)
    return ScoreTest(statistic, df, chi2.sf(statistic, df))
