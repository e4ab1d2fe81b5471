"""Ready log-densities, with their samplers and initialisers."""

from kmjax.models import gmm, gpt2, hmm

__all__ = ["gmm", "gpt2", "hmm"]
