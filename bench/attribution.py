"""How well each structure predicts retraining: the linear datamodeling score, on the digits.

A small transformer is trained again on random halves of its data. A kernel predicts how a query
fares under each half by the sum of `K(query, x)` over that half. The score is the rank correlation
between that prediction and the query's true margin, averaged over the queries. Every run starts
from the same weights, and draws its own batches.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import rankdata

import kmjax as km

# An image is a sequence of its 8 rows.
ROWS, WIDTH, HEADS, CLASSES = 8, 32, 2, 10
TRAINING, TUNING, TESTING = 1000, 100, 200
EPOCHS, BATCH, LEARNING_RATE = 30, 50, 3e-3
# The runs on each half, whose mean margin has less of the noise of training.
REPEATS = 3
# The number of models that one `vmap` trains.
GROUP = 8
# The dampings to choose from, as shares of the mean diagonal entry of the information.
SHARES = 0.0001, 0.001, 0.01, 0.1, 1.0, 10.0, 100.0
RESAMPLES = 1000


def initial_weights():
    rng = np.random.default_rng(0)
    shapes = {
        "embedding": (8, WIDTH),
        "positions": (ROWS, WIDTH),
        "attention": (WIDTH, 3 * WIDTH),
        "mixing": (WIDTH, WIDTH),
        "up": (WIDTH, 2 * WIDTH),
        "down": (2 * WIDTH, WIDTH),
        "output": (WIDTH, CLASSES),
    }
    return {name: rng.standard_normal(s, np.float32) / s[0] ** 0.5 for name, s in shapes.items()}


def logits(theta, image):
    x = image @ theta["embedding"] + theta["positions"]
    joined = (jax.nn.standardize(x) @ theta["attention"]).reshape(ROWS, 3 * HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.split(joined, 3, axis=1))
    x += mixed.reshape(ROWS, WIDTH) @ theta["mixing"]
    x += jax.nn.gelu(jax.nn.standardize(x) @ theta["up"]) @ theta["down"]
    return jax.nn.standardize(x).mean(axis=0) @ theta["output"]


def log_density(theta, point):
    return jax.nn.log_softmax(logits(theta, point[0]))[point[1]]


def margin(theta, point):
    """The log-odds of the right label, which rise with its log-probability and do not saturate."""
    values, label = logits(theta, point[0]), point[1]
    return values[label] - jax.nn.logsumexp(values.at[label].set(-jnp.inf))


margins = jax.vmap(margin, (None, 0))


def take(points, rows):
    return jax.tree.map(lambda x: x[rows], points)


def digits():
    """The training points, and the queries: first those for tuning, then those for testing."""
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    points = jnp.asarray(data.images / 16, jnp.float32), jnp.asarray(data.target)
    return take(points, order[:TRAINING]), take(points, order[TRAINING:][: TUNING + TESTING])


def batches(rng, rows):
    """The rows of each step of training, in a new order for each epoch."""
    return rng.permuted(np.tile(rows, (EPOCHS, 1)), axis=1).reshape(-1, BATCH)


@jax.jit
def train(X, steps):
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(LEARNING_RATE, len(steps)), weight_decay=0.1
    )
    loss = lambda theta, rows: -jax.vmap(log_density, (None, 0))(theta, take(X, rows)).mean()

    def step(carry, rows):
        theta, state = carry
        updates, state = optimizer.update(jax.grad(loss)(theta, rows), state, theta)
        return (optax.apply_updates(theta, updates), state), None

    theta = initial_weights()
    return jax.lax.scan(step, (theta, optimizer.init(theta)), steps)[0][0]


def retrain(X, queries, count):
    """Which points each of `count` halves holds, and the queries' mean margins after it."""
    rng = np.random.default_rng(1)
    halves = rng.permuted(np.tile(np.arange(TRAINING) % 2, (count, 1)), axis=1)
    steps = np.stack(
        [batches(rng, np.flatnonzero(half)) for half in halves.repeat(REPEATS, axis=0)]
    )
    outcome = lambda steps: margins(train(X, steps), queries)
    found = np.asarray(jax.lax.map(outcome, steps, batch_size=GROUP))
    return halves, found.reshape(count, REPEATS, -1).mean(axis=1)


def correlations(predicted, observed):
    """Spearman's correlation over the halves, for each query."""
    a, b = (x - x.mean(axis=0) for x in (rankdata(predicted, axis=0), rankdata(observed, axis=0)))
    return (a * b).sum(axis=0) / np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0))


def bootstrap(predicted, observed):
    """The score with both halves and queries resampled, in the same way at every call."""
    rng = np.random.default_rng(2)
    picks = (np.ix_(*(rng.integers(n, size=n) for n in observed.shape)) for _ in range(RESAMPLES))
    return np.array([correlations(predicted[at], observed[at]).mean() for at in picks])


def interval(values):
    return "{:6.3f} to {:6.3f}".format(*np.quantile(values, [0.025, 0.975]))


def grams(theta, X, queries, structure):
    """The kernel between the training points and the queries, for each damping that it accepts."""
    if structure == "Identity":
        return {"none": km.gram(km.Fisher(log_density, theta, km.Identity()), X, queries)}
    found = {}
    for share in SHARES:
        options = {"structure": structure, "damping": km.Relative(share)}
        k = km.Fisher(log_density, theta, km.Empirical(X), **options)
        try:
            found[f"Relative({share:g})"] = km.gram(k, X, queries)
        except ValueError as refusal:
            print(f"  {structure} refused Relative({share:g}): {refusal}", flush=True)
    return found


def main(count=96, structures=("Identity", "diagonal", "kronecker", "full")):
    X, queries = digits()
    theta = train(X, batches(np.random.default_rng(0), np.arange(TRAINING)))
    accuracy = np.mean(jax.vmap(logits, (None, 0))(theta, queries[0]).argmax(axis=1) == queries[1])
    start = time.perf_counter()
    halves, observed = retrain(X, queries, count)
    print(
        f"\nLinear datamodeling score of the empirical Fisher: a transformer of "
        f"{optax.tree.size(theta):,} weights, {accuracy:.1%} right on held-out digits\n"
        f"  {count} halves of {TRAINING:,} images, each trained {REPEATS} times, in "
        f"{time.perf_counter() - start:.0f} s\n"
        f"  damping chosen on {TUNING} queries, score on {TESTING} others, with 95% intervals",
        flush=True,
    )
    tuning, testing = np.hsplit(observed, [TUNING])
    scores, resampled = {}, {}
    for structure in structures:
        start = time.perf_counter()
        found = grams(theta, X, queries, structure)
        predictions = {
            name: np.hsplit(halves @ np.asarray(K), [TUNING]) for name, K in found.items()
        }
        if not predictions:
            continue
        seconds = time.perf_counter() - start
        damping = max(
            predictions, key=lambda name: correlations(predictions[name][0], tuning).mean()
        )
        scores[structure] = correlations(predictions[damping][1], testing).mean()
        resampled[structure] = bootstrap(predictions[damping][1], testing)
        print(
            f"  {structure:<10} {scores[structure]:6.3f}  ({interval(resampled[structure])})   "
            f"damping {damping:<15} {len(found)} tried in {seconds:.0f} s",
            flush=True,
        )
    best = max(scores, key=scores.get)
    for structure in scores:
        if structure != best:
            lead = resampled[best] - resampled[structure]
            print(
                f"  {best} less {structure}: {scores[best] - scores[structure]:.3f}  "
                f"({interval(lead)})"
            )
