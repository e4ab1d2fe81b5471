import jax
import numpy as np
import pandas as pd
import pytest

from kmjax.data.points import vectors
from kmjax.data.weights import frequency_weights, weighted_batch


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2, 1], "-2 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([1, 1], "each of the 3 points"),
        (2.0, "each of the 3 points"),
        ([0, 0, 0], "All weights are 0"),
        (pd.Series([1, 2, 3], index=[2, 1, 0]), "indexes of X and weights differ"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=message):
        frequency_weights(weights, pd.Series([0.1, 0.2, 0.3]))


def test_a_row_of_weight_zero_may_hold_anything(precision):
    x = np.array([np.nan, 2.0, 3.0])
    batch, weights = weighted_batch((pd.DataFrame({"x": x}), pd.Series(x), x), [False, True, True])
    np.testing.assert_array_equal(weights @ vectors(batch), [5, 5, 5])

    @jax.jit
    def total(weights):
        batch, weights = weighted_batch(x, weights)
        return weights @ vectors(batch)

    assert total(np.array([0.0, 1, 2])) == 8
    assert np.isnan(total(np.array([0.0, -1, 2])))
