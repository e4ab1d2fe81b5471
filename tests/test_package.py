"""The package as a whole: what it imports, its docstrings, pickles, and the demo."""

import functools
import importlib
import inspect
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kmjax as km
from kmjax.models import hmm

IN_A_NEW_PROCESS = """
import pickle, sys, jax, kmjax
assert not {"matplotlib", "numpyro", "pandas", "polars", "sklearn"} & set(sys.modules)
assert not jax.config.jax_enable_x64
grams = [kmjax.gram(*pair) for pair in pickle.load(sys.stdin.buffer)]
pickle.dump(grams, sys.stdout.buffer)
"""


@pytest.mark.slow
def test_a_new_process_imports_no_extra_and_reads_pickles(float32):
    key, sequences = jax.random.key(0), km.pad([[0, 1, 1], [1, 0]])
    theta = hmm.initialize(key, sequences, 1, num_symbols=2)
    source = km.Sampled(hmm.sampler(sequences), key, 100)
    network = eqx.nn.MLP(2, 2, 3, 1, jnp.tanh, jax.nn.relu, key=key)
    shifted = km.FeatureMap(functools.partial(jnp.add, np.ones(2)))
    pairs = [
        (km.Fisher(hmm.log_density, theta, source), sequences),
        (km.Positive(2.0) * km.warp(km.Matern(), network) + shifted, np.eye(2)),
    ]
    run = subprocess.run(
        [sys.executable, "-c", IN_A_NEW_PROCESS],
        input=pickle.dumps(pairs),
        capture_output=True,
        cwd=Path(__file__).parents[1],
    )
    assert run.returncode == 0, run.stderr.decode()
    for found, pair in zip(pickle.loads(run.stdout), pairs, strict=True):
        assert_array_equal(found, km.gram(*pair))


@pytest.mark.parametrize(
    ("extra", "library"), [("plot", "matplotlib"), ("sklearn", "sklearn.base")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, extra, library):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"kmjax.{extra}", raising=False)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        importlib.import_module(f"kmjax.{extra}")


@pytest.mark.parametrize(
    "name", ["", ".models.gmm", ".models.hmm", ".plot", ".sklearn", ".testing"]
)
def test_every_public_name_has_a_docstring(name):
    module = importlib.import_module(f"kmjax{name}")
    assert module.__all__
    for public in module.__all__:
        doc = inspect.cleandoc(getattr(module, public).__doc__ or "")
        assert doc and not doc.startswith(f"{public}("), public


@pytest.mark.slow
def test_the_demo_beats_the_published_accuracy(float32, capsys):
    runpy.run_module("kmjax.demo", run_name="__main__")
    figures = re.findall(r"accuracy ([\d.]+)%, log-loss ([\d.]+)", capsys.readouterr().out)
    assert len(figures) == 2
    assert all(float(accuracy) >= 97 and float(loss) < 0.15 for accuracy, loss in figures)
