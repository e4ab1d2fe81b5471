"""Ready log-densities, with their samplers and initialisers."""
