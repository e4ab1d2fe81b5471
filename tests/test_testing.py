"""`check_kernel` passes every kernel that kmjax exports, and fails what is not one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kmjax as km
from kmjax.testing import check_kernel

X = np.random.default_rng(0).normal(size=(8, 2))
X[-1] = X[0]
SCALES = [0.7, 1.3]


class Mine(km.Kernel):
    """A user's kernel, with each kind of field."""

    offset: float
    scale: km.Positive
    inner: km.Kernel
    network: eqx.nn.MLP
    width: jax.Array = km.positive_field(default=2)

    def evaluate(self, s, t):
        features = self.network(s) @ self.network(t)
        return self.offset + self.scale * self.inner(s / self.width, t / self.width) + features


class Formula(km.Kernel):
    formula: object
    width: jax.Array = km.positive_field(default=1)

    def evaluate(self, s, t):
        return self.formula(s / self.width, t / self.width)


NETWORK = eqx.nn.MLP(2, 2, 3, 1, jnp.tanh, key=jax.random.key(0))
KERNELS = [
    km.ArcCosine(2),
    km.Bochner(lambda u: jnp.exp(-(jnp.linalg.norm(u) ** 1.5)), SCALES),
    km.Brownian(),
    km.Constant(2),
    km.Cosine(SCALES),
    km.Delta(),
    km.FeatureMap(NETWORK),
    km.Laplace(SCALES),
    km.Linear([[1, 2], [2, 4]]),
    km.Matern(SCALES, km.Positive(0.8)),
    km.Periodic(SCALES, SCALES),
    km.Polya(lambda t: 1 / (1 + t), SCALES),
    km.RationalQuadratic(SCALES, 2),
    km.RBF(SCALES),
    km.Sinc(SCALES),
    km.Subset(),
    km.Wendland(3.0, 2),
    Mine(0.5, km.Positive(2), km.Matern(), NETWORK),
]


def test_every_base_kernel_is_listed():
    exported = [getattr(km, name) for name in km.kernels.__all__]
    assert {x for x in exported if isinstance(x, type)} <= set(map(type, KERNELS))


@pytest.mark.slow
@pytest.mark.parametrize("k", KERNELS, ids=lambda k: type(k).__name__)
def test_kernels_pass(k):
    check_kernel(k, X > 0 if isinstance(k, km.Subset) else X)


def test_a_users_fields():
    k = KERNELS[-1]
    assert jax.jit(jax.grad(lambda k: k(X[0], X[1])))(k).offset == 1
    with pytest.raises(ValueError, match=r"Formula\.width must be positive, got -1"):
        Formula(jnp.dot, -1)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda s, t: jnp.log(s @ t), "not finite"),
        (lambda s, t: s @ t + s[0], "not symmetric"),
        (lambda s, t: jnp.cos(jnp.linalg.norm(s - t)), "not positive semi-definite"),
        (lambda s, t: jnp.exp(-jnp.linalg.norm(s - t)), r"gradient in Formula\.width .* nan"),
        (lambda s, t: jax.lax.stop_gradient(s) @ t, "differs from finite differences"),
    ],
)
def test_what_is_not_a_kernel_fails(float32, formula, message):
    with pytest.raises(AssertionError, match=message):
        check_kernel(Formula(formula), X)
