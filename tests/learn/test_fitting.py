import io
import logging
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import kmjax as km

rng = np.random.default_rng(2)


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1000)])
def test_finds_the_minimum_at_any_scale(scale, offset, precision):
    result = km.fit(lambda x: scale * rosenbrock(x) + offset, np.array([-1.2, 1, 0.5]))
    assert result.converged
    np.testing.assert_allclose(result.params, 1, atol=precision(2e-3, 1e-6))
    assert result.loss == result.history[-1] < result.history[0]
    assert len(result.history) < 120


def test_gives_back_the_structure_and_the_marks():
    params = {
        "whole": 3,
        "list": [1, 2.0],
        "positive": km.Positive(1.0),
        "bounded": km.Bounded([0.5, 0.5, 0.5], [0, 0, -np.inf], [1, 9, 1]),
        "fixed": km.Fixed(0.1),
        "logits": np.array([0.0, -np.inf]),
        "name": "text",
    }

    def loss(p):
        parts = [p["whole"], p["list"], p["positive"], p["bounded"], p["fixed"], p["logits"][0]]
        return jnp.sum((jnp.hstack(parts) - 5) ** 2)

    result = km.fit(loss, params)
    assert result.converged
    assert jax.tree.structure(result.params) == jax.tree.structure(params)
    values = np.hstack(jax.tree.leaves({**result.params, "name": None}))
    np.testing.assert_allclose(values, [1, 5, 1, 0.1, 5, 5, 5, -np.inf, 5, 5], rtol=1e-5)


@pytest.mark.slow
def test_values_leave_or_keep_a_bound_that_they_start_on(precision):
    target = np.array([[2.0, 1], [1, 3]])
    params = km.Constant(0), km.Constant(0), km.Bounded(1, 0.1, 1), km.Linear(np.ones((2, 2)))

    def loss(p):
        misses = p[0].value - 2, p[1].value + 1, p[2] - 0.3, (p[3].matrix - target).ravel()
        return jnp.sum(jnp.hstack(misses) ** 2)

    result = km.fit(loss, params)
    assert result.converged
    values = np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(result.params)])
    np.testing.assert_allclose(values, [2, 0, 0.3, 2, 1, 1, 3], atol=precision(1e-3, 1e-5))


@pytest.mark.slow
def test_trains_an_equinox_module():
    net = eqx.nn.MLP(1, 1, 8, 1, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-2, 2, 20)[:, None]
    result = km.fit(lambda net: jnp.mean((jax.vmap(net)(x) - np.sin(x)) ** 2), net, steps=60)
    assert np.abs(jax.vmap(result.params)(x) - np.sin(x)).max() < 0.02
    assert (result.converged, len(result.history)) == (False, 61)
    assert "60 steps" in result.reason


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_any_optimizer_stops_on_convergence(optimizer, precision):
    result = km.fit(lambda x: x - 3 * jnp.log(x), km.Positive(1.0), optimizer)
    assert result.converged
    assert result.params.value == pytest.approx(3, precision(3e-3, 1e-5))


def test_steps_too_small_to_move_are_not_convergence():
    assert not km.fit(lambda x: (x - 3) ** 2, 1.0, optax.sgd(1e-30), 30).converged


def test_a_wrong_gradient_is_not_convergence():
    result = km.fit(lambda x: 2 * jax.lax.stop_gradient(x**2) - x**2, 1.0)
    assert (result.converged, result.loss) == (False, pytest.approx(1))


@pytest.mark.parametrize("start", [1.0, km.Positive(1.0)], ids=["real", "positive"])
def test_a_loss_without_a_minimum_is_not_convergence(start, precision):
    result = km.fit(jnp.log, start)
    assert not result.converged
    assert np.isfinite(result.loss)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.06)], ids=["default", "sgd"])
def test_backs_off_where_the_loss_is_not_finite(optimizer):
    # The first step lands below 0, where the loss is NaN.
    result = km.fit(lambda x: 10 * (x - 0.2) ** 2 + 0 * jnp.log(x), 2.0, optimizer, 100)
    assert np.isfinite(result.history).all()
    assert result.params == pytest.approx(0.2, 1e-4)
    walled = km.fit(lambda x: jnp.where(x < 2, (x - 3) ** 2, jnp.nan), 0.0, optimizer)
    assert (walled.converged, walled.params) == (False, pytest.approx(2, 1e-3))
    assert "not finite" in walled.reason


