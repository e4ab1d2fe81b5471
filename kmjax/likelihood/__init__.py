"""Kernels from the likelihood functions of two points, over a prior."""

from kmjax.likelihood.over_prior import Likelihood, LogLikelihood
from kmjax.likelihood.priors import Density, Nodes

__all__ = ["Density", "Likelihood", "LogLikelihood", "Nodes"]
