"""The structured and Woodbury routes, against scores from `jax.grad` and dense algebra in NumPy."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import kmjax as km
from kmjax._runtime import policy
from kmjax.kernel import on_plans

RNG = np.random.default_rng(0)
normal = lambda *shape: (RNG.normal(size=shape) / shape[0] ** 0.5).astype("float32").astype(float)
MLP = {"W1": normal(8, 96), "b": normal(96), "W2": normal(96, 3)}
MIXED = {**MLP, "filter": normal(3), "scanned": normal(8, 8), "shared": normal(8, 8)}
X, Y, Z = ((normal(n, 8) * n**0.5, RNG.integers(3, size=n)) for n in (12, 7, 40))


def logits(theta, x):
    if "filter" in theta:
        x = jnp.convolve(x, theta["filter"], "same")
        x = jnp.tanh(x @ theta["shared"]) @ theta["shared"]
        x = jax.lax.scan(lambda h, _: (x + jnp.tanh(theta["scanned"] @ h), None), x, length=2)[0]
    return jnp.tanh(x @ theta["W1"] + theta["b"]) @ theta["W2"]


def classifier(theta, point):
    return jax.nn.log_softmax(logits(theta, point[0]))[point[1]]


@functools.partial(jax.jit, static_argnums=0)
def _scores(log_density, theta, X):
    return jax.vmap(lambda x: ravel_pytree(jax.grad(log_density)(theta, x))[0])(X)


def scores(theta, *batches, log_density=classifier):
    """Each batch's float64 scores. The batches are joined and filled up, to share a compilation."""
    ends = np.cumsum([len(batch[1]) for batch in batches])
    joined = jax.tree.map(lambda *parts: np.concatenate(parts)[np.arange(160) % ends[-1]], *batches)
    with jax.enable_x64(True):
        S = _scores(log_density, jax.tree.map(np.array, theta), joined)
    return np.split(np.asarray(S), ends)[:-1]


def damped(S, T, R, damping):
    return S @ np.linalg.solve(R.T @ R + damping * np.eye(R.shape[1]), T.T)


def assert_close(found, expected, tolerance=1e-10):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@on_plans
def stages(plan, X, Y):
    """The Gram, diagonal, features and squared distances, from one compilation."""
    A, B = plan.embed(X), plan.embed(Y)
    return plan.block(A, B), plan.diagonal(A), plan.features(A), plan.squared_distances(A, B)


def kept(k):
    """The shapes of what `k` keeps of the points X."""
    return jax.eval_shape(lambda: on_plans(lambda plan, X: plan.embed(X))(k, X))


def assert_stages(k, K, tolerance=1e-10):
    """`K` is the Gram matrix of X and Y together."""
    gram, diagonal, F, gaps = stages(k, X, Y)
    norms = np.diag(K)
    assert_close(gram, K[:12, 12:], tolerance)
    assert_close(diagonal, norms[:12], tolerance)
    assert_close(np.inner(F, F), K[:12, :12], tolerance)
    assert_close(gaps, (norms[:, None] + norms - 2 * K)[:12, 12:], tolerance)


@pytest.mark.slow
def test_factored_and_tiled_leaves_together_give_the_products_of_the_scores(monkeypatch):
    # The scores of Y are held, and those of X are made again in tiles.
    small = {"held_entries": 2000, "pass_entries": 3000}
    monkeypatch.setattr(policy, "CPU", policy.CPU._replace(**small))
    k, S = km.Fisher(classifier, MIXED, km.Identity(), damping=1.0), np.vstack(scores(MIXED, X, Y))
    assert kept(k).scores is None
    assert km.diagnose(k, X).factored == tuple(
        f"theta['{name}']" for name in ("W1", "W2", "scanned", "shared")
    )
    assert_close(km.gram(k, Y, X), (S @ S.T)[12:, :12] / 2)
    assert_stages(k, S @ S.T / 2)
    assert_close(km.gram(k, X), (S @ S.T)[:12, :12] / 2)


@pytest.mark.slow
def test_a_diagonal_information():
    *S, R = scores(MLP, X, Y, Z)
    F = np.vstack(S) / np.sqrt(np.mean(R**2, axis=0))
    assert_stages(km.Fisher(classifier, MLP, km.Empirical(Z), structure="diagonal"), F @ F.T)


