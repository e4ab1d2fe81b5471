"""Laplace's method, against scikit-learn and against dense NumPy on all latent values at once."""

import enum
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.scipy import stats as jstats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, linalg, optimize, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import kmjax as km

rng = np.random.default_rng(0)
N = 30
X, NEW = rng.normal(size=(N, 2)), rng.normal(size=(4, 2))
SIGNAL = np.sin(X[:, 0]) + X[:, 1] / 2
TWO = SIGNAL + 0.5 * rng.normal(size=N) > 0
THREE = np.digitize(SIGNAL + 0.5 * rng.normal(size=N), [-0.5, 0.5])
COUNTS = rng.poisson(np.exp(1 + SIGNAL))
OUTLYING = SIGNAL + 0.2 * rng.normal(size=N) + 2.0 * (np.arange(N) % 7 == 0)

poisson = lambda f, y: jstats.poisson.logpmf(y, jnp.exp(f))
student = lambda f, y, scale=0.4: jstats.t.logpdf(y, 3, f, scale)
varying = lambda f, y: jstats.norm.logpdf(y, f[0], jnp.exp(f[1] / 4))
# Each case has the observations, the options, and the log-density of a vector of latent values.
CASES = {
    "logistic": (
        TWO,
        {"likelihood": "categorical"},
        lambda f, y: y * f[0] - jnp.logaddexp(0, f[0]),
    ),
    "softmax": (THREE, {"likelihood": "categorical"}, lambda f, y: jax.nn.log_softmax(f)[y]),
    "poisson": (COUNTS, {"likelihood": poisson}, lambda f, y: poisson(f[0], y)),
    "student": (OUTLYING, {"likelihood": student}, lambda f, y: student(f[0], y)),
    "varying": (OUTLYING, {"likelihood": varying, "outputs": 2}, varying),
}
ROUTES = {
    "dense": (lambda a: 2.0 * km.RBF(a), lambda a: 2.0 * kernels.RBF(a)),
    "features": (lambda a: km.Linear() + a**2, kernels.DotProduct),
}
each_route = pytest.mark.parametrize("route", ROUTES)


@functools.cache
def derivatives(name):
    fn = CASES[name][2]
    return jax.jit(jax.vmap(lambda f, y: (fn(f, y), jax.grad(fn)(f, y), jax.hessian(fn)(f, y))))


def reference(name, kernel, mean=0.0):
    """The evidence, the means and the joint covariance at NEW, from whitened latent values."""
    y, c = CASES[name][0], {"softmax": 3, "varying": 2}.get(name, 1)
    values, vectors = np.linalg.eigh(kernel(np.r_[X, NEW]))
    R, new = np.split(np.kron(vectors * np.sqrt(np.maximum(values, 0)), np.eye(c)), [N * c])

    def parts(u):
        with jax.enable_x64(True):
            value, slope, bend = map(np.asarray, derivatives(name)((R @ u + mean).reshape(N, c), y))
        H = np.eye(len(u)) - R.T @ linalg.block_diag(*bend) @ R
        return u @ u / 2 - value.sum(), u - R.T @ slope.ravel(), H

    first = lambda u: parts(u)[:2]
    u = optimize.minimize(first, np.zeros(R.shape[1]), jac=True, method="BFGS").x
    for _ in range(3):
        u = u - np.linalg.solve(*parts(u)[:0:-1])
    loss, _, H = parts(u)
    covariance = (new @ np.linalg.solve(H, new.T)).reshape(4, c, 4, c)
    return -loss - np.linalg.slogdet(H)[1] / 2, (new @ u + mean).reshape(4, c), covariance


def test_two_classes_equal_scikit_learn(float32):
    theirs = 2.0 * kernels.RBF([0.7, 1.5])
    model = GaussianProcessClassifier(theirs, optimizer=None).fit(X, TWO)
    value, gradient = model.log_marginal_likelihood(theirs.theta, eval_gradient=True)

    def f(logs):
        k = jnp.exp(logs[0]) * km.RBF(jnp.exp(logs[1:]))
        return km.log_marginal_likelihood(k, X, TWO, likelihood="categorical")

    ours = jax.jit(jax.value_and_grad(f))(theirs.theta)
    assert_allclose(np.hstack(ours), np.r_[value, gradient], rtol=1e-5)


