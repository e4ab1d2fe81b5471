import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kmjax.fisher.scores.tracing import find_outer_products

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(6, 6)), RNG.normal(size=(3, 6))
FACTORED = {
    "right": lambda W, x: x @ W,
    "left, scaled": lambda W, x: -(2 * W / 3) @ x,
    "nested": jax.checkpoint(jax.jit(lambda W, x: jax.nn.relu(x[None] @ W.T))),
    "heads": lambda W, x: jnp.einsum("hik,i->kh", W.T.reshape(2, 6, 3), x),
}
GENERAL = {
    "shared": lambda W, x: jnp.tanh(x @ W) @ W,
    "penalised": lambda W, x: x @ W + jnp.sum(W**2),
    "masked": lambda W, x: x @ (W * np.tri(6)),
    "two rows": lambda W, x: jnp.stack([x, x**2]) @ W,
    "sliced": lambda W, x: x @ W[:, :3],
    "batched": lambda W, x: jnp.einsum("hik,hi->hk", W.reshape(2, 3, 6), x.reshape(2, 3)),
}


def gradients(layer):
    one = lambda x: find_outer_products(lambda: jax.grad(lambda W: jnp.sin(layer(W, x)).sum())(W))
    return jax.vmap(one)(X)


@pytest.mark.parametrize("name", FACTORED)
def test_the_factors_stand_for_the_gradient(name):
    weights = RNG.uniform(size=36)

    @jax.jit
    def both():
        S, (outer,) = gradients(FACTORED[name])
        sums = outer.squares(jnp.asarray(weights)), outer.moment(weights[:3], 2)
        return S.reshape(3, 36), outer.products(outer), *sums

    S, products, squares, moment = map(np.asarray, both())
    np.testing.assert_allclose(moment, weights[:3] @ S**2, atol=1e-12)
    np.testing.assert_allclose(products, S @ S.T, atol=1e-12)
    np.testing.assert_allclose(squares, S**2 @ weights, atol=1e-12)


@pytest.mark.parametrize("name", GENERAL)
def test_any_other_use_of_a_weight_is_not_factored(name):
    assert jax.eval_shape(lambda: gradients(GENERAL[name]))[1] == [None]


def test_convolutions_keep_their_values():
    weights, image = RNG.normal(size=(6, 2, 3, 2)), RNG.normal(size=(1, 4, 7, 5))
    options = {"rhs_dilation": (1, 2), "feature_group_count": 2}
    convolve = lambda w, x: jax.lax.conv_general_dilated(x, w, (2, 1), "SAME", **options)
    gradient = lambda: jax.grad(lambda *args: jnp.sin(convolve(*args)).sum(), (0, 1))(
        weights, image
    )
    found, expected = jax.jit(lambda: (find_outer_products(gradient)[0], gradient()))()
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-12)
