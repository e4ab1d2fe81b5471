"""The self-checks on samples and finite sums, and the figures of `diagnose`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import kmjax as km

Partial = jax.tree_util.Partial


def laplace(mu, x):
    return -jnp.abs(x - mu)


def normal(mu, x):
    return -((x - mu) ** 2) / 2


def softmax(logits, x):
    return jax.nn.log_softmax(logits)[x]


def either(smooth, mu, x):
    return jnp.where(smooth, normal(mu, x), laplace(mu, x))


def draw(smooth, shift, scale, key, mu):
    return mu + shift + scale * jnp.where(smooth, jax.random.normal(key), jax.random.laplace(key))


def sampled(smooth, shift=0.0, scale=1.0, seed=0):
    sampler = Partial(draw, np.bool(smooth), shift, scale)
    source = km.Sampled(sampler, jax.random.key(seed))
    return km.Fisher(Partial(either, np.bool(smooth)), 100.0, source)


@pytest.mark.slow
@pytest.mark.parametrize("smooth", [True, False])
def test_the_right_sampler_raises_no_alarm(float32, smooth):
    for seed in range(50):
        assert_allclose(km.information(sampled(smooth, seed=seed)), 1, atol=0.06)


@pytest.mark.slow
def test_many_equal_draws_leave_a_singular_information_singular(float32):
    for seed in range(30):
        source = km.Sampled(jax.random.categorical, jax.random.key(seed), 16_000)
        K = km.gram(km.Fisher(softmax, np.zeros(4), source), np.arange(4))
        assert_allclose(K, 4 * np.eye(4) - 1, atol=0.2)


@pytest.mark.parametrize(("shift", "scale"), [(0.2, 1.0), (0.0, 1.2), (0.0, 0.8)])
def test_a_sampler_from_another_model(float32, shift, scale):
    with pytest.raises(ValueError, match=r"mean score.*sampler may not be the model's"):
        km.information(sampled(True, shift, scale))


@pytest.mark.slow
def test_values_cut_off_evenly_or_a_point_beyond_them():
    binomial = lambda p, x: stats.binom.logpmf(x, 10, p)
    with pytest.raises(ValueError, match="narrower"):
        km.information(km.Fisher(binomial, 0.5, km.Finite([4, 5, 6])))
    with pytest.raises(ValueError, match="row 1 lies outside"):
        km.gram(km.Fisher(softmax, np.zeros(3), km.Finite(range(3))), [0, 3])


@pytest.mark.slow
def test_diagnose_gives_figures_for_sound_and_unsound_models():
    log_density = lambda power, t, x: normal(0, (x - t[0]) / t[1]) - power * jnp.log(t[1])
    kernel = lambda power: km.Fisher(Partial(log_density, power), [0, 1, 5], km.Continuous())
    sound = km.diagnose(2.0 * kernel(1.0) + 1.0)
    assert_allclose(sound.mass, np.sqrt(2 * np.pi))
    assert (sound.rank, sound.size, sound.problem) == (2, 3, None)
    assert max(sound.mean_score, sound.error) < 1e-9
    assert "rank        2 of 3" in str(sound)
    unsound = km.diagnose(kernel(0.0))
    assert_allclose(unsound.mean_score, 3**-0.5)
    assert "normalized=False" in unsound.problem


def test_diagnose_without_an_integral():
    assert km.diagnose(km.Fisher(normal, 0.0, km.Known(1.0))).mass is None
    with pytest.raises(TypeError, match="holds none"):
        km.diagnose(km.Linear())


def chosen_logit(logit, y):
    return jax.nn.log_sigmoid(jnp.where(y == 1, logit, -logit))


def test_nan_is_not_taken_for_a_listed_value(float32):
    k = km.Fisher(chosen_logit, 0.3, km.Finite([0, 1]))
    with pytest.raises(ValueError, match=r"row 2 lies outside the support Finite"):
        km.gram(k, [0, 1, np.nan])
    assert np.isnan(jax.jit(km.diag)(k, np.array([0, 1, np.nan]))).tolist() == [False, False, True]


@pytest.mark.slow
def test_nan_is_not_taken_for_a_censored_value(float32):
    def log_density(rate, y):
        return jnp.where(y < 2, jnp.log(rate), 0) - rate * jnp.where(y < 2, y, 2)

    k = km.Fisher(log_density, 0.5, km.Continuous(0, 2) + km.Finite([2]))
    with pytest.raises(ValueError, match="row 1 lies outside"):
        km.gram(k, [1, np.nan])


def inflated(place, mean, x):
    return jnp.where(x == place, jnp.log(0.3), jnp.log(0.7) + stats.norm.logpdf(x, mean))


@pytest.mark.slow
@pytest.mark.parametrize("place", [0.0, 1.0, -999.0])
def test_an_atom_inside_the_interval_must_be_declared(float32, place):
    kernel = lambda support: km.Fisher(Partial(inflated, place), 0.4, support)
    with pytest.raises(ValueError, match=rf"km.Continuous\(...\) \+ km.Finite\(\[{place:g}\]\)"):
        km.information(kernel(km.Continuous()))
    assert_allclose(km.information(kernel(km.Continuous() + km.Finite([place]))), 0.7, rtol=1e-6)


@pytest.mark.slow
def test_a_rare_event_that_carries_a_parameter(float32):
    def kernel(p, seed):
        sampler = lambda key, logit: jax.random.bernoulli(key, jax.nn.sigmoid(logit))
        source = km.Sampled(sampler, jax.random.key(seed))
        return km.Fisher(chosen_logit, np.log(p / (1 - p)), source)

    assert km.diagnose(kernel(0.01, 0)).error == pytest.approx(0.1, rel=0.2)
    for seed in range(3):
        with pytest.raises(ValueError, match="rare"):
            km.information(kernel(4e-4, seed))


@pytest.mark.slow
@pytest.mark.parametrize("far", [600.0, 20_000.0])
def test_a_second_mode_beyond_the_listed_counts(float32, far):
    def log_density(far, slope, point):
        count = jnp.logaddexp(*(stats.poisson.logpmf(point[0], rate) for rate in (3.0, far)))
        return count + stats.norm.logpdf(point[1], slope * point[0])

    k = km.Fisher(Partial(log_density, far), 0.1, (km.Counts(), km.Continuous()))
    with pytest.raises(ValueError, match="counts are summed only up to 255"):
        km.information(k)


@pytest.mark.parametrize(
    "support",
    [
        km.Continuous(0),
        pytest.param(km.Continuous(0, 3) + km.Finite([3]), marks=pytest.mark.slow),
    ],
)
def test_a_sound_kernel_raises_no_alarm_under_debug_nans(float32, support):
    limit = np.inf if isinstance(support, km.Continuous) else 3.0
    log_density = lambda rate, x: jnp.where(x < limit, jnp.log(rate), 0) - rate * x
    k, expected = km.Fisher(log_density, 2.0, support), 1 / -np.expm1(-2 * limit)
    with jax.debug_nans(True):
        assert_allclose(km.gram(k, [1.0]), expected, rtol=1e-5)
        assert km.diagnose(k).problem is None
        if limit == 3:
            assert_allclose(jax.jit(km.gram)(k, np.ones(1)), expected, rtol=1e-5)
            assert np.isfinite(jax.grad(lambda k: k(1.0, 1.0))(k).theta)
