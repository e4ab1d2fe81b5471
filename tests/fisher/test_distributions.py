"""Fisher kernels of NumPyro distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

import kmjax as km

from_distribution = km.Fisher.from_distribution


@pytest.mark.parametrize(
    ("build", "support"),
    [
        (dist.Normal, km.Continuous()),
        (dist.Gamma, km.Continuous(0)),
        (lambda t: dist.Beta(t, t), km.Continuous(0, 1)),
        (lambda t: dist.Pareto(2.0, t), km.Continuous(2)),
        (lambda t: dist.TruncatedNormal(t, low=-1, high=3), km.Continuous(-1, 3)),
        (lambda t: dist.Uniform(0, t), km.Continuous(0)),
        (dist.Poisson, km.Counts()),
        (dist.Bernoulli, km.Finite([0, 1])),
        (lambda t: dist.Binomial(7, t), km.Finite(range(8))),
    ],
)
def test_the_support_is_read_from_the_distribution(build, support):
    found = from_distribution(build, km.Positive(0.5)).information
    assert jax.tree.structure(found) == jax.tree.structure(support)
    assert_allclose(found.example(), support.example())


def test_scalar_supports_are_exact():
    k = from_distribution(lambda t: dist.Exponential(t["rate"]), {"rate": km.Positive(2)})
    assert_allclose(k(1.0, 3.0), 5, rtol=1e-12)
    k = from_distribution(lambda t: dist.Categorical(logits=t), np.zeros(3))
    assert_allclose(km.gram(k, [0, 1, 2]), 3 * np.eye(3) - 1)


def test_vectors_are_sampled():
    build = lambda mean: dist.Normal(mean, jnp.array([1, 2, 0.5, 1])).to_event(1)
    with pytest.raises(ValueError, match="needs a key"):
        from_distribution(build, np.zeros(4))
    k = from_distribution(build, np.zeros(4), jax.random.key(0), structure="diagonal")
    assert_allclose(km.information(k), np.diag([1, 0.25, 4, 1]), rtol=0.05)


def test_build_must_give_a_distribution():
    with pytest.raises(TypeError, match="NumPyro distribution"):
        from_distribution(lambda t: t, 1.0)
