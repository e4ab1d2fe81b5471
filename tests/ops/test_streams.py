"""`Stream` and `nearest`, against the same points held whole."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel

import kmjax as km
from kmjax._runtime import policy
from kmjax.data import streams
from kmjax.fisher.routes import choice
from tests.fisher import sequence_model as model
from tests.fisher.sequence_model import THETA, assert_close, log_density

RNG = np.random.default_rng(0)
X, QUERIES = RNG.normal(size=(23, 2)), RNG.normal(size=(3, 2))
TRUTH = rbf_kernel(QUERIES, X, gamma=0.5)
WORDS, ASKED = model.points(50), model.points(3)


def in_batches(X, size=10):
    total = len(jax.tree.leaves(X)[0])
    return km.Stream(
        [jax.tree.map(lambda x, i=i: x[i : i + size], X) for i in range(0, total, size)]
    )


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(streams, "_SAMPLE_POINTS", 16)


def test_nearest_and_gram_and_diag(float32, monkeypatch):
    monkeypatch.setattr(policy, "CPU", policy.CPU._replace(strip_entries=30))
    monkeypatch.setattr("kmjax.ops.neighbours._LEAST_ROWS", 1)
    order = np.argsort(-TRUTH)[:, :12]
    for points in X, in_batches(X), km.Stream(lambda: iter([X[:2], X[:0], X[2:].tolist()])):
        values, indices = km.nearest(km.RBF(), QUERIES, points, top=12)
        assert_array_equal(indices, order)
        assert_allclose(values, np.take_along_axis(TRUTH, order, 1), rtol=1e-5)
    assert_allclose(km.gram(km.RBF(), in_batches(X), QUERIES), TRUTH.T, rtol=1e-5)
    assert_allclose(km.diag(km.Linear(), in_batches(X)), np.sum(X**2, axis=1), rtol=1e-6)


@pytest.mark.slow
def test_nearest_with_ties_frames_and_transformations():
    assert km.nearest(km.Linear(), [1], [3, -5, 3, 4], top=4).indices.tolist() == [[3, 0, 2, 1]]
    frame = lambda X: pd.DataFrame(X, columns=["a", "b"])
    batches = km.Stream([frame(X[:15]), frame(X[15:])[["b", "a"]]])
    found = km.nearest(km.RBF(), frame(QUERIES)[["b", "a"]], batches, top=2)
    assert_array_equal(found.indices, np.argsort(-TRUTH)[:, :2])
    assert_allclose(km.gram(km.RBF(), in_batches(X)), rbf_kernel(X, gamma=0.5))
    best = jax.jit(jax.grad(lambda k: km.nearest(k, QUERIES, X, 1).values.sum()))(km.RBF())
    assert_allclose(best.lengthscale, np.sum(-2 * np.log(TRUTH.max(1)) * TRUTH.max(1)))


def test_bad_streams_are_refused():
    with pytest.raises(TypeError, match="read only once"):
        km.Stream(iter([X]))
    with pytest.raises(ValueError, match="stream is empty"):
        km.Empirical(km.Stream([X[:0]]))
    for second in [X[:10], X[11:]], [X[:10]], [X[:10], X[10:], X]:
        passes = itertools.chain([[X[:10], X[10:]]], itertools.repeat(second))
        km.Empirical(stream := km.Stream(passes.__next__))
        with pytest.raises(ValueError, match="differs from its first pass"):
            km.Empirical(stream)
    with pytest.raises(TypeError, match="cannot be read under jit"):
        jax.jit(lambda: km.diag(km.RBF(), in_batches(X)))()
    with pytest.raises(TypeError, match="Stream is taken only by"):
        km.gram(km.RBF(), X, in_batches(X))
    with pytest.raises(ValueError, match="only 23 points"):
        km.nearest(km.RBF(), QUERIES, X, top=24)
    with pytest.raises(ValueError, match="query 0 and point 12"):
        km.nearest(km.RBF(), QUERIES, in_batches(np.where(np.arange(23)[:, None] == 12, np.nan, X)))


normal = lambda theta, x: -jnp.sum((x - theta) ** 2) / 2


@pytest.mark.parametrize("normalized", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_small_empirical_information(float32, normalized):
    k = km.Fisher(normal, np.ones(2), km.Empirical(in_batches(X)), normalized=normalized)
    S = X - (1 if normalized else X.mean(axis=0))
    assert_allclose(km.information(k), S.T @ S / 23, rtol=1e-5)
    with pytest.raises(TypeError, match="freeze"):
        jax.jit(km.gram)(k, X)


@pytest.mark.slow
def test_a_regression_with_an_adaptive_rule_for_each_covariate(float32):
    poisson = lambda b, point: jax.scipy.stats.poisson.logpmf(point[1], jnp.exp(point[0] @ b))
    k = km.Fisher(poisson, np.full(2, 0.3), km.Conditional(in_batches(X), km.Counts()))
    assert_allclose(km.information(k), X.T * np.exp(X @ [0.3, 0.3]) @ X / 23, rtol=1e-5)


@pytest.mark.slow
def test_a_bad_point_is_counted_from_the_start():
    bad = np.where(np.arange(23)[:, None] == 17, np.inf, X)
    with pytest.raises(ValueError, match="row 17 of the Empirical data"):
        km.freeze(km.Fisher(normal, np.ones(2), km.Empirical(in_batches(bad))))
    with pytest.raises(ValueError, match=r"starts at point 10: .* row 7"):
        km.diag(km.Fisher(normal, np.ones(2), km.Identity()), in_batches(bad))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["diagonal", "kronecker", "woodbury", "iterated"])
def test_each_route_of_a_network(float32, route, monkeypatch):
    if route == "iterated":
        monkeypatch.setattr(choice, "fits_in_memory", lambda *_: False)
    structure, information = "full", model.full(WORDS)
    if route in ("diagonal", "kronecker"):
        structure = route
        information = (
            np.diag(np.diag(information)) if route == "diagonal" else model.kronecker(WORDS)
        )
    data, options = in_batches(WORDS, 20), {"structure": structure, "damping": km.Relative(1.0)}
    k = km.freeze(km.Fisher(log_density, THETA, km.Empirical(data), **options))
    K = model.kernel(information, 1.0, WORDS, ASKED)
    assert_close(km.gram(k, data, ASKED), K, 1e-3)
    assert_close(km.nearest(k, ASKED, data, top=5).values, -np.sort(-K.T)[:, :5], 1e-3)
    assert_close(km.diag(k, ASKED), np.diag(model.kernel(information, 1.0, ASKED, ASKED)), 1e-3)
    if route == "iterated":
        with pytest.raises(TypeError, match="Use the Fisher kernel alone"):
            km.gram(km.normalize(k), ASKED)


@pytest.mark.slow
def test_draws_do_not_depend_on_the_batches():
    def information(covariates):
        labels = km.Sampled(model.draw_label, jax.random.key(0), 3)
        source = km.Conditional(covariates, labels)
        return km.information(km.Fisher(log_density, THETA, source, structure="diagonal"))

    assert_close(information(in_batches(WORDS[0], 20)), np.asarray(information(WORDS[0])), 1e-10)


@pytest.mark.slow
def test_batches_of_sequences_may_differ_in_length():
    sequences = [RNG.normal(size=(n, 2)) for n in (1, 1, 4, 2, 3)]
    value = lambda theta, x: jnp.sum(x.mask * (x.values @ theta))
    stream = km.Stream([km.pad(sequences[:2]), km.pad(sequences[2:])])
    S = np.array([x.sum(axis=0) for x in sequences])
    found = km.gram(km.Fisher(value, np.ones(2), km.Empirical(stream)), stream, km.pad(sequences))
    assert_allclose(found, S @ np.linalg.solve(S.T @ S / 5, S.T))


def test_a_data_loader_gives_the_parts_of_its_batches_as_lists():
    def default_collate(): ...

    class Loader(list):
        collate_fn = staticmethod(default_collate)

    loader = Loader([X[i : i + 12, 0], X[i : i + 12, 1]] for i in (0, 12))
    k = km.select(km.Linear(), 1)
    assert_allclose(km.diag(k, km.Stream(loader)), X[:, 1] ** 2)
    tensor = type("Tensor", (np.ndarray,), {"__module__": "torch"})
    with pytest.raises(TypeError, match=r"map\(tuple, loader\)"):
        km.diag(k, km.Stream([[X.view(tensor), X.view(tensor)]]))
