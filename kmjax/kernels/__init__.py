"""Base kernels, and the rules that make new kernels from old."""

from kmjax.algebra import Constant
from kmjax.kernel import positive_field
from kmjax.kernels.bags import mean_embedding
from kmjax.kernels.characteristic import Bochner, Laplace, Polya
from kmjax.kernels.discrete import Delta, Subset, indicators
from kmjax.kernels.freezing import freeze
from kmjax.kernels.inner import FeatureMap, Linear
from kmjax.kernels.maps import direct_sum, select, tensor_product, warp
from kmjax.kernels.processes import ArcCosine, Brownian, change_point
from kmjax.kernels.radial import RBF, Matern, RationalQuadratic, Wendland
from kmjax.kernels.series import exp, polynomial
from kmjax.kernels.tying import tie
from kmjax.kernels.waves import Cosine, Periodic, Sinc, spectral_mixture
from kmjax.kernels.weighting import normalize, weight

__all__ = [
    "RBF",
    "ArcCosine",
    "Bochner",
    "Brownian",
    "Constant",
    "Cosine",
    "Delta",
    "FeatureMap",
    "Laplace",
    "Linear",
    "Matern",
    "Periodic",
    "Polya",
    "RationalQuadratic",
    "Sinc",
    "Subset",
    "Wendland",
    "change_point",
    "direct_sum",
    "exp",
    "freeze",
    "indicators",
    "mean_embedding",
    "normalize",
    "polynomial",
    "positive_field",
    "select",
    "spectral_mixture",
    "tensor_product",
    "tie",
    "warp",
    "weight",
]
