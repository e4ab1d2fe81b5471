import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import kmjax as km

rng = np.random.default_rng(1)
X, NEW = rng.normal(size=(30, 2)), rng.normal(size=(2100, 2))
y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=30)
NOISES = rng.uniform(0.05, 0.2, 30)
ROUTES = {
    "dense": (lambda a: km.RBF(jnp.array([1, 2]) * a), lambda a: kernels.RBF([a, 2 * a])),
    "features": (lambda a: km.Linear() + a**2, kernels.DotProduct),
}


def reference(route, a, y=y):
    return GaussianProcessRegressor(ROUTES[route][1](a), alpha=NOISES, optimizer=None).fit(X, y)


@pytest.mark.parametrize("route", ROUTES)
def test_equals_scikit_learn(route, precision):
    Y = np.c_[y, X[:, 1]]
    posterior = pickle.loads(pickle.dumps(km.regress(ROUTES[route][0](0.8), X, Y, NOISES)))
    mean, deviation = reference(route, 0.8, Y).predict(NEW, return_std=True)
    tolerance = precision(1e-5, 1e-11)
    np.testing.assert_allclose(posterior.mean(NEW), mean, atol=tolerance)
    np.testing.assert_allclose(posterior.variance(NEW), deviation[:, 0] ** 2, atol=tolerance)


@pytest.mark.parametrize(
    ("route", "method"),
    [
        ("dense", "direct"),
        pytest.param("features", "direct", marks=pytest.mark.slow),
        pytest.param("dense", "iterative", marks=pytest.mark.slow),
    ],
)
def test_the_joint_posterior_equals_scikit_learn_where_it_is_singular(route, method, float32):
    new, Y = NEW[np.r_[:70, 0]], np.c_[y, X[:, 1]]
    posterior = km.regress(ROUTES[route][0](0.8), X, Y, NOISES, method=method)
    mean, covariance = reference(route, 0.8, Y).predict(new, return_cov=True)
    found = posterior.covariance(new)
    np.testing.assert_allclose(found, covariance[..., 0], atol=2e-5)
    np.testing.assert_array_equal(found, found.T)
    draws = posterior.sample(jax.random.key(0), new, 4000)
    assert (draws.shape, draws.dtype) == ((4000, 71, 2), np.float32)
    np.testing.assert_allclose(draws[:, 0], draws[:, -1], atol=1e-6 if method == "direct" else 4e-3)
    size = covariance.max()
    np.testing.assert_allclose(draws.mean(axis=0), mean, atol=0.07 * size**0.5)
    both = np.cov(np.concatenate([draws[..., 0].T, draws[..., 1].T]))
    np.testing.assert_allclose(both, np.kron(np.eye(2), covariance[..., 0]), atol=0.08 * size)


@pytest.mark.slow
def test_draws_have_derivatives_at_repeated_eigenvalues_and_pass_through_the_data():
    key, far = jax.random.key(0), np.array([[50.0, 0], [0, 50], [0, 50]])
    draw = lambda scale: km.regress(scale * km.RBF(), X, y, NOISES).sample(key, far, 2)
    np.testing.assert_allclose(jax.jit(jax.jacrev(draw))(2.0), draw(2.0) / 4, atol=1e-7)
    exact = km.regress(km.RBF(0.3), X, y, noise=0)
    np.testing.assert_allclose(exact.sample(key, X, 2), [y, y], atol=1e-6)
    with pytest.raises(ValueError, match="not finite at row 1"):
        exact.sample(key, [[0, 0], [0, np.nan]], 2)
    with pytest.raises(ValueError, match="The covariance is 2000000 x 2000000"):
        exact.covariance(np.zeros((2_000_000, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_passes_through_jit_vmap_and_grad(route):
    build = jax.jit(jax.vmap(lambda a: km.regress(ROUTES[route][0](a), X, y, NOISES)))
    read = jax.vmap(lambda posterior: posterior.mean(NEW[:3]) + posterior.variance(NEW[:3]))

    def truth(a):
        mean, deviation = reference(route, a).predict(NEW[:3], return_std=True)
        return np.sum(mean + deviation**2)

    values = np.array([0.8, 1.4])
    slopes = jax.jit(jax.grad(lambda a: read(build(a)).sum()))(values)
    expected = [(truth(a + 1e-5) - truth(a - 1e-5)) / 2e-5 for a in values]
    np.testing.assert_allclose(slopes, expected, rtol=1e-5)


@pytest.mark.slow
def test_interpolates_without_noise_and_variances_are_not_negative(float32):
    x = np.arange(12.0)
    posterior = km.regress(3.0 * km.RBF(0.8), x, np.sin(x), noise=0)
    np.testing.assert_allclose(posterior.mean(x), np.sin(x), atol=1e-5)
    assert 0 <= posterior.variance(x).min() <= posterior.variance(x).max() < 1e-5


def test_columns_are_matched_by_name():
    frame = lambda X: pd.DataFrame(X, columns=["a", "b"])
    posterior = km.regress(ROUTES["dense"][0](0.8), frame(X), pd.Series(y), NOISES)
    mean = posterior.mean(frame(NEW[:3])[["b", "a"]])
    np.testing.assert_allclose(mean, reference("dense", 0.8).predict(NEW[:3]))
    with pytest.raises(ValueError, match="differ in shape"):
        posterior.mean(NEW[:3, 0])


def test_prediction_never_holds_the_cross_matrix():
    posterior = km.regress(ROUTES["dense"][0](0.8), X, y, NOISES)
    many = jax.ShapeDtypeStruct((500_000, 2), float)
    compiled = jax.jit(lambda p, X: p.variance(X)).lower(posterior, many).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500_000 * len(X) * 8 / 4


def test_a_users_kernel_keeps_its_plain_fields():
    class Power(km.Kernel):
        degree: int

        def evaluate(self, s, t):
            return sum((s @ t) ** i for i in range(self.degree + 1))

    mean = km.regress(Power(1), X, y, NOISES).mean(NEW[:3])
    np.testing.assert_allclose(mean, reference("features", 1.0).predict(NEW[:3]))
