"""Ready log-densities, with their samplers and initialisers."""

from kmjax.models import hmm

__all__ = ["hmm"]
