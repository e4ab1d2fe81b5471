"""Learning hyperparameters, and regression."""

from kmjax.learn.constraints import constrained
from kmjax.learn.fitting import fit
from kmjax.learn.free import unconstrain
from kmjax.learn.mle import mle
from kmjax.learn.objectives import alignment, leave_one_out, log_marginal_likelihood
from kmjax.learn.regression import regress
from kmjax.learn.summary import hyperparameters

__all__ = [
    "alignment",
    "constrained",
    "fit",
    "hyperparameters",
    "leave_one_out",
    "log_marginal_likelihood",
    "mle",
    "regress",
    "unconstrain",
]
