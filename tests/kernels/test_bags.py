"""`mean_embedding`, and `warp` through the distance of a kernel without a list of features."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels

import kmjax as km
from kmjax.testing import check_kernel

rng = np.random.default_rng(0)
BAGS = [rng.uniform(1, 3, size=(size, 2)) for size in (3, 1, 5, 4)]
OTHERS = [rng.uniform(1, 3, size=(size, 2)) for size in (2, 7)]


def means(kernel, left=BAGS, right=BAGS):
    return np.array([[kernel(s, t).mean() for t in right] for s in left])


def mmd(kernel):
    K = means(kernel)
    return np.sqrt(np.maximum(np.diag(K) + np.diag(K)[:, None] - 2 * K, 0))


def test_the_mean_over_pairs_never_sees_the_padding(precision):
    k = km.mean_embedding(km.warp(km.RBF(0.5), jnp.log))
    expected = means(lambda s, t: kernels.RBF(0.5)(np.log(s), np.log(t)), BAGS, OTHERS)
    assert_allclose(km.gram(k, km.pad(BAGS), km.pad(OTHERS)), expected, precision(1e-5, 1e-12))


def test_features_are_kept():
    F = km.features(km.mean_embedding(km.Linear() ** 2 + 1.0), km.pad(BAGS))
    assert_allclose(F @ F.T, means(lambda s, t: (s @ t.T) ** 2 + 1))


@pytest.mark.slow
def test_bags_larger_than_a_tile_and_their_gradient():
    bags = [rng.normal(size=(size, 2)) for size in (1700, 900, 3)]
    total = lambda scale, X: km.gram(km.mean_embedding(km.RBF(scale)), X).sum()
    compiled = jax.jit(jax.value_and_grad(total)).lower(0.7, km.pad(bags)).compile()
    truth = lambda scale: means(kernels.RBF(scale), bags, bags).sum()
    expected = truth(0.7), (truth(0.70001) - truth(0.69999)) / 2e-5
    assert_allclose(compiled(0.7, km.pad(bags)), expected, rtol=1e-7)
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 5100**2 / 4


@pytest.mark.slow
def test_frames_waves_and_refusals(float32):
    frames = km.pad([pd.DataFrame(bag, columns=["a", "b"]) for bag in BAGS])
    found = km.gram(km.mean_embedding(km.select(km.RBF(), "b")), frames)
    assert_allclose(found, means(lambda s, t: kernels.RBF()(s[:, 1:], t[:, 1:])), rtol=1e-5)
    waves = km.random_features(k := km.mean_embedding(km.RBF()), jax.random.key(0), 20_000)
    assert_allclose(km.gram(waves, km.pad(BAGS)), means(kernels.RBF()), atol=0.02)
    with pytest.raises(ValueError, match="Bag 1 is empty"):
        km.gram(k, km.pad([[1.0], []]))
    with pytest.raises(TypeError, match=r"km\.pad"):
        km.gram(k, BAGS[0])
    with pytest.raises(TypeError, match="distance alone"):
        km.gram(km.warp(km.Periodic(), k), km.pad(BAGS))


@pytest.mark.slow
def test_warp_by_the_distance_between_bags(precision):
    k = km.warp(2.0 * km.Matern(0.7, nu=0.5) + km.RBF(), km.mean_embedding(km.RBF()))
    D, X = mmd(kernels.RBF()), km.pad(BAGS)
    K = 2 * np.exp(-D / 0.7) + np.exp(-(D**2) / 2)
    assert_allclose(km.gram(k, X, km.pad(BAGS, 9)), K, precision(1e-5, 1e-10))
    assert_allclose(km.distance(k, X), np.sqrt(6 - 2 * K), atol=1e-6)
    narrow = km.warp(km.RBF(0.01), km.mean_embedding(km.RBF()))
    assert_allclose(km.log_gram(narrow, X), -(D**2) / 2e-4, rtol=1e-4)
    check_kernel(k, X)


@pytest.mark.slow
def test_warp_by_a_stationary_kernel_has_a_gradient_gram():
    k = km.warp(km.RBF(0.5), km.RBF(2.0))
    assert_allclose(km.gram(k, BAGS[0]), np.exp(4 * (kernels.RBF(2.0)(BAGS[0]) - 1)))
    assert_allclose(km.gradient_gram(k, [0.3]).ravel(), [1.0])
