"""Kernels on labels and sets, and those that are not stationary."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import kmjax as km

X = np.random.default_rng(0).normal(size=(6, 3))


def test_subset(float32):
    sets = [range(40), range(45), {3, 44}, []]
    K = km.gram(km.Subset(), km.indicators(sets))
    assert_array_equal(K, [[2.0 ** len(set(a) & set(b)) for b in sets] for a in sets])

    large = km.indicators([range(1000), range(3, 1000)])
    assert_allclose(km.log_gram(km.Subset(), large)[0, 1], 997 * np.log(2), rtol=1e-6)
    assert_allclose(km.gram(km.normalize(km.Subset()), large)[0, 1], 2**-1.5, rtol=1e-6)

    F = km.features(km.Subset(), km.indicators(["ab", "bc"]))
    assert_array_equal(F @ F.T, [[4, 2], [2, 4]])


def test_indicators():
    assert_array_equal(km.indicators([["b", "a", "b"], "c"]), [[1, 1, 0], [0, 0, 1]])
    assert_array_equal(km.indicators([np.array([1])], universe=[2, 1]), [[0, 1]])


def test_integers_do_not_wrap():
    assert km.gram(km.Linear(), np.array([200], np.uint8)) == 40000
    assert km.gram(km.Linear(), np.ones((1, 3), bool)) == 3


def test_delta_is_exact(precision):
    top = precision(2**40, 2**60)
    assert_array_equal(km.gram(km.Delta(), [top, top + 1, top]), [[1, 0, 1], [0, 1, 0], [1, 0, 1]])
    K = km.gram(km.Delta(), np.array([0.1, 2.0**24]), np.array([2.0**24 + 1, 0.1, 2.0**24]))
    assert_array_equal(K, [[0, 1, 0], [0, 0, 1]])


def test_brownian(float32):
    t = np.array([-2, 0, 1, 1000, 1000.001], np.float32)
    K = np.where(np.outer(t, t) > 0, np.minimum.outer(np.abs(t), np.abs(t)), 0)
    assert_array_equal(km.gram(km.Brownian(), t), K)
    assert_allclose(km.distance(km.Brownian(), t) ** 2, np.abs(t[:, None] - t), rtol=1e-6)
    assert km.Brownian()([1, 5], [2, 3]) == 3


@pytest.mark.parametrize("order", [0, 1, 2])
def test_arc_cosine_is_a_wide_layer(order):
    points = np.vstack([X[:, :2], -X[:1, :2], [0, 0]])
    angles = (np.arange(200_000) + 0.5) * np.pi / 100_000
    inputs = points @ [np.cos(angles), np.sin(angles)]
    hidden = np.where(inputs > 0, inputs**order, 0)
    radial_moment = (1, 2, 8)[order]
    expected = 2 * radial_moment * hidden @ hidden.T / len(angles)
    assert_allclose(km.gram(km.ArcCosine(order), points), expected, atol=2e-5)


@pytest.mark.slow
def test_the_gradient_of_a_rectifier_layer_has_unit_variance():
    for k in km.ArcCosine(), km.normalize(km.exp(km.ArcCosine())):
        assert_allclose(km.gradient_gram(k, X[:1])[0, :, 0], np.eye(3), atol=1e-14)


def test_change_point():
    k = km.change_point(km.Linear(), km.Constant(2), 0.3, 0.5, column=1)

    def expected(location):
        g = expit((X[:, 1] - location) / 0.5)
        return np.outer(1 - g, 1 - g) * (X @ X.T) + 2 * np.outer(g, g)

    assert_allclose(km.gram(k, X), expected(0.3))
    slope = jax.grad(lambda k: km.gram(k, X).sum())(k).location
    assert_allclose(slope, (expected(0.3 + 1e-5) - expected(0.3 - 1e-5)).sum() / 2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.gram(km.Subset(), [[0, 1], [2, 0]]), "row 1 holds 2"),
        (lambda: km.indicators([[1], [5]], range(3)), "Set 1 holds 5"),
        (lambda: km.indicators([[1]], [1, 1]), "more than once"),
        (lambda: km.ArcCosine(3), "order must be one of"),
        (lambda: km.gram(km.change_point(km.RBF(), km.RBF(), 0), X), "have 3 coordinates"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