@pytest.mark.slow
def test_a_diagonal_information_ignores_round_off_and_checks_its_points():
    def log_density(theta, point):
        shifted = logits(theta, point[0]) + theta["shift"]
        return shifted[point[1]] - jax.nn.logsumexp(shifted)

    S, R = scores(MLP, X, Z)
    kernel = lambda Z: km.Fisher(
        log_density, {**MLP, "shift": 0.3}, km.Empirical(Z), structure="diagonal"
    )
    assert_close(km.diag(kernel(Z), X), S**2 @ (1 / np.mean(R**2, axis=0)))
    with pytest.raises(ValueError, match="row 5"):
        km.diag(kernel((np.where(np.arange(40)[:, None] == 5, np.nan, Z[0]), Z[1])), X)


@pytest.mark.slow
def test_woodbury_is_the_dense_definition(precision):
    *S, R = scores(MLP, X, Y, Z)
    K = damped(np.vstack(S), np.vstack(S), R / 40**0.5, 0.01)
    k = km.Fisher(classifier, MLP, km.Empirical(Z), damping=0.01)
    assert_stages(k, K, precision(1e-4, 1e-10))
    for damping in (1e-15, jnp.zeros(())):
        with pytest.raises(ValueError, match="damping is too small"):
            stages(
                km.Fisher(classifier, MLP, km.Empirical(Z), damping=damping),
                jax.tree.map(lambda a: a[:12], Z),
                Y,
            )


@pytest.mark.slow
def test_woodbury_with_the_true_information_of_a_classifier_and_its_check():
    pairs = np.repeat(Z[0], 3, axis=0), np.tile(np.arange(3), 40)
    S, R = scores(MLP, X, pairs)
    R = R * np.sqrt(np.ravel(jax.nn.softmax(logits(MLP, Z[0]))) / 40)[:, None]
    source = km.Conditional(Z[0], km.Finite(range(3)))
    frozen = km.freeze(km.Fisher(classifier, MLP, source, damping=0.01))
    assert_close(km.gram(frozen, X), damped(S, S, R, 0.01))
    with pytest.raises(ValueError, match="row 2"):
        km.gram(frozen, (X[0], np.where(np.arange(12) == 2, 3, X[1])))
    unnormalised = lambda theta, point: logits(theta, point[0])[point[1]]
    with pytest.raises(ValueError, match="mean score"):
        km.freeze(km.Fisher(unnormalised, MLP, source, damping=0.01))


@pytest.mark.slow
def test_woodbury_accepts_a_confident_classifiers_draws_and_refuses_other_draws():
    def draw(bias, key, theta, x):
        return jax.random.categorical(key, logits(theta, x) + bias)

    def diagonal(bias):
        labels = km.Sampled(functools.partial(draw, np.array(bias)), jax.random.key(0), 25)
        return km.diag(km.Fisher(classifier, theta, km.Conditional(Z[0], labels), damping=1e-4), X)

    theta = {**MLP, "W2": 20 * MLP["W2"]}
    assert np.all(diagonal([0.0, 0, 0]) > 0)
    with pytest.raises(ValueError, match="mean score"):
        diagonal([100.0, 0, 0])


@pytest.mark.slow
def test_woodbury_centres_a_model_without_its_normaliser():
    energy = lambda theta, point: logits(theta, point[0])[point[1]]
    S, R = scores(MLP, X, Z, log_density=energy)
    p = np.asarray(jax.nn.softmax(logits(MLP, Z[0])[np.arange(40), Z[1]]))
    S, R = S - p @ R, (R - p @ R) * np.sqrt(p)[:, None]
    k = km.Fisher(energy, MLP, km.Finite(Z), damping=0.1, normalized=False)
    assert_close(km.gram(k, X), damped(S, S, R, 0.1))


@pytest.mark.slow
def test_the_gradient_in_theta_and_damping_matches_finite_differences():
    weights, step = RNG.normal(size=(12, 12)), jax.tree.map(lambda x: normal(*x.shape), MLP)

    def moved(t):
        return jax.tree.map(lambda x, dx: x + t * dx, MLP, step), 0.1 + t

    def loss(t):
        theta, damping = moved(t)
        k = km.Fisher(classifier, theta, km.Empirical(Z), damping=damping)
        return jnp.sum(weights * km.gram(k, X))

    def dense(t):
        S, R = scores(moved(t)[0], X, Z)
        return np.sum(weights * damped(S, S, R / 40**0.5, moved(t)[1]))

    assert_close(jax.jit(jax.grad(loss))(0.0), (dense(1e-5) - dense(-1e-5)) / 2e-5, 1e-6)


