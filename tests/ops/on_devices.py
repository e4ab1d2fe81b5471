"""Compares each operation on a mesh with the same on one device. test_devices.py runs it.

With arguments `port rank` it is one of two processes, which meet on loopback.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from numpy.testing import assert_allclose

import kmjax as km

jax.config.update("jax_enable_x64", True)
if sys.argv[1:]:
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    mesh = jax.make_mesh((2,), ("hosts",))
else:
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("a", "b"))

rng = np.random.default_rng(0)
X, v = rng.normal(size=(43, 3)), rng.normal(size=43)
k = 2.0 * km.RBF([1.0, 2.0, 3.0])
draw = lambda key, mu: mu + jax.random.normal(key, mu.shape)
fisher = km.Fisher(
    lambda mu, x: -jnp.square(x - mu).sum() / 2, v[:3], km.Sampled(draw, jax.random.key(0), 9001)
)


def compare(fn):
    for ours, expected in zip(jax.tree.leaves(fn(mesh)), jax.tree.leaves(fn(None)), strict=True):
        assert_allclose(process_allgather(ours, tiled=True), expected, atol=1e-8)


def influences(structure, mesh):
    W, data = np.cos(np.arange(1200.0) ** 2).reshape(3, 400), km.Stream([X[:22], X[22:]])
    network = lambda W, x: jnp.tanh(x @ W).sum()
    options = {"structure": structure, "damping": km.Relative(1.0)}
    k = km.freeze(km.Fisher(network, W, km.Empirical(data), **options), mesh=mesh)
    return km.nearest(k, X[:2] + 1, data, top=3, mesh=mesh), km.diag(k, data, mesh=mesh)


compare(lambda mesh: km.gram(k, X, mesh=mesh))
compare(lambda mesh: km.gram(km.freeze(fisher, mesh=mesh), X))
compare(lambda mesh: jax.value_and_grad(lambda k: v @ km.matvec(k, X, v, mesh=mesh))(k))
compare(lambda mesh: jax.value_and_grad(lambda k: v @ km.solve(k, X, v, 0.1, mesh=mesh))(k))
assert km.gram(k, X[:40], mesh=mesh).addressable_shards[0].data.shape == (40 // mesh.size, 40)

if not sys.argv[1:]:
    compare(lambda mesh: km.gram(k, X[:1], X, mesh=mesh))
    compare(lambda mesh: jax.grad(lambda k: km.gram(k, X, mesh=mesh).sum())(fisher).theta)
    for structure in "kronecker", "full":
        compare(functools.partial(influences, structure))
    assert (
        "all-reduce" in jax.jit(lambda k: km.freeze(k, mesh=mesh)).lower(fisher).compile().as_text()
    )
    with jax.set_mesh(mesh):
        shared = jax.device_put(X[:40], jax.P("a"))
        total = jax.jit(lambda X: km.gram(k, X, mesh=mesh).sum())(shared)
    assert_allclose(total, km.gram(k, X[:40]).sum())

    # With x64 off, the float64 stretches run on the mesh too.
    jax.config.update("jax_enable_x64", False)
    close = functools.partial(assert_allclose, rtol=1e-3, atol=1e-4)
    single = lambda tree: jax.tree.map(lambda x: np.asarray(x, "f4"), tree)
    k, fisher, t = *single((k, fisher)), v[:40].astype("f4")
    split = jax.device_put(t, jax.NamedSharding(mesh, jax.P("a")))
    residual = lambda k, y, mesh: km.matvec(km.RBF(k), t, t, mesh=mesh) - y
    evidence = lambda k, y: km.log_marginal_likelihood(km.RBF(k), y, y, 0.1)
    close(jax.grad(evidence)(1.0, split), jax.grad(evidence)(1.0, t))
    for transform in (lambda fn: fn, lambda fn: jax.jit(jax.value_and_grad(fn))):
        close(
            transform(lambda k, y: residual(k, y, mesh).sum())(1.0, split),
            transform(lambda k, y: residual(k, y, None).sum())(1.0, t),
        )
        close(transform(evidence)(1.0, split), transform(evidence)(1.0, t))
    with jax.set_mesh(mesh):
        inside = evidence(1.0, split), jax.grad(evidence)(1.0, split)
    close(inside, jax.value_and_grad(evidence)(1.0, t))
    close(
        km.solve(km.RBF(), split, split, 0.1, mesh=mesh) - split, km.solve(km.RBF(), t, t, 0.1) - t
    )
    close(km.gram(km.freeze(fisher, mesh=mesh), X), km.gram(fisher, X))
    wide = km.normalize(km.exp(km.Linear()) + k)
    close(km.gram(wide, X, mesh=mesh), km.gram(wide, X))
    close(km.gram(km.RBF(), 1.7e9 + v, mesh=mesh), km.gram(km.RBF(), v))

    # Inside a user's shard_map, each device has its own points, and they share the kernel.
    def own(k, X):
        return km.solve(k, X, X[:, 0], 0.1) + km.mmd(k, X, X[::-1] + 1)

    def bound(k, X):
        """Its function closes over a shared value, and is bound to one of the device's own."""
        phi = functools.partial(lambda mean, x: x * mean * k.kernels[0].value, X.mean())
        return km.diag(km.FeatureMap(phi), X)

    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    automatic = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    points = X[:40].astype("f4")
    by_hand = lambda fn: lambda k, X: jnp.concatenate([fn(k, X[:20]), fn(k, X[20:])])
    slopes = lambda fn: jax.jit(jax.grad(lambda *xs: jnp.sum(fn(*xs) ** 2), (0, 1)))(k, points)
    for fn in own, bound:
        shared = jax.shard_map(fn, mesh=automatic, **specs)
        close(shared(k, points), by_hand(fn)(k, points))
        jax.tree.map(functools.partial(close, atol=0.01), slopes(shared), slopes(by_hand(fn)))
    with jax.set_mesh(mesh):
        explicit = jax.jit(jax.shard_map(own, **specs))(k, jax.device_put(points, jax.P("a")))
    close(explicit, by_hand(own)(k, points))
print("agreed")
