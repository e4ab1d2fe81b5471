"""Who is speaking? From a log-density to a Fisher kernel's classifier, on recorded vowels."""

import time
from typing import Any

import jax
import numpy as np

import kmjax as km
from kmjax.demo import load_vowels
from kmjax.models import hmm

START = time.perf_counter()


def say(text: str) -> None:
    print(f"[{time.perf_counter() - START:4.0f} s] {text}", flush=True)


def learn(kernel: km.Kernel, X: km.Padded, speakers: np.ndarray) -> Any:
    """The classifier whose kernel has the greatest evidence on the training set."""
    loss = lambda k: -km.log_marginal_likelihood(k, X, speakers, likelihood="categorical")
    result = km.fit(loss, kernel, tolerance=1e-4)
    scales = ", ".join(f"{row.value:.3g}" for row in km.hyperparameters(result.params))
    say(f"  evidence {-result.loss:.1f}, at a scale of {scales}")
    return km.classify(result.params, X, speakers)


def main() -> None:
    utterances, speakers = load_vowels("train")
    X = km.pad(utterances)
    start_key, sample_key = jax.random.split(jax.random.key(0))

    say(f"Fitting one hidden Markov model to {len(utterances)} utterances, without their labels")
    loss = lambda theta: -jax.vmap(hmm.log_density, (None, 0))(theta, X).mean()
    theta = km.fit(loss, hmm.initialize(start_key, X, num_states=2)).params

    # An utterance of any length becomes its score: how it would move the means of the states. The
    # information of the model's own draws puts all directions on one scale. The training evidence
    # chose this form: a third state, the other parameters, or a score of unit length all lower it.
    say("Building the Fisher kernel from the model's log-density")
    log_density = lambda means, x: hmm.log_density(theta | {"means": means}, x)
    sampler = hmm.sampler(X)
    draws = km.Sampled(lambda key, means: sampler(key, theta | {"means": means}), sample_key)
    per_frame = lambda x: 1 / x.mask.sum()
    fisher = km.freeze(km.weight(km.Fisher(log_density, theta["means"], draws), per_frame))

    say("Learning a classifier with that kernel alone")
    classifiers = {"Fisher kernel": learn(100.0 * fisher, X, speakers)}

    say("Adding a mean embedding, which compares the frames whatever their order")
    frames = np.concatenate(utterances)
    bags = km.mean_embedding(km.nystrom(km.RBF(km.median_distance(frames)), frames, rank=100))
    classifiers["with the frames"] = learn(100.0 * fisher + 100.0 * km.freeze(bags), X, speakers)

    utterances, truth = load_vowels("test")
    X, rows = km.pad(utterances), np.arange(len(truth))
    say(f"Identifying the speakers of {len(truth)} test utterances (published accuracy: 96.2%)")
    for name, classifier in classifiers.items():
        at_mode = -np.log(classifier.probabilities(X, average=False)[rows, truth]).mean()
        averaged = -np.log(classifier.probabilities(X)[rows, truth]).mean()
        say(
            f"  {name}: accuracy {np.mean(classifier.predict(X) == truth):.1%}, log-loss "
            f"{at_mode:.3f} at the posterior's mode and {averaged:.3f} averaged over it"
        )


if __name__ == "__main__":
    main()
