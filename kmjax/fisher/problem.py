"""What a Fisher kernel is asked for."""

import dataclasses
from collections.abc import Callable
from typing import cast

import equinox as eqx
import numpy as np
from jax import Array

from kmjax._runtime.nodes import Node
from kmjax.density.model import SMALL, Model
from kmjax.density.source import FromData, Source, Streamed
from kmjax.params.domains import Domain, check_concrete, hyperparameter
from kmjax.params.printing import call


class Relative(eqx.Module):
    """A damping that is this `share` of the mean diagonal entry of the information."""

    share: Array = hyperparameter(Domain(lower=0.0, positive=True, trained="if marked"))

    def __check_init__(self) -> None:
        check_concrete(self)

    def __repr__(self) -> str:
        return call("Relative", self.share)


class Problem(Node):
    """A Fisher kernel without its marks. `given_damping` is None for none."""

    model: Model
    source: Source
    given_damping: Array | Relative | None
    structure: str = eqx.field(static=True)
    normalized: bool = eqx.field(static=True)

    @property
    def damped(self) -> bool:
        return self.given_damping is not None

    @property
    def damping(self) -> Array:
        """The multiple of the identity. A relative one must have been `resolved`."""
        assert not isinstance(self.given_damping, Relative)
        return cast(Array, np.zeros(())) if self.given_damping is None else self.given_damping

    def resolved(self, trace: Callable[[], Array]) -> "Problem":
        """The problem with its damping as a number, for an information that has this trace."""
        if not isinstance(self.given_damping, Relative):
            return self
        damping = self.given_damping.share * trace() / self.model.size
        return dataclasses.replace(self, given_damping=damping)

    @property
    def streamed(self) -> Streamed | None:
        return self.source.streamed if isinstance(self.source, FromData) else None

    @property
    def has_roundoff(self) -> bool:
        """Whether the round-off in the scores is measured, to find what is redundant."""
        is_outweighed = self.is_large and isinstance(self.given_damping, Relative)
        return not (is_outweighed or (self.damped and self.model.is_16_bit))

    @property
    def centres_each_point(self) -> bool:
        """Whether each point has its own mean score, which is that at its covariate."""
        return not self.normalized and self.source.is_conditional

    @property
    def is_large(self) -> bool:
        """Whether the scores stay factored and in the caller's precision, if the metric allows."""
        return self.model.size > SMALL and not self.centres_each_point


def theta_alone(model: Model) -> Model:
    """The model without its log-density, for a program that then serves other models too."""
    return dataclasses.replace(model, log_density=None)
