"""A new kernel sees today's code, and an unchanged function is not traced again."""

import dataclasses
import functools
import pickle
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kmjax as km
from kmjax._runtime.fingerprints import fingerprint

X = np.array([1.0, 2.0])
pytestmark = pytest.mark.usefixtures("float32")


def notebook(cell):
    """The globals that a cell leaves behind. Its functions have no source file."""
    names = {"jax": jax, "jnp": jnp, "np": np, "km": km, "eqx": eqx, "__name__": "__main__"}
    names |= {"functools": functools, "dataclasses": dataclasses, "types": types}
    exec(cell, names)
    return names


# Each `phi` doubles a point, and triples it after the change.
CHANGES = {
    "global": ("c = 2\nphi = lambda x: c * x", "c = 3"),
    "helper": ("h = lambda x: 2 * x\nphi = lambda x: h(x)", "h = lambda x: 3 * x"),
    "jitted helper": ("c = 2\nh = jax.jit(lambda x: c * x)\nphi = lambda x: h(x)", "c = 3"),
    "module": (
        "c = 2\nclass M(eqx.Module):\n def __call__(self, x): return c * x\nphi = M()",
        "c = 3",
    ),
    "cell": (
        "def make():\n c = 2\n def change():\n  nonlocal c; c = 3\n"
        " return (lambda x: c * x), change\nphi, change = make()",
        "change()",
    ),
    "array": ("c = np.full(10**5, 2.0)\nphi = lambda x: c[777] * x", "c[777] = 3"),
    "JAX array": ("c = jnp.array(2.0)\nphi = lambda x: c * x", "c = c + 0.5; c = c + 0.5"),
    "dict": ("c = {'a': [2]}\nphi = lambda x: c['a'][0] * x", "c['a'][0] = 3"),
    "default": ("c = [2]\nphi = lambda x, c=c: c[0] * x", "c[0] = 3"),
    "nested": ("c = 2\nphi = lambda x: sum(c * x for _ in [0])", "c = 3"),
    "stored": ("c = 2\ndef phi(x):\n out = {}; out[0] = c * x; return out[0]", "c = 3"),
    "namespace": ("c = types.SimpleNamespace(a=2)\nphi = lambda x: getattr(c, 'a') * x", "c.a = 3"),
    "class attribute": ("class C: a = 2\nphi = lambda x: C.a * x", "C.a = 3"),
    "method": (
        "class C:\n def f(self, x): return 2 * x\nc = C()\nphi = lambda x: c.f(x)",
        "C.f = lambda self, x: 3 * x",
    ),
    "bound method": (
        "class C:\n def __init__(self): self.a = 2\n def f(self, x): return self.a * x\n"
        "c = C()\nphi = c.f",
        "c.a = 3",
    ),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass C:\n a: int\n"
        " def __call__(self, x): return self.a * x\nphi = C(2)",
        "phi.a = 3",
    ),
    "partial": ("c = 2\nphi = functools.partial(lambda w, x: c * w * x, 1.0)", "c = 3"),
    "JAX partial": ("c = 2\nphi = jax.tree_util.Partial(lambda w, x: c * w * x, 1.0)", "c = 3"),
    "static field": (
        "c = 2\nclass M(eqx.Module):\n f: object = eqx.field(static=True)\n"
        " def __call__(self, x): return self.f(x)\nphi = M(lambda x: c * x)",
        "c = 3",
    ),
    "own module": (
        "m = types.ModuleType('mine'); m.c = 2\nphi = lambda x: m.c * x",
        "m.c = 3",
    ),
    "grad": ("c = 2\nphi = jax.grad(lambda x: c * x * x / 2)", "c = 3"),
    "filter_jit": ("c = 2\nphi = eqx.filter_jit(lambda x: c * x)", "c = 3"),
    "scan": (
        "c = 2\nstep = lambda x, _: (c * x, None)\n"
        "phi = lambda x: jax.lax.scan(step, x, length=1)[0]",
        "c = 3",
    ),
}


