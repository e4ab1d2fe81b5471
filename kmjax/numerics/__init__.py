"""Numerical building blocks that know arrays and nothing of kernels."""
