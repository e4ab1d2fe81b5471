"""A function means what it did when its kernel was built, and equal code compiles once."""

import dataclasses
import functools
import pickle
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import kmjax as km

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
    "getattr": ("class C: s = 2\nphi = lambda x: getattr(C, 's') * x", "C.s = 3"),
    "vars": (
        "c = types.SimpleNamespace(a=2)\nphi = lambda x: (lambda a: a * x)(**vars(c))",
        "c.a = 3",
    ),
    "environment": (
        "import os\nos.environ['KMJAX_S'] = '2'\nphi = lambda x: int(os.environ['KMJAX_S']) * x",
        "os.environ['KMJAX_S'] = '3'",
    ),
    "timedelta": (
        "from datetime import timedelta\nc = timedelta(2)\nphi = lambda x: c.days * x",
        "c = timedelta(3)",
    ),
    "series": ("import pandas\nc = pandas.Series([2.0])\nphi = lambda x: c[0] * x", "c[0] = 3"),
    "schedule": (
        "import optax\nc = optax.constant_schedule(2)\nphi = lambda x: c(0) * x",
        "c = optax.constant_schedule(3)",
    ),
    "whole array": ("c = np.full(1, 2.0)\nphi = lambda x: x * c", "c[0] = 3"),
    "array in an object": (
        "c = {'a': np.full(1, 2.0)}\nphi = lambda x: x * c['a']",
        "c['a'][0] = 3",
    ),
    "scan": (
        "c = 2\nstep = lambda x, _: (c * x, None)\n"
        "phi = lambda x: jax.lax.scan(step, x, length=1)[0]",
        "c = 3",
    ),
}


@pytest.mark.parametrize(("cell", "change"), CHANGES.values(), ids=CHANGES)
def test_a_new_kernel_sees_a_change_and_an_old_one_does_not(cell, change):
    names = notebook(cell)
    build = lambda: km.FeatureMap(names["phi"])
    old = build()
    assert_allclose(km.diag(old, np.float32(X)), 4 * X**2)
    assert jax.tree.structure(build()) == jax.tree.structure(old)
    exec(change, names)
    assert_allclose(km.diag(build(), np.float32(X)), 9 * X**2)
    assert_allclose(km.diag(old, np.float32([1, 2, 3])), [4, 16, 36])


def test_kernels_built_in_a_loop():
    class Own(km.Kernel):
        def evaluate(self, a, b):
            return s * s * a * b

    helper, built, weights = lambda x: s * x, [], np.zeros(1)
    for s in 1.0, 3.0:
        weights[:] = s
        built.append(
            [
                km.FeatureMap(lambda x: s * x),  # noqa: B023
                km.FeatureMap(lambda x: weights * x),
                km.warp(km.Linear(), lambda x: helper(x)),
                km.Fisher(lambda w, x: w * s * x, 0.0, km.Identity()),  # noqa: B023
                km.tie(lambda p: p * km.FeatureMap(lambda x: s * x), 1.0),  # noqa: B023
                Own(),
            ]
        )
    assert_allclose([[k(1, 1) for k in kernels] for kernels in built], [[1] * 6, [9] * 6])
    assert_allclose([(a + b)(1, 1) for a, b in zip(*built, strict=True)], 10)
    posteriors = [km.regress(km.FeatureMap(lambda x: c * x), [1], [1], 1) for c in (1, 3)]  # noqa: B023
    assert_allclose([p.mean([1])[0] for p in posteriors], [0.5, 0.9], rtol=1e-6)


def test_a_long_sum_of_one_function_with_other_constants():
    kernels = []
    for i in range(20):
        weights = np.full(2, i + 0.1)
        kernels.append(km.FeatureMap(lambda x: weights * x))  # noqa: B023
    assert_allclose(km.diag(sum(kernels), X), 2 * X**2 * ((np.arange(20) + 0.1) ** 2).sum(), 1e-6)


def test_a_changed_derivative_rule():
    def with_slope(slope):
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return km.score(lambda w, x: fn(w) * x, 0.0, X)

    assert_allclose([with_slope(2.0), with_slope(3.0)], [2 * X, 3 * X])


