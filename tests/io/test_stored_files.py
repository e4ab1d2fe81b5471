"""Files that earlier releases wrote still load, and give the values of closed forms.

Never write these files again. For a new kind of part, add a case and run this module as a script.
"""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics.pairwise import rbf_kernel

import kmjax as km

FOLDER = Path(__file__).parent / "format_1"
X = np.sin(np.arange(24.0) ** 2).reshape(12, 2)
y, NEW = X[:, 0] ** 2, X[:4] + 0.25
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])
LIFT = np.cos(np.arange(2200.0) ** 2).reshape(1100, 2) / 30
frame = lambda X: pd.DataFrame(X, columns=["a", "b"])
normal = lambda theta, x: -jnp.sum((x - theta) ** 2) / 2
lifted = lambda theta, x: normal(theta, LIFT @ x)


def fisher(a, source, **options):
    return km.Fisher(normal, np.full(2, a), source, **options)


def whitened(matrix, S=NEW - 0.5):
    return S @ np.linalg.solve(matrix, S.T)


EMPIRICAL = (X - 0.5).T @ (X - 0.5) / 12
SCORES = X @ LIFT.T - 0.005
# Each case is a function of a number, which is 0.5 in the file, and the Gram matrix on NEW.
KERNELS = {
    "plain": (
        lambda a: km.Positive(a) * km.RBF([a, 2 * a]) + km.FeatureMap(lambda x: 2 * x),
        0.5 * kernels.RBF([0.5, 1])(NEW) + 4 * NEW @ NEW.T,
    ),
    "full": (lambda a: fisher(a, km.Empirical(2 * a * X)), whitened(EMPIRICAL)),
    "diagonal": (
        lambda a: fisher(a, km.Empirical(X), structure="diagonal", damping=a),
        whitened(np.diag(np.diag(EMPIRICAL) + 0.5)),
    ),
    "known": (lambda a: fisher(a, km.Known(2 * a * COVARIANCE)), whitened(COVARIANCE)),
    "woodbury": (
        lambda a: km.Fisher(lifted, np.full(1100, a / 100), km.Empirical(X), damping=a),
        whitened(SCORES.T @ SCORES / 12 + 0.5 * np.eye(1100), NEW @ LIFT.T - 0.005),
    ),
    # The score of a matrix of one row is an outer product, for which the structure is exact.
    "kronecker": (
        lambda a: km.Fisher(
            lambda W, x: normal(jnp.ones(1) @ W, x),
            np.full((1, 2), a),
            km.Empirical(X),
            structure="kronecker",
            damping=km.Relative(a),
        ),
        whitened(EMPIRICAL + 0.25 * np.trace(EMPIRICAL) * np.eye(2)),
    ),
    "nystrom": (
        lambda a: km.nystrom(km.RBF(a), 2 * a * X[:3], 3),
        whitened(rbf_kernel(X[:3], gamma=2), rbf_kernel(NEW, X[:3], gamma=2)),
    ),
    "prior": (
        lambda a: km.LogLikelihood(normal, km.Density(lambda t: a * t, km.Finite([-1.0, 1.0]))),
        np.outer(NEW.sum(axis=1), NEW.sum(axis=1)) / np.cosh(0.5) ** 2,
    ),
}
KERNELS["iterated"] = KERNELS["woodbury"]
# The first two files hold a whole block under the name of each column.
KERNELS["frame"] = (lambda a: fisher(a, km.Empirical(frame(2 * a * X))), whitened(EMPIRICAL))
KERNELS["nystrom_frame"] = (
    lambda a: km.nystrom(km.RBF(a), frame(2 * a * X[:3]), 3),
    KERNELS["nystrom"][1],
)
KERNELS["probed"] = KERNELS["frame"]
# Each case is the kernel, scikit-learn's, and the method.
POSTERIORS = {
    "cholesky": (km.RBF, kernels.RBF(0.5), "direct"),
    "features": (lambda a: km.Linear() + a, kernels.DotProduct(0.5**0.5), "direct"),
    "iterative": (km.RBF, kernels.RBF(0.5), km.Iterative(rank=4)),
}


def catalogue():
    rbf, sampled = km.RBF(), km.Sampled(lambda key, theta: theta, jax.random.key(0))
    sources = sampled, km.Continuous(0, 1), km.Conditional(X, km.Finite([0, 1]))
    return [
        *(km.RationalQuadratic(), km.Matern(nu=2.0), km.Wendland(), km.Periodic(), km.Cosine()),
        *(km.Laplace(), km.Sinc(), km.Linear(np.eye(2)), km.Brownian(), km.ArcCosine()),
        *(km.exp(rbf), km.polynomial(rbf, [1, 1]), km.normalize(rbf), km.weight(rbf, jnp.abs)),
        *(km.warp(rbf, rbf), km.select(rbf, 0), km.tie(km.RBF, 1.0), km.Stein(rbf, normal, 0.0)),
        *(km.direct_sum(rbf, rbf), km.tensor_product(rbf, rbf), km.change_point(rbf, rbf, 0, 1)),
        *(km.Likelihood(normal, km.Nodes(X, np.ones(12))), km.Delta(), km.Subset()),
        *(km.Fisher(normal, 0.0, source) for source in sources),
    ]


def cases(names, quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in names]


@pytest.mark.parametrize("name", cases(KERNELS, ["plain", "full"]))
def test_kernels(name, precision, monkeypatch):
    build, truth = KERNELS[name]
    monkeypatch.delattr("kmjax.fisher.kernel.work_out")
    k = km.load(FOLDER / f"{name}.npz", build(0.75))
    assert_allclose(km.gram(k, NEW), truth, atol=1e-5 * truth.max())
    assert repr(k).startswith("freeze") == (name != "plain")


@pytest.mark.slow
def test_a_stored_probe_tells_another_function(precision):
    like = km.Fisher(lambda *args: 2 * normal(*args), np.zeros(2), km.Empirical(frame(X)))
    with pytest.raises(ValueError, match="functions has changed"):
        km.load(FOLDER / "probed.npz", like)


@pytest.mark.parametrize("name", cases(POSTERIORS, ["cholesky"]))
def test_posteriors(name, precision):
    build, theirs, _ = POSTERIORS[name]
    posterior = km.load(FOLDER / f"posterior_{name}.npz", build(0.75))
    reference = GaussianProcessRegressor(theirs, alpha=0.1, optimizer=None).fit(X, y)
    mean, covariance = reference.predict(NEW, return_cov=True)
    assert_allclose(posterior.mean(frame(NEW)[["b", "a"]]), mean, atol=1e-5)
    assert_allclose(posterior.covariance(NEW), covariance, atol=1e-5)


def test_the_names_of_the_catalogue_are_part_of_the_format(precision):
    loaded = km.load(FOLDER / "catalogue.npz", like := catalogue())
    for found, own in zip(jax.tree.leaves(loaded), jax.tree.leaves(like), strict=True):
        assert_allclose(found, own, strict=True)


if __name__ == "__main__":
    if not (path := FOLDER / "catalogue.npz").exists():
        km.save(path, catalogue())
    for name, (build, _) in KERNELS.items():
        if not (path := FOLDER / f"{name}.npz").exists():
            with mock.patch(
                "kmjax.fisher.routes.choice.fits_in_memory", return_value=name != "iterated"
            ):
                km.save(path, build(0.5) if name == "plain" else km.freeze(build(0.5)))
    for name, (build, _, method) in POSTERIORS.items():
        if not (path := FOLDER / f"posterior_{name}.npz").exists():
            km.save(path, km.regress(build(0.5), frame(X), y, 0.1, method=method))
