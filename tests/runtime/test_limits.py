"""Work beyond memory or a stated size is refused before it is compiled."""

import subprocess
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import kmjax as km
from kmjax._runtime import limits, policy

pytestmark = pytest.mark.usefixtures("float32")
KEY = jax.random.key(0)
FEW, MANY, WIDE = np.ones((4, 2), "f4"), np.ones(10**5, "f4"), np.ones((2000, 100), "f4")
evidence = lambda k, X, **options: km.log_marginal_likelihood(k, X, np.ones(len(X)), 0.1, **options)
normal = lambda mean, x: -((x - mean) ** 2) / 2

REFUSED = {
    "power": lambda: km.gram(km.Linear() ** 10**9, FEW),
    "power in an objective": lambda: evidence(km.Linear() ** 10**9, FEW[:, 0]),
    "power of waves": lambda: km.features(km.random_features(km.RBF() ** 5000, KEY, 8), FEW),
    "degree": lambda: km.features(km.Linear() ** 5000, FEW),
    "coefficients": lambda: km.polynomial(km.RBF(), np.ones(10**5)),
    "gradient_gram": lambda: km.gradient_gram(km.RBF(), WIDE),
    "features": lambda: km.features(km.Linear() ** 5, WIDE),
    "features of a product": lambda: km.features(km.Cosine(), WIDE[:, :28]),
    "features under warp": lambda: km.gram(km.warp(km.RBF(), km.Linear() ** 5), WIDE),
    "distance": lambda: km.distance(km.RBF(), MANY),
    "nystrom": lambda: km.nystrom(km.RBF(), MANY, 10**5),
    "rank": lambda: km.solve(km.RBF(), MANY, MANY, 0.1, method=km.Iterative(rank=10**5)),
    "probes": lambda: evidence(km.RBF(), FEW, method=km.Iterative(probes=10**10)),
    "num_features": lambda: km.random_features(km.RBF(), KEY, 10**12),
    "random features": lambda: km.gram(km.random_features(km.RBF(), KEY, 10**8), WIDE),
    "project": lambda: km.gram(km.project(km.Linear(), KEY, 10**8), WIDE),
    "nodes": lambda: km.diag(km.Likelihood(normal, km.Nodes(MANY)), MANY),
    "scores": lambda: km.score(lambda w, x: x * w.sum(), MANY, MANY),
    "universe": lambda: km.indicators([{1}], range(10**10)),
}


@pytest.mark.parametrize("call", REFUSED.values(), ids=REFUSED)
def test_refused(call, monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 16e9)
    with pytest.raises(limits.TooLarge):
        call()


@pytest.mark.slow
def test_a_rank_above_the_number_of_points_is_no_burden():
    X = np.arange(3.0)
    assert_allclose(km.diag(km.nystrom(km.RBF(), X, 10**9), X), 1, atol=1e-5)


@pytest.mark.slow
def test_a_degree_too_high_to_list_takes_the_gram_route():
    X = np.array([[1.0, 0.0], [0.999, 0.04], [0.0, 1.0]])
    assert_allclose(km.matvec(km.Linear() ** 500, X, np.ones(3)), ((X @ X.T) ** 500).sum(1), 1e-3)


def test_a_range_of_nodes_is_refused_before_it_is_listed():
    with pytest.raises(ValueError, match="list of nodes"):
        km.Nodes(range(10**12))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_limit_on_the_address_space_is_a_quick_refusal():
    code = """
import resource, numpy as np, pytest, kmjax as km
resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9, 5 * 10**9))
with pytest.raises(ValueError, match="needs 10.0 GB"):
    km.gram(km.RBF(), np.arange(50_000.0))
assert km.gram(km.RBF(), np.arange(50.0)).trace() == 50
km._runtime.limits._memory = lambda: 1e12  # An allocation may fail although the guard passes.
with pytest.raises(RuntimeError, match="Out of memory"):
    km.gram(km.RBF(), np.arange(50_000.0)).block_until_ready()
"""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], check=True, cwd=root, timeout=120)


def test_the_guard_and_the_policy_follow_the_default_device(monkeypatch):
    stats = {"bytes_limit": 1e6}
    accelerator = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    devices = jax.local_devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices if backend else [accelerator])
    assert policy.policy() == policy.ACCELERATOR
    assert not limits.fits_in_memory((1000, 1000))
    for cpu in "cpu", devices[0]:
        with jax.default_device(cpu):
            assert policy.policy() == policy.CPU
            assert limits.fits_in_memory((1000, 1000))


@pytest.mark.slow
def test_a_gram_matrix_that_nearly_fills_the_memory_needs_little_more(monkeypatch):
    monkeypatch.setattr(limits, "_memory", lambda: 1.5 * 4 * 1013**2)
    monkeypatch.setattr(policy, "CPU", policy.CPU._replace(held_entries=40_000))
    X = np.random.default_rng(0).normal(size=(1013, 20)).astype("f4")
    gram = jax.jit(lambda a, X: km.gram(km.RBF(a) + km.Matern(9.0, 0.5) * km.Linear(), X))
    memory = gram.lower(4.0, X).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2
    squares = cdist(X, X, "sqeuclidean")
    K = np.exp(-squares / 32)
    assert_allclose(gram(4.0, X), K + np.exp(-np.sqrt(squares) / 9) * (X @ X.T), atol=1e-4)
    assert_allclose(jax.grad(lambda a: gram(a, X).sum())(4.0), np.sum(K * squares) / 64, 1e-4)