@pytest.mark.slow
def test_distances_between_near_duplicates_do_not_cancel(float32):
    near = (X[0] + np.arange(12)[:, None] * 1e-5).astype("float32"), X[1]
    exact = X[0].astype("float32"), X[1]
    S, T = scores(MLP, *((x.astype(float), y) for x, y in (exact, near)))
    found = np.diag(km.distance(km.Fisher(classifier, MLP, km.Identity()), exact, near))
    np.testing.assert_allclose(found, np.linalg.norm(S - T, axis=1), rtol=0, atol=3e-6)


def test_a_bad_point_spoils_only_its_own_row_and_column():
    k = km.Fisher(classifier, MLP, km.Identity()) + km.Constant(1.0)
    (S,), x = scores(MLP, X), X[0].copy()
    x[3], expected = np.nan, S @ S.T + 1
    expected[3] = expected[:, 3] = np.nan
    np.testing.assert_allclose(km.gram(k, (x, X[1])), expected, atol=1e-10)
    x[4, 0] = np.inf
    with pytest.raises(ValueError, match="row 4"):
        km.gram(k, (x, X[1]))


@pytest.mark.slow
def test_sequences_padded_to_other_lengths_may_differ_in_structure():
    def log_density(W, x):
        return jnp.sum(x.mask[:, None] * jnp.tanh(x.values @ W))

    W, items = normal(8, 200), list(X[0][:, None])
    k = km.Fisher(log_density, W, km.Identity())
    slopes = 1 - np.tanh(X[0] @ W) ** 2
    expected = np.inner(X[0], X[0]) * np.inner(slopes, slopes)
    assert_close(km.gram(k, km.pad(items), km.pad(items, 3)), expected)


def equinox_network():
    network = eqx.nn.MLP(8, 3, 96, 1, key=jax.random.key(0))
    theta, rest = eqx.partition(network, lambda x: eqx.is_array(x) and x.ndim == 2)
    return lambda theta, x: eqx.combine(theta, rest)(x), theta


def linen_network():
    nn = pytest.importorskip("flax.linen")
    network = nn.Sequential([nn.Dense(96), nn.tanh, nn.Dense(3)])
    layers = {"kernel": MLP["W1"], "bias": MLP["b"]}, {"kernel": MLP["W2"], "bias": np.zeros(3)}
    return network.apply, {"params": dict(zip(("layers_0", "layers_2"), layers, strict=True))}


def nnx_network():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    options = {"rngs": nnx.Rngs(0), "kernel_init": lambda _key, shape, _dtype: normal(*shape)}
    network = nnx.Sequential(nnx.Linear(8, 96, **options), nnx.tanh, nnx.Linear(96, 3, **options))
    graph, theta, rest = nnx.split(network, nnx.PathContains("kernel"), ...)
    return lambda theta, x: nnx.merge(graph, theta, rest)(x), theta


@pytest.mark.slow
@pytest.mark.parametrize("build", [equinox_network, linen_network, nnx_network])
def test_the_weights_of_each_library_are_factored(build):
    forward, theta = build()
    log_density = lambda theta, point: jax.nn.log_softmax(forward(theta, point[0]))[point[1]]
    k = km.Fisher(log_density, theta, km.Identity())
    assert len(km.diagnose(k, X).factored) == 2
    (S,) = scores(jax.tree.map(lambda x: np.asarray(x, float), theta), X, log_density=log_density)
    assert_close(km.gram(k, X), S @ S.T)


def test_the_scores_are_never_held_and_a_huge_information_is_refused():
    theta = {"W1": np.zeros((8, 2**17)), "b": np.zeros(2**17), "W2": np.zeros((2**17, 3))}
    with pytest.raises(ValueError, match=r'damping.*structure="diagonal".*project'):
        km.gram(km.Fisher(classifier, theta, km.Conditional(Z[0], km.Finite(range(3)))), X)
    k = km.Fisher(lambda W, x: jnp.tanh(x @ W).sum(), np.zeros((1000, 1000)), km.Identity())
    memory = jax.jit(km.gram).lower(k, np.zeros((500, 1000))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 500 * 10**6 * 8 / 50


@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_few_long_scores_are_summed_accurately(float32, n):
    x = np.exp(2 * RNG.normal(size=(n, 2_000_000))).astype("float32")
    k = km.Fisher(jnp.vdot, np.zeros(2_000_000, "float32"), km.Identity())
    for kernel in k, km.Linear():
        assert_close(km.gram(kernel, x), np.inner(x.astype(float), x.astype(float)), 1e-5)
