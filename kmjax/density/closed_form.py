"""Supports whose information has a formula, and so needs no nodes."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

import jax
from jax import Array

from kmjax._runtime.policy import policy
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.support import Integrand, Placement, Support

T = TypeVar("T")


class Expectations(NamedTuple):
    """The information and the mean score along some directions, and whether the formula held."""

    information: Array
    mean_score: Array
    holds: Array


class ClosedForm(Support):
    """The base of such supports. They take no part in a union or a product."""

    def expectations(
        self, model: Model, covariate: tuple[Points, ...], basis: Array
    ) -> Expectations:
        """Those under the model, along the columns of `basis`. `covariate` holds one, or none."""
        raise NotImplementedError

    @property
    def size(self) -> int:
        """About how many numbers `expectations` keeps for each direction."""
        raise NotImplementedError

    @property
    def complaint(self) -> str:
        """The error for a model to which the formula does not apply."""
        raise NotImplementedError

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        self.cells()

    def cells(self) -> NoReturn:
        raise TypeError(
            f"{self!r} must be the whole support, or the whole response of a Conditional. It takes "
            "no part in a union, a product or a function of the covariate."
        )


def along_columns(fn: Callable[[Array], T], theta: Array, basis: Array, size: int) -> T:
    """The derivatives of `fn` along each column of `basis`, stacked. Each has `size` numbers."""
    change, together = jax.linearize(fn, theta)[1], policy().tile_entries // size
    return jax.lax.map(change, basis.T, batch_size=min(together, len(basis)) or None)
