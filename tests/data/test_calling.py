"""A user's function on integers and booleans: nothing wraps, and no type changes its meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

PIXELS = np.array([[200, 3, 90], [255, 0, 17]], np.uint8)
REAL = PIXELS.astype(float)
TABLE = np.arange(600.0) ** 2


def scaled(x):
    return x / 255 if x.dtype == jnp.uint8 else x


def called(fn, x):
    return km.features(km.FeatureMap(fn), x).squeeze()


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (scaled, REAL / 255),
        (lambda x: jax.jit(scaled)(x) ** 2, (REAL / 255) ** 2),
        (lambda x: x / (255 if x.dtype == jnp.uint8 else 1), REAL / 255),
        (lambda x: x * np.full(3, 0.5 if x.dtype == jnp.uint8 else 1), REAL / 2),
        (lambda x: x / jnp.iinfo(x.dtype).max, REAL / 255),
        (lambda x: x / {"uint8": 255}[x.dtype.name], REAL / 255),
        (lambda x: x * 255 if jnp.issubdtype(x.dtype, jnp.floating) else x * 1.0, REAL),
        (lambda x: scaled(x).at[0].set(0) * (x > 50).sum(), REAL / 255 * [[0, 2, 2], [0, 1, 1]]),
        (lambda x: x * x, REAL**2),
        (lambda x: x**5, REAL**5),
        (lambda x: (x // 2) * abs(x) - x % 7, REAL // 2 * REAL - REAL % 7),
        (lambda x: x[1:].sum() - x.sum(), -REAL[:, 0]),
        (lambda x: (x < 256) * 0.1, np.full((2, 3), 0.1)),
        (lambda x: jnp.asarray(0.5, x.dtype) * x, REAL / 2),
        (lambda x: jax.lax.scan(lambda c, v: (c + v * v, c), 0.0, x)[0], (REAL**2).sum(axis=1)),
        (lambda x: jnp.asarray(TABLE)[x] + x.astype(float) * x, 2 * REAL**2),
        (lambda x: (x >> 4) * 10, REAL // 16 * 10),
        (lambda x: abs(x[0] - x[1:]), abs(REAL[:, :1] - REAL[:, 1:])),
        (lambda x: ~x, 255 - REAL),
        (lambda x: stats.binom.logpmf(x, 300, 0.3), scipy.stats.binom.logpmf(REAL, 300, 0.3)),
    ],
)
def test_functions_of_bytes(precision, fn, expected):
    assert_allclose(called(fn, PIXELS), expected, rtol=precision(1e-4, 2e-7))


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (lambda x: x + x, np.array([True]), 2),
        (lambda x: ~x | ~x, np.array([False]), 1),
        (lambda x: 2 * x - 1 if x.dtype == bool else x, np.array([False]), -1),
        (lambda x: x / 32768 if x.dtype == jnp.int16 else x, np.int16([16384]), 0.5),
        (lambda x: x / 10 if x.dtype == jnp.int32 else x, np.int32([5]), 0.5),
        (lambda x: jnp.asarray(TABLE)[x], np.int8([100]), 1e4),
        (lambda x: jnp.asarray(TABLE)[3 * x - 1] if x.dtype.kind == "i" else x, np.int32([2]), 25),
        (lambda x: x[0] ** 2 * jnp.arange(2.0)[x[1]], (np.int32([10**5]), np.int32([1])), 1e10),
        (lambda x: scaled(x[0]) * x[1] * x[1], (PIXELS[1:, 0], np.uint8([100])), 1e4),
        (lambda x: jax.lax.mul(x, 0.5), np.int32([6]), 3),
    ],
)
def test_other_types_and_parts(precision, fn, x, expected):
    assert_allclose(called(fn, x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: scaled(x) + x * x,
        lambda x: (x - 128) / 128 if x.dtype == jnp.uint8 else x,
        lambda x: scaled(x) * (x[1:].sum() - x.sum()),
        lambda x: jnp.asarray(TABLE)[x + x] * scaled(x),
        lambda x: ~x * x,
        lambda x: jnp.asarray(TABLE)[x + x],
        lambda x: 2 ** (x // 16) * x,
    ],
)
def test_a_function_that_needs_bytes_and_wraps_is_refused(precision, fn):
    with pytest.raises(ValueError, match=r"overflows at row 0.*astype"):
        called(fn, PIXELS)


class Overlap(km.Kernel):
    def evaluate(self, s, t):
        return scaled(s) @ scaled(t)


def test_kernels_see_bytes_as_bytes(precision):
    fisher = km.Fisher(lambda w, x: w @ scaled(x), np.ones(3), km.Identity())
    for k in fisher, km.warp(km.Linear(), scaled), Overlap():
        assert_allclose(km.gram(k, PIXELS), REAL @ REAL.T / 255**2, rtol=1e-6)


@pytest.mark.slow
def test_bytes_in_float64_work_in_frames_and_under_jit(precision):
    K, y = REAL @ REAL.T / 255**2, np.array([1.0, -1.0])
    expected = scipy.stats.multivariate_normal.logpdf(y, cov=K + np.eye(2))
    fisher = km.Fisher(lambda w, x: w @ scaled(x), np.ones(3), km.Identity())
    for k in fisher, km.warp(km.Linear(), scaled), Overlap():
        found = km.log_marginal_likelihood(k, pd.DataFrame(PIXELS), y, 1.0)
        assert_allclose(found, expected, rtol=1e-6)
        assert_allclose(jax.jit(km.gram)(k, PIXELS), K, rtol=1e-6)
    scores = km.score(lambda w, x: w @ (x * x), np.ones(3), PIXELS)
    assert_allclose(scores, REAL**2)


def test_differences_of_unix_times(float32):
    starts = np.array([1_420_070_400, 1_600_000_001, 1_735_689_600])
    X, gaps = np.c_[starts, np.add(starts, [5, 30, 100])], np.array([5, 30, 100])

    class Gaps(km.Kernel):
        def evaluate(self, s, t):
            return (s[1] - s[0]) * (t[1] - t[0])

    for k in km.FeatureMap(lambda x: x[1] - x[0]), Gaps():
        for points in X, X.astype(float), pd.DataFrame(X), 1000 * X - 999 * starts[:, None]:
            scale = (np.asarray(points)[0, 1] - np.asarray(points)[0, 0]) / 5
            assert_allclose(km.gram(k, points), scale**2 * np.outer(gaps, gaps), rtol=1e-6)
        assert_allclose(jax.jit(km.gram)(k, X), np.outer(gaps, gaps))


LABELLED = np.array([[0, 3], [1, 100_000], [2, 1_700_000_000]])
look_up = lambda label: jnp.array([1.0, 2.0, 3.0])[label]
slow = lambda *case: pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "arithmetic",
    [
        lambda n: n * n * n,
        slow(lambda n: n**3 % 7),
        slow(lambda n: n << 40),
        slow(lambda n: jnp.stack([n * n, n * n]) @ jnp.array([2, 2])),
        slow(lambda n: jax.lax.scan(lambda c, _: (c * n, c), n, length=2)[0]),
    ],
)
def test_whole_numbers_that_overflow_are_refused(precision, arithmetic):
    k = km.FeatureMap(lambda x: look_up(x[0]) * arithmetic(x[1]))
    with pytest.raises(ValueError, match=r"overflows at row 2.*astype"):
        km.features(k, LABELLED)


def test_a_whole_result_that_needs_64_bits_is_refused(float32):
    with pytest.raises(ValueError, match=r"overflows at row 1.*astype"):
        km.features(km.FeatureMap(lambda x: jnp.arange(3)[x[0]] * x[1] ** 2), LABELLED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        (lambda n: n.astype(float) ** 2, [9, 1e10, 1.7e9**2]),
        (lambda n: n * n, [9, 1e10, 1.7e9**2]),
        (lambda n: jnp.where(n < 10, n * n, n - 1), [9, 99_999, 1.7e9 - 1]),
        (lambda n: (n % 7) ** (n % 5 + 3), [3**6, 5**3, 6**3]),
        (lambda n: n.astype(jnp.uint32) * jnp.uint32(40_503), LABELLED[:, 1] * 40_503 % 2**32),
    ],
)
def test_whole_numbers_that_do_no_harm_pass(float32, arithmetic, expected):
    k = km.FeatureMap(lambda x: look_up(x[0]) * arithmetic(x[1]))
    assert_allclose(km.features(k, LABELLED)[:, 0], np.multiply([1, 2, 3], expected), rtol=1e-6)


class LabelledGaps(km.Kernel):
    def evaluate(self, s, t):
        return look_up(s[0]) * look_up(t[0]) / (1 + (s[1] - t[1]) ** 2 / 1e9)


@pytest.mark.slow
def test_overflow_and_stray_indices_in_every_kind_of_function(float32):
    k = km.Fisher(lambda w, x: w[x[0]] * (x[1] * x[1]), np.zeros(2000), km.Identity())
    with pytest.raises(ValueError, match="overflows at row 1"):
        km.gram(k, LABELLED)
    assert np.isnan(jax.jit(km.gram)(k, LABELLED)).all()
    assert_allclose(km.gram(LabelledGaps(), [[0, 0], [1, 10**5]]), [[1, 2 / 11], [2 / 11, 4]])
    for k in LabelledGaps(), km.warp(km.RBF(), lambda x: look_up(x[0])):
        with pytest.raises(ValueError, match=r"row 1 lies outside the .* domain"):
            km.gram(k, [[0, 0], [3, 0]])


@pytest.mark.slow
def test_a_loss_that_overflows_on_its_data_is_refused(float32):
    years = np.r_[np.arange(19), 2020]
    cubic = lambda b, years: jnp.mean((b * (years**3 / 8e9) - 1) ** 2)
    with pytest.raises(ValueError, match=r"overflow.*astype"):
        km.fit(cubic, 0.0, data=years, batch_size=5)
    assert_allclose(km.fit(cubic, 0.0, data=years).params, 8e9 / 2020**3, rtol=1e-4)

    loss = lambda k, batch: -km.log_marginal_likelihood(k, *batch, noise=0.1)
    result = km.fit(loss, km.RBF(), steps=3, data=(years, np.sin(years / 5)), batch_size=10)
    assert result.params.lengthscale > 1
