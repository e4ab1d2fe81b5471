"""A small kernel of each plan, and a Fisher kernel of each source, under each transformation.

The reference is the direct call, which the other tests hold against independent truth.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import export
from jax.scipy.stats import norm, poisson
from numpy.testing import assert_allclose

import kmjax as km

pytestmark = pytest.mark.usefixtures("float32")
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, DATA = np.float32(RNG.uniform(0.2, 2, size=(2, 6, 2)))
WIDE, y = np.float32(RNG.normal(size=(512, 32))), X[:, 0] ** 2
COUNTS, BITS = np.arange(6, dtype="f4"), np.arange(6, dtype="f4") % 2
BAGS = km.Padded(X[:, :, None], np.arange(2) <= BITS[:, None])
LIFT = np.float32(RNG.normal(size=(550, 2)) / 30)


class Sech(km.Kernel):
    width: jax.Array = km.positive_field()

    def evaluate(self, s, t):
        return jnp.prod(1 / jnp.cosh((s - t) / self.width))


def with_scale(x):
    numpyro.sample("x", dist.Normal(0.5, numpyro.sample("scale", dist.HalfNormal())), obs=x)


FROM_NUMPYRO = km.from_numpyro(with_scale)
random_effect = lambda scale, z, x: norm.logpdf(z) + norm.logpdf(x, z, scale).sum()
shares = lambda p, x: jnp.log(jnp.where(x == 1, p[1], p[0]))
normal = lambda scale, x: norm.logpdf(x, 0.5, scale).sum()
counts = lambda rate, x: poisson.logpmf(x, rate)
logit = lambda w, z: jax.nn.log_sigmoid((2 * z[1] - 1) * (w * z[0][0] - z[0][1]))
network = lambda W, x: jnp.tanh(W @ x).sum()
draws = km.Sampled(lambda key, scale: 0.5 + scale * jax.random.normal(key, (2,)), KEY, 20_000)
fisher = lambda source, f=normal: lambda a: km.Fisher(f, a, source)
large = lambda **options: lambda a: km.Fisher(network, a * LIFT, km.Empirical(DATA), **options)
prior = km.Density(lambda t: -((t - 2) ** 2), km.Continuous(0.5, 4))

# Each case is a kernel as a function of a number, and its points.
CASES = {
    "radial": (km.RBF, X),
    "radial by matmul": (lambda a: km.RBF(6 * a), WIDE),
    "tabulated": (lambda a: km.Matern(a, 1.2), X),
    "separable": (lambda a: km.Periodic(a, 3.0) * km.Sinc(a), X),
    "many coordinates": (lambda a: km.Laplace(30 * a), WIDE),
    "pairwise": (Sech, X),
    "features": (lambda a: km.Linear(a * np.eye(2)) + km.FeatureMap(jnp.sin), X),
    "shared distance": (lambda a: a * km.RBF() + km.Matern(a) ** 2, X),
    "looped": (lambda a: sum(km.Laplace(a + i) for i in range(17)), X),
    "mapped": (lambda a: km.warp(km.select(km.RBF(a), 0), jnp.log), X),
    "weighted": (lambda a: km.change_point(km.RBF(a), km.Brownian(), 1.0, 0.3), X[:, 0]),
    "widened": (lambda a: km.normalize(km.exp(a * km.Linear()) + 1.0), X),
    "bags": (lambda a: km.mean_embedding(km.RBF(a)), BAGS),
    "nystrom": (lambda a: km.nystrom(km.RBF(a), DATA[:1], 1), X),
    "random": (lambda a: km.project(km.random_features(km.RBF(a), KEY, 8), KEY, 4), X),
    "frozen": (lambda a: a * km.freeze(fisher(km.Empirical(DATA))(1.0)), X),
    "stein": (lambda a: km.Stein(km.RBF(), normal, a), X),
    "likelihood": (lambda a: a * km.Likelihood(normal, prior), X),
    "Continuous": (fisher(km.Continuous()), X[:, 0]),
    "Counts": (fisher(km.Counts(), counts), COUNTS),
    "Conditional": (fisher(km.Conditional(DATA, km.Finite([0, 1])), logit), (X, BITS)),
    "Sampled": (fisher(draws), X),
    "Empirical": (fisher(km.Empirical(DATA)), X),
    "Observed": (fisher(km.Observed(2 * DATA)), X),
    "Known": (fisher(km.Known(2.0)), X),
    "Gaussian": (fisher(km.Gaussian(2)), X),
    "marginal": (fisher(km.Empirical(DATA), km.marginal(random_effect, km.Continuous())), X),
    "numpyro": (
        lambda a: km.Fisher(FROM_NUMPYRO, {"scale": a}, km.Empirical({"x": DATA[:, 0]})),
        {"x": X[:, 0]},
    ),
    "Simplex": (
        lambda a: km.Fisher(shares, km.Simplex([a / 4, 1 - a / 4]), km.Finite([0, 1])),
        BITS,
    ),
    "woodbury": (large(damping=0.1), X),
    "kronecker": (large(damping=0.1, structure="kronecker"), X),
}
TRANSFORMATIONS = {}
transformation = lambda fn: TRANSFORMATIONS.setdefault(fn.__name__, fn)
stack = lambda *trees: jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
rows = lambda X, index: jax.tree.map(lambda x: x[index], X)
total = lambda k, X: km.gram(k, X).mean()


def assert_close(found, truth, tolerance=1e-4):
    assert_allclose(found, truth, atol=tolerance * np.abs(truth).max(), equal_nan=False)


def assert_gradient(gradient, build, X):
    """Along `build`, against a central difference. Draws move with theta only in the difference."""
    above, below = build(1.02), build(0.98)
    steps = jax.tree.map(lambda g, a, b: np.sum(g * (a - b)), gradient, above, below)
    change = total(above, X) - total(below, X)
    assert_allclose(sum(jax.tree.leaves(steps)), change, 0.05 if build is SAMPLED else 0.01)


SAMPLED = CASES["Sampled"][0]


@transformation
def jit(build, X, _):
    assert_close(jax.jit(km.gram)(build(1.0), X), km.gram(build(1.0), X))


@transformation
def vmap(build, X, _):
    kernels = build(1.0), build(1.2)
    found = jax.vmap(km.gram)(stack(*kernels), stack(X, X))
    assert_close(found, [km.gram(k, X) for k in kernels])


@transformation
def scan(build, X, _):
    kernels = build(1.0), build(1.2)
    found = jax.lax.scan(
        lambda K, k: (K + km.gram(k, X), None), 0 * km.gram(build(1.0), X), stack(*kernels)
    )
    assert_close(found[0], sum(km.gram(k, X) for k in kernels))


@transformation
def grad(build, X, _):
    assert_gradient(jax.grad(total)(build(1.0), X), build, X)


@transformation
def checkpoint(build, X, _):
    assert_gradient(jax.jit(jax.grad(jax.checkpoint(total)))(build(1.0), X), build, X)


def on_a_mesh(fn):
    """`fn(k, X)` with `X` varying. on_devices.py has the same on several devices."""
    mesh = jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=(jax.P(), jax.P("a")), out_specs=jax.P("a"))


@transformation
def shard_map(build, X, _):
    loss = lambda k: (K := on_a_mesh(km.gram)(k, X), K.mean())[::-1]
    gradient, K = jax.jit(jax.grad(loss, has_aux=True))(build(1.0))
    assert_close(K, km.gram(build(1.0), X))
    assert_gradient(gradient, build, X)


def exported(fn, X, platforms=("cpu", "cuda")):
    """`fn` for any number of points and two platforms."""
    (n,), (leaves, structure) = export.symbolic_shape("n"), jax.tree.flatten(X)
    shapes = [jax.ShapeDtypeStruct((n, *x.shape[1:]), x.dtype) for x in leaves]
    flat = jax.jit(lambda leaves: fn(structure.unflatten(leaves)))
    program = export.export(flat, platforms=platforms)(shapes)
    return lambda X: program.call(jax.tree.leaves(X))


@transformation
def jax_export(build, X, _):
    k, some = build(1.0), rows(X, np.arange(131) % 6)
    K, diagonal = exported(lambda X: (km.gram(k, X), km.diag(k, X)), X)(some)
    assert_close(K, truth := np.asarray(km.gram(k, X))[np.ix_(*[np.arange(131) % 6] * 2)])
    assert_close(diagonal, np.diag(truth))


@transformation
def round_trip(build, X, folder):
    eqx.tree_serialise_leaves(folder / "leaves", build(1.0))
    restored = eqx.tree_deserialise_leaves(folder / "leaves", build(1.2))
    assert_close(km.gram(restored, X), km.gram(build(1.0), X))


@transformation
def strict_promotion(build, X, _):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        gradient = jax.grad(total)(build(1.0), X)
    assert_gradient(gradient, build, X)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "case", [x if x == "radial" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_kernels(case, name, tmp_path):
    TRANSFORMATIONS[name](*CASES[case], tmp_path)


heavy_tails = lambda f, y: -3 * jnp.log1p((y - f) ** 2 / 5)
evidence = lambda k, X, **options: km.log_marginal_likelihood(k, X, X[:, 0], **options)[None]
OPERATIONS = {
    "matvec": lambda k, X: km.matvec(k, X, X[:, 0]),
    "solve": lambda k, X: km.solve(k, X, X[:, 0], 0.1),
    "distance": km.distance,
    "nearest": lambda k, X: km.nearest(k, X, DATA, 2).values,
    "mmd": lambda k, X: km.mmd(k, X, DATA)[None],
    "hsic": lambda k, X: km.hsic(k, k, X, X**2)[None],
    "score": lambda k, X: km.score(normal, k.lengthscale, X),
    "choose": lambda k, X: km.gram(k, X, X[km.choose(k, X, 2)]),
    "evidence": functools.partial(evidence, noise=0.1),
    "inducing": functools.partial(evidence, noise=0.1, method=km.Inducing(DATA[:3])),
    "likelihood": functools.partial(evidence, likelihood=heavy_tails),
    "regress": lambda k, X: km.regress(k, X, X[:, 0], 0.1).variance(X + 0.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("fn", OPERATIONS.values(), ids=OPERATIONS)
def test_operations_under_shard_map_and_for_two_platforms(fn):
    def with_gradient(fn):
        return lambda X: jax.value_and_grad(lambda a: jnp.sum(fn(km.RBF(a), X) ** 2))(1.0)

    truth = with_gradient(fn)(X)
    assert_allclose(jax.jit(with_gradient(on_a_mesh(fn)))(X), truth, 1e-3)
    program = export.export(jax.jit(with_gradient(fn)), platforms=("cpu", "cuda"))(X)
    assert_allclose(program.call(X), truth, 1e-3)


@pytest.mark.slow
def test_shard_map_without_jit():
    k = km.RBF(6.0)
    assert_close(on_a_mesh(km.gram)(k, WIDE), km.gram(k, WIDE))


POSTERIORS = {
    "regression": lambda a: km.regress(km.RBF(a), X, y, 0.1, mean=0.3),
    "features": lambda a: km.regress(a * km.Linear(), X, y, 0.1),
    "inducing": lambda a: km.regress(km.RBF(a), X, y, 0.1, method=km.Inducing(DATA[:3])),
    "iterative": lambda a: km.regress(km.RBF(a), X, y, 0.1, method="iterative"),
    "classifier": lambda a: km.classify(km.RBF(a), X, np.arange(6) % 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("build", POSTERIORS.values(), ids=POSTERIORS)
def test_posteriors_export_for_any_number_of_points(build):
    posterior = build(1.0)
    predict = getattr(posterior, "probabilities", posterior.variance)
    program = exported(lambda X: (posterior.mean(X), predict(X)), X)
    for new in DATA[:1], np.tile(DATA, (30, 1)):
        for found, truth in zip(program(new), (posterior.mean(new), predict(new)), strict=True):
            assert_close(found, truth)


def test_an_operation_that_cannot_take_a_symbolic_count_says_so():
    with pytest.raises(ValueError, match="a fixed number of points"):
        exported(lambda X: km.matvec(km.RBF(), X, X[:, 0]), X)
