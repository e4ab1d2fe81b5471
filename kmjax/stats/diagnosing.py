"""The figures that say whether a kernel from a log-density is sound."""

from typing import Any

import jax

from kmjax._runtime.checks import checked
from kmjax.data.batches import as_batch
from kmjax.fisher.diagnosis import diagnose_fisher
from kmjax.fisher.kernel import Fisher, ReadyFisher
from kmjax.kernel import Kernel, as_kernel
from kmjax.kernels.tying import untied
from kmjax.likelihood.over_prior import OverPrior, diagnose_nodes


@checked
def diagnose(k: Kernel, X: Any = None) -> Any:
    """The figures that say whether a kernel from a log-density is sound; it prints readably.

    A Fisher kernel gives `mass`, `mean_score`, `rank`, `error`, `factored` and `problem`, also
    where its self-checks fail. A likelihood kernel gives its effective number of nodes, for the
    worst of its points `X` if given. A frozen or composite kernel gives the diagnosis of the one
    such kernel in it, or a list if there are several.
    """
    has_one = lambda node: isinstance(node, Fisher | ReadyFisher | OverPrior)
    batch = None if X is None else as_batch(X)
    found = [
        diagnose_nodes(part, batch) if isinstance(part, OverPrior) else diagnose_fisher(part, batch)
        for part in filter(has_one, jax.tree.leaves(untied(as_kernel(k)), is_leaf=has_one))
    ]
    if not found:
        raise TypeError(
            f"diagnose needs a kernel from a log-density, such as km.Fisher, but this "
            f"{type(k).__name__} holds none."
        )
    return found[0] if len(found) == 1 else found
