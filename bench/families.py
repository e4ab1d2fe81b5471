"""The error of the Fisher information on standard families."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import gammaln
from scipy import special
from scipy.linalg import block_diag
from scipy.stats import nbinom, norm

import kmjax as km

GAMMA, PI2 = np.euler_gamma, np.pi**2
LINE, POSITIVE, UNIT, COUNTS = km.Continuous(), km.Continuous(0), km.Continuous(0, 1), km.Counts()


class Family(NamedTuple):
    """`log_density(x, *theta)`, its support, `information(*theta)`, and the thetas to try."""

    name: str
    log_density: Callable[..., Any]
    support: Any
    information: Callable[..., Any]
    thetas: list[tuple[float, ...]]


def trigamma(x):
    return special.polygamma(1, x)


def location_scale(location, scale, cross=0.0):
    """The information of a location and a scale, from its entries at scale 1."""
    return lambda _, s: np.array([[location, cross], [cross, scale]]) / s**2


def student_information(nu, _, s):
    degrees = (trigamma(nu / 2) - trigamma((nu + 1) / 2)) / 4
    degrees -= (nu + 5) / (2 * nu * (nu + 1) * (nu + 3))
    cross = -2 / ((nu + 1) * (nu + 3) * s)
    location, scale = (nu + 1) / (nu + 3) / s**2, 2 * nu / (nu + 3) / s**2
    return [[degrees, 0, cross], [0, location, 0], [cross, 0, scale]]


def weibull_information(k, s):
    cross = (GAMMA - 1) / s
    return [[((1 - GAMMA) ** 2 + PI2 / 6) / k**2, cross], [cross, (k / s) ** 2]]


def von_mises_information(_, kappa):
    ratio = special.i1(kappa) / special.i0(kappa)
    return np.diag([kappa * ratio, 1 - ratio / kappa - ratio**2])


def tobit_information(m, s):
    z = m / s
    f, F = norm.pdf(z), norm.cdf(z)
    odds = f * f / norm.sf(z)
    cross = z * z * f + f - z * odds
    return np.array([[F - z * f + odds, cross], [cross, 2 * F - z * cross]]) / s**2


def negative_binomial_information(r, p):
    k = np.arange(100_000)
    size = np.sum(nbinom.sf(k, r, p) / (r + k) ** 2)
    return [[size, -1 / p], [-1 / p, r / (p**2 * (1 - p))]]


def log_series_information(p):
    total = -np.log1p(-p)
    return (total - p) / (p * (1 - p) ** 2 * total**2)


def mixture(x, a, b):
    return jnp.logaddexp(stats.norm.logpdf(x, a), stats.norm.logpdf(x, b)) - math.log(2)


def correlated(x, a, b, rho):
    first = stats.norm.logpdf(x[0], a)
    return first + stats.norm.logpdf(x[1], b + rho * (x[0] - a), jnp.sqrt(1 - rho**2))


def correlated_information(_a, _b, rho):
    return block_diag(np.linalg.inv([[1, rho], [rho, 1]]), (1 + rho**2) / (1 - rho**2) ** 2)


FAMILIES = [
    Family(
        "Normal(mean, sd)",
        stats.norm.logpdf,
        LINE,
        location_scale(1, 2),
        [(0, 1), (30, 1), (1e4, 1e-3)],
    ),
    Family("Cauchy(loc, scale)", stats.cauchy.logpdf, LINE, location_scale(0.5, 0.5), [(2, 3)]),
    Family("Student t(df, loc, scale)", stats.t.logpdf, LINE, student_information, [(3, 0, 1)]),
    Family("Laplace(loc, scale)", stats.laplace.logpdf, LINE, location_scale(1, 1), [(0.3, 1)]),
    Family(
        "Logistic(loc, scale)",
        stats.logistic.logpdf,
        LINE,
        location_scale(1 / 3, (3 + PI2) / 9),
        [(-4, 2)],
    ),
    Family(
        "Gumbel(loc, scale)",
        lambda x, m, s: (m - x) / s - jnp.exp((m - x) / s) - jnp.log(s),
        LINE,
        location_scale(1, (1 - GAMMA) ** 2 + PI2 / 6, GAMMA - 1),
        [(1, 2)],
    ),
    Family(
        "Two unit Normals(mean, mean)",
        mixture,
        LINE,
        lambda *_: np.eye(2) / 2,
        [(0, 20), (0, 1000)],
    ),
    Family("Exponential(rate)", lambda x, r: jnp.log(r) - r * x, POSITIVE, lambda r: r**-2, [(2,)]),
    Family(
        "Gamma(shape, scale)",
        lambda x, a, s: stats.gamma.logpdf(x, a, scale=s),
        POSITIVE,
        lambda a, s: [[trigamma(a), 1 / s], [1 / s, a / s**2]],
        [(3, 2), (0.1, 1), (1e4, 0.01)],
    ),
    Family(
        "Inverse gamma(shape, scale)",
        lambda x, a, b: a * jnp.log(b / x) - b / x - jnp.log(x) - gammaln(a),
        POSITIVE,
        lambda a, b: [[trigamma(a), -1 / b], [-1 / b, a / b**2]],
        [(1.5, 2)],
    ),
    Family("Chi-squared(df)", stats.chi2.logpdf, POSITIVE, lambda k: trigamma(k / 2) / 4, [(1,)]),
    Family(
        "Log-normal(mean, sd)",
        lambda x, m, s: stats.norm.logpdf(jnp.log(x), m, s) - jnp.log(x),
        POSITIVE,
        location_scale(1, 2),
        [(1, 2)],
    ),
    Family(
        "Weibull(shape, scale)",
        lambda x, k, s: jnp.log(k / x) + k * jnp.log(x / s) - (x / s) ** k,
        POSITIVE,
        weibull_information,
        [(0.7, 3)],
    ),
    Family(
        "Rayleigh(scale)",
        lambda x, s: jnp.log(x / s**2) - (x / s) ** 2 / 2,
        POSITIVE,
        lambda s: 4 / s**2,
        [(2,)],
    ),
    Family(
        "Inverse Gaussian(mean, shape)",
        lambda x, m, k: (jnp.log(k / (2 * math.pi * x**3)) - k * (x / m - 1) ** 2 / x) / 2,
        POSITIVE,
        lambda m, k: np.diag([k / m**3, 0.5 / k**2]),
        [(2, 3)],
    ),
    Family("Pareto(shape)", stats.pareto.logpdf, km.Continuous(1), lambda a: a**-2, [(0.8,)]),
    Family(
        "Beta(a, b)",
        stats.beta.logpdf,
        UNIT,
        lambda a, b: np.diag(trigamma([a, b])) - trigamma(a + b),
        [(2, 5), (0.5, 0.5), (0.1, 0.1)],
    ),
    Family(
        "von Mises(loc, concentration)",
        lambda x, m, k: stats.vonmises.logpdf(x - m, k),
        km.Continuous(-math.pi, math.pi),
        von_mises_information,
        [(1, 2)],
    ),
    Family(
        "Bernoulli(p)",
        stats.bernoulli.logpmf,
        km.Finite([0, 1]),
        lambda p: 1 / (p * (1 - p)),
        [(0.3,)],
    ),
    Family(
        "Binomial(p), 20 trials",
        lambda x, p: stats.binom.logpmf(x, 20, p),
        COUNTS,
        lambda p: 20 / (p * (1 - p)),
        [(0.3,)],
    ),
    Family("Poisson(rate)", stats.poisson.logpmf, COUNTS, lambda r: 1 / r, [(3,), (1e4,), (1e8,)]),
    Family(
        "Geometric(p)",
        lambda x, p: jnp.log(p) + x * jnp.log1p(-p),
        COUNTS,
        lambda p: 1 / (p**2 * (1 - p)),
        [(0.2,), (1e-6,)],
    ),
    Family(
        "Negative binomial(r, p)",
        stats.nbinom.logpmf,
        COUNTS,
        negative_binomial_information,
        [(2.5, 0.1)],
    ),
    Family(
        "Logarithmic series(p)",
        lambda x, p: x * jnp.log(p) - jnp.log(-x * jnp.log1p(-p)),
        COUNTS,
        log_series_information,
        [(0.9,)],
    ),
    Family(
        "Tobit(mean, sd), censored at 0",
        lambda x, m, s: jnp.where(x > 0, stats.norm.logpdf(x, m, s), stats.norm.logcdf(-m / s)),
        POSITIVE + km.Finite([0]),
        tobit_information,
        [(-2, 4), (-5, 1)],
    ),
    Family(
        "Exponential(rate), censored at 2",
        lambda x, r: jnp.where(x < 2, jnp.log(r), 0) - r * x,
        km.Continuous(0, 2) + km.Finite([2]),
        lambda r: -np.expm1(-2 * r) / r**2,
        [(0.5,)],
    ),
    Family(
        "Hurdle exponential(share of zeros, rate)",
        lambda x, p, r: jnp.where(x > 0, jnp.log((1 - p) * r) - r * x, jnp.log(p)),
        POSITIVE + km.Finite([0]),
        lambda p, r: np.diag([1 / (p - p * p), (1 - p) / r**2]),
        [(0.3, 2)],
    ),
    Family(
        "Competing risks(rate, rate)",
        lambda x, *r: jnp.log(jnp.array(r)[x[1]]) - sum(r) * x[0],
        (POSITIVE, km.Finite([0, 1])),
        lambda *r: np.diag(1 / (sum(r) * np.array(r))),
        [(0.5, 3)],
    ),
    Family(
        "Normal in 2-D(mean, mean, correlation)",
        correlated,
        km.Continuous([-np.inf] * 2),
        correlated_information,
        [(30, -5, 0.95)],
    ),
    Family(
        "Dirichlet in 2-D(a, b, c)",
        lambda x, *a: stats.dirichlet.logpdf(x, jnp.array(a)),
        km.Continuous([0, 0], 1),
        lambda *a: np.diag(trigamma(a)) - trigamma(sum(a)),
        [(2, 3, 4), (1, 1, 1)],
    ),
    Family(
        "Student t(3) in 3-D(loc, loc, loc)",
        lambda x, *m: -3 * jnp.log(3 + jnp.sum((x - jnp.array(m)) ** 2)),
        km.Continuous([-np.inf] * 3),
        lambda *_: 0.75 * np.eye(3),
        [(1, -2, 50)],
    ),
]


def errors(family: Family, information: Callable[..., Any]) -> list[str]:
    """For each theta, the largest error in an entry of I relative to `sqrt(I_ii I_jj)`."""
    log_density = lambda theta, x: family.log_density(x, *theta)
    cells = []
    for theta in family.thetas:
        truth = np.atleast_2d(family.information(*map(float, theta)))
        try:
            found = information(km.Fisher(log_density, list(theta), family.support))
        except ValueError:
            found = np.nan
        if np.isnan(found).any():
            cells.append("refused")
            continue
        root = np.sqrt(np.diag(truth))
        cells.append(f"{np.abs((np.asarray(found) - truth) / np.outer(root, root)).max():.0e}")
    return cells


def main() -> None:
    """The information is computed in float64 in any case, and x64 only keeps it from rounding."""
    print("| Family | theta | Direct call | Under `jit` |\n|---|---|---|---|")
    for family in FAMILIES:
        with jax.enable_x64(True):
            cells = errors(family, km.information), errors(family, jax.jit(km.information))
        for theta, direct, compiled in zip(family.thetas, *cells, strict=True):
            shown = ", ".join(f"{value:g}" for value in theta)
            print(f"| {family.name} | {shown} | {direct} | {compiled} |", flush=True)
