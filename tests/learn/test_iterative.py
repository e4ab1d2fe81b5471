"""The matrix-free method, against the direct one."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kmjax as km

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 2))
Y = np.sin(2 * X) + 0.3 * RNG.normal(size=(300, 2))
KERNEL = 2.0 * km.Matern(0.8)
ROUGH = km.Iterative(rank=30, probes=200)


def evidence(lengthscale, noise, method):
    return km.log_marginal_likelihood(2.0 * km.Matern(lengthscale), X, Y, noise, method=method)


@pytest.mark.slow
def test_regression(precision):
    fits = [km.regress(KERNEL, X, Y, 0.1, method=method) for method in (ROUGH, "direct")]
    points = np.r_[X[:70] / 2, [[np.nan, 0]]]
    assert_allclose(*(fit.mean(points) for fit in fits), atol=precision(2e-4, 1e-9))
    assert_allclose(*(fit.variance(points) for fit in fits), atol=precision(2e-4, 1e-9))


@pytest.mark.slow
def test_value_and_gradient_are_right_to_sampling_error(precision):
    both = jax.value_and_grad(evidence, (0, 1))
    (value, gradient), (exact, slope) = both(0.8, 0.1, ROUGH), both(0.8, 0.1, "direct")
    assert_allclose(value, exact, atol=4)
    assert_allclose(gradient, slope, rtol=0.03)


@pytest.mark.slow
def test_second_derivative():
    second = jax.jacfwd(jax.grad(evidence, 1), 1)
    assert_allclose(second(0.8, 0.1, ROUGH), second(0.8, 0.1, "direct"), rtol=0.03)


@pytest.mark.slow
def test_a_full_preconditioner_leaves_no_sampling_error():
    found, exact = (
        km.log_marginal_likelihood(KERNEL, X[:20], Y[:20], 0.1, method=method)
        for method in ("iterative", "direct")
    )
    assert_allclose(found, exact, rtol=1e-10)


@pytest.mark.slow
def test_what_has_not_converged_is_an_error():
    with pytest.raises(ValueError, match="not settled after 4 Lanczos steps"):
        evidence(0.8, 1e-3, km.Iterative(rank=2, lanczos_steps=4, max_steps=10_000))
    posterior = km.regress(KERNEL, X, 0 * Y, 1e-3, method=km.Iterative(rank=2, max_steps=2))
    with pytest.raises(ValueError, match="did not converge"):
        posterior.variance(X[:2])
    with pytest.raises(ValueError, match="method must be"):
        evidence(0.8, 0.1, "cg")
