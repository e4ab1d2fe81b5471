import io
import logging
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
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
    for name in ("loss_and_gradient", "update"):
        assert sum(m.startswith(f"Compiling jit({name})") for m in caplog.messages) == 1
    assert km.fit(loss, 0.1).params > 0
    assert km.fit(loss, 0.1, starts=[-1]).params == pytest.approx(result.params)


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
