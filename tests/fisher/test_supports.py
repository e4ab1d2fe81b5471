"""The information as an adaptive integral or sum, against closed forms.

The models of one support are one function of an index, so that they share a compilation.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.special import digamma, expit, polygamma

import kmjax as km

normal = stats.norm.logpdf


def menu(**models):
    """`kernel(support, name, theta)` for models `f(x, *theta)` with two parameters."""

    def log_density(index, theta, x):
        # The inner `where` keeps the NaN of a model that is not chosen out of the score.
        values = [f(x, *jnp.where(index == i, theta, 1)) for i, f in enumerate(models.values())]
        return jax.lax.select_n(index, *values)

    def kernel(support, name, theta):
        chosen = functools.partial(log_density, np.int32(list(models).index(name)))
        return km.Fisher(chosen, list(theta), support)

    return kernel


scalar = menu(
    normal=normal,
    natural=lambda x, a, b: a * x - b * x * x - a * a / (4 * b) + jnp.log(b) / 2,
    student=lambda x, m, s: -2 * jnp.log(3 + ((x - m) / s) ** 2) - jnp.log(s) - 7,
    cauchy=lambda x, m, s: jnp.log(s / (s * s + (x - m) ** 2)),
    laplace=stats.laplace.logpdf,
    mixture=lambda x, a, b: jnp.logaddexp(normal(x, a), normal(x, b)),
    spike=lambda x, a, b: jnp.logaddexp(normal(x, a, 100), normal(x, b, 1e-6)),
    cancelling=lambda x, m, c: normal(x * c / c, m * c / c) - 7,
    underflowing=lambda x, a, b: jnp.log(sum(stats.norm.pdf(x, m, 0.1) for m in (a, 1e3 * b)) / 2),
    no_normaliser=lambda x, m, s: -(((x - m) / s) ** 2) / 2,
    uniform=lambda x, b, _: stats.uniform.logpdf(x, 0, b),
    window=lambda x, m, _: jnp.where(jnp.abs(x - m) < 1, normal(x, m), -jnp.inf),
    poisson=lambda x, r, _: stats.poisson.logpmf(x, r),
    exponential=lambda x, r, _: jnp.log(r) - r * x,
    hidden_nan=lambda x, r, _: jnp.where(x > 0, -jnp.sqrt(r * x), normal(x)),
    gamma=lambda x, a, s: (a - 1) * jnp.log(x / s) - x / s - jnp.log(s) - gammaln(a),
    by_mean=lambda x, a, m: stats.gamma.logpdf(x, jnp.exp(a), scale=m / jnp.exp(a)),
    beta=lambda x, a, b: (
        (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) + gammaln(a + b) - gammaln(a) - gammaln(b)
    ),
    cut_normal=lambda x, m, _: normal(x, m, 0.5),
    circular=lambda x, m, _: jnp.cos(2 * jnp.pi * (x - m)) - 5,
)
discrete = menu(
    poisson=lambda x, r, _: stats.poisson.logpmf(x, r),
    geometric=lambda x, p, _: jnp.log(p) + x * jnp.log1p(-p),
    mixture=lambda x, a, b: jnp.logaddexp(stats.poisson.logpmf(x, a), stats.poisson.logpmf(x, b)),
)
counts = functools.partial(discrete, km.Counts())


def between(lower, upper):
    # Bounds that pass through `jit` are leaves, so all intervals share the compilation too.
    return lambda name, theta: scalar(jax.jit(km.Continuous)(lower, upper), name, theta)


line, positive, unit = between(-np.inf, np.inf), between(0.0, np.inf), between(0.0, 1.0)

# The tanh-sinh rule on probabilities: every Gram matrix here is on these 41 quantiles.
STEPS = np.linspace(-3, 3, 41)
LEVELS = expit(np.pi * np.sinh(STEPS))
WEIGHTS = 0.15 * np.pi * np.cosh(STEPS) * LEVELS * LEVELS[::-1]
Z = np.linspace(-2, 2, 41)


def location_scale(name, location_score, information):
    def case(m, s):
        x = m + s * Z
        z = (x - m) / s
        scores = np.c_[location_score(z), z * location_score(z) - 1]
        return line(name, [m, s]), x, scores, np.diag(information)

    return case


def mixture(a, b):
    x = np.where(Z < 0, a, b) + Z
    return line("mixture", [a, b]), x, np.c_[(x - a) * (Z < 0), (x - b) * (Z >= 0)], np.eye(2) / 2


def gamma(a, s):
    x = scipy.stats.gamma.ppf(expit(2 * Z), a, scale=s)
    scores = np.c_[np.log(x / s) - digamma(a), x / s - a]
    return positive("gamma", [a, s]), x, scores, [[polygamma(1, a), 1], [1, a]]


def beta(a, b):
    x = expit(Z)
    scores = np.c_[np.log(x) - digamma(a), np.log1p(-x) - digamma(b)] + digamma(a + b)
    return unit("beta", [a, b]), x, scores, np.diag(polygamma(1, [a, b])) - polygamma(1, a + b)


def poisson(rate):
    x = scipy.stats.poisson.ppf(expit(2 * Z), rate)
    return counts("poisson", [rate, 0]), x, np.c_[x - rate], [[rate]]


def geometric(p):
    x = scipy.stats.geom.ppf(expit(2 * Z), p) - 1
    return counts("geometric", [p, 0]), x, np.c_[1 - p - x * p], [[1 - p]]


def two_poissons(a, b):
    x = np.r_[np.arange(20), b + np.arange(21)] * 1.0
    scores = np.c_[(x - a) * (x < 20), (x - b) * (x >= b)]
    return counts("mixture", [a, b]), x, scores, np.diag([a, b]) / 2


gaussian = location_scale("normal", lambda z: z, [1, 2])
student = location_scale("student", lambda z: 4 * z / (3 + z * z), [2 / 3, 1])
cauchy = location_scale("cauchy", lambda z: 2 * z / (1 + z * z), [0.5, 0.5])
laplace = location_scale("laplace", lambda z: np.where(z < 0, -1, 1), [1, 1])


def assert_kernel(k, x, scores, information, tolerance):
    expected = scores @ np.linalg.solve(information, scores.T)
    assert_allclose(km.gram(k, x), expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("case", "theta"),
    [
        (gaussian, (0, 1)),
        (gaussian, (30, 1)),
        (gaussian, (-1e4, 1)),
        (gaussian, (1e-6, 1e-8)),
        (gaussian, (1e9, 1e8)),
        (student, (0, 1)),
        (cauchy, (0, 1)),
        (cauchy, (1e3, 0.1)),
        (laplace, (0.3, 1)),
        (mixture, (0, 20)),
        (mixture, (0, 1000)),
        (gamma, (3, 2)),
        (gamma, (0.1, 1)),
        (beta, (2, 5)),
        (beta, (0.5, 0.5)),
        (poisson, (3,)),
        (poisson, (1e4,)),
        (geometric, (1e-6,)),
        (two_poissons, (3, 1e3)),
        (gaussian, (1e4, 1e-3)),
        (gamma, (1e4, 0.01)),
        (gamma, (1e5, 1)),
        (poisson, (1e8,)),
    ],
)
@pytest.mark.slow
def test_closed_forms(precision, case, theta):
    assert_kernel(*case(*theta), precision(1e-6, 1e-7 if theta == (0.5, 0.5) else 1e-8))


def test_a_count_model_has_its_closed_form(float32):
    assert_kernel(*poisson(3), 1e-6)


@pytest.mark.slow
def test_a_spike_on_a_broad_background_is_found():
    K = km.gram(line("spike", [0, 37]), 37 + 1e-6 * Z)
    assert_allclose(K, 2 * np.outer(Z, Z), atol=1e-4)


@pytest.mark.slow
def test_dropped_constants_and_cancelling_parameters_are_harmless(precision):
    assert_allclose(km.gram(line("cancelling", [0.3, 1.7]), Z + 0.3), np.outer(Z, Z), atol=1e-5)
    x = expit(Z)
    scores = np.sin(2 * np.pi * x)
    information = scipy.special.i1(1) / scipy.special.i0(1)
    assert_kernel(unit("circular", [0, 0]), x, scores[:, None], [[information]], 1e-5)


@pytest.mark.parametrize(
    ("kernel", "name", "theta", "message"),
    [
        (line, "no_normaliser", (0, 1), "mean score.*normalized=False"),
        (line, "uniform", (2, 0), "mean score.*support may depend on theta"),
        (line, "window", (2, 0), "support depends on theta"),
        (line, "poisson", (3, 0), "mean score.*Counts"),
        (line, "exponential", (2, 0), "support may be wider"),
        (line, "underflowing", (0, 1), "mass found is 0.5.*mode"),
        (line, "hidden_nan", (1, 0), "score is not finite.*jnp.where"),
        (line, "normal", (0, np.nan), "No mass"),
        (positive, "normal", (2.5, 1), "mean score.*declared support"),
        (unit, "cut_normal", (0.5, 0), "mass changes with theta.*narrower"),
        (unit, "beta", (0.1, 0.1), "singular at an end"),
    ],
)
@pytest.mark.parametrize(
    "precision", ["float32", pytest.param("float64", marks=pytest.mark.slow)], indirect=True
)
def test_unsound_models_are_refused(precision, kernel, name, theta, message):
    with pytest.raises(ValueError, match=message):
        km.gram(kernel(name, theta), expit(Z))


@pytest.mark.slow
def test_points_outside_the_declared_support():
    with pytest.raises(ValueError, match=r"row 0 lies outside"):
        km.gram(positive("normal", [30, 1]), Z)
    with pytest.raises(ValueError, match=r"row 1\b.*outside"):
        km.gram(counts("geometric", [0.5, 0]), Z + 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_invariance_and_mean_diagonal_at_random_parameters(precision, seed):
    rng = np.random.default_rng(seed)
    mean, sd, shape = rng.normal(), *np.exp(rng.uniform(-1, 2, 2))
    pairs = [
        (
            line("normal", [mean, sd]),
            line("natural", [mean / sd**2, 0.5 / sd**2]),
            scipy.stats.norm(mean, sd),
        ),
        (
            positive("gamma", [1 + shape, sd]),
            positive("by_mean", [np.log1p(shape), (1 + shape) * sd]),
            scipy.stats.gamma(1 + shape, scale=sd),
        ),
    ]
    tolerance = precision(1e-4, 1e-9)
    for kernel, reparameterised, distribution in pairs:
        x = distribution.ppf(LEVELS)
        K = km.gram(kernel, x)
        assert_allclose(km.gram(reparameterised, x), K, atol=tolerance * K.max())
        assert_allclose(WEIGHTS @ np.diag(K), 2, rtol=tolerance)


@pytest.mark.slow
def test_gradients_under_jit_and_vmap_follow_the_mass_and_a_kink():
    def log_density(kind, theta, x):
        z = jnp.abs(x - theta[0]) / theta[1]
        return jnp.where(kind == 0, -z * z / 2, -z) - (kind < 2) * jnp.log(theta[1])

    def entry(theta, kind, x):
        return km.Fisher(functools.partial(log_density, kind), theta, km.Continuous())(*x)

    def truth(theta, kind, x):
        z = (x - theta[0]) / theta[1]
        smooth = z.prod() + (z * z - 1).prod() / 2
        return jnp.where(kind == 0, smooth, jnp.sign(z).prod() + (jnp.abs(z) - 1).prod())

    thetas = np.array([[0, 1], [-500, 0.02], [0.3, 1], [70, 0.5], [0, 2]])
    arguments = thetas, np.array([0, 0, 1, 1, 2.0]), thetas[:, :1] + thetas[:, 1:] * [-0.4, 1.7]
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(f)))(*arguments) for f in (entry, truth))
    for got, wanted in zip(found, expected, strict=True):
        assert_allclose(got[:4], wanted[:4], rtol=1e-7)
        assert np.isnan(got[4]).all()


@pytest.mark.slow
def test_gradient_of_a_count_model():
    k = km.Fisher(lambda rate, x: stats.poisson.logpmf(x, rate), 3.0, km.Counts())
    assert_allclose(jax.grad(lambda k: k(1, 7))(k).theta, 2 / 9, rtol=1e-10)


@pytest.mark.slow
def test_unnormalised_model_and_gradients_in_theta_and_a_bound():
    def log_density(theta, x):
        return theta["offset"] - ((x - theta["mu"]) / theta["sigma"]) ** 2 / 2

    @jax.jit
    @jax.value_and_grad
    def entry(values):
        theta = {"mu": values[0], "offset": 0.3, "sigma": values[1]}
        return km.Fisher(log_density, theta, km.Continuous(values[2]), normalized=False)(1.0, 2.5)

    def truth(mu, sigma, lower):
        d = scipy.stats.truncnorm((lower - mu) / sigma, np.inf, mu, sigma)
        m1, m2, m3, m4 = (d.moment(order) for order in (1, 2, 3, 4))
        covariance = np.array([[m2, m3], [m3, m4]]) - np.outer([m1, m2], [m1, m2])
        return [1 - m1, 1 - m2] @ np.linalg.solve(covariance, [2.5 - m1, 6.25 - m2])

    assert_allclose(entry(jnp.array([0.0, 1, -40]))[0], 2.5)
    at = np.array([0.5, 1.2, 0.2])
    slopes = [(truth(*(at + h)) - truth(*(at - h))) / 2e-5 for h in 1e-5 * np.eye(3)]
    value, gradient = entry(at)
    assert_allclose(value, truth(*at), rtol=1e-9)
    assert_allclose(gradient, slopes, rtol=1e-6)


plane = menu(
    ridge=lambda x, a, b: normal(x[0], a, 1e-2) + normal(x[1], b + 3e3 * (x[0] - a), 2),
    banana=lambda x, a, b: normal(x[0], a) + normal(x[1], b * x[0] ** 2, 0.2),
    modes=lambda x, a, b: jnp.logaddexp(normal(x, a).sum(), normal(x, b).sum()),
    kinks=lambda x, a, b: -jnp.abs(x[0] - a) - jnp.abs(x[1] - b),
)


@pytest.mark.parametrize(
    ("name", "theta", "expected"),
    [
        ("ridge", (100, -3e3), [[1e4 + 9e6 / 4, -750], [-750, 0.25]]),
        ("banana", (0, 1), np.diag([1, 75])),
        ("modes", (-40, 300), np.eye(2)),
        ("kinks", (0.3, 7), np.eye(2)),
    ],
)
@pytest.mark.slow
def test_two_coordinates(name, theta, expected):
    k = plane(km.Continuous([-np.inf] * 2), name, theta)
    assert_allclose(km.information(k), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.slow
def test_three_coordinates_with_every_kind_of_bound(float32):
    def log_density(t, x):
        first = stats.expon.logpdf(x[0], scale=t[0]) + normal(x[1], t[1] + x[0])
        return first + jnp.log(t[2]) + (t[2] - 1) * jnp.log(x[2])

    support = km.Continuous([0, -np.inf, 0], [np.inf, np.inf, 1])
    information = km.information(km.Fisher(log_density, [2, 50, 0.5], support))
    assert_allclose(information, np.diag([0.25, 1, 4]), atol=2e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.Continuous(np.zeros(4)), "Sampled"),
        (lambda: km.Continuous(1, 0), "lower < upper"),
        (lambda: km.Continuous(None, 0), "no bound"),
        (lambda: km.Continuous([0, 0], [1, 1, 1]), "2 coordinates"),
        (lambda: km.gram(line("normal", [0, 1]), np.ones((3, 5))), r"\(5,\).*Sampled"),
    ],
)
def test_bad_bounds(call, message):
    with pytest.raises(ValueError, match=message):
        call()
