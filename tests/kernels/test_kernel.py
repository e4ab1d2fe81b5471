"""Kernels as values: transformations, marks, held functions and users' subclasses."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import kmjax as km

X = np.random.default_rng(0).normal(size=(6, 3))
SQUARES = cdist(X, X, "sqeuclidean")


class Scaled(km.Kernel):
    scale: jax.Array
    inner: km.Kernel

    def evaluate(self, s, t):
        return self.scale * self.inner(s, t) + s @ t


def project(weights, x):
    return jnp.tanh(weights @ x)


def test_composition(precision):
    k = 2.0 * km.RBF(1.5) * km.RBF(3.0) + km.normalize(km.exp(km.Linear())) + 0.5
    expected = 2 * np.exp(-SQUARES / 4.5 - SQUARES / 18) + np.exp(-SQUARES / 2) + 0.5
    assert_allclose(km.gram(k, X), expected, rtol=precision(1e-5, 1e-12))
    assert_allclose(km.diag(k, X), 3.5, rtol=1e-6)
    assert_allclose(km.distance(k, X) ** 2, 7 - 2 * expected, atol=precision(1e-5, 1e-12))


def test_features_of_sums_and_products():
    k = (km.Linear() + 1) * km.FeatureMap(jnp.sin) * np.float64(3)
    F = km.features(k, X)
    assert_allclose(F @ F.T, 3 * (X @ X.T + 1) * (np.sin(X) @ np.sin(X).T))
    with pytest.raises(TypeError, match="no finite list"):
        km.features(k + km.RBF(), X)


def test_plain_transforms_of_and_over_a_kernel():
    k = km.RBF(2.0)
    K = np.exp(-SQUARES / 8)
    assert_allclose(jax.jit(k)(X[0], X[1]), K[0, 1])
    assert_allclose(jax.vmap(k, (0, None))(X, X[1]), K[:, 1])
    assert_allclose(jax.grad(k)(X[0], X[1]), K[0, 1] * (X[1] - X[0]) / 4)
    assert_allclose(jax.grad(lambda k: km.gram(k, X).sum())(k).lengthscale, (K * SQUARES).sum() / 8)
    batch = jax.vmap(km.RBF)(jnp.array([1.0, 2.0]))
    assert_allclose(jax.vmap(km.gram, (0, None))(batch, X)[1], K)


@pytest.mark.slow
def test_grad_of_jit_of_vmap():
    pairs = lambda k: jax.vmap(k)(X, X[::-1]).sum()
    diagonal = lambda k: jnp.trace(km.gram(k, X, X[::-1]))
    gradients = (jax.tree.leaves(jax.grad(f)(km.Periodic())) for f in (jax.jit(pairs), diagonal))
    assert_allclose(*gradients)


def test_new_values_compile_nothing(compilations):
    def gram(i, value):
        bound = functools.partial(
            lambda w, b, x: w @ x + b, np.full((2, 3), i / 2), np.array([i, 1])
        )
        return np.asarray(km.gram(value * km.warp(km.RBF(value), bound), X))

    values = [1, 2.0, np.float32(3), jnp.asarray(4.0, float)]
    gram(0, values[0])
    with compilations() as found:
        assert_allclose([gram(i, value)[0, 0] for i, value in enumerate(values)], [1, 2, 3, 4])
    assert not found


@pytest.mark.parametrize("bind", [functools.partial, jax.tree_util.Partial])
def test_bound_weights_reach_the_gradient(bind):
    weights = X[:2]
    gradient = jax.grad(lambda k: km.gram(k, X).sum())(km.FeatureMap(bind(project, weights)))
    expected = jax.grad(lambda w: jnp.square(jnp.tanh(X @ w.T).sum(0)).sum())(weights)
    assert_allclose(*jax.tree.leaves(gradient), expected)


def test_users_subclass():
    k = Scaled(km.Positive(2.0), km.RBF())
    expected = 2 * np.exp(-SQUARES / 2) + X @ X.T
    assert_allclose(km.gram(3 * k, X), 3 * expected)
    assert_allclose(km.diag(k, X), np.diag(expected))
    assert_allclose(jax.grad(lambda k: k(X[0], X[0]))(k).scale.value, 1)


def test_marks():
    assert km.RBF(2).lengthscale == 2.0
    tree = km.unwrap({"a": km.Bounded(0.5, 0, 1), "b": km.Fixed({"c": 3}), "d": 1})
    assert tree == {"a": 0.5, "b": {"c": 3.0}, "d": 1}
    assert jax.grad(lambda k: k(0.0, 1.0))(km.RBF(km.Fixed(2.0))).lengthscale.value == 0


def test_a_kernel_pushed_out_of_its_domain():
    k = eqx.tree_at(lambda k: k.kernels[0].value, 2.0 * km.RBF(), jnp.asarray(-1.0))
    for call in km.gram, jax.grad(lambda k, X: km.gram(k, X).sum()):
        with pytest.raises(ValueError, match=r"Constant\.value must be non-negative, got -1"):
            call(k, X)
        assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(jax.jit(call)(k, X)))


def test_freeze_does_set_up_once_and_trains_nothing():
    fisher = km.Fisher(lambda w, x: -jnp.square(x - w).sum(), np.zeros(3), km.Empirical(X))
    k = km.warp(2 * km.RBF(3.0), fisher)
    frozen = km.freeze(k)
    assert_allclose(km.gram(frozen, X), km.gram(k, X))
    assert "lapack" not in jax.jit(km.gram).lower(frozen, X).as_text()
    assert not any(g.any() for g in jax.tree.leaves(jax.grad(lambda k: k(X[0], X[1]))(frozen)))


def test_pickle():
    k = km.warp(km.RBF(km.Bounded(1.0, 0.5, 2)), functools.partial(project, X[:2])) + 1
    assert (km.gram(pickle.loads(pickle.dumps(k)), X) == km.gram(k, X)).all()


def test_matmuls_have_full_precision_in_both_passes(float32):
    k = km.warp(km.RBF(), functools.partial(project, np.ones((20, 3)))) + km.Linear()
    loss = lambda k, X: km.gram(k, X).sum()
    text = jax.jit(jax.grad(loss, (0, 1))).lower(k, np.ones((300, 3))).as_text()
    dots = [line for line in text.splitlines() if "dot_general" in line]
    assert len(dots) > 4
    assert all("HIGHEST" in line for line in dots)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.RBF(0), "lengthscale must be positive, got 0"),
        (lambda: km.RBF([1, np.nan]), "positive and finite"),
        (lambda: km.RBF(km.Fixed(-1)), "positive"),
        (lambda: km.Bounded(3, 0, 1), "between"),
        (lambda: -1 * km.RBF(), "non-negative"),
        (lambda: np.ones(2) * km.RBF(), "one number"),
        (lambda: km.gram(km.RBF([1, 2]), X), "3 coordinate"),
        (lambda: km.gram(km.RBF(np.ones((3, 1))), X), r"shape \(3, 1\)"),
        (lambda: km.gram(X, km.RBF()), "first argument"),
        (lambda: km.gram(km.RBF, X), "Call it"),
        (lambda: km.Kernel(), "must define evaluate"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
