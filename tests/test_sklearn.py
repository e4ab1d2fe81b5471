"""kmjax kernels inside scikit-learn, against scikit-learn's own kernels. x64 is off throughout."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

import kmjax as km
from kmjax.sklearn import KernelClassifier, KernelFeatures, SklearnKernel

pytestmark = pytest.mark.usefixtures("float32")
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = np.sin(2 * X[:, 0]) + 0.1 * RNG.normal(size=40)


@pytest.mark.parametrize(
    ("build", "method"),
    [
        (SVC, "decision_function"),
        (KernelRidge, "predict"),
        (lambda **kw: KernelPCA(2, **kw), "transform"),
        (lambda **kw: Nystroem(n_components=10, random_state=0, **kw), "transform"),
    ],
)
def test_estimators(build, method):
    ours = clone(build(kernel=SklearnKernel(km.RBF(2.0)))).fit(X, np.sign(Y))
    theirs = build(kernel="rbf", gamma=1 / 8).fit(X, np.sign(Y))
    restored = pickle.loads(pickle.dumps(ours))
    assert_allclose(getattr(restored, method)(X + 1), getattr(theirs, method)(X + 1), atol=1e-6)


@pytest.mark.slow
def test_gaussian_process_reaches_the_same_optimum():
    ours = SklearnKernel(2.0 * km.RBF([1.0, 4.0])) + kernels.WhiteKernel(0.1)
    theirs = 2.0 * kernels.RBF([1.0, 4.0]) + kernels.WhiteKernel(0.1)
    for found, expected in zip(*(k(X, eval_gradient=True) for k in (ours, theirs)), strict=True):
        assert_allclose(found, expected, atol=1e-12)
    options = {"n_restarts_optimizer": 1, "random_state": 0}
    fits = [GaussianProcessRegressor(k, **options).fit(X, Y) for k in (ours, theirs)]
    assert_allclose(*(fit.log_marginal_likelihood_value_ for fit in fits), rtol=1e-6)
    assert_allclose(*(fit.predict(X, return_std=True) for fit in fits), atol=1e-4)


def test_gaussian_process_with_nothing_to_train():
    ours, theirs = SklearnKernel(km.RBF(km.Fixed(0.5))), kernels.RBF(0.5, "fixed")
    assert_allclose(*(GaussianProcessRegressor(k).fit(X, Y).predict(X / 2) for k in (ours, theirs)))


@pytest.mark.slow
def test_grid_search_in_two_processes():
    scales = np.array([0.1, 0.7, 9.0])
    model = KernelRidge(kernel=SklearnKernel(km.RBF()))
    ours = GridSearchCV(model, {"kernel__lengthscale": scales}, cv=2, n_jobs=2).fit(X, Y)
    theirs = GridSearchCV(KernelRidge(kernel="rbf"), {"gamma": 0.5 / scales**2}, cv=2).fit(X, Y)
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in (ours, theirs)), rtol=1e-10)


@pytest.mark.slow
def test_a_grid_of_kernels_keeps_its_digits_in_workers():
    t, periods = 1e5 * X[:, :1], [0.1, 0.3]
    model = KernelRidge(kernel=SklearnKernel(km.RBF()))
    grid = {"kernel__kernel": [km.Periodic(1, period) for period in periods]}
    searches = [GridSearchCV(model, grid, cv=2, n_jobs=n).fit(t, Y) for n in (1, 2)]
    assert_allclose(*(s.cv_results_["mean_test_score"] for s in searches), rtol=1e-10)


def test_parameter_names():
    fisher = km.Fisher(lambda t, x: t["mu"] * x, {"mu": 1.0}, km.Identity())
    k = SklearnKernel(2 * km.RBF(3) + km.RBF(4) + fisher)
    assert [*k.get_params()] == ["kernel", "value", "lengthscale_1", "lengthscale_2", "theta_mu"]
    with pytest.raises(ValueError, match="must be positive"):
        k.set_params(lengthscale_2=-1)
    with pytest.raises(ValueError, match=r"Invalid parameter.*theta_mu"):
        k.set_params(gamma=1)


def test_features_in_a_pipeline_on_a_frame():
    frame = pd.DataFrame({"a": X[:, 0], "note": "text", "b": X[:, 1]})
    features = KernelFeatures(km.select(km.RBF(), ["a", "b"]))
    pipeline = make_pipeline(features, Ridge(fit_intercept=False))
    pipeline.set_params(kernelfeatures__lengthscale=0.5).fit(frame, Y)
    expected = KernelRidge(kernel="rbf", gamma=2).fit(X, Y).predict(X)
    assert_allclose(pipeline.predict(frame), expected, atol=1e-8)


def exponential(theta, x):
    return theta["log_rate"] - jnp.exp(theta["log_rate"]) * x[0] ** 2


def test_a_start_on_a_bound_can_leave_it():
    t = np.linspace(0, 5, 9)[:, None]
    ours, theirs = SklearnKernel(km.RBF(km.Bounded(0.5, 0.5, 10))), kernels.RBF(0.5, (0.5, 10))
    assert_allclose(ours.bounds, theirs.bounds)
    assert type(ours.bounds) is np.ndarray
    fits = [GaussianProcessRegressor(k, alpha=1e-4).fit(t, np.sin(t[:, 0])) for k in (ours, theirs)]
    assert_allclose([fit.log_marginal_likelihood_value_ for fit in fits], 7.46, atol=5e-3)
    assert_allclose(fits[0].kernel_.lengthscale, fits[1].kernel_.length_scale, rtol=1e-6)


def test_hyperparameters_keep_their_digits():
    periodic = km.Periodic(1, 0.1)
    for k in SklearnKernel(periodic), pickle.loads(pickle.dumps(clone(SklearnKernel(periodic)))):
        assert k.get_params()["period"] == 0.1
        assert_allclose(k.set_params(lengthscale=0.9)([[0.0]], [[1e6]]), 1, atol=1e-12)
    assert clone(KernelFeatures(periodic)).get_params()["period"] == 0.1
    for start in 0.01, jnp.float32(0.01):
        k = SklearnKernel(km.RBF(km.Bounded(start, 0.01, 10)))
        assert_allclose(k([[0.0]], [[0.01]]), np.exp(-0.5), rtol=1e-12)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_classifier_reads_columns_in_the_order_of_its_training_frame(library):
    frame = library.DataFrame({"a": X[:, 0], "b": X[:, 1]})
    ours = SVC(kernel=SklearnKernel(km.RBF([1, 5]))).fit(frame, Y > 0)
    expected = SVC(gamma=0.5).fit(X / [1, 5], Y > 0).decision_function(X / [1, 5])
    assert_allclose(ours.decision_function(frame[["b", "a"]]), expected, atol=1e-6)


def test_features_match_numbered_columns():
    frame = pd.DataFrame(X)
    assert_allclose(KernelFeatures(km.Linear()).fit(frame).transform(frame[[1, 0]]), X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_restarts_with_a_real_theta():
    fisher = km.Fisher(exponential, {"log_rate": 0.0}, km.Identity())
    y = 1 - 3 * X[:, 0] ** 2
    model = GaussianProcessRegressor(SklearnKernel(fisher), alpha=1e-2, random_state=0)
    model.set_params(n_restarts_optimizer=4).fit(X, y)
    assert_allclose(model.kernel_.theta_log_rate, np.log(3), atol=1e-2)


def test_a_real_theta_has_a_box_for_restarts_and_no_limits():
    ours = SklearnKernel(km.Fisher(exponential, {"log_rate": 0.0}, km.Identity()))
    k = ours.clone_with_theta([0.5]) + kernels.WhiteKernel(1.0, (np.exp(-1), np.exp(2)))
    for bounds in k.bounds, pickle.loads(pickle.dumps(k.bounds)), copy.deepcopy(k).bounds:
        assert_allclose(bounds[:, 1], [np.log(1e5), 2])
        assert_allclose(list(bounds), [[-np.inf, np.inf], [-1, 2]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("restarts", [0, 2])
def test_a_far_optimum_is_reached(restarts):
    # The kernel is `theta^2 s t`, so the evidence is greatest where theta is the slope of y.
    ours = SklearnKernel(km.Fisher(lambda theta, x: theta**2 * x[0] / 2, 1.0, km.Identity()))
    for k in ours, ours + kernels.WhiteKernel(0.5, "fixed"):
        model = GaussianProcessRegressor(
            k, alpha=1.0, n_restarts_optimizer=restarts, random_state=0
        )
        assert_allclose(abs(model.fit(X, 300 * X[:, 0]).kernel_.theta), [300], rtol=0.01)


@pytest.mark.parametrize(
    "kernel",
    [
        2.0 * km.RBF([1.0, 4.0]),
        pytest.param(km.Matern(km.Bounded(1, 1, 3)) + km.RBF(km.Fixed(2)), marks=pytest.mark.slow),
        pytest.param(
            km.tie(km.RBF, km.Simplex([0.4, 0.6])),
            marks=pytest.mark.slow,
        ),
        pytest.param(km.Linear([[2.0, 1.0], [1.0, 3.0]]), marks=pytest.mark.slow),
        pytest.param(
            km.Bounded(0, 0, 1) * km.Fisher(exponential, {"log_rate": -0.5}, km.Identity()),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_theta_bounds_and_gradient_agree(kernel):
    k = SklearnKernel(kernel)
    theta, (K, gradient) = k.theta, k(X, eval_gradient=True)
    assert sum(entry.n_elements for entry in k.hyperparameters) == len(theta) == len(k.bounds)
    assert [entry.name for entry in k.hyperparameters] == [*k.get_params()][1:]
    assert np.all((k.bounds[:, 0] <= theta) & (theta <= k.bounds[:, 1]))
    assert np.isfinite(k.bounds).all()
    assert_allclose(k.clone_with_theta(theta + 0.1).bounds, k.bounds)
    steps = [(k.clone_with_theta(theta + 1e-7 * step)(X) - K) / 1e-7 for step in np.eye(len(theta))]
    assert_allclose(gradient, np.dstack(steps), rtol=1e-4, atol=1e-5)
    assert clone(k) == k and clone(k).get_params() == k.get_params()


def test_names_attributes_and_theta_move_together():
    k = SklearnKernel(2.0 * km.RBF([1.0, 4.0]))
    assert_allclose(np.exp(k.theta), [2, 1, 4])
    k.theta = np.log([3.0, 5.0, 7.0])
    assert_allclose([k.value, *k.lengthscale], [3, 5, 7])
    k.value = 11
    assert_allclose(np.exp(k.set_params(lengthscale=[6, 8]).theta), [11, 6, 8])
    with pytest.raises(ValueError, match="3 entries"):
        k.theta = np.zeros(2)


def test_estimator_checks():
    results = check_estimator(KernelFeatures(km.FeatureMap(jnp.tanh)), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.mark.slow
def test_the_classifier_reaches_the_optimum_of_scikit_learn():
    labels, frame = (
        np.where(Y + X[:, 1] / 3 > 0.2, "up", "down"),
        pd.DataFrame(X, columns=["a", "b"]),
    )
    labels[::9] = "up"
    theirs = GaussianProcessClassifier(2.0 * kernels.RBF()).fit(X, labels)
    ours = pickle.loads(pickle.dumps(clone(KernelClassifier(2.0 * km.RBF())).fit(frame, labels)))
    assert ours.evidence_ == pytest.approx(theirs.log_marginal_likelihood_value_, 1e-6)
    assert_allclose(ours.predict_proba(frame), theirs.predict_proba(X), atol=1e-3)
    assert ours.predict(frame).tolist() == theirs.predict(X).tolist()


@pytest.mark.slow
def test_the_classifier_is_cross_validated_on_bags():
    labels = np.arange(18) % 3
    bags = km.pad([label + 0.2 * X[: 3 + i % 4, 0] for i, label in enumerate(labels)])
    model = KernelClassifier(km.freeze(9.0 * km.mean_embedding(km.RBF(0.5))))
    assert cross_val_score(model, bags, labels, cv=2, error_score="raise").tolist() == [1, 1]
