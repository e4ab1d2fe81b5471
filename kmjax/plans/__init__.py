"""The evaluators that kernels compile to."""
