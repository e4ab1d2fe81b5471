import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import kmjax as km

X = np.linspace(-1, 2, 5)
SQUARES = (X[:, None] - X) ** 2


def test_one_value_in_two_places():
    k = km.tie(lambda p: p["a"] * km.RBF(p["a"]), {"a": km.Positive(2)}) + 1.0
    truth = lambda a: np.sum(a * np.exp(-SQUARES / (2 * a**2)) + 1)
    value, gradient = jax.jit(jax.value_and_grad(lambda k: km.gram(k, X).sum()))(k)
    assert value == pytest.approx(truth(2))
    assert jax.tree.leaves(gradient) == pytest.approx(
        [(truth(2.00001) - truth(2)) / 1e-5, 25], 1e-4
    )


def test_features_and_kernels_pass_through():
    k = km.tie(lambda p: p[0] * km.warp(p[1], jnp.cos), (4, km.FeatureMap(jnp.sin)))
    np.testing.assert_allclose(km.features(k, X)[:, 0], 2 * np.sin(np.cos(X)))


def test_learns_a_prior():
    log_density = lambda theta, x: norm.logpdf(x, theta)
    nodes = np.array([-1.0, 0.0, 1.0])
    k = km.tie(lambda width: km.Likelihood(log_density, km.Nodes(width * nodes)), km.Positive(1))
    densities = np.exp(-((X[:, None] - 1.5 * nodes) ** 2) / 2) / np.sqrt(2 * np.pi)
    result = km.fit(lambda k: jnp.sum((km.gram(k, X) - densities @ densities.T / 3) ** 2), k)
    assert result.params.params.value == pytest.approx(1.5)


def test_errors():
    with pytest.raises(ValueError, match="lengthscale must be positive"):
        km.gram(km.tie(km.RBF, -1.0), X)
    with pytest.raises(TypeError, match="must return a kernel"):
        km.gram(km.tie(jnp.sin, 1.0), X)
