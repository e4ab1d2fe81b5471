"""A Fisher Gram matrix of 528 parameters: on a CPU 4096 x 4096, informed by 200,000 points."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bench.devices import sized
from bench.harness import race


def log_density(theta, x):
    z = (x - theta["means"]) * jnp.exp(-theta["log_scales"])
    components = -jnp.sum(z * z / 2 + theta["log_scales"], axis=1)
    return jax.nn.logsumexp(jax.nn.log_softmax(theta["logits"]) + components)


def problem():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(16, 16)).astype("f4")
    theta = {
        "logits": jnp.zeros(16),
        "means": jnp.asarray(means),
        "log_scales": jnp.zeros((16, 16)),
    }
    data = rng.standard_normal((sized(200_000, 4_000_000), 16), "f4")
    data.reshape(-1, 16, 16)[:] += means
    return theta, jnp.asarray(data), jnp.asarray(data[: sized(4096, 16_384)])


def kmjax():
    import kmjax as km

    theta, data, X = problem()
    # A new kernel each time, as one that is kept would remember its information.
    return lambda: km.gram(km.Fisher(log_density, theta, km.Empirical(data)), X)


def by_hand():
    @jax.jit
    def gram(theta, data, X):
        scores = jax.vmap(lambda x: ravel_pytree(jax.grad(log_density)(theta, x))[0])
        S, F = scores(data), scores(X)
        return F @ jnp.linalg.pinv(S.T @ S / len(S), hermitian=True) @ F.T

    arguments = problem()
    return lambda: gram(*arguments)


def main():
    return [race("Fisher Gram, float32", {"kmjax": kmjax, "by hand": by_hand}, tolerance=1e-4)]
