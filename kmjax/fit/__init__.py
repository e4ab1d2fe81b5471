"""Minimising a loss over hyperparameters, and maximum likelihood."""

from kmjax.fit.constraints import constrained
from kmjax.fit.fitting import fit
from kmjax.fit.free import unconstrain
from kmjax.fit.listing import hyperparameters
from kmjax.fit.mle import mle
from kmjax.fit.verdict import Verdict

__all__ = ["Verdict", "constrained", "fit", "hyperparameters", "mle", "unconstrain"]
