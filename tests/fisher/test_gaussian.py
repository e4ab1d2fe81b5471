"""The exact information of jointly Normal points, against the formula with its trace term."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

slow = pytest.mark.slow
THETA, TIMES = np.array([1.0, 0.5, 1.3, 0.8]), np.linspace(0, 5, 12)


def mean(theta, t):
    return theta[0] * jnp.exp(-theta[1] * t)


def covariance(theta, t):
    return theta[2] * jnp.exp(-jnp.abs(t - t[:, None]) / theta[3]) + theta[0] * jnp.eye(len(t))


def series(theta, point):
    t, y = point
    return stats.multivariate_normal.logpdf(y, mean(theta, t), covariance(theta, t))


def on_times(theta, y):
    return series(theta, (TIMES, y))


def formula(theta, t):
    inverse = jnp.linalg.inv(covariance(theta, t))
    m, C = jax.jacfwd(mean)(theta, t), jax.jacfwd(covariance)(theta, t)
    return m.T @ inverse @ m + jnp.einsum("ab,bci,cd,daj->ij", inverse, C, inverse, C) / 2


def test_a_matrix_of_independent_coordinates(precision):
    normal = lambda t, x: stats.norm.logpdf(x, t[0], t[1]).sum()
    with pytest.raises(TypeError, match="whole support"):
        km.information(km.Fisher(normal, [0, 1], (km.Gaussian(2), km.Finite([0]))))
    k = km.Fisher(normal, [1e6, 2], km.Gaussian((3, 4)))
    assert_allclose(km.information(k), [[3, 0], [0, 6]], atol=precision(1e-6, 1e-9))


@slow
def test_the_mean_and_the_covariance_move(tmp_path):
    k, expected = km.Fisher(on_times, THETA, km.Gaussian(12)), formula(THETA, TIMES)
    assert_allclose(km.information(k), expected, atol=1e-10)
    Y = np.random.default_rng(0).normal(size=(3, 12))
    S = km.score(on_times, THETA, Y)
    km.save(tmp_path / "k.npz", km.freeze(k))
    for kernel in k, km.load(tmp_path / "k.npz", k):
        assert_allclose(km.gram(kernel, Y), S @ np.linalg.solve(expected, S.T), rtol=1e-9)


@slow
def test_derivatives_in_theta_and_in_the_design(precision):
    def ours(theta, T):
        k = km.Fisher(series, theta, km.Conditional(T, km.Gaussian(12)))
        return jnp.linalg.slogdet(km.information(k))[1] + km.diag(k, (T, jnp.ones_like(T))).sum()

    def theirs(theta, T):
        matrix = jax.vmap(formula, (None, 0))(theta, T).mean(axis=0)
        S = jax.vmap(jax.grad(series), (None, 0))(theta, (T, jnp.ones_like(T)))
        return jnp.linalg.slogdet(matrix)[1] + jnp.sum(S.T * jnp.linalg.solve(matrix, S.T))

    T = np.stack([TIMES, TIMES**2 / 5])
    with jax.enable_x64(True):
        expected = jax.grad(theirs, (0, 1))(THETA, T)
    for found, right in zip(jax.jit(jax.grad(ours, (0, 1)))(THETA, T), expected, strict=True):
        assert_allclose(found, right, rtol=precision(1e-4, 1e-8), atol=precision(1e-4, 1e-9))


@slow
def test_padded_coordinates_drop_out(float32):
    def ragged(theta, point):
        (t, mask), y = point
        C = jnp.where(mask & mask[:, None], covariance(theta, t), jnp.eye(len(t)))
        return stats.multivariate_normal.logpdf((y - mean(theta, t)) * mask, 0 * t, C)

    times, weights = [TIMES[:3], TIMES, TIMES[::2]], np.array([1, 2, 5])
    k = km.Fisher(ragged, THETA, km.Conditional(km.pad(times), km.Gaussian(12), weights=weights))
    expected = sum(w * formula(THETA, t) for w, t in zip(weights, times, strict=True))
    assert_allclose(km.information(k), expected / 8, atol=1e-6)
    Y = km.pad([np.ones(len(t)) for t in times]).values
    assert_allclose(km.covariance(k, (km.pad(times), Y)), np.linalg.inv(expected), rtol=1e-4)


@slow
def test_redundant_parameters_and_a_missing_normaliser(float32):
    energy = lambda t, x: -t[0] * t[1] * jnp.sum(x**2) / 2
    with pytest.raises(ValueError, match="log-determinant"):
        km.information(km.Fisher(energy, [2, 3], km.Gaussian(5)))
    k = km.Fisher(energy, [2, 3], km.Gaussian(5), normalized=False)
    assert km.diagnose(k).rank == 1
    assert_allclose(km.diag(k, np.ones((1, 5))), (30 - 5) ** 2 / 10, rtol=1e-5)


@slow
@pytest.mark.parametrize(
    "log_density",
    [
        lambda m, x: stats.t.logpdf(x - m, 30).sum(),
        lambda m, x: stats.laplace.logpdf(x, m, 1e5).sum(),
        lambda m, x: -jnp.sum((x - m) ** 2) - jnp.abs(x[7] - m),
        lambda m, x: jnp.where(x > -3, stats.norm.logpdf(x, m), -jnp.inf).sum(),
        lambda m, x: jnp.sum((x - m) ** 2),
    ],
)
def test_a_log_density_that_is_not_normal_is_refused(float32, log_density):
    with pytest.raises(ValueError, match="quadratic in the point"):
        km.information(km.Fisher(log_density, 0.5, km.Gaussian(50)))
