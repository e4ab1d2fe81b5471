"""Kernels from a log-density."""

from kmjax.density.conditional import Conditional
from kmjax.density.diagnosis import diagnose
from kmjax.density.fisher import Fisher, information
from kmjax.density.likelihood import Likelihood, LogLikelihood
from kmjax.density.model import score
from kmjax.density.priors import Density, Nodes
from kmjax.density.sources import Empirical, Finite, Identity, Known, Sampled
from kmjax.density.supports import Continuous, Counts

__all__ = [
    "Conditional",
    "Continuous",
    "Counts",
    "Density",
    "Empirical",
    "Finite",
    "Fisher",
    "Identity",
    "Known",
    "Likelihood",
    "LogLikelihood",
    "Nodes",
    "Sampled",
    "diagnose",
    "information",
    "score",
]
