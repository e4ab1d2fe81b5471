"""`choose`, against a search that tries every determinant."""

import numpy as np
import pytest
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
