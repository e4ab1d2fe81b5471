import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hmmlearn.hmm import GMMHMM, CategoricalHMM, GaussianHMM

import kmjax as km
from kmjax.models import hmm

KEY = jax.random.key(0)
log_densities = jax.jit(jax.vmap(hmm.log_density, (None, 0)))


def left_to_right(model):
    model.startprob_ = np.array([1.0, 0, 0])
    model.transmat_ = np.array([[0.99, 0.01, 0], [0, 0.995, 0.005], [0, 0, 1]])
    return model


def gaussian():
    model = left_to_right(GaussianHMM(3, "diag"))
    model.means_ = np.array([[0.0, 1], [30, -2], [31, -1]])
    model.covars_ = np.array([[1.0, 2], [0.5, 1], [1, 0.3]])
    return model


def categorical():
    model = left_to_right(CategoricalHMM(3, n_features=4))
    model.transmat_ = np.array([[0.5, 0.5, 0], [0.1, 0.6, 0.3], [0.4, 0, 0.6]])
    model.emissionprob_ = np.array([[0.5, 0.5, 0, 0], [0.1, 0.2, 0.3, 0.4], [0, 0.1, 0.1, 0.8]])
    return model


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["diag", "spherical", "full", "tied"])
def test_each_covariance_type_matches_hmmlearn(kind):
    X = np.random.default_rng(0).normal(size=(80, 3)) @ np.triu(np.ones((3, 3)))
    model = GaussianHMM(2, kind, n_iter=2, random_state=0).fit(X)
    theta, sequences = hmm.from_hmmlearn(model), [X[:7], X[7:8]]
    expected = [model.score(x) for x in sequences]
    np.testing.assert_allclose(log_densities(theta, km.pad(sequences)), expected, rtol=1e-10)


@pytest.mark.slow
def test_long_sequences_with_forbidden_transitions_have_the_scores_of_baum_welch(precision):
    model = gaussian()
    X = model.sample(1000, random_state=1)[0]
    X[0] = 30  # the only possible first state is e^-450 times as likely as the next
    sequences = [X, X[:5]]
    padded = km.pad(sequences)
    padded.values[~padded.mask] = np.nan
    both = jax.jit(jax.vmap(jax.value_and_grad(hmm.log_density), (None, 0)))
    values, scores = both(hmm.from_hmmlearn(model), padded)
    assert all(np.isfinite(score).all() for score in scores.values())
    assert not scores["transitions"][:, model.transmat_ == 0].any()
    for i, x in enumerate(sequences):
        value, posterior = model.score_samples(x)
        slopes = (x[:, None] - model.means_) / np.diagonal(model.covars_, axis1=1, axis2=2)
        np.testing.assert_allclose(values[i], value, rtol=precision(1e-6, 1e-12))
        expected = np.einsum("tk,tkd->kd", posterior, slopes)
        np.testing.assert_allclose(scores["means"][i], expected, atol=precision(1e-3, 1e-8))


def test_symbols_match_hmmlearn_and_a_bad_one_is_an_error():
    model = categorical()
    theta, sequences = hmm.from_hmmlearn(model), [[0, 3, 2, 1], [1], [3, 0], [], [0, 4], [0, -1]]
    values = log_densities(theta, km.pad(sequences))
    expected = [model.score(np.array(x)[:, None]) for x in sequences[:2]]
    np.testing.assert_allclose(values, [*expected, -np.inf, 0, np.nan, np.nan], atol=1e-12)
    with pytest.raises(ValueError, match="symbol 4 is out of range"):
        hmm.log_density(theta, [0, 4])
    with pytest.raises(ValueError, match="row 1"):
        km.score(hmm.log_density, theta, km.pad([[0, 1], [0, 4]]))