@pytest.mark.slow
@each_route
@pytest.mark.parametrize("name", CASES)
def test_the_posterior_is_the_normal_at_the_mode(name, route, float32):
    (y, options, _), (build, theirs) = CASES[name], ROUTES[route]
    evidence, mean, covariance = reference(name, theirs(1.3), 0.25)
    found = km.log_marginal_likelihood(build(1.3), X, y, mean=0.25, **options)
    assert found == pytest.approx(evidence, 1e-6)
    posterior = km.regress(build(1.3), X, y, mean=0.25, **options)
    assert_allclose(posterior.mean(NEW), mean.squeeze(), atol=1e-6, strict=False)
    assert_allclose(posterior.covariance(NEW), covariance.squeeze(), atol=1e-6)
    assert_allclose(posterior.variance(NEW), np.einsum("iaia->ia", covariance).squeeze(), atol=1e-6)
    draws = posterior.sample(jax.random.key(0), NEW, 20_000).reshape(20_000, -1)
    assert_allclose(draws.mean(axis=0), mean.ravel(), atol=0.03 * covariance.max() ** 0.5)
    assert_allclose(np.cov(draws.T).ravel(), covariance.ravel(), atol=0.04 * covariance.max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route"),
    [("softmax", "dense"), ("student", "dense"), ("varying", "dense"), ("varying", "features")],
)
def test_two_derivatives_in_the_kernel_and_the_mean(name, route):
    (y, options, _), (build, theirs) = CASES[name], ROUTES[route]
    f = lambda t: km.log_marginal_likelihood(build(1.3 + t), X, y, mean=t / 2, **options)
    below, at, above = (reference(name, theirs(1.3 + t), t / 2)[0] for t in (-1e-3, 0, 1e-3))
    slope, bend = jax.jit(lambda t: jax.jvp(jax.grad(f), [t], [1.0]))(0.0)
    assert slope == pytest.approx((above - below) / 2e-3, 1e-4)
    assert bend == pytest.approx((above - 2 * at + below) / 1e-6, 1e-3)


@pytest.mark.slow
@each_route
def test_a_normal_likelihood_is_regression_with_its_gradient_under_vmap(route, float32):
    k = ROUTES[route][0](1.3)

    def evidence(noise):
        normal = lambda f, y: jstats.norm.logpdf(y, f, jnp.sqrt(noise))
        return km.log_marginal_likelihood(k, X, OUTLYING, likelihood=normal)

    exact = lambda noise: km.log_marginal_likelihood(k, X, OUTLYING, noise)
    noises = jnp.array([1e-6, 0.3])
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(f)))(noises) for f in (evidence, exact))
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.slow
def test_fit_learns_the_likelihoods_own_scale(float32):
    x = np.linspace(0, 10, 150)
    y = (
        np.sin(x)
        + 0.1 * np.random.default_rng(1).standard_t(3, 150)
        + 5 * (np.arange(150) % 20 == 3)
    )

    def loss(p):
        likelihood = lambda f, y: student(f, y, p["scale"])
        return -km.log_marginal_likelihood(p["kernel"], x, y, likelihood=likelihood)

    result = km.fit(loss, {"kernel": 1.0 * km.RBF(), "scale": km.Positive(1.0)})
    scale = result.params["scale"].value
    assert result.converged and 0.08 < scale < 0.16
    posterior = km.regress(
        result.params["kernel"], x, y, likelihood=lambda f, y: student(f, y, scale)
    )
    assert np.abs(posterior.mean(x) - np.sin(x)).max() < 0.15


def integrated(density, mean, variance, peak):
    integrand = lambda f: density(f) * stats.norm.pdf(f, mean, variance**0.5)
    ends = mean + 12 * variance**0.5 * np.array([-1, 1])
    cuts = peak + np.array([-1, -0.1, -0.01, 0, 0.01, 0.1, 1])
    return integrate.quad(integrand, *ends, points=cuts, limit=500, epsabs=0)[0]


@pytest.mark.slow
def test_the_predictive_density_resolves_a_narrow_likelihood():
    new, y = np.r_[NEW[:2], [[9, 9], [9, 9]]], np.array([3, 0, 20_000, 0])
    posterior = km.regress(9.0 * km.RBF(), X, COUNTS, likelihood=poisson)
    rows = zip(y, np.array(posterior.mean(new)), np.array(posterior.variance(new)), strict=True)
    expected = [
        integrated(lambda f, y=y: stats.poisson.pmf(y, np.exp(f)), m, v, np.log(y + 1))
        for y, m, v in rows
    ]
    assert_allclose(posterior.log_density(new, y), np.log(expected), atol=1e-6)

    posterior = km.regress(
        2.0 * km.RBF(), X, SIGNAL, likelihood=functools.partial(student, scale=0.05)
    )
    expected = [integrated(lambda f, y=y: stats.t.pdf(y, 3, f, 0.05), 0, 2, y) for y in (0.3, 6)]
    assert_allclose(posterior.log_density(new[2:], [0.3, 6]), np.log(expected), atol=1e-5)


@pytest.mark.slow
def test_the_predictive_density_of_two_outputs():
    posterior = km.regress(2.0 * km.RBF(), X, OUTLYING, likelihood=varying, outputs=2)
    y, draws = np.array([0.0, 1, -2, 5]), posterior.sample(jax.random.key(0), NEW, 2_000_000)
    densities = stats.norm.pdf(y, draws[..., 0], np.exp(draws[..., 1] / 4))
    error = densities.std(axis=0) / 1400 + 2e-3 * densities.mean(axis=0)
    assert np.all(np.abs(np.exp(posterior.log_density(NEW, y)) - densities.mean(0)) < 4 * error)


