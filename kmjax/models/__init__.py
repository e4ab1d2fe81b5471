"""Ready log-densities, with their samplers and initialisers."""

from kmjax.models import gmm, hmm

__all__ = ["gmm", "hmm"]