@pytest.mark.slow
def test_the_sampler_draws_the_models_sequences_at_the_datas_lengths():
    theta = hmm.from_hmmlearn(categorical())
    sampler = hmm.sampler([[0], [0, 0, 0], [1, 1, 1], [0, 1, 0]])
    values, mask = jax.jit(jax.vmap(sampler, (0, None)))(jax.random.split(KEY, 40_000), theta)
    np.testing.assert_allclose(np.bincount(mask.sum(1)) / 40_000, [0, 0.25, 0, 0.75], atol=0.01)
    words = np.array(list(itertools.product(range(4), repeat=3)))
    expected = np.exp([categorical().score(word[:, None]) for word in words])
    found = np.bincount(np.asarray(values) @ [16, 4, 1], minlength=64) / 40_000
    np.testing.assert_allclose(found, expected, atol=0.006)
    assert not found[expected == 0].any()


def test_gaussian_draws_have_the_covariance_of_their_state():
    model = GaussianHMM(1, "full")
    model.startprob_, model.transmat_, model.means_ = [1.0], [[1.0]], np.array([[3.0, -1]])
    model.covars_ = [[[2.0, -1], [-1, 1]]]
    X = hmm.sample(KEY, hmm.from_hmmlearn(model), 20_000)
    np.testing.assert_allclose(np.mean(X, axis=0), [3, -1], atol=0.04)
    np.testing.assert_allclose(np.cov(X.T), [[2, -1], [-1, 1]], atol=0.06)


def test_the_initialiser_finds_separate_states_and_their_order():
    rng = np.random.default_rng(0)
    sequences = [np.repeat([1e4, 1e4 + 20], n) + rng.normal(size=2 * n) for n in range(10, 40)]
    theta = {name: np.asarray(x) for name, x in hmm.initialize(KEY, sequences, 2).items()}
    first = theta["initial"].argmax()
    np.testing.assert_allclose(theta["means"][[first, 1 - first], 0], [1e4, 1e4 + 20], atol=0.15)
    np.testing.assert_allclose(theta["log_scales"], 0, atol=0.1)
    np.testing.assert_allclose(np.exp(theta["transitions"][first, first]), 0.96, atol=0.01)
    emissions = hmm.initialize(KEY, [[0, 1], [3]], 2, num_symbols=4)["emissions"]
    assert emissions.shape == (2, 4) and not np.allclose(*emissions)


@pytest.mark.slow
def test_a_row_of_zeros_is_a_dead_end(precision):
    model = categorical()
    model.transmat_, model.emissionprob_ = np.diag([1.0, 1], k=1), np.eye(3, 4) * 0.6 + 0.1
    theta, sequences = hmm.from_hmmlearn(model), km.pad([[0, 1, 3], [0, 1, 2, 2]])
    both = jax.jit(jax.vmap(jax.value_and_grad(hmm.log_density), (None, 0)))
    values, scores = both(theta, sequences)
    np.testing.assert_allclose(values, [np.log(0.7 * 0.7 * 0.1), -np.inf], rtol=1e-6)
    expected = np.eye(4)[[0, 1, 3]] - model.emissionprob_
    np.testing.assert_allclose(scores["emissions"][0], expected, atol=1e-6)
    assert not scores["transitions"][0].any()


@pytest.mark.slow
def test_a_draw_cannot_pass_a_dead_end():
    model = gaussian()
    model.transmat_ = np.diag([1.0, 1], k=1)
    theta = hmm.from_hmmlearn(model)
    assert np.isfinite(hmm.sample(KEY, theta, 3)).all()
    with pytest.raises(ValueError, match="dead end"):
        hmm.sample(KEY, theta, 4)


def test_bad_input_is_named():
    theta = hmm.from_hmmlearn(gaussian())
    with pytest.raises(ValueError, match=r"shape \(length, 2\)"):
        hmm.log_density(theta, jnp.zeros((5, 1)))
    with pytest.raises(ValueError, match="theta needs"):
        hmm.log_density({**theta, "transitions": jnp.zeros(3)}, jnp.zeros((5, 2)))
    with pytest.raises(ValueError, match="symbol 7"):
        hmm.initialize(KEY, [[0, 7]], 2, num_symbols=4)
    with pytest.raises(ValueError, match="not fitted"):
        hmm.from_hmmlearn(GaussianHMM())
    with pytest.raises(TypeError, match="GMMHMM"):
        hmm.from_hmmlearn(GMMHMM())
