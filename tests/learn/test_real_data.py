import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from sklearn.datasets import load_diabetes, load_iris
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from statsmodels.datasets import co2

import kmjax as km


@pytest.fixture(scope="module")
def mauna_loa():
    weekly = co2.load_pandas().data.co2.dropna()
    monthly = weekly.groupby(weekly.index.year + (weekly.index.month - 1) / 12).mean()
    return monthly.index.to_numpy(), monthly.to_numpy() - monthly.mean()


def book_kernel():
    return (
        66**2 * km.RBF(67)
        + 2.4**2 * km.RBF(90) * km.Periodic(1.3, km.Fixed(1))
        + 0.66**2 * km.RationalQuadratic(1.2, 0.78)
        + 0.18**2 * km.RBF(0.134)
    )


@pytest.mark.slow
def test_mauna_loa(mauna_loa):
    x, y = mauna_loa
    theirs = (
        66**2 * kernels.RBF(67)
        + 2.4**2 * kernels.RBF(90) * kernels.ExpSineSquared(1.3, 1, periodicity_bounds="fixed")
        + 0.66**2 * kernels.RationalQuadratic(1.2, 0.78)
        + 0.18**2 * kernels.RBF(0.134)
        + kernels.WhiteKernel(0.19**2)
    )
    model = GaussianProcessRegressor(theirs, alpha=0, optimizer=None).fit(x[:, None], y)
    params = book_kernel(), km.Positive(0.19**2)
    likelihood = lambda p: km.log_marginal_likelihood(p[0], x, y, noise=p[1])
    logs, constrain = km.unconstrain(params)
    value, gradient = jax.jit(jax.value_and_grad(lambda u: likelihood(constrain(u))))(logs)
    assert value == pytest.approx(-117.022637, abs=1e-6)
    expected = model.log_marginal_likelihood(theirs.theta, eval_gradient=True)[1]
    np.testing.assert_allclose(gradient[np.argsort(logs)], expected[np.argsort(theirs.theta)], 1e-4)

    result = km.fit(lambda p: -likelihood(p), params)
    assert result.converged
    assert -result.loss >= -115.0503  # scikit-learn's optimum from the same start


def test_mauna_loa_runs_under_default_settings(mauna_loa, float32):
    found = km.log_marginal_likelihood(book_kernel(), *mauna_loa, noise=0.19**2)
    assert found == pytest.approx(-117.022637, abs=2e-5)


@pytest.mark.slow
def test_mauna_loa_is_fitted_under_default_settings(mauna_loa, float32):
    loss = lambda p: -km.log_marginal_likelihood(p[0], *mauna_loa, noise=p[1])
    result = km.fit(loss, (book_kernel(), km.Positive(0.19**2)))
    assert result.converged
    assert -loss(result.params) >= -115.05031


@pytest.mark.slow
def test_diabetes(precision):
    X, y = load_diabetes(return_X_y=True)
    X, y = X / X.std(axis=0), (y - y.mean()) / y.std()
    loss = lambda p: -km.log_marginal_likelihood(p[0], X, y, noise=p[1])
    result = km.fit(loss, (1.0 * km.RBF(np.ones(10)), km.Positive(1.0)))
    assert result.converged
    assert -result.loss >= -478.42628  # scikit-learn's, from the same start


@pytest.mark.slow
def test_a_start_where_the_gram_matrix_is_the_identity(float32):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    X, y = X[:150], (y[:150] - y[:150].mean()) / y[:150].std()
    loss = lambda k: -km.log_marginal_likelihood(k, X, y, noise=0.5)
    result = km.fit(loss, km.RBF(np.ones(10)))
    assert result.converged
    assert result.loss < result.history[0] - 30


@pytest.mark.slow
def test_a_fisher_kernels_theta_learns_from_labels():
    X, species = load_iris(return_X_y=True)

    def log_density(theta, x):
        return jax.nn.logsumexp(norm.logpdf(x, theta["means"], theta["scale"]))

    theta = {"means": np.array([2.0, 3.0, 6.5]), "scale": km.Positive(1.5)}
    k = km.Fisher(log_density, theta, km.Empirical(X[:, 2]), structure="diagonal")
    loss = lambda k: km.leave_one_out(k, X[:, 2], np.eye(3)[species] - 1 / 3, noise=1.0)
    u, constrain = km.unconstrain(k)
    f = jax.jit(jax.value_and_grad(lambda u: loss(constrain(u))))
    differences = [(f(u + h)[0] - f(u - h)[0]) / 2e-5 for h in 1e-5 * jnp.eye(4)]
    np.testing.assert_allclose(f(u)[1], differences, rtol=1e-5)
    assert km.fit(loss, k, steps=20).loss < 0.8 * f(u)[0]
