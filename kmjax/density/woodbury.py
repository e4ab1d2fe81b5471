"""The damped full-matrix Fisher kernel from fewer points than parameters, by Woodbury's identity.

Let the rows of R be the M reference scores, each times the root of its weight, so that I = R'R.
With d the damping, `L L' = R R' + d` and `u(s) = L^-1 R s`,

    s' (I + d)^-1 t = (s't - u(s)' u(t)) / d,

which needs only inner products of scores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax.core.batches import USE_X64
from kmjax.core.holding import hold, release
from kmjax.core.kernel import Kernel
from kmjax.density.conditional import Conditional
from kmjax.density.model import Model
from kmjax.density.soundness import converged, relevance
from kmjax.density.sources import Measure, Source, group_means
from kmjax.density.structured import Scores, Structured, rows_held
from kmjax.density.supports import Adaptive
from kmjax.numerics.checks import require, require_rows
from kmjax.numerics.distances import Coordinates, squared_distances
from kmjax.numerics.tiling import map_tiles, rows_per_tile, sum_tiles, take
from kmjax.numerics.transforms import epsilon, float_type, safe_sqrt

_FLIPS = 32


class Explained(NamedTuple):
    """The raw scores s of a batch, and `u(s)`."""

    scores: Scores
    u: Array


class Woodbury(Kernel):
    """`(s't - u(s)' u(t)) / damping`, for the features s and t of `raw`."""

    raw: Structured
    reference: Any  # the held scores of the measure's points
    roots: Array  # of their weights
    lower: Array
    damping: Array

    def prepare(self) -> Kernel:
        return self

    @property
    def finite(self) -> bool:
        return True

    def embed(self, X: Any) -> Explained:
        A, reference = self.raw.embed(X), release(self.reference)
        products = self.raw.block(A, reference) * self.roots
        embedded = Explained(A, solve_triangular(self.lower, products.T, lower=True).T)
        # Each inner product is rounded, and enters K(x, x) with its weight in the projection of s.
        weights = solve_triangular(self.lower, embedded.u.T, lower=True, trans="T").T * self.roots
        roundoff = 4 * epsilon() * (A.squares + weights**2 @ reference.squares) / self.damping
        size = self.diagonal(embedded)
        lost = roundoff > (1e-3 if epsilon() > 1e-10 else 1e-6) * size
        message = (
            "K(x, x) is {1:.3g} at row {0}, with a round-off of about {2:.2g}. " + _too_small()
        )
        require_rows(~lost, message, size, roundoff)
        factor = jnp.where(lost, jnp.nan, 1)
        return Explained(A._replace(squares=A.squares * factor), embedded.u)

    def block(self, A: Explained, B: Explained) -> Array:
        return (self.raw.block(A.scores, B.scores) - A.u @ B.u.T) / self.damping

    def diagonal(self, A: Explained) -> Array:
        return (A.scores.squares - jnp.sum(A.u**2, axis=1)) / self.damping

    def gaps(self, A: Explained, B: Explained) -> Array:
        explained = squared_distances(Coordinates(A.u), Coordinates(B.u), jnp.ones(()))
        return jnp.maximum(self.raw.gaps(A.scores, B.scores) - explained, 0) / self.damping

    def features(self, A: Explained, linear: Callable[[Array], Array] = lambda F: F) -> Array:
        """`s' W` for a smooth root W of the inverse, or a `linear` map of those rows.

        With r the root of the damping, `r W = 1 - R' L^-T (L + r)^-1 R`.
        """
        root, reference = jnp.sqrt(self.damping), release(self.reference)
        shifted = self.lower + root * jnp.eye(len(self.lower))
        weights = solve_triangular(shifted, A.u.T, lower=True, trans="T").T * self.roots

        def term(indices: Array, real: Array) -> Array:
            return (weights[:, indices] * real) @ self.raw.features(
                take(reference, indices), linear
            )

        F = self.raw.features(A.scores, linear)
        return (F - sum_tiles(term, F, len(self.roots), rows_held(F.shape[1]))) / root


def _too_small() -> str:
    return (
        f"The damping is too small beside the information: in {float_type()} the kernel cancels to "
        f"round-off. {f'{USE_X64}, or raise' if epsilon() > 1e-10 else 'Raise'} the damping."
    )


def woodbury(
    model: Model, source: Source, measure: Measure, damping: Array, normalized: bool
) -> Woodbury:
    """The Fisher kernel of `model` with the information of `measure`, checked and factored."""
    centre = None if normalized else group_means(model, measure, jnp.arange(1))[1][0]
    raw = Structured(model, jnp.ones(()), centre, source.outline())
    X, weights = map_tiles(measure.tile, jnp.arange(measure.length), rows_per_tile(1))
    log_probs, reference = raw.scores(X)
    roots = safe_sqrt(weights)
    gram = raw.block(reference, reference) * (roots[:, None] * roots)
    lower = jnp.linalg.cholesky(gram + damping * jnp.eye(len(gram)))

    support = source.response if isinstance(source, Conditional) else source
    if (rule := measure.rule) is not None and isinstance(support, Adaptive):
        shares = relevance(rule, jnp.ones(model.size), rule.scales**2 + damping)
        for verdict in converged(rule, support, shares)[1]:
            require(verdict.ok, verdict.message, *verdict.values)
    good = jnp.isfinite(log_probs + reference.squares + weights)
    require(
        good,
        f"The log-density or its score is not finite at row {{}} of {type(source).__name__}'s "
        "points. That point lies outside the model's support or holds NaN, or theta is not valid.",
        jnp.argmin(good),
    )
    require(
        (damping > 0) & jnp.isfinite(lower).all(),
        "The damping is {:.3g} and the trace of the information {:.3g}. " + _too_small(),
        damping,
        jnp.trace(gram),
    )
    if measure.kind != "data":
        _require_zero_mean(measure, *jax.lax.stop_gradient((gram, lower, roots, damping)))
    return Woodbury(raw, hold(reference), roots, lower, damping)


def _require_zero_mean(
    measure: Measure, gram: Array, lower: Array, roots: Array, damping: Array
) -> None:
    """Compare the whitened mean score with its size when the scores have random signs.

    A sampled mean is about as large. An exact one is 0 for each covariate, so whatever their signs.
    """
    rng, length = np.random.default_rng(0), measure.length
    signs = rng.choice([-1, 1], (length, 1 + _FLIPS))
    groups = measure.groups if measure.kind == "exact" else 1
    signs[:, 0] = np.repeat(signs[:groups, 0], length // groups)
    V = roots[:, None] * signs.astype(float_type())
    squares = jnp.sum(V * cho_solve((lower, True), gram @ V), axis=0)
    chance = jnp.abs(squares[1:].mean())
    limit = 1e-4 * chance + 16 * epsilon() * (roots**2 @ jnp.diag(gram)) / damping
    if measure.kind == "sampled":
        limit += chance + 10 * jnp.sqrt(chance / length) + 25 / length
        # Whitening magnifies the bias left by rare outcomes that were not drawn, as a confident
        # classifier has many. So the raw mean must be far from 0 as well.
        is_chance = roots @ gram @ roots <= 36 * roots**2 @ jnp.diag(gram)
        limit = jnp.where(is_chance, jnp.inf, limit)
    require(
        squares[0] <= limit,
        "The mean score is {:.3g} standard deviations from 0, so this is not the information of a "
        "regular model. The log-density may lack a normaliser that depends on theta, such as a "
        "log-softmax, or the support or the sampler may not be the model's.",
        jnp.sqrt(squares[0] * groups),
    )
