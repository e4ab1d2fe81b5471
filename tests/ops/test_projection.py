import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kmjax as km
from kmjax.ops.projection import project

KEY, RNG = jax.random.key(0), np.random.default_rng(0)


@pytest.mark.slow
def test_the_sketch_is_unbiased_with_the_stated_spread_and_differentiable():
    X = np.vstack([np.ones(50), np.eye(50)[[3, 11]], RNG.normal(size=50)])

    def sketched(scale, key):
        return km.gram(project(scale * km.Linear(), key, 8), X)

    with_slope = lambda key: jax.jvp(lambda scale: sketched(scale, key), (2.0,), (1.0,))
    grams, slopes = map(np.asarray, jax.jit(jax.vmap(with_slope))(jax.random.split(KEY, 4000)))
    norms = np.linalg.norm(X, axis=1)
    errors = (grams / 2 - X @ X.T) / np.outer(norms, norms) / np.sqrt(2 / 8)
    assert np.abs(errors.mean(axis=0)).max() < 4 / np.sqrt(4000)
    assert errors.std(axis=0).max() < 1.05
    np.testing.assert_allclose(slopes, grams / 2, atol=1e-10)


def test_few_features_are_kept_as_they_are():
    X = RNG.normal(size=(4, 3))
    F = km.features(project(km.Linear(), KEY, 5), X)
    np.testing.assert_array_equal(F, np.pad(X, [(0, 0), (0, 2)]))


@pytest.mark.slow
def test_a_networks_kernel_is_sketched_as_its_features_are():
    W, X = RNG.normal(size=(30, 40)) / 5, RNG.normal(size=(10, 30))
    k = km.freeze(km.Fisher(lambda W, x: jnp.tanh(x @ W).sum(), W, km.Empirical(X), damping=0.1))
    expected = km.features(project(km.Linear(), KEY, 16), km.features(k, X))
    np.testing.assert_allclose(km.features(project(k, KEY, 16), X), expected, atol=1e-10)


@pytest.mark.slow
def test_wide_features_are_never_held_and_their_checks_are_kept():
    phi = lambda x: jnp.cos(x * jnp.arange(2**17))
    k, X = project(km.FeatureMap(phi), KEY, 1024), np.linspace(0.1, 3, 400)
    compiled = jax.jit(km.features).lower(k, X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400 * 2**17 * 8 / 5
    np.testing.assert_allclose(np.square(compiled(k, X)).sum(axis=1), 2**16, rtol=0.25)
    k = km.Fisher(lambda theta, x: jnp.log(x) * theta.sum(), np.ones(1024), km.Identity())
    with pytest.raises(ValueError, match="row 8500"):
        km.features(project(k, KEY, 4), np.where(np.arange(9000) == 8500, -1.0, 1.0))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="random_features"):
        project(km.RBF(), KEY, 8)
    with pytest.raises(ValueError, match="num_features"):
        project(km.Linear(), KEY, 0)
