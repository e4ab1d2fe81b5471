"""How long the first call of each operation waits, one after another on one Fisher kernel.

The demo is timed whole, from the start of its process.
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


def gamma():
    log_density = lambda theta, x: stats.gamma.logpdf(x, theta["shape"], scale=theta["scale"])
    theta = {"shape": km.Positive(3.0), "scale": km.Positive(2.0)}
    return km.Fisher(log_density, theta, km.Continuous(0)), RNG.gamma(3, 2, 200)


def poisson_regression():
    log_density = lambda beta, point: stats.poisson.logpmf(point[1], jnp.exp(point[0] @ beta))
    X, beta = RNG.normal(size=(200, 3)), np.array([0.5, -0.2, 0.1])
    kernel = km.Fisher(log_density, beta, km.Conditional(X, km.Counts()))
    return kernel, (X, RNG.poisson(np.exp(X @ beta)))


def negative_binomial():
    log_density = lambda theta, x: stats.nbinom.logpmf(x, theta["r"], theta["p"])
    theta = {"r": km.Positive(2.5), "p": km.Bounded(0.3, 0, 1)}
    return km.Fisher(log_density, theta, km.Counts()), RNG.negative_binomial(2.5, 0.3, 200)


def _waits(model):
    k, X = model()
    fewer = jax.tree.map(lambda x: x[:150], X)
    calls = {
        "gram": lambda: km.gram(k, X),
        "another size": lambda: km.gram(k, fewer),
        "diag": lambda: km.diag(k, X),
        "information": lambda: km.information(k),
        "score_test": lambda: km.score_test(k, X),
        "gradient": lambda: jax.grad(lambda k: km.gram(k, X).sum())(k),
    }
    waits = {}
    for name, call in calls.items():
        start = time.perf_counter()
        jax.block_until_ready(call())
        waits[name] = time.perf_counter() - start
    return waits


def main():
    print("\nFirst calls on one kernel, in seconds, and as a share of the first")
    for model in gamma, poisson_regression, negative_binomial:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            waits = pool.submit(_waits, model).result()
        cells = (f"{name} {wait:.2f} ({wait / waits['gram']:.0%})" for name, wait in waits.items())
        print(
            f"  {model.__name__:<19} {', '.join(cells)}; in all {sum(waits.values()):.1f}",
            flush=True,
        )
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "kmjax.demo"], check=True, capture_output=True)
    print(f"  The demo takes {time.perf_counter() - start:.1f}", flush=True)
