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
