"""The choices for an accelerator, run on this device, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import kmjax as km
from kmjax._runtime import policy

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def accelerator(monkeypatch, float32):
    """The shapes here are used nowhere else, so no code that was compiled for a CPU serves them."""
    monkeypatch.setattr(policy, "CPU", policy.ACCELERATOR)


@pytest.mark.parametrize("dim", [3, 17, 523])
def test_gram_and_matvec_of_tight_clusters(dim):
    X = 100 * RNG.normal(size=(7, dim))[np.arange(1031) % 7] + RNG.normal(size=(1031, dim))
    K, k = np.exp(-cdist(X, X, "sqeuclidean") / (2 * dim)), km.RBF(dim**0.5)
    assert_allclose(km.gram(k, X), K, atol=1e-5)
    assert_allclose(km.matvec(k, X, np.ones(1031)), K.sum(axis=1), rtol=1e-5)


def test_an_information_of_many_rows():
    X = np.c_[np.ones(70_001), RNG.normal(size=(70_001, 2))]
    k = km.Fisher(jnp.dot, np.zeros(3), km.Empirical(X))
    assert_allclose(km.information(k), X.T @ X / len(X), atol=1e-6)
