"""Networks in bfloat16, whose scores have about two digits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kmjax as km
from tests.fisher.sequence_model import assert_close

RNG = np.random.default_rng(0)
narrow = lambda *shape, scale=1: jnp.asarray(RNG.normal(size=shape) * scale, jnp.bfloat16)
THETA = {"filter": narrow(24, 2, 3, scale=0.4), "layers": narrow(2, 24, 24, scale=0.2)}
X = narrow(30, 2, 6), RNG.integers(3, size=30)


def log_density(head, theta, point):
    h = jax.lax.conv_general_dilated(point[0][None], theta["filter"], (1,), "VALID")[0].T
    h = jax.lax.scan(lambda h, W: (jnp.tanh(h @ W), None), h, theta["layers"])[0]
    assert h.dtype == head.dtype == theta["layers"].dtype
    return jax.nn.log_softmax((h @ head).sum(axis=0).astype(float))[point[1]]


HEAD = narrow(24, 3, scale=0.2)
bound = functools.partial(log_density, HEAD)


def wide_scores(X):
    wide = lambda tree: jax.tree.map(lambda x: np.asarray(x, np.float32), tree)
    gradient = jax.vmap(jax.grad(log_density, 1), (None, None, 0))
    tree = jax.jit(gradient)(wide(HEAD), wide(THETA), (wide(X[0]), X[1]))
    return np.hstack([np.asarray(x, float).reshape(len(x), -1) for x in jax.tree.leaves(tree)])


def test_the_weights_keep_their_type_and_sums_are_float32(float32):
    k, S = km.Fisher(bound, THETA, km.Identity()), wide_scores(X)
    assert k.theta["layers"].dtype == jnp.bfloat16
    K = km.gram(k, X)
    assert K.dtype == np.float32
    assert_close(K, S @ S.T, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "diagonal", "kronecker"])
def test_each_structure_is_near_that_of_the_same_weights_in_float32(float32, structure):
    def gram(head, theta):
        source = km.Conditional(X[0], km.Finite(range(3)))
        options = {"structure": structure, "damping": km.Relative(1.0)}
        return km.gram(km.Fisher(functools.partial(log_density, head), theta, source, **options), X)

    wide = jax.tree.map(lambda x: x.astype(np.float32), (HEAD, THETA))
    assert_close(gram(HEAD, THETA), np.asarray(gram(*wide)), 0.05)


@pytest.mark.slow
def test_a_small_network(precision):
    value = lambda W, x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, W)[0].sum()
    W, x = narrow(2, 3, 3, scale=0.5), narrow(40, 3)
    S = np.asarray(jax.vmap(jax.grad(value), (None, 0))(W, x), float).reshape(40, -1)
    k = km.Fisher(value, W, km.Empirical(x), damping=0.1)
    assert_close(km.gram(k, x), S @ np.linalg.solve(S.T @ S / 40 + 0.1 * np.eye(18), S.T), 0.03)
    assert_close(km.score(value, W, x).reshape(40, -1), S, 0.02)


@pytest.mark.slow
def test_a_damping_below_their_round_off_is_refused(float32):
    with pytest.raises(ValueError, match="damping is too small"):
        km.gram(km.Fisher(bound, THETA, km.Empirical(X), damping=km.Relative(1e-5)), X)
