"""Near points, large offsets and extreme sizes, in float32, against float64 and closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = lambda *case: pytest.param(*case, marks=pytest.mark.slow)
GAPS = 10.0 ** np.array([-16, -12, -9, -8, -7, -6, -5, -4, -2, 0])
TIMES = 1.7e9 + 60 * np.arange(4)


class Gaussian(km.Kernel):
    def evaluate(self, s, t):
        return jnp.exp(-jnp.sum((s - t) ** 2) / 2)


class Cubic(km.Kernel):
    def evaluate(self, s, t):
        return (1 + s * t) ** 3


class SameBin(km.Kernel):
    def evaluate(self, s, t):
        return 1.0 * (jnp.floor(s) == jnp.floor(t))


gaussian = lambda u: -2 * np.expm1(-u * u / 2)


@pytest.mark.parametrize(
    ("build", "squares"),
    [
        slow(lambda: km.Bochner(lambda u: jnp.exp(-u @ u / 2)), gaussian),
        (Gaussian, gaussian),
        slow(lambda: km.Polya(lambda t: jnp.exp(-t)), lambda u: -2 * np.expm1(-u)),
        slow(
            lambda: km.Bochner(lambda u: jnp.exp(-(jnp.abs(u[0]) ** 1.5))),
            lambda u: -2 * np.expm1(-(u**1.5)),
        ),
        slow(
            lambda: km.Bochner(lambda u: jnp.sinc(u[0] / jnp.pi)),
            lambda u: np.where(u < 0.1, u * u / 3, 2 - 2 * np.sinc(u / np.pi)),
        ),
        slow(lambda: 4 * Gaussian() * km.RBF(), lambda u: -8 * np.expm1(-u * u)),
        slow(Cubic, lambda u: 3 * u**2 + 3 * u**4 + u**6),
        slow(SameBin, lambda u: 2.0 * (u >= 1)),
    ],
)
def test_distance_of_near_points(precision, build, squares):
    assert_allclose(km.distance(build(), [0.0], GAPS)[0], np.sqrt(squares(GAPS)), rtol=1e-4)


@pytest.mark.slow
def test_near_points_away_from_zero_and_their_gradient():
    found = km.distance(Cubic(), [1.0], 1 + GAPS[2:6])[0]
    assert_allclose(found, np.sqrt(48 * (GAPS[2:6] ** 2) * 0.5), rtol=1e-3)
    k = km.Bochner(lambda u: jnp.exp(-u @ u / 2), 2.0)
    slope = jax.jit(jax.grad(lambda k: km.distance(k, [0.0, 1e-7]).sum()))(k).lengthscale
    assert_allclose(slope, -2 * 1e-7 / 4, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "feature"),
    [
        (km.Linear, lambda t: t),
        slow(lambda: km.Linear([[4.0]]) + 1, lambda t: 2 * t),
        slow(lambda: km.FeatureMap(lambda t: t / 60), lambda t: t / 60),
        slow(lambda: km.Linear() ** 2, np.square),
    ],
)
def test_distance_at_unix_times(build, feature):
    expected = np.abs(feature(TIMES)[:, None] - feature(TIMES))
    assert_allclose(km.distance(build(), TIMES), expected, rtol=1e-6)
    assert_allclose(km.distance(build(), TIMES.astype(int)), expected, rtol=1e-6)


def test_change_point_at_a_unix_time():
    build = lambda at: km.change_point(km.Constant(1.0), km.Constant(0.0), at, 10.0)
    k, expected = build(1.7e9 + 90), expit((1.7e9 + 90 - TIMES) / 10) ** 2
    for same in k, km.freeze(k), pickle.loads(pickle.dumps(k)), build(km.Fixed(1_700_000_090)):
        assert_allclose(km.diag(same, TIMES), expected, rtol=1e-5)
    assert_allclose(jax.jit(lambda k: km.diag(k, TIMES))(k), expected, rtol=1e-5)
    assert_allclose(km.distance(k, TIMES)[0, 2], np.ptp(np.sqrt(expected[[0, 2]])), rtol=1e-5)
    with pytest.raises(ValueError, match="rounded too coarsely"):
        jax.grad(lambda at: km.diag(build(at), TIMES).sum())(1.7e9 + 90)


def pixels():
    rng = np.random.default_rng(0)
    return rng.uniform(0, 255, 64) + 0.1 * rng.normal(size=(5, 64))


def test_normalize_on_raw_pixels():
    X = pixels()
    expected = np.exp(-np.square(X[:, None] - X).sum(axis=2) / 2)
    assert_allclose(km.gram(km.normalize(km.exp(km.Linear()) + km.RBF()), X), expected, atol=1e-6)


@pytest.mark.slow
def test_normalize_in_products_gradients_and_far_from_the_origin():
    X = pixels()
    squares = np.square(X[:, None] - X).sum(axis=2)
    build = lambda c: km.normalize(km.exp(c * km.Linear()) + km.RBF())
    total = lambda c: km.matvec(build(c), X, np.ones(5)).sum()
    value, slope = jax.jit(jax.value_and_grad(total))(1.0)
    assert_allclose(value, np.exp(-squares / 2).sum(), rtol=1e-5)
    assert_allclose(slope, (-squares / 2 * np.exp(-squares / 2)).sum(), rtol=1e-4)
    K = km.gram(km.normalize(km.exp(km.Linear() / 3600)), TIMES)
    assert_allclose(K[0], np.exp(-(np.arange(4) ** 2) / 2), rtol=1e-5)
    with pytest.raises(ValueError, match="rounding swamps"):
        km.gram(build(1.0), TIMES)


@pytest.mark.slow
def test_normalize_of_a_power_that_overflows():
    X = pixels() * np.arange(1, 6)[:, None] + 100 * np.eye(5, 64)
    K = (X @ X.T + 1) ** 12 + np.eye(5)
    expected = K / np.sqrt(np.outer(np.diag(K), np.diag(K)))
    found = km.gram(km.normalize((km.Linear() + 1) ** 12 + km.RBF()), X)
    assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(ValueError, match="overflows at row 1"):
        km.gram(km.normalize(km.Linear() ** 3 + km.RBF()), [1.0, 1.7e9])


def test_solve_scales_with_b():
    X, b = np.arange(6.0), np.sin(np.arange(6.0))
    expected = np.linalg.solve(np.exp(-((X[:, None] - X) ** 2) / 2) + 0.1 * np.eye(6), b)
    sizes = np.array([1e-30, 1e-21, 0, 1, 1e19, 1e36])
    found = km.solve(km.RBF(), X, np.outer(b, sizes), 0.1)
    assert_allclose(found, np.outer(expected, sizes), rtol=1e-3)


@pytest.mark.slow
def test_periodic_features_from_an_rbg_key():
    X = np.linspace(0, 1, 5)
    k = km.random_features(km.Periodic(), jax.random.key(0, impl="rbg"), 20_000)
    assert_allclose(km.gram(k, X), np.exp(-2 * np.sin(np.pi * (X[:, None] - X)) ** 2), atol=0.04)
