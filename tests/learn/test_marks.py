"""`Simplex` and `PositiveDefinite`, against the closed forms of the multinomial and the Normal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import multivariate_normal, norm
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import kmjax as km
from kmjax.params.domains import parameters
from kmjax.params.tangents import free_directions, freedoms


def categorical(weights, x):
    return jnp.log(weights[x])


def normal(theta, x):
    return multivariate_normal.logpdf(x, *theta)


@pytest.mark.parametrize(
    ("mark", "value", "message"),
    [
        (km.Simplex, [0.5, 0.6], "with a sum of 1"),
        (km.Simplex, [-0.5, 1.5], "non-negative"),
        (km.Simplex, 1.0, "vector of weights"),
        (km.PositiveDefinite, [[1, 1], [1, 1]], "positive definite"),
        (km.PositiveDefinite, [[1, 0.5], [0, 1]], "symmetric"),
        (km.PositiveDefinite, [1, 2], "square matrix"),
    ],
)
def test_a_value_outside_its_constraint_is_refused(mark, value, message, precision):
    with pytest.raises(ValueError, match=message):
        mark(value)


def test_the_weights_of_a_multinomial_are_its_shares(precision):
    x = np.repeat([0, 1, 3], [10, 30, 60])
    result = km.mle(categorical, km.Simplex([0.5, 0, 0.25, 0.25]), x)
    assert result.converged, result.reason
    np.testing.assert_allclose(result.params.value, [0.1, 0.3, 0, 0.6], atol=1e-7)


@pytest.mark.slow
def test_the_covariance_of_a_normal_in_any_units(precision):
    X = load_iris().data * [1e3, 1, 1e-2, 10]
    result = km.mle(normal, (np.zeros(4), km.PositiveDefinite(np.eye(4))), X)
    assert result.converged, result.reason
    covariance = np.asarray(result.params[1].value)
    np.testing.assert_array_equal(covariance, covariance.T)
    np.testing.assert_allclose(covariance, np.cov(X.T, bias=True), rtol=1e-5)


@pytest.mark.slow
def test_a_mixture_with_a_stack_of_covariances(float32):
    X = load_iris().data[:, 2:]
    truth = GaussianMixture(2, tol=1e-12, reg_covar=0, random_state=0).fit(X)

    def mixture(theta, x):
        each = jax.vmap(normal, (0, None))(theta[1:], x)
        return jax.nn.logsumexp(jnp.log(theta[0]) + each)

    start = km.Simplex([0.5, 0.5]), X[[0, -1]], km.PositiveDefinite(np.stack([np.eye(2)] * 2))
    result = km.mle(mixture, start, X)
    assert result.converged, result.reason
    assert result.loss == pytest.approx(-truth.score(X) * len(X), rel=1e-8)


@pytest.mark.slow
def test_any_step_keeps_the_constraints(precision):
    rng = np.random.default_rng(0)
    params = km.Simplex(rng.dirichlet(np.ones(4), 2)), km.PositiveDefinite([[2, 1], [1, 3e4]])
    check = lambda p: (km.Simplex(p[0].value), km.PositiveDefinite(p[1].value))
    vector, constrain = km.unconstrain(params)
    assert vector.shape == (2 * 3 + 3,)
    for new, old in zip(constrain(vector), params, strict=True):
        np.testing.assert_allclose(new.value, old.value, precision(1e-5, 1e-12))
    for scale in (1, 30, 1e3):
        check(constrain(scale * rng.normal(size=vector.shape)))

    for rate in (0.1, 30):
        optimizer, moved = km.constrained(optax.adam(rate)), params
        state, update = optimizer.init(moved), jax.jit(optimizer.update)
        for _ in range(25):
            grads = jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape)), moved)
            updates, state = update(grads, state, moved)
            check(moved := optax.apply_updates(moved, updates))


def test_the_free_directions_span_the_constraints():
    weights, matrix = km.Simplex(np.full((2, 3), 1 / 3)), km.PositiveDefinite(np.eye(2))
    theta = parameters((weights, km.Fixed(1.0), matrix, km.Positive(2.0)))
    T = free_directions(freedoms(theta), km.unwrap(theta))
    np.testing.assert_allclose(T.T @ T, np.eye(4 + 3 + 1), atol=1e-15)
    np.testing.assert_allclose([T[:3].sum(0), T[3:6].sum(0), T[6], T[8] - T[9]], 0, atol=1e-15)


def test_the_fisher_kernel_of_a_multinomial(precision, tmp_path):
    w, x = np.array([0.001, 0.299, 0.7]), np.arange(3)
    k = km.Fisher(categorical, km.Simplex(w), km.Finite(x))
    np.testing.assert_allclose(km.gram(k, x), np.diag(1 / w) - 1, precision(1e-5, 1e-10))
    np.testing.assert_allclose(km.score(categorical, k.theta, x).sum(axis=1), 0, atol=1e-4)
    km.save(tmp_path / "k", km.freeze(k))
    like = km.Fisher(categorical, km.Simplex(np.ones(3) / 3), km.Finite(x))
    np.testing.assert_allclose(km.gram(km.load(tmp_path / "k", like), x), km.gram(k, x), 1e-6)


@pytest.mark.slow
def test_the_fisher_kernel_of_a_mixture_is_that_of_its_logit(precision):
    mixture = lambda w, x: jax.nn.logsumexp(jnp.log(w) + norm.logpdf(x, jnp.array([-1.0, 2.0])))
    by_logit = lambda u, x: mixture(jax.nn.sigmoid(jnp.stack([u, -u])), x)
    x = np.linspace(-2, 3, 4)
    found = km.gram(km.Fisher(mixture, km.Simplex([0.2, 0.8]), km.Continuous()), x)
    expected = km.gram(km.Fisher(by_logit, np.log(0.25), km.Continuous()), x)
    np.testing.assert_allclose(found, expected, precision(1e-4, 1e-7))


@pytest.mark.slow
def test_the_fisher_kernel_of_a_covariance(precision):
    C, X = np.array([[2.0, 0.6], [0.6, 1.0]]), np.random.default_rng(0).normal(size=(5, 2))
    # This density reads both triangles, and treats them differently.
    density = lambda C, x: -(x @ jnp.linalg.solve(C, x) + jnp.log(C[0, 0] * C[1, 1] - C[0, 1] ** 2))
    support = km.Continuous(np.full(2, -np.inf))
    k = km.Fisher(lambda C, x: density(C, x) / 2, km.PositiveDefinite(C), support)
    G = X @ np.linalg.solve(C, X.T)
    expected = (G**2 - np.diag(G) - np.diag(G)[:, None] + 2) / 2
    np.testing.assert_allclose(km.gram(k, X), expected, atol=1e-4)
