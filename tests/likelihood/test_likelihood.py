"""The likelihood kernels against closed forms."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import special
from scipy import stats as truth

import kmjax as km
from kmjax.testing import check_kernel

rng = np.random.default_rng(0)
DRAWS = rng.normal(size=9)
WEIGHTS = rng.dirichlet(np.ones(9))


def normal(mean, x):
    return stats.norm.logpdf(x, mean, 0.8).sum()


def normal_prior(centre, mean):
    return -0.5 * jnp.square((mean - centre) / 1.5).sum()


def bernoulli(p, x):
    return stats.bernoulli.logpmf(x, p)


def poisson(rate, x):
    return stats.poisson.logpmf(x, rate)


def log_normal_kernel(s, t, centre=0.5):
    return truth.multivariate_normal([centre] * 2, 2.25 + 0.64 * np.eye(2)).logpdf([s, t])


def normal_density(centre=0.5, support=None):
    return km.Density(functools.partial(normal_prior, centre), support or km.Continuous())


CASES = {
    "normal": (
        (normal, normal_density, -0.3, 1.2),
        (0.03641943616927, 11.48130897561, 3.103637695312, 0.33464922966),
    ),
    "bernoulli": (
        (
            bernoulli,
            lambda: km.Density(lambda p: stats.beta.logpdf(p, 2, 3), km.Continuous(0, 1)),
            1,
            0,
        ),
        (0.2, 0.4106214887073, -0.2213229557371, -0.8161200204511),
    ),
    "poisson": (
        (poisson, lambda: km.Density(lambda r: 2 * jnp.log(r) - 2 * r, km.Continuous(0)), 1, 4),
        (0.0128173828125, 4.605672006283, -0.1702637326071, -0.2552950258175),
    ),
}


@functools.cache
def placed(name, x64):
    return CASES[name][0][1]().placed()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "x64"), [("normal", True), ("bernoulli", False), ("poisson", False)]
)
def test_reference_values(name, x64):
    (log_density, _, s, t), expected = CASES[name]
    with jax.enable_x64(x64):
        prior = placed(name, x64)
        ks = [km.Likelihood(log_density, prior)]
        ks += [km.LogLikelihood(log_density, prior, k) for k in ("raw", "centered", "standardized")]
        found = [km.gram(k, [s], [t])[0, 0] for k in ks]
    assert_allclose(found, expected, rtol=1e-10 if x64 else 5e-6)


@pytest.mark.slow
def test_far_points_are_right_or_an_error():
    k, X = km.Likelihood(normal, placed("normal", True)), [-25.0, 0.0, 30.0]
    expected = [[log_normal_kernel(s, t) for t in X] for s in X]
    assert_allclose(km.log_gram(k, X), expected, rtol=1e-10)
    with pytest.raises(ValueError, match="do not resolve the likelihood at row 1"):
        km.log_gram(k, [0.0, 60.0, 1.0])
    spoiled = np.arange(3) == 1
    K = jax.jit(km.gram)(k, jnp.array([0.0, 60.0, 1.0]))
    assert (np.isnan(K) == spoiled | spoiled[:, None]).all()


@pytest.mark.slow
def test_sharp_likelihoods_are_right_or_an_error():
    def sharp(sd, mean, x):
        return stats.norm.logpdf(x, mean, sd)

    build = lambda sd: km.Likelihood(functools.partial(sharp, sd), placed("normal", True))
    expected = truth.multivariate_normal([0.5] * 2, 2.25 + 1e-4 * np.eye(2)).pdf([1, 1.01])
    assert_allclose(build(0.01)(1.0, 1.01), expected, rtol=1e-9)
    with pytest.raises(ValueError, match="much sharper than the prior"):
        build(1e-3)(1.0, 1.01)


@pytest.mark.slow
def test_gradient_in_the_prior_and_its_bounds():
    def value(centre, upper):
        return km.Likelihood(normal, normal_density(centre, km.Continuous(-1.0, upper)))(-0.3, 1.2)

    def expected(centre, upper):
        # The product of the three Normal densities is a Normal density in the mean.
        precision = 1 / 2.25 + 2 / 0.64
        posterior = truth.norm((centre / 2.25 + 0.9 / 0.64) / precision, precision**-0.5)
        inside = lambda law: law.cdf(upper) - law.cdf(-1)
        whole = np.exp(log_normal_kernel(-0.3, 1.2, centre))
        return whole * inside(posterior) / inside(truth.norm(centre, 1.5))

    found, slopes = jax.jit(jax.value_and_grad(value, (0, 1)))(0.5, 2.0)
    assert_allclose(found, expected(0.5, 2.0), rtol=1e-9)
    differences = [expected(0.5 + a, 2 + b) - expected(0.5 - a, 2 - b) for a, b in 1e-5 * np.eye(2)]
    assert_allclose(slopes, np.array(differences) / 2e-5, rtol=1e-6)


@pytest.mark.slow
def test_extreme_nodes_do_not_spoil_the_gradient(float32):
    prior = placed("poisson", False)

    def scaled(factor, scale, x):
        return stats.norm.logpdf(x, 0, factor * scale)

    def value(factor):
        k = km.Likelihood(functools.partial(scaled, factor), prior)
        return km.gram(k, [0.0, 2.0]).sum()

    slope = jax.jit(jax.value_and_grad(value))
    assert_allclose(slope(9.0)[1], (slope(9.05)[0] - slope(8.95)[0]) / 0.1, rtol=1e-3)


def test_padded_sequences():
    counts = lambda rate, x: jnp.where(x.mask, poisson(rate, x.values), 0).sum()
    K = km.gram(km.Likelihood(counts, km.Nodes([1, 2])), km.pad([[1, 2], [3]]))
    assert_allclose(K[0, 1], truth.poisson.pmf([[1], [2], [3]], [1, 2]).prod(axis=0).mean())


@pytest.mark.slow
def test_density_over_a_pytree():
    log_density = lambda theta, x: normal(theta["mean"], x[0]) + poisson(theta["rate"], x[1])
    log_prior = lambda t: normal_prior(0.5, t["mean"]) + 2 * jnp.log(t["rate"]) - 2 * t["rate"]
    prior = km.Density(log_prior, {"rate": km.Continuous(0), "mean": km.Continuous()})
    found = km.Likelihood(log_density, prior)((-0.3, 1), (1.2, 4))
    assert_allclose(found, 0.03641943616927 * 0.0128173828125, rtol=1e-6)


@pytest.mark.slow
def test_discrete_priors():
    trials = np.arange(200)
    binomial = lambda n, x: stats.binom.logpmf(x, n, 0.25)
    P = truth.binom.pmf(np.array([[0], [3], [9]]), trials, 0.25)
    expected = (P * truth.poisson.pmf(trials, 12)) @ P.T
    for support in km.Counts(), km.Finite(trials):
        k = km.Likelihood(binomial, km.Density(lambda n: poisson(12.0, n) + 3, support))
        assert_allclose(km.gram(k, [0, 3, 9]), expected, rtol=1e-10)


@pytest.mark.slow
def test_nodes_distance_and_gradients():
    X, weights = DRAWS[:4], np.append(WEIGHTS[:8], 0)

    def expected(draws, weights):
        P = stats.norm.pdf(X[:, None], draws, 0.8)
        return (P * weights / weights.sum()) @ P.T

    build = lambda draws, weights: km.Likelihood(normal, km.Nodes(draws, weights))
    K = expected(DRAWS, weights)
    assert_allclose(
        km.distance(build(DRAWS, weights), X) ** 2,
        np.add.outer(*[np.diag(K)] * 2) - 2 * K,
        atol=1e-15,
    )
    slopes = lambda gram: jax.jit(jax.grad(lambda *a: gram(*a).sum(), (0, 1)))(DRAWS, weights)
    assert_allclose(slopes(lambda *a: km.gram(build(*a), X)), slopes(expected), atol=1e-12)


@pytest.mark.slow
def test_underflow_in_many_dimensions(float32):
    draws, X = (rng.normal(size=(n, 100)).astype(np.float32) for n in (50, 4))
    X[2:] = 3 * draws[:2] * [[1], [2]]
    logs = truth.norm.logpdf(X[:, None].astype(float), draws, 0.8).sum(-1)
    expected = special.logsumexp(logs[:, None] + logs, axis=-1) - np.log(50)
    k = km.Likelihood(normal, km.Nodes(draws))
    assert_allclose(km.log_gram(2 * k, X), np.log(2) + expected, rtol=1e-6)
    unit = np.exp(expected - np.add.outer(*[np.diag(expected)] * 2) / 2)
    F = km.features(km.normalize(2 * k), X)
    assert_allclose(F @ F.T, unit, atol=1e-3)
    assert_allclose(km.gram(km.normalize(k + k), X), unit, atol=1e-3)
    assert_allclose(km.diagnose(k).effective_nodes, 50, rtol=1e-5)
    assert km.diagnose(k, X).effective_nodes < 1.1


def test_centring_ignores_terms_without_theta(float32):
    shifted = lambda mean, x: 0.25 * x * mean + 4096 * x * x
    draws, X = np.arange(8) / 8, np.array([0.0, 1.0, 2.0])
    K = km.gram(km.LogLikelihood(shifted, km.Nodes(draws)), X)
    assert_allclose(K, np.outer(X, X) * draws.var() / 16, rtol=1e-6)
    K = km.gram(km.LogLikelihood(shifted, km.Nodes(draws), "standardized"), X)
    assert_allclose(K, np.outer(X > 0, X > 0), atol=1e-6)


@pytest.mark.slow
def test_nodes_that_are_networks():
    networks = eqx.filter_vmap(lambda key: eqx.nn.MLP("scalar", "scalar", 3, 1, key=key))(
        jax.random.split(jax.random.key(0), 5)
    )
    k = km.LogLikelihood(lambda net, xy: normal(net(xy[0]), xy[1]), km.Nodes(networks), "raw")
    logs = truth.norm.logpdf(1, eqx.filter_vmap(lambda net: net(jnp.asarray(0.5)))(networks), 0.8)
    assert_allclose(k((0.5, 1.0), (0.5, 1.0)), np.mean(logs**2))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [km.Likelihood, km.LogLikelihood])
def test_conformance(kernel):
    check_kernel(kernel(normal, km.Nodes(DRAWS, WEIGHTS)), DRAWS[:5])


def test_an_impossible_point():
    uniform = lambda top, x: jnp.log(x < top) - jnp.log(top)
    nodes = km.Nodes([1, 2])
    assert_allclose(km.diag(km.Likelihood(uniform, nodes), [0.5, 1.5, 3]), [5 / 8, 1 / 8, 0])
    with pytest.raises(ValueError, match="-inf at row 1 and node 0"):
        km.gram(km.LogLikelihood(uniform, nodes), [0.5, 1.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.Nodes([1, 2], [1, -1]), "weights must be non-negative"),
        (lambda: km.Nodes([1, 2], [1]), "2 thetas"),
        (lambda: km.Likelihood(normal, DRAWS), "prior must be km.Nodes"),
        (lambda: km.Density(jnp.sin, (0, 1)), "support must be"),
        (lambda: km.LogLikelihood(normal, km.Nodes(DRAWS), "centred"), "kind must be"),
        (lambda: km.Likelihood(poisson, km.Nodes([1, -1]))(1, 2), "nan at row 0 and node 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
