"""A checkpoint of leaves gives back the saved kernel, or an error that names `km.save`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
X = np.random.default_rng(0).normal(size=(8, 2))
normal = lambda mean, x: -jnp.sum((x - mean) ** 2) / 2
# Each builds a kernel from a scale, which is a leaf, and a whole number behind what is pinned.
BUILDS = {
    "frozen": lambda a, n: a * km.freeze(km.RBF(n)),
    "frozen fisher": lambda a, n: a * km.freeze(km.Fisher(normal, np.ones(2), km.Empirical(n * X))),
    "nystrom": lambda a, n: km.nystrom(km.RBF(a), n * X[:1], 1),
    "random_features": lambda a, n: km.random_features(km.RBF(a), jax.random.key(n), 6),
    "project": lambda a, n: km.project(a * km.Linear(), jax.random.key(n), 1),
}


def through_equinox(tree, template, folder):
    eqx.tree_serialise_leaves(folder / "leaves.eqx", tree)
    return eqx.tree_deserialise_leaves(folder / "leaves.eqx", template)


def through_orbax(tree, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "leaves", tree, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "leaves", template)


@pytest.mark.slow
@pytest.mark.parametrize("restore", [through_equinox, through_orbax])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_a_trained_kernel_is_restored_or_refused(build, restore, tmp_path):
    k, optimizer = build(1.0, 1), optax.adamw(0.1, weight_decay=0.5)
    gradient = jax.grad(lambda k: km.gram(k, X).sum())(k)
    updates, state = optimizer.update(gradient, optimizer.init(k), k)
    k = optax.apply_updates(k, updates)
    with_state = lambda k: (k, optimizer.init(k))
    restored, _ = restore((k, state), with_state(build(2.0, 1)), tmp_path)
    assert_allclose(km.gram(restored, X), km.gram(k, X), 1e-6)
    with pytest.raises((ValueError, RuntimeError)) as error:
        restore((k, state), with_state(build(2.0, 2)), tmp_path)
    # Equinox raises an error of its own from it.
    assert "km.save" in str(error.value.__cause__ or error.value)
    km.save(tmp_path / "file", (k, state))
    loaded, state = km.load(tmp_path / "file", with_state(build(2.0, 2)))
    assert_allclose(km.gram(loaded, X), km.gram(k, X), 1e-6)
    assert jax.tree.structure(state[0].mu) == jax.tree.structure(loaded)


def test_other_maps_of_the_leaves_are_no_checkpoint():
    k, rng = km.freeze(km.RBF(2.0)), np.random.default_rng(0)
    for fn in np.log, np.negative, np.zeros_like, lambda x: rng.choice([-1.0, 1.0], x.shape):
        assert jax.tree.map(fn, k)(0.0, 2.0) == pytest.approx(np.exp(-0.5))


@pytest.mark.slow
def test_frozen_kernels_are_stacked_as_the_error_says():
    stack = lambda kernels: jax.tree.map(lambda *leaves: jnp.stack(leaves), *kernels)
    kernels = [km.RBF(1.0), km.RBF(2.0)]
    with pytest.raises(ValueError, match=r"jax\.vmap\(km\.freeze\)"):
        stack(list(map(km.freeze, kernels)))
    grams = jax.vmap(km.gram, (0, None))(jax.vmap(km.freeze)(stack(kernels)), X)
    assert_allclose(grams, [km.gram(k, X) for k in kernels], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("restore", [through_equinox, through_orbax])
def test_a_posterior_is_restored_with_x64_on(restore, tmp_path):
    build = lambda a: km.regress(km.RBF(a), 1e6 + a * X, X[:, 0], 0.1)
    saved, template = build(1.0), build(2.0)
    with jax.enable_x64(True):
        restored = restore(saved, template, tmp_path)
    assert_allclose(restored.mean(1e6 + X), saved.mean(1e6 + X), 1e-5)
