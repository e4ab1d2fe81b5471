"""Points on a threshold of a user's function stay on it, in whichever type they are widened."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal

import kmjax as km

# Float32 rounds the first of these down, and the second up.
LIMIT, OTHER = 0.7, 0.1
LATENT = np.random.default_rng(0).normal(0.5, 1, 200)
Y, CENSORED = np.minimum(LATENT, LIMIT), LATENT >= LIMIT
ROUNDED = jnp.array([OTHER, LIMIT], jnp.float32)
slow = lambda *case: pytest.param(*case, marks=pytest.mark.slow)


def flags(test, X):
    """Where `test` holds, as the scores of a model show it."""
    return km.score(lambda w, x: w * test(x), 0.0, X)


def root_of(value):
    return jax.lax.custom_root(lambda z: z - value(), 0.0, lambda f, z: value(), lambda f, z: z)


def tobit(m, y, limit=LIMIT):
    return jnp.where(y >= limit, norm.logsf(limit, m), norm.logpdf(y, m))


def tobit_scores(m):
    hazard = scipy.stats.norm.pdf(LIMIT - m) / scipy.stats.norm.sf(LIMIT - m)
    return np.where(CENSORED, hazard, Y - m)


def tobit_information(m):
    z = LIMIT - m
    pdf, sf = scipy.stats.norm.pdf(z), scipy.stats.norm.sf(z)
    return 1 - sf - z * pdf + pdf**2 / sf


ESTIMATE = scipy.optimize.brentq(lambda m: tobit_scores(m).sum(), -1, 2)


@pytest.mark.parametrize(
    "test",
    [
        lambda y: y >= LIMIT,
        lambda y: y - LIMIT == 0,
        lambda y: y >= ROUNDED[1],
        slow(lambda y: ~(y < LIMIT)),
        slow(lambda y: y / LIMIT >= 1),
        slow(lambda y: jnp.exp(y) >= jnp.exp(LIMIT)),
        slow(lambda y: (y - 0.3) / 1.1 >= (jnp.asarray(LIMIT) - 0.3) / 1.1),
        slow(lambda y: jnp.sign(y - LIMIT) + 1),
        slow(lambda y: jnp.maximum(y, 0) >= 2 * 0.35),
        slow(lambda y: jnp.digitize(y, np.array([-9, LIMIT])) - 1),
        lambda y: jnp.searchsorted(np.array([LIMIT, 9]), y, side="right"),
        slow(lambda y: jnp.searchsorted(np.array([LIMIT]), y[None], "right", method="sort")[0]),
        slow(lambda y: jnp.histogram(y[None], np.array([-9, LIMIT, 9]))[0][1]),
        slow(lambda y: jnp.interp(y, np.array([LIMIT, 9]), np.ones(2), left=0)),
        slow(lambda y: jnp.heaviside(y - LIMIT, 1)),
        slow(lambda y: jnp.isin(y, np.array([3, LIMIT]))),
        slow(lambda y: jax.lax.cond(y > 0, lambda: y >= LIMIT, lambda: False)),
        slow(lambda y: jax.lax.map(lambda v: v >= LIMIT, y[None])[0]),
        slow(jax.jit(lambda y: y >= LIMIT)),
        slow(lambda y: ~(y - LIMIT).astype(bool)),
        slow(lambda y: jnp.nonzero(y - np.array([LIMIT, 9]), size=1)[0][0]),
        slow(lambda y: root_of(lambda: 1.0 * (y >= LIMIT))),
        slow(lambda y: y >= jnp.asarray(LIMIT).astype(jnp.float32)),
    ],
)
def test_float32_points_on_a_limit(precision, test):
    assert_array_equal(flags(test, Y.astype(np.float32)), CENSORED)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32])
def test_neighbours_of_a_limit_stay_apart_from_it(precision, dtype):
    at = jnp.array([OTHER, -OTHER], dtype)
    points = jnp.concatenate([jnp.nextafter(at, 0 * at), at, jnp.nextafter(at, 2 * at)])
    assert_array_equal(flags(lambda y: jnp.sign(abs(y) - OTHER), points), [-1, -1, 0, 0, 1, 1])


@pytest.mark.slow
def test_limits_that_the_function_computes(precision):
    least = np.linspace(0.6, 1.3, 40)
    test = lambda point: point[1] == jnp.log(jnp.asarray(least)[point[0]])
    for logs in np.log(least).astype(np.float32), jnp.log(jnp.asarray(least, jnp.float32)):
        assert_array_equal(flags(test, (np.arange(40), logs)), 1)


@pytest.mark.parametrize(
    "limit",
    [
        lambda p: jnp.quantile(p, 0.9),
        slow(lambda p: norm.ppf(p[0])),
        slow(lambda p: norm.cdf(p[0])),
        slow(jnp.std),
        slow(lambda p: jnp.polyval(p[:3], p[3])),
        slow(lambda p: jnp.linspace(p[0], p[1], 7)[2]),
        slow(lambda p: jnp.exp(jnp.split(p, 2)[1][0])),
        slow(lambda p: jax.lax.cond(p[0] > 0, jnp.exp, jnp.log, p[1])),
        slow(lambda p: functools.reduce(lambda x, _: jnp.sqrt(x) + p[1], range(300), p[0])),
    ],
)
def test_limits_that_take_many_steps(precision, limit):
    log_density = lambda theta, y: theta["w"] * jnp.sign(y - limit(theta["p"]))
    is_above = lambda theta, y: theta["w"] * (y >= limit(theta["p"]))
    for p in np.random.default_rng(5).uniform(0.1, 0.9, (10, 8)):
        at, theta = np.float32(limit(jnp.asarray(p, jnp.float32))), {"w": 0.0, "p": p}
        beside = at + np.abs(at) * np.float32([-1e-5, 1e-5])
        assert_array_equal(km.score(log_density, theta, beside)["w"], [-1, 1])
        with jax.enable_x64(True):
            rounded = np.float32([limit(jnp.asarray(p))] * 2)
        assert_array_equal(km.score(is_above, theta, rounded)["w"], 1)


@pytest.mark.slow
def test_limits_that_a_branch_or_a_loop_computes(precision):
    y = np.float32([[1.3, np.log(2.1)]])
    is_at = lambda theta, y: y == jnp.log(theta["limit"])
    in_loop = lambda theta, y: jax.lax.map(lambda v: is_at(theta, v), y).sum()
    in_branch = lambda theta, y: jax.lax.cond(y[0] > 0, is_at, lambda *_: False, theta, y[1])
    for test in in_loop, in_branch:
        log_density = lambda theta, y, test=test: theta["w"] * test(theta, y)
        assert km.score(log_density, {"w": 0.0, "limit": 2.1}, y)["w"] == 1


def test_points_near_their_own_mean_stay_off_it(precision):
    t = np.linspace(0, 1, 50)
    y = np.float32(51.5 + 0.01 * t + 1e-5 * (-1) ** np.arange(50))
    assert_array_equal(flags(lambda x: x[1] >= 51.5 + 0.01 * x[0], (t, y)), [1, 0] * 25)


@pytest.mark.slow
@pytest.mark.parametrize(
    "meets",
    [
        lambda y, edges: (y[:, None, None] == edges.reshape(15, 20)).sum(),
        lambda y, edges: (y[:, None] == edges).sum(),
        lambda y, edges: (jnp.sort(y) == edges).sum(),
        lambda y, edges: (y[::-1] == edges).sum(),
        lambda y, edges: (y[1:] == edges[::-1][1:]).sum() + 1,
        lambda y, edges: (jnp.searchsorted(edges, y, "right") - jnp.searchsorted(edges, y)).sum(),
    ],
)
def test_many_limits_of_any_shape(precision, meets):
    edges = np.linspace(0.11, 0.93, 300)
    y = edges[::-1].astype(np.float32)
    assert flags(lambda y: meets(y, edges), y[None]) == 300
    assert flags(lambda point: meets(*point), (y[None], edges[None])) == 300
    loss = lambda number, y: (number - meets(y, edges)) ** 2
    assert_allclose(km.fit(loss, 0.0, data=y).params, 300, rtol=1e-6)


@pytest.mark.slow
def test_many_limits_along_a_middle_axis(float32):
    edges = np.linspace(0.11, 0.93, 300)
    image = np.broadcast_to(edges[:, None], (1, 300, 300, 2)).astype(np.float32)
    assert flags(lambda y: (y == jnp.asarray(edges)[:, None]).all(), image) == 1


@pytest.mark.slow
def test_each_start_and_each_minibatch_has_its_own_limits(precision):
    y = np.float32([OTHER, LIMIT, LIMIT, LIMIT] * 4)
    loss = lambda theta, y: theta["m"] ** 2 - jnp.mean(y == theta["limit"])
    starts = [{"m": 0.0, "limit": km.Fixed(limit)} for limit in (OTHER, LIMIT)]
    assert_allclose(km.fit(loss, starts[0], data=y, starts=starts[1:]).loss, -0.75)
    stepped = km.fit(loss, starts[1], data=y, batch_size=4, optimizer=optax.sgd(0.1), steps=8)
    assert_allclose(stepped.loss, -0.75)


def test_a_fit_with_limits_and_integers(precision):
    data = np.float32([OTHER, LIMIT, LIMIT, LIMIT]), np.arange(4)
    loss = lambda m, data: (m - jnp.mean((data[0] >= LIMIT) * data[1] * data[1])) ** 2
    assert_allclose(km.fit(loss, 0.0, data=data).params, 3.5, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "number"), [(np.float32, 1000), slow(np.float16, 200)])
def test_many_limits_in_no_order(precision, dtype, number):
    edges = np.random.default_rng(3).permutation(np.linspace(-1.93, 2.11, number))
    at = edges.astype(dtype)
    points = np.concatenate([np.nextafter(at, dtype(-9)), at, np.nextafter(at, dtype(9))])
    for test in np.greater_equal, np.greater:
        below = lambda y, test=test: getattr(jnp, test.__name__)(y, edges).sum()
        assert_array_equal(flags(below, points), test(points[:, None], at).sum(axis=1))


@pytest.mark.slow
def test_a_points_own_limit_comes_before_the_rest_of_its_table(precision):
    table = LIMIT + 1e-8 * np.arange(500)
    test = lambda point: point[1] == jnp.asarray(table)[point[0]]
    assert_array_equal(flags(test, (np.arange(500), table.astype(np.float32))), 1)


def test_many_limits_that_the_program_has_rounded(float32):
    edges = np.random.default_rng(4).uniform(size=200)
    rounded = jnp.asarray(edges, jnp.float32)
    assert_array_equal(
        flags(lambda y: (y == rounded).sum(), np.append(edges, 0.5)), [1] * 200 + [0]
    )


@pytest.mark.slow
def test_a_limit_for_each_row_in_another_type(float32):
    limits = np.random.default_rng(1).uniform(size=len(LATENT))
    y = np.minimum(LATENT, limits)
    narrow = lambda x: x.astype(np.float32)
    for pair in (narrow(y), limits), (y, narrow(limits)):
        assert_array_equal(flags(lambda x: x[0] == x[1], pair), limits < LATENT)
        frame = pd.DataFrame(dict(zip(("y", "limit"), pair, strict=True)))
        assert_array_equal(flags(lambda x: x[0] == x[1], frame), limits < LATENT)


@pytest.mark.slow
def test_a_limit_from_another_column(precision):
    start = jnp.asarray(np.random.default_rng(2).uniform(size=300), jnp.float32)
    X = jnp.column_stack([start, start + OTHER])
    assert_array_equal(flags(lambda x: x[1] == x[0] + OTHER, X), 1)
    loss = lambda share, X: (share - jnp.mean(X[:, 1] == X[:, 0] + OTHER)) ** 2
    assert_allclose(km.fit(loss, 0.0, data=X).params, 1, rtol=1e-6)


def test_exact_points_on_a_limit_that_the_program_has_rounded(float32):
    assert_array_equal(flags(lambda y: y == ROUNDED[1], Y), CENSORED)


def test_exact_points_keep_their_digits(float32):
    times, dates = 1.7e9 + np.array([-1.0, 0, 1]), 2451545.5 + np.array([-0.1, 0, 0.1])
    assert_array_equal(flags(lambda t: jnp.sign(t - 1.7e9), times), [-1, 0, 1])
    assert_array_equal(flags(lambda t: (t > 2451545.5) + 2 * (t > 2451545.55), dates), [0, 0, 3])


@pytest.mark.parametrize("remat3", [False, True] if hasattr(jax.config, "jax_remat3") else [False])
def test_a_limit_under_a_checkpoint(precision, remat3):
    y, theta = Y.astype(np.float32), {"m": 0.2, "limit": LIMIT}
    try:
        if remat3:
            jax.config.update("jax_remat3", True)
        assert_allclose(km.score(jax.checkpoint(tobit), 0.2, y), tobit_scores(0.2), atol=1e-6)
        moving = jax.checkpoint(lambda theta, y: tobit(theta["m"], y, theta["limit"]))
        assert_allclose(km.score(moving, theta, y)["m"], tobit_scores(0.2), atol=1e-6)
    finally:
        if remat3:
            jax.config.update("jax_remat3", False)


@pytest.mark.slow
def test_estimates_from_censored_float32_data(precision):
    y = jnp.asarray(Y, jnp.float32)
    loss = lambda m, y: -tobit(m, y).mean()
    fixed = lambda theta, y: tobit(theta["m"], y, theta["limit"])
    start = {"m": 0.0, "limit": km.Fixed(LIMIT)}
    found = [
        km.mle(tobit, 0.0, y).params,
        km.mle(functools.partial(tobit, limit=LIMIT), 0.0, pd.Series(y)).params,
        km.mle(fixed, start, y).params["m"],
        km.fit(loss, 0.0, data=y).params,
        km.fit(lambda theta, y: -fixed(theta, y).mean(), start, data=y).params["m"],
    ]
    assert_allclose(found, ESTIMATE, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("atom", [[LIMIT], ROUNDED[1:]])
def test_fisher_kernels_of_censored_float32_data(precision, atom):
    y, scores = Y.astype(np.float32), tobit_scores(0.2)
    support, ones = km.Continuous(upper=LIMIT) + km.Finite(atom), np.ones(len(Y))
    regression = lambda m, point: tobit(m * point[0], point[1])
    for k, X, information in [
        (km.Fisher(tobit, 0.2, support), y, tobit_information(0.2)),
        (km.Fisher(tobit, 0.2, support), Y, tobit_information(0.2)),
        (
            km.Fisher(regression, 0.2, km.Conditional([1.0], support)),
            (ones, y),
            tobit_information(0.2),
        ),
        (km.Fisher(tobit, 0.2, km.Empirical(y)), y, np.mean(scores**2)),
    ]:
        assert_allclose(km.diag(k, X), scores**2 / information, rtol=1e-4, atol=1e-7)
    assert_allclose(jax.jit(km.diag)(k, Y), scores**2 / information, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("values", [[OTHER, LIMIT], ROUNDED])
def test_listed_values_are_put_on_thresholds_too(float32, values):
    for limit in LIMIT, ROUNDED[1]:
        coin = lambda p, y, limit=limit: jnp.log(jnp.where(y == limit, p, 1 - p))
        paired = lambda p, point, coin=coin: coin(p, point[1])
        k = km.Fisher(coin, 0.2, km.Finite(values))
        conditional = km.Fisher(paired, 0.2, km.Conditional([0.0], km.Finite(values)))
        for y in [OTHER, LIMIT], ROUNDED:
            assert_allclose(km.diag(k, y), [0.25, 4], rtol=1e-6)
            assert_allclose(km.diag(conditional, ([0.0, 0.0], y)), [0.25, 4], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_rounded_point_is_in_the_support(precision, dtype):
    exact, rounded = np.array([OTHER, LIMIT]), np.array([OTHER, LIMIT], dtype)
    coin = lambda p, y: jnp.log(jnp.where(y > 0.5, p, 1 - p))
    for values, y in (exact, rounded), (rounded, exact):
        assert_allclose(km.diag(km.Fisher(coin, 0.2, km.Finite(values)), y), [0.25, 4], rtol=1e-6)
    k = km.Fisher(lambda a, y: a * y, 0.0, km.Continuous(OTHER, LIMIT), normalized=False)
    assert_allclose(km.diag(k, rounded), 3, rtol=2e-3)


class BothAbove(km.Kernel):
    limit: float = eqx.field(default=LIMIT)

    def evaluate(self, s, t):
        return 1.0 * (s >= self.limit) * (t >= self.limit)


@pytest.mark.slow
def test_every_kind_of_function_in_float64_work(precision):
    y, above = Y.astype(np.float32), lambda y: 1.0 * (y >= LIMIT)
    K = np.outer(CENSORED, CENSORED) + np.eye(len(y))
    expected = scipy.stats.multivariate_normal.logpdf(LATENT, cov=K)
    for k in km.FeatureMap(above), km.weight(km.Constant(1.0), above), BothAbove():
        assert_allclose(km.log_marginal_likelihood(k, y, LATENT, 1.0), expected, rtol=1e-6)
    k = km.FeatureMap(above)
    assert_allclose(km.mmd(k, y[:90], Y[90:]), km.mmd(k, Y[:90], Y[90:]), rtol=1e-6)
    loss = lambda noise, data: -km.log_marginal_likelihood(k, *data, noise)
    exact, rounded = (km.fit(loss, km.Positive(1.0), data=(x, LATENT)).loss for x in (Y, y))
    assert_allclose(rounded, exact, rtol=1e-6)


@pytest.mark.slow
def test_derivatives_in_points_on_a_threshold(precision):
    total = lambda y: km.score(lambda w, y: w * jnp.where(y >= LIMIT, 3 * y, y), 0.0, y).sum()
    assert_array_equal(jax.grad(total)(Y.astype(np.float32)), 1 + 2 * CENSORED)
