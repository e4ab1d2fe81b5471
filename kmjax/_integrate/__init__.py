"""Adaptive rules for integrals and sums, wherever the mass of the integrand lies."""
