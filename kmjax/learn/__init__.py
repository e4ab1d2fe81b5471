"""Learning hyperparameters, regression and tests."""

from kmjax.learn.constraints import constrained
from kmjax.learn.fitting import fit
from kmjax.learn.free import unconstrain
from kmjax.learn.objectives import alignment, leave_one_out, log_marginal_likelihood
from kmjax.learn.regression import regress
from kmjax.learn.score_test import score_test
from kmjax.learn.summary import hyperparameters
from kmjax.learn.tying import tie

__all__ = [
    "alignment",
    "constrained",
    "fit",
    "hyperparameters",
    "leave_one_out",
    "log_marginal_likelihood",
    "regress",
    "score_test",
    "tie",
    "unconstrain",
]
