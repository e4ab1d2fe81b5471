"""Spikes, moving kinks, slanted edges and stray labels: each is right or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.special import polygamma

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = pytest.mark.slow
KEY = jax.random.key(0)


def spiked(place, width, mean, x):
    parts = (
        jnp.log(0.3) + stats.norm.logpdf(x, place, width),
        jnp.log(0.7) + stats.norm.logpdf(x, mean, 10),
    )
    return jnp.logaddexp(*parts)


@slow
def test_a_spike_is_found_wherever_it_lies_in_the_bulk():
    kernel = lambda *spike: km.Fisher(jax.tree_util.Partial(spiked, *spike), 0.0, km.Continuous())
    assert_allclose(kernel(3.7, 0.01)(20, 20), 5.72, atol=0.005)
    for place in np.random.default_rng(0).uniform(-30, 30, 40):
        for width in 1e-3, 2e-2, 1e-1:
            assert km.diagnose(kernel(place, width)).mass == pytest.approx(1, abs=1e-6)


@slow
def test_a_spike_is_found_in_two_coordinates():
    def log_density(place, mean, x):
        spike, bulk = stats.norm.logpdf(x, place, 0.03), stats.norm.logpdf(x, mean, 10)
        return jnp.logaddexp(jnp.log(0.3) + spike.sum(), jnp.log(0.7) + bulk.sum())

    for place in np.random.default_rng(0).uniform(-30, 30, (6, 2)):
        k = km.Fisher(jax.tree_util.Partial(log_density, place), 0.0, km.Continuous([-np.inf] * 2))
        # The spike has no score, so the information is 0.7 of that of the bulk.
        assert_allclose(km.diag(k, [[60.0, 60.0]]), 72 / 0.7, rtol=1e-3)


def skewed(m, x):
    return -jnp.where(x > m, x - m, 3 * (m - x)).sum()


def draw_skewed(key, m):
    side, size = jax.random.uniform(key, (2,))
    return m - jnp.log(size) * jnp.where(side < 0.75, 1, -1 / 3)


@slow
@pytest.mark.parametrize(
    ("source", "x", "order"),
    [
        (km.Sampled(draw_skewed, KEY), 2.0, 1),
        (km.Continuous([-np.inf] * 2), np.full(2, 2.0), 1),
        (km.Continuous(), 2.0, 2),
    ],
    ids=["sampled", "two coordinates", "second order"],
)
def test_a_derivative_that_would_miss_a_moving_kink_is_refused(source, x, order):
    derivative = lambda m: km.Fisher(skewed, m, source)(x, x)
    for _ in range(order - 1):
        derivative = jax.grad(derivative)
        assert derivative(0.0) == pytest.approx(0, abs=1e-5)
    with pytest.raises(ValueError, match="moves a kink"):
        jax.grad(derivative)(0.0)
    if isinstance(source, km.Sampled):
        value, slope = jax.jit(jax.value_and_grad(derivative))(0.0)
        assert np.isfinite(value) and np.isnan(slope)


@slow
def test_a_kink_that_stays_put_has_its_derivatives():
    log_density = lambda scale, x: -jnp.abs(x) / scale - jnp.log(scale)
    entry = lambda scale: km.Fisher(log_density, scale, km.Continuous())(3.0, 3.0)
    assert jax.hessian(entry)(1.0) == pytest.approx(54 - 12, 1e-5)


@slow
def test_a_flat_dirichlet_on_two_coordinates():
    def log_density(a, x):
        return jnp.log(jnp.append(x, 1 - x.sum())) @ (a - 1) + gammaln(a.sum()) - gammaln(a).sum()

    found = km.information(km.Fisher(log_density, [1, 1, 1], km.Continuous([0, 0], [1, 1])))
    assert_allclose(found, polygamma(1, 1) * np.eye(3) - polygamma(1, 3), rtol=1e-4)


def categorical(logits, label):
    return jax.nn.log_softmax(logits)[label]


def masked(logits, labels):
    def step(total, label):
        return total + jnp.where(label == -100, 0, jax.nn.log_softmax(logits)[label]), None

    return jax.lax.scan(step, 0.0, labels)[0]


def gathered(logits, labels):
    return jnp.sum(jnp.take_along_axis(jax.nn.log_softmax(logits), labels, 0), where=labels != -100)


def encoded(logits, labels):
    return jnp.sum(jax.nn.one_hot(labels, len(logits), axis=0).T * jax.nn.log_softmax(logits))


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
@pytest.mark.parametrize(("log_density", "stray"), [(categorical, -1), (encoded, -1), (encoded, 2)])
def test_a_label_without_a_class_is_refused(log_density, stray):
    with pytest.raises(ValueError, match=r"row 1 lies outside.*out of range"):
        km.gram(km.Fisher(log_density, np.zeros(2), km.Identity()), [1, stray])


@pytest.mark.filterwarnings("ignore:jax.nn.one_hot input")
@pytest.mark.parametrize("log_density", [masked, gathered, encoded])
def test_only_a_label_that_is_masked_out_may_stray(log_density):
    k = km.Fisher(log_density, np.zeros(3), km.Identity())
    assert_allclose(km.diag(k, [[0, -100], [1, 1]]), [2 / 3, 8 / 3], rtol=1e-6)
    with pytest.raises(ValueError, match="row 1 lies outside"):
        km.diag(k, [[0, -100], [1, -2]])


@pytest.mark.slow
def test_labels_held_as_floats_are_checked_too():
    log_density = lambda logits, y: categorical(logits, y.astype(int))
    with pytest.raises(ValueError, match="row 1 lies outside"):
        km.diag(km.Fisher(log_density, np.zeros(2), km.Identity()), [0.0, 2.0])
    bernoulli = lambda b, y: y * b - jax.nn.softplus(b)
    with pytest.raises(ValueError, match=r"row 1 lies outside the support Finite\(values=\[0, 1\]"):
        km.diag(km.Fisher(bernoulli, 0.0, km.Finite([0.0, 1.0])), [0, 2])


@slow
def test_the_error_of_a_sampled_kernel_grows_with_its_rank():
    def log_density(theta, x):
        root = jnp.zeros((8, 8)).at[np.tril_indices(8)].set(theta["root"])
        return -jnp.sum((root @ (x - theta["mean"])) ** 2) / 2 + jnp.log(jnp.diag(root)).sum()

    theta = {"mean": np.zeros(8), "root": np.eye(8)[np.tril_indices(8)]}
    k = km.Fisher(log_density, theta, km.Sampled(lambda key, _: jax.random.normal(key, (8,)), KEY))
    assert km.diagnose(k).error == pytest.approx(0.07, abs=0.005)
