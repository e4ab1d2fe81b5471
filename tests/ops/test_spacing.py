import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import kmjax as km

rng = np.random.default_rng(0)


@pytest.mark.parametrize("n", [2, pytest.param(7, marks=pytest.mark.slow), 40])
def test_equals_scipy_far_from_the_origin(n, float32):
    X = 1.7e9 + rng.normal(size=(n, 3))
    assert_allclose(km.median_distance(pd.DataFrame(X)), np.median(pdist(X)), rtol=2e-5)


def test_coinciding_points():
    assert km.median_distance([0.0, 0, 0, 0, 3]) == 3
    for X, message in ([1.0] * 5, "all the same"), ([1, 2, 3, 4, np.nan], "row 4"), ([1], "two"):
        with pytest.raises(ValueError, match=message):
            km.median_distance(X)


@pytest.mark.slow
def test_many_sorted_points_in_bounded_memory(float32):
    X = np.sort(rng.uniform(size=300_000))
    assert_allclose(km.median_distance(X), 1 - 0.5**0.5, rtol=3e-3)
    compiled = jax.jit(km.median_distance).lower(jax.ShapeDtypeStruct((10**6, 64), "float32"))
    assert compiled.compile().memory_analysis().temp_size_in_bytes < 2e8


@pytest.mark.slow
def test_sampled_pairs_of_grouped_rows_and_the_gradient(precision):
    X = np.sort(rng.normal(size=(3000, 5)), axis=0) + rng.normal(size=(3000, 5))
    scaled = lambda scale: km.median_distance(scale * X)
    assert_allclose(jax.value_and_grad(scaled)(1.0), np.median(pdist(X)), rtol=3e-3)
