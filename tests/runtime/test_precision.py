"""Float64 work inside a float32 program, under each transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kmjax as km
from kmjax._runtime.checks import require
from kmjax._runtime.operations import float64_operation, operation
from kmjax._runtime.precision import Wide, as_leaf, in_float64

BIG = 1e9


@float64_operation
def shifted_cube(x):
    require(x > 0, "x is {}.", x)
    return Wide(x**3 + BIG)


@operation
def unshifted(wide):
    return in_float64(lambda wide: wide.value - BIG)(wide)


def cube(x):
    """Right only if the value stays in float64 between the two programs."""
    return unshifted(shifted_cube(x))


def in_a_scan(x):
    return jax.lax.scan(lambda total, _: (total + cube(x) / 2, None), 0.0, length=2)[0]


@pytest.mark.parametrize(
    ("transformed", "expected"),
    [
        (cube, 3.375),
        (jax.jit(cube), 3.375),
        (jax.grad(cube), 6.75),
        (jax.jit(jax.grad(jax.jit(cube))), 6.75),
        (jax.jacfwd(cube), 6.75),
        (jax.hessian(cube), 9),
        (jax.grad(jax.grad(jax.grad(cube))), 6),
        (jax.grad(in_a_scan), 6.75),
        (jax.grad(jax.checkpoint(cube)), 6.75),
        (lambda x: jax.vmap(jax.jit(jax.grad(cube)))(jnp.array([x, 1])), [6.75, 3]),
        (jax.grad(lambda x: jax.vmap(cube)(jnp.array([x, 2 * x])).sum()), 9 * 6.75),
    ],
)
def test_transformations(float32, transformed, expected):
    found = transformed(jnp.float32(1.5))
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=1e-6)
    assert not jax.config.jax_enable_x64


def test_checks_cross_the_border(float32):
    for call in cube, jax.grad(cube):
        with pytest.raises(ValueError, match=r"x is -1\.0"):
            call(-1.0)
        assert np.isnan(jax.jit(call)(-1.0))


def test_a_hyperparameter_keeps_its_digits_until_jax_rounds_it(float32):
    excess = float64_operation(lambda x: x - BIG)
    value = as_leaf(BIG + 1)
    assert (excess(value), excess(jax.device_get(value)), excess(jnp.asarray(value))) == (1, 1, 0)


@pytest.mark.parametrize("float64_first", [False, True])
def test_float64_work_and_the_users_code_share_a_numpy_array(float32, float64_first):
    times = 1.7e9 + np.array([1.0, 2.0])
    own = jax.jit(lambda x: x * times)
    if not float64_first:
        own(1.0)
    assert km.score(lambda a, x: jnp.diff(a * x * times)[0], 1.0, [1.0]) == 1
    assert own(1.0).dtype == jax.jit(jnp.sin)(times).dtype == np.float32


def test_a_derivative_rule_that_calls_its_own_function(float32):
    slope = jax.jit(in_float64(jax.grad(jax.scipy.special.log_ndtr)))
    assert_allclose(slope(jnp.zeros(())), np.sqrt(2 / np.pi), rtol=1e-6)


def test_a_users_backward_rule_has_full_precision(float32):
    phi = jax.custom_vjp(lambda W, x: W @ x)
    phi.defvjp(lambda W, x: (W @ x, (W, x)), lambda kept, g: (jnp.outer(g, kept[1]), kept[0].T @ g))
    k, X = km.FeatureMap(jax.tree_util.Partial(phi, jnp.eye(2))), jnp.ones((3, 2))
    gradient = jax.jit(jax.grad(lambda X: km.diag(k, X).sum()))
    assert_allclose(gradient(X), 2 * X)
    products = [line for line in gradient.lower(X).as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_float64_work_keeps_no_tracer_alive():
    X = np.arange(3.0)
    diagonal = jax.jit(lambda scale: km.diag(km.FeatureMap(lambda x: scale * x), X))
    with jax.checking_leaks():
        assert_allclose(diagonal(2.0), 4 * X**2)
