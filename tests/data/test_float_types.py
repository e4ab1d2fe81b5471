"""A user's function on floats of any width: no change of type changes its meaning."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from jax.experimental import checkify
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

REAL = np.array([[200.0, 3, 90], [255, 0, 17], [8, 64, 1]])
SMALL = REAL / 256
NARROW = [np.float16, pytest.param(jnp.bfloat16, marks=pytest.mark.slow), np.float32]


def scaling(dtype):
    """A function that scales points of this type, and no others."""
    return lambda x: x / 256 if x.dtype == dtype else x


def linear_in(prepare, information):
    return km.Fisher(lambda w, x: w @ prepare(x), np.zeros(3), information)


class Overlap(km.Kernel):
    prepare: object = eqx.field(static=True)

    def evaluate(self, s, t):
        return self.prepare(s).astype(float) @ self.prepare(t).astype(float)


def divisor(x):
    return 1 if x.dtype == jnp.float32 else 255


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x if x.dtype == jnp.float32 else x / 255,
        lambda x: x / divisor(x),
        jax.jit(lambda x: x * np.full(3, 1 / divisor(x))),
        eqx.filter_jit(lambda x: x / divisor(x)),
        lambda x: jax.lax.map(lambda v: v if v.dtype == jnp.float32 else jnp.log1p(v), x),
    ],
)
def test_a_function_that_depends_on_the_float_type_keeps_its_meaning(float32, prepare):
    k = km.Fisher(lambda w, x: w @ prepare(x), np.zeros(3), km.Known(np.eye(3)))
    assert_allclose(km.gram(k, REAL), REAL @ REAL.T, rtol=1e-6)


def test_a_function_means_the_same_in_an_installed_package(float32):
    source = "lambda w, x: w * (x if x.dtype == jnp.float32 else x / 255)"
    log_density = eval(compile(source, "/lib/site-packages/models.py", "eval"))
    assert km.score(log_density, 0.0, np.float32([255])) == 255


def test_julian_dates_keep_their_digits(float32):
    dates, period = 2_460_000 + np.linspace(0, 365, 9), 0.5668
    wound = lambda period, t: jnp.stack([f(2 * np.pi * t / period) for f in (jnp.sin, jnp.cos)])
    expected = np.exp(np.cos(2 * np.pi * (dates[:, None] - dates) / period) - 1)

    class Own(km.Kernel):
        period: jax.Array = km.positive_field()

        def evaluate(self, s, t):
            return jnp.exp(wound(self.period, s) @ wound(self.period, t) - 1)

    for phi in lambda t: wound(period, t), functools.partial(wound, period):
        assert_allclose(km.gram(km.warp(km.RBF(), phi), dates), expected, atol=2e-6)
    assert_allclose(km.gram(Own(period), dates), expected, atol=2e-6)


def test_a_check_by_checkify(precision):
    def log_density(rate, x):
        checkify.check(x >= 0, "negative")
        return jnp.log(rate) - rate * x

    k = km.Fisher(log_density, 1.0, km.Continuous(0))
    assert_allclose(km.diag(k, [3.0]), [4], rtol=1e-6)
    with pytest.raises(ValueError, match="at row 1"):
        km.score(log_density, 1.0, [1.0, -1.0])


def test_so_does_a_loss(float32):
    loss = lambda m, x: jnp.mean((x / divisor(x) - m) ** 2)
    assert_allclose(km.fit(loss, 0.0, data=REAL).params, REAL.mean(), rtol=1e-3)


def test_guards_and_libraries_that_follow_the_float_type_keep_float64(float32):
    def log_density(m, x):
        limits = jnp.finfo(x.dtype)
        gap = jnp.clip(x - m + limits.eps, limits.tiny, limits.max)
        return stats.norm.logcdf(-gap) * jnp.minimum(gap, 1 - limits.eps).astype(x.dtype)

    k = km.Fisher(log_density, 1.7e9, km.Identity())
    hazard = scipy.stats.norm.pdf(2) / scipy.stats.norm.sf(2)
    assert_allclose(km.diag(k, [1.7e9 + 2]), [hazard**2], rtol=1e-6)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_function_that_depends_on_a_narrow_type_gets_it(precision, dtype):
    X, prepare = REAL.astype(dtype), scaling(dtype)
    for k in linear_in(prepare, km.Identity()), km.FeatureMap(prepare), Overlap(prepare):
        assert_allclose(km.gram(k, X), SMALL @ SMALL.T, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x if x.dtype == jnp.float32 else x / 256,
        lambda x: x if jnp.result_type(x) == jnp.float32 else x / 256,
        lambda x: x / {"float16": 256}[x.dtype.name],
        lambda x: x / 2 ** (8 * (x.itemsize == 2)),
    ],
)
def test_other_ways_to_depend_on_the_type(precision, prepare):
    k, X = linear_in(prepare, km.Known(np.eye(3))), REAL.astype(np.float16)
    assert_allclose(km.gram(k, X), SMALL @ SMALL.T, rtol=1e-6)
    assert_allclose(jax.jit(km.gram)(k, X), SMALL @ SMALL.T, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_type_passes_through_containers_and_operations(precision, dtype, tmp_path):
    X, prepare, y = REAL.astype(dtype), scaling(dtype), np.array([1.0, -1, 2])
    k, K = km.FeatureMap(prepare), SMALL @ SMALL.T
    stream = km.Stream([X[:2], X[2:]])
    assert_allclose(km.gram(k, pd.DataFrame(X)), K, rtol=1e-6)
    assert_allclose(km.gram(km.select(k, "x"), {"x": X, "y": y}), K, rtol=1e-6)
    assert_allclose(km.diag(km.select(k, [0, 2]), X), (SMALL[:, ::2] ** 2).sum(axis=1), rtol=1e-6)
    assert_allclose(km.diag(k, stream), np.diag(K), rtol=1e-6)
    assert_allclose(k(X[0], jnp.asarray(X[1])), K[0, 1], rtol=1e-6)
    assert_allclose(km.gram(km.FeatureMap(lambda s: prepare(s.values)), km.pad(X)), K, rtol=1e-6)
    assert_allclose(km.mmd(k, X, X[:2]), km.mmd(km.Linear(), SMALL, SMALL[:2]), rtol=1e-5)

    information = SMALL.T @ SMALL / 3 + np.eye(3)
    for reference in X, stream:
        fisher = km.Fisher(
            lambda w, x: w @ prepare(x), np.zeros(3), km.Empirical(reference), damping=1.0
        )
        assert_allclose(
            km.gram(fisher, X), SMALL @ np.linalg.solve(information, SMALL.T), rtol=1e-5
        )

    km.save(tmp_path / "posterior", km.regress(k, X, y, 1.0))
    found = km.load(tmp_path / "posterior", k).mean(X)
    assert_allclose(found, K @ np.linalg.solve(K + np.eye(3), y), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_type_reaches_a_loss_and_the_kernels_in_it(precision, dtype):
    X, prepare = REAL.astype(dtype), scaling(dtype)
    log_density = lambda m, x: -jnp.sum((prepare(x) - m) ** 2)
    assert_allclose(km.mle(log_density, 0.0, X).params, SMALL.mean(), rtol=1e-3)
    loss = lambda m, X: -log_density(m, X)
    assert_allclose(km.fit(loss, 0.0, data=X).params, SMALL.mean(), rtol=1e-3)
    loss = lambda m, X: (km.features(km.FeatureMap(prepare), X).mean() - m) ** 2
    assert_allclose(km.fit(loss, 0.0, data=X).params, SMALL.mean(), rtol=1e-3)


@pytest.mark.parametrize("dtype", NARROW)
def test_a_function_that_only_follows_the_type_is_widened(precision, dtype):
    k = km.FeatureMap(lambda x: jnp.asarray(0.25, x.dtype) * x**3 + 1024)
    found = km.features(k, REAL.astype(dtype))
    assert_allclose(found, 0.25 * REAL**3 + 1024, rtol=precision(1e-6, 1e-14))


@pytest.mark.slow
def test_derivatives_in_narrow_points_keep_their_digits(precision):
    k, X = km.warp(km.RBF(), lambda x: x / 100), REAL.astype(np.float16)
    stein = km.Stein(km.RBF(100.0), lambda m, x: -jnp.sum((x - m) ** 2) / 3e4, 0.0)
    assert_allclose(km.gradient_gram(k, X), km.gradient_gram(k, REAL), rtol=1e-5, atol=1e-11)
    assert_allclose(km.gram(stein, X), km.gram(stein, REAL), rtol=1e-5)


@pytest.mark.slow
def test_a_type_that_cannot_be_kept_is_refused(precision):
    X, prepare = REAL.astype(np.uint8), scaling(np.uint8)
    k, halves = km.warp(km.RBF(), prepare), REAL.astype(np.float16)
    stein = km.Stein(km.RBF(), lambda m, x: -jnp.sum((prepare(x) - m) ** 2), 0.0)
    for call in [
        lambda: km.gradient_gram(k, X),
        lambda: km.diag(stein, X),
        lambda: km.mmd(k, X, SMALL),
        lambda: km.mmd(km.warp(km.RBF(), scaling(np.float16)), halves, SMALL),
    ]:
        with pytest.raises(TypeError, match=r"depends on the type of its points, (uint8|float16)"):
            call()


def test_whole_numbers_too_large_for_their_type_are_not_taken_for_floats(float32):
    seconds = lambda t: t / 1000 if jnp.issubdtype(t.dtype, jnp.integer) else t
    with pytest.raises(TypeError, match="too large for 32 bits"):
        km.features(km.FeatureMap(seconds), [10**10, 10**12])


def test_a_mask_of_floats(float32):
    X = km.Padded(REAL, np.tril(np.ones((3, 3))))
    k, totals = km.FeatureMap(lambda s: s.values @ s.mask), np.tril(REAL).sum(axis=1)
    assert_allclose(km.gram(k, X, km.Padded(2 * REAL, X.mask)), 2 * np.outer(totals, totals))


@pytest.mark.slow
def test_the_support_of_a_row_is_computed_without_wrapping(float32):
    def log_density(m, point):
        limit = point[0] * point[0] / 1e4
        return stats.norm.logpdf(point[1], m) - stats.norm.logcdf(limit, m)

    response = lambda x: km.Continuous(upper=x * x / 1e4)
    k = km.Fisher(log_density, 0.0, km.Conditional(np.uint8([100]), response))
    assert_allclose(km.information(k), [[scipy.stats.truncnorm.var(-np.inf, 1)]], rtol=1e-5)
