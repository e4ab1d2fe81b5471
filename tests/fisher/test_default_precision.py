"""Models that float32 alone gets wrong or cannot do, under JAX's default settings."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.special import digamma, gammaln, polygamma

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = pytest.mark.slow


def logit(beta, point):
    x, y = point
    return jax.nn.log_sigmoid((2 * y - 1) * (x @ beta))


def regression(beta, point):
    x, y = point
    return -0.5 * (y - x @ beta) ** 2


def years(dtype):
    year = np.repeat(np.arange(2015, 2021), 20)
    X = np.c_[np.ones(120), year, year**2].astype(dtype)
    k = km.Fisher(logit, [np.log(2), 0, 0], km.Conditional(X, km.Finite([0, 1])))
    return k, (X, np.abs(year - 2017.5) > 1.2)


@pytest.mark.parametrize("dtype", [float, pytest.param("float32", marks=slow)])
def test_a_year_and_its_square(dtype):
    k, sample = years(dtype)
    result = km.score_test(k, sample, df=2)
    assert result.statistic.dtype == np.float32
    assert_allclose(result.statistic, 68.5714, rtol=1e-5)
    assert km.diagnose(k).rank == 3


@slow
def test_a_year_and_its_square_under_transformations():
    k, sample = years(float)
    total = lambda k, sample: km.gram(k, sample).sum() / 120
    assert_allclose(jax.jit(total)(km.freeze(k), sample), 68.5714, rtol=1e-4)
    with jax.enable_x64(True):
        expected = jax.grad(total)(*years(float)).theta
    assert_allclose(jax.jit(jax.grad(total))(k, sample).theta, expected, rtol=1e-4)


def test_a_known_matrix_keeps_its_digits_or_is_refused():
    X = np.c_[np.ones(11), np.arange(2010, 2021)]
    diagonal = lambda matrix: km.diag(
        km.Fisher(logit, np.zeros(2), km.Known(matrix)), (X, np.ones(11))
    )
    assert_allclose(diagonal(X.T @ X / 44), 1 + np.arange(-5, 6) ** 2 / 10, rtol=1e-6)
    with pytest.raises(ValueError, match="cannot be resolved"):
        diagonal((X.T @ X / 44).astype("float32"))


def mixture(theta, x):
    w, a, s, b, t = theta
    return jnp.logaddexp(
        jnp.log(w) + stats.norm.logpdf(x, a, s), jnp.log1p(-w) + stats.norm.logpdf(x, b, t)
    )


@slow
def test_components_that_nearly_coincide():
    kernel = lambda gap: km.Fisher(mixture, [0.5, 0, 1, gap, 1], km.Continuous())
    assert_allclose(kernel(0.05)(2.0, 2.0), 12.26, atol=0.005)
    for gap in 1e-3, 1e-5, 1e-7:
        with pytest.raises(ValueError, match="cannot be resolved"):
            kernel(gap)(2.0, 2.0)


def mean_diagonal(X):
    data = X, np.random.default_rng(1).normal(size=len(X))
    return km.diag(km.Fisher(regression, np.zeros(X.shape[1]), km.Empirical(data)), data).mean()


@pytest.mark.parametrize("n", [2000, pytest.param(200_000, marks=slow)])
def test_only_a_truly_redundant_direction_is_dropped_at_any_size(n):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=(n, 39))]
    times = 1.7e9 + rng.uniform(0, 172_800, n)
    with_column = lambda column: mean_diagonal(np.c_[X[:, :-1], column])
    assert_allclose(mean_diagonal(X), 40, rtol=1e-4)
    assert_allclose(with_column(times), 40, rtol=1e-4)
    assert_allclose(with_column(X[:, 1] + X[:, 2]), 39, rtol=1e-4)
    assert_allclose(with_column(X[:, 1] + 0.1 * (np.arange(n) == 1234)), 40, rtol=1e-4)
    with pytest.raises(ValueError, match="cannot be resolved"):
        mean_diagonal(np.c_[X[:, :-3], times, times**2, times**3])


def test_products_and_their_fallback_under_jit(monkeypatch):
    monkeypatch.setattr("kmjax.fisher.routes.choice._QR_WORK", 0)
    leverages = jax.jit(
        lambda X: km.diag(km.Fisher(lambda theta, x: theta @ x, np.zeros(2), km.Empirical(X)), X)
    )
    for offset in 0, 1e4:
        X = (np.random.default_rng(0).normal(size=(50, 2)) + offset).astype(np.float32)
        expected = len(X) * np.sum(np.linalg.qr(X.astype(float))[0] ** 2, axis=1)
        assert_allclose(leverages(X), expected, rtol=1e-4)


def test_many_copies_of_a_parameter_hide_no_other_direction():
    log_density = lambda theta, x: theta.sum(axis=1) @ x
    for X in np.random.default_rng(0).normal(size=(8, 1000, 2)):
        information = X.T @ X / len(X)
        expected = np.sum(X @ np.linalg.inv(information) * X, axis=1)
        for source in km.Empirical(X), km.Known(np.kron(information, np.ones((100, 100)))):
            found = km.diag(km.Fisher(log_density, np.zeros((2, 100)), source), X)
            assert_allclose(found, expected, rtol=1e-5)


@slow
def test_a_far_tail_from_numpyro():
    from numpyro.distributions import TruncatedNormal

    build = lambda theta: TruncatedNormal(theta[0], theta[1], low=-5, high=-1)
    k = km.Fisher.from_distribution(build, [1, 0.05])
    found = km.diag(k, -1 - np.array([0.2, 1, 3]) / 800)
    assert_allclose(found, [1.024931, 0.252184, 4.262224], rtol=1e-5)


def truncated(mean, x):
    return stats.norm.logpdf(x, mean) - stats.norm.logcdf(mean)


def negative_binomial(mean, x):
    return stats.nbinom.logpmf(x, 200, 200 / (200 + mean))


def student_information(df):
    return (polygamma(1, df / 2) - polygamma(1, (df + 1) / 2)) / 4 - (df + 5) / (
        2 * df * (df + 1) * (df + 3)
    )


def spread(sd, x):
    return stats.norm.logpdf(x, 0, sd)


@slow
@pytest.mark.parametrize(
    ("log_density", "theta", "support", "expected"),
    [
        (lambda rate, x: stats.poisson.logpmf(x, rate), 5e4, km.Counts(), 1 / 5e4),
        (lambda df, x: stats.t.logpdf(x, df), 300, km.Continuous(), student_information(300)),
        (negative_binomial, 2, km.Counts(), 1 / 2.02),
        (spread, 1e10, km.Continuous(), 2e-20),
        (spread, 1e-12, km.Continuous(), 2e24),
        (truncated, -10, km.Continuous(0), scipy.stats.truncnorm(10, np.inf).var()),
    ],
)
def test_information_beyond_float32(log_density, theta, support, expected):
    assert_allclose(km.information(km.Fisher(log_density, theta, support)), [[expected]], rtol=1e-5)


@slow
def test_the_gradient_next_to_a_strong_singularity():
    log_density = lambda theta, x: stats.gamma.logpdf(x, theta[0], scale=theta[1])
    k = km.Fisher(log_density, [0.1, 1], km.Continuous(0))
    assert_allclose(
        jax.grad(lambda k: k(0.53125, 0.53125))(k).theta, [-26.183397, -4.065217], rtol=1e-5
    )


@slow
@pytest.mark.parametrize("size", [1024, 1025])
def test_a_wrong_support_is_refused_on_both_sides_of_a_change_of_route(size):
    log_density = lambda theta, x: stats.binom.logpmf(x, 10, theta.mean())
    k = km.Fisher(log_density, np.full(size, 0.5), km.Finite([4, 5, 6]), damping=1e-5)
    with pytest.raises(ValueError, match="narrower"):
        k(4, 4)


def test_a_large_damped_kernel_is_diagnosed_without_its_matrix():
    X = np.random.default_rng(0).normal(size=(5, 400))
    k = km.Fisher(
        lambda W, x: jnp.tanh(x @ W).sum(), np.zeros((400, 400)), km.Empirical(X), damping=1
    )
    found = km.diagnose(k)
    assert (found.size, found.rank, found.problem) == (160_000, 160_000, None)


def test_a_frozen_kernel_gives_its_information():
    k = km.Fisher(lambda p, x: stats.bernoulli.logpmf(x, p), 0.2, km.Finite([0, 1]))
    assert_allclose(km.information(km.freeze(k)), [[6.25]], rtol=1e-6)


def tied_to_float32(weights, logits, x):
    total = jax.lax.scan(lambda h, w: (h + w * logits, None), jnp.zeros(3, "float32"), weights)[0]
    return jax.nn.log_softmax(total)[x]


@pytest.mark.slow
def test_a_model_whose_code_is_tied_to_float32_still_works():
    logits = np.array([0.3, -1.0, 0.5])
    k = km.Fisher(functools.partial(tied_to_float32, np.full(2, 0.5)), logits, km.Finite(range(3)))
    assert_allclose(
        km.gram(k, [0, 1, 2]), np.diag(1 / scipy.special.softmax(logits)) - 1, rtol=1e-5
    )


def on_host(fn, dtype=None):
    def call(x):
        result = jax.ShapeDtypeStruct(jnp.shape(x), dtype or x.dtype)
        compute = lambda x: np.asarray(fn(x), result.dtype)
        return jax.pure_callback(compute, result, x, vmap_method="expand_dims")

    return call


def with_jvp(value, slope):
    fn = jax.custom_jvp(value)
    fn.defjvp(lambda x, dx: (fn(*x), slope(*x) * dx[0]))
    return fn


def with_vjp(value, slope):
    fn = jax.custom_vjp(value)
    fn.defvjp(lambda x: (fn(x), x), lambda x, cotangent: (slope(x) * cotangent,))
    return fn


@pytest.mark.parametrize("with_rule", [with_jvp, pytest.param(with_vjp, marks=slow)])
@pytest.mark.parametrize(
    ("value", "slope"),
    [
        (on_host(gammaln), jax.lax.digamma),
        pytest.param(jax.lax.lgamma, on_host(digamma), marks=slow),
        pytest.param(on_host(gammaln, np.float32), on_host(digamma, np.float32), marks=slow),
    ],
)
def test_a_model_that_calls_scipy(with_rule, value, slope):
    log_gamma, y = with_rule(value, slope), np.linspace(1, 2, 5)
    gamma = lambda a, y: (a - 1) * jnp.log(y) - y - log_gamma(a)
    expected = (np.log(y) - digamma(2)) ** 2 / polygamma(1, 2)
    assert_allclose(km.diag(km.Fisher(gamma, 2.0, km.Continuous(0)), y), expected, rtol=1e-4)
    shape = km.fit(lambda a: -gamma(a, y).sum(), km.Positive(2.0)).params.value
    assert_allclose(digamma(shape), np.log(y).mean(), rtol=1e-3)


@pytest.mark.parametrize("with_rule", [with_jvp, with_vjp])
def test_a_rule_of_the_users_keeps_float64(with_rule):
    half_square = with_rule(lambda x: x**2 / 2, lambda x: x)
    found = km.score(lambda m, t: half_square(t - 1.7e9 - m), 0.0, 1.7e9 + np.arange(3))
    assert_allclose(found, [0, -1, -2])


def test_a_check_by_equinox_keeps_float64_and_fails_only_where_it_should():
    def log_density(rate, t):
        return eqx.error_if(rate, rate < 0, "negative") * (t - 1.7e9) * (t > 1.7e9 * rate)

    assert_allclose(km.score(log_density, 0.5, 1.7e9 + np.arange(3)), [0, 1, 2])


@pytest.mark.parametrize(
    "zero",
    [
        lambda t: 0 * jax.random.normal(jax.random.key(0)),
        pytest.param(lambda t: on_host(np.sin)(0 * t), marks=slow),
        pytest.param(lambda t: jax.lax.mul(t, np.float32(0)), marks=slow),
        pytest.param(lambda t: 0 if t.dtype == np.float32 else t / 255, marks=slow),
    ],
)
def test_a_function_that_runs_in_float32_refuses_points_that_need_float64(zero):
    t = 60.0 * np.arange(4)
    shifted = lambda t, offset: t - offset + zero(t)
    score = lambda t, offset: km.score(lambda m, t: m * shifted(t, offset), 0.0, t).ravel()
    loss = lambda offset: lambda m, t: jnp.mean((m - shifted(t, offset)) ** 2)
    fitted = lambda t, offset: km.fit(loss(offset), 0.0, data=t).params
    warped = lambda offset: km.warp(km.RBF(60.0), lambda t: shifted(t, offset))
    evidence = lambda t, offset: km.log_marginal_likelihood(warped(offset), t, np.ones(4), 0.1)
    assert_allclose(score(t + 0.1, 0.1), t, atol=1e-4)
    assert_allclose(fitted(t + 0.1, 0.1), 90, rtol=1e-3)
    for operation in score, fitted, evidence:
        with pytest.raises(ValueError, match="Rounding to float32"):
            operation(t + 1.7e9, 1.7e9)
    assert np.isnan(jax.jit(lambda: score(t + 1.7e9, 1.7e9))()).all()


def test_a_function_that_reads_the_bits_of_float32():
    k = km.FeatureMap(lambda x: jax.lax.bitcast_convert_type(x, jnp.int32) / 2**30)
    x = np.linspace(1, 2, 5)
    features = x.astype(np.float32).view(np.int32) / 2**30
    normal = scipy.stats.multivariate_normal(cov=np.outer(features, features) + np.eye(5))
    assert_allclose(km.log_marginal_likelihood(k, x, x, noise=1.0), normal.logpdf(x), rtol=1e-5)


def test_a_loss_with_a_mutable_array():
    loss = lambda x: (x - jax.new_ref(jnp.arange(4.0))[3]) ** 2
    assert_allclose(km.fit(loss, 1.0).params, 3)


def test_ordered_effects_in_float64_work():
    seen = []

    def loss(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return (x - 3) ** 2

    assert_allclose(km.fit(loss, 1.0).params, 3)
    jax.effects_barrier()
    assert seen[0] == 1


def test_random_numbers_in_a_function_are_the_same_in_every_operation():
    k = km.FeatureMap(lambda x: jnp.cos(x * jax.random.normal(jax.random.key(0), (9,))))
    x = np.linspace(0, 2, 5)
    expected = scipy.stats.multivariate_normal(cov=km.gram(k, x) + np.eye(5)).logpdf(x)
    assert_allclose(km.log_marginal_likelihood(k, x, x, noise=1.0), expected, rtol=1e-5)


def test_a_smooth_kernel_with_little_noise():
    t = np.linspace(0, 5, 200)
    found = km.log_marginal_likelihood(km.RBF(), t, np.sin(t), noise=1e-8)
    assert found.dtype == np.float32
    assert_allclose(found, 1546.708, atol=1e-3)
    posterior = km.regress(km.RBF(), t, np.sin(t), noise=1e-8)
    assert_allclose(jax.jit(lambda p: p.mean([1.0, 2.5]))(posterior), np.sin([1, 2.5]), atol=1e-5)


@pytest.mark.slow
def test_a_theta_that_a_transformation_rounds_too_coarsely_is_refused(float32):
    times = 1.7e9 + np.array([40.0, 50, 60])
    normal = lambda mean, x: -((x - mean) ** 2) / 50
    k = km.Fisher(normal, 1.7e9 + 50, km.Empirical(times))
    for diagonal in km.diag(k, times), jax.jit(lambda: km.diag(k, times))():
        np.testing.assert_allclose(diagonal, [1.5, 0, 1.5], atol=1e-5)
    centred = km.Fisher(normal, 1.7e9 + 50, km.Continuous())
    with pytest.raises(ValueError, match="theta is rounded"):
        jax.grad(lambda k: km.diag(k, times).sum())(centred)