def test_a_loss_sees_an_array_that_is_edited_in_place():
    target = np.full(2, 2.0)
    loss = lambda x: jnp.sum((x - target) ** 2)
    assert_allclose(km.fit(loss, 0.0).params, 2)
    target[:] = 3
    assert_allclose(km.fit(loss, 0.0).params, 3)


def test_a_layer_that_is_switched_to_evaluation():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.Dropout(1.0, rngs=nnx.Rngs(0))
    phi = lambda x: layer(x)
    assert_allclose(km.diag(km.FeatureMap(phi), X), 0)
    layer.eval()
    assert_allclose(km.diag(km.FeatureMap(phi), X), X**2)


def test_a_closure_over_a_large_frame_is_not_read():
    class Unread(pd.DataFrame):
        def __array__(self, *args, **options):
            raise AssertionError

    frame = Unread({"day": pd.date_range("2020", periods=3)})
    assert_allclose(km.diag(km.FeatureMap(lambda x: len(frame) * x), X), 9 * X**2)


def test_an_equal_function_compiles_nothing(compilations):
    def calls(weights):
        normal = lambda mean, x: -jnp.sum((weights * (x - mean)) ** 2) / 2
        fisher = km.Fisher(normal, 0.0, km.Continuous())
        return km.diag(fisher, X), km.diag(km.warp(km.Linear(), lambda x: weights * x), X)

    calls(np.full(1, 2.0))
    with compilations() as found:
        assert_allclose(calls(np.full(1, 3.0)), [9 * X**2] * 2, rtol=1e-6)
    assert not found


def test_a_large_model_of_tokens_compiles_once(compilations):
    # It refuses floats as tokens, so one of its traces is an error.
    counts = lambda w, x: jnp.sum(w[x.values] * x.mask)
    build = lambda: km.Fisher(counts, np.zeros(2000), km.Identity())
    tokens = km.pad([[1, 1, 7], [7]])
    km.gram(k := build(), tokens)
    with compilations() as found:
        assert_allclose([km.gram(k, tokens), km.gram(build(), tokens)], [[[5, 1], [1, 1]]] * 2)
    assert not found


def test_the_gradient_in_a_closed_over_value():
    total = lambda s: km.diag(km.FeatureMap(lambda x: s * x), X).sum()
    for transform in jax.grad, lambda fn: jax.jit(jax.grad(fn)):
        assert_allclose([transform(total)(s) for s in (1.0, 2.0)], [10, 20])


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

    k = km.warp(Own(1.0), phi)
    km.gram(k, X)
    first = len(traces)
    assert_allclose(km.gram(jax.tree.map(lambda x: 2 * x, k), X[:1]), [[2]])
    assert 0 < len(traces) == first


def test_a_subclass_and_a_tie():
    names = notebook(
        "c = 2\nclass Own(km.Kernel):\n def evaluate(self, s, t): return c * s * t\n"
        "build = lambda p: c * p * km.Linear()"
    )
    for names["c"] in (2, 3):
        assert_allclose(km.diag(names["Own"](), X), names["c"] * X**2)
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
    assert_allclose(km.diag(old, X), 4 * X**2)
    names["c"] = 2
    assert_allclose(km.diag(km.FeatureMap(names["phi"]), X), 4 * X**2)


def test_an_import_inside_the_function(monkeypatch):
    module = types.ModuleType("my_constants")
    monkeypatch.setitem(sys.modules, "my_constants", module)
    phi = notebook("def phi(x):\n from my_constants import c\n return c * x")["phi"]
    for module.c in 2, 3:
        assert_allclose(km.diag(km.FeatureMap(phi), X), module.c**2 * X**2)


def test_a_pickle_has_the_same_structure():
    k = km.weight(km.warp(km.RBF(), jnp.tanh), jax.nn.softplus)
    assert jax.tree.structure(pickle.loads(pickle.dumps(k))) == jax.tree.structure(k)
