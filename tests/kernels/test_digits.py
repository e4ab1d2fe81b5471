"""Periods, frequencies and locations keep their float64 digits in a float32 program."""

import copy
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
slow = lambda *case: pytest.param(*case, marks=pytest.mark.slow)
T = np.array([0, 0.03, 777.7, 1e6, 1e6 + 0.04])
U = T[:, None] - T
periodic = lambda period: np.exp(-2 * np.sin(np.pi * U / period) ** 2)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda: km.Periodic(1, 0.1), periodic(0.1)),
        (lambda: km.Cosine(km.Positive(2 * np.pi / 3)), np.cos(2 * np.pi / 3 * U)),
        slow(lambda: km.Sinc(0.1), np.sinc(0.1 * U / np.pi)),
        slow(lambda: km.freeze(km.Periodic(1, km.Fixed([1 / 3]))), periodic(1 / 3)),
        slow(
            lambda: km.spectral_mixture([1, 2], km.Positive([0.1, 7.7]), [1e12, 1e12]),
            np.cos(0.1 * U) + 2 * np.cos(7.7 * U),
        ),
    ],
)
def test_a_million_units_apart(build, expected):
    k = build()
    for same in k, pickle.loads(pickle.dumps(k)):
        assert_allclose(km.gram(same, T), expected, atol=3e-6)
    assert_allclose(jax.jit(lambda: km.gram(k, T))(), expected, atol=3e-6)


def test_equal_leaves_give_equal_numbers():
    k, points = km.Periodic(1.0, 0.7), np.array([0, 7e6 + 0.1])
    expected = np.exp(-2 * np.sin(np.pi * points[1] / 0.7) ** 2)
    for same in k, jax.device_get(k), copy.deepcopy(k), jax.tree.map(lambda x: 1 * x, k):
        assert_allclose(km.gram(same, points)[0, 1], expected, atol=3e-6)


def test_the_leaves_stay_the_hyperparameters():
    k = km.Periodic(1, 0.1)
    replaced = eqx.tree_at(lambda k: k.period, k, jnp.float32(0.25))
    assert_allclose(km.gram(replaced, T), periodic(0.25), atol=3e-6)
    assert_allclose(jax.tree.leaves(k), [1, 0.1])


@pytest.mark.slow
def test_float64_work_adds_the_digits_once():
    k, expected = km.Periodic(1, 0.1), np.sqrt(2 - 2 * periodic(0.1))
    distance = lambda k: km.distance(k, T)
    assert_allclose([distance(k), jax.jit(lambda: distance(k))()], [expected] * 2, atol=1e-6)


@pytest.mark.slow
def test_fitted_and_loaded_values(tmp_path):
    fitted = km.fit(lambda k: (k.period - 0.1) ** 2, km.Periodic(km.Fixed(1), 0.3)).params
    assert_allclose(km.gram(fitted, T[:3]), periodic(0.1)[:3, :3], atol=1e-5)
    for saved in km.Periodic(1, 0.1), km.freeze(km.Periodic(1, 0.1)):
        km.save(tmp_path / "k.npz", saved)
        loaded = km.load(tmp_path / "k.npz", km.Periodic())
        assert_allclose(km.gram(loaded, T), periodic(0.1), atol=3e-6)

    at, times = 1.7e9 + 90, 1.7e9 + 60 * np.arange(4)
    start = km.change_point(km.Constant(km.Fixed(1)), km.Constant(km.Fixed(0)), 1.7e9, km.Fixed(10))
    fitted = km.fit(lambda k: (k.location - at) ** 2, start).params
    assert_allclose(km.diag(fitted, times), expit((at - times) / 10) ** 2, rtol=1e-3)


def test_a_pickle_keeps_the_digits_of_any_hyperparameter():
    with jax.enable_x64(True):
        from_float64 = km.RBF(0.1)
    for k in km.RBF(0.1), from_float64:
        copy = pickle.loads(pickle.dumps(2 * k))
        with jax.enable_x64(True):
            assert_allclose(km.distance(copy, [0.0], [0.1]) ** 2, 4 - 4 * np.exp(-0.5), rtol=1e-14)


@pytest.mark.slow
def test_values_that_a_tie_builds(tmp_path):
    k = km.tie(lambda p: km.Periodic(1, p) + km.Cosine(2 * np.pi / (3 * p)), km.Positive(0.1))
    expected = periodic(0.1) + np.cos(2 * np.pi / 0.3 * U)
    assert_allclose(km.gram(k, T), expected, atol=1e-5)
    km.save(tmp_path / "k.npz", km.regress(k, T, T, 1.0))
    assert_allclose(km.load(tmp_path / "k.npz", k).mean(T), km.regress(k, T, T, 1.0).mean(T))

    at, times = 1.7e9 + 90, 1.7e9 + 60 * np.arange(4)
    gate = km.tie(lambda at: km.change_point(km.Constant(1), km.Constant(0), at, 10), at)
    assert_allclose(km.diag(gate, times), expit((at - times) / 10) ** 2, rtol=1e-5)