@pytest.mark.parametrize("scale", [2.0, 1e4])
def test_two_probabilities_are_the_mean_of_the_logistic(scale):
    classifier = km.classify(scale * km.RBF(), X, np.where(TWO, "yes", "no"))
    moments = zip(np.array(classifier.mean(NEW)), np.array(classifier.variance(NEW)), strict=True)
    expected = np.array([integrated(special.expit, m, v, 0) for m, v in moments])
    assert_allclose(classifier.probabilities(NEW), np.c_[1 - expected, expected], atol=1e-8)
    at_mode = classifier.probabilities(NEW, average=False)
    assert_allclose(at_mode[:, 1], special.expit(np.asarray(classifier.mean(NEW))))
    assert_array_equal(classifier.predict(NEW), np.where(expected > 0.5, "yes", "no"))


@pytest.mark.slow
@each_route
def test_several_probabilities_are_the_mean_of_the_softmax(route, float32):
    classifier = pickle.loads(pickle.dumps(km.classify(ROUTES[route][0](1.3), X, 10 * THREE)))
    _, mean, covariance = reference("softmax", ROUTES[route][1](1.3))
    draws = [rng.multivariate_normal(mean[i], covariance[i, :, i], 10**6) for i in range(4)]
    expected = special.softmax(draws, axis=2).mean(axis=1)
    assert_allclose(classifier.probabilities(NEW), expected, atol=2e-3)
    found = classifier.log_density(NEW, [20, 0, 10, 0])
    assert_allclose(np.exp(found), expected[range(4), [2, 0, 1, 0]], atol=2e-3)
    assert_array_equal(jax.jit(lambda c: c.predict(NEW))(classifier), 10 * expected.argmax(axis=1))


@pytest.mark.slow
def test_labels_of_any_type():
    words, Answer = np.where(TWO, "yes", "no"), enum.Enum("Answer", "NO YES")
    expected = km.classify(km.RBF(), X, TWO).predict(NEW)
    forms = [
        *(words.tolist(), pd.Series(words), pd.Categorical(words), pl.DataFrame({"y": words})),
        *(2.0 * TWO - 1, jnp.asarray(TWO), TWO.astype("M8[D]"), [(0, int(x)) for x in TWO]),
        *([list(Answer)[int(x)] for x in TWO], [1 if x else "none" for x in TWO]),
    ]
    for labels in forms:
        listed = labels if isinstance(labels, list) else np.ravel(labels)
        by_truth = {bool(x): listed[i] for i, x in enumerate(TWO)}
        found = km.classify(km.RBF(), X, labels).predict(NEW)
        assert list(found) == [by_truth[x] for x in expected]


@pytest.mark.slow
def test_traced_labels():
    f = lambda y, **kw: km.log_marginal_likelihood(km.RBF(), X, y, likelihood="categorical", **kw)
    assert_allclose(jax.vmap(f)(np.array([2 * TWO - 1, 1 + ~TWO])), [f(TWO)] * 2)
    assert_allclose(jax.jit(functools.partial(f, outputs=3))(THREE), f(THREE))
    assert np.isnan(jax.jit(f)(THREE))


@pytest.mark.slow
def test_a_fisher_kernel_classifies_a_million_points(float32):
    x = np.random.default_rng(0).normal(size=1_000_000).astype(np.float32)
    labels = np.random.default_rng(1).random(len(x)) < special.expit(2 * x - (x**2 - 1))
    normal = lambda theta, x: jstats.norm.logpdf(x, theta[0], theta[1])
    k = km.Fisher(normal, np.array([0.0, 1.0]), km.Known(np.diag([1.0, 2.0])))
    assert_allclose(km.classify(k, x, labels).mean([-1, 0, 1]), [-2, 1, 2], atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (OUTLYING, {"likelihood": lambda f, y: -5 * jnp.abs(y - f)}, "did not converge"),
        (SIGNAL**2, {"likelihood": lambda f, y: -10 * (y - f**2) ** 2}, "no maximum"),
        (COUNTS + 1, {"likelihood": lambda f, y: y * jnp.log(f) - f}, "row 0.*mean="),
        (np.r_[0, np.nan, TWO[2:]], {"likelihood": lambda f, y: jnp.where(y == 1, f, 0)}, "row 1"),
        (THREE + 1, {"likelihood": CASES["softmax"][2], "outputs": 3}, "range"),
        (X, {"likelihood": student}, "one real number"),
        (COUNTS[1:], {"likelihood": poisson}, "one row per point"),
        (COUNTS, {"likelihood": "poisson"}, "'categorical' or a function"),
        (COUNTS, {"likelihood": poisson, "noise": 0.1}, "either noise or likelihood"),
        (COUNTS, {"likelihood": poisson, "method": "iterative"}, "takes no likelihood"),
        (["a"] * N, {"likelihood": "categorical"}, "two classes or more"),
        (["a", "b", None] * 10, {"likelihood": "categorical"}, "row 2 is missing"),
        (pd.array([1, 2, None] * 10), {"likelihood": "categorical"}, "row 2 is missing"),
        (np.eye(3)[THREE], {"likelihood": "categorical"}, "argmax"),
        (THREE + 1, {"likelihood": "categorical", "outputs": 3}, "not among the classes"),
    ],
)
def test_refusals(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        km.log_marginal_likelihood(km.RBF(), X, y, **options)
