"""What the split into kernels and plans promises: traits that pass through wrappers, and data that
optimisers leave alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kmjax as km

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(6, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "k",
    [
        km.freeze(km.RBF(2.0)),
        km.tie(km.RBF, 2.0),
        km.select(km.RBF(), 1),
        km.normalize(3 * km.RBF() + km.Matern()),
    ],
    ids=str,
)
def test_random_features_see_through_wrappers(k):
    assert_allclose(km.gram(km.random_features(k, KEY, 20_000), X), km.gram(k, X), atol=0.04)


@pytest.mark.parametrize(
    "k", [km.Cosine(), km.change_point(km.Linear(), km.Cosine(), 0.0, column=0)], ids=str
)
def test_every_list_of_features_can_be_projected(k):
    assert_allclose(km.gram(km.project(k, KEY, 8), X), km.gram(k, X), atol=1e-12)


@pytest.mark.parametrize("method", ["block", "evaluate"])
def test_a_subclass_cannot_change_half_of_a_built_in_kernel(method):
    with pytest.raises(TypeError, match=f"defines {method}"):
        type("Halved", (km.RBF,), {method: lambda self, A, B: 0.5})()


def test_the_values_of_the_data_do_not_recompile(float32, compilations):
    Z = np.random.default_rng(0).normal(size=(7, 5))
    km.gram(km.RBF(), Z)
    with compilations() as found:
        km.gram(km.RBF(), 100 * Z)
    assert not found


def categorical(logits, x):
    return jax.nn.log_softmax(logits)[x]


def test_other_operations_and_sizes_reuse_the_information(float32, compilations):
    k = km.Fisher(lambda logits, x: categorical(logits, x), np.zeros(3), km.Finite(range(3)))
    km.features(k, [0, 1])
    km.features(k, [0, 1, 2])
    with compilations() as found:
        km.gram(2 * k + km.RBF(), [0, 1, 2])
    assert len(found) == 1


def location(mean, x):
    return -jnp.sum((x - mean) ** 2) / 2


def draw(key, mean):
    return mean + jax.random.normal(key, mean.shape)


def decayed(k):
    optimizer = optax.adamw(0.1, weight_decay=0.1)
    updates, _ = optimizer.update(jax.tree.map(jnp.ones_like, k), optimizer.init(k), k)
    return optax.apply_updates(k, updates)


@pytest.mark.parametrize(
    "build",
    [
        lambda theta: km.Fisher(categorical, theta, km.Finite(range(300))),
        lambda theta: km.Fisher(location, theta, km.Sampled(draw, KEY)),
        lambda theta: km.Fisher(location, theta, km.Empirical(X)),
        lambda theta: km.Fisher(functools.partial(jnp.where, X), theta, km.Known(np.eye(2))),
    ],
)
@pytest.mark.usefixtures("usual_promotion")
def test_a_plain_optimiser_moves_only_theta(float32, build):
    moved = decayed(build(np.zeros(2)))
    assert len(jax.tree.leaves(moved)) == 1
    assert jax.tree.structure(moved) == jax.tree.structure(build(moved.theta))
    assert jax.tree.structure(decayed(km.freeze(km.RBF()))) == jax.tree.structure(
        km.freeze(km.RBF())
    )


def test_weight_decay_leaves_a_traced_key_as_it_is(float32):
    k = jax.jit(lambda key: km.random_features(km.Cosine(0.0) * km.RBF(), key, 4))(KEY)
    shrunk = jax.tree.map(lambda x: 0.3 * x, k.key)
    assert_array_equal(jax.random.key_data(shrunk.decode()), jax.random.key_data(KEY))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "k"),
    [
        (lambda k: km.log_marginal_likelihood(k, X, X, 0.1), km.RBF()),
        (lambda k: km.leave_one_out(k, X, X, 0.1), km.RBF()),
        (lambda k: km.features(k, X).sum(), km.Linear(np.eye(2))),
    ],
)
def test_derivative_rules_keep_full_precision(precision, loss, k):
    text = jax.jit(jax.grad(loss)).lower(k).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 2
    assert all("HIGHEST" in line for line in products)
