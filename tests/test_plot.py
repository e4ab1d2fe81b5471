"""What each picture holds."""

import jax
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

import kmjax as km
from kmjax import plot

matplotlib.use("agg")
X = np.random.default_rng(0).normal(size=(6, 3))
K = rbf_kernel(X, gamma=0.5)
LABELS = list("babaab")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_gram_is_sorted_by_label():
    ax = pyplot.subplots()[1]
    assert plot.gram(km.RBF(), X, LABELS, ax=ax) is ax
    order = [1, 3, 4, 0, 2, 5]
    assert_allclose(ax.images[0].get_array(), K[order][:, order])
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b"]
    with pytest.raises(ValueError, match="each of 6 points"):
        plot.gram(km.RBF(), X, [1, 2])


def test_profile_and_draws():
    x, y = plot.profile(km.RBF(), at=1).lines[0].get_data()
    assert_allclose(y, np.exp(-((x - 1) ** 2) / 2))
    values = [line.get_ydata() for line in plot.draws(km.RBF(), [0.0, 1.0], number=1000).lines]
    assert_allclose(np.cov(np.transpose(values)), [[1, 0.607], [0.607, 1]], atol=0.15)


def test_spectrum_stops_at_round_off():
    assert_allclose(plot.spectrum(km.Linear(), X).lines[0].get_ydata(), np.linalg.svdvals(X) ** 2)


def test_embedding_is_kernel_pca():
    points = plot.embedding(km.RBF(), X, LABELS).collections[0].get_offsets()
    expected = KernelPCA(2, kernel="precomputed").fit_transform(K)[[1, 3, 4]]
    assert_allclose(np.abs(points), np.abs(expected))


def test_posterior_has_its_band_and_its_draws():
    x = np.array([0.0, 1.0])
    posterior = km.regress(km.RBF(), [0.0], [2.0], noise=1.0)
    ax = plot.posterior(posterior, x, jax.random.key(0), number=2)
    mean, variance = np.exp(-(x**2) / 2), 1 - np.exp(-(x**2)) / 2
    assert_allclose(ax.lines[0].get_ydata(), mean)
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert_allclose(top, np.max(mean + 1.96 * variance**0.5))
    assert (len(ax.lines), len(plot.posterior(posterior, x).lines)) == (3, 1)


def test_history():
    result = km.fit(lambda x: (x - 3) ** 2, 0.0)
    assert_allclose(plot.history(result).lines[0].get_ydata()[[0, -1]], [9, 0], atol=1e-9)
