"""The routes from scores to a kernel: each builds a metric, and has a plan that applies it."""
