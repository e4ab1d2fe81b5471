"""The inverse square root of an information matrix that may be singular or badly scaled.

With D the root of the diagonal of I, the whitener is `W = D^-1 (D^-1 I D^-1)^(+1/2)`. `W W'` is a
generalised inverse of I that ignores the units of the parameters, and W is smooth in I, so the
features `score @ W` have true derivatives, where an eigenbasis would jump.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.host import namespace
from kmjax._runtime.transforms import safe_rsqrt, tangent_only


def reciprocal(x: Array) -> Array:
    """`1 / x`, and 0 at 0."""
    xp = namespace(x)
    return xp.where(x > 0, 1 / xp.where(x > 0, x, 1), 0)


def column_norms(M: Array) -> Array:
    """The norms of the columns, without underflow or overflow."""
    largest = abs(M).max(axis=0)
    return largest * namespace(M).linalg.norm(M * reciprocal(largest), axis=0)


def stacked_root(R: Array, S: Array) -> Array:
    """The upper triangular root of `R'R + S'S`, for an upper triangular R. S may be a stack.

    In QR, what is left of each further copy of a column shrinks by one rounding. After some 20
    copies it underflows, and as XLA flushes that to 0, LAPACK may give NaN. So each pivot gets a
    floor, which is far below the round-off of its column.
    """
    xp = namespace(S)
    # A product sums down the columns several times sooner than a reduction finds their maxima.
    floor = xp.full((1, S.shape[-2]), xp.finfo(S.dtype).eps ** 2, S.dtype) @ abs(S)
    R = xp.where(xp.eye(len(R), dtype=bool) & (abs(R) < floor), floor, R)
    return xp.linalg.qr(xp.concatenate([R, S], axis=-2), mode="r")


class Spectrum(NamedTuple):
    """`I = D V diag(values^2) V' D`, with D = `scales` and V = `vectors`, largest value first.

    A direction whose value is 0 is left out of the inverse, and so is a parameter whose scale is.
    """

    scales: Array
    values: Array
    vectors: Array

    @staticmethod
    def of_root(R: Array, scales: Array) -> "Spectrum":
        """The spectrum of `R'R`, which resolves values down to one rounding of the largest."""
        xp = namespace(R)
        _, values, vectors = xp.linalg.svd(xp.nan_to_num(R * reciprocal(scales)))
        return Spectrum(scales, values, vectors.T)

    @staticmethod
    def of_matrix(information: Array) -> "Spectrum":
        """The spectrum of a matrix, which resolves the squared values down to one rounding."""
        scales = jnp.sqrt(jnp.diag(information))
        unit = information * reciprocal(scales) * reciprocal(scales)[:, None]
        squares, vectors = jnp.linalg.eigh(jnp.nan_to_num(unit))
        return Spectrum(scales, jnp.sqrt(jnp.maximum(squares[::-1], 0)), vectors[:, ::-1])

    def keeping(self, keep: Array) -> "Spectrum":
        return self._replace(values=namespace(keep).where(keep, self.values, 0))

    @property
    def directions(self) -> Array:
        """The columns of V in the parameters' own units."""
        return reciprocal(self.scales)[:, None] * self.vectors

    @property
    def basis(self) -> Array:
        """B with `B' I B` the identity on the directions that are kept."""
        return self.directions * reciprocal(self.values)

    @property
    def root(self) -> Array:
        """R with `R' R = I`."""
        return self.values[:, None] * self.vectors.T * self.scales

    @property
    def whitener(self) -> Array:
        return self.basis @ self.vectors.T

    def moving_whitener(self, products: Array, diagonal: Array) -> Array:
        """W, with its derivatives in I. `products` is `basis' I`, and `diagonal` is that of I.

        The derivatives of an eigenbasis fail at repeated eigenvalues. So the basis stays fixed, an
        inverse root near the identity keeps it white as I moves, and a polar factor turns it back
        into the symmetric root.
        """
        basis, values = self.basis, jnp.where(self.values > 0, self.values, 1)
        change = tangent_only(products)
        whiten = _over_root(jnp.ones_like(values), change @ basis)
        white_basis, white_root = jnp.split(whiten(jnp.hstack([basis.T, self.root + change])), 2, 1)
        variances = jnp.where(self.scales > 0, self.scales**2 + tangent_only(diagonal), 0)
        loadings = white_root * safe_rsqrt(variances)
        polar = _over_root(values, loadings @ loadings.T)(loadings)
        return self.whitener + tangent_only(white_basis.T @ polar)


def _over_root(values: Array, square: Array) -> Callable[[Array], Array]:
    """Division by the symmetric root of a matrix that is `diag(values^2)` and moves like `square`.

    Both the root and the division are known, and get derivatives of every order from the equations
    that they solve.
    """
    by_sums = lambda _, M: M / (values + values[:, None])
    root = jax.lax.custom_root(
        lambda R: R @ R - square,
        jnp.diag(values),
        lambda _, R: R,
        lambda linear, M: jax.lax.custom_linear_solve(linear, M, by_sums, symmetric=True),
    )
    by_values = lambda _, M: M / values[:, None]
    return lambda M: jax.lax.custom_linear_solve(lambda X: root @ X, M, by_values, symmetric=True)


def whiten_matrix(
    information: Array, least: Callable[[Array], Array | float]
) -> tuple[Array, Spectrum]:
    """W for a semi-definite matrix, less the directions with values up to `least(largest)`.

    The spectrum that comes with it still holds them all.
    """
    information = (information + information.T) / 2
    spectrum = Spectrum.of_matrix(jax.lax.stop_gradient(information))
    kept = spectrum.keeping(spectrum.values > least(spectrum.values[0]))
    return kept.moving_whitener(kept.basis.T @ information, jnp.diag(information)), spectrum
