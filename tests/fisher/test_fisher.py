"""The Fisher kernel from sums, samples, data and given matrices, against closed forms."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import kmjax as km

KEY = jax.random.key(0)


def normal(theta, x):
    return stats.norm.logpdf(x, theta["mu"], theta["sigma"])


def draw_normal(key, theta):
    return theta["mu"] + theta["sigma"] * jax.random.normal(key)


def location(mu, x):
    return stats.norm.logpdf(x, mu).sum()


def softmax(logits, x):
    return jax.nn.log_softmax(logits)[x]


def poisson(rate, x):
    return stats.poisson.logpmf(x, rate)


def regression(beta, point):
    x, y = point
    return -0.5 * (y - x @ beta) ** 2


def empirical_gram(S, damping=0.0):
    S = np.asarray(S, float)
    return S @ np.linalg.solve(S.T @ S / len(S) + damping * np.eye(S.shape[1]), S.T)


def test_scores_are_theta_shaped_and_integers_are_cast(precision):
    x = np.array([-1.0, 0.5, 4.0])
    scores = km.score(normal, {"mu": 1, "sigma": km.Positive(2)}, x)
    assert_allclose(scores["mu"], (x - 1) / 4, rtol=1e-6)
    assert_allclose(scores["sigma"], (x - 1) ** 2 / 8 - 0.5, rtol=1e-6)


def test_true_and_empirical_information_differ():
    assert_allclose(km.Fisher(location, 0.0, km.Known(1.0))(2.0, 4.0), 8)
    assert_allclose(km.Fisher(location, 0.0, km.Identity())(2, 4), 8)
    assert_allclose(km.Fisher(location, 0.0, km.Empirical([2, 4]))(2.0, 4.0), 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("logits", [[0, 0, 0], [0.3, -1.1, 2.0], [0.0, -9.0, 1.0]])
def test_singular_information(precision, logits):
    p = np.exp(logits) / np.exp(logits).sum()
    k = km.Fisher(softmax, logits, km.Finite([0, 1, 2]))
    assert_allclose(km.gram(k, [0, 1, 2]), np.diag(1 / p) - 1, rtol=precision(1e-4, 1e-11))
    assert_allclose(km.information(k), np.diag(p) - np.outer(p, p), atol=precision(1e-6, 1e-14))


def rescaled(scales, beta, point):
    return regression(beta * scales, point)


@pytest.mark.slow
def test_units_of_the_parameters_do_not_matter(precision):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(40, 5)).astype("f4"), rng.normal(size=40).astype("f4")
    scales = 10.0 ** np.array([-6, -3, 0, 3, 6])
    k = km.Fisher(functools.partial(rescaled, scales), np.zeros(5), km.Empirical(data))
    expected = empirical_gram(data[0].astype(float) * data[1][:, None])
    assert_allclose(km.gram(k, data), expected, atol=precision(1e-5, 1e-10) * expected.max())


@pytest.mark.parametrize(
    ("n", "extra"), [(60, 0), pytest.param(20_000, 130, marks=pytest.mark.slow)]
)
def test_uncentred_year_in_float32(float32, n, extra):
    rng = np.random.default_rng(1)
    x = np.c_[np.ones(n), rng.integers(1990, 2021, n), rng.normal(size=(n, extra))].astype("f4")
    y = rng.normal(size=n).astype("f4")
    S = x.astype(float) * y[:, None]
    expected = S[:60] @ np.linalg.solve(S.T @ S / n, S[:60].T)
    k = km.Fisher(regression, np.zeros(2 + extra), km.Empirical((x, y)))
    assert_allclose(km.gram(k, (x[:60], y[:60])), expected, atol=1e-3 * np.abs(expected).mean())


@pytest.mark.slow
def test_large_singular_information(precision):
    logits = np.random.default_rng(2).normal(size=700) / 2
    k = km.Fisher(softmax, logits, km.Finite(range(700)))
    expected = np.diag(np.exp(logits).sum() / np.exp(logits)) - 1
    assert_allclose(km.gram(k, np.arange(700)), expected, atol=precision(1e-5, 1e-12) * 3000)


def redundant(theta, x):
    return softmax((theta["logits"] + theta["shift"]) * theta["ratio"] / theta["ratio"], x)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "diagonal"])
def test_unused_and_cancelling_parameters_are_ignored(precision, structure):
    for seed in range(20):
        logits = np.random.default_rng(seed).normal(size=4)
        theta = {"logits": logits, "shift": 0.3, "ratio": 1.7, "unused": 1.0}
        grams = [
            km.gram(km.Fisher(*model, km.Finite(range(4)), structure=structure), np.arange(4))
            for model in [(redundant, theta), (softmax, logits)]
        ]
        assert_allclose(*grams, rtol=precision(1e-4, 1e-10), atol=precision(1e-5, 1e-12))


@pytest.mark.slow
def test_sampled_information_and_its_gradient():
    def entry(sigma):
        source = km.Sampled(draw_normal, KEY, 200_000)
        return km.information(km.Fisher(normal, {"mu": 0.0, "sigma": sigma}, source))[0, 0]

    assert_allclose(jax.value_and_grad(entry)(1.0), (1, -2), atol=0.06)


@pytest.mark.slow
def test_gradient_in_theta_is_never_stale(precision):
    k = km.Fisher(poisson, 3.0, km.Finite(np.arange(60)))
    assert_allclose(jax.grad(lambda k: k(1, 7))(k).theta, 2 / 9, rtol=precision(1e-4, 1e-10))
    moved = eqx.tree_at(lambda k: k.theta, k, k.theta + 1)
    assert_allclose(moved(1, 7), -9 / 4, rtol=precision(1e-4, 1e-10))


@pytest.mark.parametrize("logits", [[0.0, 0.0, 0.0], [0.3, -1.1, 2.0]])
@pytest.mark.slow
def test_features_have_true_derivatives_at_repeated_and_zero_eigenvalues(logits):
    features = lambda t: km.features(km.Fisher(softmax, t, km.Finite([0, 1, 2])), [0, 1, 2])
    check_grads(features, (jnp.array(logits),), order=2, modes=["fwd"], eps=1e-5)
    check_grads(features, (jnp.array(logits),), order=1, modes=["rev"], eps=1e-5)


@pytest.mark.slow
def test_gradient_in_reference_data_and_damping():
    def entry(data, damping):
        theta = {"mu": 0.1, "sigma": 1.2}
        return km.Fisher(normal, theta, km.Empirical(data), damping=damping)(0.3, 1.0)

    check_grads(entry, (jnp.array([0.1, -2.0, 1.5]), 0.3), order=1, modes=["rev"])


def test_structure_and_damping():
    rng = np.random.default_rng(3)
    x, y = rng.normal(size=(4, 6)), rng.normal(size=4)
    S, build = x * y[:, None], functools.partial(km.Fisher, regression, np.zeros(6))
    source = km.Empirical((x, y))
    assert_allclose(km.gram(build(source, damping=0.2), (x, y)), empirical_gram(S, 0.2))
    diagonal = build(source, structure="diagonal", damping=0.2)
    assert_allclose(km.gram(diagonal, (x, y)), S / ((S * S).mean(0) + 0.2) @ S.T)
    with pytest.raises(ValueError, match=r"4 points for 6 parameters.*damping"):
        km.gram(build(source), (x, y))


@pytest.mark.parametrize(
    "value",
    [
        [[0.25, 0], [0, 0.5]],
        {"mu": 0.25, "sigma": 0.5},
        lambda t: {"mu": t["sigma"] ** -2, "sigma": 2 * t["sigma"] ** -2},
        lambda t: jnp.diag(jnp.array([1.0, 2.0])) / t["sigma"] ** 2,
    ],
)
def test_known_information(value):
    z = np.array([-1.0, 0.25, 2.0])
    k = km.Fisher(normal, {"mu": 1.0, "sigma": 2.0}, km.Known(value))
    assert_allclose(km.gram(k, 1 + 2 * z), np.outer(z, z) + np.outer(z * z - 1, z * z - 1) / 2)


def gamma_sequence(shape, x):
    return jnp.where(x.mask, stats.gamma.logpdf(x.values, shape), 0).sum()


@pytest.mark.parametrize(("length", "fill"), [(5, 0.0), (50, np.nan)])
def test_padding_does_not_reach_the_scores(length, fill):
    sequences = [[1.0, 2.0], [0.5], [3.0, 1.0, 4.0]]
    values, mask = km.pad(sequences, length)
    scores = km.score(gamma_sequence, 1.5, km.Padded(np.where(mask, values, fill), mask))
    digamma = 2 - np.euler_gamma - 2 * np.log(2)
    assert_allclose(scores, [(np.log(s) - digamma).sum() for s in sequences])


def test_point_outside_the_support():
    k = km.Fisher(poisson, 3.0, km.Identity())
    with pytest.raises(ValueError, match=r"row 1.*support"):
        km.gram(k, [2.0, -1.0, 4.0])
    bad = np.array([False, True, False])
    for K in jax.jit(km.gram)(k, jnp.array([2.0, -1, 4])), km.gram(k, [2.0, np.nan, 4.0]):
        assert (np.isnan(K) == bad | bad[:, None]).all()
    with pytest.raises(ValueError, match="row 2 of the Empirical data"):
        km.gram(km.Fisher(poisson, 3.0, km.Empirical([1, 2, -1])), [1])


def test_a_label_out_of_range_is_not_clamped():
    k = km.Fisher(softmax, np.zeros(3), km.Identity())
    with pytest.raises(ValueError, match=r"row 2 lies outside.*out of range"):
        km.gram(k, [1, 2, 3])
    assert np.isnan(jax.jit(km.gram)(k, np.array([1, 2, 3]))).all()


def test_a_scalar_model_takes_one_column():
    k = km.Fisher(poisson, 3.0, km.Known(1 / 3))
    assert_allclose(km.gram(k, [[1], [7]]), np.outer([-2, 4], [-2, 4]) / 3)


@pytest.mark.slow
def test_network_as_theta_and_plain_transforms():
    net = eqx.nn.MLP(2, "scalar", 3, 1, activation=jnp.tanh, key=KEY)
    k = km.Fisher(lambda net, x: net(x), net, km.Identity())
    X = np.random.default_rng(0).normal(size=(3, 2))
    grads = [jax.tree.leaves(eqx.filter_grad(lambda net, x=x: net(x))(net)) for x in X]
    S = np.array([np.concatenate([g.ravel() for g in leaves]) for leaves in grads])
    assert_allclose(jax.jit(km.gram)(k, X), S @ S.T)
    assert jax.tree.structure(jax.grad(lambda k: km.gram(k, X).sum())(k)) == jax.tree.structure(k)


@pytest.mark.slow
def test_working_memory_does_not_grow_with_the_samples():
    def temporary_bytes(number):
        k = km.Fisher(location, np.zeros(50), km.Sampled(draw_vector, KEY, number))
        gradient = jax.jit(jax.grad(lambda k: km.gram(k, np.ones((2, 50))).sum()))
        return gradient.lower(k).compile().memory_analysis().temp_size_in_bytes

    draw_vector = lambda key, mu: mu + jax.random.normal(key, mu.shape)
    assert temporary_bytes(2_000_000) < 1.2 * temporary_bytes(200_000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.Fisher(location, 0.0), r"(?s)missing.*Sampled.*Empirical"),
        (lambda: km.Fisher(0.0, location, km.Identity()), "swapped"),
        (lambda: km.Fisher(lambda x, theta: x, 0.0, km.Identity()), "Swap"),
        (lambda: km.score(lambda a, b: normal(b, a), {"mu": 0, "sigma": 1}, [1.0]), "swapped"),
        (lambda: km.score(lambda t, x: t * x, 1.0, np.ones((2, 3))), "one real number"),
        (lambda: km.Fisher(location, 0.0, km.Known(-1.0))(1, 1), "non-negative"),
        (lambda: km.Fisher(location, [0, 0], km.Known(np.eye(3)))(1, 1), "2 x 2"),
        (lambda: km.Fisher(location, [0, 0], km.Known([[1, 2], [2, 1]]))(1, 1), "semi-definite"),
        (lambda: km.Fisher(poisson, 3.0, km.Finite([0, 1, 2]))(1, 1), "mean score"),
        (lambda: km.Sampled(draw_normal, 0), "jax.random.key"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
