"""The Fisher kernel: scores, from a source of points, summed into a metric."""

from kmjax.fisher.kernel import Fisher, information
from kmjax.fisher.model import score
from kmjax.fisher.routes import Relative
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.continuous import Continuous
from kmjax.fisher.sources.discrete import Counts, Finite
from kmjax.fisher.sources.empirical import Empirical
from kmjax.fisher.sources.given import Identity, Known
from kmjax.fisher.sources.sampled import Sampled

__all__ = [
    "Conditional",
    "Continuous",
    "Counts",
    "Empirical",
    "Finite",
    "Fisher",
    "Identity",
    "Known",
    "Relative",
    "Sampled",
    "information",
    "score",
]
