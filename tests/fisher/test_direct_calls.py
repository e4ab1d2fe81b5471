"""Direct calls, which share one compiled copy of the log-density."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from kmjax.data.batches import as_batch
from kmjax.density.model import build_model, hold_theta, pin_log_density
from kmjax.density.scorer import Scorer


def normal(mean, x):
    return -((x - mean) ** 2) / 2


def costly(mean, x):
    return jnp.mean(normal(mean, x) + jnp.zeros(5000))


@pytest.mark.parametrize("log_density", [normal, costly])
def test_the_scorer_takes_any_number_of_points(precision, log_density):
    scorer = Scorer(build_model(pin_log_density(log_density), hold_theta(0.1)), 100)
    for n in 1, 1024, 2500:
        x = np.linspace(-1, 2, n)
        log_probs, scores = scorer.scores(scorer.points(as_batch(x)))
        assert_allclose(log_probs, normal(0.1, x), atol=1e-13)
        assert_allclose(scores[:, 0], x - 0.1, atol=1e-13)


def test_an_error_counts_its_row_in_the_whole_batch():
    model = build_model(
        pin_log_density(lambda t, y: jax.nn.log_softmax(t)[y]), hold_theta(np.ones(2))
    )
    with pytest.raises(ValueError, match="row 2000 lies outside"):
        Scorer(model, 100).points(as_batch(np.r_[[0] * 2000, 2]))
