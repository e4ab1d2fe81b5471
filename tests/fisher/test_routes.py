"""One table of good and faulty models through every route, for the same verdict and numbers.

Each model has two parameters. A route with `copies` replaces each by the mean of that many, which
makes the model large and leaves its kernel known: see `expected`. The models of one source are one
function of an index, so that they share a compilation.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose
from scipy.special import expit

import kmjax as km

KEY = jax.random.key(0)
COVARIATES = np.c_[np.ones(6), [-1.5, -1, -0.5, 0.5, 1, 1.5]]


class Route(NamedTuple):
    copies: int = 1
    structure: str = "full"
    damping: float = 0.0


ROUTES = {
    "dense": Route(),
    "diagonal": Route(structure="diagonal"),
    "woodbury": Route(513, damping=1e-4),
    "factored diagonal": Route(513, "diagonal", 1e-8),
    "damped": Route(damping=0.05),
    "largest dense": Route(512, damping=1e-4),
    "large undamped": Route(513),
}
QUICK_ROUTES = ["dense", "woodbury", "factored diagonal"]


def tilted(x, a, b):
    return a * x + b * x * x / 4


def categorical(x, a, b, values):
    return tilted(x, a, b) - jax.nn.logsumexp(tilted(jnp.asarray(values, float), a, b))


def normal(x, mean, log_sd):
    return -0.5 * ((x - mean) * jnp.exp(-log_sd)) ** 2 - log_sd


def poisson(x, a, b):
    return x * (a + b) - jnp.exp(a + b) - gammaln(x + 1.0)


def logit(point, a, b):
    return jax.nn.log_sigmoid((2 * point[1] - 1) * (point[0][0] * a + point[0][1] * b))


def draw(shift, spread, key, theta):
    return theta[0].mean() + shift + spread * jnp.exp(theta[1].mean()) * jax.random.normal(key)


MODELS = {
    "finite": {
        "good": lambda x, a, b: categorical(x, a, b, range(-2, 3)),
        "no normaliser": tilted,
        "narrow support": lambda x, a, b: categorical(x, a, b, range(-2, 5)),
        "evenly narrow support": lambda x, a, b: categorical(x, a + b, 0, range(-5, 6)),
        "hidden nan": lambda x, a, b: jnp.where(x > -2, a * 0, jnp.sqrt((a + 1) * (-x - 2))),
    },
    "continuous": {
        "good": normal,
        "no normaliser": lambda x, a, b: normal(x, a, b) + b,
        "not integrable": lambda x, a, b: normal(x, a, b) * 0 + a - x,
    },
    "counts": {"good": poisson, "no normaliser": lambda x, a, b: poisson(x, a, b) + jnp.exp(a + b)},
    "conditional": {
        "good": logit,
        "normaliser that cancels": lambda point, a, b: point[1] * point[0][1] * (a + b),
    },
    "sampled": {"good": normal, "shifted sampler": normal, "wide sampler": normal},
}
CAUSES = {
    "hidden nan": "not finite",
    "evenly narrow support": "mass changes with theta",
    "wide sampler": "mean score",
    "not integrable": "not converged",
}
THETAS = {"evenly narrow support": (0.0, 0.0), "normaliser that cancels": (0.0, 0.0)}
THETA = 0.25, -0.5


def source(kind, name, route):
    if kind == "sampled":
        fault = {"good": (0.0, 1.0), "shifted sampler": (0.3, 1.0), "wide sampler": (0.0, 1.4)}
        # Woodbury's route needs fewer draws than parameters, and an undamped one needs more.
        draws = 1000 if route.damping else 1100
        return km.Sampled(functools.partial(draw, *fault[name]), KEY, draws)
    return {
        "finite": km.Finite(range(-2, 3)),
        "continuous": km.Continuous(),
        "counts": km.Counts(),
        "conditional": km.Conditional(COVARIATES, km.Finite([0, 1])),
    }[kind]


def log_density(kind, index, theta, x):
    branches = [
        lambda a, b, model=model: jnp.asarray(model(x, a, b), float)
        for model in MODELS[kind].values()
    ]
    return jax.lax.switch(index, branches, theta[0].mean(), theta[1].mean())


def kernel(kind, name, route):
    chosen = functools.partial(log_density, kind, np.int32(list(MODELS[kind]).index(name)))
    theta = [np.full(route.copies, value) for value in THETAS.get(name, THETA)]
    options = {"structure": route.structure, "damping": route.damping}
    return km.Fisher(chosen, theta, source(kind, name, route), **options)


def truth(kind):
    """Some points, their scores, and the information of the good model of two parameters."""
    a, b = THETA
    if kind == "finite":
        x = np.arange(-2, 3)
        p, T = scipy.special.softmax(tilted(x, a, b)), np.c_[x, x * x / 4]
        S = T - p @ T
        return x, S, S.T * p @ S
    if kind == "counts":
        x, rate = np.arange(5), np.exp(a + b)
        return x, np.c_[x - rate, x - rate], np.full((2, 2), rate)
    if kind == "conditional":
        y, p = np.array([0, 1, 1, 0, 1, 0]), expit(COVARIATES @ THETA)
        weighted = COVARIATES.T * p * (1 - p)
        return (COVARIATES, y), COVARIATES * (y - p)[:, None], weighted @ COVARIATES / 6
    z = np.linspace(-2, 2, 5)
    return a + np.exp(b) * z, np.c_[z * np.exp(-b), z * z - 1], np.diag([np.exp(-2 * b), 2])


def expected(S, information, route):
    """Each copy has the score `s / copies`, which gives these closed forms."""
    n, damping = route.copies, route.damping
    if route.structure == "diagonal":
        return n * S / (np.diag(information) + n * n * damping) @ S.T
    return S @ np.linalg.pinv(information + n * damping * np.eye(2)) @ S.T


def cases(good):
    for kind, models in MODELS.items():
        for route in ROUTES:
            quick = kind == "finite" and route in QUICK_ROUTES
            marks = [] if quick else [pytest.mark.slow]
            for name in models:
                if (name == "good") == good:
                    label = f"{kind}-{route}-{name}"
                    yield pytest.param(kind, name, ROUTES[route], id=label, marks=marks)


@pytest.mark.parametrize(("kind", "name", "route"), list(cases(good=True)))
def test_a_good_model_has_the_same_kernel(float32, kind, name, route):
    X, S, information = truth(kind)
    k, K = kernel(kind, name, route), expected(S, information, route)
    tolerance = (0.25 if kind == "sampled" else 1e-4) * np.abs(K).max()
    for same in k, km.freeze(k):
        assert_allclose(km.gram(same, X), K, atol=tolerance)
        found = km.diagnose(same)
        assert (found.problem, found.size) == (None, 2 * route.copies)


@pytest.mark.parametrize(("kind", "name", "route"), list(cases(good=False)))
def test_a_faulty_model_has_the_same_verdict(float32, kind, name, route):
    k = kernel(kind, name, route)
    with pytest.raises(ValueError, match=CAUSES.get(name, "mean score")) as refusal:
        km.gram(k, truth(kind)[0])
    assert km.diagnose(k).problem == str(refusal.value)


@pytest.mark.parametrize("route", QUICK_ROUTES)
def test_a_point_outside_the_support_is_named(float32, route):
    with pytest.raises(ValueError, match="row 3 lies outside"):
        km.gram(kernel("finite", "good", ROUTES[route]), np.array([0, 1, 2, 3, 0]))


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_under_jit_a_faulty_model_gives_nan(float32, route):
    X, S, information = truth("finite")
    good, bad = (kernel("finite", name, ROUTES[route]) for name in ("good", "no normaliser"))
    K = expected(S, information, ROUTES[route])
    assert_allclose(jax.jit(km.gram)(good, X), K, atol=1e-4 * K.max())
    assert np.isnan(jax.jit(km.gram)(bad, X)).all()
