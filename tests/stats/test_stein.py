import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

rng = np.random.default_rng(0)
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def quartic(theta, x):
    return -jnp.sum((x - theta) ** 4) / 4 + jnp.sin(x[0] * x[-1])


def by_definition(k, X, Y):
    g = jax.grad(lambda x: quartic(0.3, x))

    def entry(s, t):
        left, right = jax.grad(k, (0, 1))(s, t)
        trace = jnp.trace(jax.jacfwd(jax.grad(k, 0), 1)(s, t))
        return g(s) @ g(t) * k(s, t) + g(s) @ right + g(t) @ left + trace

    with jax.enable_x64(True):
        return np.asarray(jax.jit(jax.vmap(jax.vmap(entry, (None, 0)), (0, None)))(X, Y))


def rbf(s, t, scale=1.0):
    return jnp.exp(-jnp.sum(((s - t) / scale) ** 2) / 2)


SCALES = np.linspace(2, 4, 12)


@pytest.mark.parametrize(
    ("build", "k", "dim"),
    [
        (lambda: km.RBF(SCALES), lambda s, t: rbf(s, t, SCALES), 12),
        slow(
            lambda: 2.0 * km.RBF() + km.RationalQuadratic(alpha=0.5),
            lambda s, t: 2 * rbf(s, t) + (1 + (s - t) @ (s - t)) ** -0.5,
            3,
        ),
        slow(lambda: km.warp(km.RBF(), jnp.tanh), lambda s, t: rbf(jnp.tanh(s), jnp.tanh(t)), 2),
    ],
)
def test_equals_its_definition(build, k, dim, float32):
    X = rng.normal(size=(6, dim))
    stein, truth = km.Stein(build(), quartic, 0.3), by_definition(k, X, X)
    assert_allclose(km.gram(stein, X), truth, atol=1e-5 * truth.max())
    assert_allclose(km.diag(stein, X), np.diag(truth), rtol=1e-5)


@pytest.mark.slow
def test_features_frames_and_whole_numbers():
    X = rng.integers(-2, 3, size=(6, 2))
    truth = by_definition(lambda s, t: (1 + s @ t) ** 2, 1.0 * X, 1.0 * X)
    stein = km.Stein((km.Linear() + 1) ** 2, quartic, 0.3)
    F = km.features(stein, pd.DataFrame(X))
    assert_allclose(F @ F.T, truth, atol=1e-9)
    assert_allclose(km.gram(stein, X), truth, atol=1e-9)


