"""Kernels for JAX: write a log-density, get a Fisher kernel."""

from kmjax.core.batches import Padded, pad
from kmjax.core.kernel import Kernel
from kmjax.core.parameters import Bounded, Fixed, Positive, unwrap
from kmjax.density import *
from kmjax.density.likelihood import Likelihood, LogLikelihood
from kmjax.density.priors import Density, Nodes
from kmjax.kernels import *
from kmjax.learn import *
from kmjax.ops import *
from kmjax.ops.derivatives import gradient_gram
from kmjax.ops.logs import log_gram

__version__ = "0.1.0"
