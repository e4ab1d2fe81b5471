"""Kernels for JAX: write a log-density, get a Fisher kernel."""

from kmjax import fisher, gp, kernels, likelihood, ops, stats
from kmjax.data.batches import Padded, pad
from kmjax.data.streams import Stream
from kmjax.fisher import *

# The name `kmjax.fit` is the function, which hides the package that it comes from.
from kmjax.fit import Verdict, constrained, fit, hyperparameters, mle, unconstrain
from kmjax.gp import *
from kmjax.io import load, save
from kmjax.kernel import Kernel
from kmjax.kernels import *
from kmjax.likelihood import *
from kmjax.ops import *
from kmjax.params.domains import Bounded, Fixed, Positive, PositiveDefinite, Simplex, unwrap
from kmjax.stats import *

__version__ = "0.3.0"
__all__ = ["Kernel", "Padded", "Stream"]
__all__ += ["Bounded", "Fixed", "Positive", "PositiveDefinite", "Simplex"]
__all__ += ["load", "pad", "save", "unwrap"]
__all__ += ["Verdict", "constrained", "fit", "hyperparameters", "mle", "unconstrain"]
__all__ += fisher.__all__
__all__ += gp.__all__
__all__ += kernels.__all__
__all__ += likelihood.__all__
__all__ += ops.__all__
__all__ += stats.__all__
