"""Saving kernels and posteriors, in the format that docs/format.md describes."""

from kmjax.io.trees import load, save

__all__ = ["load", "save"]
