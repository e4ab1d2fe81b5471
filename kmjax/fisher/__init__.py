"""The Fisher kernel: scores, from a source of points, summed into a metric."""

from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Counts, Finite
from kmjax.density.gaussian import Gaussian
from kmjax.density.marginal import marginal
from kmjax.density.model import score
from kmjax.density.numpyro_models import from_numpyro
from kmjax.fisher.kernel import Fisher, information
from kmjax.fisher.problem import Relative
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.sources.empirical import Empirical
from kmjax.fisher.sources.given import Identity, Known
from kmjax.fisher.sources.observed import Observed
from kmjax.fisher.sources.sampled import Sampled

__all__ = [
    "Conditional",
    "Continuous",
    "Counts",
    "Empirical",
    "Finite",
    "Fisher",
    "Gaussian",
    "Identity",
    "Known",
    "Observed",
    "Relative",
    "Sampled",
    "from_numpyro",
    "information",
    "marginal",
    "score",
]