@pytest.mark.slow
def test_has_mean_zero_under_the_model_and_is_continuous():
    nu, x = 1.5, np.linspace(-9, 9, 3601)
    build = lambda scale: km.Stein(km.Matern(scale, nu), lambda _, x: -(x**2) / 2, None)
    K = km.gram(build(1.0), [0.5], np.r_[x, 0.5, 0.5 + 1e-12])[0]
    assert abs(K[:-2] @ np.exp(-(x**2) / 2) / 200) < 3e-3
    assert_allclose(K[-2:], 0.25 + nu / (nu - 1), rtol=1e-6)
    total = lambda scale: km.gram(build(scale), [0.0, 0.0, 1.0]).sum()
    assert_allclose(jax.grad(total)(1.0), (total(1.0001) - total(0.9999)) / 2e-4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("base", [km.RBF(5.0), km.RBF(5.0) * km.Linear()])
def test_holds_nothing_of_the_size_of_all_differences(base, float32):
    gram = jax.jit(lambda X: km.gram(km.Stein(base, quartic, 0.3), X))
    compiled = gram.lower(jax.ShapeDtypeStruct((1000, 200), "float32")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1000 * 1000 * 200 * 4 / 4


@pytest.mark.slow
def test_fit_estimates_a_model_without_its_normaliser(float32):
    X = rng.normal(3.0, 0.5, size=900)
    log_density = lambda theta, x: theta["a"] * x - theta["b"] * x**2 / 2
    start = km.Stein(km.RBF(km.Fixed(1.0)), log_density, {"a": 0.0, "b": km.Positive(1.0)})
    theta = km.unwrap(km.fit(lambda k: km.ksd(k, X), start).params.theta)
    assert_allclose([theta["a"] / theta["b"], theta["b"] ** -0.5], [3, 0.5], atol=0.05)


def test_refusals():
    log_density, X = lambda _, x: jnp.where(x > 0, -x, -jnp.inf), np.array([1.0, -1.0])
    with pytest.raises(ValueError, match="Stein needs a kernel with a second derivative"):
        km.diag(km.Stein(km.Matern(nu=0.5), log_density, None), X)
    with pytest.raises(ValueError, match="outside the model's support"):
        km.diag(km.Stein(km.RBF(), log_density, None), X)
    with pytest.raises(TypeError, match="Expected a Stein kernel"):
        km.ksd(km.RBF(), X)


exponential = lambda rate, x: stats.expon.logpdf(x, scale=1 / rate)
chi_squared = lambda _, x: stats.chi2.logpdf(x, 3)
log_normal = lambda _, x: stats.norm.logpdf(jnp.log(x), 0, 0.7) - jnp.log(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_density", "dim", "message"),
    [
        (exponential, (), "coordinate 0 is 0,"),
        (lambda rate, x: -rate * x, (), "grows without end"),
        (lambda _, x: stats.uniform.logpdf(x, -1, 2), (), "coordinate 0 is -1,"),
        (lambda _, x: jnp.where(x < 1.5, -x * x, -1e10), (), "coordinate 0 is 1.5,"),
        (lambda _, x: stats.gamma.logpdf(x, 0.5), (), "does not fall to 0"),
        (chi_squared, (), "so slowly where coordinate 0 is 0 "),
        (lambda _, x: stats.gamma.logpdf(x, 1.2), (), "so slowly"),
        (lambda _, x: stats.beta.logpdf(x, 4, 2), (), "so slowly where coordinate 0 is 1 "),
        (lambda _, x: stats.vonmises.logpdf(x, 0.5), (), "km.Periodic"),
        (lambda _, x: 30 * jnp.cos(x), (), "km.Periodic"),
        (lambda _, x: -(x**2) / 2 + 0.2 * (x > 0.3), (), "jumps where coordinate 0 is 0.3,"),
        (lambda _, x: -x @ x - (x[1] > 1.1), (2,), "jumps where coordinate 1 is 1.1,"),
        (lambda r, x: -x[:2] @ x[:2] + exponential(r, x[2]), (3,), "coordinate 2 is 0,"),
    ],
)
def test_a_density_that_does_not_fall_to_zero_is_refused(log_density, dim, message, float32):
    X = rng.uniform(size=(50, *dim))
    with pytest.raises(ValueError, match=message):
        km.stein_test(km.Stein(km.RBF(), log_density, 1.0), X, jax.random.key(0), 19)


@pytest.mark.slow
def test_the_discrepancy_is_refused_inside_other_kernels_and_under_jit(float32):
    X, build = rng.exponential(size=50), lambda rate: km.Stein(km.RBF(), exponential, rate)
    for k in km.tie(build, 1.0), km.freeze(2 * build(1.0)):
        with pytest.raises(ValueError, match="does not fall to 0"):
            km.ksd(k, X)
    assert np.isnan(jax.jit(km.ksd)(build(1.0), X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "log_density", "draw"),
    [
        (km.weight(km.RBF(), jnp.tanh), exponential, lambda: rng.exponential(size=200)),
        (km.RBF(), lambda _, x: stats.gamma.logpdf(x, 3), lambda: rng.gamma(3, size=200)),
        (km.weight(km.RBF(), jnp.tanh), chi_squared, lambda: rng.chisquare(3, size=200)),
        (km.RBF(), lambda _, x: -jnp.abs(x), lambda: rng.laplace(size=200)),
        (km.RBF(), log_normal, lambda: rng.lognormal(0, 0.7, size=200)),
        (km.RBF(), lambda _, x: stats.cauchy.logpdf(x), lambda: rng.standard_cauchy(200)),
        (km.RBF(), lambda _, x: stats.truncnorm.logpdf(x, -6, 6), lambda: rng.normal(size=200)),
        (km.Periodic(1, 2 * np.pi), lambda _, x: jnp.cos(x), lambda: rng.vonmises(0, 1, 200)),
        (
            km.select(km.RBF(), ["b", "a"]),
            lambda _, x: jnp.log(stats.norm.pdf(x)).sum(),
            lambda: pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"]),
        ),
    ],
)
def test_harmless_edges_pass(base, log_density, draw, float32):
    assert km.stein_test(km.Stein(base, log_density, 1.0), draw(), jax.random.key(0)).pvalue > 0.002


@pytest.mark.slow
def test_an_angle_needs_a_base_kernel_of_its_own_period(float32):
    stein = km.Stein(km.Periodic(1, 5.0), lambda _, x: jnp.cos(x), None)
    for angles in np.random.default_rng(0).vonmises(0, 1, (40, 200)):
        with pytest.raises(ValueError, match="with its period"):
            km.stein_test(stein, angles, jax.random.key(0))


@pytest.mark.slow
def test_a_smooth_model_that_is_far_off_is_rejected_and_not_refused(float32):
    def log_density(theta, x):
        return jax.nn.logsumexp(stats.norm.logpdf(x, theta[0] + jnp.array([0, 3]), theta[1]))

    X = rng.normal(size=100)
    for theta in [0.3, 1e-2], [0.3, 1e-4], [40.0, 0.1], [0.0, 1e5]:
        stein = km.Stein(km.RBF(), log_density, theta)
        assert km.stein_test(stein, X, jax.random.key(0)).pvalue < 0.05
