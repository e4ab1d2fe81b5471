"""The adaptive rules on integrands that are no statistical model, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import zeta

from kmjax._integrate.quadrature import count_rule, interval_rule


@jax.jit
def power_law(power, lower, upper):
    log_f = lambda x: power * jnp.log(jnp.abs(x)) + 500
    rule = interval_rule(log_f, lambda x: jnp.log(jnp.abs(x))[None], lower, upper)
    return jnp.exp(rule.log_weights + log_f(rule.nodes) - 500).sum(), rule


@pytest.mark.slow
@pytest.mark.parametrize(
    ("power", "lower", "upper", "integral"),
    [
        (-0.99, 0.0, 1.0, 100),
        (-0.5, -4.0, 9.0, 10),
        (-1.25, 1.0, np.inf, 4),
        (-2.0, -np.inf, -1e-20, 1e20),
        (0.0, 1e6, 1e6 + 1, 1),
    ],
)
def test_singularities_and_tails_at_any_bounds(power, lower, upper, integral):
    total, rule = power_law(power, lower, upper)
    assert_allclose([total, np.exp(rule.log_mass - 500)], integral, rtol=1e-8)
    assert rule.error < 1e-6
    assert ((lower < rule.nodes) & (rule.nodes < upper)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("power", "lower", "upper"), [(-1.0, 0.0, 1.0), (-1.0, 1.0, np.inf), (np.nan, 0.0, 1.0)]
)
def test_divergent_and_empty_integrals_are_flagged(power, lower, upper):
    assert power_law(power, lower, upper)[1].error > 1e-2


@jax.jit
def zipf(power):
    log_f = lambda k: -power * jnp.log(1.0 * k)
    rule = count_rule(log_f, lambda k: jnp.log(1.0 * k)[None])
    return jnp.exp(rule.log_weights + log_f(rule.nodes)).sum(), rule


@pytest.mark.slow
def test_sums_follow_a_heavy_tail_and_flag_divergence():
    total, rule = zipf(2.0)
    assert_allclose(total, zeta(2), rtol=1e-11)
    assert rule.error < 1e-9
    assert zipf(1.0)[1].error > 1e-2
