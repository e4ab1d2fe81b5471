"""Each kind of layer: whether its score is factored, and that the factors stand for it."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kmjax as km
from kmjax._runtime import policy
from kmjax._runtime.holding import hold, pin
from kmjax.density.model import Model
from kmjax.fisher.scores import layouts, pairs
from kmjax.fisher.scores.records import Dense, Factored
from kmjax.fisher.scores.tracing import factored_scores

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 5, 6)), RNG.integers(6, size=(4, 5))
SQUARE, STACK = (6, 6), (3, 6, 6)


def scan(step, h, items=None, length=None):
    return jax.lax.scan(lambda h, item: (jnp.tanh(step(h, item)), None), h, items, length)[0]


def looped(layers, h):
    for W in layers:
        h = jnp.tanh(h @ W)
    return h


def convolve(image, W, strides=(1, 1), padding="SAME", **options):
    return jax.lax.conv_general_dilated(image, W, strides, padding, **options)


CHANNELS_LAST = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
image = lambda x: jnp.stack([x, x**2, jnp.cos(x), jnp.sin(x)])[None]
# Each case is the shape of the weight, and a function of it, some vectors and some words.
FACTORED = {
    "vector": (SQUARE, lambda W, x, i: x[0] @ W),
    "sequence": (SQUARE, lambda W, x, i: x @ W),
    "tied": (SQUARE, lambda W, x, i: jnp.tanh(W[i]) @ W.T),
    "scanned": (STACK, lambda W, x, i: scan(lambda h, w: h @ w, x, W)),
    "convolution": ((3, 4, 3, 2), lambda W, x, i: convolve(image(x), W)),
    "scaled": (SQUARE, lambda W, x, i: -(2 * W / 3) @ x[0]),
    "one output": ((6, 1), lambda W, x, i: x @ W),
    "nested": (SQUARE, jax.checkpoint(jax.jit(lambda W, x, i: jax.nn.relu(x[None] @ W.T)))),
    "heads": (SQUARE, lambda W, x, i: jnp.einsum("hik,ti->kth", W.T.reshape(2, 6, 3), x)),
    "split rows": ((2, 5, 3), lambda W, x, i: jnp.einsum("aob,tba->to", W, x.reshape(5, 3, 2))),
    "experts": (STACK, lambda W, x, i: jnp.einsum("ei,eio->eo", x[:3], W)),
    "broadcast": (SQUARE, lambda W, x, i: x[:, None] @ jnp.broadcast_to(W, (5, 6, 6))),
    "shared": (SQUARE, lambda W, x, i: jnp.tanh(x @ W) @ W.T),
    "embedding": (SQUARE, lambda W, x, i: W[i] * x),
    "one word": (SQUARE, lambda W, x, i: W[i[0]] * x),
    "columns": (SQUARE, lambda W, x, i: jnp.take(W, i, axis=1) + (x @ W.T).T),
    "masked words": (SQUARE, lambda W, x, i: W.at[i + 2].get(mode="fill", fill_value=0) * x),
    "clipped words": (SQUARE, lambda W, x, i: jnp.take(W, i + 2, axis=0, mode="clip") * x),
    "positions": ((1, 9, 6), lambda W, x, i: x + W[:, 1:6]),
    "scanned, checkpointed": (STACK, lambda W, x, i: scan(jax.checkpoint(jnp.inner), x, W)),
    "recurrent": (SQUARE, lambda W, x, i: scan(lambda h, u: W @ h + u, x[0], x) @ W),
    "scanned recurrence": (
        STACK,
        lambda W, x, i: scan(lambda h, w: scan(lambda h, u: h @ w + u, h, x), x[0], W),
    ),
    "scanned embedding": (SQUARE, lambda W, x, i: scan(lambda h, word: h + W[word], x[0], i)),
    "indexed layers": (STACK, lambda W, x, i: looped([W[j] for j in range(3)], x)),
    "unstacked layers": (STACK, lambda W, x, i: looped(W, x)),
    "strided": (
        (2, 3, 4, 3),
        lambda W, x, i: convolve(
            image(x).transpose(0, 2, 3, 1), W, (2, 1), rhs_dilation=(1, 2), **CHANNELS_LAST
        ),
    ),
    "grouped": ((6, 2, 3, 2), lambda W, x, i: convolve(image(x), W, feature_group_count=2)),
    "upsampling": (
        (3, 4, 2, 2),
        lambda W, x, i: convolve(image(x), W, padding=[(1, 0), (2, -1)], lhs_dilation=(2, 3)),
    ),
    "one-dimensional": ((2, 5, 3), lambda W, x, i: convolve(x[None], W, (2,), "VALID")),
}
GENERAL = {
    "penalised": (SQUARE, lambda W, x, i: x @ W + jnp.sum(W**2)),
    "masked": (SQUARE, lambda W, x, i: x @ (W * np.tri(6))),
    "activation": ((5, 6), lambda W, x, i: (x + W) @ np.cos(np.arange(60.0)).reshape(6, 10)),
    "two shapes": (SQUARE, lambda W, x, i: (x @ W).sum() * (x[:, :4] @ W.reshape(4, 9))),
    "uneven reshape": (SQUARE, lambda W, x, i: x @ W.reshape(4, 9).T.reshape(6, 6)),
    "branch": (SQUARE, lambda W, x, i: jax.lax.cond(i[0] > 2, lambda: x @ W, lambda: x * W[0])),
    "evolving": (SQUARE, lambda W, x, i: x @ scan(lambda w, u: w * u, W, x)),
    "flat": ((36,), lambda W, x, i: x @ W.reshape(6, 6)),
    "some layers": (STACK, lambda W, x, i: looped([W[0], W[2]], x)),
}
QUICK = "sequence", "tied", "scanned", "convolution", "penalised"


def cases(names):
    return [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in names]


def scores(shape, layer):
    """A function that gives the record, and the scores from `jax.grad`."""
    W, log_density = RNG.normal(size=shape) / 2, lambda W, x: jnp.sin(layer(W, *x)).sum()
    model = Model(pin(log_density), hold(W))
    S = jax.jit(jax.vmap(jax.grad(log_density), (None, 0)))(W, X)
    record = lambda: factored_scores(model, X, compact=False)[1].records[0]
    return record, np.reshape(S, (4, -1))


@pytest.mark.parametrize("name", cases(FACTORED))
@pytest.mark.usefixtures("usual_promotion")
def test_the_factors_stand_for_the_gradient(name):
    record, S = scores(*FACTORED[name])
    assert isinstance(jax.eval_shape(record), Factored)
    assert_allclose(jax.jit(lambda: record().matrix())(), S, atol=1e-12)


@pytest.mark.parametrize("name", cases(GENERAL))
def test_any_other_use_of_a_weight_is_multiplied_out(name):
    record, S = scores(*GENERAL[name])
    assert isinstance(jax.eval_shape(record), Dense)
    assert_allclose(jax.jit(lambda: record().matrix())(), S, atol=1e-12)


@pytest.mark.parametrize("traffic", [-100, pytest.param(10**6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", cases(["vector", "tied", "columns", "grouped", "experts"]))
@pytest.mark.usefixtures("usual_promotion")
def test_every_way_to_use_the_factors_gives_the_same(name, traffic, monkeypatch):
    # The cost of traffic steers every choice, and strips of four rows overlap.
    for module in "records", "pairs":
        monkeypatch.setattr(f"kmjax.fisher.scores.{module}.TRAFFIC", traffic)
    monkeypatch.setattr(layouts, "_LEAST_STRIP_ROWS", 5)
    monkeypatch.setattr(policy, "CPU", policy.CPU._replace(strip_entries=1))
    record, S = scores((7, 6) if name == "tied" else FACTORED[name][0], FACTORED[name][1])
    scale, weights, two = RNG.uniform(size=S.shape[1]), RNG.uniform(size=(3, 4)), np.array(2.0)
    F = S * scale

    @jax.jit
    def found(scale, weights, two):
        a = record()
        return [
            *(pairs.products(a, b, x) for b in (a, Dense(S)) for x in (two, scale)),
            *(a.squares(x) for x in (two, scale)),
            *(pairs.squared_distances(a, a, x) for x in (two, scale)),
            *(a.sums(weights), a.second_moment(weights[0])),
        ]

    expected = [
        *[4 * S @ S.T, F @ F.T] * 2,
        *(np.sum(x**2, axis=1) for x in (2 * S, F)),
        *(np.sum((x[:, None] - x) ** 2, axis=2) for x in (2 * S, F)),
        *(weights @ S, weights[0] @ S**2),
    ]
    for pair in zip(found(scale, weights, two), expected, strict=True):
        assert_allclose(*pair, atol=1e-10)


def linen_network():
    nn = pytest.importorskip("flax.linen")

    class Layer(nn.Module):
        @nn.compact
        def __call__(self, h, _):
            h = h + nn.MultiHeadDotProductAttention(num_heads=2)(nn.LayerNorm()(h))
            return h + nn.Dense(6)(nn.gelu(nn.Conv(8, (3,))(h))), None

    class Network(nn.Module):
        @nn.compact
        def __call__(self, words):
            table, rngs = nn.Embed(7, 6), {"params": True}
            layers = nn.scan(Layer, variable_axes={"params": 0}, split_rngs=rngs, length=2)
            return table.attend(layers()(table(words), None)[0])

    theta = jax.jit(Network().init)(jax.random.key(0), X[1][0])
    return Network().apply, theta, lambda path: path.endswith(("['kernel']", "['embedding']"))


def equinox_network():
    keys = jax.random.split(jax.random.key(0), 5)
    parts = {
        "table": eqx.nn.Embedding(7, 6, key=keys[0]),
        "attention": eqx.nn.MultiheadAttention(2, 6, key=keys[1]),
        "convolution": eqx.nn.Conv1d(6, 6, 3, use_bias=False, key=keys[2]),
        "cell": eqx.nn.GRUCell(6, 6, key=keys[3]),
        "layers": eqx.filter_vmap(lambda key: eqx.nn.Linear(6, 6, key=key))(keys[3:]),
    }
    theta, rest = eqx.partition(parts, eqx.is_array)

    def forward(theta, words):
        own = eqx.combine(theta, rest)
        h = jax.vmap(own["table"])(words)
        h = own["convolution"](own["attention"](h, h, h).T).T
        h = scan(lambda h, layer: jax.vmap(layer)(h), h, own["layers"])
        return scan(lambda state, u: own["cell"](u, state), h[0], h)

    return forward, theta, lambda path: "weight" in path


@pytest.mark.slow
@pytest.mark.parametrize("build", [linen_network, equinox_network])
def test_the_layers_of_each_library_are_factored(build):
    forward, theta, is_weight = build()
    theta = jax.tree.map(lambda x: np.asarray(x, float), theta)
    log_density = lambda theta, words: jnp.sin(forward(theta, words)).sum()
    k = km.Fisher(log_density, theta, km.Empirical(X[1]), structure="kronecker", damping=1.0)
    paths = ["theta" + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(theta)]
    assert km.diagnose(k).factored == tuple(filter(is_weight, paths))
    found = jax.jit(lambda: factored_scores(k._problem().model, X[1])[1].matrix())()
    tree = jax.jit(jax.vmap(jax.grad(log_density), (None, 0)))(theta, X[1])
    assert_allclose(found, np.hstack([x.reshape(4, -1) for x in jax.tree.leaves(tree)]), atol=1e-10)
