"""Batched solves, which deadlock in jaxlib 0.10 if several run at once on few cores."""

import subprocess
import sys
from pathlib import Path

import pytest

AT_ONCE = """
import jax, numpy as np, kmjax
rng = np.random.default_rng(0)
A, B = rng.normal(size=(2, 130, 11, 11)), rng.normal(size=(2, 130, 11, 77))
A = A @ A.mT + np.eye(11)
solvers = lambda A, B: jax.scipy.linalg.solve(A, B, assume_a="pos"), jax.numpy.linalg.solve
both = jax.jit(lambda A, B: [solve(c * A, c * B) for solve in solvers for c in (1, 3)])
for _ in range(50):
    found = jax.block_until_ready(both(A, B))
np.testing.assert_allclose(found, [np.linalg.solve(A, B)] * 4, atol=1e-4)
"""


@pytest.mark.slow
def test_several_batches_at_once_end():
    subprocess.run(
        [sys.executable, "-c", AT_ONCE], check=True, timeout=300, cwd=Path(__file__).parents[2]
    )
