"""The Fisher kernel."""

import numbers
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kmjax._runtime.checks import checked, report
from kmjax._runtime.holding import Held
from kmjax._runtime.host import remembered
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import (
    Keeps16Bits,
    Wide,
    in_working_precision,
    with_all_digits,
)
from kmjax.density.composite import as_support
from kmjax.density.model import SMALL, LogDensity, Model, build_model, hold_theta, pin_log_density
from kmjax.density.source import FromData, Source
from kmjax.fisher.distributions import read_distribution
from kmjax.fisher.pipeline import work_out
from kmjax.fisher.problem import Problem, Relative, theta_alone
from kmjax.fisher.routes.base import Metric
from kmjax.fisher.routes.whitened import Whitened
from kmjax.fisher.sources.given import Given
from kmjax.fisher.summing import Information
from kmjax.kernel import Kernel, WithSetUp, as_kernel
from kmjax.kernels.freezing import Frozen
from kmjax.kernels.hosting import HostPlan, WithHostPlan
from kmjax.kernels.tying import untied
from kmjax.params.domains import (
    Domain,
    hyperparameter,
    number,
    reference,
    require_domains,
    unwrap,
)
from kmjax.params.printing import call
from kmjax.plans.base import Plan

# With fewer draws than this, the error of a covariate's mean score passes a tenth of the score.
_LEAST_CENTRING_DRAWS = 100
_DAMPING = Domain(lower=0.0, trained="if marked")

_CHOICES = """A log-density does not say where its mass lies, so choose one:
  km.Continuous(lower, upper)          the integral under the model
  km.Finite(values), km.Counts()       the exact sum over those points, or over 0, 1, 2, ...
  a + b, (a, b)                        the union and the product of such supports
  km.Gaussian(shape)                   exact, for points that are jointly Normal
  km.Sampled(sampler, key)             the mean over draws from the model
  km.Conditional(covariates, response) for a model of y given x
  km.Empirical(X)                      the mean over data (the empirical Fisher)
  km.Observed(X)                       minus the mean Hessian over data
  km.Known(value), km.Identity()       a given matrix or diagonal, or none"""


def _as_damping(damping: Any) -> Any:
    return damping if isinstance(damping, Relative) else number(damping)


class Fisher(WithSetUp, Keeps16Bits):
    """`score(s)' I^+ score(t)`, where the score is the gradient of `log_density` in `theta`.

    Args:
        log_density: `log_density(theta, x)`, one number for one observation.
        theta: any pytree of parameters. It is a hyperparameter, and its entries take marks.
        information: where I comes from, such as `Continuous()`, `Sampled(...)` or `Empirical(X)`.
        structure: `"full"`; `"diagonal"` to keep only the diagonal of I; or `"kronecker"` for
            eigenvalue-corrected Kronecker factors of each weight matrix.
        damping: the multiple of the identity to add to I, or a `Relative` one. It is trained only
            if marked.
        normalized: false if the log-density lacks a normaliser that depends on theta.

    Examples:
        >>> normal = lambda mean, x: -((x - mean) ** 2) / 8  # The variance is 4.
        >>> k = km.Fisher(normal, 1.0, km.Continuous())
        >>> round(float(k(3.0, 5.0)), 4)
        2.0
    """

    theta: Held
    information: Source
    structure: str = eqx.field(static=True)
    normalized: bool = eqx.field(static=True)
    log_density: Held = reference()
    damping: Array | Relative | None = hyperparameter(_DAMPING, converter=_as_damping)

    def __init__(
        self,
        log_density: LogDensity,
        theta: Any,
        information: Any = None,
        *,
        structure: Literal["full", "diagonal", "kronecker"] = "full",
        damping: Any = 0.0,
        normalized: bool = True,
    ):
        self.log_density = pin_log_density(log_density)
        information = as_support(information) or information
        if not isinstance(information, Source):
            got = "is missing" if information is None else f"cannot be {information!r:.60}"
            raise TypeError(
                f"Fisher(log_density, theta, information): information {got}. {_CHOICES}"
            )
        if structure not in ("full", "diagonal", "kronecker"):
            raise ValueError(
                f"structure must be 'full', 'diagonal' or 'kronecker', got {structure!r}."
            )
        if not normalized and isinstance(information, Given):
            raise ValueError(
                f"normalized=False needs the model's mean score, which "
                f"{type(information).__name__} cannot give. Use a support or a sampler."
            )
        response = information.support
        draws = response.num_points() if response.is_random and information.is_conditional else None
        if not normalized and draws is not None and draws < _LEAST_CENTRING_DRAWS:
            raise ValueError(
                "normalized=False takes the mean score at each covariate from its own draws, "
                f"which needs num_samples of at least {_LEAST_CENTRING_DRAWS}, got {draws}."
            )
        self.theta = hold_theta(theta)
        self.information = information
        self.damping = None if isinstance(damping, numbers.Real) and damping == 0 else damping
        self.structure = structure
        self.normalized = bool(normalized)

    def __check_init__(self) -> None:
        for damping in jax.tree.leaves(self.damping):
            if damping.shape:
                raise ValueError(f"damping must be one number, got shape {damping.shape}.")

    @classmethod
    def from_distribution(
        cls,
        build: Callable[..., Any],
        theta: Any,
        key: Array | None = None,
        *,
        covariates: Any = None,
        support: Any = None,
        num_samples: int | None = None,
        **options: Any,
    ) -> "Fisher":
        """The Fisher kernel of the NumPyro distribution `build(theta)`.

        The information is exact for a scalar, a batch of independent scalars, a multivariate or
        low-rank Normal, a Dirichlet and a Multinomial. Any other is sampled.

        Args:
            build: gives the distribution.
            theta: its parameters.
            key: samples the information of an array, also where it could be exact.
            covariates: a batch of x, for a regression model. `build(theta, x)` is then the
                distribution of y, and the points are pairs `(x, y)`.
            support: that of an outcome, or a function of x for it, in place of the distribution's
                own. A left- or right-censored distribution needs it, and is censored at its atoms.
            num_samples: the number of draws: by default 10,000, or 100 for each covariate.
            options: `structure` and `damping`.
        """
        log_density, source = read_distribution(build, theta, key, covariates, support, num_samples)
        return cls(log_density, theta, source, **options)

    def _problem(self) -> Problem:
        require_domains(self)
        model = build_model(self.log_density, self.theta)
        source, damping = unwrap((self.information, self.damping))
        return Problem(model, source, damping, self.structure, self.normalized)

    def _set_up(self) -> "ReadyFisher":
        work = lambda: ReadyFisher.of(self._problem())
        is_small = sum(map(np.size, jax.tree.leaves(self))) <= SMALL
        is_streamed = isinstance(self.information, FromData) and self.information.streamed
        return remembered(self, work) if is_small and not is_streamed else work()


