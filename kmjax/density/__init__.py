"""Kernels from a log-density."""

from kmjax.density.conditional import Conditional
from kmjax.density.diagnosis import diagnose
from kmjax.density.fisher import Fisher, information
from kmjax.density.model import score
from kmjax.density.sources import Empirical, Finite, Identity, Known, Sampled
from kmjax.density.supports import Continuous, Counts

__all__ = [
    "Conditional",
    "Continuous",
    "Counts",
    "Empirical",
    "Finite",
    "Fisher",
    "Identity",
    "Known",
    "Sampled",
    "diagnose",
    "information",
    "score",
]
