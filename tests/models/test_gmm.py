import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from skimage.feature import fisher_vector
from sklearn.mixture import GaussianMixture

import kmjax as km
from kmjax.models import gmm

KEY = jax.random.key(0)
SIGNS = np.repeat([1, -1], [3 + 6, 6])


def problem(offset=0.0, gap=2.0):
    """A mixture of three components in the plane, and bags of many sizes from it."""
    rng = np.random.default_rng(0)
    mixture = GaussianMixture(3, covariance_type="diag")
    mixture.weights_ = np.array([0.2, 0.3, 0.5])
    mixture.means_ = np.array([[0, 1], [2, -1], [gap, gap]]) + offset
    scales = rng.uniform(0.5, 1.5, (3, 2))
    mixture.covariances_, mixture.precisions_cholesky_ = scales**2, 1 / scales
    labels = [rng.choice(3, size, p=mixture.weights_) for size in (1, 7, 30, 200)]
    return mixture, [mixture.means_[k] + scales[k] * rng.normal(size=(len(k), 2)) for k in labels]


def reference(mixture, bags, **options):
    return np.stack([fisher_vector(bag, mixture, **options) * SIGNS for bag in bags])


@pytest.mark.parametrize("improved", [False, True])
def test_fisher_vectors_match_scikit_image(improved):
    mixture, bags = problem()
    theta, expected = gmm.from_sklearn(mixture), reference(mixture, bags, improved=improved)
    for form in (bags, km.pad(bags, 300), [bag.tolist() for bag in bags]):
        np.testing.assert_allclose(gmm.fisher_vectors(theta, form, improved), expected, atol=1e-9)


@pytest.mark.slow
def test_float32_is_right_far_from_the_origin_and_for_distant_components(float32):
    expected = reference(*problem())
    mixture, bags = problem(offset=1e6)
    found = gmm.fisher_vectors(gmm.from_sklearn(mixture), bags)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    mixture, bags = problem(gap=1e3)
    found = gmm.fisher_vectors(gmm.from_sklearn(mixture), bags)
    np.testing.assert_allclose(found, reference(mixture, bags), atol=3e-4)


@pytest.mark.slow
def test_fisher_vectors_are_the_features_of_the_fisher_kernel_and_work_under_jit():
    mixture, bags = problem()
    theta, padded = gmm.from_sklearn(mixture), km.pad([*bags, []])
    expected = np.vstack([reference(mixture, bags), np.zeros(15)])
    np.testing.assert_allclose(jax.jit(gmm.fisher_vectors)(theta, padded), expected, atol=1e-10)
    sums = expected * padded.mask.sum(axis=1, keepdims=True)
    k = km.Fisher(gmm.log_density, theta, km.Known(gmm.information))
    np.testing.assert_allclose(km.gram(k, padded), sums @ sums.T, atol=1e-8)


@pytest.mark.slow
def test_the_log_density_sampler_and_fit_agree_with_scikit_learn():
    mixture, _ = problem(offset=1e4, gap=4)
    theta = gmm.from_sklearn(mixture)
    X = np.asarray(jax.jit(jax.vmap(gmm.sample, (0, None)))(jax.random.split(KEY, 8000), theta))
    values = jax.jit(jax.vmap(gmm.log_density, (None, 0)))(theta, X)
    np.testing.assert_allclose(values, mixture.score_samples(X), atol=1e-6)
    fitted = gmm.fit(KEY, X, 3, steps=500, tolerance=1e-10)
    order = np.argsort(fitted["logits"])
    best = GaussianMixture(3, covariance_type="diag", tol=1e-10, max_iter=500, random_state=0)
    best = gmm.from_sklearn(best.fit(X - 1e4))
    best["means"] += 1e4
    for name, value in fitted.items():
        np.testing.assert_allclose(value[order], theta[name], atol=0.15)
        np.testing.assert_allclose(value[order], best[name][best["logits"].argsort()], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("centres", "scales"),
    [
        ([0, 1e6], [0.05, 0.05]),
        ([0, 1e6], [1e-3, 1e3]),
        pytest.param([0, 1, 1e10], [0.05, 0.02, 0.1], marks=pytest.mark.slow),
    ],
)
def test_fit_finds_the_spread_of_far_clusters(precision, centres, scales):
    draws = np.random.default_rng(0).normal(centres, scales, (300, len(centres)))
    theta = gmm.fit(KEY, draws.ravel(), len(centres))
    order = theta["means"][:, 0].argsort()
    np.testing.assert_allclose(np.exp(theta["log_scales"][order, 0]), draws.std(axis=0), rtol=1e-4)
    # At the optimum the score of the whole sample vanishes.
    vectors = gmm.fisher_vectors(theta, [draws.ravel()])
    assert vectors.dtype == precision(np.float32, np.float64)
    np.testing.assert_allclose(vectors, 0, atol=2e-4)


@pytest.mark.slow
def test_components_too_far_for_float32_give_nan_under_jit(float32):
    mixture, bags = problem(gap=1e7)
    assert np.isnan(jax.jit(gmm.fisher_vectors)(gmm.from_sklearn(mixture), bags[:1])).all()


def test_frames_are_matched_and_masks_are_missing_values():
    mixture, bags = problem()
    theta, frames = gmm.from_sklearn(mixture), [pd.DataFrame(x, columns=["u", "v"]) for x in bags]
    frames[2] = pl.from_pandas(frames[2][["v", "u"]])
    for form in frames, km.pad(frames):
        np.testing.assert_allclose(gmm.fisher_vectors(theta, form), reference(mixture, bags))
    bags[3] = np.ma.masked_greater(bags[3], 2)
    with pytest.raises(ValueError, match="bag 3"):
        gmm.fisher_vectors(theta, bags)
    with pytest.raises(ValueError, match="Drop or fill"):
        gmm.fit(KEY, bags[3], 2)


def test_bad_input_is_named():
    mixture, bags = problem()
    theta = gmm.from_sklearn(mixture)
    with pytest.raises(ValueError, match="list of bags"):
        gmm.fisher_vectors(theta, bags[2])
    with pytest.raises(TypeError, match="from_sklearn"):
        gmm.fisher_vectors(mixture, bags)
    with pytest.raises(ValueError, match="concatenate"):
        gmm.fit(KEY, bags, 3)
    bags[2][5, 1] = np.nan
    with pytest.raises(ValueError, match="bag 2"):
        gmm.fisher_vectors(theta, bags)
    with pytest.raises(ValueError, match='covariance_type="diag"'):
        gmm.from_sklearn(GaussianMixture(2).fit(bags[3]))


@pytest.mark.slow
def test_empty_bags_beside_one_of_several_pieces():
    theta = {"logits": np.zeros(2), "means": np.eye(2), "log_scales": np.zeros((2, 2))}
    empty, point = np.zeros((0, 2)), np.array([[1.0, 3.0]])
    vectors = gmm.fisher_vectors(theta, [empty, np.repeat(point, 3000, axis=0), empty])
    np.testing.assert_allclose(vectors[1], gmm.fisher_vectors(theta, [point])[0], atol=1e-9)
    assert not vectors[::2].any()
    assert gmm.fisher_vectors(theta, []).shape == (0, 10)