class ReadyFisher(WithHostPlan):
    """A Fisher kernel whose information has been worked out and has passed its checks."""

    problem: Wide[Problem] = reference()
    information: Wide[Information] = reference()

    @staticmethod
    def of(problem: Problem) -> "ReadyFisher":
        source, size = problem.source, problem.model.size
        is_exactly_inverted = problem.structure == "full" and not problem.damped
        if is_exactly_inverted and source.is_random and (rows := source.num_present()) < size:
            raise ValueError(
                f"{type(source).__name__} has {rows} points for {size} parameters, so the "
                "information is singular by chance and the kernel means nothing. Use more "
                "points, damping > 0 or another structure; km.project shortens the features."
            )
        found = work_out(problem).value
        report(found.findings.checks)
        found = found._replace(findings=found.findings._replace(checks=()))
        kept = problem if problem.is_large else jax.tree.map(with_all_digits, problem)
        return ReadyFisher(Wide(kept), Wide(found))

    def __repr__(self) -> str:
        model = self.problem.value.model
        return call("Fisher", model.log_density, model.theta, ...)

    def _plan(self) -> Plan:
        if self.problem.value.is_large:
            problem, found = in_working_precision((self.problem.value, self.information.value))
            if (plan := found.metric.large_plan(problem, found.centre)) is not None:
                return plan
        return Whitened(self.problem, self.information)

    def _host_plan(self) -> HostPlan:
        own = self.information.value.metric.host_plan(self, self.problem.value)
        return own or HostPlan(features=Whitened(self.problem, self.information).embed_on_host)


def fisher_in(k: Kernel, who: str) -> "Fisher | ReadyFisher":
    """`k`, which `who` needs to be a Fisher kernel, without any `freeze` or `tie` around it."""
    k = untied(as_kernel(k))
    while isinstance(k, Frozen):
        k = k.thawed()
    if not isinstance(k, Fisher | ReadyFisher):
        raise TypeError(f"{who} needs a km.Fisher kernel, frozen or not, got {type(k).__name__}.")
    return k


def problem_of(k: Fisher | ReadyFisher) -> Problem:
    return k._problem() if isinstance(k, Fisher) else k.problem.value


def ready(k: Fisher | ReadyFisher) -> ReadyFisher:
    return k._set_up() if isinstance(k, Fisher) else k


@checked
def information(k: Kernel) -> Array:
    """The (P, P) matrix that a Fisher kernel inverts, in the `ravel_pytree` order of theta.

    The kernel's `structure` and `damping` are applied.
    """
    fisher = fisher_in(k, "information")
    problem = problem_of(fisher)
    size, model = problem.model.size, problem.model
    require_memory((size, size), "The information", "Score fewer parameters.", copies=3)
    metric = Wide(ready(fisher).information.value.metric)
    return _matrix(metric, model if problem.is_large else theta_alone(model))


@float64_operation
def _matrix(metric: Wide[Metric], model: Model) -> Array:
    return in_working_precision(metric.value).matrix(model)
