import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import kmjax as km

rng = np.random.default_rng(3)


def log_density(theta, x, shift):
    return -0.5 * (x - theta["mean"] - shift[0]) ** 2


def example():
    bound = functools.partial(log_density, shift=np.array([0.1, -0.0]))
    data = km.Empirical(np.arange(3))
    return {
        "bounded": km.Bounded([0.1, 0.2, 0.3], 0.1, 0.3),
        "fisher": km.Fisher(bound, {"mean": km.Fixed(0.3)}, data, damping=0.1),
        "kernel": km.Linear([[1, 1, 0], [1, 1, 0], [0, 0, 1e-4]]) + 0.0 * km.RBF([1e-3, 1, 1e3]),
        "logits": jnp.array([1.0, -jnp.inf]),
    }


def assert_sound(params):
    bits = lambda tree: [
        np.asarray(leaf, jnp.result_type(float)).tobytes() for leaf in jax.tree.leaves(tree)
    ]
    assert bits(params["fisher"]) == bits(example()["fisher"])
    matrix, scale, lengthscale = map(np.float64, jax.tree.leaves(params["kernel"]))
    km.Linear(matrix), km.Constant(scale), km.RBF(lengthscale)
    bounded = np.float64(params["bounded"].value)
    assert 0.1 <= bounded.min() <= bounded.max() <= 0.3
    assert np.isfinite(params["logits"][0])
    assert params["logits"][1] == -np.inf


@pytest.mark.slow
def test_constraints_survive_any_step(precision):
    adamw = optax.inject_hyperparams(lambda rate: optax.adamw(rate, weight_decay=0.1))
    optimizer = km.constrained(adamw(rate=1.0))

    @jax.jit
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    for rate in (0.1, 10, 1e3):
        params = example()
        state = optimizer.init(params)
        state.inner.hyperparams["rate"] *= rate
        for _ in range(25):
            grads = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), params)
            params, state = step(params, state, grads)
            assert_sound(params)
        assert params["logits"][0] != 1


@pytest.mark.slow
def test_fit_keeps_constraints_at_a_huge_rate(precision):
    loss = lambda p: sum(jnp.sin(jnp.nan_to_num(x, neginf=0)).sum() for x in jax.tree.leaves(p))
    assert_sound(km.fit(loss, example(), optax.adamw(1e3, weight_decay=0.1), 20).params)


def test_steps_are_taken_in_logs_and_follow_the_users_edits():
    optimizer = km.constrained(optax.sgd(0.1))
    state = optimizer.init(km.RBF(2.0))
    for k in (km.RBF(2.0), km.RBF(5.0)):
        updates, state = optimizer.update(jax.grad(lambda k: k.lengthscale)(k), state, k)
        moved = optax.apply_updates(k, updates).lengthscale
        assert moved == pytest.approx(k.lengthscale * np.exp(-0.1 * k.lengthscale))
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(updates, state)


@pytest.mark.slow
def test_lbfgs_gets_its_extra_arguments():
    loss = lambda p, target: (p[0].lengthscale - target) ** 2 + (p[1].value - target) ** 2
    optimizer, params = km.constrained(optax.lbfgs()), (km.RBF(), km.Fixed(1.0))

    @jax.jit
    def step(params, state):
        value, grad = optax.value_and_grad_from_state(loss)(params, 3.0, state=state)
        extra = {"value": value, "grad": grad, "value_fn": loss, "target": 3.0}
        updates, state = optimizer.update(grad, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(12):
        params, state = step(params, state)
    assert jax.tree.leaves(params) == [pytest.approx(3), 1]


@pytest.mark.slow
def test_an_equinox_loop_with_function_leaves():
    params = eqx.nn.MLP(1, "scalar", 2, 1, key=jax.random.key(0)), km.Positive(1.0)
    grads = eqx.filter_grad(lambda p: p[0](jnp.ones(1)) + p[1].value)(params)
    optimizer = km.constrained(optax.sgd(2.0))
    updates, _ = optimizer.update(grads, optimizer.init(params), params)
    net, positive = eqx.apply_updates(params, updates)
    assert net.layers[1].bias == pytest.approx(params[0].layers[1].bias - 2)
    assert positive.value == pytest.approx(np.exp(-2))


def test_unconstrain_goes_there_and_back(precision):
    params = example()
    vector, constrain = km.unconstrain(params)
    assert vector.shape == (3 + 6 + 1 + 3 + 2,)
    assert np.isfinite(vector).all()
    constrain = jax.jit(constrain)
    for new, old in zip(*map(jax.tree.leaves, (constrain(vector), params)), strict=True):
        np.testing.assert_allclose(new, old, precision(2e-5, 1e-12), precision(1e-6, 1e-15))
    for scale in (1, 1e3):
        assert_sound(constrain(scale * rng.normal(size=vector.shape)))


def test_the_table():
    k = 2.0 * km.RBF(km.Fixed([1, 2])) + km.Matern(km.Bounded(1, 0.5, 3))
    table = km.hyperparameters({"kernel": k, "noise": km.Positive(0.1)})
    assert [(row.name, row.constraint, row.trained) for row in table] == [
        ("Constant.value", "non-negative", True),
        ("RBF.lengthscale", "positive", False),
        ("Matern.lengthscale", "between 0.5 and 3.0", True),
        ("['noise']", "positive", True),
    ]
    assert str(table).splitlines()[2].split()[:5] == [
        "RBF.lengthscale",
        "[1",
        "2]",
        "positive",
        "no",
    ]
