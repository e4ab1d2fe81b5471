"""Each kind of stored value with each kind of batch comes back as it was, or `like` is refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
KEY = jax.random.key(0)


def numbers(seed):
    return np.random.default_rng(seed).normal(size=(9, 2))


def frame(X):
    whole = (X[:, 0] > 0).astype(int)
    return pd.DataFrame({"a": X[:, 0], "n": whole, "b": X[:, 1]})


def sequences(X):
    return [np.tile(x, (1 + i % 3, 1)) for i, x in enumerate(X)]


# Each kind of batch is made from an (n, 2) array, and has a map from a point to two numbers.
summed = lambda s: s.mask @ s.values
BATCHES = {
    "array": (lambda X: X, lambda x: x),
    "frame": (frame, lambda x: x[::2] + x[1]),
    "tuple": (lambda X: (np.float32(X[:, 0]), {"u": X[:, 1]}), lambda x: jnp.r_[x[0], x[1]["u"]]),
    "padded": (lambda X: km.pad(sequences(X)), summed),
    "padded frames": (lambda X: km.pad(map(pd.DataFrame, sequences(X))), summed),
}
normal = lambda phi: lambda theta, x: -jnp.sum((phi(x) - theta) ** 2) / 2
logit = lambda phi: lambda w, z: jax.nn.log_sigmoid((2 * z[1] - 1) * (phi(z[0]) @ w))
rbf = lambda phi, a: km.warp(km.RBF(3 * a), phi)
TARGETS, LABELS = numbers(2)[:, 0], np.arange(9) % 2

KERNELS = {
    "empirical": lambda X, phi, a: km.Fisher(normal(phi), np.full(2, a), km.Empirical(X)),
    "conditional": lambda X, phi, a: km.Fisher(
        logit(phi), np.full(2, a / 9), km.Conditional(X, km.Finite([0, 1]))
    ),
    "observed": lambda X, phi, a: km.Fisher(normal(phi), np.full(2, a), km.Observed(X)),
    "nystrom": lambda X, phi, a: km.nystrom(rbf(phi, a), X, 4),
}
POSTERIORS = {
    "regression": lambda k, X: km.regress(k, X, TARGETS, 0.1),
    "iterative": lambda k, X: km.regress(k, X, TARGETS, 0.1, method=km.Iterative(rank=4)),
    "inducing": lambda k, X: km.regress(k, X, TARGETS, 0.1, mean=0.3, method=km.Inducing(4)),
    "classes": lambda k, X: km.classify(k, X, list("abcabcaab")),
    "counts": lambda k, X: km.regress(
        k, X, LABELS, likelihood=lambda f, y: poisson.logpmf(y, jnp.exp(f))
    ),
}


def cases(kinds, quick=()):
    slow = lambda *case: () if case in quick else pytest.mark.slow
    return [pytest.param(x, y, marks=slow(x, y)) for x in kinds for y in BATCHES]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "stored.npz"


@pytest.mark.parametrize(("kind", "batch"), cases(KERNELS, [("nystrom", "frame")]))
def test_kernels(kind, batch, path):
    make, phi = BATCHES[batch]
    k, like = (KERNELS[kind](make(numbers(seed)), phi, 1.0 + seed) for seed in (0, 1))
    new = (make(numbers(3)), LABELS) if kind == "conditional" else make(numbers(3))
    truth = km.gram(k, new)
    for saved in k, km.freeze(k):
        km.save(path, saved)
        loaded = km.load(path, like)
        assert_allclose(km.gram(loaded, new), truth, atol=1e-5 * truth.max())
        km.save(path, loaded)
        assert_allclose(km.gram(km.load(path, saved), new), truth, atol=1e-5 * truth.max())
    with pytest.raises(ValueError, match="functions has changed"):
        km.load(path, KERNELS[kind](make(numbers(0)), lambda x: 1.1 * phi(x), 1.0))


@pytest.mark.parametrize(("kind", "batch"), cases(POSTERIORS))
def test_posteriors(kind, batch, path):
    make, phi = BATCHES[batch]
    posterior, new = POSTERIORS[kind](rbf(phi, 1.0), make(numbers(0))), make(numbers(3))
    km.save(path, posterior)
    loaded = km.load(path, rbf(phi, 2.0))
    assert_allclose(loaded.mean(new), posterior.mean(new), atol=1e-4)
    assert_allclose(loaded.variance(new), posterior.variance(new), atol=1e-4)
    with pytest.raises(ValueError, match="has changed"):
        km.load(path, rbf(lambda x: 1.1 * phi(x), 1.0))


draws = km.Sampled(lambda key, mean: mean + jax.random.normal(key), KEY, 2000)
given_x = lambda c: lambda w, z: norm.logpdf(z[1], w * z[0], c)
# Each case is a function of a constant that a log-density closes over.
CONSTANTS = {
    "continuous": lambda c: km.Fisher(lambda m, x: norm.logpdf(x, m, c), 0.0, km.Continuous()),
    "counts": lambda c: km.Fisher(lambda t, x: poisson.logpmf(x, jnp.exp(c * t)), 0.0, km.Counts()),
    "sampled": lambda c: km.Fisher(lambda m, x: norm.logpdf(x, c * m), 0.0, draws),
    "conditional": lambda c: km.Fisher(given_x(c), 0.0, km.Conditional(TARGETS, km.Continuous())),
}


@pytest.mark.slow
@pytest.mark.parametrize("build", CONSTANTS.values(), ids=CONSTANTS)
def test_a_frozen_information_refuses_another_constant(build, path):
    km.save(path, frozen := km.freeze(build(1.0)))
    for x64 in False, True:
        with jax.enable_x64(x64):
            loaded = km.load(path, build(1.0))
            with pytest.raises(ValueError, match="functions has changed"):
                km.load(path, build(1.05))
        assert_allclose(km.information(loaded), km.information(frozen), 1e-6)


@dataclasses.dataclass(frozen=True)
class Options:
    power: int


class WithOptions(km.Kernel):
    options: Options = dataclasses.field(metadata={"static": True})

    def evaluate(self, s, t):
        return (s @ t) ** self.options.power


empirical = lambda X: km.Fisher(normal(lambda x: x), 0.0, km.Empirical(X))
part = lambda key: km.select(km.RBF(), key)


@pytest.mark.parametrize(
    ("saved", "like"),
    [
        (part(slice(2)), part(slice(1, 3))),
        (part(slice(2)), part(0)),
        (part([0, 1]), part(slice(1, 3))),
        (WithOptions(Options(2)), WithOptions(Options(3))),
        (empirical(frame(numbers(0))), empirical(frame(numbers(0))[["b", "n", "a"]])),
        tuple(km.change_point(km.RBF(), km.RBF(), 0.0, column=column) for column in (None, 1)),
    ],
)
def test_other_settings_are_refused(saved, like, path):
    km.save(path, saved)
    km.load(path, saved)
    with pytest.raises(ValueError, match="does not match like"):
        km.load(path, like)


def test_an_integer_that_does_not_fit_is_refused(path):
    km.save(path, {"step": np.int64(2**40)})
    with pytest.raises(ValueError, match=f"holds {2**40}, which int32 cannot"):
        km.load(path, {"step": jnp.zeros((), int)})


@pytest.mark.slow
def test_a_frame_with_columns_that_are_not_used(path):
    table = lambda seed: frame(numbers(seed)).assign(name="text", time=1_700_000_000_000 + LABELS)
    build = lambda seed: km.nystrom(km.select(km.RBF(), ["b", "time"]), table(seed), 4)
    for saved in build(0), km.freeze(build(0)):
        km.save(path, saved)
        assert_allclose(km.gram(km.load(path, build(1)), table(2)), km.gram(saved, table(2)), 1e-5)
