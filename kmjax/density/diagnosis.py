"""The figures behind the self-checks of a kernel from a log-density."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import Kernel, as_kernel
from kmjax.core.parameters import require_domains, unwrap
from kmjax.density.soundness import Findings
from kmjax.density.whitened import examined
from kmjax.numerics.checks import operation
from kmjax.numerics.transforms import concrete


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """Figures on a Fisher kernel's information. One that its source cannot give is None.

    Attributes:
        mass: the integral or sum of the density, 1 unless a constant was dropped. For
            `Conditional`, that of the covariate where it is farthest from 1.
        mean_score: the length of the mean score in standard deviations, 0 for a regular model.
        rank: the number of directions in theta that have information.
        error: the estimated relative error of the information. For draws or data it is
            `sqrt(2 / n)`, which is right for a Normal score.
        size: the number of parameters.
        problem: the error that the kernel's operations raise, or None. Not known under `jit`.
    """

    mass: Array | None
    mean_score: Array | None
    rank: Array
    error: Array | None
    size: int = dataclasses.field(metadata={"static": True})
    problem: str | None = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        def show(value: Any, spec: str) -> str:
            return "not known" if value is None else format(value, "" if jnp.ndim(value) else spec)

        return (
            f"mass        {show(self.mass, '.9g')}\n"
            f"mean_score  {show(self.mean_score, '.2g')} (standard deviations from 0)\n"
            f"rank        {self.rank} of {self.size}\n"
            f"error       {show(self.error, '.2g')} (relative, estimated)\n"
            f"problem     {self.problem or 'none found'}"
        )


@operation
def _examine(k: Any) -> tuple[Findings, Array]:
    require_domains(k)
    kernel, findings = examined(*unwrap(k).parts())
    assert kernel.rank is not None
    return findings, kernel.rank.astype(int)


def diagnose_information(k: Any) -> Diagnosis:
    """The diagnosis of the Fisher kernel `k`."""
    findings, rank = _examine(k)
    failed = (v for v in findings.verdicts if (ok := concrete(v.ok)) is not None and not ok)
    problem = next((v.message.format(*map(concrete, v.values)) for v in failed), None)
    mass = None if findings.log_mass is None else jnp.exp(findings.log_mass)
    size = unwrap(k).parts()[0].size
    return Diagnosis(mass, findings.mean_score, rank, findings.error, size, problem)


def diagnose(k: Kernel, X: Any = None) -> Any:
    """The figures that say whether a kernel from a log-density is sound; it prints readably.

    A Fisher kernel gives `mass`, `mean_score`, `rank`, `error` and `problem`, also where its
    self-checks fail. A likelihood kernel gives its effective number of nodes, for the worst of its
    points `X` if given. A composite kernel gives the diagnosis of the one such kernel in it, or a
    list if there are several.
    """
    has_one = lambda node: isinstance(node, Kernel) and hasattr(node, "diagnosis")
    found = [x.diagnosis(X) for x in jax.tree.leaves(as_kernel(k), is_leaf=has_one) if has_one(x)]
    if not found:
        raise TypeError(
            f"diagnose needs a kernel from a log-density, such as km.Fisher, but this "
            f"{type(k).__name__} holds none. Diagnose a kernel before freezing it."
        )
    return found[0] if len(found) == 1 else found
