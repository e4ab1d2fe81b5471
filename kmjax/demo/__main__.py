"""Who is speaking? From a log-density to a learned Fisher kernel, on recorded vowels."""

import time

import jax
import numpy as np

import kmjax as km
from kmjax.demo import load_vowels
from kmjax.models import hmm

START = time.perf_counter()


def say(text: str) -> None:
    print(f"[{time.perf_counter() - START:4.0f} s] {text}", flush=True)


def main() -> None:
    utterances, speakers = load_vowels("train")
    X = km.pad(utterances)
    y = np.eye(9)[speakers] - 1 / 9
    start_key, sample_key = jax.random.split(jax.random.key(0))

    say(f"Fitting one hidden Markov model to {len(utterances)} utterances, without their labels")
    log_densities = jax.vmap(hmm.log_density, (None, 0))
    theta = hmm.initialize(start_key, X, num_states=3)
    theta = km.fit(lambda theta: -log_densities(theta, X).mean(), theta, steps=100).params

    # An utterance of any length becomes its score: how it would change the model. The information
    # of the model's own draws puts all directions on one scale. `freeze` computes it once.
    say("Building the Fisher kernel from the model's log-density")
    information = km.Sampled(hmm.sampler(X), sample_key)
    fisher = km.freeze(km.Fisher(hmm.log_density, theta, information))

    # An RBF on the direction of the whitened score. On the training set, dropping the score's
    # length raises the marginal likelihood by 500, and more than 3 states lower it.
    say("Learning the scale, the lengthscale and the noise by gradient")
    kernel = 0.1 * km.warp(km.RBF(), km.normalize(fisher))
    params = {"kernel": kernel, "noise": km.Bounded(0.01, 1e-5, 1)}
    loss = lambda p: -km.log_marginal_likelihood(p["kernel"], X, y, noise=p["noise"])
    params = km.fit(loss, params).params
    learned = (row for row in km.hyperparameters(params) if row.trained)
    say(", ".join(f"{row.name} = {row.value:.3g}" for row in learned))

    test_utterances, truth = load_vowels("test")
    say(f"Identifying the speakers of {len(truth)} test utterances")
    regression = km.regress(params["kernel"], X, y, noise=params["noise"])
    guesses = regression.mean(km.pad(test_utterances)).argmax(axis=1)
    say(f"Test accuracy: {np.mean(guesses == truth):.1%} (published, for five-state HMMs: 96.2%)")


if __name__ == "__main__":
    main()
