"""Kernels from a log-density."""

from kmjax.density.fisher import Fisher, information
from kmjax.density.model import score
from kmjax.density.sources import Empirical, Finite, Identity, Known, Sampled

__all__ = ["Empirical", "Finite", "Fisher", "Identity", "Known", "Sampled", "information", "score"]
