"""Rao's score test."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import chi2

from kmjax.core.batches import as_batch
from kmjax.core.kernel import Kernel, as_kernel, ready
from kmjax.core.parameters import require_domains, unwrap
from kmjax.density.fisher import Fisher
from kmjax.density.whitened import Whitened, whitened
from kmjax.numerics.checks import operation, require
from kmjax.numerics.tiling import count


class ScoreTest(NamedTuple):
    """The statistic, its degrees of freedom, and the chi-squared p-value."""

    statistic: Array
    df: Array
    pvalue: Array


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
    return _score_test(as_kernel(k), batch, None if df is None else jnp.asarray(df))


@operation
def _score_test(k: Kernel, X: Any, df: Array | None) -> ScoreTest:
    require_domains(k)
    prepared = whitened(*unwrap(k).parts()) if isinstance(k, Fisher) else ready(k)
    if not isinstance(prepared, Whitened) or prepared.rank is None:
        raise TypeError(f"score_test needs a km.Fisher kernel, got {type(k).__name__}.")
    if prepared.approximate:
        raise ValueError(
            "The statistic is chi-squared only with the full information. Build the kernel "
            'without damping or structure="diagonal".'
        )
    rank = prepared.rank.astype(int)
    df = rank if df is None else df
    require(df <= rank, "df is {}, but the information has rank {}.", df, rank)
    statistic = jnp.sum(prepared.embed(X).sum(axis=0) ** 2) / count(X)
    return ScoreTest(statistic, df, chi2.sf(statistic, df))
