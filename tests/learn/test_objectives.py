import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import kmjax as km

rng = np.random.default_rng(0)
N = 24
X = rng.normal(size=(N, 2))
y = np.sin(X[:, 0]) + 0.2 * rng.normal(size=N)
Y = np.c_[y, X[:, 1] ** 2]
NOISES = rng.uniform(0.05, 0.3, N)

# Each route: a kernel of one number, and its Gram matrix in NumPy.
ROUTES = {
    "dense": (km.RBF, lambda a, X: np.exp(-cdist(X, X, "sqeuclidean") / (2 * a**2))),
    "features": (lambda a: a * km.Linear() + 1.0, lambda a, X: a * X @ X.T + 1),
}


def true_likelihood(K, Y, noise):
    return np.sum(multivariate_normal(cov=K + np.eye(len(K)) * noise).logpdf(Y.T))


def true_leave_one_out(K, Y, noise):
    C = K + np.eye(len(K)) * noise
    held = lambda i, rest: Y[i] - K[i, rest] @ np.linalg.solve(C[np.ix_(rest, rest)], Y[rest])
    return np.mean([held(i, np.arange(len(K)) != i) ** 2 for i in range(len(K))])


def true_alignment(K, Y, _):
    H = np.eye(len(K)) - 1 / len(K)
    K, T = H @ K @ H, H @ Y @ Y.T @ H
    return np.sum(K * T) / np.linalg.norm(K) / np.linalg.norm(T)


OBJECTIVES = {
    "likelihood": (km.log_marginal_likelihood, true_likelihood),
    "leave_one_out": (km.leave_one_out, true_leave_one_out),
    "alignment": (lambda k, X, y, noise: km.alignment(k, X, y), true_alignment),
}
each_route = pytest.mark.parametrize("route", ROUTES)
each_objective = pytest.mark.parametrize("name", OBJECTIVES)


@each_route
@each_objective
def test_value(route, name, precision):
    (build, gram), (objective, truth) = ROUTES[route], OBJECTIVES[name]
    expected = truth(gram(1.3, X), Y, NOISES)
    assert objective(build(1.3), X, Y, NOISES) == pytest.approx(expected, precision(2e-5, 1e-11))


