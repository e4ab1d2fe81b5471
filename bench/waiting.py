"""How long first calls on a Fisher kernel wait for the compiler.

The unit F is the time of the first `jit(vmap(value_and_grad(log_density)))`, which any JAX program
for the model would wait. The demo is timed whole, from the start of its process.
"""

import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import kmjax as km

RNG = np.random.default_rng(0)
COVARIATES, BETA = RNG.normal(size=(200, 3)), np.array([0.5, -0.2, 0.1])


# Each of these gives a log-density, another with as many parameters, theta, a source and points.
def gamma():
    return (
        lambda theta, x: stats.gamma.logpdf(x, theta[0], scale=theta[1]),
        lambda theta, x: stats.gamma.logpdf(1 / x, theta[0], scale=theta[1]) - 2 * jnp.log(x),
        np.array([3.0, 2.0]),
        km.Continuous(0),
        RNG.gamma(3, 2, 200),
    )


def logit():
    return (
        lambda beta, point: jax.nn.log_sigmoid((2 * point[1] - 1) * (point[0] @ beta)),
        lambda beta, point: stats.bernoulli.logpmf(point[1], 0.5 + jnp.tanh(point[0] @ beta) / 2),
        BETA,
        km.Conditional(COVARIATES, km.Finite([0, 1])),
        (COVARIATES, RNG.integers(0, 2, 200)),
    )


def poisson_regression():
    return (
        lambda beta, point: stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta)),
        lambda beta, point: stats.poisson.logpmf(point[1], jax.nn.softplus(point[0] @ beta)),
        BETA,
        km.Conditional(COVARIATES, km.Counts()),
        (COVARIATES, RNG.poisson(np.exp(COVARIATES @ BETA))),
    )


def negative_binomial():
    return (
        lambda theta, x: stats.nbinom.logpmf(x, theta[0], theta[1]),
        lambda theta, x: stats.nbinom.logpmf(x, theta[0], 1 / (1 + theta[1])),
        np.array([2.5, 0.3]),
        km.Counts(),
        RNG.negative_binomial(2.5, 0.3, 200),
    )


def laplace():
    """Its kink takes the adaptive rule."""
    return (
        lambda theta, x: stats.laplace.logpdf(x, theta[0], theta[1]),
        lambda theta, x: stats.laplace.logpdf(x, theta[0], jnp.exp(theta[1])),
        np.array([0.3, 2.0]),
        km.Continuous(),
        RNG.laplace(size=200),
    )


def _seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _unit(model):
    log_density, _, theta, _, X = model()
    return _seconds(lambda: jax.jit(jax.vmap(jax.value_and_grad(log_density), (None, 0)))(theta, X))


def _waits(model):
    """The six first calls on one kernel, and the first `gram` of some others."""
    log_density, other, theta, source, X = model()
    k, fewer = km.Fisher(log_density, theta, source), jax.tree.map(lambda x: x[:150], X)
    first_calls = {
        "gram": lambda: km.gram(k, X),
        "another size": lambda: km.gram(k, fewer),
        "diag": lambda: km.diag(k, X),
        "information": lambda: km.information(k),
        "score_test": lambda: km.score_test(k, X),
        "gradient": lambda: jax.grad(lambda k: km.gram(k, X).sum())(k),
    }
    waits = {name: _seconds(call) for name, call in first_calls.items()}
    return waits | {
        "all six": sum(waits.values()),
        "another model": _seconds(lambda: km.gram(km.Fisher(other, theta, source), X)),
        "an equal lambda": _seconds(lambda: km.gram(km.Fisher(model()[0], theta, source), X)),
        "under jit": _seconds(lambda: jax.jit(km.gram)(k, X)),
    }


def _started(measure, model):
    jax.jit(abs)(0.0)  # The compiler starts up here.
    return measure(model)


def _in_new_process(measure, model):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_started, measure, model).result()


def main():
    print("\nFirst calls on a kernel of 200 points, in units of F")
    for model in gamma, logit, poisson_regression, negative_binomial, laplace:
        unit, waits = (_in_new_process(measure, model) for measure in (_unit, _waits))
        cells = ", ".join(f"{name} {wait / unit:.1f}" for name, wait in waits.items())
        print(f"  {model.__name__:<19} F = {unit:.2f} s: {cells}", flush=True)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kmjax.demo"], check=True, capture_output=True)
    print(f"  The demo takes {time.perf_counter() - start:.1f} s", flush=True)
