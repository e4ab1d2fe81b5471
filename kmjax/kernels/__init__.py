"""Base kernels, and the rules that make new kernels from old."""

from kmjax.core.algebra import Constant
from kmjax.kernels.inner import FeatureMap, Linear
from kmjax.kernels.radial import RBF
from kmjax.kernels.rules import exp, normalize, warp

__all__ = ["RBF", "Constant", "FeatureMap", "Linear", "exp", "normalize", "warp"]
