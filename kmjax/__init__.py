"""Kernels for JAX: write a log-density, get a Fisher kernel."""

from kmjax import density, kernels, learn, ops
from kmjax.core.batches import Padded, pad
from kmjax.core.kernel import Kernel
from kmjax.core.parameters import Bounded, Fixed, Positive, unwrap
from kmjax.density import *
from kmjax.kernels import *
from kmjax.learn import *
from kmjax.ops import *

__version__ = "0.1.0"
__all__ = ["Bounded", "Fixed", "Kernel", "Padded", "Positive", "pad", "unwrap"]
__all__ += density.__all__
__all__ += kernels.__all__
__all__ += learn.__all__
__all__ += ops.__all__
