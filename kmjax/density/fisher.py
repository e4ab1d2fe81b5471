"""The Fisher kernel."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import Kernel
from kmjax.core.parameters import (
    Domain,
    hyperparameter,
    parameters,
    reference,
    require_domains,
    unwrap,
)
from kmjax.density.conditional import Conditional
from kmjax.density.diagnosis import Diagnosis, diagnose_information
from kmjax.density.distributions import from_numpyro
from kmjax.density.model import LogDensity, Model, build_model, hold_log_density
from kmjax.density.routes import choose_route
from kmjax.density.sources import Identity, Known, Source
from kmjax.density.whitened import Options, whitened
from kmjax.numerics.checks import operation
from kmjax.numerics.devices import require_memory

_CHOICES = """A log-density does not say where its mass lies, so choose one:
  km.Continuous(lower, upper)          the integral under the model
  km.Finite(values), km.Counts()       the exact sum over those points, or over 0, 1, 2, ...
  km.Sampled(sampler, key)             the mean over draws from the model
  km.Conditional(covariates, response) for a model of y given x
  km.Empirical(X)                      the mean over data (the empirical Fisher)
  km.Known(value), km.Identity()       a given matrix or diagonal, or none"""


class Fisher(Kernel):
    """`score(s)' I^+ score(t)`, where the score is the gradient of `log_density` in `theta`.

    Args:
        log_density: `log_density(theta, x)`, one number for one observation.
        theta: any pytree of parameters. It is a hyperparameter, and its entries take marks.
        information: where I comes from, such as `Continuous()`, `Sampled(...)` or `Empirical(X)`.
        structure: `"full"`, or `"diagonal"` to keep only the diagonal of I.
        damping: the multiple of the identity to add to I. It is trained only if marked.
        normalized: false if the log-density lacks a normaliser that depends on theta.
    """

    theta: Any
    information: Source
    structure: str = eqx.field(static=True)
    normalized: bool = eqx.field(static=True)
    log_density: Any = reference()
    damping: Array | None = hyperparameter(Domain(lower=0.0, trained="if marked"))

    def __init__(
        self,
        log_density: LogDensity,
        theta: Any,
        information: Source | None = None,
        *,
        structure: Literal["full", "diagonal"] = "full",
        damping: Any = 0.0,
        normalized: bool = True,
    ):
        self.log_density = hold_log_density(log_density)
        if not isinstance(information, Source):
            got = "is missing" if information is None else f"cannot be {information!r:.60}"
            raise TypeError(
                f"Fisher(log_density, theta, information): information {got}. {_CHOICES}"
            )
        if structure not in ("full", "diagonal"):
            raise ValueError(f"structure must be 'full' or 'diagonal', got {structure!r}.")
        if not normalized and isinstance(information, Known | Identity):
            raise ValueError(
                f"normalized=False needs the model's mean score, which "
                f"{type(information).__name__} cannot give. Use a support or a sampler."
            )
        if not normalized and isinstance(information, Conditional):
            draws = information.response.num_points()
            if draws is not None and draws < 100:
                raise ValueError(
                    "normalized=False takes the mean score at each covariate from its own draws, "
                    f"which needs num_samples of at least 100, got {draws}."
                )
        self.theta = parameters(theta)
        self.information = information
        self.damping = None if isinstance(damping, numbers.Real) and damping == 0 else damping
        self.structure = structure
        self.normalized = bool(normalized)

    def __check_init__(self) -> None:
        if self.damping is not None and (shape := unwrap(self.damping).shape):
            raise ValueError(f"damping must be one number, got shape {shape}.")

    @classmethod
    def from_distribution(
        cls, build: Callable[[Any], Any], theta: Any, key: Array | None = None, **options: Any
    ) -> "Fisher":
        """The Fisher kernel of the NumPyro distribution `build(theta)`.

        The information is exact if a point is a scalar. Otherwise it is sampled, which needs `key`.
        `options` are `structure`, `damping`, and `num_samples` for a sampled information.
        """
        log_density, source = from_numpyro(build, theta, key, options.pop("num_samples", 10_000))
        return cls(log_density, theta, source, **options)

    def diagnosis(self, X: Any = None) -> Diagnosis:
        """The figures that `km.diagnose` reports. They do not depend on `X`."""
        return diagnose_information(self)

    @property
    def finite(self) -> bool:
        return True

    def parts(self) -> tuple[Model, Source, Options]:
        """The model, the source of its information, and how that is used."""
        options = Options(self.structure == "diagonal", self.damping, self.normalized)
        return build_model(self.log_density, self.theta), self.information, options

    def prepare(self) -> Kernel:
        model, source, options = self.parts()
        rows = source.num_points()
        if rows is not None and rows < model.size and not options.diagonal and self.damping is None:
            raise ValueError(
                f"{type(source).__name__} has {rows} points for {model.size} parameters, so "
                "the information is singular by chance and the kernel means nothing. Use more "
                'points, damping > 0 or structure="diagonal"; km.project shortens the features.'
            )
        return choose_route(model, source, options)


def information(k: Kernel) -> Array:
    """The (P, P) matrix that a Fisher kernel inverts, in the `ravel_pytree` order of theta.

    The kernel's `structure` and `damping` are applied.
    """
    if not isinstance(k, Fisher):
        raise TypeError(
            f"information needs a km.Fisher kernel, not frozen or composed, got {type(k).__name__}."
        )
    return _information(k)


@operation
def _information(k: Fisher) -> Array:
    require_domains(k)
    prepared = whitened(*unwrap(k).parts())
    matrix = prepared.information
    require_memory((prepared.model.size,) * 2, "The information", "Score fewer parameters.")
    return matrix if matrix.ndim == 2 else matrix * jnp.eye(prepared.model.size)