@pytest.mark.slow
@each_route
@each_objective
def test_derivatives_in_kernel_noise_points_and_targets(route, name):
    (build, gram), (objective, truth) = ROUTES[route], OBJECTIVES[name]
    bend = np.cos(np.arange(2 * N)).reshape(N, 2)
    f = lambda p: objective(build(p[0]), X + p[2] * bend, Y + p[3] * bend, p[1] * NOISES)
    g = lambda p: truth(gram(p[0], X + p[2] * bend), Y + p[3] * bend, p[1] * NOISES)
    p, steps = np.array([1.3, 1.0, 0.0, 0.0]), 1e-4 * np.eye(4)
    slope = lambda p: np.array([g(p + h) - g(p - h) for h in steps]) / 2e-4
    curvature = np.array([slope(p + h) - slope(p - h) for h in steps]) / 2e-4
    hessian, gradient = jax.jit(jax.jacfwd(lambda p: (jax.grad(f)(p),) * 2, has_aux=True))(p)
    np.testing.assert_allclose(gradient, slope(p), rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(hessian, curvature, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@each_route
def test_vmap_composes_with_both_modes(route):
    build, gram = ROUTES[route]
    values = np.array([0.7, 1.3])
    kernels = jax.vmap(build)(values)
    mapped = jax.vmap(lambda k: km.log_marginal_likelihood(k, X, Y, NOISES))
    truth = lambda shift: np.array([true_likelihood(gram(a + shift, X), Y, NOISES) for a in values])
    slopes = (truth(1e-5) - truth(-1e-5)) / 2e-5
    gradient = jax.jit(jax.grad(lambda ks: mapped(ks).sum()))(kernels)
    np.testing.assert_allclose(jax.tree.leaves(gradient)[0], slopes, rtol=1e-6)
    forward = jax.jit(lambda a: jax.jvp(lambda a: mapped(jax.vmap(build)(a)), [a], [a * 0 + 1]))
    np.testing.assert_allclose(forward(values), [truth(0), slopes], rtol=1e-6)


@pytest.mark.slow
def test_gradient_across_tiles_and_blocks_equals_scikit_learn():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    X = rng.normal(size=(801, 2))
    y = np.sin(X[:, 0]) + 0.2 * rng.normal(size=801)
    theirs = 2.0 * kernels.RBF([0.7, 1.5]) + kernels.WhiteKernel(0.1)
    model = GaussianProcessRegressor(theirs, alpha=0, optimizer=None).fit(X, y)
    value, gradient = model.log_marginal_likelihood(theirs.theta, eval_gradient=True)

    def f(logs):
        p = jnp.exp(logs)
        return km.log_marginal_likelihood(p[0] * km.RBF(p[1:3]), X, y, p[3])

    ours = jax.jit(jax.value_and_grad(f))(theirs.theta)
    np.testing.assert_allclose(np.hstack(ours), np.r_[value, gradient], rtol=1e-9)


@pytest.mark.slow
def test_a_million_points_in_float32_with_little_noise(float32):
    n, noise = 1_000_000, 1e-4
    X = (rng.normal(size=(n, 3)) + np.array([30, 0, 0])).astype(np.float32)
    y = (X @ [1, -2, 3] + 0.01 * rng.normal(size=n)).astype(np.float32)
    F = np.c_[X, np.ones(n)]
    precision = np.eye(4) + F.T @ F / noise
    w = np.linalg.solve(precision, F.T @ y / noise)
    misfit = np.sum((y - F @ w) ** 2) / noise
    spread = n * np.log(2 * np.pi * noise) + np.linalg.slogdet(precision)[1]
    f = lambda noise, X, y: km.log_marginal_likelihood(km.Linear() + 1.0, X, y, noise)
    compiled = jax.jit(jax.value_and_grad(f)).lower(noise, X, y).compile()
    value, slope = compiled(noise, X, y)
    assert value == pytest.approx(-0.5 * (misfit + w @ w + spread), 1e-5)
    assert slope * noise == pytest.approx(0.5 * (misfit - n + 4), abs=1e-4 * n)
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * X.nbytes


def test_a_huge_feature_count_is_not_built():
    X = rng.normal(size=(N, 100)) / 10
    value = km.log_marginal_likelihood(km.Linear() * km.Linear() ** 5, X, y, 0.1)
    assert value == pytest.approx(true_likelihood((X @ X.T) ** 6, y, 0.1))


@pytest.mark.slow
def test_targets_in_every_form():
    labels = y > 0
    expected = true_likelihood(ROUTES["dense"][1](1.0, X), labels * 1.0, 0.1)
    series = pd.Series(labels)
    for form in (labels, labels.tolist(), series, series.astype("Int64"), series.to_frame()):
        value = km.log_marginal_likelihood(km.RBF(), X, form, noise=km.Positive(0.1))
        assert value == pytest.approx(expected)


@each_route
def test_points_without_noise(route):
    build, gram = ROUTES[route]
    noise = np.where(np.arange(N) < 2, 0, NOISES)
    expected = true_likelihood(gram(1.3, X), Y, noise)
    assert km.log_marginal_likelihood(build(1.3), X, Y, noise) == pytest.approx(expected)


def replaced(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@each_route
@pytest.mark.parametrize(
    ("X", "Y", "noise", "message"),
    [
        (X, Y[1:], NOISES, "one row per point"),
        (X, Y.T, NOISES, "one row per point"),
        (X, replaced(Y, 3, np.nan), NOISES, "y is NaN or infinite in row 3"),
        (replaced(X, 5, np.nan), Y, NOISES, "row 5 of X"),
        (X, Y, replaced(NOISES, 2, -0.5), "non-negative, got -0.5"),
        (X, Y, NOISES[1:], "one per point"),
        (replaced(X, 1, X[0]), Y, 0 * NOISES, "cannot be factored"),
    ],
)
def test_bad_input(route, X, Y, noise, message):
    with pytest.raises(ValueError, match=message):
        km.log_marginal_likelihood(ROUTES[route][0](1.3), X, Y, noise)


def test_text_targets_are_refused():
    with pytest.raises(TypeError, match="one-hot"):
        km.alignment(km.RBF(), X, ["a", "b"] * (N // 2))


def test_a_bad_value_is_nan_under_jit():
    f = jax.jit(lambda noise: km.log_marginal_likelihood(km.RBF(), X, Y, noise))
    assert np.isnan(f(replaced(NOISES, 0, -1e-9)))


def test_alignment_with_a_constant_is_refused():
    with pytest.raises(ValueError, match="y is constant"):
        km.alignment(km.RBF(), X, 0 * Y + 0.1)
    with pytest.raises(ValueError, match="kernel is constant"):
        km.alignment(km.RBF(1e9), X, Y)


def test_little_noise_is_right_in_either_precision(precision):
    gram = ROUTES["dense"][1](8.0, X)
    value = km.log_marginal_likelihood(km.RBF(8.0), X, Y, 2e-5 * NOISES)
    assert value == pytest.approx(true_likelihood(gram, Y, 2e-5 * NOISES), 1e-6)


def test_a_kernel_built_in_a_numpyro_model():
    import numpyro
    from numpyro.infer.util import potential_energy

    def model():
        lengthscale = numpyro.sample("l", numpyro.distributions.LogNormal())
        numpyro.factor("y", km.log_marginal_likelihood(km.RBF(lengthscale), X, Y, NOISES))

    truth = lambda u: u**2 / 2 - true_likelihood(ROUTES["dense"][1](np.exp(u), X), Y, NOISES)
    slope = jax.jit(jax.grad(lambda u: potential_energy(model, (), {}, {"l": u})))(0.2)
    assert slope == pytest.approx((truth(0.2 + 1e-5) - truth(0.2 - 1e-5)) / 2e-5, 1e-6)


@pytest.mark.slow
def test_alignment_of_many_points(precision):
    points = np.random.default_rng(0).normal(size=(1700, 2)) + 100
    labels = np.eye(3)[np.digitize(points[:, 0], [99.5, 100.5])]
    squares = ((points[:, None] - points) ** 2).sum(axis=2)
    for k, K in (km.RBF(3.0), np.exp(-squares / 18)), (km.Linear(), points @ points.T):
        truth = true_alignment(K, labels, None)
        assert km.alignment(k, points, labels) == pytest.approx(truth, precision(2e-5, 1e-10))
