"""The statistics against their definitions, and the level and the power by simulation."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel

import kmjax as km

rng, KEY = np.random.default_rng(0), jax.random.key(0)
X, Y = rng.normal(size=(9, 2)), rng.normal(size=(6, 2)) + 1
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)
normal = lambda theta, x: -jnp.sum((x - theta) ** 2) / 2
rbf = lambda X, scale=1.0: rbf_kernel(X, gamma=0.5 / scale**2)


def distinct_mean(K):
    return K[~np.eye(len(K), dtype=bool)].mean()


def mmd(K, n):
    return distinct_mean(K[:n, :n]) + distinct_mean(K[n:, n:]) - 2 * K[:n, n:].mean()


def hsic(K, L):
    i, j, q, r = np.array(list(itertools.permutations(range(len(K)), 4))).T
    return np.mean(K[i, j] * (L[i, j] + L[q, r] - 2 * L[i, q]))


def test_mmd_of_a_list_keeps_its_digits_and_matches_all_permutations(float32):
    Z, scales = np.vstack([X, Y]), [1.0, 1000.0]
    result = km.mmd_test([km.RBF(scale) for scale in scales], X, Y, KEY, 9999)
    assert_allclose(result.statistic, [mmd(rbf(Z, scale), 9) for scale in scales], rtol=1e-5)
    assert result.statistic.dtype == result.pvalue.dtype == np.float32
    assert_allclose(km.mmd(km.RBF(1000.0), X, Y), result.statistic[1], rtol=1e-5)
    K, orders = rbf(Z), ([*x, *{*range(15)} - {*x}] for x in itertools.combinations(range(15), 9))
    exact = np.mean([mmd(K[np.ix_(order, order)], 9) >= mmd(K, 9) for order in orders])
    assert_allclose(km.mmd_test(km.RBF(), X, Y, KEY, 9999).pvalue, exact, atol=0.04 * exact**0.5)


@pytest.mark.parametrize(
    ("build", "gram", "offset"), [(km.RBF, rbf, 0), slow(km.Linear, linear_kernel, 1e6)]
)
def test_hsic_matches_all_permutations(build, gram, offset, float32):
    K, L = gram(X[:6]), gram(Y)
    statistic, pvalue = km.hsic_test(build(), build(), X[:6] + offset, Y, KEY, 9999)
    assert_allclose(statistic, hsic(K, L), rtol=1e-5)
    assert_allclose(km.hsic(build(), build(), X[:6] + offset, Y), statistic, rtol=1e-5)
    permuted = [hsic(K, L[np.ix_(order, order)]) for order in itertools.permutations(range(6))]
    assert_allclose(pvalue, np.mean(permuted >= hsic(K, L)), atol=0.02)


def test_stein_test_matches_all_signs(float32):
    squares = np.sum((X[:, None] - X) ** 2, axis=2)
    K = rbf(X) * (X @ X.T + 2 - 2 * squares)
    stein = km.Stein(km.RBF(), normal, 0.0)
    statistic, pvalue = km.stein_test(stein, X, KEY, 9999)
    assert_allclose([statistic, km.ksd(stein, X)], distinct_mean(K), rtol=1e-5)
    flipped = [distinct_mean(K * np.outer(s, s)) for s in itertools.product([1, -1], repeat=9)]
    assert_allclose(pvalue, np.mean(flipped >= flipped[0]), atol=0.02)


def test_ties_count_and_no_pvalue_is_zero(float32):
    run = lambda X, Y: km.mmd_test(km.RBF(), X, Y, KEY, 9999).pvalue
    assert run(np.full((9, 2), 0.1), np.full((6, 2), 0.1)) == 1
    assert run(100 * X, 100 * Y + 1000) == 1
    assert 1e-4 <= run(X / 10, Y / 10 + 3) < 1e-3
    # One point differs, and the statistic is the same wherever it goes.
    assert run(np.eye(9, 2) * [0.7, 0], np.zeros((6, 2))) == 1


@pytest.mark.slow
def test_several_tiles_and_gradients(float32):
    A, B = rng.normal(size=(2, 801, 2))
    B[:, 0] += A[:, 0] / 2
    truth = lambda scale: mmd(rbf(np.vstack([A, B[:500]]), scale), 801)
    value, slope = jax.jit(jax.value_and_grad(lambda s: km.mmd(km.RBF(s), A, B[:500])))(3.0)
    assert_allclose([value, slope], [truth(3), (truth(3.001) - truth(2.999)) / 0.002], rtol=1e-4)

    def song(scale):
        (K, L), n = (M - np.diag(np.diag(M)) for M in (rbf(A, scale), B @ B.T)), 801
        rest = K.sum() * L.sum() / (n - 1) - 2 * K.sum(axis=0) @ L.sum(axis=0)
        return (np.sum(K * L) + rest / (n - 2)) / (n * (n - 3))

    value, slope = jax.jit(jax.value_and_grad(lambda s: km.hsic(km.RBF(s), km.Linear(), A, B)))(3.0)
    assert_allclose([value, slope], [song(3), (song(3.001) - song(2.999)) / 0.002], rtol=1e-4)
    result = km.hsic_test([km.RBF(3.0), km.RBF(1.0)], [km.Linear()], A, B, KEY, 99)
    assert_allclose(result.statistic, [[song(3)], [song(1)]], rtol=1e-5)
    assert result.pvalue == 0.01


@pytest.mark.slow
def test_hsic_of_more_points_than_are_held(float32):
    x, noise = rng.normal(size=(2, 4200))
    result = km.hsic_test(km.RBF(), km.RBF(), x, x**2 + noise, KEY, 3)
    assert_allclose(result.statistic, km.hsic(km.RBF(), km.RBF(), x, x**2 + noise), rtol=1e-5)
    assert result.pvalue == 0.25


@pytest.mark.slow
def test_features_take_linear_time_and_lose_no_digits_to_an_offset(float32):
    A, B = rng.normal(size=(2, 100_000, 2))
    truth = np.sum((A.mean(0) - B.mean(0)) ** 2 - (A.var(0, ddof=1) + B.var(0, ddof=1)) / len(A))
    assert_allclose(km.mmd_test(km.Linear(), A + 1e6, B + 1e6, KEY, 9).statistic, truth, rtol=1e-4)
    assert_allclose(km.mmd(km.Linear(), A + 1e6, B + 1e6), truth, rtol=1e-4)
    assert km.hsic_test(km.Linear(), km.Linear(), A, B + A / 10, KEY, 9).pvalue == 0.1
    assert km.stein_test(km.Stein(km.Linear(), normal, 0.1), 1.1 * A, KEY, 9).pvalue == 0.1


@pytest.mark.slow
def test_sequences_padded_to_different_lengths_and_frames(float32):
    short, long = ([rng.normal(size=n) for n in sizes] for sizes in ([1, 2, 3], [5, 2, 4, 1]))
    log_density = lambda theta, x: -jnp.sum(x.mask * (x.values - theta) ** 2) / 2
    k = km.warp(km.RBF(), km.Fisher(log_density, 0.0, km.Identity()))
    truth = mmd(rbf([[x.sum()] for x in short + long]), 3)
    assert_allclose(km.mmd_test(k, km.pad(short), km.pad(long), KEY).statistic, truth, rtol=1e-5)
    left = pd.DataFrame({"a": X[:, 0], "b": np.arange(9), "name": "text"})
    right = pd.DataFrame({"name": "text", "b": Y[:, 1], "a": Y[:, 0]})
    truth = mmd(rbf(np.vstack([left[["a", "b"]], Y])), 9)
    assert_allclose(km.mmd(km.select(km.RBF(), ["a", "b"]), left, right), truth, rtol=1e-5)


def two_samples(key, effect):
    points = jnp.round(jax.random.normal(key, (50,)))
    return points[:15] + effect, points[15:]


def pairs(key, effect):
    x, noise = jax.random.normal(key, (2, 50))
    return jnp.round(x), jnp.round(effect * x**2 + noise)


def one_sample(key, effect):
    return (jax.random.normal(key, (100,)) + effect / 2,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("test", "draw", "wrap"),
    [
        (km.mmd_test, two_samples, lambda k: k),
        (lambda k, *rest: km.hsic_test(k, km.RBF(), *rest), pairs, lambda k: k),
        (km.stein_test, one_sample, lambda k: km.Stein(k, normal, 0.0)),
    ],
)
def test_level_and_power_of_a_list(test, draw, wrap, float32):
    kernels = [wrap(km.RBF(scale)) for scale in (0.01, 1.0, 100.0)]

    @jax.jit
    def rejections(effect):
        run = lambda keys: test(kernels, *draw(keys[0], effect), keys[1], 99).pvalue
        return jnp.mean(jax.lax.map(run, jax.random.split(KEY, (400, 2))) <= 0.0501)

    assert 0.02 < rejections(0.0) < 0.08
    assert rejections(1.4) > 0.8


def test_refusals():
    k = km.RBF()
    for call, message in [
        (lambda: km.mmd(k, X, Y[:1]), "2 or more points, but Y has 1"),
        (lambda: km.mmd(k, X, Y[:, 0]), "differ in shape"),
        (lambda: km.mmd_test([], X, Y, KEY), "list of kernels is empty"),
        (lambda: km.mmd_test(k, X, Y, 0), "key must be a JAX key"),
        (lambda: km.mmd_test(k, X, Y, KEY, 0), "num_resamples must be at least 1"),
        (lambda: km.mmd_test(k, X, Y, KEY, 10**13), "Lower num_resamples"),
        (lambda: km.mmd(k, X, Y * np.nan), "X followed by Y is not finite at row 9"),
        (lambda: km.hsic(k, k, X, Y), "paired row by row"),
        (lambda: km.hsic(k, k, X[:3], Y[:3]), "4 or more points"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
