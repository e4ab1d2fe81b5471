"""Gaussian processes: the objectives that learn a kernel, and the posteriors that predict."""

from kmjax.gp.inducing import Inducing
from kmjax.gp.objectives import alignment, leave_one_out, log_marginal_likelihood
from kmjax.gp.regression import classify, regress

__all__ = [
    "Inducing",
    "alignment",
    "classify",
    "leave_one_out",
    "log_marginal_likelihood",
    "regress",
]
