"""`structure="kronecker"`, against its dense definition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kmjax as km
from tests.fisher import sequence_model as model
from tests.fisher.sequence_model import THETA, assert_close, log_density

X, Y, Z = model.points(12), model.points(3), model.points(60)
build = lambda source, theta=THETA, damping=0.1: km.Fisher(
    log_density, theta, source, structure="kronecker", damping=km.Relative(damping)
)


@pytest.mark.slow
def test_a_few_queries_meet_the_data(float32):
    expected = model.kernel(model.kronecker(Z), 0.1, X, Y)
    assert_close(km.gram(build(km.Empirical(Z)), X, Y), expected, 1e-3)


@pytest.mark.slow
def test_every_operation():
    k, information = km.freeze(build(km.Empirical(Z))), model.kronecker(Z)
    K, F = model.kernel(information, 0.1, X, X), km.features(k, X)
    damped = information + 0.1 * np.trace(information) / model.SIZE * np.eye(model.SIZE)
    for found in km.gram(k, X), F @ F.T, jax.jit(km.gram)(k, X, jax.tree.map(np.copy, X)):
        assert_close(found, K, 1e-9)
    assert_close(km.diag(k, X), np.diag(K), 1e-9)
    assert_close(km.distance(k, X) ** 2, np.diag(K) + np.diag(K)[:, None] - 2 * K, 1e-9)
    assert_close(km.information(k), damped, 1e-9)
    pulls = np.hstack([x.reshape(12, -1) for x in jax.tree.leaves(km.influence(k, X))])
    assert_close(pulls, np.linalg.solve(damped, model.scores(X).T).T / 12, 1e-9)
    assert km.diagnose(k).factored == tuple(f"theta['{name}']" for name in list(THETA)[1:])


@pytest.mark.slow
def test_the_models_own_information_exact_and_sampled(float32):
    expected = model.kernel(model.kronecker(*model.with_all_labels(Z[0])), 0.1, X, Y)
    assert_close(km.gram(build(km.Conditional(Z[0], km.Finite(range(3)))), X, Y), expected, 1e-3)
    labels = km.Sampled(model.draw_label, jax.random.key(0), 300)
    assert_close(km.gram(build(km.Conditional(Z[0], labels)), X, Y), expected, 0.1)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences():
    step = jax.tree.map(lambda x: model.normal(*x.shape), THETA)
    moved = lambda t: jax.tree.map(lambda x, dx: x + t * dx, THETA, step)
    found = jax.grad(lambda t: km.gram(build(km.Empirical(Z), moved(t), 0.1 + t), X, Y).sum())(0.0)
    dense = lambda t: model.kernel(
        model.kronecker(Z, None, moved(t)), 0.1 + t, X, Y, moved(t)
    ).sum()
    assert_close(found, (dense(1e-6) - dense(-1e-6)) / 2e-6, 1e-5)


def softmax_regression(W, point):
    return jax.nn.log_softmax(point[0] @ W)[point[1]]


@pytest.mark.slow
def test_without_damping_only_redundant_directions_are_dropped(precision):
    # At W = 0 the information is a Kronecker product, so the structure is exact.
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(40, 2)) * [1, 100], rng.integers(3, size=40)
    leverages = np.sum(np.linalg.qr(x)[0] ** 2, axis=1)
    kernel = lambda x: km.Fisher(
        softmax_regression,
        np.zeros((4, 3)),
        km.Conditional(x, km.Finite(range(3))),
        structure="kronecker",
    )
    redundant = np.c_[x, x @ [1, 0.01], np.zeros(40)]
    assert_close(km.diag(kernel(redundant), (redundant, labels)), 2 * 40 * leverages, 1e-5)
    assert km.diagnose(kernel(redundant)).rank == 4
    times = np.c_[x, np.ones(40), 1.7e9 + 3600 * np.arange(40)]
    with pytest.raises(ValueError, match="cannot be resolved"):
        km.diag(kernel(times), (times, labels))


@pytest.mark.slow
def test_padding_changes_nothing():
    rng = np.random.default_rng(0)
    sequences, W = [rng.normal(size=(n, 4)) for n in (2, 3, 4, 3, 2)], rng.normal(size=(4, 3))
    padded = lambda W, x: jnp.sum(x.mask[:, None] * jnp.tanh((x.values + 1) @ W))
    short, long = (
        km.gram(km.Fisher(padded, W, km.Empirical(S), structure="kronecker", damping=0.1), S)
        for S in (km.pad(sequences), km.pad(sequences, 7))
    )
    assert_close(short, np.asarray(long), 1e-10)


def test_a_known_matrix_has_no_factors():
    k = km.Fisher(
        lambda t, x: -((x - t[0]) ** 2), [0.0], km.Known(np.eye(1)), structure="kronecker"
    )
    with pytest.raises(ValueError, match="Known matrix lacks"):
        km.gram(k, [1.0])
