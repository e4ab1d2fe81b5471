"""`choose`, against a search that tries every determinant."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.gaussian_process import kernels

import kmjax as km

X = np.random.default_rng(0).normal(size=(25, 3))


def greedy(K, number):
    chosen = []
    for _ in range(number):
        size = lambda i: np.linalg.slogdet(K[np.ix_([*chosen, i], [*chosen, i])])[1]
        chosen.append(max((i for i in range(len(K)) if i not in chosen), key=size))
    return chosen


def test_each_point_gives_the_greatest_determinant(precision):
    found = km.choose(km.RBF() + km.Linear(), X, 10)
    assert found.tolist() == greedy(kernels.RBF()(X) + X @ X.T, 10)


def test_beyond_the_rank_a_noise_decides(float32):
    assert km.choose(km.Linear(), X, 8, noise=1e-6).tolist() == greedy(
        X @ X.T + 1e-6 * np.eye(25), 8
    )
    with pytest.raises(ValueError, match="has rank 3"):
        km.choose(km.Linear(), X, 8)
    with pytest.raises(ValueError, match="26 of 25"):
        km.choose(km.Linear(), X, 26)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "noise"), [(1, 1e-3), (6, 0.0)])
def test_many_points_give_the_same_choice(dim, noise):
    X = np.random.default_rng(1).normal(size=(6000, dim))
    kernel, chosen = kernels.RBF(2.0) + kernels.DotProduct(0), []
    for _ in range(70):
        cross = np.exp(-cdist(X[chosen], X, "sqeuclidean") / 8) + X[chosen] @ X.T
        solved = np.linalg.solve(cross[:, chosen] + noise * np.eye(len(chosen)), cross)
        left = kernel.diag(X) - np.sum(cross * solved, axis=0)
        left[chosen] = -np.inf
        chosen.append(left.argmax())
    assert km.choose(km.RBF(2.0) + km.Linear(), X, 70, noise).tolist() == chosen


@pytest.mark.slow
def test_many_points_beyond_the_rank(float32):
    X = np.random.default_rng(1).normal(size=(6000, 2))
    k, b = (km.Linear() + 1.0) ** 2, np.sin(X[:, 0])
    np.testing.assert_allclose(km.diag(km.nystrom(k, X, 50), X), km.diag(k, X), rtol=1e-3)
    # A preconditioner that holds the whole kernel leaves almost nothing to the iteration.
    x = km.solve(km.RBF(2.0), X, b, 1.0, method=km.Iterative(max_steps=3, rank=100))
    np.testing.assert_allclose(km.matvec(km.RBF(2.0), X, x) + x, b, atol=1e-3)


@pytest.mark.slow
def test_the_choice_among_many_points_ignores_the_scale_of_the_kernel():
    X = np.random.default_rng(1).normal(size=(6000, 3))
    chosen = km.choose(km.RBF(2.0) + km.Linear(), X, 40).tolist()
    assert km.choose(1e-100 * (km.RBF(2.0) + km.Linear()), X, 40).tolist() == chosen
