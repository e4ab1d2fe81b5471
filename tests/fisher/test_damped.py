"""The exact damped kernel of a large model, by each of its routes, and `Relative` damping."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kmjax as km
from kmjax.fisher import conjugate_gradients
from kmjax.fisher.routes import choice
from tests.fisher import sequence_model as model
from tests.fisher.sequence_model import THETA, assert_close, log_density

X, Y, Z = model.points(12), model.points(3), model.points(60)
build = lambda source, share=0.1, theta=THETA: km.Fisher(
    log_density, theta, source, damping=km.Relative(share)
)


@pytest.fixture
def no_room(monkeypatch):
    """Neither the P x P matrix nor the reference scores fit, which leaves conjugate gradients."""
    monkeypatch.setattr(choice, "fits_in_memory", lambda *_: False)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.1, 1e-4])
def test_woodbury_in_float32_does_not_cancel(float32, share):
    k, many = km.freeze(build(km.Empirical(Z), share)), model.points(130)
    exact = lambda X, Y: model.kernel(model.full(Z), share, X, Y)
    assert_close(km.gram(k, Z), exact(Z, Z), 1e-4)
    assert_close(km.diag(k, Z), np.diag(exact(Z, Z)), 1e-4)
    F = np.asarray(km.features(k, Z), float)
    assert_close(F @ F.T, exact(Z, Z), 1e-4)
    for data in X, Z, many:
        assert_close(km.gram(k, data, Y), exact(data, Y), 1e-4)
    assert_close(jax.jit(km.gram)(build(km.Empirical(Z), share), Z, Y), exact(Z, Y), 1e-4)


@pytest.mark.slow
def test_a_reference_point_is_still_differentiated():
    W, x = model.normal(8, 200), model.normal(6, 8)
    value = lambda W, x: jnp.tanh(x @ W).sum()
    k = km.Fisher(value, W, km.Empirical(x), damping=0.01)
    S = lambda x: jax.vmap(jax.grad(value), (None, 0))(W, x).reshape(len(x), -1)
    solved = np.linalg.solve(S(x).T @ S(x) / 6 + 0.01 * np.eye(1600), S(x[:2] + 1).T)
    found = jax.grad(lambda own: km.gram(k, own, x[:2] + 1).sum())(x)
    assert_close(found, jax.grad(lambda x: (S(x) @ solved).sum())(x), 1e-8)


@pytest.mark.slow
def test_conjugate_gradients(no_room, float32):
    expected = model.kernel(model.full(Z), 0.1, X, Y)
    assert_close(km.gram(build(km.Empirical(Z)), X, Y), expected, 1e-4)


@pytest.mark.slow
def test_conjugate_gradients_in_every_operation(no_room):
    k = km.freeze(build(km.Conditional(Z[0], km.Finite(range(3)))))
    K = model.kernel(model.full(*model.with_all_labels(Z[0])), 0.1, X, X)
    assert_close(km.gram(k, X), K, 1e-6)
    assert_close(km.diag(k, X), np.diag(K), 1e-6)
    assert_close(jax.jit(km.gram)(k + 1.0, X), K + 1, 1e-6)
    with pytest.raises(TypeError, match="no finite list"):
        km.features(k, X)


@pytest.mark.slow
def test_a_solve_that_does_not_converge_is_an_error(no_room, monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "MOST_STEPS", 2)
    one = jax.tree.map(lambda x: x[:1], Y)
    with pytest.raises(ValueError, match="Conjugate gradients left a relative error"):
        km.gram(build(km.Empirical(Z)), X, one)


@pytest.mark.slow
@pytest.mark.parametrize("iterates", [False, True])
def test_the_gradient_matches_finite_differences(iterates, request):
    if iterates:
        request.getfixturevalue("no_room")
    step = jax.tree.map(lambda x: model.normal(*x.shape), THETA)
    moved = lambda t: jax.tree.map(lambda x, dx: x + t * dx, THETA, step)
    found = jax.grad(lambda t: km.gram(build(km.Empirical(Z), 0.1 + t, moved(t)), Z, Y).sum())(0.0)
    dense = lambda t: model.kernel(model.full(Z, None, moved(t)), 0.1 + t, Z, Y, moved(t)).sum()
    assert_close(found, (dense(1e-5) - dense(-1e-5)) / 2e-5, 1e-4)


@pytest.mark.parametrize(
    ("source", "structure"),
    [
        (km.Known(np.diag([1.0, 3.0])), "full"),
        pytest.param(km.Known([1.0, 3.0]), "full", marks=pytest.mark.slow),
        pytest.param(km.Empirical([[1, 3**0.5], [1, -(3**0.5)]]), "full", marks=pytest.mark.slow),
        pytest.param(km.Empirical([[1, 3**0.5], [-1, 3**0.5]]), "diagonal", marks=pytest.mark.slow),
    ],
)
def test_relative_damping_is_a_share_of_the_mean_diagonal_entry(source, structure):
    options = {"structure": structure, "damping": km.Relative(0.25)}
    k = km.Fisher(lambda theta, x: theta @ x, np.zeros(2), source, **options)
    assert_close(km.information(k), np.diag([1.5, 3.5]), 1e-12)
    assert "damping=Relative(0.25)" in repr(k)


def test_a_bad_share_is_refused():
    with pytest.raises(ValueError, match=r"Relative\.share must be positive"):
        km.Relative(-0.1)
    with pytest.raises(ValueError, match="one number"):
        build(km.Identity(), [0.1, 0.2])