@pytest.mark.slow
def test_data_without_noise_ends_on_usable_values_with_the_reason(float32):
    x = np.linspace(0, 5, 30)
    loss = lambda p: -km.log_marginal_likelihood(p[0], x, np.sin(x), noise=p[1])
    result = km.fit(loss, (km.RBF(), km.Positive(0.1)))
    assert not result.converged
    assert "cannot be factored" in result.reason
    assert loss(result.params) == pytest.approx(result.loss, 1e-2)
    with pytest.raises(ValueError, match=r"at the start.*cannot be factored"):
        km.fit(loss, (km.RBF(), km.Positive(1e-17)))


def test_bad_calls_name_their_cause():
    broken = jax.tree.map(jnp.negative, km.RBF())
    for loss, params, message in [
        (jnp.log, -1.0, "loss is nan at the start"),
        (lambda p: jnp.sqrt(p["b"]), {"a": 1, "b": 0}, r"gradient in params\['b'\]"),
        (jnp.sin, np.ones(2), "one real number"),
        (jnp.sin, km.Fixed(1.0), "nothing to train"),
        (lambda k: k.lengthscale, broken, "must be positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            km.fit(loss, params)
    with pytest.raises(TypeError, match="The order is"):
        km.fit(km.RBF(), jnp.sin)
    with pytest.raises(TypeError, match="optax"):
        km.fit(jnp.sin, 1.0, 100)


def test_several_starts_share_one_compilation(caplog):
    traces, data = [], rng.normal(size=1000)

    def loss(x):
        traces.append(x)
        return (x**2 - 0.36) ** 2 + 0.05 * x + 0 * jnp.sum(x * data)

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        result = km.fit(loss, 0.1, starts=8, key=jax.random.key(0))
    assert result.params < -0.5
    assert len(traces) == 1
    assert sum(m.startswith("Compiling") and "loss_and_grad" in m for m in caplog.messages) == 1
    assert km.fit(loss, 0.1).params > 0
    assert km.fit(loss, 0.1, starts=[-1]).params == pytest.approx(result.params)


def test_an_equal_loss_on_new_data_compiles_nothing(compilations, float32):
    mean_of = lambda y: km.fit(lambda m: jnp.sum((y - m) ** 2), 0.0).params
    assert mean_of(np.arange(5.0)) == pytest.approx(2)
    with compilations() as found:
        assert mean_of(np.arange(5.0) ** 2) == pytest.approx(6)
    assert not found


def test_minibatches():
    X = rng.normal(size=(500, 2))
    y = X @ [1.0, -2.0] + 0.1 * rng.normal(size=500)

    def loss(w, batch):
        assert batch[0].shape == (64, 2)
        return jnp.mean((batch[0] @ w - batch[1]) ** 2)

    result = km.fit(loss, np.zeros(2), data=(X, y), batch_size=64)
    np.testing.assert_allclose(result.params, np.linalg.lstsq(X, y)[0], atol=0.01)
    assert result.loss == pytest.approx(np.mean((X @ np.asarray(result.params) - y) ** 2), 0.1)


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress_shows_on_a_long_run_in_a_terminal(terminal, progress, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    start, clock = time.time(), iter(range(10**6))
    monkeypatch.setattr("tqdm.std.time", lambda: start + next(clock))
    km.fit(jnp.cos, 1.0, optax.sgd(0.1), 5, progress=progress)
    assert ("loss=" in screen.getvalue()) == (terminal and progress)


@pytest.mark.parametrize("start", [(4e4, 2e4), (0, 1)])
def test_units_do_not_matter_and_results_keep_their_digits(start, float32):
    x = 1.7e9 * (start[0] == 0) + np.random.default_rng(0).normal(5e4, 1e4, 500)
    loss = lambda p, x: jnp.sum(jnp.log(p[1]) + ((x - p[0]) / p[1]) ** 2 / 2)
    result = km.fit(loss, (start[0], km.Positive(start[1])), data=x)
    assert result.converged
    mean, sd = km.unwrap(result.params)
    assert mean == pytest.approx(x.mean(), abs=0.01)
    assert sd == pytest.approx(x.std(), rel=1e-6)


@pytest.mark.parametrize("size", [2, 2000])
def test_a_saddle_is_left(size, float32):
    signs = np.where(np.arange(size) == 1, -1.0, 1.0)
    result = km.fit(lambda x: jnp.sum(signs * x**2 + x**4), 1.0 * (signs > 0))
    assert (result.converged, result.loss) == (True, pytest.approx(-0.25))


@pytest.mark.slow
def test_many_parameters_in_any_units(float32):
    units = 10 ** np.random.default_rng(0).uniform(-4, 4, 3000)
    result = km.fit(lambda x: jnp.sum(jnp.logaddexp(x / units - 2, 2 - x / units)), np.zeros(3000))
    assert result.converged
    np.testing.assert_allclose(result.params / units, 2, rtol=0.02)


def test_a_flat_start_and_a_collapsing_variance_are_named(float32):
    flat = km.fit(lambda x: -jnp.exp(-((x - 1e3) ** 2)), 0.0)
    assert not flat.converged
    assert "flat" in flat.reason
    loss = lambda p: jnp.log(p["sd"]) + ((3.3 - p["mean"]) / p["sd"]) ** 2
    collapsed = km.fit(loss, {"mean": 0.0, "sd": km.Positive(1.0)})
    assert not collapsed.converged
    assert "unbounded" in collapsed.reason
    assert "params['sd']" in collapsed.reason


@pytest.mark.parametrize("kind", ["draws", "scans", "casts"])
def test_a_loss_that_needs_float32_means_the_same(kind, float32):
    draw = lambda: jax.random.normal(jax.random.key(0), (50,))
    x = np.asarray(draw())

    def loss(p):
        term = lambda x: jnp.log(p[1]) + ((x - p[0]) / p[1]) ** 2 / 2
        if kind == "scans":
            return jax.lax.scan(lambda total, x: (total + term(x), None), np.float32(0), x)[0]
        return term(draw()).sum() if kind == "draws" else 1.0 * term(x).astype("float32").sum()

    result = km.fit(loss, (3.0, km.Positive(5.0)))
    assert result.converged
    np.testing.assert_allclose(jax.tree.leaves(result.params), [x.mean(), x.std()], atol=1e-4)


@pytest.mark.slow
def test_a_frame_arrives_as_an_array_unless_the_loss_names_its_columns(float32):
    frame = pd.DataFrame({"one": np.ones(11), "year": np.arange(2010, 2021)})
    y = 2 * (frame.year - 2010) + np.random.default_rng(0).normal(size=11)
    result = km.fit(lambda b, d: jnp.sum((d[0] @ b - d[1]) ** 2), np.zeros(2), data=(frame, y))
    np.testing.assert_allclose(result.params, np.linalg.lstsq(frame, y)[0], rtol=1e-6)

    loss = lambda k, frame: (km.gram(km.select(k, "year"), frame)[0, 1] - np.exp(-1 / 8)) ** 2
    for data in (frame, frame.assign(text="a")):
        assert km.fit(loss, km.RBF(), data=data).params.lengthscale == pytest.approx(2)
    with pytest.raises(ValueError, match="Column 'text'"):
        km.fit(lambda b, X: jnp.sum(X @ b), np.zeros(3), data=frame.assign(text="a"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.adam(0.1), 5, 0.5),
        optax.contrib.sophia(0.03),
        optax.sm3(0.3),
        optax.contrib.sam(optax.sgd(0.05), optax.sgd(0.01), opaque_mode=True),
    ],
    ids=["lookahead", "sophia", "sm3", "sam"],
)
def test_optimizers_with_needs_of_their_own(optimizer, float32):
    start = {"scale": km.Positive(1.0), "matrix": jnp.zeros((2, 2)), "fixed": km.Fixed(2.0)}
    loss = lambda p: (p["scale"] - p["fixed"]) ** 2 + jnp.sum((p["matrix"] - 1) ** 2)
    assert km.fit(loss, start, optimizer, 400).loss < 1e-2

    own, marked = km.constrained(optimizer), lambda p: loss(km.unwrap(p))
    state, extra = own.init(start), {"obj_fn": marked}
    if isinstance(state.inner, optax.contrib.SAMState):
        extra = {"grad_fn": lambda p, _: jax.grad(marked)(p)}
    updates, _ = own.update(jax.grad(marked)(start), state, start, **extra)
    assert marked(optax.apply_updates(start, updates)) < marked(start)


@pytest.mark.slow
def test_sam_with_its_adversarial_steps_in_the_open(float32):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(1e-3))
    optimizer = optax.contrib.sam(optax.sgd(0.02), ascent)
    result = km.fit(lambda x: (x - 3) ** 2, km.Positive(1.0), optimizer)
    assert result.params.value == pytest.approx(3, abs=0.01)


def test_a_stalled_optimizer_is_not_convergence(float32):
    loss = lambda x: 1 + (x[0] - 1) ** 2 + (1e-5 * x[1] - 1) ** 2
    result = km.fit(loss, np.zeros(2), optax.sgd(0.3))
    assert (result.converged, result.loss) == (False, pytest.approx(2))
    assert "stalled" in result.reason
