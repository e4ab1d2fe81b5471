"""Fisher kernels of neural networks, against the score matrix that `vmap(grad)` gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bench.devices import sized
from bench.harness import Row, race


def logits(theta, x):
    for W, b in theta[:-1]:
        x = jnp.tanh(x @ W + b)
    return x @ theta[-1][0] + theta[-1][1]


def log_density(theta, point):
    return jax.nn.log_softmax(logits(theta, point[0]))[point[1]]


def draw_label(key, theta, x):
    return jax.random.categorical(key, logits(theta, x))


def _problem(widths, n):
    rng = np.random.default_rng(0)
    normal = lambda *shape: rng.standard_normal(shape, np.float32)
    theta = [(normal(a, b) / a**0.5, normal(b) / 10) for a, b in itertools.pairwise(widths)]
    return jax.device_put((theta, (normal(n, widths[0]), rng.integers(widths[-1], size=n))))


def kmjax(widths, n, samples=0):
    import kmjax as km

    theta, X = _problem(widths, n)
    k = km.Fisher(log_density, theta, km.Identity())
    if samples:
        labels = km.Sampled(draw_label, jax.random.key(0), num_samples=1)
        k = km.Fisher(log_density, theta, km.Conditional(X[0][:samples], labels), damping=0.01)
    return lambda: km.gram(k, X)


def vmap_grad(widths, n):
    @jax.jit
    def gram(theta, X):
        S = jax.vmap(lambda point: ravel_pytree(jax.grad(log_density)(theta, point))[0])(X)
        return S @ S.T

    theta, X = _problem(widths, n)
    return lambda: gram(theta, X)


def main() -> list[Row]:
    few, many = sized(2048, 16_384), sized(5000, 32_768)
    return [
        race(
            f"64-256-256-10 classifier (85,002 parameters), Identity, {few:,} points, float32",
            {"kmjax": kmjax, "vmap(grad)": vmap_grad},
            tolerance=1e-5,
            widths=(64, 256, 256, 10),
            n=few,
        ),
        race(
            "784-700-700-10 classifier (1,047,210 parameters), damped full information from 2,000 "
            f"samples, {many:,} points, float32",
            {"kmjax": kmjax},
            tolerance=0,
            widths=(784, 700, 700, 10),
            n=many,
            samples=2000,
        ),
    ]
