"""Matrix-free products and solves, against the dense matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import kmjax as km

RNG = np.random.default_rng(0)
X, Y, V = RNG.normal(size=(801, 10)), RNG.normal(size=(1027, 10)), RNG.normal(size=(1027, 2))
SMALL, B = X[:150, :2], V[:150]


class Cauchy(km.Kernel):
    def evaluate(self, s, t):
        return 1 / (1 + jnp.square(s - t).sum())


def rbf(X, Y, lengthscale):
    return np.exp(-cdist(X, Y, "sqeuclidean") / (2 * lengthscale**2))


@pytest.mark.slow
def test_matvec_over_ragged_tiles(precision):
    k = 2 * (km.RBF(2.0) + km.Linear()) + Cauchy() + 0.5
    K = 2 * (rbf(X, Y, 2) + X @ Y.T) + 1 / (1 + cdist(X, Y, "sqeuclidean")) + 0.5
    assert_allclose(km.matvec(k, X, V, Y), K @ V, atol=precision(1e-3, 1e-11))
    column = km.matvec(km.RBF(2.0), X, pd.Series(V[:, 0]), Y)
    assert_allclose(column, rbf(X, Y, 2) @ V[:, 0], atol=precision(1e-4, 1e-11))


@pytest.mark.parametrize(("n", "columns"), [(3100, 1), (3900, 2)])
def test_symmetric_matvec_over_odd_and_even_numbers_of_tiles(n, columns):
    x, V = np.linspace(0, 5, n)[:, None], RNG.normal(size=(n, columns))
    product = lambda lengthscale: km.matvec(km.RBF(lengthscale), x, V)
    value, pull_back = jax.vjp(product, 1.0)
    K = rbf(x, x, 1)
    assert_allclose(value, K @ V, atol=1e-10)
    assert_allclose(*pull_back(V), np.sum(V * (K * (x - x.T) ** 2 @ V)))


@pytest.mark.slow
def test_matvec_gradients_equal_the_dense_ones():
    k = 0.0 * km.Linear() + 2 * km.RBF(np.linspace(1, 3, 10))
    free = lambda k, X, V: jnp.sin(km.matvec(k, X, V, Y)).sum()
    dense = lambda k, X, V: jnp.sin(km.gram(k, X, Y) @ V).sum()
    gradients = (jax.tree.leaves(jax.grad(f, (0, 1, 2))(k, X, V)) for f in (free, dense))
    for ours, expected in zip(*gradients, strict=True):
        assert_allclose(ours, expected, atol=1e-9)


@pytest.mark.slow
def test_memory_is_linear_and_few_features_are_cheap(float32):
    n = 100_000
    arguments = jnp.ones((n, 3)), jnp.ones(n)
    loss = lambda k, X, v: v @ km.matvec(k, X, v)
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(km.RBF(), *arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100e6
    million = np.ones(10**6, "f4")
    assert_allclose(km.matvec(km.Linear() + 1, million, million), 2e6)


def test_a_gram_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match=r"3000000 x 3000000 and needs 72,000.0 GB.*matvec"):
        km.gram(km.RBF(), np.zeros(3_000_000))


@pytest.mark.slow
def test_solve(precision):
    noise = np.linspace(0.05, 0.2, 150)
    expected = np.linalg.solve(rbf(SMALL, SMALL, 0.5) + np.diag(noise), B) * [1e-6, 1e6]
    found = km.solve(km.RBF(0.5), SMALL, B * [1e-6, 1e6], noise, method=km.Iterative(rank=20))
    assert_allclose((found - expected) / np.abs(expected).max(0), 0, atol=precision(1e-4, 1e-9))


@pytest.mark.slow
def test_solve_without_noise_and_at_low_rank():
    grid, b = np.arange(30.0)[:, None], B[:30, 0]
    assert_allclose(km.solve(km.RBF(), grid, b, noise=0), np.linalg.solve(rbf(grid, grid, 1), b))
    expected = np.linalg.solve(grid @ grid.T + np.eye(30), b)
    assert_allclose(km.solve(km.Linear(), grid, b, noise=km.Positive(1.0)), expected)


@pytest.mark.slow
def test_solve_has_implicit_gradients():
    method = km.Iterative(rank=10)
    free = lambda k, b, noise: km.solve(k, SMALL, b, noise, method=method) @ B[:, 1]
    dense = lambda k, b, s: jnp.linalg.solve(km.gram(k, SMALL) + s * jnp.eye(150), b) @ B[:, 1]
    arguments = km.RBF([0.5, 1.0]), B[:, 0], 0.1
    gradients = (jax.tree.leaves(jax.grad(f, (0, 1, 2))(*arguments)) for f in (free, dense))
    for ours, expected in zip(*gradients, strict=True):
        assert_allclose(ours, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.slow
def test_a_solve_that_does_not_converge():
    solve = lambda: km.solve(km.RBF(0.3), SMALL, B, 1e-6, method=km.Iterative(max_steps=3, rank=2))
    with pytest.raises(ValueError, match=r"residual of.*did not converge"):
        solve()
    assert np.isnan(jax.jit(solve)()).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: km.matvec(km.RBF(), X, V), r"V must have shape \(801,\)"),
        (lambda: km.solve(km.RBF(), [1, 2], [1, np.nan], 0.1), "b is not finite at row 1"),
        (lambda: km.solve(km.RBF(), [1, 2], [1.0, 2.0], -0.1), "non-negative"),
        (lambda: km.Iterative(rank=0), "rank"),
        (lambda: km.gram(km.RBF(), X, mesh=2), "Mesh"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
