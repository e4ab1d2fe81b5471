"""The figures behind the self-checks of a Fisher kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.holding import decode
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import in_working_precision
from kmjax.data.batches import Batch
from kmjax.fisher.kernel import Fisher, ReadyFisher, problem_of
from kmjax.fisher.pipeline import work_out
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import points_of
from kmjax.fisher.routes.choice import first_score
from kmjax.fisher.routes.direct import is_direct
from kmjax.fisher.scores.records import Factored, Scores
from kmjax.fisher.scores.tracing import factored_scores
from kmjax.fisher.sources.given import Given


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """Figures on a Fisher kernel's information. One that its source cannot give is None.

    Attributes:
        mass: the integral or sum of the density, 1 unless a constant was dropped. For
            `Conditional`, that of the covariate where it is farthest from 1.
        mean_score: the length of the mean score in standard deviations, 0 for a regular model.
            Kronecker factors of data do not give it.
        rank: the number of directions in theta that have information.
        error: the estimated relative error of the kernel. For n draws or data it is
            `sqrt((rank + 1) / n)`, which is right for Normal scores.
        size: the number of parameters.
        factored: the paths in theta of the leaves whose scores are kept as factors, for a model
            of over 1,024 parameters or a Kronecker structure. Without points of the information's
            own, it is known only if `diagnose` is given some.
        problem: the error that the kernel's operations raise, or None. Not known under `jit`.
    """

    mass: Array | None
    mean_score: Array | None
    rank: Array
    error: Array | None
    size: int = dataclasses.field(metadata={"static": True})
    factored: tuple[str, ...] | None = dataclasses.field(metadata={"static": True})
    problem: str | None = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        def show(value: Any, spec: str) -> str:
            return "not known" if value is None else format(value, "" if jnp.ndim(value) else spec)

        factored = f"factored    {', '.join(self.factored)}\n" if self.factored else ""
        return (
            f"mass        {show(self.mass, '.9g')}\n"
            f"mean_score  {show(self.mean_score, '.2g')} (standard deviations from 0)\n"
            f"rank        {self.rank} of {self.size}\n"
            f"error       {show(self.error, '.2g')} (relative, estimated)\n"
            f"{factored}problem     {self.problem or 'none found'}"
        )


def _factored(problem: Problem, X: Batch | None) -> tuple[str, ...] | None:
    if not (problem.is_large or problem.structure == "kronecker"):
        return ()
    if X is not None:
        records = jax.eval_shape(lambda: _scores_at(problem, X)).records
    elif isinstance(problem.source, Given) or is_direct(problem.source):
        return None
    else:
        records = jax.eval_shape(lambda: _own_scores(problem)).records
    paths = (path for path, _ in jax.tree.leaves_with_path(problem.model.parameters))
    pairs = zip(paths, records, strict=True)
    return tuple(
        "theta" + jax.tree_util.keystr(path) for path, x in pairs if isinstance(x, Factored)
    )


@operation
def _scores_at(problem: Problem, X: Batch) -> Scores:
    return factored_scores(problem.model, points_of(problem, X), compact=False)[1]


@checked
def _own_scores(problem: Problem) -> Scores:
    return first_score(problem, problem.source.locate(problem.model), compact=False)


def diagnose_fisher(k: Fisher | ReadyFisher, X: Batch | None) -> Diagnosis:
    """The figures of the suite of checks, and the first of its failures."""
    problem = problem_of(k)
    findings = (work_out(problem) if isinstance(k, Fisher) else k.information).value.findings
    failure = next(filter(None, (check.failure() for check in findings.checks)), None)
    rank, log_mass, mean_score, error = in_working_precision(decode(findings[:4]))
    mass = None if log_mass is None else jnp.exp(log_mass)
    size, factored = problem.model.size, _factored(problem, X)
    return Diagnosis(mass, mean_score, rank.astype(int), error, size, factored, failure)
