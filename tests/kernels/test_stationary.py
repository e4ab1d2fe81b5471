"""The stationary kernels against their formulas, in the places where floats make that hard."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as sk

import kmjax as km

rng = np.random.default_rng(0)
X = rng.normal(size=(7, 3))
SCALES = np.array([0.5, 1.0, 2.0])


def triangle(t):
    return jnp.maximum(1 - t, 0)


def cauchy(u):
    return 1 / (1 + u @ u)


def cusp(u):
    return jnp.exp(-jnp.linalg.norm(u))


def norm(u):
    return np.linalg.norm(u, axis=-1)


def matern(nu, r):
    with mpmath.workdps(60):
        x = mpmath.sqrt(2 * mpmath.mpf(nu)) * mpmath.mpf(float(r))
        value = 2 ** (1 - mpmath.mpf(nu)) / mpmath.gamma(nu) * x**nu * mpmath.besselk(nu, x)
        return float(mpmath.log(value))


def differences(X):
    X = np.asarray(X, float).reshape(len(X), -1)
    return X[:, None] - X


# Each takes a lengthscale, and gives the kernel and its formula in u / lengthscale.
FAMILIES = {
    "rbf": (km.RBF, lambda u: np.exp(-(norm(u) ** 2) / 2)),
    "matern12": (lambda s: km.Matern(s, 0.5), lambda u: np.exp(-norm(u))),
    "matern32": (km.Matern, lambda u: (1 + 3**0.5 * norm(u)) * np.exp(-(3**0.5) * norm(u))),
    "matern52": (
        lambda s: km.Matern(s, 2.5),
        lambda u: (1 + (x := 5**0.5 * norm(u)) + x * x / 3) * np.exp(-x),
    ),
    "quadratic": (lambda s: km.RationalQuadratic(s, 2), lambda u: (1 + norm(u) ** 2 / 4) ** -2),
    "laplace": (km.Laplace, lambda u: np.exp(-np.abs(u).sum(-1))),
    "periodic": (
        lambda s: km.Periodic(2.0, s),
        lambda u: np.exp(-np.square(np.sin(np.pi * u)).sum(-1) / 2),
    ),
    "cosine": (lambda s: km.Cosine(1 / s), lambda u: np.cos(u).prod(-1)),
    "sinc": (lambda s: km.Sinc(1 / s), lambda u: np.sinc(u / np.pi).prod(-1)),
    "bochner": (lambda s: km.Bochner(cauchy, s), lambda u: 1 / (1 + norm(u) ** 2)),
    "polya": (lambda s: km.Polya(triangle, s), lambda u: np.maximum(1 - np.abs(u), 0).prod(-1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_far_clusters_and_duplicates_in_float32(float32, name):
    build, formula = FAMILIES[name]
    near = X[:2] + 1e-4 * X[2:4]
    points = np.vstack([X, X[:2], near, 1e4 + X, 1e4 + X[:1]]).astype(np.float32)
    K = km.gram(build(SCALES), points)
    assert_allclose(K, formula(differences(points) / SCALES), atol=2e-6)
    assert_array_equal(K, K.T)
    assert_array_equal(np.diag(K), 1)

    points[4, 1] = np.nan
    spoiled = np.arange(len(points)) == 4
    assert_array_equal(np.isnan(km.gram(build(SCALES), points)), spoiled | spoiled[:, None])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("bochner", "polya")])
def test_distance_of_near_points_in_float32(float32, name):
    build, formula = FAMILIES[name]
    points = (np.array([0, 1e-5, 1e-3, 0.1, 1.2])[:, None] * [1, -2]).astype(np.float32)
    expected = np.sqrt(2 - 2 * formula(differences(points) / 0.5))
    assert_allclose(km.distance(build(0.5), points), expected, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("k", [km.Matern(8.0, 0.5), km.Laplace(64.0)])
def test_duplicates_in_many_dimensions(float32, k):
    points = rng.normal(size=(60, 64))
    points = np.vstack([points, points[:30], points[30:] + 1e-4]).astype(np.float32)
    K = km.gram(k, points)
    assert_array_equal(K, K.T)
    assert_array_equal(np.diag(K), 1)
    with jax.enable_x64(True):
        assert_allclose(K, km.gram(k, points), atol=1e-5)


def test_many_periods_and_unix_times(float32):
    times = 1.7e9 + np.array([0, 7, 1000, 86400 * 30 + 11, 86400 * 900 + 5])
    u, a = differences(times)[..., 0], float(np.float32(0.37))
    K = np.exp(-2 * np.sin(np.pi * u / 60) ** 2)
    assert_allclose(km.gram(km.Periodic(period=60), times.astype(int)), K, atol=2e-6)
    assert_allclose(km.gram(km.Cosine(a), times), np.cos(a * u), atol=1e-5)
    assert_allclose(km.gram(km.Sinc(a), times), np.sinc(a * u / np.pi), atol=1e-6)
    slope = jax.grad(lambda k: km.gram(k, times[:3]).sum())(km.Periodic(period=60)).period
    assert_allclose(slope, (K * np.sin(np.pi * u / 30) * np.pi * u / 1800)[:3, :3].sum(), rtol=1e-4)


def test_against_scikit_learn():
    assert_allclose(km.gram(km.Matern(SCALES, 0.8), X), sk.Matern(SCALES, nu=0.8)(X), rtol=1e-11)
    assert_allclose(km.gram(km.Matern(2, np.inf), X), sk.Matern(2, nu=np.inf)(X))
    assert_allclose(km.gram(km.RationalQuadratic(2, 0.7), X), sk.RationalQuadratic(2, 0.7)(X))
    expected = sk.ExpSineSquared(1.3, 0.7)(X[:, :1])
    assert_allclose(km.gram(km.Periodic(1.3, 0.7), X[:, 0]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.02, 0.1, 1, 1.001, 2, 3.7, 25, 200, 5000])
def test_matern_of_any_order(precision, nu):
    r = np.array([1e-8, 1e-4, 0.01, 0.3, 1, 2.5, 10, 300 if nu < 100 else 20], np.float32)
    nu = float(np.float32(nu))
    k, logs = km.Matern(nu=nu), np.array([matern(nu, x) for x in r])
    assert_allclose(km.gram(k, r, [0.0])[:, 0], np.exp(logs), atol=precision(1e-6, 2e-12))
    assert_allclose(km.log_gram(k, r, [0.0])[:, 0], logs, rtol=precision(2e-5, 1e-10))


@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.3, 1.5, 40.0])
def test_slope_of_matern_in_its_order(float32, nu):
    slope = jax.grad(lambda k: k(0.0, 0.75))(km.Matern(nu=km.Positive(nu))).nu.value
    expected = (np.exp(matern(nu * 1.00001, 0.75)) - np.exp(matern(nu * 0.99999, 0.75))) / 2e-5 / nu
    assert_allclose(slope, expected, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("k", "curvature"),
    [
        (km.RBF(), 1),
        (km.Matern(), 3),
        (km.Matern(nu=2.5), 5 / 3),
        (km.Matern(nu=3.7), 3.7 / 2.7),
        (km.Sinc(), 1 / 3),
        (km.Cosine(2.0), 4),
        (km.Periodic(), 4 * np.pi**2),
        (km.Bochner(cauchy), 2),
        (km.Wendland(), 20),
        (km.normalize(km.exp(km.Wendland(order=2))), 56 / 3),
        (km.Wendland(order=3), 22),
        (km.normalize(km.Matern() + km.Matern(nu=2.5) + 0 * km.exp(km.Linear())), 7 / 3),
    ],
    ids=repr,
)
def test_curvature_at_and_near_equal_points(float32, k, curvature):
    points = np.array([[0.1, 0.2, -0.3], [0.1, 0.2, -0.3 + 1e-6]], np.float32)
    second = km.gradient_gram(k, points).transpose(0, 2, 1, 3)
    assert_allclose(second / curvature, np.broadcast_to(np.eye(3), second.shape), atol=1e-4)


def test_slope_of_sinc_near_zero(float32):
    assert_allclose(jax.grad(km.Sinc())(1e-4, 0.0), -1e-4 / 3, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "k", [km.Matern(0.3, 0.5), km.Laplace(0.3), km.Polya(triangle), km.Bochner(cusp)], ids=repr
)
def test_a_cusp_has_slope_zero_and_no_gradient_gram(k):
    assert not jax.jit(jax.grad(k))(X[0], X[0]).any()
    with pytest.raises(ValueError, match="cusp"):
        km.gradient_gram(k + km.RBF(), X)


def test_wendland():
    r = np.minimum(norm(differences(X)) / 3, 1)
    factors = [1, 4 * r + 1, (35 * r**2 + 18 * r + 3) / 3, 32 * r**3 + 25 * r**2 + 8 * r + 1]
    for order, factor in enumerate(factors):
        K = (1 - r) ** (2 * order + 2) * factor
        assert_allclose(km.gram(km.Wendland(3, order), X), K, atol=1e-14)
        assert_allclose(km.distance(km.Wendland(3, order), X) ** 2, 2 - 2 * K, atol=1e-14)
    assert_allclose(km.Wendland(order=0)(0.0, 0.25), 0.75)


def test_spectral_mixture():
    k = km.spectral_mixture(km.Positive([2, 1]), [0, SCALES], np.array([1, 3]))
    u = differences(X)
    waves = np.exp(-(norm(u) ** 2) / 18) * np.cos(u * SCALES).prod(-1)
    assert_allclose(km.gram(k, X), 2 * np.exp(-(norm(u) ** 2) / 2) + waves)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rbf", "matern32", "quadratic", "laplace", "periodic", "cosine", "sinc"]
)
def test_frequencies_follow_the_spectral_measure(name):
    build, formula = FAMILIES[name]
    k = km.random_features(build(SCALES), jax.random.key(0), 40_000)
    assert_allclose(
        km.gram(k, 0.4 * X, np.zeros((1, 3)))[:, 0], formula(0.4 * X / SCALES), atol=0.02
    )


@pytest.mark.slow
def test_random_features_carry_the_slope_in_a_periodic_lengthscale():
    estimate = lambda k: km.random_features(k, jax.random.key(0), 40_000)(0.0, 0.2)
    k = km.Periodic(1.2)
    exact = jax.grad(lambda k: k(0.0, 0.2))(k)
    assert_allclose(*map(jax.tree.leaves, (jax.jit(jax.grad(estimate))(k), exact)), rtol=0.06)


NOT_POLYA = {
    r"non-negative, but g\(1\.01": lambda t: 1 - t,
    r"g\(0\) = 1, but g\(0\) = 2": lambda t: 2 * jnp.exp(-t),
    "continuous, but it jumps by 0.135 at t = 2": lambda t: jnp.where(t < 2, jnp.exp(-t), 0),
    "continuous, but it jumps by 0.5 at t = 0": lambda t: jnp.where(t > 0, 0.5, 1),
    r"decreasing, but it rises to g\(1\.[56]": lambda t: jnp.cos(t) ** 2,
    "convex, but it bulges": lambda t: jnp.exp(-t * t),
}


def not_polya(index, t):
    return jnp.stack([g(t) for g in NOT_POLYA.values()])[index]


@pytest.mark.slow
@pytest.mark.parametrize(("index", "message"), list(enumerate(NOT_POLYA)))
def test_polya_names_the_failing_condition(float32, index, message):
    with pytest.raises(ValueError, match=message):
        km.Polya(functools.partial(not_polya, np.array(index)))


def test_polya_accepts_an_infinite_slope(float32):
    k = km.Polya(lambda t: jnp.exp(-(t**0.25)), 2.0)
    assert_allclose(jax.grad(lambda k: km.gram(k, [0, 2]).sum())(k).lengthscale, 0.25 / np.e, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("psi", "dim", "message"),
    [
        (lambda u: 2 * cauchy(u), 1, r"psi\(0\) = 1, got 2"),
        (lambda u: jnp.exp(-u * u + 0.1 * jnp.sin(u)), 1, "even"),
        (lambda u: jnp.exp(-(jnp.abs(u) ** 2.2)), 1, "not positive semi-definite"),
        (lambda u: jnp.cos(jnp.linalg.norm(u)), 2, "not positive semi-definite in 2"),
        (lambda u: jnp.sinc(jnp.linalg.norm(u)), 4, "not positive semi-definite in 4"),
        (jnp.cos, 2, "one real number"),
    ],
)
def test_bochner_refuses_what_is_no_characteristic_function(float32, psi, dim, message):
    with pytest.raises(ValueError, match=message):
        km.gram(km.Bochner(psi), np.zeros((2, dim)))


def test_bochner_accepts_oscillation(float32):
    K = km.gram(km.Bochner(lambda u: jnp.cos(40 * u)), [0, 0.1])
    assert_allclose(K[0, 1], np.cos(4), rtol=1e-5)
    K = km.gram(km.Bochner(lambda u: jnp.sinc(jnp.linalg.norm(u))), X)
    assert_allclose(K, np.sinc(norm(differences(X))), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.Matern(nu=0), "nu must be positive"),
        (lambda: km.Matern(nu=[1, 2]), "one number"),
        (lambda: km.RationalQuadratic(alpha=-1), "alpha must be positive"),
        (lambda: km.Wendland(order=4), r"one of \[0, 1, 2, 3\]"),
        (lambda: km.gram(km.Periodic(period=[1, 2]), X), "period has shape"),
        (lambda: km.gram(km.Cosine(np.ones((3, 1))), X), "frequency has shape"),
        (lambda: km.spectral_mixture([1, 1], [1], [1, 1]), r"\[2, 1, 2\] entries"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