@pytest.mark.parametrize(("cell", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(cell, change):
    names = notebook(cell)
    own_jit = jax.jit(lambda k: km.diag(k, X))
    build = lambda: km.FeatureMap(names["phi"])
    assert_allclose(own_jit(build()), 4 * X**2)
    assert jax.tree.structure(build()) == jax.tree.structure(build())
    exec(change, names)
    assert_allclose(own_jit(build()), 9 * X**2)


TALLIES = [
    "t = []\ndef phi(x): t.append(1); return x",
    "t = []\nphi = lambda x: t.append(1) or x",
    "t = [0]\ndef phi(x): t[0] += 1; return x",
    "t = [0]\ndef phi(x, t=t): t[0] = t[0] + 1; return x",
    "t = {'n': 0, 'c': 1}\ndef phi(x): t['n'] += 1; return t['c'] * x",
    "t = {}\ndef phi(x): t['n'] = t.get('n', 0) + 1; return x",
    "n = 0\ndef phi(x):\n global n; n += 1; return x",
    "def make():\n n = 0\n def phi(x):\n  nonlocal n; n = n + 1; return x\n return phi\n"
    "phi = make()",
    "def phi(x): phi.n += 1; return x\nphi.n = 0",
    "class C:\n n = 0\n def __call__(self, x): type(self).n += 1; return x\nphi = C()",
    "class C:\n n = 0\n def __call__(self, x): self.n += 1; return x\nphi = C()",
    "class C:\n def __init__(self): self.t = []\n def f(self, x): self.t.append(x); return x\n"
    "phi = C().f",
    "import itertools\nt = itertools.count()\ndef phi(x): next(t); return x",
    "import logging\nlog = logging.getLogger('a')\ndef phi(x): log.debug('hello'); return x",
    "from unittest.mock import Mock\nm = Mock()\ndef phi(x): m(); return x",
]


@pytest.mark.parametrize("cell", TALLIES)
def test_state_that_is_only_written_is_no_change(cell):
    phi = notebook(cell)["phi"]
    before = fingerprint(phi)
    phi(1.0)
    assert fingerprint(phi) == before


def test_new_hyperparameters_do_not_trace_again():
    traces = []

    def phi(x):
        traces.append(1)
        return x

    class Own(km.Kernel):
        scale: jax.Array = km.positive_field()

        def evaluate(self, s, t):
            traces.append(1)
            return self.scale * s * t

    km.gram(km.warp(Own(1.0), phi), X)
    first = len(traces)
    assert_allclose(km.gram(km.warp(Own(2.0), phi), X), 2 * np.outer(X, X))
    assert len(traces) == first


def test_a_subclass_and_a_tie():
    names = notebook(
        "c = 2\nclass Own(km.Kernel):\n def evaluate(self, s, t): return c * s * t\n"
        "build = lambda p: c * p * km.Linear()"
    )
    own_jit = jax.jit(lambda k: km.diag(k, X))
    for names["c"] in (2, 3):
        assert_allclose(own_jit(names["Own"]()), names["c"] * X**2)
        assert_allclose(km.diag(km.tie(names["build"], 1.0), X), names["c"] * X**2)


def test_a_log_density_and_a_network_in_theta():
    names = notebook(
        "c = d = 1\nclass Net(eqx.Module):\n w: jax.Array\n"
        " def __call__(self, x): return d * self.w * x\nlog_p = lambda net, x: c * net(x)"
    )
    net = names["Net"](jnp.ones(()))
    for names["c"], names["d"] in (1, 1), (2, 1), (2, 3):
        assert_allclose(km.score(names["log_p"], net, X).w, names["c"] * names["d"] * X)


def test_a_change_that_is_undone():
    names = notebook("c = 2\nphi = lambda x: c * x")
    old = km.FeatureMap(names["phi"])
    names["c"] = 3
    km.diag(old, X)
    names["c"] = 2
    assert_allclose(km.diag(km.FeatureMap(names["phi"]), X), 4 * X**2)


def test_an_import_inside_the_function(monkeypatch):
    module = types.ModuleType("my_constants")
    monkeypatch.setitem(sys.modules, "my_constants", module)
    phi = notebook("def phi(x):\n from my_constants import c\n return c * x")["phi"]
    module.c = 2
    before = fingerprint(phi)
    module.c = 3
    assert fingerprint(phi) != before


def test_a_pickle_has_the_same_structure():
    k = km.weight(km.warp(km.RBF(), jnp.tanh), jax.nn.softplus)
    assert jax.tree.structure(pickle.loads(pickle.dumps(k))) == jax.tree.structure(k)
